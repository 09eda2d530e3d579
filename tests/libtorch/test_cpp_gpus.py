"""C++ ranks on simulated GPUs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.libtorch import make_training_state, train_steps

import libckpt

pytestmark = pytest.mark.skipif(
    torch.version.cuda is None, reason="simulated GPUs need a CUDA build of torch"
)


def run_job(run_cpp, directory, gpus, source):
    """Restores and saves with one rank on each of `gpus`, and checks each tensor's device."""
    directory.mkdir()

    def run_rank(rank, gpu):
        context_log_path = directory / f"contexts-{rank}"
        arguments = gpu, rank, len(gpus), directory / "store", source, directory / "saved"
        lines = run_cpp(
            "gpu", *arguments, gpus={"SIMGPU_CONTEXT_LOG": str(context_log_path)}
        ).splitlines()
        local_device = f"cuda:{gpu}"
        assert lines[:5] == [f"restored {local_device} {local_device} {local_device} 3"] * 5
        loaded = dict(line.split()[1:] for line in lines[5:])
        assert loaded["optim/state/0.weight/exp_avg"] == local_device
        for name, device in loaded.items():
            assert device == (
                "cpu" if name.startswith("rng") or name.endswith("step") else local_device
            )
        assert {line.split()[1] for line in context_log_path.read_text().splitlines()} == {str(gpu)}

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_rank, range(len(gpus)), gpus))
    return directory / "saved"


def test_restore_uses_only_local_gpu(run_cpp, tmp_path):
    state = train_steps(make_training_state("Adam"), 3)
    libckpt.save(state | {"rng": libckpt.RNG()}, tmp_path / "cpu")

    from_gpu_0 = run_job(run_cpp, tmp_path / "one", [0], tmp_path / "cpu")
    result = run_job(run_cpp, tmp_path / "two", [1, 2], from_gpu_0)

    with libckpt.open(from_gpu_0) as checkpoint:
        assert list(checkpoint.info("model/0.weight").devices) == [torch.device("cuda:0")]
        assert "rng/cuda/0" in list(checkpoint.keys())
    actual, expected = libckpt.load(result), libckpt.load(tmp_path / "cpu")
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)
    torch.testing.assert_close(actual["optim"]["state"], expected["optim"]["state"], rtol=0, atol=0)


def test_save_and_restore_follow_current_stream_order(run_cpp, tmp_path):
    assert run_cpp("streams", tmp_path, gpus={}).split() == ["3", "1", "2"]
    for value in 1, 2:
        assert libckpt.load(tmp_path / str(value)).eq(value).all()
