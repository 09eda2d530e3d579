"""Object graph traversal, to find the objects that a restore must update in place."""

import gc
import logging
import random
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = frozenset({dict, list, tuple})
_SIZED_CONTAINERS = _CONTAINERS | {set, deque, defaultdict, OrderedDict}
_MAX_MEMBER_COUNT = 1024
_HEAP_TYPE_FLAG = 1 << 9
# Types that pickle stores by name, or whose referents include the entire interpreter.
_NOT_TRAVERSED = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.FrameType,
    types.GeneratorType,
    logging.Logger,
)
_LEAVES = (nn.Module, Optimizer, torch.Tensor, types.MethodType, *GENERATORS)


def is_stateful(value: object) -> bool:
    if type(value) in SCALAR_TYPES or isinstance(value, type):
        return False
    try:
        has_getter = callable(getattr(value, "state_dict", None))
        return has_getter and callable(getattr(value, "load_state_dict", None))
    except KeyError:  # Raised by dicts that map attributes to items.
        return False


def iterate_reachable(value: object) -> Iterator[object]:
    """Yields `value` and the objects that it refers to, except scalars and built-in containers.

    It does not enter modules, optimizers, tensors, generators or bound methods.
    """
    return _traverse(value, _LEAVES, sys.maxsize)


def iterate_members(owner: object) -> Iterator[object]:
    """Like `iterate_reachable`, for finding the objects that `owner` wraps.

    It enters optimizers and bound methods, but no container larger than `_MAX_MEMBER_COUNT`.
    """
    return _traverse(owner, (nn.Module, torch.Tensor), _MAX_MEMBER_COUNT)


def _traverse(root: object, leaves: tuple[type, ...], max_container_size: int) -> Iterator[object]:
    visited: set[int] = set()
    level: list[Any] = [root]
    while level:
        parents = []
        for item in level:
            cls = type(item)
            if cls in SCALAR_TYPES or id(item) in visited or issubclass(cls, _NOT_TRAVERSED):
                continue
            visited.add(id(item))
            if cls not in _CONTAINERS:
                yield item
            is_large = cls in _SIZED_CONTAINERS and len(item) > max_container_size
            if not is_large and not issubclass(cls, leaves):
                parents.append(item)
        level = gc.get_referents(*parents)


def is_model_part(value: object) -> bool:
    """Whether `value` is a module with parameters, a parameter or an optimizer."""
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None
    return isinstance(value, Optimizer | nn.Parameter)


def contains_model(value: object) -> bool:
    return any(map(is_model_part, iterate_reachable(value)))


def contains_shared_tensor(value: object) -> bool:
    """Whether `value` refers to a tensor whose memory another tensor, such as a parameter, uses."""
    return any(
        # One reference is the tensor's, and one that of the storage's Python object.
        torch._C._storage_Use_Count(item.untyped_storage()._cdata) > 2
        for item in iterate_reachable(value)
        if type(item) is torch.Tensor and item.layout is torch.strided
    )


def is_method_of_in_place_object(value: object) -> bool:
    """Whether `value` is a bound method whose owner must not be copied with it."""
    if not isinstance(value, types.MethodType):
        return False
    return is_stateful(value.__self__) or contains_model(value.__self__)


def is_array_view(value: object) -> bool:
    """Whether `value` is a NumPy array over the memory of a tensor."""
    base = value
    while isinstance(base, np.ndarray) and all(stride >= 0 for stride in base.strides):
        base = base.base
    return base is not value and isinstance(base, torch.Tensor)


def is_in_place_object(value: object) -> bool:
    """Whether other code may rely on the identity of `value`, or on the address of its memory."""
    if isinstance(value, nn.Module):
        return is_model_part(value) or next(value.buffers(), None) is not None
    if isinstance(value, (torch.Tensor, *GENERATORS)) or is_array_view(value):
        return True
    return is_stateful(value) or is_method_of_in_place_object(value)


def contains_in_place_object(value: object) -> bool:
    return any(map(is_in_place_object, iterate_reachable(value)))


def has_only_attributes(cls: type) -> bool:
    """Whether instances keep all of their state in `__dict__` and slots."""
    bases = (base for base in cls.__mro__ if base not in (object, types.SimpleNamespace))
    return all(base.__flags__ & _HEAP_TYPE_FLAG and "__new__" not in vars(base) for base in bases)


def refers_to_model(value: object) -> bool:
    """Like `contains_model`, but also follows bound methods to their owners."""
    return any(
        contains_model(item.__self__) if isinstance(item, types.MethodType) else is_model_part(item)
        for item in iterate_reachable(value)
    )


def find_unrestorable_holder(
    value: object, is_stored: Callable[[Any], bool], entry_ids: set[int]
) -> object:
    """Returns an object in the pickled `value` through which no model can be restored, or None.

    Args:
        is_stored: Whether a module, optimizer or tensor is saved under a name of its own.
        entry_ids: The ids of the values that the state holds outside stateful objects.
    """
    items = list(iterate_reachable(value))
    for item in items:
        if isinstance(item, types.MethodType):
            owner = item.__self__
            is_owner_restored = id(owner) in entry_ids or any(owner is other for other in items)
            parts = filter(is_model_part, iterate_reachable(owner))
            if id(value) in entry_ids and not is_owner_restored and not all(map(is_stored, parts)):
                return item
        elif isinstance(item, set | frozenset):
            if contains_model(item) and not all(map(is_stored, item)):
                return item
        elif not (
            isinstance(item, (*_LEAVES, dict, list, tuple, deque, partial))
            or has_only_attributes(type(item))
            or is_stateful(item)
        ) and contains_model(item):
            return item
    return None
