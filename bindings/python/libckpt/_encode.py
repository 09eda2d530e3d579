"""Encoding of a Python state as the core's tree."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from libckpt import _subclasses
from libckpt._collector import pause_gc
from libckpt._core import Kind, Role, TaggedNode
from libckpt._errors import InvalidError
from libckpt._layouts import is_dtensor, make_box_layout
from libckpt._markers import PerRank, Shard
from libckpt._modules import ModuleState
from libckpt._optimizers import OptimizerSet, get_local_optimizer, get_parameters
from libckpt._placements import get_placements_tag
from libckpt._references import (
    SCALAR_TYPES,
    contains_model,
    is_stateful,
    iterate_members,
)
from libckpt._rng import RNG
from libckpt._tensors import TensorTable, has_direct_memory, is_dense
from libckpt._values import (
    NAMESPACES,
    encode_container,
    make_attribute_key,
    map_items,
)
from libckpt._wrappers import is_optimizer, reject_unsupported_class, unwrap_optimizers


def make_object(kind: str, state: object) -> TaggedNode:
    return TaggedNode(Kind.OBJECT, kind, [state])


def make_reference(tensor: int, saved_type: str = "") -> TaggedNode:
    return TaggedNode(Kind.TENSOR, saved_type, None, tensor)


def list_parts(value: Any) -> list[Any]:
    """Returns the submodules of a module, or the optimizers that `value` wraps or is."""
    return list(value.modules()) if isinstance(value, nn.Module) else unwrap_optimizers(value)


def _iterate_direct_values(value: Any) -> Iterator[Any]:
    """Yields the non-scalar leaves of a state, without entering stateful or pickled objects."""
    if isinstance(value, PerRank | StateDictOf):
        yield from _iterate_direct_values(
            value.value if isinstance(value, PerRank) else value.owner
        )
    elif isinstance(value, (Mapping, list, tuple, *NAMESPACES)) and not list_parts(value):
        items = vars(value) if isinstance(value, NAMESPACES) else value
        for item in items.values() if isinstance(items, Mapping) else items:
            if type(item) not in SCALAR_TYPES:
                yield from _iterate_direct_values(item)
    else:
        yield value


class _Entry(NamedTuple):
    """A module's parameter or buffer, converted separately so that errors include its name."""

    tensor: torch.Tensor
    role: Role
    replicated: bool


@dataclass(eq=False)
class StateDictOf:
    """A module or an optimizer, with a state dict that a trainer has taken and may have edited."""

    owner: nn.Module | Optimizer
    entries: dict[str, Any]


class EmbeddedOptimizer(StateDictOf):
    """An optimizer's state dict inside the state dict of an object that wraps the optimizer."""


@dataclass(eq=False)
class Pickled:
    """Marks an object to be pickled even though it has a state dict."""

    value: object


class Encoder:
    """The traversal that saves and restores share. Subclasses encode the leaves."""

    is_target: bool

    @pause_gc
    def __init__(self, state: object, world_size: int) -> None:
        self.modules: dict[int, ModuleState] = {}
        self.optimizers: dict[int, OptimizerSet] = {}
        """By the id of the optimizer, of its wrapper, or of its embedded state dict."""
        self._state = state
        self._world_size = world_size
        self._gpus: list[int] = []
        self._gpus_at_rng: list[int] | None = None
        self._is_rng_stale = False
        self._may_have_nested_modules = False
        self.table = TensorTable(is_target=self.is_target)
        self._encode_state()
        # Encode again if an entry depended on a shard layout, GPU or loader that came after it.
        if (
            self.table.has_late_layout
            or self._is_rng_stale
            or self._gpus_at_rng not in (None, self.table.gpus)
        ):
            self._gpus = self.table.gpus
            self.table = TensorTable(is_target=self.is_target, layouts=self.table.layouts)
            self._encode_state()

    def _encode_state(self) -> None:
        self.table.contiguous.set_tree(self._state, self._convert, self.is_target)

    @cached_property
    def _direct_values(self) -> list[Any]:
        return list(_iterate_direct_values(self._state))

    @cached_property
    def direct_parts(self) -> set[int]:
        """The ids of the modules and optimizers that the state holds outside stateful objects."""
        return {id(part) for value in self._direct_values for part in list_parts(value)}

    def _convert(self, value: Any) -> object:
        if type(value) is _Entry:
            return self._encode_entry(value)
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value)
        if isinstance(value, Shard):
            return self._encode_shard(value)
        if isinstance(value, nn.Module):
            return self._encode_module(value)
        has_state_dict = is_stateful(value)
        if has_state_dict or isinstance(value, DataLoader):
            reject_unsupported_class(type(value))
        if optimizers := unwrap_optimizers(value):
            self.optimizers[id(value)] = OptimizerSet(optimizers)
            return self._encode_optimizer(self.optimizers[id(value)])
        if isinstance(value, StateDictOf):
            return self._encode_state_dict_of(value)
        if isinstance(value, Pickled):
            return self._encode_other(value.value, is_restorable=False)
        if isinstance(value, PerRank):
            return make_object("per_rank", value.value)
        if isinstance(value, RNG):
            return make_object("rng", self._encode_rng(value))
        if container := encode_container(value):
            self._check_attributes(value)
            return container
        if has_state_dict:
            self._may_have_nested_modules = True
            return self._encode_stateful(value)
        if isinstance(value, Mapping) and (
            value is self._state or any(map(is_stateful, value.values())) or contains_model(value)
        ):
            self._check_attributes(value)
            return dict(value)
        if isinstance(value, tuple) and contains_model(value):
            self._check_attributes(value)
            return tuple(value)
        return self._encode_other(value)

    def _check_attributes(self, container: Any) -> None:
        """Called for a container of which only the items are encoded."""

    def _encode_state_dict_of(self, given: StateDictOf) -> TaggedNode:
        if isinstance(given.owner, nn.Module):
            return self._encode_module(given.owner, given.entries)
        optimizers = OptimizerSet([given.owner], given.entries)
        if isinstance(given, EmbeddedOptimizer):
            self.optimizers[id(given.entries)] = optimizers
        elif self.is_target:  # A restore loads the unedited state dict.
            self.optimizers[id(given.owner)] = OptimizerSet([given.owner])
        return self._encode_optimizer(optimizers)

    def _encode_module(self, module: nn.Module, given: dict[str, Any] | None = None) -> TaggedNode:
        is_nested = self._may_have_nested_modules and id(module) not in self.direct_parts
        module_state = self.modules[id(module)] = ModuleState(
            module, self._world_size, given, is_nested
        )
        for parameter, layout in module_state.layouts:
            self.table.declare_layout(parameter, layout)
        entries: dict[Any, object] = {}
        opaque_parameters = module_state.find_unlisted_parameters()
        add, classify = self.table.contiguous.add_entry, module_state.classify
        for name, value in module_state.entries.items():
            role_info = classify(name, value)
            if role_info and has_direct_memory(value) and (node := add(value, *role_info)):
                entries[name] = node
            elif role_info and self._can_access_directly(value) and not self._is_flattened(value):
                entries[name] = _Entry(value, *role_info)
            else:
                self._may_have_nested_modules = True
                entries[name] = (
                    value if role_info and is_dtensor(value) else self._encode_module_extra(value)
                )
                if not role_info and not name.endswith("_extra_state"):
                    module_state.computed_entries.append(name)
                elif not role_info and is_stateful(value):
                    module_state.stateful_extra_entries.append(name)
                if role_info and role_info[0] is Role.PARAMETER and not nn.parameter.is_lazy(value):
                    opaque_parameters[name] = value
        if opaque_parameters:
            entries[make_attribute_key("opaque_parameters")] = {
                name: make_reference(self.table.add(p)) for name, p in opaque_parameters.items()
            }
        entries.update(self._encode_module_attributes(module_state))
        return make_object("module", TaggedNode(Kind.DICT, "OrderedDict", entries))

    def _encode_entry(self, entry: _Entry) -> TaggedNode:
        index = self.table.add(entry.tensor)
        self.table.core.set_role(index, entry.role)
        if entry.replicated:
            self.table.core.mark_replicated(index)
        return make_reference(index)

    def _is_flattened(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is a DTensor around a subclass, and is encoded as a dict."""
        if not _subclasses.has_local_subclass(tensor):
            return False
        return not _subclasses.is_transparent(tensor, ignore_scalars=self.is_target)

    def _encode_shard(self, shard: Shard) -> object:
        if not isinstance(shard.tensor, torch.Tensor) or not is_dense(shard.tensor):
            raise InvalidError(
                f"a Shard holds a {type(shard.tensor).__name__}. Pass a dense tensor."
            )
        shape, offset = (
            list(map(operator.index, dims)) for dims in (shard.global_shape, shard.offset)
        )
        self.table.declare_layout(shard.tensor, make_box_layout(shape, offset))
        return self._encode_tensor(shard.tensor)

    def _encode_optimizer(self, optimizers: OptimizerSet) -> TaggedNode:
        state, parameters = optimizers.state_dict, optimizers.parameters
        local_ids = {
            id(p) for o in optimizers.optimizers for p in get_parameters(get_local_optimizer(o))
        }
        remote_indices = []
        is_split = len(local_ids) < len(parameters) or self.table.layouts
        for index, parameter in enumerate(parameters) if is_split else ():
            layout = self.table.get_layout(parameter)
            # FSDP1 computes no gradient for a parameter whose local shard is empty.
            if id(parameter) not in local_ids or (layout and not layout.split(parameter.detach())):
                remote_indices.append(index)
            for state_tensor in state["state"].get(index, {}).values() if layout else ():
                if isinstance(state_tensor, torch.Tensor) and state_tensor.shape == parameter.shape:
                    self.table.declare_layout(state_tensor, layout)
        find = self.table.contiguous.find_entry
        class_name, algorithm = optimizers.get_class_names()
        attributes: dict[Any, object] = {
            make_attribute_key("parameters"): [
                find(p) or make_reference(self.table.add(p)) for p in parameters
            ],
            make_attribute_key("class"): class_name,
        }
        if algorithm != class_name:
            attributes[make_attribute_key("algorithm")] = algorithm
        entries = state["state"]
        if self.is_target:
            attributes[make_attribute_key("elsewhere")] = remote_indices
        elif remote_indices:
            absent = set(remote_indices)
            entries = {key: value for key, value in entries.items() if key not in absent}
        if optimizers.has_dtensors:
            by_index = dict(enumerate(parameters))
            entries = {k: self._tag_sharded_state(v, by_index.get(k)) for k, v in entries.items()}
        return make_object("optimizer", state | attributes | {"state": entries})

    def _tag_sharded_state(self, value: Any, parameter: Any) -> object:
        """Tags the state tensors of a DTensor `parameter` with their placements."""
        if not is_dtensor(parameter):
            return value
        if not isinstance(value, torch.Tensor):
            return map_items(value, lambda item: self._tag_sharded_state(item, parameter))
        if _subclasses.has_local_subclass(value):
            return self._tag_sharded_state(
                _subclasses.flatten_dtensor(value, self.is_target), parameter
            )
        tag = "" if self.is_target else get_placements_tag(value, parameter)
        return (
            make_reference(self.table.add(value), tag) if tag and is_native_tensor(value) else value
        )

    def _can_access_directly(self, tensor: torch.Tensor) -> bool:
        raise NotImplementedError

    def _encode_tensor(self, tensor: torch.Tensor) -> object:
        raise NotImplementedError

    def _encode_module_extra(self, value: object) -> object:
        raise NotImplementedError

    def _encode_module_attributes(self, module_state: ModuleState) -> dict[Any, object]:
        raise NotImplementedError

    def _encode_rng(self, rng: RNG) -> object:
        raise NotImplementedError

    def _encode_stateful(self, value: Any) -> object:
        raise NotImplementedError

    def _encode_other(self, value: Any, is_restorable: bool = True) -> object:
        """`is_restorable` is false for a value that is only ever loaded as a new object."""
        raise NotImplementedError


def take_state_dict(owner: Any) -> tuple[Any, Any]:
    """Returns `owner.state_dict()`, and a copy with `EmbeddedOptimizer` markers.

    The markers replace the state dicts of wrapped optimizers, which are then matched by name.
    """
    groups_by_optimizer: dict[Optimizer, Any] = {}

    def record_groups(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        groups_by_optimizer[optimizer] = state_dict.get("param_groups", ())

    def mark_optimizers(value: Any) -> Any:
        if isinstance(value, dict) and {"state", "param_groups"} <= value.keys():
            optimizer = _find_optimizer_by_groups(value["param_groups"], groups_by_optimizer)
            if optimizer is not None:
                return EmbeddedOptimizer(optimizer, value)
        return map_items(value, mark_optimizers)

    with ExitStack() as hooks:
        members: Iterable[Any] = filter(is_optimizer, iterate_members(owner))
        for member in members:
            hooks.enter_context(member.register_state_dict_post_hook(record_groups))
        state = owner.state_dict()
    return state, mark_optimizers(state) if groups_by_optimizer else state


def _find_optimizer_by_groups(groups: Any, candidates: dict[Optimizer, Any]) -> Optimizer | None:
    """Returns the optimizer that has produced `groups`, or the only one that they are a copy of."""
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return None
    keys = [group.get("params") for group in groups]
    if not all(isinstance(key, int) for group in keys for key in group or ()):
        return None  # Keyed by name already, as by DCP's get_state_dict().
    for optimizer, produced in candidates.items():
        if produced is groups:
            return optimizer
    matches = [o for o, produced in candidates.items() if [g["params"] for g in produced] == keys]
    return matches[0] if len(matches) == 1 else None


def is_native_tensor(tensor: torch.Tensor) -> bool:
    """Returns false for a sparse or quantized tensor, and for a subclass that must be pickled."""
    is_base_type = type(tensor) is torch.Tensor or isinstance(tensor, nn.Parameter)
    return (is_base_type and is_dense(tensor)) or is_dtensor(tensor)
