"""The conversions that transformers' `from_pretrained` applies to a model directory."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import transformers
from torch import nn

from libckpt._errors import VersionError
from libckpt._pretrained.converted_weights import ConvertedWeights, Tensors
from libckpt._pretrained.module_copy import copy_structure, unwrap_module


def add_model_weights(
    weights: ConvertedWeights, model: nn.Module, entries: Mapping[str, Any]
) -> None:
    structure = copy_structure(model)
    _add_saved_weights(weights, structure, entries)
    tied_groups: dict[str, list[str]] = {}
    for name, source_name in getattr(structure, "all_tied_weights_keys", {}).items():
        tied_groups.setdefault(source_name, [source_name]).append(name)
    for names in tied_groups.values():
        weights.add_tied(names, entries)
    weights.allows_unexpected = True
    weights.find_ignored_names = partial(_find_ignored_names, structure)
    weights.after_restore = partial(_initialize_buffers, model, structure, _is_loaded(model))


def _is_loaded(model: nn.Module) -> bool:
    """Whether the parameters are those that `from_pretrained` created, not those of `to_empty`.

    The modules' own flags do not show this: Accelerate's `init_empty_weights` sets them too.
    """
    return any(
        not parameter.is_meta and getattr(parameter, "_is_hf_initialized", False)
        for parameter in model.parameters()
    )


def _add_saved_weights(weights: ConvertedWeights, model: Any, entries: Mapping[str, Any]) -> None:
    try:
        from transformers import conversion_mapping, core_model_loading
    except ImportError:
        raise VersionError(
            f"restoring a model directory needs transformers 5, but {transformers.__version__} is "
            "installed. Upgrade it, or pass the path of the weights file, which is not converted."
        ) from None
    loading: Any = core_model_loading
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [item for item in transforms if isinstance(item, loading.WeightRenaming)]
    converters = [item for item in transforms if isinstance(item, loading.WeightConverter)]
    converters_by_pattern = {key: item for item in converters for key in item.source_patterns}
    prefix = model.base_model_prefix
    # For each first target name, the matching pattern of each saved name.
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    # Some renamings have state, and experts are stacked in this order.
    for saved_name in sorted(weights.saved_names, key=loading.dot_natural_key):
        rename = partial(loading.rename_source_key, saved_name)
        name, pattern = rename(renamings, converters, prefix, entries)
        if name not in entries and saved_name in entries:
            name, pattern = rename([], [], prefix, entries)
        if pattern is None:
            weights.add_renamed(saved_name, name)
        elif name in entries:
            groups[name][saved_name] = pattern
        else:
            weights.add_renamed(saved_name, saved_name)
    for name, patterns in groups.items():
        converter = converters_by_pattern[next(iter(patterns.values()))]
        weights.add_converted(patterns, partial(_run_converter, converter, model, name, patterns))


def _run_converter(
    converter: Any, model: Any, name: str, patterns: Mapping[str, str], tensors: Tensors
) -> Tensors:
    converter = copy.deepcopy(converter)
    for saved_name, pattern in patterns.items():
        converter.add_tensor(name, saved_name, pattern, tensors[saved_name])
    results = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def _find_ignored_names(model: Any, missing: list[str], unexpected: list[str]) -> set[str]:
    info = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model._adjust_missing_and_unexpected_keys(info)
    return {*missing, *unexpected}.difference(info.missing_keys, info.unexpected_keys)


def _initialize_buffers(module: nn.Module, owner: Any, is_loaded: bool) -> None:
    """Computes the non-persistent buffers, such as RoPE's, which `to_empty` leaves uninitialized.

    `owner` is the closest enclosing PreTrainedModel. If `is_loaded`, the buffers that
    `from_pretrained` has initialized keep their values.
    """
    module = unwrap_module(module)
    if isinstance(module, transformers.PreTrainedModel):
        owner = module
    for child in module.children():
        _initialize_buffers(child, owner, is_loaded)
    buffers = {
        name: buffer
        for name in module._non_persistent_buffers_set
        if (buffer := module._buffers.get(name)) is not None and not buffer.is_meta
    }
    if buffers and not (is_loaded and getattr(module, "_is_hf_initialized", False)):
        structure = copy_structure(module)  # Its weights are meta tensors, so only buffers change.
        structure._buffers.update(buffers)
        owner._init_weights(structure)
        for name, buffer in buffers.items():
            if structure._buffers[name] is not buffer:
                buffer.copy_(structure._buffers[name])
