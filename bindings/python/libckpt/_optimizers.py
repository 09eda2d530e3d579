"""Extracting and loading optimizer state without casts, copies or collectives."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch.optim import Optimizer

from libckpt._assign import can_copy
from libckpt._collector import pause_gc
from libckpt._errors import InvalidError
from libckpt._layouts import is_dtensor
from libckpt._wrappers import is_flat_optimizer_state, is_zero_optimizer


def get_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def get_local_optimizer(optimizer: Any) -> Optimizer:
    """Returns the optimizer that has this rank's state: `optimizer`, except under ZeRO."""
    if not is_zero_optimizer(optimizer):
        return cast(Optimizer, optimizer)
    if optimizer._overlap_with_ddp:
        raise InvalidError(
            "ZeRO with overlap_with_ddp=True is not supported. Turn that option off."
        )
    return cast(Optimizer, optimizer.optim)


def get_local_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """Returns a state dict with all groups and this rank's state, without communication."""
    if not is_zero_optimizer(optimizer):
        return optimizer.state_dict()
    local_state = get_local_optimizer(optimizer).state
    state = {i: local_state[p] for i, p in enumerate(get_parameters(optimizer)) if p in local_state}
    return {**Optimizer.state_dict(optimizer), "state": state}


class OptimizerSet:
    """One or more optimizers, presented as one that has all of their groups in order."""

    def __init__(self, optimizers: list[Optimizer], given: dict[str, Any] | None = None) -> None:
        """`given` replaces the state dict of a single optimizer."""
        self.optimizers = optimizers
        self.parameters = [p for optimizer in optimizers for p in get_parameters(optimizer)]
        self.has_dtensors = any(map(is_dtensor, {type(p): p for p in self.parameters}.values()))
        self._state_dicts = [given] if given else list(map(_take_nested_state_dict, optimizers))
        self.state_dict = self._state_dicts[0] if len(optimizers) == 1 else self._concatenate()

    def _concatenate(self) -> dict[str, Any]:
        state: dict[int, Any] = {}
        groups, offset = [], 0
        for optimizer, entries in zip(self.optimizers, self._state_dicts, strict=True):
            if len(entries) > 2 or not all(isinstance(key, int) for key in entries["state"]):
                raise InvalidError(
                    f"its {type(optimizer).__name__} has state that belongs to no parameter. Put "
                    "the container's optimizers into the state one by one."
                )
            state.update((offset + index, value) for index, value in entries["state"].items())
            for group in entries["param_groups"]:
                groups.append(group | {"params": [offset + index for index in group["params"]]})
            offset += len(get_parameters(optimizer))
        return {"state": state, "param_groups": groups}

    def get_class_names(self) -> tuple[str, str]:
        """Returns the name of the class, and that of its algorithm."""
        classes = [type(get_local_optimizer(optimizer)) for optimizer in self.optimizers]
        names = "+".join(sorted({cls.__name__ for cls in classes}))
        return names, "+".join(sorted(set(map(_get_algorithm_name, classes))))

    @pause_gc
    def load_change(self, change: dict[str, Any]) -> None:
        """Applies a change that the core has planned for `state_dict`."""
        first_parameter = first_group = 0
        for optimizer, entries in zip(self.optimizers, self._state_dicts, strict=True):
            indices = range(first_parameter, first_parameter + len(get_parameters(optimizer)))
            groups = change["param_groups"][first_group:][: len(optimizer.param_groups)]
            state = {i - indices.start: v for i, v in change["state"].items() if i in indices}
            _load_optimizer(optimizer, entries, change | {"state": state, "param_groups": groups})
            first_parameter, first_group = indices.stop, first_group + len(groups)


def _take_nested_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    state_dict = get_local_state_dict(optimizer)
    if is_flat_optimizer_state(state_dict):
        return Optimizer.state_dict(optimizer)
    if not {"state", "param_groups"} <= state_dict.keys():
        raise InvalidError("its state_dict() lacks 'state' or 'param_groups'. Add them.")
    return state_dict


def _get_algorithm_name(cls: type) -> str:
    """Returns the name of the class in torch.optim whose `step` `cls` inherits, or its own."""
    for base in cls.__mro__:
        if base.__module__.startswith("torch.optim.") and base is not Optimizer:
            return base.__name__
        if "step" in vars(base):
            break
    return cls.__name__


def _merge_group(
    group: dict[str, Any], options: dict[str, Any], defaults: dict[str, Any]
) -> dict[str, Any]:
    """Drops the options that were not saved, unless they were saved by another implementation."""
    if options and defaults.keys() <= options.keys():
        group = {k: v for k, v in group.items() if k in options or k in ("params", "param_names")}
    return group | options


def merge_change(
    optimizer: Optimizer, state_dict: dict[str, Any], change: dict[str, Any]
) -> dict[str, Any]:
    """Returns the positional `state_dict` with the core's planned `change` applied."""
    state = {**state_dict["state"], **change["other_state"], **change["state"]}
    groups = zip(state_dict["param_groups"], change["param_groups"], strict=True)
    return {
        **state_dict,
        **change["other"],
        "state": {key: value for key, value in state.items() if value is not None},
        "param_groups": [_merge_group(*pair, optimizer.defaults) for pair in groups],
    }


def _load_optimizer(
    optimizer: Optimizer, state_dict: dict[str, Any], change: dict[str, Any]
) -> None:
    local = get_local_optimizer(optimizer)
    if local is not optimizer:
        for group, options in zip(optimizer.param_groups, change["param_groups"], strict=True):
            group.update(options)
        parameters = get_parameters(optimizer)
        indices = {parameter: i for i, parameter in enumerate(get_parameters(local))}
        state = {indices[parameters[i]]: value for i, value in change["state"].items()}
        state_dict, change = local.state_dict(), change | {"state": state}
    merged = merge_change(local, state_dict, change)
    is_flat = type(local).state_dict is not Optimizer.state_dict and is_flat_optimizer_state(
        local.state_dict()
    )
    with preserve_tensors(local, merged):
        (partial(Optimizer.load_state_dict, local) if is_flat else local.load_state_dict)(merged)


@contextmanager
def preserve_tensors(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[None]:
    """A context in which loading `state_dict` reuses its tensors and the optimizer's group dicts.

    `load_state_dict` is still called, so that hooks and overrides see the full state. It would
    cast the state to each parameter's dtype, so a last pre-hook takes the state out and a first
    post-hook puts it in.
    """
    withheld: dict[Any, Any] = {}
    group_list, groups = optimizer.param_groups, list(optimizer.param_groups)
    has_installed = False

    def withhold_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        withheld.update(_key_by_parameter(optimizer, state_dict))
        # Only the number of parameters is still needed, and PyTorch would deep-copy their list.
        sized = [g | {"params": range(len(g["params"]))} for g in state_dict["param_groups"]]
        return {**state_dict, "state": {}, "param_groups": sized}

    def revert_options() -> list[dict[str, Any]]:
        for loaded, original in zip(
            optimizer.param_groups, state_dict["param_groups"], strict=False
        ):
            _revert_copies(loaded, original | {"params": None})
        return optimizer.param_groups

    def install_state(optimizer: Optimizer) -> None:
        nonlocal has_installed
        has_installed = True
        # Restore the groups now, because the rest of an override may keep references to them.
        if len(optimizer.param_groups) == len(groups):
            for group, loaded in zip(groups, revert_options(), strict=True):
                options = dict(loaded)
                group.clear()
                group.update(options)
            group_list[:] = groups
            optimizer.param_groups = group_list
        optimizer.state.update(withheld)
        # Call __setstate__ again, because subclasses convert or index their state there.
        optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})

    with (
        optimizer.register_load_state_dict_pre_hook(withhold_state),
        optimizer.register_load_state_dict_post_hook(install_state, prepend=True),
    ):
        yield
    if not has_installed:  # An override that does not call the base class has made copies.
        for key, original in _key_by_parameter(optimizer, state_dict).items():
            if key in optimizer.state:
                optimizer.state[key] = _revert_copies(optimizer.state[key], original)
        revert_options()


def _key_by_parameter(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[Any, Any]:
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    parameters = dict(zip(keys, get_parameters(optimizer), strict=True))
    return {parameters.get(key, key): value for key, value in state_dict["state"].items()}


def _revert_copies(loaded: Any, original: Any) -> Any:
    """Returns `loaded` with its values in the tensors of `original`."""
    if isinstance(loaded, dict) and isinstance(original, dict):
        for key in loaded.keys() & original.keys():
            loaded[key] = _revert_copies(loaded[key], original[key])
    elif type(loaded) in (list, tuple) and isinstance(original, list | tuple):
        if len(loaded) == len(original):
            return type(loaded)(map(_revert_copies, loaded, original))
    elif loaded is not original and can_copy(original, loaded) and original.device == loaded.device:
        original.detach().copy_(loaded)
        return original
    return loaded
