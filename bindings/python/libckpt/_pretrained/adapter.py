"""The conversions that PEFT applies to an adapter directory."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import peft  # type: ignore[import-not-found,unused-ignore]

from libckpt._errors import InvalidError, MismatchError
from libckpt._pretrained.converted_weights import ConvertedWeights, Tensors
from libckpt._pretrained.module_copy import copy_structure

# The classes whose conversion changes only the state dict. Others store values in their layers.
_SUPPORTED_CONVERSION_CLASSES = {
    "AdaLoraModel",
    "BasePromptEncoder",
    "BaseTuner",
    "LoraModel",
    "OFTModel",
    "VeraModel",
}
# The options that change the outputs, but not the names or shapes.
_OUTPUT_OPTIONS = (
    "alora_invocation_tokens",
    "alpha",
    "alpha_pattern",
    "bias",
    "lora_alpha",
    "trainable_token_indices",
    "use_rslora",
)
# The prefixes of the values of `init_lora_weights` that also change the base model's weights.
_BASE_CHANGING_INITIALIZERS = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


def add_adapter_weights(weights: ConvertedWeights, model: Any, config: Mapping[str, Any]) -> None:
    """`config` is the contents of adapter_config.json."""
    candidates = (os.path.basename(weights.path.rstrip("/")), "default", model.active_adapter)
    adapter = next(name for name in candidates if name in model.peft_config)
    _check_config(weights.path, config, adapter, model.peft_config[adapter])
    weights.add_converted(weights.saved_names, partial(_convert_adapter, model, adapter, config))

    def find_ignored_names(missing: list[str], unexpected: list[str]) -> set[str]:
        """The base model and other adapters are not saved, nor is AdaLoRA's constant `ranknum`."""
        return {name for name in missing if f".{adapter}." not in f"{name}." or ".ranknum." in name}

    weights.find_ignored_names = find_ignored_names


def _check_config(path: str, saved: Mapping[str, Any], adapter: str, config: Any) -> None:
    tuner_class = peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type]
    conversion = tuner_class._remap_adapter_state_dict_for_load
    if conversion.__qualname__.partition(".")[0] not in _SUPPORTED_CONVERSION_CLASSES:
        raise InvalidError(
            f"restore does not convert {config.peft_type.value} adapters. Use "
            f"model.load_adapter({path!r}, {adapter!r})."
        )
    options = {name: getattr(config, name, None) for name in _OUTPUT_OPTIONS}
    options["peft_type"] = config.peft_type.value
    initializer = getattr(config, "init_lora_weights", None)
    if any(
        str(value).lower().startswith(_BASE_CHANGING_INITIALIZERS)
        for value in (initializer, saved.get("init_lora_weights"))
    ):
        options["init_lora_weights"] = initializer
    for name, value in json.loads(json.dumps(options, default=list)).items():
        saved_value = saved.get(name, value)
        if (saved_value or None) != (value or None):  # An unset option is None, {} or False.
            raise MismatchError(
                f"{path!r} was saved with {name}={saved_value!r}, but the adapter {adapter!r} has "
                f"{value!r}. Build the model with PeftConfig.from_pretrained({path!r})."
            )


def _convert_adapter(
    model: Any, adapter: str, saved_config: Mapping[str, Any], tensors: Tensors
) -> Tensors:
    """Returns the tensors that `set_peft_model_state_dict` would load into `model`."""
    structure, results = copy_structure(model), {}
    configs = copy.deepcopy(model.peft_config)
    # The conversion depends on the release that saved the adapter.
    configs[adapter].peft_version = saved_config.get("peft_version") or "0.17.0"
    is_prompt = configs[adapter].is_prompt_learning
    structure.peft_config = configs
    structure.load_state_dict = lambda state, **_: results.update(state)
    if is_prompt:
        structure.prompt_encoder[adapter]._load_adapter_state_dict = lambda _: None
    peft.set_peft_model_state_dict(structure, tensors, adapter)
    if is_prompt and "prompt_embeddings" in results:
        results[f"prompt_encoder.{adapter}.embedding.weight"] = results.pop("prompt_embeddings")
    return results
