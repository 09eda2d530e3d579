"""The location of a rank's local tensor in the global tensor, for each sharding method."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from libckpt import _core
from libckpt._errors import InvalidError

LocalShard = tuple[Sequence[int], torch.Tensor]
"""A local part of a tensor: its offset in the global tensor, and its memory."""


@dataclass(frozen=True)
class Layout:
    shape: Sequence[int]
    split: Callable[[torch.Tensor], list[LocalShard]]
    """Splits the local tensor, or another of the same shape, into its shards."""
    replicated: bool = False
    """Whether other ranks are declared to have the same shards."""


def get_class_if_imported(module: str, name: str) -> Any:
    """Returns the class `name`, or () if `module` is not imported and so has no instances.

    This avoids importing PyTorch modules, some of which take a second.
    """
    return getattr(sys.modules.get(module), name, ())


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, get_class_if_imported("torch.distributed.tensor", "DTensor"))


def make_box_layout(shape: Sequence[int], offset: Sequence[int]) -> Layout:
    return Layout(shape, lambda local: [(offset, local)])


def make_flat_layout(shape: Sequence[int], begin: int, replicated: bool) -> Layout:
    """Returns the layout of a 1-D local tensor that starts at the row-major index `begin`."""

    def split(local: torch.Tensor) -> list[LocalShard]:
        boxes = _core.split_range(shape, begin, begin + local.numel())
        parts = local.split([math.prod(extents) for _, extents in boxes]) if boxes else ()
        return [
            (start, part.view(extents)) for (start, extents), part in zip(boxes, parts, strict=True)
        ]

    return Layout(shape, split, replicated)


def _get_chunk(rows: list[range], count: int, index: int) -> list[range]:
    """Returns chunk `index` of `rows`, split into `count` chunks as by `torch.chunk`."""
    size = -(-sum(map(len, rows)) // count)
    begin, kept = index * size, []
    for run in rows:
        kept.append(run[max(begin, 0) : max(begin + size, 0)])
        begin -= len(run)
    return [run for run in kept if run]


class _Split(NamedTuple):
    """How one mesh dimension splits one tensor dimension."""

    mesh_dim: int
    rank_count: int
    split_factor: int
    """Above 1, the rows are first split into this many chunks, and then each chunk among ranks."""


@lru_cache(maxsize=1024)
def _select_rows(
    extent: int, splits: tuple[_Split, ...], coordinate: tuple[int, ...]
) -> list[range]:
    """Returns the rows of the rank at `coordinate`, as `distribute_tensor` applies `splits`."""
    rows = [range(extent)] if extent else []
    for mesh_dim, rank_count, factor in splits:
        chunks = (_get_chunk(rows, factor, i) for i in range(factor))
        rows = [
            run for chunk in chunks for run in _get_chunk(chunk, rank_count, coordinate[mesh_dim])
        ]
    merged = rows[:1]
    for run in rows[1:]:
        if merged[-1].stop == run.start:
            merged[-1] = range(merged[-1].start, run.stop)
        else:
            merged.append(run)
    return merged


def _reorder_as_fsdp(splits: tuple[_Split, ...]) -> tuple[_Split, ...]:
    """FSDP2 splits a tensor-parallel shard last, and records that as a leading strided split."""
    for index, split in enumerate(splits):
        later = splits[index + 1 :]
        if 1 < split.split_factor == math.prod(other.rank_count for other in later):
            return (*splits[:index], *later, split._replace(split_factor=1))
    return splits


@lru_cache(maxsize=256)
def _has_ambiguous_rank(extent: int, splits: tuple[_Split, ...], mesh_shape: Sequence[int]) -> bool:
    """Returns whether FSDP2 and `distribute_tensor` give a rank different rows of equal count."""
    split_dims = {split.mesh_dim for split in splits}
    ranges = (range(size if dim in split_dims else 1) for dim, size in enumerate(mesh_shape))
    for coordinate in itertools.product(*ranges):
        rows = _select_rows(extent, splits, coordinate)
        fsdp_rows = _select_rows(extent, _reorder_as_fsdp(splits), coordinate)
        if rows != fsdp_rows and sum(map(len, rows)) == sum(map(len, fsdp_rows)):
            return True
    return False


def _is_sharded_by_fsdp(tensor: Any) -> bool:
    """Returns whether an FSDP2 parameter has the shape, mesh and placements of `tensor`."""
    registry = get_class_if_imported("torch.distributed._composable_state", "_module_state_mapping")
    fsdp_module = get_class_if_imported("torch.distributed.fsdp", "FSDPModule")
    for module in list(registry):
        if not isinstance(module, fsdp_module):
            continue
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            for parameter in (entry.sharded_param for entry in group.fsdp_params):
                if (
                    parameter.shape == tensor.shape
                    and parameter.placements == tensor.placements
                    and parameter.device_mesh == tensor.device_mesh
                ):
                    return True
    return False


def _find_local_rows(
    tensor: Any, dim: int, splits: tuple[_Split, ...], coordinate: tuple[int, ...]
) -> list[range]:
    """Returns the indices along `dim` of this rank's shards.

    With uneven chunks, FSDP2 and `distribute_tensor` give different rows for the same placements.
    The local extent shows which of them made the tensor, unless it is the same for both.
    """
    extent, local_extent = tensor.shape[dim], tensor._local_tensor.shape[dim]
    candidates = [_select_rows(extent, splits, coordinate)]
    if (fsdp_splits := _reorder_as_fsdp(splits)) != splits:
        fsdp_rows = _select_rows(extent, fsdp_splits, coordinate)
        if fsdp_rows != candidates[0]:
            candidates.append(fsdp_rows)
            if _has_ambiguous_rank(extent, splits, tuple(tensor.device_mesh.shape)):
                # All ranks must make the same choice, so the local extent only validates it.
                candidates = [candidates[_is_sharded_by_fsdp(tensor)]]
    for rows in candidates:
        if sum(map(len, rows)) == local_extent:
            return rows
    raise InvalidError(
        f"its local shape {list(tensor._local_tensor.shape)} is not what its placements "
        f"{tensor.placements} give for the shape {list(tensor.shape)}. Pass the true shape and "
        "stride to DTensor.from_local(), or use libckpt.Shard."
    )


def _list_splits(tensor: Any) -> list[tuple[_Split, ...]]:
    """Returns the splits of each dimension of a DTensor, in the order in which they apply."""
    splits: list[list[_Split]] = [[] for _ in tensor.shape]
    mesh_shape = tensor.device_mesh.shape
    for mesh_dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise InvalidError(
                f"libckpt does not know which elements the placement {placement!r} gives a rank. "
                "Redistribute the tensor to Replicate() or Shard(), or use libckpt.Shard."
            )
        factor = int(getattr(placement, "split_factor", 1))
        splits[placement.dim].append(_Split(mesh_dim, mesh_shape[mesh_dim], factor))
    for entry in getattr(tensor._spec, "shard_order", None) or ():
        by_mesh_dim = {split.mesh_dim: split for split in splits[entry.tensor_dim]}
        splits[entry.tensor_dim] = [by_mesh_dim[mesh_dim] for mesh_dim in entry.mesh_dims]
    return list(map(tuple, splits))


def _split_by_rows(rows: list[list[range]], local: torch.Tensor) -> list[LocalShard]:
    def iterate_slices(runs: list[range]) -> Iterator[tuple[int, slice]]:
        starts = itertools.accumulate(map(len, runs), initial=0)
        return (
            (run.start, slice(start, start + len(run)))
            for run, start in zip(runs, starts, strict=False)
        )

    if all(len(runs) == 1 for runs in rows):
        return [([runs[0].start for runs in rows], local)]
    return [
        ([start for start, _ in box], local[tuple(local_slice for _, local_slice in box)])
        for box in itertools.product(*map(iterate_slices, rows))
    ]


def get_dtensor_layout(tensor: Any) -> Layout | None:
    """Returns the layout of a DTensor, or None if it is replicated on all ranks."""
    mesh, placements = tensor.device_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise InvalidError(
            f"its placements {placements} hold partial values, which are not the tensor's. "
            "Redistribute it to Replicate() or Shard() first."
        )
    if all(p.is_replicate() for p in placements) and mesh.size() == dist.get_world_size():
        return None
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Layout(tensor.shape, lambda local: [])
    rows = [
        _find_local_rows(tensor, dim, splits, tuple(coordinate))
        for dim, splits in enumerate(_list_splits(tensor))
    ]
    replicated = any(
        placement.is_replicate() and size > 1
        for size, placement in zip(mesh.shape, placements, strict=True)
    )
    return Layout(tensor.shape, partial(_split_by_rows, rows), replicated)
