"""Conversion of a `LoadPlan` to Python values: allocating tensors, reading them, building trees."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from libckpt import _core, _pickles
from libckpt._collector import pause_gc
from libckpt._core import Kind
from libckpt._errors import Error, InvalidError, MismatchError
from libckpt._layouts import is_dtensor
from libckpt._markers import ByRank, Opaque
from libckpt._placements import allocate_like, allocate_optimizer_state
from libckpt._tensors import META, TensorTable, get_device, parse_dtype
from libckpt._values import decode_value


def convert_to_saved_type(tensor: torch.Tensor, saved_type: str) -> Any:
    """Returns `tensor` as the Python type that the tag `saved_type` names."""
    if saved_type == "numpy":
        return tensor.numpy()
    if saved_type == "bytes":
        return tensor.numpy().tobytes()
    if isinstance(tensor, nn.Parameter):  # A target parameter that is filled in place.
        return tensor
    if saved_type in ("parameter", "frozen_parameter"):
        return nn.Parameter(tensor, requires_grad=saved_type == "parameter")
    return tensor.detach().requires_grad_() if saved_type == "requires_grad" else tensor


def allocate_and_read(
    source: _core.Source,
    plan: _core.LoadPlan,
    read: Callable[[_core.State, list[tuple[int, int, str]]], None],
    table: TensorTable | None = None,
    cache: dict[int, torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    """Returns the plan's tensors. New ones are read now; those of `table` are filled later.

    `cache` maps saved ids to the tensors of earlier calls, and receives the new tensors.
    """
    targets = TensorTable(is_target=True)
    tensors, reads = _allocate_tensors(source, plan, targets, table, cache)
    read(targets.core, reads)
    return tensors


@pause_gc
def _allocate_tensors(
    source: _core.Source,
    plan: _core.LoadPlan,
    targets: TensorTable,
    table: TensorTable | None,
    cache: dict[int, torch.Tensor] | None,
) -> tuple[list[torch.Tensor], list[tuple[int, int, str]]]:
    """Returns the plan's tensors and the reads for the new ones, which it adds to `targets`."""
    tensors, reads = [], []
    for allocation in plan.list_allocations():
        saved_id, name, device, template_id, target_id, parameter_id, tag, is_temporary = allocation
        if table is not None and target_id >= 0:
            tensors.append(table.tensors[target_id])
            continue
        if cache is not None and saved_id in cache:
            tensors.append(cache[saved_id])
            continue
        dtype_name, shape = source.get_dtype_and_shape(saved_id)
        dtype = parse_dtype(dtype_name)
        template = table.tensors[template_id] if table is not None and template_id >= 0 else None
        if table is None:
            tensor = torch.empty(shape, dtype=dtype, device=get_device(device))
        elif parameter_id >= 0 and is_dtensor(table.tensors[parameter_id]):
            tensor = allocate_optimizer_state(
                table.tensors[parameter_id], template, shape, dtype, get_device(device), tag, name
            )
        elif is_dtensor(template):
            tensor = allocate_like(template, dtype)
        elif template is not None and (layout := table.get_layout(template)):
            tensor = torch.empty_like(template, dtype=dtype)
            targets.declare_layout(tensor, layout)
        else:
            template = None if template_id in table.placeholders else template
            tensor = _allocate_dense(shape, dtype, device, template, is_temporary)
        tensors.append(tensor)
        if cache is not None:
            cache[saved_id] = tensor
        if device != META:
            reads.append((saved_id, targets.add(tensor), name))
    return tensors, reads


def _allocate_dense(
    shape: list[int],
    dtype: torch.dtype,
    device: int,
    template: torch.Tensor | None,
    is_temporary: bool,
) -> torch.Tensor:
    """Allocates with the strides of `template`, if any. A temporary may fall back to the host."""
    try:
        if template is not None:
            return torch.empty_like(template, dtype=dtype)
        return torch.empty(shape, dtype=dtype, device=get_device(device))
    except torch.OutOfMemoryError:
        if not is_temporary:
            raise
        return torch.empty(shape, dtype=dtype, device="cpu")


@pause_gc
def build_value(
    plan: _core.LoadPlan,
    tensors: list[torch.Tensor],
    allowed: _pickles.AllowList,
    *,
    keep_opaque: bool,
) -> Any:
    """Returns the plan's value. A disallowed pickle raises, unless `keep_opaque` is true."""
    converted: dict[tuple[int, str], Any] = {}

    def unpickle(type_name: str, data: bytes, persistent_values: _pickles.PersistentValues) -> Any:
        try:
            return _pickles.load(data, persistent_values, allowed)
        except _pickles.NotAllowedError as error:
            if keep_opaque:
                return Opaque(type_name, error.args[0], data, persistent_values)
            raise MismatchError(
                f"the checkpoint contains a pickled {type_name!r} that needs {error.args[0]!r}, "
                "which is not allowed. If you trust the checkpoint, pass that class or function "
                "in allow=[...]."
            ) from None

    def rebuild(kind: Kind, tag: str, number: int, children: Any) -> Any:
        if kind is Kind.TENSOR:
            if (number, tag) not in converted:
                converted[number, tag] = convert_to_saved_type(tensors[number], tag)
            return converted[number, tag]
        if kind is Kind.BY_RANK:
            return ByRank(children)
        return unpickle(*children) if tag == "pickle" else decode_value(kind, tag, children)

    try:
        return plan.build_value(tensors, rebuild)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise InvalidError(f"cannot rebuild one of the checkpoint's values: {error!r}") from error
