"""Copies of a model's structure, for library code that must not see wrappers or change weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from libckpt._layouts import get_class_if_imported
from libckpt._wrappers import find_wrapper


def unwrap_module(module: nn.Module) -> nn.Module:
    while wrapper := find_wrapper(type(module)):
        module = getattr(module, wrapper.attribute)
    return module


def _get_original_class(module: nn.Module) -> type[nn.Module]:
    """FSDP2 gives a module a subclass, which transformers treats as custom code."""
    fsdp_class = get_class_if_imported("torch.distributed.fsdp", "FSDPModule")
    return next(cls for cls in type(module).__mro__ if not issubclass(cls, fsdp_class))


def _make_meta_tensor(tensor: torch.Tensor) -> torch.Tensor:
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else meta


def copy_structure(module: nn.Module) -> Any:
    """Returns `module` without wrappers and state dict hooks, and with meta tensors.

    Other attributes are shared.
    """
    module = unwrap_module(module)
    copy = object.__new__(_get_original_class(module))
    attributes = vars(copy)
    attributes.update(vars(module), _state_dict_pre_hooks={}, _state_dict_hooks={})
    attributes["_modules"] = {
        name: None if child is None else copy_structure(child)
        for name, child in module._modules.items()
    }
    for table in ("_parameters", "_buffers"):
        attributes[table] = {
            name: None if tensor is None else _make_meta_tensor(tensor)
            for name, tensor in attributes[table].items()
        }
    return copy
