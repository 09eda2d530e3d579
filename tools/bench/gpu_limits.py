"""The time that the storage alone, and the bus alone, take for a number of bytes."""

import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

REQUEST_BYTES = 4 << 20
THREAD_COUNT = 16


def measure_seconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@cache
def get_io_buffers() -> list[mmap.mmap]:
    buffers = [mmap.mmap(-1, REQUEST_BYTES, mmap.MAP_PRIVATE) for _ in range(THREAD_COUNT)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(REQUEST_BYTES))
    return buffers


def measure_storage(directory: Path, size: int, is_write: bool, is_direct: bool) -> float:
    """Times raw system calls, with one file for each thread, no digest and no GPU."""
    buffers = get_io_buffers()
    flags = (os.O_WRONLY | os.O_CREAT if is_write else os.O_RDONLY) | os.O_DIRECT * is_direct

    def transfer_file(index: int) -> None:
        descriptor = os.open(directory / str(index), flags)
        if is_write and is_direct:
            os.posix_fallocate(descriptor, 0, size // THREAD_COUNT)
        for offset in range(0, size // THREAD_COUNT, REQUEST_BYTES):
            (os.pwritev if is_write else os.preadv)(descriptor, [buffers[index]], offset)
        os.fsync(descriptor)
        os.close(descriptor)

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return measure_seconds(lambda: list(pool.map(transfer_file, range(THREAD_COUNT))))


def measure_bus(size: int, is_download: bool) -> float:
    """Scales the time of one pinned copy of 256 MiB."""
    host = torch.empty(256 << 20, dtype=torch.uint8, pin_memory=True)
    gpu = torch.empty_like(host, device="cuda")
    destination, source = (host, gpu) if is_download else (gpu, host)
    seconds = min(measure_seconds(lambda: destination.copy_(source)) for _ in range(3))
    return seconds * size / host.nbytes
