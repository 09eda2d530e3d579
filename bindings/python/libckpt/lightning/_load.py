"""`load_from_checkpoint`."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from typing import Any, TypeVar, cast
from urllib.parse import unquote

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from libckpt import _core
from libckpt._errors import DeviceError, InvalidError
from libckpt._load import DeviceMap, parse_device_map
from libckpt._markers import Opaque
from libckpt._session import PathLike
from libckpt._tensors import get_device
from libckpt.lightning._objects import check_allowed, make_allow_list
from libckpt.lightning._packages import get_package, import_from
from libckpt.lightning._paths import get_storage_path, is_upstream_directory
from libckpt.lightning._reading import GENERATORS, POSITION, WEIGHTS, LazyCheckpoint, Reader
from libckpt.lightning._wrapped_keys import match_wrapper_levels

T = TypeVar("T")

_root_device: torch.device | None = None


def set_root_device(device: torch.device) -> None:
    """Sets what "local" means in this process."""
    global _root_device
    _root_device = device


def load_from_checkpoint(
    cls: type[T],
    path: PathLike | None = None,
    device_map: DeviceMap = None,
    *,
    hparams_file: PathLike | None = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    allow: Iterable[Any] = (),
    **overrides: Any,
) -> T:
    """`cls.load_from_checkpoint` for native checkpoints and Lightning's files. Not collective.

    It does not read the optimizers' state, and opens no GPU unless `device_map` names one.

    Args:
        cls: A subclass of `LightningModule` or `LightningDataModule`.
        path: The checkpoint. Also `checkpoint_path`.
        device_map: As for `libckpt.load`, with names such as "state_dict/head.weight". "local" is
            the root device of the libckpt strategy that runs in this process. Also `map_location`.
        hparams_file, strict: As in Lightning.
        weights_only: If false, pickled objects may run any code that they name.
        allow: Classes and functions that pickled objects may use.
        overrides: Arguments for `cls`, in place of the saved hyper-parameters.
    """
    package = get_package(cls) if isinstance(cls, type) else None
    key = getattr(cls, "CHECKPOINT_HYPER_PARAMS_KEY", None)
    if package is None or key is None:
        raise InvalidError(f"{cls!r} is not a LightningModule or LightningDataModule class.")
    if path is None and (path := overrides.pop("checkpoint_path", None)) is None:
        raise InvalidError("no checkpoint path was given. Pass it after the class.")
    if (storage_path := get_storage_path(path)) is None or is_upstream_directory(storage_path):
        raise InvalidError(
            f"cannot read {os.fspath(path)!r}. Download it if it is remote, and if Lightning wrote "
            f"it as a directory, run `python -m {package}.utilities.consolidate_checkpoint` on it."
        )
    map_location = overrides.pop("map_location", None)
    rules = _resolve_device_map(map_location if device_map is None else device_map)
    reader = Reader(storage_path, None, make_allow_list(allow, weights_only))
    allocations = _core.plan_load(reader.source, rules).list_allocations() if rules else []

    lazy_keys = [key for key in reader.keys if key not in (GENERATORS, POSITION)]
    instances: list[nn.Module] = []
    checkpoint: dict[str, Any] = LazyCheckpoint(
        {}, lazy_keys, lambda key: reader.read_for_module(_find_outermost(instances), key)
    )
    if "pytorch-lightning_version" in checkpoint:
        checkpoint = import_from(package, "utilities.migration.migrate_checkpoint")(checkpoint)[0]
    if hparams_file is not None:
        checkpoint[key] = _read_hyper_parameters(os.fspath(hparams_file), package)
    if isinstance(checkpoint.get(key), Opaque):
        check_allowed(key, checkpoint[key])
    checkpoint.setdefault(key, {}).update(overrides)
    check_allowed(key, checkpoint[key])

    with _record_instances(cls, instances):
        load_state = import_from(package, "core.saving._load_state")
        result = load_state(cls, checkpoint, strict=strict, **overrides)
    if isinstance(result, nn.Module):
        _move_to_devices(
            result, match_wrapper_levels(result, _get_devices_by_name(reader, allocations))
        )
    reader.record_read()
    return cast(T, result)


def _record_instances(cls: type, instances: list[nn.Module]) -> RemovableHandle:
    """Appends each instance of `cls` to which this thread adds a submodule, until removed.

    Lightning builds the module and loads its weights in one call, and the keys of the weights
    depend on which submodules it has compiled.
    """
    thread_id = threading.get_ident()

    def record(module: nn.Module, name: str, submodule: nn.Module) -> None:
        is_new = not any(module is instance for instance in instances)
        if isinstance(module, cls) and is_new and threading.get_ident() == thread_id:
            instances.append(module)

    return nn.modules.module.register_module_module_registration_hook(record)


def _find_outermost(instances: list[nn.Module]) -> nn.Module | None:
    """Returns the first instance that is not a submodule of another, as a teacher model is."""
    nested = {
        id(child) for module in instances for child in module.modules() if child is not module
    }
    return next((module for module in instances if id(module) not in nested), None)


def _resolve_device_map(device_map: DeviceMap) -> list[tuple[str, str]]:
    rules = parse_device_map(device_map)
    for i, (selector, target) in enumerate(rules):
        if target.replace(" ", "").lower() not in ("local", "cuda"):
            continue
        if _root_device is None:
            raise DeviceError(
                f"{target!r} means the strategy's root device, and no libckpt strategy has started "
                "in this process yet. Leave device_map out, and fit() moves the model; or name a "
                'GPU, such as "cuda:1".'
            )
        gpu = _root_device.type == "cuda" and _root_device.index is None
        rules[i] = selector, f"cuda:{torch.cuda.current_device()}" if gpu else str(_root_device)
    return rules


def _read_hyper_parameters(file: str, package: str) -> Any:
    readers = {".csv": "tags_csv", ".yml": "yaml", ".yaml": "yaml"}
    if (reader := readers.get(os.path.splitext(file)[1].lower())) is None:
        raise InvalidError(f"hparams_file is {file!r}. Pass a .csv, .yml or .yaml file.")
    return import_from(package, f"core.saving.load_hparams_from_{reader}")(file)


def _get_devices_by_name(reader: Reader, allocations: list[Any]) -> dict[str, torch.device]:
    devices = {saved: get_device(device) for saved, _, device, *_ in allocations}
    return {
        unquote(tensor.name.removeprefix(f"{WEIGHTS}/")): devices[tensor.id]
        for tensor in (reader.source.list_tensors() if devices else ())
        if tensor.name.startswith(f"{WEIGHTS}/") and tensor.rank <= 0
    }


def _move_to_devices(model: nn.Module, devices: dict[str, torch.device]) -> None:
    """Moves tensors to `devices`. An unsaved tensor goes to the device of its module's others."""
    if len(set(devices.values())) == 1:
        model.to(next(iter(devices.values())))
        return
    for prefix, module in model.named_modules() if devices else ():
        tensors = [*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)]
        default_device = next((devices[name] for name, _ in tensors if name in devices), None)
        targets = {id(tensor): devices.get(name, default_device) for name, tensor in tensors}
        module._apply(lambda t, to=targets: t.to(to.get(id(t))), recurse=False)
