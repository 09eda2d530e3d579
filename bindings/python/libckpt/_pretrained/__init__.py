"""Restores of Hugging Face model and adapter directories, with those libraries' conversions."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from libckpt import _core
from libckpt._core import storage
from libckpt._errors import DamagedError
from libckpt._layouts import get_class_if_imported
from libckpt._pretrained.converted_weights import ConvertedWeights
from libckpt._pretrained.module_copy import unwrap_module


def convert_weights(
    model: nn.Module, entries: Mapping[str, Any], source: _core.Source, path: str
) -> ConvertedWeights | None:
    """Returns the weights that `from_pretrained` would load into `model`, without reading them.

    `entries` is the state dict of `model`, without wrapper levels. Returns None unless `model` is a
    transformers or PEFT model and `path` is a directory for such a model.
    """
    model = unwrap_module(model)
    is_adapter = isinstance(model, get_class_if_imported("peft.peft_model", "PeftModel"))
    base_class = get_class_if_imported("transformers.modeling_utils", "PreTrainedModel")
    if not is_adapter and not isinstance(model, base_class):
        return None
    config = _read_config(path, "adapter_config.json" if is_adapter else "config.json")
    if config is None or (saved_ids := _core.find_weights(source)) is None:
        return None
    weights = ConvertedWeights(source, saved_ids, path)
    if is_adapter:
        from libckpt._pretrained.adapter import add_adapter_weights

        add_adapter_weights(weights, model, config)
        return weights
    # A cast of quantized weights without their scales would give wrong values.
    if config.get("quantization_config") or getattr(model, "hf_quantizer", None):
        return None
    from libckpt._pretrained.model import add_model_weights

    add_model_weights(weights, model, entries)
    return weights


def _read_config(directory: str, name: str) -> dict[str, Any] | None:
    file = f"{directory}/{name}"
    if not storage.is_directory(directory) or storage.get_file_size(file) is None:
        return None
    try:
        config = json.loads(storage.read_file(file))
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise DamagedError(f"{file!r} is not a JSON object. Copy or download it again.")
    return config
