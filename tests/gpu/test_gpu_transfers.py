"""Batched copies: their values for any view, and the number of driver calls."""

import logging.handlers
import random

import pytest
import torch
from support.gpus import (
    CPU,
    assert_opened,
    assert_tensor_equal,
    get_call_count,
    make_values,
    use_last_gpu,
)

import libckpt

each_format = pytest.mark.parametrize("format", ["ckpt", "safetensors"])
DTYPES = (torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex128)


def make_view_function(generator):
    """Returns a shape, and a function that permutes and slices a tensor of that shape."""
    shape = generator.choice([(700, 900), (3, 5, 7), (60, 70, 3, 3), (500_000,), (40, 2, 3000)])
    slices = tuple(slice(generator.randrange(2), None, generator.choice([1, 1, 2])) for _ in shape)
    order = generator.sample(range(len(shape)), len(shape))
    return shape, lambda tensor: tensor[slices].permute(order)


def check_random_views(path, case_count):
    device, generator = use_last_gpu(), random.Random(0)
    for case in range(case_count):
        shape, make_view = make_view_function(generator)
        dtype = generator.choice(DTYPES)
        source, expected = ((make_values(*shape, seed=seed) * 100).to(dtype) for seed in (1, 2))
        formats = ["ckpt", "torch"] + ["safetensors"] * (dtype != torch.complex128)
        options = {"format": generator.choice(formats)} if case % 4 else {"compress": True}
        libckpt.save({"x": make_view(source.to(device))}, path / str(case), **options)
        assert_tensor_equal(libckpt.load(path / str(case))["x"], make_view(source), CPU)

        target = expected.to(device)
        libckpt.restore({"x": make_view(target)}, path / str(case))
        make_view(expected).copy_(make_view(source))
        assert_tensor_equal(target, expected, device)
    assert_opened(device)


@pytest.mark.gpu_job
def test_round_trip_of_random_views_changes_only_the_view(path):
    check_random_views(path, 40)


@pytest.mark.gpu_job(real_gpus=False, env={"SIMGPU_NO_BATCH": "1"})
def test_round_trip_without_batch_api_is_exact(path):
    check_random_views(path, 8)


@pytest.mark.gpu_job
def test_round_trip_without_free_gpu_memory_is_exact(path):
    device, expected = use_last_gpu(), make_values(4096, 2048)
    source, target = expected.to(device).t(), torch.zeros(4096, 2048).to(device)
    torch.cuda.set_per_process_memory_fraction(0.0)
    libckpt.save({"x": source}, path)
    libckpt.restore({"x": target.t()}, path)
    assert_tensor_equal(target, expected, device)


@pytest.mark.gpu_job
def test_restore_of_transposed_tensor_uses_bounded_gpu_memory(path):
    device = use_last_gpu()
    libckpt.save({"x": make_values(4096, 4096)}, path)
    target = torch.empty(4096, 4096, device=device)
    libckpt.restore({"x": target.t()}, path)
    assert 0 < torch.cuda.max_memory_allocated() - target.nbytes <= 10 << 20
    assert_tensor_equal(target, make_values(4096, 4096).t(), device)


def count_copy_calls(function, *args, **kwargs):
    initial_count = get_call_count("copy")
    function(*args, **kwargs)
    return get_call_count("copy") - initial_count


def save_in_background(state, path, **options):
    libckpt.save_async(state, path, **options).result()


@each_format
@pytest.mark.gpu_job(real_gpus=False)
def test_20000_small_tensors_take_under_200_copy_calls(path, format):
    device, expected = use_last_gpu(), make_values(20_000, 32, 32)
    source, target = expected.to(device), torch.zeros_like(expected).to(device)
    assert count_copy_calls(libckpt.save, list(source), path, format=format) < 200
    assert count_copy_calls(libckpt.restore, list(target), path) < 200
    assert_tensor_equal(target, expected, device)
    for snapshot in ("host", "device") if format == "ckpt" else ():
        assert count_copy_calls(save_in_background, list(source), path, snapshot=snapshot) < 200


@each_format
@pytest.mark.parametrize("side_length", [4096, 4001])
@pytest.mark.gpu_job(real_gpus=False)
def test_transposed_64_mb_tensor_takes_under_50_copy_calls(path, side_length, format):
    device, expected = use_last_gpu(), make_values(side_length, side_length)
    source, target = expected.to(device), torch.zeros_like(expected).to(device)
    save_call_count = count_copy_calls(libckpt.save, {"x": source.t()}, path, format=format)
    # Other formats are written in spans of 2 MiB, and a span's two partial rows take a call each.
    assert save_call_count < (50 if format == "ckpt" else 100)
    assert count_copy_calls(libckpt.restore, {"x": target.t()}, path) < 50
    assert_tensor_equal(target, expected, device)


@pytest.mark.gpu_job(real_gpus=False)
def test_calls_after_the_first_create_no_stream(path):
    device = use_last_gpu()
    libckpt.save({"x": make_values(1).to(device)}, path)
    stream_count = get_call_count("stream")
    state = {"x": make_values(3000, 3000).to(device), "y": make_values(500, 500).to(device).t()}
    for snapshot in ("host", "device"):
        save_in_background(state, path, snapshot=snapshot)
    libckpt.restore(state, path)
    libckpt.save(state, path, format="safetensors")
    libckpt.load(path, device_map=device)
    assert get_call_count("stream") == stream_count
    assert_opened(device)


@pytest.mark.gpu_job(real_gpus=False, env={"SIMGPU_FAIL_PINNING": "1"})
def test_pinning_failure_is_logged_once(path):
    device, expected = use_last_gpu(), make_values(3000, 3000)
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("libckpt").addHandler(handler)
    for _ in range(2):
        save_in_background({"x": expected.to(device)}, path)
        assert_tensor_equal(libckpt.load(path, device_map=device)["x"], expected, device)
    [record] = handler.buffer
    assert "failed to pin host memory" in record.getMessage()
