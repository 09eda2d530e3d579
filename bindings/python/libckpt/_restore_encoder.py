"""Encoding of a target state: tensors to fill in place, and placeholders for other values."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from libckpt import _pickles, _subclasses
from libckpt._core import Kind, Role, TaggedNode
from libckpt._encode import (
    EmbeddedOptimizer,
    Encoder,
    is_native_tensor,
    list_parts,
    make_object,
    make_reference,
    take_state_dict,
)
from libckpt._layouts import is_dtensor
from libckpt._markers import ByRank, Shard
from libckpt._modules import ModuleState
from libckpt._references import SCALAR_TYPES, contains_in_place_object, is_stateful
from libckpt._rng import RNG
from libckpt._tensors import get_storage_address, is_dense
from libckpt._values import encode_record, make_attribute_key, map_items


class RestoreEncoder(Encoder):
    """Encodes what can be filled in place. Any other value is a placeholder."""

    is_target = True

    def _encode_state(self) -> None:
        self.state_dicts: dict[int, Any] = {}
        """What each stateful object's `state_dict` returned, by the object's id."""
        self.matched_by_name: set[int] = set()
        """The ids of the stateful objects whose state dicts hold modules or optimizers."""
        self.holders: set[int] = set()
        """The ids of other objects that refer to tensors or stateful objects."""
        self.subclass_targets: list[Any] = []
        """The DTensors that are filled through the primary inner tensor of a subclass."""
        self.replaced_values: set[int] = set()
        """The ids of the subtrees of those state dicts that contain no module or optimizer."""
        self._named_tensors: list[torch.Tensor] = []
        self._marked_state_dicts: dict[int, Any] = {}
        self._nested_parts: set[int] = set()
        self._open_objects: set[int] = set()
        super()._encode_state()

    @cached_property
    def _storage_addresses(self) -> set[int]:
        table = self.table
        tensors = (t for i, t in enumerate(table.tensors) if i not in table.placeholders)
        # An optimizer registers its parameters too, but does not restore their values.
        unnamed = {get_storage_address(p) for o in self.optimizers.values() for p in o.parameters}
        entries = [
            value
            for module_state in self.modules.values()
            for value in module_state.entries.values()
        ]
        named = (t for t in entries + self._named_tensors if isinstance(t, torch.Tensor))
        unnamed.difference_update(map(get_storage_address, named))
        return set(map(get_storage_address, tensors)) - unnamed - {0}

    @cached_property
    def optimizer_containers(self) -> set[int]:
        """The ids of the lists and dicts in which the state's optimizers keep their groups."""
        optimizers = [o for members in self.optimizers.values() for o in members.optimizers]
        return {id(item) for o in optimizers for item in (o.param_groups, *o.param_groups)}

    def is_restored_elsewhere(self, value: Any) -> bool:
        """Whether the state restores this module, optimizer or tensor under a name of its own."""
        if isinstance(value, torch.Tensor):
            return get_storage_address(value) in self._storage_addresses
        parts = list_parts(value)
        if isinstance(value, nn.Module) and id(value) not in self.direct_parts:
            tensors = [*value.parameters(), *value.buffers()]
            return bool(tensors) and all(map(self.is_restored_elsewhere, tensors))
        return bool(parts) and all(
            id(part) in self.direct_parts or id(part) in self._nested_parts for part in parts
        )

    def _can_access_directly(self, tensor: torch.Tensor) -> bool:
        if _subclasses.has_local_subclass(tensor) and not self._is_flattened(tensor):
            self.subclass_targets.append(tensor)
        return is_dense(tensor) or is_dtensor(tensor)

    def _encode_tensor(self, tensor: torch.Tensor) -> object:
        if not is_native_tensor(tensor) or not self._can_access_directly(tensor):
            return make_reference(self.table.add_placeholder(tensor))
        if self._is_flattened(tensor):
            return _subclasses.flatten_dtensor(tensor, is_target=True)
        self._named_tensors.append(tensor)
        index = self.table.add(tensor)
        if isinstance(tensor, nn.Parameter):
            self.table.core.set_role(index, Role.PARAMETER)
        return make_reference(index)

    def _encode_module_extra(self, value: object) -> object:
        # A hint other than None makes the core reject nested saved objects that have no target.
        hints = [] if type(value) in SCALAR_TYPES else self._make_hints(value)
        return make_object("stateful", hints)

    def _encode_module_attributes(self, module_state: ModuleState) -> dict[Any, object]:
        entries: dict[Any, object] = {
            name: make_object("unset_buffer", None) for name in module_state.unset_buffers
        }
        if module_state.hooks:
            entries[make_attribute_key("load_hooks")] = {
                p: int(kind) for p, kind in module_state.hooks.items()
            }
        if module_state.unverified_entries or module_state.is_loaded_in_full:
            entries[make_attribute_key("validate_by_loading")] = None
        return entries

    def _encode_rng(self, rng: RNG) -> object:
        return None

    def _encode_stateful(self, value: Any) -> object:
        if id(value) in self._open_objects:
            return make_object("reference", None)
        self._open_objects.add(id(value))
        try:
            state = self._get_marked_state_dict(value)
            if not self._has_unrestored_part(state, {id(value)}):
                return make_object("stateful", self._make_hints(state))
            self.matched_by_name.add(id(value))
            return self._mark_references(state)
        finally:
            self._open_objects.remove(id(value))

    def _get_marked_state_dict(self, value: Any) -> Any:
        if id(value) not in self._marked_state_dicts:
            states = None, None
            if not isinstance(value, DataLoader):  # Its state_dict() starts its workers.
                with suppress(Exception):  # Some objects raise before their first use.
                    states = take_state_dict(value)
            self.state_dicts[id(value)], self._marked_state_dicts[id(value)] = states
        return self._marked_state_dicts[id(value)]

    def _is_unrestored_part(self, value: Any) -> bool:
        return any(
            id(part) not in self.direct_parts and id(part) not in self._nested_parts
            for part in list_parts(value)[:1]
        )

    def _has_unrestored_part(self, state: Any, visited: set[int]) -> bool:
        """Whether `state` holds a module or an optimizer that no other entry restores."""
        if isinstance(state, dict | list | tuple):
            items = state.values() if isinstance(state, dict) else state
            return any(self._has_unrestored_part(item, visited) for item in items)
        if isinstance(state, EmbeddedOptimizer):
            return True
        if not is_stateful(state) or id(state) in visited or isinstance(state, RNG):
            return False
        if list_parts(state):
            return self._is_unrestored_part(state)
        visited.add(id(state))
        return self._has_unrestored_part(self._get_marked_state_dict(state), visited)

    def _mark_references(self, state: Any) -> Any:
        """Returns `state` with markers for the modules and optimizers that others restore."""
        if not (parts := list_parts(state)):
            is_data = isinstance(state, dict | list | tuple | torch.Tensor)
            if (
                not is_data
                or hasattr(state, "_metadata")
                or self._has_unrestored_part(state, set())
            ):
                return map_items(state, self._mark_references)
            self.replaced_values.add(id(state))  # load_state_dict() validates its size.
            return make_object("stateful", self._make_hints(state))
        if not self._is_unrestored_part(state):
            return make_object("reference", None)
        self._nested_parts.update(map(id, parts))
        return state

    def _encode_other(self, value: Any, is_restorable: bool = True) -> object:
        # These may be dict keys, by which the core matches the entries.
        if isinstance(value, Enum):
            return TaggedNode(Kind.RECORD, "pickle", _pickles.dump(value, []))
        if type(value) is ByRank or not contains_in_place_object(value):
            if isinstance(value, Hashable) and (record := encode_record(value)):
                return record
            # `{}` makes the core reject saved objects for a mapping that has no target for them.
            return {} if isinstance(value, Mapping) else None
        self.holders.add(id(value))
        return make_object("stateful", None)  # Prevents the replacement of its container.

    def _make_hints(self, value: Any) -> object:
        """Encodes the locations of the tensors and objects in a value that will be replaced."""
        if type(value) in SCALAR_TYPES:
            return None
        if isinstance(value, Shard) or is_dtensor(value):
            return value  # Registered with its layout, which the replacement inherits.
        if isinstance(value, torch.Tensor):
            return make_reference(self.table.add_placeholder(value))
        if isinstance(value, list | tuple):
            return [self._make_hints(item) for item in value]
        if is_stateful(value) and not isinstance(value, RNG):
            if not list_parts(value):
                return make_object("stateful", self._make_nested_hints(value))
            return make_object("stateful" if self._is_unrestored_part(value) else "reference", None)
        if isinstance(value, Mapping):
            return {k: self._make_hints(v) for k, v in value.items() if isinstance(k, str | int)}
        return make_object("rng", None) if isinstance(value, RNG) else None

    def _make_nested_hints(self, owner: Any) -> object:
        if id(owner) in self._open_objects:
            return None
        self._open_objects.add(id(owner))
        try:
            return self._make_hints(self._get_marked_state_dict(owner))
        finally:
            self._open_objects.remove(id(owner))
