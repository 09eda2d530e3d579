"""Loading, through `load_state_dict`, of the entries that the core does not fill directly."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn

from libckpt import _core, _fsdp1, _subclasses
from libckpt._assign import (
    are_equal,
    assign_unwritable,
    can_copy,
    check_assignable,
    compute_checksum,
)
from libckpt._changes import Changes, Corrections, join_name
from libckpt._core import HookKind
from libckpt._errors import Error, MismatchError
from libckpt._layouts import is_dtensor
from libckpt._merge import Merger
from libckpt._module_snapshot import ModuleSnapshot
from libckpt._modules import STATEFUL_EXTRA_KEY, ModuleState, list_prefixes
from libckpt._placements import distribute_like
from libckpt._references import is_stateful
from libckpt._tensors import get_storage_address, is_dense, is_writable
from libckpt._values import Update

_GUARD_KEY = -1  # PyTorch numbers its hooks from 0.


def plan_module(
    module_state: ModuleState, update: Update, name: str, changes: Changes, merger: Merger
) -> None:
    """Appends the steps for `update` to `changes`, or loads now if validation requires that."""
    if update or module_state.hooks or module_state.has_registered_hooks:
        _ModuleLoad(module_state, update, name, changes, merger).plan_load()


class _ModuleLoad:
    def __init__(
        self, module_state: ModuleState, update: Update, name: str, changes: Changes, merger: Merger
    ) -> None:
        self._module_state, self._name, self._changes = module_state, name, changes
        self._merger = merger
        self._attributes = update.attributes
        self._inputs = dict(update)
        self._absent = set(update.attributes.get("absent", ()))
        self._new_buffers: dict[str, Any] = {}
        self._assigned: set[str] = set()
        self._unconsumed: list[str] = []
        self._missing: list[str] = []
        self._unexpected: list[str] = []
        self._snapshot: ModuleSnapshot | None = None
        self._has_extra_state_steps = False
        self._checksums: dict[str, int] = {}
        """By key, for the directly filled entries that a hook could overwrite."""

    def plan_load(self) -> None:
        module_state = self._module_state
        for key, parameter in module_state.prequantized_parameters.items():
            self._plan_prequantized(key, parameter)
        for key, saved in list(self._inputs.items()):
            self._plan_entry(key, saved)
        if "validate_by_loading" in self._attributes:
            self._snapshot = ModuleSnapshot(self._find_affected_modules())
            self._changes.undo_steps.append(self._snapshot.roll_back)
            if self._has_extra_state_steps:
                self._validate_and_defer_load(self._snapshot)
            else:
                self._load()
        elif (
            self._inputs
            or self._new_buffers
            or module_state.has_registered_hooks
            or max(module_state.hooks.values(), default=HookKind.NONE) >= HookKind.OBSERVER
        ):
            self._changes.steps.append(self._load)

    def _validate_and_defer_load(self, snapshot: ModuleSnapshot) -> None:
        """Loads and rolls back, then plans a load that follows the objects in the extra state."""
        inputs = self._inputs
        self._inputs = {  # A pre-hook may modify its inputs in place.
            key: value.clone() if isinstance(value, torch.Tensor) else value
            for key, value in inputs.items()
        }
        self._load()
        snapshot.roll_back()
        self._inputs, self._snapshot, self._checksums, self._unconsumed = inputs, None, {}, []
        self._changes.steps.append(self._load)
        # The first load has reported the mismatched keys.
        self._changes = replace(self._changes, corrections=Corrections())

    def _plan_entry(self, key: str, saved: Any) -> None:
        module_state, name = self._module_state, join_name(self._name, key)
        target = module_state.entries.get(key)
        if key in module_state.unset_buffers:
            self._new_buffers[key] = self._inputs.pop(key)
        elif key.endswith("_extra_state"):
            if not is_stateful(target) and key.rpartition(".")[0] in self._stateful_extra_paths:
                raise MismatchError(
                    f'"{name}" was saved from an object with a state dict, but the target has no '
                    "object there to load it into. Create that object before the restore."
                )
            owner = module_state.find_owner(key)[0].module
            step_count = len(self._changes.steps)
            self._inputs[key] = self._merger.merge_state_dict(owner, target, saved, name)
            self._has_extra_state_steps |= len(self._changes.steps) > step_count
        elif not isinstance(target, torch.Tensor) or not module_state.classify(key, target):
            return
        elif _subclasses.is_flattened(saved) or isinstance(saved, Update):
            _subclasses.plan_flattened(target, self._inputs.pop(key), name, self._changes)
        elif saved is None and self._is_buffer(key):
            self._new_buffers[key] = self._inputs.pop(key)
        elif not module_state.get_hook_kind(key):
            check_assignable(target, saved, name, self._changes.allow_cast)

    @cached_property
    def _stateful_extra_paths(self) -> set[str]:
        """The paths of the submodules whose saved extra state was an object with a state dict."""
        saved = self._attributes.get("_metadata", {})
        paths = {path for path, version in saved.items() if STATEFUL_EXTRA_KEY in (version or ())}
        return paths | set(map(_strip_path, paths))

    def _is_buffer(self, key: str) -> bool:
        owner, attribute = self._module_state.find_owner(key)
        return attribute in owner.module._buffers

    def _plan_prequantized(self, key: str, parameter: Any) -> None:
        names = [name for name in self._inputs if name.startswith(f"{key}.")]
        if not names:
            return
        statistics = {name: self._inputs.pop(name) for name in names}
        data = self._inputs.pop(key, parameter.data)
        owner = self._module_state.find_owner(key)[0].module
        rebuilt = type(parameter).from_prequantized(data, statistics, device=parameter.device)

        def assign_parameter() -> None:
            if can_copy(parameter.data, rebuilt.data):
                parameter.data.copy_(rebuilt.data)
            else:
                parameter.data = rebuilt.data
            vars(parameter).update(vars(rebuilt), module=getattr(parameter, "module", None))
            vars(owner)["quant_state"] = rebuilt.quant_state

        self._changes.steps.append(assign_parameter)

    def _find_affected_modules(self) -> Iterator[nn.Module]:
        module_state = self._module_state
        keys = [*self._inputs, *self._new_buffers, *self._absent]
        owners = {module_state.find_owner(key)[0].prefix for key in keys}
        hooked = {
            prefix for key in keys for prefix in list_prefixes(key) if prefix in module_state.hooks
        }
        hooked.update(
            prefix for prefix, kind in module_state.hooks.items() if kind >= HookKind.OBSERVER
        )
        for prefix, _, module in module_state.submodules:
            if prefix in owners or not hooked.isdisjoint(list_prefixes(prefix)):
                yield module

    def _load(self) -> None:
        module_state, corrections = self._module_state, self._changes.corrections
        for key, saved in self._new_buffers.items():
            owner, attribute = module_state.find_owner(key)
            owner.module._buffers[attribute] = self._create_buffer(owner.module, saved)
        self._record_checksums()
        is_rejected = False
        try:
            self._call_load_state_dict(self._build_state_dict())
            if self._snapshot is not None:  # The direct fill follows, and would undo any write.
                for key in self._checksums:
                    self._verify_checksum(key)
        except (Error, MemoryError):
            raise
        except Exception as error:
            is_rejected = True
            if not (self._changes.strict and (self._missing or self._unexpected)):
                raise MismatchError(
                    f"load_state_dict() of {self._describe_module()} raised {error!r}."
                ) from error
        if self._missing and set(self._missing) >= set(module_state.entries):
            raise MismatchError(
                f"no name in {self._describe_module()} matches the checkpoint. Pass select= or "
                "rename= to map the names."
            )
        # With `strict`, mismatched keys that raised no error were accepted by an override.
        is_tolerated = self._changes.strict and not is_rejected
        for keys, names in (
            (self._missing, corrections.missing),
            (self._unexpected, corrections.unexpected),
        ):
            (corrections.skipped if is_tolerated else names).extend(self._get_full_names(keys))
        if not is_rejected:
            corrections.unexpected.extend(self._get_full_names(self._assign_unconsumed()))

    def _record_checksums(self) -> None:
        """Version counters cannot replace checksums, because writes through `.data` skip them."""
        module_state = self._module_state
        if not module_state.has_interleaved_hooks or module_state.is_fsdp1:
            return
        # Under a hook of this kind, the entries that are not inputs are excluded or tied.
        indirect_kind = HookKind.TRANSFORM if self._snapshot is None else HookKind.OBSERVER
        loaded_keys = {*self._inputs, *self._new_buffers, *self._absent}
        loaded = (self._find_local_tensor(key) for key in loaded_keys)
        loaded_addresses = {get_storage_address(t) for t in loaded if t is not None}
        for key in module_state.entries:
            if key in loaded_keys or module_state.get_hook_kind(key) >= indirect_kind:
                continue
            tensor = self._find_local_tensor(key)
            if tensor is not None and get_storage_address(tensor) not in loaded_addresses:
                self._checksums[key] = compute_checksum(tensor)

    def _find_local_tensor(self, key: str) -> torch.Tensor | None:
        """Returns the local part of the parameter or buffer `key`, if it has dense memory."""
        owner, attribute = self._module_state.find_owner(key)
        tensor: Any = None
        for table in owner.module._parameters, owner.module._buffers:
            if attribute in table:
                tensor = table[attribute]
        tensor = getattr(tensor, "_local_tensor", tensor)
        is_base_type = type(tensor) in (torch.Tensor, nn.Parameter)
        return tensor if is_base_type and is_dense(tensor) and not tensor.is_meta else None

    def _verify_checksum(self, key: str) -> None:
        tensor = self._find_local_tensor(key)
        if tensor is None or compute_checksum(tensor) != self._checksums[key]:
            raise MismatchError(
                f'a load hook or set_extra_state() wrote to "{join_name(self._name, key)}", which '
                "is filled in place because the model is too large for a temporary copy. Remove "
                "that write, or pass the result of load() to load_state_dict()."
            )

    def _create_buffer(self, owner: nn.Module, saved: Any) -> Any:
        """Returns a copy of `saved` on the device of the other tensors of `owner` or the root."""
        if saved is None:
            return None
        tensors = chain(owner.parameters(), owner.buffers(), self._module_state.module.parameters())
        return saved.detach().to(next(tensors, saved).device, copy=True)

    def _describe_module(self) -> str:
        return f'"{self._name}"' if self._name else "the module"

    def _get_full_names(self, keys: list[str]) -> list[str]:
        return [join_name(self._name, key) for key in keys]

    def _build_state_dict(self) -> Any:
        module_state = self._module_state
        inputs = self._inputs | self._new_buffers
        state_dict: Any = OrderedDict()
        for raw_key, (key, target) in zip(
            module_state.state_dict, module_state.entries.items(), strict=True
        ):
            if key in inputs:
                state_dict[raw_key] = inputs.pop(key)
                if key in self._new_buffers:
                    del state_dict[raw_key]
            elif key not in self._absent:
                state_dict[raw_key] = self._get_unchanged_value(key, target)
        for key, saved in inputs.items():
            owner, rest = module_state.find_owner(key)
            state_dict[owner.key_prefix + rest] = saved
        state_dict._metadata = self._build_metadata()
        return state_dict

    def _get_unchanged_value(self, key: str, target: Any) -> Any:
        if not isinstance(target, torch.Tensor) or nn.parameter.is_lazy(target) or target.is_nested:
            return target
        is_exposed = (
            bool(self._module_state.hooks)
            and self._module_state.get_hook_kind(key) is HookKind.TRANSFORM
        )
        return target.detach().clone() if is_exposed else target.detach()

    def _build_metadata(self) -> Any:
        """Returns the saved module versions, keyed by the paths of the target's submodules."""
        module_state = self._module_state
        current = getattr(module_state.state_dict, "_metadata", None)
        if "_metadata" not in self._attributes:
            return current
        if current is None:
            submodules = module_state.module.named_modules(remove_duplicate=False)
            current = {path: {"version": module._version} for path, module in submodules}
        saved = self._attributes["_metadata"]
        # Saved paths may contain wrapper levels. Strip them, unless they name target submodules.
        stripped = {_strip_path(path): version for path, version in saved.items()}
        names = {path: module_state.names.unwrap_key(path) for path in current}
        if any(_strip_path(name) != name for name in names.values()):
            stripped |= saved
        metadata = OrderedDict()
        for path, name in names.items():
            version = stripped.get(name, stripped.get(_strip_path(name)))
            if version is None and "default_to_target_versions" in self._attributes:
                version = current[path]
            metadata[path] = dict(version or {})
        return metadata

    def _call_load_state_dict(self, state_dict: Any) -> None:
        with self._install_guards():
            if self._module_state.is_fsdp1:
                keys = _fsdp1.load_local_state_dict(
                    self._module_state.module, state_dict, check_keys=self._snapshot is not None
                )
                self._collect_keys(self._module_state.module, keys)
                if any(keys):
                    raise RuntimeError("the keys do not match")
            else:
                self._module_state.module.load_state_dict(state_dict)

    @contextmanager
    def _install_guards(self) -> Iterator[None]:
        """Temporarily adds validation hooks, which run after the module's own hooks."""
        module_state = self._module_state
        tables: list[tuple[Any, Callable[..., None]]] = []
        for prefix, _, module in module_state.submodules:
            if module._parameters or module._buffers:
                tables.append((module._load_state_dict_pre_hooks, self._make_guard(prefix, module)))
        tables.append((module_state.load_root._load_state_dict_post_hooks, self._collect_keys))
        for table, hook in tables:
            table.setdefault(_GUARD_KEY, hook)
        try:
            yield
        finally:
            for table, _ in tables:
                table.pop(_GUARD_KEY, None)

    def _make_guard(self, name_prefix: str, module: nn.Module) -> Callable[..., None]:
        def guard_copies(state_dict: dict[str, Any], prefix: str, *_: object) -> None:
            for attribute, target in (*module._parameters.items(), *module._buffers.items()):
                if target is not None and prefix + attribute in state_dict:
                    key = self._module_state.names.unwrap_key(prefix + attribute)
                    key = key if key in self._module_state.entries else name_prefix + attribute
                    value = self._prepare_copy(
                        module, attribute, target, key, state_dict[prefix + attribute]
                    )
                    if value is None:
                        del state_dict[prefix + attribute]
                        self._assigned.add(key)
                    else:
                        state_dict[prefix + attribute] = value

        return guard_copies

    def _prepare_copy(
        self, module: nn.Module, attribute: str, target: Any, key: str, value: Any
    ) -> Any:
        """Returns the value for `load_state_dict` to copy into `target`, or None to omit it."""
        if nn.parameter.is_lazy(target):
            return value
        entry = self._module_state.entries.get(key)
        if (
            key in self._module_state.entries
            and key not in self._inputs
            and key not in self._absent
        ):
            # The entry was filled directly or is excluded, so `value` is ignored.
            if key in self._checksums:
                self._verify_checksum(key)
            is_copyable = is_dtensor(target) or (is_dense(target) and is_writable(target))
            return target.detach() if is_copyable else None
        has_entry_dtype = getattr(entry, "dtype", None) == getattr(value, "dtype", None)
        name = join_name(self._name, key)
        check_assignable(target, value, name, self._changes.allow_cast or has_entry_dtype)
        if is_dtensor(target):
            return value if is_dtensor(value) else distribute_like(target, value)
        if target.is_nested or value.is_nested:
            is_parameter = attribute in module._parameters
            setattr(
                module,
                attribute,
                nn.Parameter(value, target.requires_grad) if is_parameter else value,
            )
        elif _subclasses.is_flattenable(target) and type(value) is type(target):
            _subclasses.assign_subclass(target, value)
        elif is_dense(target) and is_dense(value) and not is_writable(target):
            assign_unwritable(target, value)
        else:
            return value
        return None

    def _collect_keys(self, _: nn.Module, incompatible_keys: Any) -> None:
        """Removes from PyTorch's lists the keys that must not make it raise."""
        module_state, (missing, unexpected) = self._module_state, incompatible_keys
        unwrap_key = module_state.names.unwrap_key
        # A module need not save all that it loads, nor load all that it saves.
        missing[:] = [
            key
            for key in missing
            if unwrap_key(key) in module_state.entries and unwrap_key(key) not in self._assigned
        ]
        self._unconsumed += [
            name for name in map(unwrap_key, unexpected) if name in module_state.entries
        ]
        unexpected[:] = [key for key in unexpected if unwrap_key(key) not in module_state.entries]
        self._missing = list(map(unwrap_key, missing))
        self._unexpected = list(map(unwrap_key, unexpected))
        if not self._changes.strict:
            missing.clear()
            unexpected.clear()

    def _assign_unconsumed(self) -> list[str]:
        """Fills the entries that the module saves but does not load. Returns the unfilled keys."""
        module_state = self._module_state
        keys = [key for key in self._unconsumed if key in self._inputs]
        if not keys:
            return []
        for key in keys:
            if can_copy(module_state.entries[key], self._inputs[key]):
                if self._snapshot is not None:
                    self._snapshot.add_tensor(module_state.entries[key])
                module_state.entries[key].detach().copy_(self._inputs[key])
        current = {
            module_state.names.unwrap_key(k): v for k, v in module_state.take_state_dict().items()
        }
        return [key for key in keys if not are_equal(current.get(key), self._inputs[key])]


def _strip_path(path: str) -> str:
    return _core.strip_wrapper_levels(f"{path}.")[:-1] if path else path
