"""A module's state dict under names without wrapper levels, and its load hooks."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from libckpt import _fsdp1, _load_hooks
from libckpt._core import HookKind, Role
from libckpt._layouts import Layout
from libckpt._tensors import get_identity, get_storage_address
from libckpt._wrappers import Submodule, WrapperNames, reject_unsupported_class

_MAX_FULL_LOAD_BYTES = 256 << 20
STATEFUL_EXTRA_KEY = "has_stateful_extra_state"
"""In a submodule's saved metadata if its extra state was an object with a state dict."""


def list_prefixes(name: str) -> list[str]:
    """For "a.b.c", returns "", "a." and "a.b."."""
    return ["", *(name[: index + 1] for index, letter in enumerate(name) if letter == ".")]


def get_modes(submodules: list[Submodule]) -> dict[str, dict[str, bool]]:
    """Returns the train/eval mode of each submodule, in the form of a state dict's `_metadata`."""
    return {prefix[:-1]: {"training": bool(module.training)} for prefix, _, module in submodules}


class ModuleState:
    """A module's state dict without wrapper levels, or `given` with its keys unchanged."""

    def __init__(
        self,
        module: nn.Module,
        world_size: int,
        given: dict[str, Any] | None = None,
        is_nested: bool = False,
    ) -> None:
        """`is_nested` is true for a module inside another object, whose mode is saved too."""
        self.module = module
        self._is_nested = is_nested
        self._roles: dict[int, Role] = {}
        self._tensors: list[torch.Tensor] = []
        self._replicas: set[int] = set()
        self._has_unset_buffers = False
        self._has_state_dict_hooks = False
        self.has_registered_hooks = False
        modules = list(module.modules())
        self._classes: set[Any] = set(map(type, modules))
        for cls in self._classes:
            reject_unsupported_class(cls)
        fsdp1 = _fsdp1.get_fsdp1_class()
        units = [unit for unit in modules if isinstance(unit, fsdp1)]
        self.is_fsdp1 = bool(units)
        self.layouts: list[tuple[torch.Tensor, Layout]] = [
            entry for unit in units for entry in _fsdp1.iterate_shard_layouts(unit)
        ]
        self.names = WrapperNames(module, self._classes, keep_key_levels=given is not None)
        self._is_given = given is not None
        self.state_dict = self.take_state_dict() if given is None else given
        self._scan_modules(modules, world_size)  # After FSDP2's hooks swap the parameters.
        self.entries = self._unwrap_keys(self.state_dict)
        self.computed_entries: list[str] = []
        """The entries, other than extra state, that are neither parameters nor buffers."""
        self.stateful_extra_entries: list[str] = []
        """The extra state entries that are objects with a state dict."""

    def take_state_dict(self) -> dict[str, Any]:
        if self.is_fsdp1:
            return _fsdp1.get_local_state_dict(self.module)
        method = self.module.state_dict
        is_inherited = getattr(method, "__func__", None) is nn.Module.state_dict
        if is_inherited or "keep_vars" in inspect.signature(method).parameters:
            return method(keep_vars=True)
        return method()

    def _scan_modules(self, modules: list[nn.Module], world_size: int) -> None:
        buffers: list[torch.Tensor | None] = []
        parameters: list[torch.Tensor | None] = []
        for module in modules:
            buffers += module._buffers.values()
            parameters += module._parameters.values()
            if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
                self.has_registered_hooks = True
            if module._state_dict_hooks:
                self._has_state_dict_hooks = True
            # Replicas within a smaller process group are detected by comparing digests.
            if (
                isinstance(module, DistributedDataParallel)
                and module.process_group.size() >= world_size
            ):
                self._replicas.update(id(p) for p in module._module_parameters if p.requires_grad)
        self._has_unset_buffers = any(buffer is None for buffer in buffers)
        for role, tensors in ((Role.BUFFER, buffers), (Role.PARAMETER, parameters)):
            set_tensors = [tensor for tensor in tensors if tensor is not None]
            self._roles.update(dict.fromkeys(map(id, set_tensors), role))
            self._tensors += set_tensors

    def _unwrap_keys(self, by_key: dict[str, Any]) -> dict[str, Any]:
        if self._is_given or not self.names.wrappers:
            return by_key
        return {self.names.unwrap_key(key): value for key, value in by_key.items()}

    @cached_property
    def _by_storage(self) -> dict[int, torch.Tensor]:
        return {address: t for t in self._tensors if (address := get_storage_address(t))}

    def classify(self, name: str, value: object) -> tuple[Role, bool] | None:
        """Returns (role, is DDP replica), or None if `value` views no parameter or buffer."""
        if name.endswith("_extra_state"):
            return None
        if (role := self._roles.get(id(value))) is not None:
            return role, id(value) in self._replicas
        is_tensor = isinstance(value, torch.Tensor)
        owner = self._by_storage.get(get_storage_address(value)) if is_tensor else None
        return None if owner is None else (self._roles[id(owner)], id(owner) in self._replicas)

    def get_metadata(self) -> dict[str, Any]:
        """Returns each submodule's version, and its mode if nested. Wrappers are omitted."""
        versions = dict(self._unwrap_keys(getattr(self.state_dict, "_metadata", {})))
        for path, mode in get_modes(self.submodules).items() if self._is_nested else ():
            versions[path] = {**versions.get(path, {}), **mode}
        for name in self.stateful_extra_entries:
            path = name.rpartition(".")[0]
            versions[path] = {**versions.get(path, {}), STATEFUL_EXTRA_KEY: True}
        return versions

    @cached_property
    def submodules(self) -> list[Submodule]:
        return self.names.list_submodules()

    @cached_property
    def _by_prefix(self) -> dict[str, Submodule]:
        return {submodule.prefix: submodule for submodule in self.submodules}

    def find_owner(self, name: str) -> tuple[Submodule, str]:
        """Returns the innermost submodule whose prefix `name` has, and the rest of `name`."""
        prefix = next(p for p in reversed(list_prefixes(name)) if p in self._by_prefix)
        return self._by_prefix[prefix], name[len(prefix) :]

    def find_unlisted_parameters(self) -> dict[str, torch.Tensor]:
        """Returns the parameters that the state dict omits, or holds only a copy or a view of."""
        if not (
            self._has_state_dict_hooks or any(map(_load_hooks.overrides_saving, self._classes))
        ):
            return {}
        listed = {get_identity(t) for t in self.entries.values() if isinstance(t, torch.Tensor)}
        return {
            prefix + name: parameter
            for prefix, _, module in ([] if self.is_fsdp1 else self.submodules)
            for name, parameter in module._parameters.items()
            if parameter is not None and get_identity(parameter) not in listed
        }

    @cached_property
    def unset_buffers(self) -> list[str]:
        """The names of the persistent buffers that are None, and that a forward pass may set."""
        return [
            prefix + name
            for prefix, _, module in (self.submodules if self._has_unset_buffers else ())
            # A normalization layer's statistics are None because they are turned off.
            if getattr(module, "track_running_stats", True)
            for name, buffer in module._buffers.items()
            if buffer is None
            and name not in module._non_persistent_buffers_set
            and prefix + name not in self.entries
        ]

    @cached_property
    def prequantized_parameters(self) -> dict[str, Any]:
        if not any(map(_load_hooks.is_prequantized_class, set(map(type, self._tensors)))):
            return {}
        return {
            prefix + name: parameter
            for prefix, _, module in self.submodules
            for name, parameter in module._parameters.items()
            if _load_hooks.is_prequantized_class(type(parameter))
        }

    @cached_property
    def unverified_entries(self) -> list[str]:
        """The computed entries, which `load_state_dict` may or may not accept."""
        return [
            name
            for name in self.computed_entries
            if not any(p[:-1] in self.prequantized_parameters for p in list_prefixes(name))
        ]

    @cached_property
    def _declared_hooks(self) -> dict[str, HookKind]:
        hooks: dict[str, HookKind] = {}
        for prefix, kind in self._iterate_hooks():
            if kind > hooks.get(prefix, 0):
                hooks[prefix] = kind
        return hooks

    @cached_property
    def is_loaded_in_full(self) -> bool:
        """Whether all entries go through `load_state_dict` before any other change.

        This also handles hooks that reject matching entries or read other submodules, but needs
        memory for two copies of the module.
        """
        return HookKind.TRANSFORM in self._declared_hooks.values() and self._is_within_size_limit()

    def _is_within_size_limit(self) -> bool:
        sizes = (t.numel() * t.element_size() for t in self._tensors if not is_lazy(t))
        return sum(sizes) <= _MAX_FULL_LOAD_BYTES

    @cached_property
    def has_interleaved_hooks(self) -> bool:
        """Whether user code can run before `load_state_dict` has copied the last entry.

        That is any such code but a post-hook on the root module.
        """
        if max(self._declared_hooks.values(), default=HookKind.NONE) < HookKind.OBSERVER:
            return False
        return HookKind.TRANSFORM in self._declared_hooks.values() or any(
            _load_hooks.classify_class(type(module)) >= HookKind.OBSERVER
            or (prefix != "" and _load_hooks.classify_hooks(module) >= HookKind.OBSERVER)
            for prefix, _, module in self.submodules
        )

    @cached_property
    def hooks(self) -> dict[str, HookKind]:
        """The maximum `HookKind` at each prefix that has a hook."""
        if self.is_loaded_in_full:
            root_kind = max(self._declared_hooks.get("", HookKind.NONE), HookKind.OBSERVER)
            return self._declared_hooks | {"": root_kind}
        if self.has_interleaved_hooks and self._is_within_size_limit():
            # The hooks may access any submodule, so all entries are read into temporary tensors.
            return self._declared_hooks | {"": HookKind.TRANSFORM}
        return self._declared_hooks

    @cached_property
    def load_root(self) -> nn.Module:
        """The module that implements `load_state_dict`, to which Fabric's wrapper delegates."""
        root = self.module
        while (wrapper := self.names.wrappers.get(type(root))) and _load_hooks.classify_root(root):
            root = getattr(root, wrapper.attribute)
        return root

    def _iterate_hooks(self) -> Iterator[tuple[str, HookKind]]:
        yield "", _load_hooks.classify_root(self.load_root)
        if self._is_nested:  # The core passes the saved metadata only to modules with hooks.
            yield "", HookKind.OBSERVER
        by_class = {cls: _load_hooks.classify_class(cls) for cls in self._classes}
        if self.has_registered_hooks or any(by_class.values()):
            for prefix, _, module in self.submodules:
                if kind := by_class[type(module)]:
                    yield prefix, kind
                if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
                    yield prefix, _load_hooks.classify_hooks(module)
        for name in self.prequantized_parameters:
            yield self.find_owner(name)[0].prefix, HookKind.UPGRADE
        for name in self.unverified_entries:
            owners = (self._by_prefix.get(prefix) for prefix in reversed(list_prefixes(name)))
            prefixes = (
                o.prefix for o in owners if o and _load_hooks.customizes_state_dict(o.module)
            )
            yield next(prefixes, ""), HookKind.OBSERVER

    def get_hook_kind(self, name: str) -> HookKind:
        """Returns the maximum `HookKind` among the hooks on the entry or prefix `name`."""
        return max(self.hooks.get(prefix, HookKind.NONE) for prefix in list_prefixes(name))
