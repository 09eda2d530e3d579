"""Merging of a fully loaded saved value into the target objects that it describes."""

import random
import types
from collections import deque
from collections.abc import Iterator, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from libckpt import _subclasses
from libckpt._assign import are_equal, can_copy, check_assignable
from libckpt._changes import Changes, join_name
from libckpt._errors import InvalidError, MismatchError
from libckpt._layouts import is_dtensor
from libckpt._loaders import find_stateful_loaders, isolate_resumed_iterator
from libckpt._markers import BoundMethod
from libckpt._modules import get_modes
from libckpt._optimizers import get_parameters, preserve_tensors
from libckpt._pickles import get_qualified_name
from libckpt._placements import distribute_like
from libckpt._references import (
    GENERATORS,
    SCALAR_TYPES,
    contains_in_place_object,
    contains_model,
    contains_shared_tensor,
    has_only_attributes,
    is_array_view,
    is_method_of_in_place_object,
    is_model_part,
    is_stateful,
    iterate_members,
    iterate_reachable,
)
from libckpt._restore_encoder import RestoreEncoder
from libckpt._rng import RNG, validate_generator_states
from libckpt._schedulers import GroupMapping
from libckpt._tensors import get_local_memory, get_storage_address
from libckpt._wrappers import WrapperNames, is_optimizer


class Merger:
    """Plans steps that load stateful objects in place and keep references to them valid."""

    def __init__(self, encoder: RestoreEncoder, changes: Changes) -> None:
        self._encoder, self._changes = encoder, changes
        self.group_mappings: dict[int, GroupMapping] = {}
        """By optimizer id, for each optimizer whose groups differ from the saved ones."""
        self.bound_methods: set[int] = set()
        """The ids of the `BoundMethod`s that have been resolved."""
        self._entry_name = ""
        self._owners: list[Any] = []
        self._merged: dict[tuple[int, int], Any] = {}
        self._filled_addresses: set[int] = set()
        self._moves: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The arguments of the `_move_to_address` calls that follow all other steps."""
        changes.final_steps.append(self._move_tensors)

    def merge_entry(self, target: Any, saved: Any, name: str) -> Any:
        """Plans the merge, and returns the new value of the state's entry `target`."""
        self._entry_name = name
        if not is_stateful(target):
            return self._merge_value(target, saved, name)
        self._plan_stateful(target, saved, name)
        return target

    def merge_state_dict(self, owner: object, current: Any, saved: Any, name: str) -> Any:
        """Returns the (partial) state dict or extra state that `owner` must load."""
        self._entry_name = name
        return self._merge_state_dict(owner, current, saved, name)

    def _merge_state_dict(self, owner: Any, current: Any, saved: Any, name: str) -> Any:
        self._owners.append(owner)
        state = self._merge_value(current, saved, name, in_state_dict=True)
        self._owners.pop()
        return state

    def _plan_stateful(self, target: Any, saved: Any, name: str) -> None:
        """Adds the steps that load the state dict `saved`, or a pickled copy's, into `target`."""
        if isinstance(target, RNG):
            load = partial(target.load_state_dict, validate_generator_states(saved))
            self._changes.final_steps.append(partial(load, self._encoder.table.gpus))
            return
        if type(saved) is type(target):
            saved = saved.state_dict()
        if id(target) in self._encoder.state_dicts:
            current = self._encoder.state_dicts[id(target)]
        else:
            current = None if isinstance(target, DataLoader) else target.state_dict()
        saved = self.align_rates(target, current, saved, name)
        state = self._merge_state_dict(target, current, saved, name)
        tensors = dict(iterate_tensors(current))
        self._changes.steps.append(partial(self.load_stateful, target, state, tensors))

    def align_rates(self, scheduler: object, current: Any, saved: Any, name: str) -> Any:
        """Reorders the per-group values of `saved` for the groups of `scheduler`'s optimizer."""
        for member in iterate_members(scheduler) if self.group_mappings else ():
            if mapping := self.group_mappings.get(id(member)):
                mapping.check_functions(scheduler, name)
                return mapping.align_state(current, saved, name)
        return saved

    def load_stateful(self, target: Any, state: Any, tensors: dict[Any, torch.Tensor]) -> None:
        """Calls `target.load_state_dict(state)`. `tensors` are those of its previous state dict.

        A tensor that replaces one of `tensors` is later moved to that tensor's address.
        """
        aliases = self._copy_conflicting_aliases(tensors, state) if tensors else []
        target.load_state_dict(state)
        if not all(are_equal(tensor, values) for tensor, values in aliases):
            raise MismatchError(
                f"load_state_dict() of a {type(target).__name__} wrote to a tensor that shares "
                "memory with another entry of the state, which was saved with different values. "
                "Give each entry its own tensor before the restore."
            )
        loaders = find_stateful_loaders(target)
        for loader in loaders:
            isolate_resumed_iterator(loader)
        if not tensors or loaders:  # Calling a loader's state_dict() would start its workers.
            return
        loaded = dict(iterate_tensors(target.state_dict()))
        members = (item for item in iterate_members(target) if isinstance(item, torch.Tensor))
        kept_addresses = set(map(get_storage_address, (*loaded.values(), *members)))
        moved: set[int] = set()
        for path, new in loaded.items():
            if (old := tensors.get(path)) is None:
                continue
            if get_storage_address(old) in kept_addresses:
                self._filled_addresses.add(old.data_ptr())
            elif id(new) not in moved:
                self._moves.append((old, new))
                moved.add(id(new))

    def _copy_conflicting_aliases(
        self, tensors: dict[Any, torch.Tensor], state: Any
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs with a copy each of `tensors` that another entry filled, if `state` differs."""
        aliases = []
        for path, saved in iterate_tensors(state):
            old = tensors.get(path)
            if old is None or old.data_ptr() == saved.data_ptr():
                continue
            is_filled = old.data_ptr() in self._filled_addresses
            if (is_filled or self._encoder.is_restored_elsewhere(old)) and not (
                can_copy(old, saved) and old.device == saved.device and torch.equal(old, saved)
            ):
                aliases.append((old, old.detach().clone()))
        return aliases

    def _move_tensors(self) -> None:
        for old, new in self._moves:
            self._move_to_address(old, new)

    def _move_to_address(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Makes `new`, which has replaced `old` in an object, use the memory of `old`."""
        is_shared = self._encoder.is_restored_elsewhere
        if not can_copy(old, new) or old.device != new.device or is_shared(new):
            return
        if is_shared(old) or _is_partial_view(old) or old.data_ptr() in self._filled_addresses:
            if not are_equal(old, new):
                return
        else:
            self._filled_addresses.add(old.data_ptr())
            old.detach().copy_(new)
        new.data = old.detach()

    def _merge_value(self, target: Any, saved: Any, name: str, in_state_dict: bool = False) -> Any:
        """Plans the merge, and returns the value that replaces `target`, which may be `target`.

        With `in_state_dict`, the result is for `load_state_dict`, and `target`'s containers and
        tensors are left to that call.
        """
        if isinstance(saved, BoundMethod | types.MethodType):
            if not in_state_dict:
                self._check_method_owner(target, name)
            return self._bind_method(target, saved, name)
        if isinstance(target, nn.Module | Optimizer):
            return self._merge_model(target, saved, name)
        if type(saved) in SCALAR_TYPES and (in_state_dict or not contains_model(target)):
            return saved
        key = id(target), id(saved)
        if key not in self._merged:
            self._merged[key] = target, saved, target  # The result for cyclic references.
            self._merged[key] = target, saved, self._merge_new(target, saved, name, in_state_dict)
        return self._merged[key][2]

    def _merge_new(self, target: Any, saved: Any, name: str, in_state_dict: bool) -> Any:
        if isinstance(target, torch.Tensor):
            return self._merge_tensor(target, saved, name, in_state_dict)
        if is_stateful(target):
            self._plan_stateful(target, saved, name)
            return target
        if is_array_view(target) and isinstance(saved, np.ndarray):
            if in_state_dict:
                return target if self._is_view_of_state(target) else saved
            tensor = torch.from_numpy(target)
            is_filled = self._merge_tensor(tensor, torch.from_numpy(saved), name, False) is tensor
            return target if is_filled else saved
        if isinstance(target, GENERATORS):
            return self._merge_generator(target, saved)
        if isinstance(saved, dict | list | tuple | deque):
            return self._merge_container(target, saved, name, in_state_dict)
        if not contains_in_place_object(target):
            return saved
        if isinstance(target, set | frozenset) and self._is_set_of_references(target, saved):
            return target
        if type(saved) is type(target) and isinstance(target, partial):
            parts = [(p.func, p.args, p.keywords) for p in (target, saved)]
            function, arguments, keywords = self._merge_value(parts[0], parts[1], name)
            return type(target)(function, *arguments, **keywords)
        if type(saved) is type(target) and has_only_attributes(type(target)):
            return self._merge_attributes(target, saved, name)
        self._check_replaceable(target, name)
        return saved

    def _is_view_of_state(self, array: Any) -> bool:
        while isinstance(array, np.ndarray):
            array = array.base
        return self._encoder.is_restored_elsewhere(array)

    def _is_set_of_references(self, target: Any, saved: Any) -> bool:
        """Whether `target` has as many items as `saved`, all of which the state restores."""
        if type(saved) is not type(target) or len(saved) != len(target):
            return False
        return all(map(self._encoder.is_restored_elsewhere, target))

    def _check_replaceable(self, target: Any, name: str) -> None:
        if contains_model(target) or contains_shared_tensor(target):
            raise InvalidError(
                f'cannot use "{self._entry_name}": it holds a model, an optimizer or a shared '
                f'tensor at "{name}", which replacing it would leave unrestored. Put that into the '
                "state itself, or use load()."
            )

    def _merge_model(self, target: Any, saved: Any, name: str) -> Any:
        if self._encoder.is_restored_elsewhere(target):
            return target
        if not is_model_part(target) and (
            saved is None or (isinstance(saved, nn.Module) and not contains_in_place_object(target))
        ):
            return saved
        if not isinstance(saved, dict | nn.Module | Optimizer):
            self._check_replaceable(target, name)
            return saved
        if (id(target), id(saved)) not in self._merged:
            self._merged[id(target), id(saved)] = target, saved, target
            if isinstance(target, nn.Module):
                self._plan_module_copy(target, saved, name)
            else:
                self._plan_optimizer_copy(target, saved, name)
        return target

    def _plan_module_copy(self, target: Any, saved: Any, name: str) -> None:
        """Plans to load a pickled module, or a state dict, into a module that has no entry."""
        if isinstance(saved, nn.Module):
            state, versions = saved.state_dict(), get_modes(WrapperNames(saved).list_submodules())
        else:
            state, versions = saved, getattr(saved, "_metadata", {})
        current = target.state_dict()
        if not isinstance(state, dict) or state.keys() != current.keys():
            raise MismatchError(
                f'"{name}" is a module with other keys than the saved one. Make it an entry of '
                "the state, where names can be excluded or renamed."
            )
        for key, tensor in current.items():
            if isinstance(tensor, torch.Tensor) and not key.endswith("_extra_state"):
                check_assignable(tensor, state[key], join_name(name, key), self._changes.allow_cast)
                if self._encoder.is_restored_elsewhere(tensor):
                    state[key] = tensor
                elif is_dtensor(tensor) and not is_dtensor(state[key]):
                    state[key] = distribute_like(tensor, state[key])
            else:
                state[key] = self._merge_state_dict(target, tensor, state[key], name)
        self._changes.steps.append(partial(target.load_state_dict, state))
        self.plan_modes(target, versions)

    def _plan_optimizer_copy(self, target: Any, saved: Any, name: str) -> None:
        """Plans to load a pickled optimizer, or a state dict, by parameter position."""
        if not is_optimizer(target):
            return self._plan_stateful(target, saved, name)
        state = saved if isinstance(saved, dict) else saved.state_dict()
        groups, parameters = state.get("param_groups", ()), get_parameters(target)
        is_match = [len(g["params"]) for g in groups] == [
            len(g["params"]) for g in target.param_groups
        ]
        if is_match and not isinstance(saved, dict):
            shapes = [[p.shape for p in get_parameters(o)] for o in (target, saved)]
            is_match = type(saved) is type(target) and shapes[0] == shapes[1]
        if not is_match or any(map(is_dtensor, parameters)):
            raise MismatchError(
                f'"{name}" is an optimizer that is sharded, or whose class or parameters differ '
                "from the saved one's. Make it an entry of the state, which is matched by name."
            )
        keys = (key for group in groups for key in group["params"])
        for key, parameter in zip(keys, parameters, strict=True):
            entries = state["state"].get(key, {})
            for entry, value in entries.items():
                if isinstance(value, torch.Tensor) and entry != "step":
                    entries[entry] = value.to(parameter.device)
        tensors = dict(iterate_tensors(target.state_dict()))

        def load_state() -> None:
            with preserve_tensors(target, state):
                self.load_stateful(target, state, tensors)

        self._changes.steps.append(load_state)

    def plan_modes(self, root: nn.Module, versions: dict[str, Any]) -> None:
        """Plans to set the train/eval modes in `versions`, except on the state's direct entries."""
        modes = {p: v["training"] for p, v in versions.items() if v and "training" in v}
        for prefix, _, module in WrapperNames(root).list_submodules() if modes else ():
            if prefix[:-1] in modes and id(module) not in self._encoder.direct_parts:
                self._changes.steps.append(partial(setattr, module, "training", modes[prefix[:-1]]))

    def _merge_container(self, target: Any, saved: Any, name: str, in_state_dict: bool) -> Any:
        if id(target) in self._encoder.optimizer_containers:
            return target
        is_dict = isinstance(saved, dict)
        if is_dict and isinstance(target, dict) and any(map(is_model_part, (*target, *saved))):
            saved = self._merge_keys(target, saved, name)
        if isinstance(target, MutableMapping if is_dict else list | tuple | deque):
            current = dict(target) if is_dict else dict(enumerate(target))
        else:
            current = {}
            self._check_replaceable(target, name)
        items = dict(saved) if is_dict else dict(enumerate(saved))
        for key in () if in_state_dict else current.keys() - items.keys():
            if contains_model(current[key]):
                self._check_replaceable(current[key], join_name(name, key))
        is_changed = False
        for key, item in items.items():
            old = current.get(key)
            if type(item) not in SCALAR_TYPES or type(old) not in SCALAR_TYPES:
                items[key] = self._merge_value(old, item, join_name(name, key), in_state_dict)
                is_changed |= items[key] is not item
        if not is_changed:
            return saved
        if isinstance(saved, tuple):
            return getattr(saved, "_make", type(saved))(items.values())
        for key, item in items.items():
            saved[key] = item
        return saved

    def _merge_keys(self, target: dict[Any, Any], saved: dict[Any, Any], name: str) -> Any:
        """Replaces the keys of `saved` with the parameters or modules of `target`, by position."""
        if len(target) != len(saved):
            self._check_replaceable(target, name)
            return saved
        pairs = zip(target, saved.items(), strict=True)
        items = [(self._merge_value(key, copy, name), value) for key, (copy, value) in pairs]
        saved.clear()
        saved.update(items)
        return saved

    def _merge_attributes(self, target: Any, saved: Any, name: str) -> Any:
        current, saved_attributes = _get_attributes(target), _get_attributes(saved)
        if _customizes_pickling(type(target)):  # It may leave its models out of the pickle.
            for key, value in list(current.items()):
                if saved_attributes.get(key) is None and contains_model(value):
                    del current[key]
                    saved_attributes.pop(key, None)
        self._owners.append(target)
        attributes = self._merge_value(current, saved_attributes, name)
        self._owners.pop()

        def assign_attributes() -> None:
            for key in current.keys() - attributes.keys():
                object.__delattr__(target, key)
            for key, value in attributes.items():
                if key in getattr(saved, "__dict__", ()):
                    vars(target)[key] = value
                else:
                    object.__setattr__(target, key, value)

        self._changes.steps.append(assign_attributes)
        return target

    def _merge_tensor(self, target: Any, saved: Any, name: str, in_state_dict: bool) -> Any:
        steps, is_shared = self._changes.steps, self._encoder.is_restored_elsewhere(target)
        if _subclasses.is_flattened(saved):
            _subclasses.plan_flattened(target, saved, name, self._changes)
            return target
        if _subclasses.is_flattenable(saved) and not in_state_dict:
            return _subclasses.plan_subclass(target, saved, self._changes)
        is_trained = isinstance(target, nn.Parameter) or (target.requires_grad and target.is_leaf)
        if is_trained and not nn.parameter.is_lazy(target):
            if is_shared:
                return target
            if not in_state_dict or getattr(saved, "shape", None) == target.shape:
                check_assignable(target, saved, name, self._changes.allow_cast)
                steps.append(lambda: get_local_memory(target).copy_(get_local_memory(saved)))
                return target
        if in_state_dict or not can_copy(target, saved):
            return saved
        if is_shared or _is_partial_view(target) or target.data_ptr() in self._filled_addresses:
            result = saved.to(target.device)
            self._moves.append((target, result))
            return result
        self._filled_addresses.add(target.data_ptr())
        steps.append(lambda: target.detach().copy_(saved))
        return target

    def _merge_generator(self, target: Any, saved: Any) -> Any:
        """Sets the state of `target` in place, because samplers and loaders refer to it."""
        if type(target) is not type(saved):
            return saved
        if isinstance(target, random.Random):
            step = partial(target.setstate, saved.getstate())
        elif not isinstance(target, np.random.Generator):
            step = partial(target.set_state, saved.get_state())
        elif type(target.bit_generator) is type(saved.bit_generator):
            bits: Any = target.bit_generator  # Its pickled state has the seed sequence too.
            step = partial(bits.__setstate__, saved.bit_generator.__getstate__())
        else:
            return saved
        # Once before its owner's load_state_dict(), which may copy it, and again after any draws.
        self._changes.steps.append(step)
        self._changes.final_steps.append(step)
        return target

    def _check_method_owner(self, method: Any, name: str) -> None:
        """Raises InvalidError if only `method` refers to its owner's model."""
        owner = getattr(method, "__self__", None)
        is_known = id(owner) in self._encoder.state_dicts or id(owner) in self._encoder.holders
        if is_known or any(owner is other for other in self._owners):
            return
        for part in filter(is_model_part, iterate_reachable(owner)):
            if not self._encoder.is_restored_elsewhere(part):
                self._check_replaceable(part, name)

    def _bind_method(self, target: Any, saved: Any, name: str) -> Any:
        if isinstance(saved, types.MethodType):
            if not is_method_of_in_place_object(target):
                return saved
            saved = BoundMethod(get_qualified_name(type(saved.__self__)), saved.__name__)
        for owner in getattr(target, "__self__", None), *reversed(self._owners):
            # Accept only methods, because `saved.name` comes from an untrusted file.
            method = getattr(owner, saved.name, None)
            if get_qualified_name(type(owner)) == saved.owner_type and isinstance(
                method, types.MethodType
            ):
                self.bound_methods.add(id(saved))
                return method
        raise make_unbound_method_error(saved, f'"{name}"')


def make_unbound_method_error(method: BoundMethod, location: str) -> MismatchError:
    return MismatchError(
        f"{location} holds the method {method.name!r} of a {method.owner_type!r}, but the target "
        "refers to no such object there. Set that reference before the restore, or exclude it."
    )


def iterate_tensors(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, torch.Tensor]]:
    """Yields (key path, tensor) for each dense, writable tensor in nested containers."""
    if isinstance(value, torch.Tensor):
        if can_copy(value, value):
            yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in SCALAR_TYPES:
                yield from iterate_tensors(item, (*path, key))


def _is_partial_view(tensor: torch.Tensor) -> bool:
    """Whether `tensor` selects a part of other data, such as a row of a data set."""
    is_of_parameter = isinstance(tensor._base, nn.Parameter)
    return tensor.nbytes < tensor.untyped_storage().nbytes() and not is_of_parameter


def _customizes_pickling(cls: type) -> bool:
    methods = ("__getstate__", "__reduce__", "__reduce_ex__")
    return any(getattr(cls, name, None) is not getattr(object, name, None) for name in methods)


def _get_attributes(value: object) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        for key, member in vars(cls).items():
            is_slot = isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(cls)
            if is_slot and hasattr(value, key):
                attributes[key] = getattr(value, key)
    return attributes
