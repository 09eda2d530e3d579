"""Each library's fastest way to save a durable checkpoint and to restore it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import page_cache
import safetensors.torch
import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save
from torch.utils.dlpack import from_dlpack
from workloads import State, flatten_tensors

import libckpt

Action = Callable[[State, Path], object]
FlatState = dict[str, Any]
ROWS = slice(1000, 1064)


@dataclass(frozen=True)
class Library:
    name: str
    save: Action
    restore: Action
    load: Callable[[Path], Any] | None = None
    slice: Callable[[Path, str], torch.Tensor] | None = None
    """Reads `ROWS` of one of the model's tensors."""
    supports_values: bool = False


def _flatten_state(state: State) -> FlatState:
    flat: FlatState = flatten_tensors(state)
    return flat | {"values": state["values"]} if "values" in state else flat


@torch.no_grad()
def _copy_into_state(state: State, loaded: FlatState) -> None:
    for name, tensor in flatten_tensors(state).items():
        tensor.copy_(loaded[name])
    if "values" in state:
        state["values"] = loaded["values"]


def _make_file_library(
    name: str,
    write: Callable[[FlatState, Path], object],
    read: Callable[[Path], FlatState],
    read_rows: Callable[[Path, str], torch.Tensor] | None = None,
    supports_values: bool = False,
) -> Library:
    def save(state: State, directory: Path) -> None:
        directory.mkdir()
        write(_flatten_state(state), directory / "state")
        page_cache.sync(directory)

    return Library(
        name,
        save,
        lambda state, directory: _copy_into_state(state, read(directory / "state")),
        lambda directory: read(directory / "state"),
        read_rows and (lambda directory, key: read_rows(directory / "state", key).clone()),
        supports_values,
    )


def _make_dcp_library(threads: int) -> Library:
    def save(state: State, directory: Path) -> None:
        writer = FileSystemWriter(directory, thread_count=threads)
        dcp_save(flatten_tensors(state), storage_writer=writer, no_dist=True)

    def restore(state: State, directory: Path) -> None:
        dcp_load(flatten_tensors(state), checkpoint_id=directory, no_dist=True)

    return Library(f"DCP, thread_count={threads}", save, restore)


def _save_safetensors(flat: FlatState, path: Path) -> None:
    safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in flat.items()}, path)


def _read_safetensors_rows(path: Path, name: str) -> Any:
    with importlib.import_module("safetensors").safe_open(path, "pt") as file:
        return file.get_slice(name)[ROWS]


def _read_fastsafetensors(path: Path) -> FlatState:
    opener = importlib.import_module("fastsafetensors").fastsafe_open
    with opener(str(path), device="cpu", nogds=True) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}


def _save_tensorizer(flat: FlatState, path: Path) -> None:
    serializer = importlib.import_module("tensorizer").TensorSerializer(path)
    serializer.write_state_dict(flat)
    serializer.close()


def _read_tensorizer(path: Path) -> FlatState:
    with importlib.import_module("tensorizer").TensorDeserializer(path, device="cpu") as file:
        return dict(file)


def _save_ztensor(flat: FlatState, path: Path) -> None:
    arrays = {name: tensor.cpu().numpy() for name, tensor in flat.items()}
    # Its default of 64 KiB would pad small tensors to many times their size.
    importlib.import_module("ztensor.numpy").save_file(arrays, path, align=4096)


def _read_ztensor(path: Path, only: str | None = None) -> FlatState:
    with importlib.import_module("ztensor").open(str(path)) as file:
        tensors = {name: from_dlpack(file[name]) for name in ([only] if only else file)}
    # ztensor returns scalars as one-dimensional tensors.
    return {name: t[0] if t.shape == (1,) else t for name, t in tensors.items()}


@cache
def _get_checkpoint_manager() -> Any:
    manager = importlib.import_module("torch_checkpointing").CheckpointManager
    config = manager.Config.with_sync_save()
    storage = importlib.import_module("torch_checkpointing.storage.filesystem")
    # Its direct writes fail with EINVAL where they must be aligned.
    config.storage_config = storage.LocalFileSystemStorageConfig(use_direct_io=False)
    return config.build()


def _save_checkpointing(state: State, directory: Path) -> None:
    _get_checkpoint_manager().save(str(directory), {"state": flatten_tensors(state)})
    page_cache.sync(directory)


def _read_libckpt_rows(directory: Path, name: str) -> Any:
    with libckpt.open(directory) as checkpoint:
        return checkpoint.slice(f"model/{name}")[ROWS]


_load = partial(torch.load, weights_only=False)  # Several times as fast with many objects.
_load_mapped = partial(_load, mmap=True)

LIBCKPT = Library("libckpt", libckpt.save, libckpt.restore, libckpt.load, _read_libckpt_rows, True)
BASELINES = [
    _make_file_library("torch.save", torch.save, _load, supports_values=True),
    _make_file_library(
        "torch.save, mmap", torch.save, _load_mapped, lambda p, name: _load_mapped(p)[name][ROWS]
    ),
    _make_file_library(
        "safetensors", _save_safetensors, safetensors.torch.load_file, _read_safetensors_rows
    ),
    _make_dcp_library(1),
    _make_dcp_library(4),
    _make_file_library("fastsafetensors", _save_safetensors, _read_fastsafetensors),
    _make_file_library("tensorizer", _save_tensorizer, _read_tensorizer),
    _make_file_library(
        "ztensor", _save_ztensor, _read_ztensor, lambda p, name: _read_ztensor(p, name)[name][ROWS]
    ),
    Library(
        "torch-checkpointing",
        _save_checkpointing,
        lambda state, directory: _get_checkpoint_manager().load(
            directory, {"state": flatten_tensors(state)}
        ),
    ),
]
