"""How much GPU memory `snapshot="device"` allocates, and that it frees all of it."""

import pytest
import torch
from support.gpus import (
    CPU,
    assert_opened,
    assert_tensor_equal,
    assert_trained,
    make_initial_state,
    make_trained_state,
    make_values,
    use_last_gpu,
)

import libckpt

pytestmark = pytest.mark.gpu_job

MIB = 1 << 20
STATE_BYTES = 192 * MIB


def limit_memory(size):
    """Limits the process's GPU memory to `size` bytes plus libckpt's margin of 5%."""
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(size / total + 0.05)


def allocate_activations(*sizes):
    return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]


def measure_snapshot_bytes(state, path, **options):
    """Saves `state`, overwrites "x", checks the checkpoint, and returns the bytes allocated."""
    expected = state["x"].cpu()
    key = "allocated_bytes.all.allocated"
    initial_total, initial_bytes = torch.cuda.memory_stats()[key], torch.cuda.memory_allocated()
    pending = libckpt.save_async(state, path, snapshot="device", **options)
    state["x"].copy_(-expected)
    pending.result()
    assert torch.cuda.memory_allocated() == initial_bytes
    assert_tensor_equal(libckpt.load(path)["x"], expected, CPU)
    return torch.cuda.memory_stats()[key] - initial_total


def make_state():
    return {"x": make_values(STATE_BYTES // 4).to(use_last_gpu())}


@pytest.mark.parametrize(("spare_mib", "expected_mib"), [(200, 192), (140, 128), (10, 0)])
def test_device_snapshot_allocates_only_memory_above_peak(path, spare_mib, expected_mib):
    state = make_state()
    limit_memory(STATE_BYTES + (1024 + spare_mib) * MIB)
    for _ in range(3):  # Earlier snapshots must not count towards the peak.
        allocate_activations(1024 * MIB)
        assert measure_snapshot_bytes(state, path) == expected_mib * MIB
    assert_opened(state["x"].device)


def test_device_snapshot_after_empty_cache_respects_peak(path):
    state = make_state()
    limit_memory(STATE_BYTES + (1024 + 70) * MIB)
    allocate_activations(1024 * MIB)
    torch.cuda.empty_cache()
    for _ in range(2):
        assert measure_snapshot_bytes(state, path) == 64 * MIB


def test_device_snapshot_shrinks_when_peak_grows(path):
    state = make_state()
    limit_memory(STATE_BYTES + (1024 + 200) * MIB)
    allocate_activations(1024 * MIB)
    assert measure_snapshot_bytes(state, path) == STATE_BYTES
    allocate_activations(1024 * MIB, 128 * MIB)
    assert measure_snapshot_bytes(state, path) == 64 * MIB


def test_device_snapshot_before_first_step_leaves_most_memory_free(path):
    state = make_state()
    limit_memory(STATE_BYTES + 600 * MIB)
    assert measure_snapshot_bytes(state, path) == 64 * MIB


def test_device_snapshot_with_overlap_defers_remaining_tensors(path):
    state = make_state()
    state |= make_trained_state(state["x"].device)
    limit_memory(STATE_BYTES + (1024 + 70) * MIB)
    allocate_activations(1024 * MIB)
    assert measure_snapshot_bytes(state, path, overlap=True) == 64 * MIB
    restored = make_initial_state(state["x"].device)
    libckpt.restore(restored, path)
    assert_trained(restored, state["x"].device)


def test_device_snapshot_is_freed_after_failed_save(path):
    state = make_state()
    path.write_text("not a checkpoint")
    with pytest.raises(libckpt.Error):
        libckpt.save_async(state, path / "step", snapshot="device").result()
    assert torch.cuda.max_memory_allocated() > STATE_BYTES == torch.cuda.memory_allocated()


@pytest.mark.gpu_job(min_gpu_count=2)
def test_device_snapshot_of_two_gpus_and_host_is_exact(path):
    expected = {
        name: make_values(1000, 300, seed=i) for i, name in enumerate(["cuda:1", "cpu", "cuda:0"])
    }
    state = {name: tensor.to(name) for name, tensor in expected.items()}
    for _ in range(2):
        libckpt.save_async(state, path, snapshot="device").result()
        for name, tensor in libckpt.load(path, device_map="saved").items():
            assert_tensor_equal(tensor, expected[name], torch.device(name))


def test_unknown_snapshot_location_is_rejected(path):
    with pytest.raises(libckpt.InvalidError, match="snapshot is 'gpu'"):
        libckpt.save_async({}, path, snapshot="gpu")
    with pytest.raises(libckpt.InvalidError, match="snapshot is 'gpu'"):
        libckpt.Manager(path, snapshot="gpu")
