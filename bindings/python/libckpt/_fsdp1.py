"""Local state dicts for FullyShardedDataParallel, whose `state_dict` gathers every parameter."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import nn

from libckpt._errors import InvalidError
from libckpt._layouts import Layout, get_class_if_imported, make_flat_layout


def get_fsdp1_class() -> Any:
    return get_class_if_imported("torch.distributed.fsdp", "FullyShardedDataParallel")


def iterate_shard_layouts(unit: Any) -> Iterator[tuple[torch.Tensor, Layout]]:
    """Yields the sharded parameters of the FSDP module `unit`, after resharding it if needed."""
    if not unit._use_orig_params:
        raise InvalidError("FSDP has flattened its parameters. Wrap with use_orig_params=True.")
    handle = unit._handle
    if handle is None or not handle.uses_sharded_strategy:
        return
    flat = handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise InvalidError("FSDP1 over tensor parallel is not supported. Use fully_shard().")
    # A forward pass without a backward pass leaves an unsharded copy, which FSDP would reuse.
    gathered = hasattr(flat, "_full_param_padded") and not handle.needs_unshard()
    if gathered or not handle.is_sharded(flat):
        from torch.distributed.fsdp._runtime_utils import _reshard

        _reshard(unit, handle, free_unsharded_flat_param=True)
    replicated = getattr(unit, "_inter_node_pg", None) is not None
    for parameter, shape, info in zip(
        flat._params, flat._shapes, flat._shard_param_infos, strict=True
    ):
        yield parameter, make_flat_layout(shape, info.intra_param_start_idx or 0, replicated)


def _iterate_inner_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in root.named_modules(remove_duplicate=False):
        if not isinstance(module, get_fsdp1_class()):
            yield name, module


def get_local_state_dict(root: nn.Module) -> dict[str, Any]:
    """Returns a state dict of this rank's shards, without communication."""
    entries: Any = OrderedDict()
    entries._metadata = {}
    for name, module in _iterate_inner_modules(root):
        entries._metadata[name] = {"version": module._version}
        module._save_to_state_dict(entries, f"{name}." if name else "", keep_vars=True)
    return cast(dict[str, Any], entries)


def load_local_state_dict(
    root: nn.Module, entries: Any, check_keys: bool
) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected keys, if `check_keys` is true."""
    missing: list[str] = []
    unexpected: list[str] = []
    errors: list[str] = []
    for name, module in _iterate_inner_modules(root):
        prefix = f"{name}." if name else ""
        module._load_from_state_dict(
            entries, prefix, entries._metadata[name], check_keys, missing, unexpected, errors
        )
    if errors:
        raise RuntimeError("; ".join(errors))
    return missing, unexpected
