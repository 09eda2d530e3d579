"""Reading a torch.save file from GPU 0 onto another GPU creates a context only on that GPU."""

import pytest
import torch
from support.gpus import (
    CPU,
    assert_opened,
    assert_trained,
    get_gpu,
    make_initial_state,
    make_trained_state,
    use_last_gpu,
)

import libckpt


def save_with_torch(path):
    state = make_trained_state(get_gpu(0))
    state_dicts = {key: state[key].state_dict() for key in ("model", "optim")}
    generators = [torch.get_rng_state(), torch.cuda.get_rng_state(0)]
    torch.save(state | state_dicts | {"generators": generators}, path)


@pytest.fixture(scope="module")
def torch_file(run_job, tmp_path_factory):
    path = tmp_path_factory.mktemp("external") / "checkpoint.pt"
    run_job(save_with_torch, path)
    return path


@pytest.mark.gpu_job
def test_restore_torch_file_uses_only_local_gpu(torch_file):
    device = use_last_gpu()
    state = make_initial_state(device)
    libckpt.restore(state, torch_file)
    assert_trained(state, device)
    assert_opened(device)


@pytest.mark.gpu_job
def test_load_torch_file_keeps_counters_and_generators_on_host(torch_file):
    device = use_last_gpu()
    loaded = libckpt.load(torch_file, "local")
    for moments in loaded["optim"]["state"].values():
        assert (moments["step"].device, moments["exp_avg"].device) == (CPU, device)
    assert [state.device for state in loaded["generators"]] == [CPU, CPU]
    assert_opened(device)


@pytest.mark.gpu_job
def test_restore_rng_list_of_all_gpus_selects_local_entry(tmp_path):
    device = use_last_gpu()
    states = [torch.tensor([gpu, 0]).view(torch.uint8) for gpu in range(device.index + 1)]
    rng = {"cpu": torch.get_rng_state(), "cuda": states}
    torch.save({"rng": rng, "w": torch.ones(1)}, tmp_path / "rng.pt")
    libckpt.restore({"rng": libckpt.RNG(), "w": torch.ones(1).to(device)}, tmp_path / "rng.pt")
    assert torch.equal(torch.cuda.get_rng_state(device), states[-1])
    assert_opened(device)
