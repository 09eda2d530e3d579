"""Saves and restores during a stream capture, which simgpu supports only in the driver API."""

import ctypes
import time
from contextlib import contextmanager

import pytest
import torch
from support.gpus import (
    assert_tensor_equal,
    assert_trained,
    make_trained_state,
    make_values,
    use_last_gpu,
)

import libckpt

pytestmark = pytest.mark.gpu_job

GLOBAL_CAPTURE_MODE = 0


@contextmanager
def capture_stream(stream):
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(stream.cuda_stream)
    with torch.cuda.stream(stream):
        assert driver.cuStreamBeginCapture_v2(handle, GLOBAL_CAPTURE_MODE) == 0
        yield
        error = driver.cuStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))
    assert error == 0, f"the capture was invalidated (CUDA error {error})"


@pytest.mark.parametrize("call", ["save", "save_async", "restore"])
def test_call_during_capture_is_rejected_and_changes_nothing(path, call):
    device = use_last_gpu()
    libckpt.save(make_trained_state(device, seed=1), path)
    state = make_trained_state(device, seed=2)
    with (
        capture_stream(torch.cuda.Stream()),
        pytest.raises(libckpt.InvalidError, match="CUDA graph is being captured") as caught,
    ):
        getattr(libckpt, call)(state, path)
    assert "partly overwritten" not in str(caught.value)
    assert_trained(state, device, seed=2)
    libckpt.restore(state, path)
    assert_trained(state, device, seed=1)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"snapshot": "device"}], ids=str)
def test_background_save_does_not_invalidate_capture(path, options):
    device, stream, expected = use_last_gpu(), torch.cuda.Stream(), make_values(1 << 25)
    model = torch.nn.ParameterList([expected.to(device)])
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
    for _ in range(2):  # The host buffer is pinned only in the second save.
        pending = libckpt.save_async(state, path, **options)
        with capture_stream(stream):
            while not pending.done():
                time.sleep(0.01)
        pending.result()
        assert_tensor_equal(libckpt.load(path, device_map=device)["model"]["0"], expected, device)
