"""Tests for real GPUs only: CUDA graphs, torch.compile, other allocators and fused optimizers."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support.gpu_training import assert_tensors_equal, copy_tensors, make_state, train_steps

import libckpt

pytestmark = pytest.mark.gpu_job(real_gpus=True)

SAVE_OPTIONS = [{}, {"overlap": True}, {"snapshot": "device"}]
each_save_mode = pytest.mark.parametrize("options", SAVE_OPTIONS, ids=str)


def check_resume(path, options):
    state = make_state(3000, fused=True)
    for _ in range(2):  # The host buffer is pinned only in the second save.
        train_steps(state, 1)
        pending = libckpt.save_async(state, path, **options)
        train_steps(state, 5)
        pending.result()
    resumed = make_state(3000, seed=1, fused=True)
    libckpt.restore(resumed, path)
    train_steps(resumed, 5)
    assert_tensors_equal(resumed, copy_tensors(state))


@each_save_mode
def test_resume_with_fused_steps_during_save_is_exact(path, options):
    check_resume(path, options)


def check_allocator(path):
    for options in SAVE_OPTIONS:
        check_resume(path, options)
    matrix = torch.randn(6000, 6000, device="cuda")
    views = {"columns": matrix[:, 5:4000], "transposed": matrix.t(), "rows": list(matrix[:50])}
    views["small"] = small = [torch.randn(512, device="cuda") for _ in range(3000)]
    expected, expected_small = matrix.clone(), torch.stack(small)
    for save in (libckpt.save, lambda *args: libckpt.save_async(*args, snapshot="device").result()):
        save(views, path)
        torch._foreach_zero_([matrix, *small])
        libckpt.restore(views, path)
        assert torch.equal(matrix, expected) and torch.equal(torch.stack(small), expected_small)


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_round_trip_with_other_allocator_is_exact(path, setting):
    """PyTorch chooses its allocator on import, so this needs a new interpreter."""
    program = "import sys; sys.path[:1] = sys.argv[2:]; import test_gpu_training as tests"
    program += "; tests.check_allocator(sys.argv[1])"
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}
    command = [sys.executable, "-c", program, path, *Path(__file__).parents[:2]]
    assert subprocess.run(command, env=environment).returncode == 0


@each_save_mode
def test_graph_captured_during_background_save_replays(path, options):
    state, ones, stream = make_state(4096), torch.ones(1024, device="cuda"), torch.cuda.Stream()
    train_steps(state, 1)
    pending, capture_count = libckpt.save_async(state, path, **options), 0
    while not pending.done():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            doubled = ones * 2
            time.sleep(0.01)
            graph.capture_end()
        graph.replay()
        assert doubled.sum().item() == 2048
        capture_count += 1
    pending.result()
    assert capture_count > 0


def test_captured_optimizer_step_sees_restored_state(path):
    state = make_state(capturable=True, lr=torch.tensor(1e-3, device="cuda"))
    model, optimizer = state["model"], state["optim"]
    model(torch.randn(8, 1024, device="cuda")).sum().backward()
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    libckpt.save(state, path)
    graph.replay()
    expected = copy_tensors(state)
    graph.replay()
    libckpt.restore(state, path)
    graph.replay()
    assert_tensors_equal(state, expected)

    optimizer.param_groups[0]["lr"].zero_()
    weight = model[0].weight.clone()
    graph.replay()
    assert torch.equal(model[0].weight, weight)


def test_resume_of_compiled_model_is_exact(path):
    state = make_state()
    forward = torch.compile(state["model"], mode="reduce-overhead")
    with libckpt.Manager(path, keep=2, snapshot="device") as manager:
        for step in range(1, 4):
            train_steps(state, 1, forward)
            manager.save(step, state)
        train_steps(state, 3, forward)
        expected = copy_tensors(state)
        assert manager.restore_latest(state) == 3
    train_steps(state, 3, forward)
    assert_tensors_equal(state, expected)


def measure_extra_bytes(function, *args, **kwargs):
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    function(*args, **kwargs)
    return torch.cuda.max_memory_allocated() - initial_bytes


def test_restore_into_stepped_optimizer_allocates_no_second_state(path):
    state = make_state(4096)
    train_steps(state, 1)
    libckpt.save(state, path)
    assert measure_extra_bytes(libckpt.restore, state, path) < 1 << 20


def test_restore_with_cast_uses_bounded_gpu_memory(path):
    source = torch.randn(1 << 28, device="cuda")
    libckpt.save({"x": source}, path)
    target = torch.empty_like(source, dtype=torch.bfloat16)
    assert measure_extra_bytes(libckpt.restore, {"x": target}, path, cast=True) < 192 << 20
    assert torch.equal(target, source.bfloat16())


@each_save_mode
def test_data_loader_forked_during_save_does_not_corrupt_checkpoint(path, options):
    state = make_state(4096)
    train_steps(state, 1)
    expected, pending = copy_tensors(state), libckpt.save_async(state, path, **options)
    loader = torch.utils.data.DataLoader(range(100), 10, num_workers=2, pin_memory=True)
    assert sum(int(batch.sum()) for batch in loader) == 4950
    pending.result()
    train_steps(state, 1)
    libckpt.restore(state, path)
    assert_tensors_equal(state, expected)
