"""Tensor subclasses, through `__tensor_flatten__`.

Outside a DTensor, a subclass is pickled with its inner tensors. Inside one it is saved as its one
inner tensor if that holds all of its values, and otherwise as a dict of its inner tensors, each
sharded like the DTensor where its shape allows.
"""

from typing import Any

import torch

from libckpt._assign import are_equal, can_copy
from libckpt._changes import Changes, join_name
from libckpt._errors import MismatchError
from libckpt._layouts import is_dtensor
from libckpt._placements import wrap_local
from libckpt._tensors import find_primary_key

# Keys of the dict. They are part of the format.
_RECORD_KEY = "__subclass__"
_PRIMARY_KEY = "__primary__"


def is_flattenable(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and hasattr(value, "__tensor_flatten__")
        and not (is_dtensor(value) or value.is_nested)
    )


def list_inner_tensors(tensor: Any) -> dict[str, Any]:
    return {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}


def has_local_subclass(tensor: Any) -> bool:
    """Whether `tensor` is a DTensor around a subclass, other than a pending collective."""
    if not is_dtensor(tensor):
        return False
    return is_flattenable(tensor._local_tensor) and not hasattr(tensor._local_tensor, "wait")


def is_transparent(tensor: Any, ignore_scalars: bool) -> bool:
    """Whether the subclass in the DTensor `tensor` can be treated as its primary inner tensor."""
    local = tensor._local_tensor
    if find_primary_key(local) is None:
        return False
    return ignore_scalars or len(list_inner_tensors(local)) == 1


def is_flattened(saved: object) -> bool:
    return isinstance(saved, dict) and (_RECORD_KEY in saved or _PRIMARY_KEY in saved)


def _format_layout(tensor: Any) -> str:
    if not is_dtensor(tensor):
        return "one unsharded tensor"
    return f"{list(tensor.placements)} on a mesh of shape {list(tensor.device_mesh.shape)}"


def _shard_inner(inner: Any, outer: Any) -> Any:
    """Returns `inner` as a DTensor if it is split with `outer`, and otherwise as it is."""
    local_shape = outer._local_tensor.shape
    dims = {placement.dim for placement in outer.placements if not placement.is_replicate()}
    if (
        inner.dim() != len(local_shape)
        or any(inner.shape[dim] != local_shape[dim] for dim in dims)
        or (inner.numel() == 1 and local_shape.numel() != 1)
    ):
        return inner
    shape = [outer.shape[dim] if dim in dims else extent for dim, extent in enumerate(inner.shape)]
    return wrap_local(inner.detach(), outer, shape)


def flatten_dtensor(tensor: Any, is_target: bool, with_primary_key: bool = False) -> dict[str, Any]:
    """Returns the dict that represents a DTensor whose local tensor is a subclass."""
    local = tensor._local_tensor
    entries = {key: _shard_inner(t, tensor) for key, t in list_inner_tensors(local).items()}
    if with_primary_key and (primary_key := find_primary_key(local)):
        return entries | {_PRIMARY_KEY: primary_key}
    is_reshardable = all(is_dtensor(inner) or not inner.dim() for inner in entries.values())
    record = {
        "class": type(local),
        "context": local.__tensor_flatten__()[1],
        "layout": None if is_reshardable else _format_layout(tensor),
    }
    return entries | {_RECORD_KEY: None if is_target else record}


def _unflatten(saved: dict[str, Any], template: Any, name: str) -> Any:
    """Returns the local subclass for `saved`, given a tensor with the target's shape and layout."""
    record, local = saved[_RECORD_KEY], getattr(template, "_local_tensor", template)
    if record["layout"] not in (None, _format_layout(template)):
        raise MismatchError(
            f'"{name}" is a {record["class"].__name__} whose inner tensors cannot be resharded. It '
            f"was saved as {record['layout']}, and the target is {_format_layout(template)}. "
            "Restore it in the saved layout, or exclude it."
        )
    inner = {k: getattr(t, "_local_tensor", t) for k, t in saved.items() if k != _RECORD_KEY}
    return record["class"].__tensor_unflatten__(
        inner, record["context"], local.shape, local.stride()
    )


def assign_subclass(target: Any, saved: Any) -> None:
    """Makes `target` equal to `saved`, of the same class. Inner tensors keep their addresses."""
    current, inner = list_inner_tensors(target), list_inner_tensors(saved)
    if not are_equal(target.__tensor_flatten__()[1], saved.__tensor_flatten__()[1]):
        excluded = {*inner, "_is_param"}
        vars(target).update((k, v) for k, v in vars(saved).items() if k not in excluded)
    for key in current.keys() - inner.keys():
        setattr(target, key, getattr(saved, key, None))
    for key, value in inner.items():
        if can_copy(current.get(key), value):
            current[key].detach().copy_(value)
        elif is_flattenable(value) and type(current.get(key)) is type(value):
            assign_subclass(current[key], value)
        else:
            setattr(target, key, value)


def plan_subclass(target: Any, saved: Any, changes: Changes) -> Any:
    """Returns `target`, with a step that fills it, if it can hold the subclass `saved`."""
    local = getattr(target, "_local_tensor", target)
    if type(local) is not type(saved) or (local.shape, local.dtype) != (saved.shape, saved.dtype):
        return saved
    changes.steps.append(lambda: assign_subclass(local, saved))
    return target


def plan_optimizer_state(
    target: Any, saved: Any, parameter: Any, name: str, changes: Changes
) -> Any:
    """Returns the value for one entry of the state of `parameter`. `target` may be None."""
    if is_flattenable(saved):
        return plan_subclass(target, saved, changes)
    if not is_flattened(saved):
        return saved
    local = _unflatten(saved, parameter, name)
    result = plan_subclass(target, local, changes)
    is_new_shard = result is local and is_dtensor(parameter)
    return wrap_local(local, parameter, parameter.shape) if is_new_shard else result


def plan_flattened(target: Any, saved: dict[str, Any], name: str, changes: Changes) -> None:
    """Adds the steps for what the core has not filled of the flattened subclass `saved`."""
    local = getattr(target, "_local_tensor", target)
    if _PRIMARY_KEY not in saved:
        if _RECORD_KEY in saved:
            rebuilt = _unflatten(list_inner_tensors(local) | saved, target, name)
            if plan_subclass(target, rebuilt, changes) is not target:
                raise MismatchError(
                    f'"{name}" was saved as a {type(rebuilt).__name__}, but the target holds a '
                    f"{type(local).__name__} or has another dtype. Convert it, or exclude it."
                )
        return
    scalars = {key: value for key, value in saved.items() if key != _PRIMARY_KEY}
    primary = scalars.pop(saved[_PRIMARY_KEY])
    if primary is not None:  # The core did not fill it directly.
        memory = getattr(local, find_primary_key(local) or "data")
        changes.steps.append(lambda: memory.copy_(getattr(primary, "_local_tensor", primary)))
    if not is_flattenable(local):
        changes.corrections.unexpected += [join_name(name, key) for key in scalars]
        return

    def assign_scalars() -> None:
        for key, value in scalars.items():
            if (current := getattr(local, key, None)) is not None and can_copy(current, value):
                current.copy_(value)
            else:
                setattr(local, key, value.to(local.device))

    changes.steps.append(assign_scalars)
    changes.subclasses_with_scalars.add(id(target))


def drop_cached_scalars(target: Any) -> None:
    """Unsets the optional scalars, such as a precomputed scale, of a subclass with new values."""
    local = target._local_tensor
    for key, value in list_inner_tensors(local).items():
        if key != find_primary_key(local):
            setattr(local, key, None)
            if key in local.__tensor_flatten__()[0]:
                setattr(local, key, value)
