"""Helpers for code that runs inside a job.

Simulated GPUs run no kernels, so values are created on the CPU, moved by plain copies and compared
on the CPU. Checks that need a kernel run only if `USE_REAL_GPUS`.
"""

import ctypes
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist

USE_REAL_GPUS = os.environ.get("LIBCKPT_TEST_REAL_GPUS") == "1"
CPU = torch.device("cpu")
MOMENTS = ("exp_avg", "exp_avg_sq")
CUDA_ERROR_NOT_INITIALIZED = 3


def get_gpu(index):
    return torch.device("cuda", index)


def get_gpu_count():
    return torch.cuda.device_count()


def use_gpu(index):
    torch.cuda.set_device(index)
    return get_gpu(index)


def use_last_gpu():
    """Selects the last GPU, so that an unintended context on GPU 0 is detected."""
    return use_gpu(get_gpu_count() - 1)


def is_cuda_initialized():
    """Returns whether anything in this process has called cuInit."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED


def get_active_contexts():
    """Returns the visible GPUs on which this process currently has a context."""
    driver = ctypes.CDLL("libcuda.so.1")
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return set()
    indices = set()
    for index in range(count.value):
        error = driver.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
        assert error == 0, f"cuDevicePrimaryCtxGetState returned {error}"
        if active.value:
            indices.add(index)
    return indices


def get_opened_gpus():
    """Returns the visible GPUs with a context. On simulated GPUs, destroyed contexts count too."""
    if USE_REAL_GPUS:
        return get_active_contexts()
    lines = Path(os.environ["SIMGPU_CONTEXT_LOG"]).read_text().splitlines()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
    return {visible.index(index) for pid, index in map(str.split, lines) if int(pid) == os.getpid()}


def assert_opened(*devices):
    expected = {device.index for device in devices if device.type == "cuda"}
    assert get_opened_gpus() == expected, (
        f"opened GPUs {sorted(get_opened_gpus())}, not {sorted(expected)}"
    )


def log_real_contexts():
    """Appends this process's contexts to the context log, as the simulator does automatically."""
    with open(os.environ["SIMGPU_CONTEXT_LOG"], "a") as log:
        log.writelines(f"{os.getpid()} {index}\n" for index in get_active_contexts())


def get_call_count(category):
    """Returns the simulator's count of "copy" calls or of "stream" creations in this process."""
    return ctypes.CDLL("libcuda.so.1").simgpuGetCallCount(category.encode())


def get_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def wait_for_all_ranks():
    """A barrier that, unlike `dist.barrier`, creates no CUDA context under Gloo."""
    token = torch.zeros(1, device="cuda" if dist.get_backend() == "nccl" else CPU)
    dist.all_reduce(token)
    token.item()


def make_values(*shape, seed=0, dtype=torch.float32):
    """Returns a reproducible CPU tensor, without advancing the global generators."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).add_(1).to(dtype)


def assert_tensor_equal(tensor, expected, device, name="tensor"):
    """Asserts that `tensor` is on `device` and exactly equals the CPU tensor `expected`."""
    assert tensor.device == device, f"{name} is on {tensor.device}, not {device}"
    assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape), (
        f"{name} is {tensor.dtype} {tensor.shape}, not {expected.dtype} {expected.shape}"
    )
    if not tensor.is_meta:
        actual = tensor.detach().cpu()
        assert torch.equal(actual, expected), f"{name} is\n{actual}\nnot\n{expected}"


def make_initial_state(device, seed=99, head_device=None, **adam_options):
    """Returns a small model and its unstepped Adam: the target of a restore."""
    random_state = torch.get_rng_state()
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(16, 8), "head": torch.nn.Linear(8, 4)})
    torch.set_rng_state(random_state)  # Tests compare generator states across this call.
    for i, parameter in enumerate(model.parameters()):
        parameter.data = make_values(*parameter.shape, seed=100 * seed + i)
    model["embed"].to(device)
    model["head"].to(head_device or device)
    return {"model": model, "optim": torch.optim.Adam(model.parameters(), **adam_options)}


def get_step_device(optimizer, parameter):
    on_device = optimizer.defaults["fused"] or optimizer.defaults["capturable"]
    return parameter.device if on_device else CPU


def make_trained_state(device, seed=0, head_device=None, **adam_options):
    """Like `make_initial_state`, with the Adam state of step 3. Values depend only on `seed`."""
    state = make_initial_state(device, seed, head_device, **adam_options)
    optimizer = state["optim"]
    for i, parameter in enumerate(state["model"].parameters()):
        entry = {"step": torch.tensor(3.0).to(get_step_device(optimizer, parameter))}
        for j, name in enumerate(MOMENTS, 1):
            entry[name] = make_values(*parameter.shape, seed=100 * seed + 10 * j + i).to(
                parameter.device
            )
        optimizer.state[parameter] = entry
    return state


def assert_trained(state, device, seed=0):
    """Asserts that `state` equals `make_trained_state(device, seed)`, devices included."""
    expected = make_trained_state(CPU, seed)
    for name, parameter in state["model"].named_parameters():
        original = expected["model"].get_parameter(name)
        assert_tensor_equal(parameter, original.detach(), device, name)
        entry, saved = state["optim"].state[parameter], expected["optim"].state[original]
        assert entry.keys() == saved.keys(), f"{name} has the optimizer state {list(entry)}"
        for moment in MOMENTS:
            assert_tensor_equal(entry[moment], saved[moment], device, f"{name}/{moment}")
        step_device = get_step_device(state["optim"], parameter)
        assert_tensor_equal(entry["step"], saved["step"], step_device, f"{name}/step")


def take_step(state):
    for i, parameter in enumerate(state["model"].parameters()):
        parameter.grad = make_values(*parameter.shape, seed=i).to(parameter.device)
    state["optim"].step()


def assert_next_step_matches(state, device, seed=0, **adam_options):
    """Runs one step. On real GPUs, asserts that it equals the step of an uninterrupted run."""
    uninterrupted = make_trained_state(device, seed, **adam_options)
    take_step(state)
    take_step(uninterrupted)
    for name, parameter in state["model"].named_parameters():
        step = state["optim"].state[parameter]["step"]
        if USE_REAL_GPUS or step.is_cpu:
            assert step.item() == 4, f"{name} is at step {step.item()}"
        if USE_REAL_GPUS:
            expected = uninterrupted["model"].get_parameter(name).detach().cpu()
            assert_tensor_equal(parameter, expected, device, name)


def seed_generators(device, seed):
    """Seeds the generators of the CPU and `device`, and advances both."""
    torch.default_generator.manual_seed(seed)
    with torch.cuda.device(device):
        torch.cuda.manual_seed(seed)
    draw_random_numbers(device)


def get_generator_states(device):
    with torch.cuda.device(device):
        on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state(device)
    return {"cpu": hashlib.sha256(bytes(on_cpu.tolist())).hexdigest(), "cuda": on_gpu.tolist()}


def draw_random_numbers(device):
    """Draws five numbers from each generator. Returns the GPU's only if it is real."""
    on_cpu, on_gpu = torch.rand(5), torch.rand(5, device=device)
    return on_cpu.tolist() + (on_gpu.tolist() if USE_REAL_GPUS else [])


def sample_generators(device):
    """Returns the states and the next numbers of both generators, which it advances."""
    return get_generator_states(device), draw_random_numbers(device)
