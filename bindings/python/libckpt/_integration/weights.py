"""A model's weights as safetensors files that `from_pretrained` reads."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from libckpt._errors import InvalidError
from libckpt._integration.directory import FileContents, get_rank
from libckpt._layouts import is_dtensor
from libckpt._optimizers import get_parameters
from libckpt._wrappers import unwrap_optimizers

WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
MAX_SHARD_BYTES = 2 << 30

_PAGE_BYTES = 4096
_DTYPE_CODES = {
    "torch.bool": "BOOL",
    "torch.bfloat16": "BF16",
    "torch.complex64": "C64",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
    **{f"torch.float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"torch.int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"torch.uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def remove_wrapper_names(key: str) -> str:
    return key.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


@contextmanager
def name_optimizer_parameters(optimizer: Any, model: nn.Module) -> Iterator[None]:
    """Adds `param_names` to the groups, which keys the saved state by name without `model`."""
    names = {id(tensor): remove_wrapper_names(name) for name, tensor in model.named_parameters()}
    groups = [
        group
        for unwrapped in unwrap_optimizers(optimizer)
        if all(id(parameter) in names for parameter in get_parameters(unwrapped))
        for group in unwrapped.param_groups
        if "param_names" not in group
    ]
    for group in groups:
        group["param_names"] = [names[id(parameter)] for parameter in group["params"]]
    try:
        yield
    finally:
        for group in groups:
            group.pop("param_names", None)


class WeightSnapshot:
    """Host buffers, reused between saves, that each hold the bytes of one safetensors file."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def copy_weights(
        self, weights: Mapping[str, torch.Tensor], group: dist.ProcessGroup | None
    ) -> FileContents:
        """Returns this rank's files, which are valid until the next call. This is collective.

        The files are assigned to the ranks in turn. A DTensor is gathered on its own, so a GPU
        holds at most one full tensor.
        """
        shards = _partition_weights(weights)
        file_names = [
            f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))
        ]
        contents: dict[str, Any] = {}
        if len(shards) == 1:
            file_names = [WEIGHTS_NAME]
        elif get_rank(group) == 0:
            weight_map = {
                name: file for file, shard in zip(file_names, shards, strict=True) for name in shard
            }
            metadata = {"total_size": sum(map(_get_byte_count, weights.values()))}
            index_text = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2)
            contents[INDEX_NAME] = index_text.encode()
        for index, (file_name, shard) in enumerate(zip(file_names, shards, strict=True)):
            header, offset = _encode_header(shard), 0
            buffer = None
            if index % (1 if group is None else group.size()) == get_rank(group):
                size = len(header) + sum(map(_get_byte_count, shard.values()))
                buffer = self._reserve_buffer(file_name, size)
                contents[file_name] = buffer.numpy()
                contents[file_name][: len(header)] = memoryview(header)
            for tensor in shard.values():
                source: Any = tensor
                source = source.full_tensor() if is_dtensor(source) else source
                if buffer is not None:
                    region = buffer.narrow(0, len(header) + offset, _get_byte_count(tensor))
                    region.view(tensor.dtype).view(tensor.shape).copy_(source)
                offset += _get_byte_count(tensor)
        return contents

    def _reserve_buffer(self, file_name: str, size: int) -> torch.Tensor:
        """Returns a page-aligned buffer, which can be written with direct I/O."""
        if file_name not in self._buffers or len(self._buffers[file_name]) != size:
            self._buffers.pop(file_name, None)
            memory = torch.empty(size + _PAGE_BYTES, dtype=torch.uint8, device="cpu")
            self._buffers[file_name] = memory.narrow(0, -memory.data_ptr() % _PAGE_BYTES, size)
        return self._buffers[file_name]


def _get_byte_count(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _partition_weights(weights: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """Orders each shard by descending element size, which aligns its tensors without padding."""
    shards: list[list[tuple[str, torch.Tensor]]] = [[]]
    shard_bytes = 0
    for name, tensor in weights.items():
        if shard_bytes and shard_bytes + _get_byte_count(tensor) > MAX_SHARD_BYTES:
            shards.append([])
            shard_bytes = 0
        shards[-1].append((name, tensor))
        shard_bytes += _get_byte_count(tensor)
    return [dict(sorted(shard, key=lambda item: -item[1].element_size())) for shard in shards]


def _encode_header(shard: Mapping[str, torch.Tensor]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in shard.items():
        if str(tensor.dtype) not in _DTYPE_CODES:
            raise InvalidError(f"safetensors cannot store {name!r}, which is {tensor.dtype}.")
        header[name] = {
            "dtype": _DTYPE_CODES[str(tensor.dtype)],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset := offset + _get_byte_count(tensor)],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
