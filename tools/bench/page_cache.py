"""Control of the page cache for the files in a directory."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path


def _for_each_file(directory: Path, action: Callable[[int], object]) -> None:
    for path in [*directory.rglob("*"), directory]:
        descriptor = os.open(path, os.O_RDONLY)
        action(descriptor)
        os.close(descriptor)


def sync(directory: Path) -> None:
    """Makes the directory and its files durable."""
    _for_each_file(directory, os.fsync)


def evict(directory: Path) -> None:
    _for_each_file(directory, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def discard(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    os.sync()  # Keeps this writeback out of the next library's fsync.


def warm(directory: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
