"""Rollback of a failed `load_state_dict` call."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from libckpt._assign import assign_unwritable
from libckpt._layouts import is_dtensor
from libckpt._subclasses import is_flattenable, list_inner_tensors
from libckpt._tensors import is_dense, is_writable


class ModuleSnapshot:
    """The attributes of some modules, and host copies of their own parameters and buffers."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._dicts: list[tuple[Any, dict[str, Any]]] = []
        self._tensors: dict[int, tuple[torch.Tensor, type, torch.Tensor, torch.Tensor | None]] = {}
        for module in modules:
            for attributes in vars(module), module._parameters, module._buffers, module._modules:
                if isinstance(attributes, dict):  # A ScriptModule's are proxies of a fixed set.
                    self._dicts.append((attributes, dict(attributes)))
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None:
                    self.add_tensor(tensor)

    def add_tensor(self, tensor: Any) -> None:
        if id(tensor) in self._tensors:
            return
        if is_dtensor(tensor):
            self.add_tensor(tensor._local_tensor)
        elif is_flattenable(tensor):
            self._dicts.append((vars(tensor), dict(vars(tensor))))
            for inner in list_inner_tensors(tensor).values():
                self.add_tensor(inner)
        elif nn.parameter.is_lazy(tensor):
            self._tensors[id(tensor)] = tensor, type(tensor), tensor.data, None
        elif not tensor.is_nested:  # Nested tensors are replaced, not written.
            values = tensor.detach().to("cpu", copy=True) if is_dense(tensor) else tensor.clone()
            self._tensors[id(tensor)] = tensor, type(tensor), tensor.data, values

    def roll_back(self) -> None:
        for tensor, cls, data, values in self._tensors.values():
            if values is not None and is_dense(data) and not is_writable(data):
                assign_unwritable(data, values)
            elif values is not None:
                data.copy_(values)
            tensor.data = data
            if type(tensor) is not cls:
                tensor.__class__ = cls
        for attributes, original in self._dicts:
            attributes.clear()
            attributes.update(original)
