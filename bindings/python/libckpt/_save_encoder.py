"""Encoding of the state that a save stores."""

from collections import UserDict
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from libckpt import _pickles, _subclasses
from libckpt._core import Kind, TaggedNode
from libckpt._encode import (
    EmbeddedOptimizer,
    Encoder,
    is_native_tensor,
    make_object,
    make_reference,
    take_state_dict,
)
from libckpt._errors import InvalidError
from libckpt._layouts import is_dtensor
from libckpt._loaders import has_unstarted_loader
from libckpt._markers import ByRank, Opaque
from libckpt._modules import ModuleState
from libckpt._optimizers import OptimizerSet
from libckpt._references import (
    contains_model,
    find_unrestorable_holder,
    refers_to_model,
)
from libckpt._rng import RNG
from libckpt._tensors import get_storage_address, is_dense
from libckpt._values import (
    encode_record,
    is_tensor_like,
    make_attribute_key,
)


class SaveEncoder(Encoder):
    """Encodes every value of a state, for a save."""

    is_target = False

    def __init__(self, state: object, world_size: int) -> None:
        self.pickled: list[Any] = []
        self._stored_optimizers: set[int] = set()
        self._holders: list[Any] = []
        """The pickled values and sets that refer to a model, an optimizer or a parameter."""
        super().__init__(state, world_size)
        if self._holders:
            self._check_holders()

    def _check_holders(self) -> None:
        """Raises InvalidError for a value that a restore could not write back to its model."""
        entries = [
            value
            for module_state in self.modules.values()
            for value in module_state.entries.values()
        ]
        tensors = (t for t in entries + self._direct_values if isinstance(t, torch.Tensor))
        addresses = set(map(get_storage_address, tensors))

        def is_stored(value: Any) -> bool:
            if isinstance(value, torch.Tensor):
                return get_storage_address(value) in addresses
            if isinstance(value, nn.Module):
                return all(map(is_stored, value.parameters()))
            return id(value) in self._stored_optimizers

        direct_ids = set(map(id, self._direct_values))
        for value in self._holders:
            holder = find_unrestorable_holder(value, is_stored, direct_ids)
            if holder is not None:
                raise InvalidError(
                    f"a {type(holder).__name__} in the state holds a model, an optimizer or a "
                    "parameter that restore() could not write back through it. Make that an entry "
                    "of the state, and refer to it from a list, a dict or an attribute."
                )

    def _check_attributes(self, container: Any) -> None:
        """Raises InvalidError for a public instance attribute that is not also an item."""
        if not isinstance(container, dict | UserDict | tuple):
            return
        items: Any = {} if isinstance(container, tuple) else container
        attributes = vars(container) if type(container).__dictoffset__ else {}
        for name, value in () if attributes is container else attributes.items():
            is_item = name in items and items[name] is value
            is_backing_dict = isinstance(container, UserDict) and name == "data"
            if not (name.startswith("_") or is_item or is_backing_dict):
                raise InvalidError(
                    f"this {type(container).__name__} has the attribute {name!r}, but only its "
                    "items would be saved. Make the attribute an item, or give the class "
                    "state_dict() and load_state_dict()."
                )

    def _encode_optimizer(self, optimizers: OptimizerSet) -> TaggedNode:
        self._stored_optimizers.update(map(id, optimizers.optimizers))
        return super()._encode_optimizer(optimizers)

    def _can_access_directly(self, tensor: torch.Tensor) -> bool:
        return (
            not nn.parameter.is_lazy(tensor)
            and not tensor.is_meta
            and (is_dense(tensor) or is_dtensor(tensor))
        )

    def _encode_tensor(self, tensor: torch.Tensor) -> object:
        if nn.parameter.is_lazy(tensor):
            raise InvalidError(
                "it is a lazy parameter with no values yet. Run a forward pass first."
            )
        if tensor.is_meta:
            raise InvalidError("it is on the meta device and has no values. Initialize it first.")
        if not is_native_tensor(tensor):
            return self._encode_other(tensor)
        if self._is_flattened(tensor):
            return _subclasses.flatten_dtensor(tensor, is_target=False, with_primary_key=True)
        saved_type = "requires_grad" if tensor.requires_grad else ""
        if isinstance(tensor, nn.Parameter):
            saved_type = "parameter" if tensor.requires_grad else "frozen_parameter"
        return make_reference(self.table.add(tensor), saved_type)

    def _encode_module_extra(self, value: object) -> object:
        return value

    def _encode_module_attributes(self, module_state: ModuleState) -> dict[Any, object]:
        attributes: dict[Any, object] = {
            make_attribute_key("_metadata"): module_state.get_metadata()
        }
        if module_state.unset_buffers:
            attributes[make_attribute_key("unset_buffers")] = dict.fromkeys(
                module_state.unset_buffers
            )
        return attributes

    def _encode_rng(self, rng: RNG) -> object:
        gpus = list(self._gpus or self.table.gpus)
        if self._gpus_at_rng is None:
            self._gpus_at_rng = gpus
        return rng.state_dict(gpus)

    def _encode_stateful(self, value: Any) -> object:
        # An unstarted loader starts in state_dict(), which advances the global generator.
        if self._gpus_at_rng is not None:
            self._is_rng_stale |= has_unstarted_loader(value)
        state = take_state_dict(value)[1]
        return state if isinstance(state, EmbeddedOptimizer) else make_object("stateful", state)

    def _encode_other(self, value: Any, is_restorable: bool = True) -> object:
        if is_tensor_like(value):
            return make_reference(self.table.add_array(value), "numpy")
        if type(value) is bytes:
            return make_reference(self.table.add_array(np.frombuffer(value, np.uint8)), "bytes")
        if type(value) is ByRank and value:
            return TaggedNode(Kind.BY_RANK, "", list(value))
        if type(value) is Opaque:
            return TaggedNode(Kind.RECORD, "pickle", [value.type_name, value.data, value.values])
        is_set = isinstance(value, set | frozenset)
        if (record := encode_record(value)) and not (is_set and contains_model(value)):
            return record
        if is_restorable and refers_to_model(value):
            self._holders.append(value)
        return TaggedNode(Kind.RECORD, "pickle", _pickles.dump(value, self.pickled))


class ClassCollector(SaveEncoder):
    """Collects the classes and functions that saving a state would pickle."""

    def _check_holders(self) -> None:
        pass  # The restore reports such values itself.

    def _check_attributes(self, container: Any) -> None:
        pass  # A restore leaves the target's attributes unchanged.

    def _convert(self, value: Any) -> object:
        with suppress(Exception):  # A value that cannot be saved only contributes no classes.
            return super()._convert(value)
        return None
