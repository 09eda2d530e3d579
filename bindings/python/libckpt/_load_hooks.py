"""Classifying the code that a module runs in `state_dict` and `load_state_dict`."""

from functools import partial
from typing import Any

from torch import nn

from libckpt._core import HookKind

_BASE_MODULE = nn.Module.__module__


def _get_defining_module(function: Any) -> str:
    function = getattr(function, "hook", function)
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__module__", None) or ""


def _classify_function(function: Any, custom_kind: HookKind) -> HookKind:
    """PyTorch's built-in hooks do not modify entries whose names and shapes match."""
    origin = _get_defining_module(function)
    if origin == _BASE_MODULE or origin.startswith("torch.distributed."):
        return HookKind.NONE
    return HookKind.UPGRADE if origin.startswith("torch.nn.") else custom_kind


def classify_class(cls: type[nn.Module]) -> HookKind:
    load, set_extra_state = cls._load_from_state_dict, cls.set_extra_state
    if _are_inherited(load, set_extra_state):
        return HookKind.NONE
    return max(
        _classify_function(load, HookKind.TRANSFORM),
        _classify_function(set_extra_state, HookKind.OBSERVER),
    )


def _are_inherited(first: Any, second: Any) -> bool:
    """The fast path for the common case in which both methods are those of `nn.Module`."""
    return getattr(first, "__module__", "") == _BASE_MODULE == getattr(second, "__module__", "")


def classify_root(root: nn.Module) -> HookKind:
    """Classifies `root.load_state_dict`. Overrides in submodules are never called."""
    method = vars(root).get("load_state_dict", root.__class__.load_state_dict)
    return _classify_function(method, HookKind.TRANSFORM)


def classify_hooks(module: nn.Module) -> HookKind:
    pre_hooks, post_hooks = module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    kinds = [_classify_function(hook, HookKind.TRANSFORM) for hook in pre_hooks.values()]
    kinds += [_classify_function(hook, HookKind.OBSERVER) for hook in post_hooks.values()]
    return max(kinds, default=HookKind.NONE)


def overrides_saving(cls: type[nn.Module]) -> bool:
    methods = cls.state_dict, cls._save_to_state_dict
    return not _are_inherited(*methods) and any(map(_is_custom, methods))


def customizes_state_dict(module: nn.Module) -> bool:
    return overrides_saving(type(module)) or any(map(_is_custom, module._state_dict_hooks.values()))


def _is_custom(function: Any) -> bool:
    return _classify_function(function, HookKind.OBSERVER) is HookKind.OBSERVER


def is_prequantized_class(cls: type) -> bool:
    """Whether a parameter is rebuilt from the entries "<name>.*" by `from_prequantized`.

    That is bitsandbytes' protocol, which `load_state_dict` does not use.
    """
    return hasattr(cls, "from_prequantized")
