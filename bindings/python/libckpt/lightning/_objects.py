"""Objects in a Lightning checkpoint, such as a loss module among the hyper-parameters."""

import copy
import pkgutil
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from libckpt._encode import Pickled
from libckpt._errors import MismatchError
from libckpt._markers import Opaque
from libckpt._pickles import AllowList, NotAllowedError
from libckpt._references import contains_model, is_stateful, refers_to_model
from libckpt._rng import RNG
from libckpt._save_encoder import ClassCollector
from libckpt._values import NAMESPACES


def mark_for_pickling(value: Any) -> Any:
    """Marks stateful objects and model references as `Pickled`, since they have no targets."""
    if type(value) in (list, tuple):
        return type(value)(map(mark_for_pickling, value))
    if type(value) in (dict, OrderedDict, *NAMESPACES):
        result = copy.copy(value)
        entries = result if isinstance(result, dict) else vars(result)
        entries.update({key: mark_for_pickling(item) for key, item in entries.items()})
        return result
    if isinstance(value, Mapping | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        if any(map(is_stateful, items)) or contains_model(value):
            return Pickled(value)
    is_object = is_stateful(value) or (refers_to_model(value) and not torch.is_tensor(value))
    return Pickled(value) if is_object and not isinstance(value, RNG) else value


class _UnrestrictedAllowList(AllowList):
    """Allows every importable name, for `weights_only=False`."""

    def _find_unlisted(self, name: str) -> Any:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError):
            raise NotAllowedError(name) from None


def make_allow_list(
    allow: Iterable[Any], weights_only: bool | None, target: object = None
) -> AllowList:
    """Returns an allow list of `allow`, PyTorch's safe globals, and the classes in `target`."""
    allow_list_class = _UnrestrictedAllowList if weights_only is False else AllowList
    return allow_list_class(allow, lambda: ClassCollector(mark_for_pickling(target), 1).pickled)


def check_allowed(name: str, value: object) -> None:
    """Raises MismatchError if `value` holds a pickled object whose classes were not allowed."""
    if isinstance(value, Opaque):
        raise MismatchError(
            f"{name!r} is a pickled {value.type_name!r} that needs {value.needs!r}, which is not "
            "allowed. If you trust the file, pass that class or function in allow=[...], or "
            "weights_only=False. For a hyper-parameter, you can also pass an overriding value."
        )
    if isinstance(value, NAMESPACES):
        value = vars(value)
    if isinstance(value, dict):
        for key, item in value.items():
            check_allowed(name, key)
            check_allowed(f"{name}/{key}", item)
    elif isinstance(value, list | tuple | deque | set | frozenset):
        for index, item in enumerate(value):
            check_allowed(f"{name}/{index}", item)


def load_nested_objects(target: Any, saved: Any) -> Any:
    """Returns `saved` with the stateful objects of the state dict `target` replacing their states.

    Each is loaded first. `load_state_dict` would otherwise replace it with a dict.
    """
    if is_stateful(target) and isinstance(saved, dict):
        target.load_state_dict(load_nested_objects(target.state_dict(), saved))
        return target
    if isinstance(target, dict) and isinstance(saved, dict):
        for key in saved.keys() & target.keys():
            saved[key] = load_nested_objects(target[key], saved[key])
    elif (
        type(target) in (list, tuple) and type(saved) is type(target) and len(saved) == len(target)
    ):
        return type(saved)(map(load_nested_objects, target, saved))
    return saved
