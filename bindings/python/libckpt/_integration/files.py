"""Reads directory trees on a file system or in object storage."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from libckpt._core import storage


def is_uri(path: object) -> bool:
    return isinstance(path, str) and re.match(r"[a-z][a-z0-9+.-]*://", path) is not None


def list_names(directory: str) -> list[str]:
    """Returns the sorted entries of `directory`, or [] if it is not a directory."""
    if not storage.is_directory(directory):
        return []
    return sorted(map(os.fspath, storage.list_directory(directory)))


def list_files(directory: str) -> list[str]:
    """Returns the relative paths of all files below `directory`, except in linked directories."""
    names = []
    for name in list_names(directory):
        path = f"{directory}/{name}"
        if not storage.is_directory(path):
            names.append(name)
        elif not os.path.islink(path):
            names += [f"{name}/{child}" for child in list_files(path)]
    return names


def read_files(directory: str) -> dict[str, bytes]:
    return {name: storage.read_file(f"{directory}/{name}") for name in list_files(directory)}


def copy_files(directory: str, names: Iterable[str], local_directory: str) -> None:
    for name in names:
        destination = Path(local_directory, name)
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_bytes(storage.read_file(f"{directory}/{name}"))


@contextmanager
def make_local(directory: str, names: Iterable[str]) -> Iterator[str]:
    """Yields `directory` if it is local, or else a temporary copy of its files `names`."""
    if not is_uri(directory):
        yield directory
        return
    with tempfile.TemporaryDirectory(prefix="libckpt-") as local_directory:
        copy_files(directory, names, local_directory)
        yield local_directory


def remove_files(directory: str, names: Iterable[str]) -> None:
    for name in names:
        storage.remove_file(f"{directory}/{name}")
