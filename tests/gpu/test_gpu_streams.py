"""Saves and restores are ordered with the work on the caller's current stream."""

import pytest
import torch
from support.gpus import CPU, assert_tensor_equal, make_values, use_last_gpu

import libckpt

pytestmark = [
    pytest.mark.gpu_job,
    pytest.mark.parametrize(
        "uses_side_stream", [False, True], ids=["default stream", "side stream"]
    ),
    pytest.mark.parametrize("size", [64, 1 << 22], ids=["small", "16 MB"]),
]


def make_tensor_and_stream(size, uses_side_stream):
    """Returns a synchronized tensor of zeros, and the stream to make current."""
    tensor = torch.zeros(size).to(use_last_gpu())
    stream = torch.cuda.Stream() if uses_side_stream else torch.cuda.default_stream()
    torch.cuda.synchronize()
    return tensor, stream


def enqueue_delayed_copy(target, source):
    """Enqueues a delayed copy on the current stream. simgpu defers it until a synchronization."""
    torch.cuda._sleep(500_000_000)  # Cycles: about a quarter of a second on a real GPU.
    target.copy_(source, non_blocking=True)


def warm_up(tensor, path):
    """A first call allocates pinned memory, which can wait for the GPU and so hide a race."""
    libckpt.save({"x": tensor}, path)
    libckpt.restore({"x": tensor}, path)


def test_unordered_read_misses_pending_copy(size, uses_side_stream):
    """Verifies that the race in the other tests occurs without synchronization."""
    tensor, stream = make_tensor_and_stream(size, uses_side_stream)
    source, observed = make_values(size).pin_memory(), make_values(size).pin_memory()
    other_stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        enqueue_delayed_copy(tensor, source)
    with torch.cuda.stream(other_stream):
        observed.copy_(tensor)
    assert_tensor_equal(observed, torch.zeros(size), CPU)


def test_save_waits_for_pending_copy(path, size, uses_side_stream):
    tensor, stream = make_tensor_and_stream(size, uses_side_stream)
    source = make_values(size).pin_memory()
    warm_up(tensor, path)
    with torch.cuda.stream(stream):
        enqueue_delayed_copy(tensor, source)
        libckpt.save({"x": tensor}, path)
    assert_tensor_equal(libckpt.load(path)["x"], source, CPU)


def test_restore_is_not_overwritten_by_pending_copy(path, size, uses_side_stream):
    tensor, stream = make_tensor_and_stream(size, uses_side_stream)
    stale = make_values(size, seed=1).pin_memory()
    warm_up(tensor, path)
    libckpt.save({"x": make_values(size)}, path)
    with torch.cuda.stream(stream):
        enqueue_delayed_copy(tensor, stale)
        libckpt.restore({"x": tensor}, path)
    torch.cuda.synchronize()
    assert_tensor_equal(tensor, make_values(size), tensor.device)


def test_restore_waits_for_pending_read(path, size, uses_side_stream):
    tensor, stream = make_tensor_and_stream(size, uses_side_stream)
    observed = make_values(size, seed=1).pin_memory()
    warm_up(tensor, path)
    libckpt.save({"x": make_values(size)}, path)
    with torch.cuda.stream(stream):
        enqueue_delayed_copy(observed, tensor)
        libckpt.restore({"x": tensor}, path)
    torch.cuda.synchronize()
    assert_tensor_equal(observed, torch.zeros(size), CPU)


def test_restored_values_are_visible_on_any_stream(path, size, uses_side_stream):
    tensor, stream = make_tensor_and_stream(size, uses_side_stream)
    other_stream = torch.cuda.Stream()
    libckpt.save({"x": make_values(size)}, path)
    with torch.cuda.stream(stream):
        libckpt.restore({"x": tensor}, path)
    with torch.cuda.stream(other_stream):
        assert_tensor_equal(tensor, make_values(size), tensor.device)


def test_load_is_not_overwritten_through_reused_memory(path, size, uses_side_stream):
    """PyTorch reuses a freed block immediately, even if its stream has a pending write to it."""
    tensor, stream = make_tensor_and_stream(size, uses_side_stream)
    stale = make_values(size, seed=1).pin_memory()
    warm_up(tensor, path)
    libckpt.save({"x": make_values(size)}, path)
    with torch.cuda.stream(stream):
        enqueue_delayed_copy(torch.empty_like(tensor), stale)
        loaded = libckpt.load(path, device_map=tensor.device)["x"]
    torch.cuda.synchronize()
    assert_tensor_equal(loaded, make_values(size), tensor.device)
