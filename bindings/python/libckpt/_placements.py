"""Allocation of DTensors, including optimizer state that has no target to copy placements from."""

from collections.abc import Sequence
from typing import Any

import torch

from libckpt._errors import MismatchError
from libckpt._layouts import get_dtensor_layout, is_dtensor
from libckpt._tensors import get_local_memory

# The tags of saved tensors. They are part of the format.
_LOCAL_TAG = "local"
_DTENSOR_TAG = "dtensor:"


def _format_placements(tensor: Any) -> str:
    return ",".join(
        "R" if p.is_replicate() else f"S{p.dim}" if type(p).__name__ == "Shard" else "?"
        for p in tensor.placements
    )


def get_placements_tag(state: Any, parameter: Any) -> str:
    """Returns the tag for a state tensor of the DTensor `parameter`, or "" if it needs none.

    The tag is "local" for a non-DTensor, "dtensor:" for the parameter's placements with another
    shape, and otherwise "dtensor:<its placements>|<the parameter's placements>".
    """
    if not is_dtensor(state):
        return _LOCAL_TAG if state.dim() else ""
    if state.device_mesh != parameter.device_mesh:
        return f"{_DTENSOR_TAG}?|"
    if state.placements == parameter.placements:
        return "" if state.shape == parameter.shape else _DTENSOR_TAG
    return f"{_DTENSOR_TAG}{_format_placements(state)}|{_format_placements(parameter)}"


def wrap_local(local: torch.Tensor, template: Any, shape: Sequence[int]) -> Any:
    """Returns a DTensor of the global `shape` around `local`, with the placements of `template`."""
    from torch.distributed.tensor import DTensor

    is_same_shape = tuple(shape) == template.shape
    stride = template.stride() if is_same_shape else torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        local, template.device_mesh, template.placements, shape=torch.Size(shape), stride=stride
    )


def allocate_like(template: Any, dtype: torch.dtype) -> Any:
    """Like `empty_like` for a DTensor, but the local tensor is never a subclass."""
    local = template._local_tensor
    if type(local) is torch.Tensor:
        return torch.empty_like(template, dtype=dtype)
    return wrap_local(
        torch.empty(local.shape, dtype=dtype, device=local.device), template, template.shape
    )


def distribute_like(template: Any, full: torch.Tensor) -> Any:
    """Returns this rank's part of `full` as a DTensor like `template`, without communication."""
    result = allocate_like(template, full.dtype)
    layout, local = get_dtensor_layout(result), get_local_memory(result)
    for offset, shard in layout.split(local) if layout else [([0] * full.dim(), local)]:
        shard.copy_(full[tuple(slice(o, o + n) for o, n in zip(offset, shard.shape, strict=True))])
    return result


def allocate_optimizer_state(
    parameter: Any,
    template: Any,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    tag: str,
    name: str,
) -> Any:
    """Allocates a state tensor for the DTensor `parameter`.

    `template` is the target's own state tensor or `parameter`, if either has the saved `shape`.
    """
    is_from_parameter = template is None or template is parameter
    if is_from_parameter and tag.startswith(_DTENSOR_TAG):
        from torch.distributed.tensor import empty

        placements = _parse_placements(tag.removeprefix(_DTENSOR_TAG), parameter, shape, name)
        return empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
    if is_dtensor(template) and not (is_from_parameter and tag == _LOCAL_TAG):
        return allocate_like(template, dtype)
    if template is None and not tag and any(n > 1 and n in parameter.shape for n in shape):
        raise _make_unknown_placements_error(name)
    return torch.empty(shape, dtype=dtype, device=device)


def _parse_placements(text: str, parameter: Any, shape: Sequence[int], name: str) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    saved, _, saved_for_parameter = text.partition("|")
    if not text:
        if all(p.is_replicate() or p.dim < len(shape) for p in parameter.placements):
            return list(parameter.placements)
    elif set(saved.split(",")) == {"R"}:
        return [Replicate()] * len(parameter.placements)
    elif "?" not in text and saved_for_parameter == _format_placements(parameter):
        return [Replicate() if item == "R" else Shard(int(item[1:])) for item in saved.split(",")]
    raise _make_unknown_placements_error(name)


def _make_unknown_placements_error(name: str) -> MismatchError:
    return MismatchError(
        f'"{name}" has another shape or other placements than its parameter, and the checkpoint '
        "does not show how to shard it in this layout. Take one optimizer step before the restore, "
        "so that the target has that tensor."
    )
