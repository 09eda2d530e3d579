"""Each library's fastest way to save GPU tensors durably, and to fill GPU tensors from a file."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import page_cache
import safetensors.torch
import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

import libckpt

Tensors = dict[str, torch.Tensor]
Operation = Callable[[Tensors, Path], object]


@dataclass(frozen=True)
class Library:
    name: str
    restore: Operation
    save: Operation | None = None
    """None for a loader, which reads what the previous library saved."""
    filename: str = "state.safetensors"


def copy_items(targets: Tensors, items: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in items:
        targets[name].copy_(tensor)


def save_safetensors(tensors: Tensors, path: Path) -> None:
    safetensors.torch.save_file({name: t.contiguous() for name, t in tensors.items()}, path)
    page_cache.sync(path.parent)


def restore_safetensors(targets: Tensors, path: Path) -> None:
    copy_items(targets, safetensors.torch.load_file(path, device="cuda:0").items())


def restore_instanttensor(targets: Tensors, path: Path) -> None:
    open_file = importlib.import_module("instanttensor").safe_open
    with open_file(str(path), framework="pt", device=0, copy=False) as file:
        copy_items(targets, file.tensors())


def restore_fastsafetensors(targets: Tensors, path: Path) -> None:
    open_file = importlib.import_module("fastsafetensors").fastsafe_open
    with open_file(str(path), device="cuda:0", nogds=True) as file:
        copy_items(targets, ((name, file.get_tensor(name)) for name in targets))


def restore_runai(targets: Tensors, path: Path) -> None:
    with importlib.import_module("runai_model_streamer").SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        copy_items(targets, streamer.get_tensors())


def save_torch(tensors: Tensors, path: Path) -> None:
    torch.save(tensors, path)
    page_cache.sync(path.parent)


def restore_torch(targets: Tensors, path: Path) -> None:
    copy_items(targets, torch.load(path, mmap=True, map_location="cpu").items())


def save_dcp(tensors: Tensors, path: Path) -> None:
    dcp_save(tensors, storage_writer=FileSystemWriter(path, thread_count=8), no_dist=True)


def restore_dcp(targets: Tensors, path: Path) -> None:
    dcp_load(targets, checkpoint_id=path, no_dist=True)


LIBCKPT = [
    Library("libckpt", libckpt.restore, libckpt.save, "state"),
    Library("libckpt, safetensors", libckpt.restore, partial(libckpt.save, format="safetensors")),
    Library("libckpt, compressed", libckpt.restore, partial(libckpt.save, compress=True), "state"),
]
BASELINES = [
    Library("safetensors", restore_safetensors, save_safetensors),
    Library("InstantTensor", restore_instanttensor),
    Library("fastsafetensors", restore_fastsafetensors),
    Library("Run:ai streamer", restore_runai),
    Library("torch.save, mmap", restore_torch, save_torch, "state.pt"),
    Library("DCP, 8 threads", restore_dcp, save_dcp, "state"),
]
