"""Calls on a stream that makes no progress, as when a collective waits for a lost rank."""

import ctypes
import os
import signal
import threading

import pytest
import torch
from support.gpus import CPU, assert_tensor_equal, get_rank, make_values, use_last_gpu

import libckpt


def stall_stream():
    """Blocks the current stream until the returned function is called."""
    libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 0)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    assert ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, libc.sem_wait, semaphore) == 0

    def resume_stream():
        libc.sem_post(semaphore)
        torch.cuda.synchronize()

    return resume_stream


@pytest.mark.gpu_job
@pytest.mark.parametrize("call", ["save", "save_async", "restore"])
def test_call_on_stalled_stream_is_interrupted_by_sigint(path, call):
    state = {"x": make_values(1000).to(use_last_gpu())}
    libckpt.save({"x": make_values(1000, seed=1)}, path)
    resume_stream = stall_stream()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        getattr(libckpt, call)(state, path)
    resume_stream()
    assert_tensor_equal(libckpt.load(path)["x"], make_values(1000, seed=1), CPU)


@pytest.mark.gpu_job(world_size=2)
def test_save_async_with_stalled_stream_times_out_and_names_rank(path):
    state = {"x": make_values(1000).to(use_last_gpu())}
    resume_stream = stall_stream() if get_rank() == 1 else torch.cuda.synchronize
    with pytest.raises(libckpt.DeadlineError, match="rank 1"):
        libckpt.save_async(state, path, timeout=1).result()
    resume_stream()
