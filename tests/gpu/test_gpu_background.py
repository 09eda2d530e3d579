"""Background saves from a GPU."""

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
    take_step,
    use_last_gpu,
)

import libckpt

pytestmark = pytest.mark.gpu_job
each_snapshot = pytest.mark.parametrize("snapshot", ["host", "device"])


@each_snapshot
@pytest.mark.parametrize("uses_side_stream", [False, True], ids=["default stream", "side stream"])
def test_save_async_snapshot_is_between_earlier_and_later_work(path, uses_side_stream, snapshot):
    device, size = use_last_gpu(), 1 << 22
    tensor = torch.zeros(size).to(device)
    earlier, later = make_values(size, seed=1).pin_memory(), make_values(size, seed=2).pin_memory()
    libckpt.save_async({"x": tensor}, path).result()  # Pinning memory can wait for the GPU.
    with torch.cuda.stream(
        torch.cuda.Stream() if uses_side_stream else torch.cuda.default_stream()
    ):
        torch.cuda._sleep(500_000_000)
        tensor.copy_(earlier, non_blocking=True)
        pending = libckpt.save_async({"x": tensor}, path, snapshot=snapshot)
        tensor.copy_(later, non_blocking=True)
        torch.cuda.current_stream().synchronize()
    pending.result()
    assert_tensor_equal(libckpt.load(path)["x"], earlier, CPU)
    assert_opened(device)


@each_snapshot
def test_save_async_later_write_on_other_stream_is_not_saved(path, snapshot):
    device, size = use_last_gpu(), 1 << 25  # Two slices of the host buffer.
    tensor, stream = make_values(size).to(device), torch.cuda.Stream()
    for seed in range(2):  # The buffer is pinned only in the second save.
        update = make_values(size, seed=seed + 1).to(device)
        torch.cuda._sleep(500_000_000)
        pending = libckpt.save_async({"x": tensor}, path, snapshot=snapshot)
        with torch.cuda.stream(stream):
            tensor.copy_(update)
        stream.synchronize()
        pending.result()
        assert_tensor_equal(libckpt.load(path)["x"], make_values(size, seed=seed), CPU)


@each_snapshot
@pytest.mark.parametrize("compress", [False, True])
def test_save_async_strided_and_growing_state_is_exact(path, compress, snapshot):
    device = use_last_gpu()
    for row_count in (6, 6, 3000, 3000):
        host_tensor = make_values(row_count, 1500)
        views = [
            lambda t: t.t(),
            lambda t: t[::2, 1:],
            lambda t: t[:, ::3],
            lambda t: t[:2, ::3],
            lambda t: t[0].unfold(0, 100, 1),
            lambda t: t[:0],
            lambda t: t[0].expand(3, -1),
        ]
        libckpt.save_async(
            [view(host_tensor.to(device)) for view in views],
            path,
            compress=compress,
            snapshot=snapshot,
        ).result()
        for loaded, view in zip(libckpt.load(path, device_map="saved"), views, strict=True):
            assert_tensor_equal(loaded, view(host_tensor), device)


@each_snapshot
@pytest.mark.parametrize("max_snapshot_bytes", [None, 0], ids=["snapshot", "no snapshot"])
def test_manager_with_overlap_and_reuse_restores_exactly(path, max_snapshot_bytes, snapshot):
    device = use_last_gpu()
    state = make_trained_state(device) | {"frozen": make_values(1 << 20).to(device)}
    options = {"snapshot": snapshot, "max_snapshot_bytes": max_snapshot_bytes}
    with libckpt.Manager(path, overlap=True, reuse=True, **options) as manager:
        manager.save(1, state)
        manager.save(2, state)
        take_step(state)
        for parameter in state["model"].parameters():  # Simulated steps change nothing.
            parameter.data.copy_(torch.zeros(parameter.shape))
        restored = make_initial_state(device) | {"frozen": torch.zeros(1 << 20).to(device)}
        assert manager.restore_latest(restored) == 2
    assert_trained(restored, device)
    assert_tensor_equal(restored["frozen"], make_values(1 << 20), device)
    assert any(file.stat().st_nlink == 2 for file in manager.path(2).iterdir())
    assert_opened(device)
