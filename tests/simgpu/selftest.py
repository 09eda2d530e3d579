"""Checks simgpu against the installed CUDA build of PyTorch: run python selftest.py [CHECK...]

A context lasts until its process exits, so each check runs in a new process.
"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest

import torch

CHECKS = {}


def register_check(exit_code=0, **environment):
    def register(function):
        CHECKS[function.__name__] = (function, exit_code, environment)
        return function

    return register


def get_opened_devices():
    """Returns the physical devices on which this process has created a context, in order."""
    with open(os.environ["SIMGPU_CONTEXT_LOG"]) as context_log:
        return [
            int(device) for pid, device in map(str.split, context_log) if int(pid) == os.getpid()
        ]


def run_python(code):
    return subprocess.run(
        [sys.executable, "-c", "import torch; " + code], capture_output=True, text=True, timeout=120
    )


def call_driver(name, *arguments):
    """Calls the driver API as a library would: through dlopen and cuGetProcAddress."""
    function = ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2(
        name.encode(), ctypes.byref(function), 12000, ctypes.c_uint64(0), None
    )
    result = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arguments))(function.value)(
        *arguments
    )
    assert result == 0, f"{name} returned {result}"


@register_check()
def check_queries_create_no_context():
    assert torch.cuda.device_count() == 4 and torch.cuda.is_available()
    assert torch.cuda.get_device_properties(3).pci_bus_id == 4
    assert get_opened_devices() == []


@register_check()
def check_round_trip_opens_only_its_device():
    values = torch.randn(1000)
    assert torch.equal(values.to("cuda:2").cpu(), values)
    assert get_opened_devices() == [2]


@register_check(CUDA_VISIBLE_DEVICES="3,1")
def check_visible_devices_are_renumbered():
    assert torch.cuda.device_count() == 2
    torch.ones(1).to("cuda:0")
    assert get_opened_devices() == [3]


@register_check()
def check_torch_load_opens_saved_device():
    assert run_python("torch.save(torch.arange(4).to('cuda:0'), 'saved.pt')").returncode == 0
    torch.cuda.set_device(1)
    assert torch.load("saved.pt", map_location="cuda:1").tolist() == [0, 1, 2, 3]
    assert get_opened_devices() == [1]
    assert torch.load("saved.pt").tolist() == [0, 1, 2, 3] and get_opened_devices() == [1, 0]


@register_check(SIMGPU_EXCLUSIVE="1")
def check_exclusive_device_rejects_second_process():
    torch.ones(1).to("cuda:1")
    assert "busy or unavailable" in run_python("torch.ones(1).to('cuda:1')").stderr
    assert run_python("torch.ones(1).to('cuda:2')").returncode == 0


@register_check(SIMGPU_BROKEN="0")
def check_pinning_requires_working_current_device():
    with unittest.TestCase().assertRaisesRegex(RuntimeError, "uncorrectable ECC"):
        torch.ones(4).pin_memory()
    torch.cuda.set_device(3)
    assert torch.ones(4).pin_memory().is_pinned() and get_opened_devices() == [3]


@register_check()
def check_call_without_device_opens_device_0():
    torch.ones(1).to("cuda:2")
    torch.cuda.synchronize()
    assert get_opened_devices() == [2, 0]


@register_check()
def check_peer_copy_opens_all_devices():
    torch.ones(1).to("cuda:2").to("cuda:1")
    assert sorted(get_opened_devices()) == [0, 1, 2, 3]


@register_check()
def check_driver_api_reads_torch_memory():
    values = torch.randn(100)
    tensor, result = values.to("cuda:2"), torch.zeros(100)
    ordinal, context = ctypes.c_int(), ctypes.c_void_p()
    call_driver("cuInit", 0)
    device_ordinal_attribute = 9
    call_driver(
        "cuPointerGetAttribute", ctypes.byref(ordinal), device_ordinal_attribute, tensor.data_ptr()
    )
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal.value)
    call_driver("cuCtxPushCurrent", context)
    call_driver("cuMemcpyDtoH", result.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    call_driver("cuCtxPopCurrent", None)
    call_driver("cuDevicePrimaryCtxRelease", ordinal.value)
    assert (
        torch.equal(result, values)
        and torch.equal(tensor.cpu(), values)
        and get_opened_devices() == [2]
    )


@register_check()
def check_entry_points_match_requested_version():
    library, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    for name, version, symbol in [
        (b"cuMemAlloc", 12000, library.cuMemAlloc_v2),
        (b"cuCtxGetDevice", 12000, library.cuCtxGetDevice),
        (b"cuCtxGetDevice", 13000, library.cuCtxGetDevice_v2),
        (b"cuLaunchHostFunc", 12000, library.cuLaunchHostFunc),
        (b"cuStreamGetDevice", 12000, None),
    ]:
        library.cuGetProcAddress_v2(name, ctypes.byref(address), version, ctypes.c_uint64(0), None)
        assert address.value == ctypes.cast(symbol, ctypes.c_void_p).value, (name, version)


@register_check()
def check_rng_state_round_trips():
    torch.cuda.set_device(1)
    torch.cuda.manual_seed(7)
    state = torch.cuda.get_rng_state()
    torch.rand(8, device="cuda")
    assert not torch.equal(torch.cuda.get_rng_state(), state)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.cuda.get_rng_state(), state) and get_opened_devices() == [1]


@register_check()
def check_missing_synchronization_reads_stale_data():
    torch.cuda.set_device(1)
    source, pinned, side_stream = (
        torch.ones(8).pin_memory(),
        torch.zeros(8).pin_memory(),
        torch.cuda.Stream(),
    )
    tensor = source.to("cuda", non_blocking=True)
    with torch.cuda.stream(side_stream):
        assert tensor.cpu().sum() == 0  # Nothing orders this after the upload.
        side_stream.wait_stream(torch.cuda.default_stream())
        pinned.copy_(tensor, non_blocking=True)
    assert pinned.sum() == 0
    side_stream.record_event().synchronize()
    assert pinned.sum() == 8


@register_check()
def check_host_function_runs_without_synchronization():
    pinned, sums = torch.zeros(8).pin_memory(), []
    pinned.copy_(torch.ones(8).cuda(), non_blocking=True)
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: sums.append(pinned.sum().item()))
    call_driver("cuLaunchHostFunc", None, callback, None)
    deadline = time.monotonic() + 10
    while not sums and time.monotonic() < deadline:
        time.sleep(0.01)
    assert sums == [8]


@register_check(exit_code=-signal.SIGSEGV)
def check_device_pointer_dereference_crashes():
    tensor = torch.ones(4).cuda()
    ctypes.string_at(tensor.data_ptr(), 4)


def run_check(name):
    _, exit_code, settings = CHECKS[name]
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("SIMGPU_", "CUDA_VISIBLE_"))
    }
    with tempfile.TemporaryDirectory() as directory:
        context_log = os.path.join(directory, "contexts.log")
        open(context_log, "w").close()
        defaults = {
            "SIMGPU_DEVICES": "4",
            "SIMGPU_CONTEXT_LOG": context_log,
            "SIMGPU_LOCK_DIR": directory,
        }
        command = [sys.executable, os.path.abspath(__file__), "--child", name]
        child = subprocess.run(
            command, env=inherited | defaults | settings, cwd=directory, timeout=300
        )
    passed = child.returncode == exit_code
    print("ok    " if passed else "FAILED", name, flush=True)
    return passed


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        CHECKS[sys.argv[2]][0]()
    elif torch.version.cuda is None:
        sys.exit(f"torch {torch.__version__} is not a CUDA build")
    else:
        print("torch", torch.__version__, "for CUDA", torch.version.cuda, flush=True)
        sys.exit(0 if all([run_check(name) for name in sys.argv[1:] or CHECKS]) else 1)
