"""Translation of the core's tree of changes into steps that update the target objects."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from libckpt import _subclasses
from libckpt._changes import Changes, join_name
from libckpt._encode import StateDictOf
from libckpt._errors import MismatchError
from libckpt._markers import PerRank
from libckpt._merge import Merger, iterate_tensors
from libckpt._module_load import plan_module
from libckpt._optimizers import OptimizerSet, merge_change, preserve_tensors
from libckpt._references import is_stateful
from libckpt._restore_encoder import RestoreEncoder
from libckpt._schedulers import GroupMapping
from libckpt._values import NAMESPACES, Update
from libckpt._wrappers import unwrap_optimizers


def _check_shapes(optimizers: OptimizerSet, shapes: dict[int, list[int]], name: str) -> None:
    """Validates the parameters' shapes. Call it after the load hooks, which may resize them."""
    for index, shape in shapes.items():
        if (actual := list(optimizers.parameters[index].shape)) != shape:
            raise MismatchError(
                f'the state of parameter {index} of "{name}" was saved for the shape {shape}, but '
                f"the target has the shape {actual}. Pass exclude= to skip that state."
            )


class ChangePlanner:
    """Validates each change and appends its steps to `changes`."""

    def __init__(self, encoder: RestoreEncoder, changes: Changes) -> None:
        self._encoder, self._changes = encoder, changes
        self.merger = Merger(encoder, changes)
        self._deferred: list[Callable[[], object]] = []
        self._owner: object = None
        self._embedded: list[tuple[torch.optim.Optimizer, dict[str, Any]]] = []
        for optimizers in encoder.optimizers.values():  # The default for unchanged optimizers.
            self._map_groups(optimizers, [], 0)

    def plan_state(self, state: object, change: Any) -> None:
        self._plan_value(state, change, "")
        for plan in self._deferred:
            plan()

    def _plan_value(self, target: Any, change: Any, name: str) -> Any:
        """Plans `change`, and returns the entry's new value: `target`, unless it is replaced."""
        encoder = self._encoder
        if isinstance(target, PerRank):
            value = self._plan_value(target.value, change, name)
            self._changes.steps.append(partial(setattr, target, "value", value))
        elif isinstance(target, StateDictOf):
            self._plan_value(target.owner, change, name)
        elif change is None and (isinstance(target, nn.Module) or unwrap_optimizers(target)):
            pass  # A second reference to an object that another entry restores.
        elif isinstance(target, nn.Module):
            plan_module(encoder.modules[id(target)], change, name, self._changes, self.merger)
            if versions := change.attributes.get("_metadata"):
                self.merger.plan_modes(target, versions)
        elif id(target) in encoder.optimizers:
            return self._plan_optimizer(target, change, name)
        elif id(target) in encoder.matched_by_name:
            self._plan_stateful_by_name(target, change, name)
        elif id(target) in encoder.replaced_values and not isinstance(change, Update):
            return self.merger.merge_state_dict(self._owner, target, change, name)
        elif is_stateful(target):
            # Deferred, because a scheduler's per-group values need the optimizers' group mappings.
            self._deferred.append(partial(self.merger.merge_entry, target, change, name))
        elif isinstance(target, torch.Tensor) and isinstance(change, Update):
            _subclasses.plan_flattened(target, change, name, self._changes)
        elif isinstance(change, Update):
            return self._plan_update(target, change, name)
        elif isinstance(target, torch.Tensor) or id(target) in encoder.holders:
            return self.merger.merge_entry(target, change, name)
        else:
            return change
        return target

    def _plan_update(self, target: Any, update: Update, name: str) -> Any:
        is_new = target is None or isinstance(target, tuple)
        items: Any = {} if target is None else list(target) if is_new else target
        items = vars(items) if isinstance(items, NAMESPACES) else items
        for key, change in update.items():
            old = items.get(key) if hasattr(items, "get") else items[key]
            new = self._plan_value(old, change, join_name(name, key))
            if is_new:
                items[key] = new
            elif new is not old or new is None:
                self._changes.steps.append(partial(operator.setitem, items, key, new))
        if not isinstance(target, tuple):
            return items if is_new else target
        is_same = all(map(operator.is_, items, target))
        return target if is_same else getattr(target, "_make", tuple)(items)

    def _plan_stateful_by_name(self, target: Any, change: Any, name: str) -> None:
        """Plans `change` for an object whose state dict contains modules or optimizers."""
        outer_embedded, self._embedded = self._embedded, []
        current = self._encoder.state_dicts[id(target)]
        tensors = dict(iterate_tensors(current))
        outer_owner, self._owner = self._owner, target
        state = self._plan_value(current, change, name)
        self._owner = outer_owner
        embedded, self._embedded = self._embedded, outer_embedded

        def load_state() -> None:
            with ExitStack() as contexts:
                for optimizer, state_dict in embedded:
                    contexts.enter_context(preserve_tensors(optimizer, state_dict))
                self.merger.load_stateful(target, state, tensors)

        def plan_load() -> None:
            if isinstance(change, Update):
                values = {k: v for k, v in change.items() if type(v) in (list, tuple, float)}
                aligned = self.merger.align_rates(target, current, dict(values), name)
                for key, value in aligned.items():
                    if value is not values[key]:
                        self._changes.steps.append(partial(operator.setitem, state, key, value))
            self._changes.steps.append(load_state)

        self._deferred.append(plan_load)  # Runs after the nested objects' steps.

    def _plan_optimizer(self, target: Any, change: dict[str, Any], name: str) -> Any:
        optimizers = self._encoder.optimizers[id(target)]
        self._map_groups(optimizers, change["saved_group_indices"], change["saved_group_count"])
        self._deferred.append(partial(_check_shapes, optimizers, change["required_shapes"], name))
        if optimizers.has_dtensors or self._encoder.table.placeholders:
            self._plan_subclass_state(optimizers, change["state"], join_name(name, "state"))
        if target is not optimizers.state_dict:
            self._changes.steps.append(partial(optimizers.load_change, change))
            return target
        state_dict = merge_change(optimizers.optimizers[0], target, change)
        self._embedded.append((optimizers.optimizers[0], state_dict))
        return state_dict

    def _plan_subclass_state(
        self, optimizers: OptimizerSet, state: dict[int, Any], name: str
    ) -> None:
        for index, entries in state.items():
            current = optimizers.state_dict["state"].get(index)
            for key, saved in entries.items() if isinstance(entries, dict) else ():
                entries[key] = _subclasses.plan_optimizer_state(
                    current.get(key) if isinstance(current, dict) else None,
                    saved,
                    optimizers.parameters[index],
                    join_name(join_name(name, index), key),
                    self._changes,
                )

    def _map_groups(
        self, optimizers: OptimizerSet, saved_indices: list[int | None], saved_count: int
    ) -> None:
        groups = [group for optimizer in optimizers.optimizers for group in optimizer.param_groups]
        saved_indices = saved_indices or [None] * len(groups)
        is_identity = GroupMapping(groups, saved_indices, saved_count).is_identity()
        first = 0
        for optimizer in optimizers.optimizers:
            indices = saved_indices[first : first + len(optimizer.param_groups)]
            first += len(indices)
            self.merger.group_mappings.pop(id(optimizer), None)
            if is_identity:
                continue
            count = saved_count
            if len(optimizers.optimizers) > 1:  # Schedulers index groups per optimizer.
                saved = sorted({index for index in indices if index is not None})
                indices, count = [i if i is None else saved.index(i) for i in indices], len(saved)
            mapping = GroupMapping(optimizer.param_groups, indices, count)
            self.merger.group_mappings[id(optimizer)] = mapping
