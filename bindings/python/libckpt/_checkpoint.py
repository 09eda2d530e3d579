"""`open`: single tensors and slices, read on demand."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from libckpt import _core
from libckpt._decode import convert_to_saved_type
from libckpt._errors import InvalidError, UnknownNameError
from libckpt._load import DeviceMap, parse_device_map
from libckpt._markers import ByRank
from libckpt._session import PathLike, validate_path
from libckpt._tensors import HOST, META, TensorTable, get_device, parse_dtype


@dataclass(frozen=True)
class TensorInfo:
    """A saved tensor's metadata. For a per-rank tensor, that of the lowest rank."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    devices: tuple[torch.device, ...]
    """The devices that it was saved from, in rank order."""
    role: str
    """"parameter", "buffer", "moment", "host_kept" or "plain"."""
    chunks: int
    """The number of chunks that it is stored in."""
    per_rank: bool

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def _get_bounding_box(index: Any, shape: Sequence[int]) -> tuple[list[int], list[int], list[Any]]:
    """Returns the offset and shape of the bounding box of `index`, and the index within it."""
    items = list(index) if isinstance(index, tuple) else [index]
    implicit_count = len(shape) - sum(item is not None and item is not ... for item in items)
    if implicit_count < 0:
        raise IndexError(f"too many indices for the shape {list(shape)}")
    ellipsis_index = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[ellipsis_index : ellipsis_index + 1] = [slice(None)] * implicit_count
    offset: list[int] = []
    extents: list[int] = []
    local_index: list[Any] = []
    for item in items:
        if item is None:
            local_index.append(None)
            continue
        positions = range(shape[len(offset)])
        if isinstance(item, slice) and positions[item].step > 0:
            rows = positions[item]
            local_index.append(slice(None, None, rows.step))
        elif isinstance(item, bool) or not hasattr(item, "__index__"):
            raise InvalidError(f"cannot index with {item!r}. Use integers and forward slices.")
        elif -len(positions) <= (row := operator.index(item)) < len(positions):
            rows = range(positions[row], positions[row] + 1)
            local_index.append(0)
        else:
            raise IndexError(f"index {row} is outside dimension {len(offset)} of {list(shape)}")
        offset.append(rows[0] if rows else 0)
        extents.append(rows[-1] + 1 - rows[0] if rows else 0)
    return offset, extents, local_index


class Slicer:
    """Reads a part of a saved tensor when indexed with integers and slices."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Any:
        return self._read(index)


class Checkpoint(Mapping[str, Any]):
    """An open checkpoint: a mapping from names to tensors, which are read on access.

    A per-rank tensor is returned as a `ByRank`. Thread-safe.
    """

    def __init__(self, path: PathLike, device_map: DeviceMap = None) -> None:
        self._path = validate_path(path)
        self._source: _core.Source | None = _core.open(self._path)
        self.ranks = self._source.ranks
        """The number of ranks that saved the checkpoint."""
        self._tensors: dict[str, list[_core.NamedTensor]] = {}
        for tensor in self._source.list_tensors():
            self._tensors.setdefault(tensor.name, []).append(tensor)
        self._devices: dict[int, int] = {}
        if rules := parse_device_map(device_map):
            allocations = _core.plan_load(self._source, rules).list_allocations()
            self._devices = {saved: device for saved, _, device, *_ in allocations}

    def info(self, name: str) -> TensorInfo:
        """Returns a tensor's metadata without reading its data."""
        source, first = self._get_source(), self._find_tensors(name)[0]
        dtype, shape = source.get_dtype_and_shape(first.id)
        devices, role, chunks = source.get_storage_info(first.id)
        return TensorInfo(
            name,
            parse_dtype(dtype),
            torch.Size(shape),
            tuple(map(torch.device, devices)),
            role.name.lower(),
            chunks,
            first.rank >= 0,
        )

    def slice(self, name: str) -> Slicer:
        """Returns an indexable view: `slice(name)[2:4]` reads only the blocks of those rows."""
        self._find_tensors(name)
        return Slicer(lambda index: self._read_by_rank(name, lambda t: self._read(t, index)))

    def close(self) -> None:
        """Closes the files. Tensors that were read stay valid."""
        self._source = None

    def __getitem__(self, name: str) -> Any:
        return self._read_by_rank(
            name, lambda tensor: convert_to_saved_type(self._read(tensor, ()), tensor.type)
        )

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<libckpt.Checkpoint {self._path!r}: {len(self)} tensors>"

    def _get_source(self) -> _core.Source:
        if self._source is None:
            raise InvalidError(f"{self._path!r} has been closed. Open it again.")
        return self._source

    def _find_tensors(self, name: str) -> list[_core.NamedTensor]:
        if name not in self._tensors:
            raise UnknownNameError(
                f"{self._path!r} has no tensor {name!r}. keys() lists its names."
            )
        return self._tensors[name]

    def _read_by_rank(self, name: str, read: Callable[[_core.NamedTensor], Any]) -> Any:
        tensors = self._find_tensors(name)
        if tensors[0].rank < 0:
            return read(tensors[0])
        values = {tensor.rank: read(tensor) for tensor in tensors}
        return ByRank(map(values.get, range(tensors[0].rank_count)))

    def _read(self, tensor: _core.NamedTensor, index: Any) -> torch.Tensor:
        source = self._get_source()
        dtype, shape = source.get_dtype_and_shape(tensor.id)
        offset, extents, local_index = _get_bounding_box(index, shape)
        device = self._devices.get(tensor.id, HOST)
        box = torch.empty(extents, dtype=parse_dtype(dtype), device=get_device(device))
        if device != META:
            targets = TensorTable(is_target=True)
            target = targets.add_shards(box, shape, [(offset, box)], sharded=True)
            source.read(targets.core, [(tensor.id, target, tensor.name)])
        return box[tuple(local_index)] if local_index else box


def open(path: PathLike, device_map: DeviceMap = None) -> Checkpoint:
    """Opens a checkpoint without reading its tensors. This is not a collective call.

    Args:
        path: The checkpoint, in any format that libckpt reads.
        device_map: The devices that tensors are read to, as for `load`.
    """
    return Checkpoint(path, device_map)
