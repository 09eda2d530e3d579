"""A rank restores onto its local GPU, and creates no context on any other.

Each scenario is tested twice: with libckpt, and with the plain PyTorch code that fails in it.
"""

import pytest
import torch
from support.gpus import (
    CPU,
    assert_next_step_matches,
    assert_opened,
    assert_tensor_equal,
    assert_trained,
    get_gpu,
    get_opened_gpus,
    get_rank,
    make_initial_state,
    make_trained_state,
    make_values,
    sample_generators,
    seed_generators,
    use_gpu,
    wait_for_all_ranks,
)

import libckpt


def save_from_gpus(gpus, path, seeds=(0, 0)):
    device = use_gpu(gpus[get_rank()])
    state = make_trained_state(device, seeds[get_rank()])
    seed_generators(device, 10 + get_rank())
    libckpt.save(state | {"rng": libckpt.RNG()}, path)
    assert_opened(device)
    return sample_generators(device)


def save_with_torch(gpus, directory):
    state = make_trained_state(use_gpu(gpus[get_rank()]))
    torch.save(
        {key: value.state_dict() for key, value in state.items()}, directory / f"{get_rank()}.pt"
    )


def restore_with_torch(state, file, map_location=None):
    for key, saved in torch.load(file, map_location=map_location).items():
        state[key].load_state_dict(saved)


# Saved from GPU 0, restored by two ranks. In exclusive mode, an extra context is an error.


def restore_on_gpus(gpus, path, seeds=(0, 0)):
    device = use_gpu(gpus[get_rank()])
    state = make_initial_state(device)
    seed_generators(device, 20 + get_rank())
    wait_for_all_ranks()  # Every rank now has a context on its GPU.
    libckpt.restore(state | {"rng": libckpt.RNG()}, path)
    assert_opened(device)
    assert_trained(state, device, seeds[get_rank()])
    assert_next_step_matches(state, device, seeds[get_rank()])
    return sample_generators(device)


@pytest.mark.parametrize("exclusive", [False, True], ids=["shared", "exclusive"])
def test_restore_gpu_0_checkpoint_on_two_ranks_opens_only_local_gpu(run_job, path, exclusive):
    [saved] = run_job(save_from_gpus, [0], path)
    first, second = run_job(
        restore_on_gpus, [0, 1], path, world_size=2, min_gpu_count=2, exclusive=exclusive
    )
    assert first == saved
    assert second != saved  # Rank 1 is new, and must not repeat rank 0's random numbers.


def restore_with_torch_on_each_rank(directory):
    state = make_initial_state(use_gpu(get_rank()))
    wait_for_all_ranks()
    try:
        restore_with_torch(state, directory / "0.pt")
    except RuntimeError as error:
        return str(error)
    return get_opened_gpus()


def test_plain_torch_opens_gpu_0_on_every_rank(run_job, tmp_path):
    run_job(save_with_torch, [0], tmp_path)
    first, second = run_job(
        restore_with_torch_on_each_rank, tmp_path, world_size=2, min_gpu_count=2
    )
    assert first == {0}
    assert second >= {0, 1}


def test_plain_torch_fails_on_exclusive_gpus(run_job, tmp_path):
    run_job(save_with_torch, [0], tmp_path)
    first, second = run_job(restore_with_torch_on_each_rank, tmp_path, world_size=2, exclusive=True)
    assert first == {0}
    assert "busy or unavailable" in second


# Saved on GPUs 0 and 2, resumed on GPUs 2 and 0.


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)], ids=["equal ranks", "different ranks"])
def test_restore_on_swapped_gpus_is_exact(run_job, path, seeds):
    saved = run_job(save_from_gpus, [0, 2], path, seeds, world_size=2, min_gpu_count=3)
    assert run_job(restore_on_gpus, [2, 0], path, seeds, world_size=2, min_gpu_count=3) == saved


def restore_with_torch_on_swapped_gpus(directory, uses_map_location):
    device = use_gpu([2, 0][get_rank()])
    state = make_initial_state(device)
    restore_with_torch(state, directory / f"{get_rank()}.pt", device if uses_map_location else None)
    return get_opened_gpus(), {entry["step"].device for entry in state["optim"].state.values()}


def test_plain_torch_on_swapped_gpus_opens_other_gpu(run_job, tmp_path):
    run_job(save_with_torch, [0, 2], tmp_path, world_size=2, min_gpu_count=3)
    for gpus, _ in run_job(
        restore_with_torch_on_swapped_gpus, tmp_path, False, world_size=2, min_gpu_count=3
    ):
        assert gpus >= {0, 2}


def test_plain_torch_with_map_location_moves_step_counters_to_gpu(run_job, tmp_path):
    run_job(save_with_torch, [0, 2], tmp_path, world_size=2, min_gpu_count=3)
    results = run_job(
        restore_with_torch_on_swapped_gpus, tmp_path, True, world_size=2, min_gpu_count=3
    )
    assert [steps for _, steps in results] == [{get_gpu(2)}, {get_gpu(0)}]


# GPU 0 fails, and the job moves to GPU 3.

each_set_device_mode = pytest.mark.parametrize(
    "set_device", [True, False], ids=["set_device", "no set_device"]
)


def resume_and_save_on_gpu_3(old_path, new_path, set_device):
    device = use_gpu(3) if set_device else get_gpu(3)
    state = make_initial_state(device)
    libckpt.restore(state | {"rng": libckpt.RNG()}, old_path)
    assert_trained(state, device)
    libckpt.save(state | {"rng": libckpt.RNG()}, new_path)
    assert_opened(device)
    return sample_generators(device)


@each_set_device_mode
@pytest.mark.parametrize("broken_gpu", [0, None], ids=["broken", "healthy"])
def test_resume_on_gpu_3_never_opens_gpu_0(run_job, tmp_path, broken_gpu, set_device):
    """The case with a healthy GPU 0 detects an access whose error is ignored."""
    paths = [tmp_path / name for name in ("first", "second", "third")]
    [saved] = run_job(save_from_gpus, [0], paths[0])
    for old, new in (paths[:2], paths[1:]):
        [resumed] = run_job(
            resume_and_save_on_gpu_3, old, new, set_device, min_gpu_count=4, broken_gpu=broken_gpu
        )
        assert resumed == saved


def resume_with_torch_on_gpu_3(directory, set_device):
    state = make_initial_state(use_gpu(3) if set_device else get_gpu(3))
    with pytest.raises(RuntimeError, match="uncorrectable ECC"):
        restore_with_torch(state, directory / "0.pt")


@each_set_device_mode
def test_plain_torch_cannot_resume_without_gpu_0(run_job, tmp_path, set_device):
    run_job(save_with_torch, [0], tmp_path)
    run_job(resume_with_torch_on_gpu_3, tmp_path, set_device, broken_gpu=0)


@pytest.mark.gpu_job(broken_gpu=0)
def test_plain_torch_cannot_synchronize_without_gpu_0():
    make_values(4).to(get_gpu(3)).to(CPU, non_blocking=True)
    with pytest.raises(RuntimeError, match="uncorrectable ECC"):
        torch.cuda.synchronize()


# Values that are not parameters or moments.


class Averages:
    """A stateful object that keeps the tensors passed to `load_state_dict`."""

    def __init__(self, **tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, tensors):
        self.tensors = tensors


def save_averages(path):
    averages = Averages(mean=make_values(8).to(use_gpu(0)), counts=make_values(3, seed=1))
    libckpt.save({"averages": averages}, path)


def restore_averages(path, starts_empty):
    device = use_gpu(1)
    averages = Averages(mean=torch.zeros(8).to(device), counts=torch.zeros(3))
    if starts_empty:
        averages = Averages()
    libckpt.restore({"averages": averages}, path)
    assert_tensor_equal(averages.tensors["mean"], make_values(8), device)
    assert_tensor_equal(averages.tensors["counts"], make_values(3, seed=1), CPU)
    assert_opened(device)


@pytest.mark.parametrize("starts_empty", [False, True], ids=["filled", "empty"])
def test_restore_stateful_object_receives_tensors_on_local_gpu(run_job, path, starts_empty):
    run_job(save_averages, path)
    run_job(restore_averages, path, starts_empty, min_gpu_count=2)


def save_per_rank(path):
    tensor = make_values(8, seed=get_rank()).to(use_gpu(get_rank()))
    libckpt.save({"per_rank": libckpt.PerRank(tensor)}, path)


def restore_per_rank(path):
    device = use_gpu(1 - get_rank())
    tensor = torch.zeros(8).to(device)
    libckpt.restore({"per_rank": libckpt.PerRank(tensor)}, path)
    assert_tensor_equal(tensor, make_values(8, seed=get_rank()), device)
    assert_opened(device)


def test_restore_per_rank_tensor_matches_by_rank(run_job, path):
    run_job(save_per_rank, path, world_size=2, min_gpu_count=2)
    run_job(restore_per_rank, path, world_size=2, min_gpu_count=2)
