"""Layouts, sizes and dtypes of GPU tensors, and the device memory that saves and restores use."""

import pytest
import torch
from support.gpus import (
    CPU,
    assert_opened,
    assert_tensor_equal,
    assert_trained,
    get_gpu_count,
    get_opened_gpus,
    get_rank,
    make_initial_state,
    make_trained_state,
    make_values,
    use_gpu,
    use_last_gpu,
)
from torch.nn.parallel import DistributedDataParallel

import libckpt

pytestmark = pytest.mark.gpu_job

# The shape of a contiguous tensor, and a view of it. Only contiguous tensors are moved here,
# because torch copies the others with a kernel.
VIEWS = {
    "transposed": ((3, 5), lambda t: t.T),
    "every second row": ((7, 5), lambda t: t[::2]),
    "every second column": ((5, 7), lambda t: t[:, ::2]),
    "inner block": ((6, 7, 8), lambda t: t[1:5, 2:6, 3:7]),
    "offset": ((9,), lambda t: t[3:8]),
    "channels last": ((2, 4, 5, 3), lambda t: t.permute(0, 3, 1, 2)),
    "40 MB transposed": ((2500, 4001), lambda t: t.T),
    "every second column of 16 MB": ((1000, 4001), lambda t: t[:, 1::2]),
}


def make_sequence_tensor(shape):
    return torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.int32).view(shape)


@pytest.mark.parametrize("layout", VIEWS)
def test_strided_tensor_is_saved_and_restored_in_place(path, layout):
    device = use_last_gpu()
    shape, view = VIEWS[layout]
    original = make_sequence_tensor(shape)
    libckpt.save({"x": view(original.to(device))}, path)
    assert_tensor_equal(libckpt.load(path)["x"], view(original), CPU)

    expected = -original  # Elements outside the view must not change.
    base = expected.to(device)
    libckpt.restore({"x": view(base)}, path)
    view(expected).copy_(view(original))
    assert_tensor_equal(base, expected, device)
    assert_opened(device)


def test_expanded_tensor_is_saved(path):
    device = use_last_gpu()
    row, column = make_sequence_tensor((1, 5)), make_sequence_tensor((4, 1))
    libckpt.save(
        {"rows": row.to(device).expand(4, 5), "cols": column.to(device).expand(4, 5)}, path
    )
    loaded = libckpt.load(path)
    assert_tensor_equal(loaded["rows"], row.expand(4, 5), CPU)
    assert_tensor_equal(loaded["cols"], column.expand(4, 5), CPU)


CONTENTS = {
    "many small": lambda: [make_values(1 + i % 37, seed=i) for i in range(2000)],
    "100 MB": lambda: [make_sequence_tensor((25_000_003,)), make_values(3)],
    "empty and scalar": lambda: [
        make_values(0),
        make_values(3, 0, 2),
        make_values(),
        make_values(2),
    ],
    "dtypes": lambda: [
        make_values(33, 7).mul(50).to(dtype)
        for dtype in (torch.bfloat16, torch.int8, torch.float16, torch.float64, torch.complex64)
    ],
}


@pytest.mark.parametrize("contents", CONTENTS)
def test_round_trip_needs_no_device_memory(path, contents):
    device = use_last_gpu()
    originals = CONTENTS[contents]()
    sources = {f"t{i}": tensor.to(device) for i, tensor in enumerate(originals)}
    targets = {f"t{i}": torch.zeros_like(tensor).to(device) for i, tensor in enumerate(originals)}
    addresses = [tensor.data_ptr() for tensor in targets.values()]
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()

    libckpt.save(sources, path)
    libckpt.restore(targets, path)
    assert torch.cuda.max_memory_allocated() == initial_bytes
    assert [tensor.data_ptr() for tensor in targets.values()] == addresses
    loaded = libckpt.load(path, device_map=device)
    for name, original in zip(targets, originals, strict=True):
        assert_tensor_equal(targets[name], original, device, name)
        assert_tensor_equal(loaded[name], original, device, name)
    assert_opened(device)


def list_gpu_tensors(state):
    entries = state["optim"].state.values()
    return [*state["model"].parameters(), *(t for e in entries for t in e.values() if t.is_cuda)]


def test_restore_updates_existing_parameters_and_moments_in_place(path):
    device = use_last_gpu()
    libckpt.save(make_trained_state(CPU), path)
    state = make_trained_state(device, seed=1)
    addresses = [tensor.data_ptr() for tensor in list_gpu_tensors(state)]
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    libckpt.restore(state, path)
    assert torch.cuda.max_memory_allocated() == initial_bytes
    assert [tensor.data_ptr() for tensor in list_gpu_tensors(state)] == addresses
    assert_trained(state, device)


def test_restore_allocates_new_moments_once(path):
    device = use_last_gpu()
    libckpt.save(make_trained_state(CPU), path)
    state = make_initial_state(device)
    torch.cuda.reset_peak_memory_stats()
    parameter_bytes = torch.cuda.memory_allocated()
    libckpt.restore(state, path)
    assert (
        torch.cuda.max_memory_allocated() == 3 * parameter_bytes
    )  # Adam has two moments for each.
    assert_trained(state, device)


def make_tied_model(weight):
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2)))
    model[0].weight = model[1].weight = torch.nn.Parameter(weight)
    return model


def count_stored_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def test_tied_weight_is_stored_once_and_stays_tied(path):
    device = use_last_gpu()
    weight = make_values(1024, 1024)
    libckpt.save({"model": make_tied_model(weight.to(device))}, path)
    assert count_stored_bytes(path) < 1.5 * weight.nbytes

    model = make_tied_model(torch.zeros_like(weight).to(device))
    libckpt.restore({"model": model}, path)
    assert model[0].weight is model[1].weight
    assert_tensor_equal(model[0].weight, weight, device)
    loaded = libckpt.load(path, device_map=device)["model"]
    assert_tensor_equal(loaded["0.weight"], weight, device)
    assert_tensor_equal(loaded["1.weight"], weight, device)


@pytest.mark.parametrize(
    ("saved_dtype", "target_dtype"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)],
    ids=str,
)
def test_restore_other_dtype_requires_cast(path, saved_dtype, target_dtype):
    device = use_last_gpu()
    original, zeros = (
        make_values(700, 1001, dtype=saved_dtype),
        torch.zeros(700, 1001, dtype=target_dtype),
    )
    libckpt.save({"x": original.to(device)}, path)
    target = zeros.to(device)
    with pytest.raises(libckpt.Error):
        libckpt.restore({"x": target}, path)
    assert_tensor_equal(target, zeros, device)
    libckpt.restore({"x": target}, path, cast=True)
    assert_tensor_equal(target, original.to(target_dtype), device)


def make_ddp_model(device, seed):
    model = torch.nn.Linear(1024, 1024, bias=False)
    model.weight.data = make_values(1024, 1024, seed=seed)
    # The first broadcast needs kernels, and the ranks are equal without it.
    return DistributedDataParallel(model.to(device), device_ids=[device], init_sync=False)


@pytest.mark.gpu_job(world_size=2)
def test_ddp_model_is_written_once(path):
    device = use_gpu((-1 - get_rank()) % get_gpu_count())
    source, target = make_ddp_model(device, seed=0), make_ddp_model(device, seed=1)
    opened_by_torch = get_opened_gpus()
    weight = make_values(1024, 1024)

    libckpt.save({"model": source}, path)
    assert weight.nbytes <= count_stored_bytes(path) < 1.5 * weight.nbytes
    assert_tensor_equal(libckpt.load(path)["model"]["weight"], weight, CPU)
    libckpt.restore({"model": target}, path)
    assert_tensor_equal(target.module.weight, weight, device)
    assert get_opened_gpus() == opened_by_torch
