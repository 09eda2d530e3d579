"""State dict keys with and without the levels of wrappers, such as `_orig_mod` of torch.compile.

A checkpoint has the keys without them, so that it resumes whether or not a submodule is compiled.
Hooks and `load_state_dict` get the keys that the running module has.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from libckpt._wrappers import WrapperNames


def _remove_compiled_levels(name: str) -> str:
    """Removes `_orig_mod` levels from a saved name, whose module may no longer be compiled."""
    return ".".join(level for level in name.split(".") if level != "_orig_mod")


def _rename_keys(
    state_dict: Mapping[str, Any],
    rename_entry: Callable[[str], str],
    rename_module: Callable[[str], str],
) -> Mapping[str, Any]:
    """Returns a renamed copy with `_metadata`, or `state_dict` if no key changes or two collide."""
    renamed: Any = OrderedDict(
        (rename_entry(key) if isinstance(key, str) else key, value)
        for key, value in state_dict.items()
    )
    if len(renamed) != len(state_dict) or list(renamed) == list(state_dict):
        return state_dict
    # A wrapper is listed before its module, whose version therefore wins.
    if (versions := getattr(state_dict, "_metadata", None)) is not None:
        renamed._metadata = OrderedDict((rename_module(k), v) for k, v in versions.items())
    return renamed  # type: ignore[no-any-return]


def remove_wrapper_levels(
    module: nn.Module, state_dict: Mapping[str, Any]
) -> tuple[Mapping[str, Any], dict[str, dict[str, str]] | None]:
    """Returns `state_dict` without wrapper levels, and a map from new keys to original keys.

    The latter is None if no key changes. A conversion to Lightning's own format applies it.
    """
    unwrap = WrapperNames(module).unwrap_key
    unwrapped = _rename_keys(state_dict, unwrap, unwrap)
    if unwrapped is state_dict:
        return state_dict, None
    keys = {"entries": state_dict, "modules": getattr(state_dict, "_metadata", {})}
    return unwrapped, {
        kind: {unwrap(key): key for key in names if isinstance(key, str) and unwrap(key) != key}
        for kind, names in keys.items()
    }


def match_wrapper_levels(module: nn.Module, state_dict: Any) -> Any:
    """Returns the saved `state_dict` with the wrapper levels that `module` has now."""
    if not isinstance(state_dict, Mapping) or not state_dict:
        return state_dict
    unwrap = WrapperNames(module).unwrap_key
    target = module.state_dict()
    module_names: dict[str, str] = {unwrap(name): name for name in getattr(target, "_metadata", ())}
    # Some wrappers have a level in `_metadata` only, and add it to the entries when they load.
    owner_names = {unwrap(key).rpartition(".")[0]: key.rpartition(".")[0] for key in target}

    def rename_entry(key: str) -> str:
        if key in target:
            return key
        levels = _remove_compiled_levels(key).split(".")
        for count in reversed(range(len(levels))):
            if (owner := owner_names.get(".".join(levels[:count]))) is not None:
                return ".".join(filter(None, [owner, *levels[count:]]))
        return key

    def rename_module(name: str) -> str:
        return module_names.get(_remove_compiled_levels(name), name)

    return _rename_keys(state_dict, rename_entry, rename_module)


def unwrap_saved_keys(module: nn.Module, saved_keys: Iterable[str]) -> dict[str, str]:
    """Maps each key without wrapper levels to the saved key.

    They differ in Lightning's own files, and in the checkpoints of libckpt 0.1.
    """
    unwrap = WrapperNames(module).unwrap_key
    return {unwrap(_remove_compiled_levels(key)): key for key in saved_keys}


def find_prefix_renames(module: nn.Module, saved_keys: Iterable[str]) -> dict[str, str]:
    """Returns the shortest prefix replacements that remove wrapper levels from `saved_keys`."""
    renames = {}
    for key, saved_key in unwrap_saved_keys(module, saved_keys).items():
        if key == saved_key:
            continue
        levels, saved_levels = key.split("."), saved_key.split(".")
        while levels and levels[-1] == saved_levels[-1]:
            del levels[-1], saved_levels[-1]
        renames[".".join([*saved_levels, ""])] = ".".join([*levels, ""])
    return renames
