"""Step counters and generator states stay on the host, and CPU-only calls never initialize CUDA."""

import multiprocessing

import pytest
import torch
from support.gpus import (
    CPU,
    MOMENTS,
    USE_REAL_GPUS,
    assert_next_step_matches,
    assert_opened,
    assert_tensor_equal,
    assert_trained,
    get_gpu_count,
    is_cuda_initialized,
    make_initial_state,
    make_trained_state,
    make_values,
    sample_generators,
    seed_generators,
    take_step,
    use_gpu,
    use_last_gpu,
)

import libckpt

each_adam_variant = pytest.mark.parametrize(
    "adam_options",
    [{}, {"fused": True}, {"capturable": True}],
    ids=["default", "fused", "capturable"],
)


@pytest.mark.gpu_job
@each_adam_variant
@pytest.mark.parametrize("is_stepped", [False, True], ids=["new optimizer", "stepped optimizer"])
def test_restore_step_counter_uses_device_of_adam_variant(path, adam_options, is_stepped):
    device = use_last_gpu()
    libckpt.save(make_trained_state(device, **adam_options), path)
    state = make_initial_state(device, **adam_options)
    if is_stepped:
        take_step(state)
    libckpt.restore(state, path)
    assert_trained(state, device)
    for entry in state["optim"].state.values():
        assert entry["step"].device == (device if adam_options else CPU)
    assert_next_step_matches(state, device, **adam_options)
    assert_opened(device)


@pytest.mark.gpu_job
@each_adam_variant
def test_load_moves_step_counters_only_for_fused_or_capturable_adam(path, adam_options):
    device = use_last_gpu()
    state = make_initial_state(device, **adam_options)
    for _ in range(3):
        take_step(state)
    libckpt.save(state, path)
    entries = libckpt.load(path, device_map=device)["optim"]["state"].values()
    assert len(entries) == 3
    for entry in entries:
        assert {entry[moment].device for moment in MOMENTS} == {device}
        assert entry["step"].device == (device if adam_options else CPU)
        if USE_REAL_GPUS or not adam_options:  # A GPU step counter needs a kernel.
            assert entry["step"].item() == 3


@pytest.mark.gpu_job
def test_restore_rng_continues_cpu_and_cuda_generators(path):
    device = use_last_gpu()
    seed_generators(device, 1)
    libckpt.save({"rng": libckpt.RNG()}, path)
    expected = sample_generators(device)
    seed_generators(device, 2)
    libckpt.restore({"rng": libckpt.RNG()}, path)
    assert sample_generators(device) == expected
    assert_opened(device)


def save_rng(path):
    device = use_gpu(0)
    seed_generators(device, 1)
    libckpt.save({"rng": libckpt.RNG()}, path)
    return sample_generators(device)


def restore_rng_before_cuda_init(path):
    torch.manual_seed(2)  # Deferred until CUDA init, when it could overwrite the restored state.
    libckpt.restore({"rng": libckpt.RNG()}, path)
    return sample_generators(use_gpu(0))


def test_restore_rng_before_cuda_init_overrides_queued_seed(run_job, path):
    saved = run_job(save_rng, path, visible_gpus=[0])
    assert run_job(restore_rng_before_cuda_init, path, visible_gpus=[0]) == saved


def make_raw_generator_states():
    device = use_gpu(0)
    seed_generators(device, 1)
    return {
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(),
        "other": make_values(4),
    }


@pytest.mark.gpu_job
def test_load_keeps_raw_generator_states_on_host(path):
    states = make_raw_generator_states()
    device = use_gpu(0)
    libckpt.save(states, path)
    expected = sample_generators(device)

    loaded = libckpt.load(path, device_map="cuda:0")
    assert_tensor_equal(loaded["other"], states["other"], device)
    assert_tensor_equal(loaded["cpu"], states["cpu"], CPU, "the CPU generator's state")
    assert_tensor_equal(loaded["cuda"], states["cuda"], CPU, "the CUDA generator's state")
    torch.set_rng_state(loaded["cpu"])
    torch.cuda.set_rng_state(loaded["cuda"])
    assert sample_generators(device) == expected


@pytest.mark.gpu_job
def test_torch_load_moves_raw_generator_states_to_gpu(path):
    torch.save(make_raw_generator_states(), path)
    loaded = torch.load(path, map_location="cuda:0")
    with pytest.raises(TypeError, match="ByteTensor"):
        torch.set_rng_state(loaded["cpu"])


def save_from_gpu(path):
    libckpt.save(make_trained_state(use_gpu(0)) | {"rng": libckpt.RNG()}, path)


def read_on_cpu(path):
    expected = make_trained_state(CPU)["model"]["head"].weight.detach()
    assert_tensor_equal(libckpt.load(path)["model"]["head.weight"], expected, CPU)
    assert_tensor_equal(libckpt.load(path, device_map="cpu")["model"]["head.weight"], expected, CPU)
    with libckpt.open(path) as checkpoint:
        assert_tensor_equal(checkpoint["model/head.weight"], expected, CPU)
        assert_tensor_equal(checkpoint.slice("model/head.weight")[1:3], expected[1:3], CPU)
    state = make_initial_state(CPU)
    libckpt.restore(state, path)
    assert_trained(state, CPU)


def read_with_no_gpu(path):
    assert get_gpu_count() == 0
    read_on_cpu(path)
    state = make_initial_state(CPU)
    libckpt.restore(state | {"rng": libckpt.RNG()}, path)
    assert_trained(state, CPU)


def test_gpu_checkpoint_is_readable_without_visible_gpu(run_job, path):
    run_job(save_from_gpu, path)
    run_job(read_with_no_gpu, path, visible_gpus=[])


def read_without_initializing_cuda(path):
    read_on_cpu(path)
    assert not is_cuda_initialized()


def test_gpu_checkpoint_read_on_cpu_does_not_initialize_cuda(run_job, path):
    run_job(save_from_gpu, path)
    run_job(read_without_initializing_cuda, path)


@pytest.mark.gpu_job
def test_import_and_cpu_checkpoint_do_not_initialize_cuda(path):
    assert not is_cuda_initialized(), "initialized by the import"  # Each job imports libckpt.
    libckpt.save(make_trained_state(CPU) | {"rng": libckpt.RNG()}, path)
    assert not is_cuda_initialized(), "initialized by save"
    libckpt.restore(make_initial_state(CPU) | {"rng": libckpt.RNG()}, path)
    assert not is_cuda_initialized(), "initialized by restore"


@pytest.mark.gpu_job
def test_save_in_child_forked_after_gpu_save_succeeds(tmp_path):
    device = use_last_gpu()
    large = make_values(1 << 21, seed=1)  # Needs worker threads, which do not survive a fork.
    libckpt.save({"x": large.to(device)}, tmp_path / "before")

    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=libckpt.save, args=({"x": large}, tmp_path / "child"), daemon=True)
    child.start()
    child.join(30)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0, f"the child's exit code is {exit_code}"

    libckpt.save({"x": large.to(device)}, tmp_path / "after")
    for name in ("before", "child", "after"):
        assert_tensor_equal(libckpt.load(tmp_path / name)["x"], large, CPU, name)
