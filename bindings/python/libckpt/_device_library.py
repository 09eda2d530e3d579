"""PyTorch's allocator and copy kernel, for the core. See libckpt/device/device_library.h.

The core calls these functions from its worker threads, with the GPU's context current.
"""

from collections.abc import Sequence
from typing import Any

import torch

from libckpt._session import logger

_DTYPE_BY_SIZE = {
    1: torch.uint8,
    2: torch.int16,
    4: torch.int32,
    8: torch.int64,
    16: torch.complex128,
}


def allocate_memory(size: int, device: int, stream: int) -> int:
    """Returns the address of `size` bytes for use on `stream`, or 0 if the GPU is out of memory."""
    try:
        return int(torch.cuda.caching_allocator_alloc(size, device, stream))
    except torch.OutOfMemoryError:
        return 0


def free_memory(address: int) -> None:
    torch.cuda.caching_allocator_delete(address)


def copy_strided(
    destination: int,
    destination_strides: Sequence[int],
    source: int,
    source_strides: Sequence[int],
    shape: Sequence[int],
    element_size: int,
    device: int,
    stream: int,
) -> None:
    """Queues a copy between two addresses on `device`. Strides are in bytes."""
    gpu = torch.device("cuda", device)

    def wrap_memory(address: int, strides: Sequence[int]) -> torch.Tensor:
        size = element_size + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        storage: Any = torch._C._construct_storage_from_data_pointer(address, gpu, size)
        tensor = torch.empty(0, dtype=_DTYPE_BY_SIZE[element_size], device=gpu)
        return tensor.set_(storage, 0, shape, [step // element_size for step in strides])

    with torch.cuda.stream(torch.cuda.ExternalStream(stream, gpu)):
        wrap_memory(destination, destination_strides).copy_(wrap_memory(source, source_strides))


def get_allocator_usage(device: int) -> tuple[int, int, int, float, int | None] | None:
    """Returns the fields of the core's AllocatorUsage, or None for a pluggable allocator."""
    backend = torch.cuda.get_allocator_backend()
    if backend not in ("native", "cudaMallocAsync"):
        return None
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved = statistics["reserved_bytes"]["all"]
    return (
        statistics["allocated_bytes"]["all"]["current"],
        reserved["current"],
        reserved["peak"],
        torch.cuda.get_per_process_memory_fraction(device),
        statistics["num_device_free"] if backend == "native" else None,
    )


def log_warning(message: str) -> None:
    logger.warning(message)
