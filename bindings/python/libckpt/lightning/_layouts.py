"""Base strategies that restore weights and optimizers into a replicated or a sharded model."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from libckpt._encode import StateDictOf
from libckpt._errors import InvalidError, MismatchError
from libckpt._modules import ModuleState
from libckpt._optimizers import get_local_optimizer, get_local_state_dict, get_parameters
from libckpt._restore import Report
from libckpt._session import logger
from libckpt._wrappers import WrapperNames, is_optimizer
from libckpt.lightning._checkpointing import CheckpointStrategy, has_positional_keys
from libckpt.lightning._objects import check_allowed, load_nested_objects
from libckpt.lightning._reading import (
    OPTIMIZERS,
    SCHEDULERS,
    WEIGHTS,
    WRAPPED_KEYS,
    LazyCheckpoint,
    Reader,
)
from libckpt.lightning._wrapped_keys import remove_wrapper_levels, unwrap_saved_keys


def _cast_optimizer_state(optimizers: Iterable[Any], reader: Reader) -> None:
    """Casts the optimizer state of each parameter whose dtype differs from the saved weights'."""
    saved = reader.get_weight_dtypes()
    for optimizer in filter(is_optimizer, optimizers):
        for parameter, state in get_local_optimizer(optimizer).state.items():
            if not isinstance(parameter, torch.Tensor) or parameter.dtype in saved:
                continue
            for name, value in state.items():
                if name != "step" and torch.is_tensor(value) and value.is_floating_point():
                    state[name] = value.to(parameter.dtype)


def _log_report(report: Report, is_global_zero: bool) -> None:
    if (report.missing or report.unexpected) and is_global_zero:
        logger.warning("with strict_loading off: %r", report)


def _get_parameter_names(module: nn.Module) -> dict[int, str]:
    """Maps each parameter's `id` to its saved name, which is its first key in the state dict."""
    names: dict[int, str] = {}
    entries = ModuleState(module, 1).entries
    by_address = {
        parameter.data_ptr(): parameter
        for parameter in module.parameters()
        if type(parameter) is nn.Parameter
        and parameter.layout is torch.strided
        and parameter.numel()
    }
    for name, value in entries.items():
        if type(value) is torch.Tensor and value.layout is torch.strided:
            value = by_address.get(value.data_ptr())  # From a state_dict() that detaches.
        if isinstance(value, nn.Parameter):
            names.setdefault(id(value), name)
    unwrap = WrapperNames(module).unwrap_key
    for name, parameter in module.named_parameters():  # Parameters that a hook saves as copies.
        names.setdefault(id(parameter), unwrap(name))
    return names


def _add_names(optimizer: torch.optim.Optimizer, names: dict[int, str]) -> StateDictOf:
    """Adds `param_names`, because the module was restored earlier and is not in this restore."""
    parameters, state = get_parameters(optimizer), get_local_state_dict(optimizer)
    for group in state["param_groups"]:
        group["param_names"] = [names.get(id(parameters[index])) for index in group["params"]]
    return StateDictOf(optimizer, state)


class ReplicatedStrategy(CheckpointStrategy):
    """Each rank has all the weights, and hooks may edit the checkpoint before it is applied.

    Entries that no hook accesses are read directly into the target tensors. The others are read to
    the host and applied by Lightning.
    """

    def _reset_run(self) -> None:
        super()._reset_run()
        self._reader: Reader | None = None
        self._saved_schedulers: object = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reader": None, "_saved_schedulers": None}

    def _start_restore(self, reader: Reader, entries: dict[str, Any]) -> dict[str, Any]:
        self._reader = reader
        self._saved_schedulers = saved_schedulers = entries.pop(SCHEDULERS, None)
        module = self.lightning_module

        def read_entry(key: str) -> Any:
            if key != SCHEDULERS:
                return reader.read_for_module(module, key)
            check_allowed(key, saved_schedulers)
            return saved_schedulers

        lazy_keys = [key for key in (WEIGHTS, OPTIMIZERS, SCHEDULERS) if key in reader.keys]
        return LazyCheckpoint(entries, lazy_keys, read_entry)

    def _attach_source_objects(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        weights, module = checkpoint.get(WEIGHTS), self.lightning_module
        if module is not None and isinstance(weights, dict):
            weights, wrapped_keys = remove_wrapper_levels(module, weights)
            if wrapped_keys is not None:
                checkpoint = checkpoint | {WEIGHTS: weights, WRAPPED_KEYS: wrapped_keys}
        return super()._attach_source_objects(checkpoint)

    def _get_reader_if_unread(self, checkpoint: Mapping[str, Any], key: str) -> Reader | None:
        if not isinstance(checkpoint, LazyCheckpoint):
            return None
        return self._reader if self.reduce_boolean_decision(checkpoint.is_unread(key)) else None

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None
        if self.precision_plugin.precision == "64-true":  # Avoids rounding to float32.
            self.precision_plugin.convert_module(module)
        reader = self._get_reader_if_unread(checkpoint, WEIGHTS)
        if reader is None or type(module).load_state_dict is not nn.Module.load_state_dict:
            return super().load_model_state_dict(checkpoint, strict)
        _log_report(reader.restore({WEIGHTS: module}, strict), self.is_global_zero)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._restore_optimizers(checkpoint)
        saved_states = checkpoint.get(SCHEDULERS) or ()  # Lightning loads these next.
        for config, saved in zip(self.lr_scheduler_configs, saved_states, strict=False):
            load_nested_objects(config.scheduler.state_dict(), saved)

    def _restore_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        are_schedulers_unread = self._get_reader_if_unread(checkpoint, SCHEDULERS) is not None
        reader, self._reader = self._get_reader_if_unread(checkpoint, OPTIMIZERS), None
        if reader is None or not all(
            is_optimizer(o) and has_positional_keys(o, get_local_state_dict(o))
            for o in self.optimizers
        ):
            return super().load_optimizer_state_dict(checkpoint)
        assert self.lightning_module is not None
        names = _get_parameter_names(self.lightning_module)
        saved_keys = unwrap_saved_keys(self.lightning_module, reader.list_weight_keys())
        saved_names = {identity: saved_keys.get(name, name) for identity, name in names.items()}
        schedulers = self._match_schedulers(self._saved_schedulers) if are_schedulers_unread else {}
        try:
            named = [_add_names(optimizer, saved_names) for optimizer in self.optimizers]
            reader.restore({OPTIMIZERS: named} | schedulers)
        except MismatchError:
            if all(name in saved_keys for name in names.values()):
                raise
            # Parameters were renamed, so they are matched by position.
            reader.restore({OPTIMIZERS: list(self.optimizers)} | schedulers)
        _cast_optimizer_state(self.optimizers, reader)
        if schedulers and isinstance(checkpoint, LazyCheckpoint):
            checkpoint[SCHEDULERS] = []  # Prevents Lightning from reloading them by position.


class ShardedStrategy(CheckpointStrategy):
    """Each rank has a shard of the weights. As in Lightning, it is restored before hooks run."""

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Returns this rank's shards, without communication."""
        assert self.model is not None
        module_state = ModuleState(self.model, 1)
        entries: Any = OrderedDict(module_state.entries)
        entries._metadata = module_state.get_metadata()
        return entries  # type: ignore[no-any-return]

    def _attach_source_objects(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        assert self.model is not None
        module_state, weights = ModuleState(self.model, 1), checkpoint.get(WEIGHTS, {})
        flat = {id(parameter) for parameter, _ in module_state.layouts}
        for name, source in module_state.entries.items():
            if id(source) in flat and weights.get(name, source) is not source:
                raise InvalidError(
                    f"a hook has replaced {name!r} in the checkpoint, where each rank has only a "
                    "flat shard of it. Leave it unchanged, or use ModelParallelStrategy."
                )
        return super()._attach_source_objects(checkpoint)

    def _start_restore(self, reader: Reader, entries: dict[str, Any]) -> dict[str, Any]:
        assert self.lightning_module is not None
        state: dict[str, Any] = {WEIGHTS: self.model}
        if self._trainer.state.fn == "fit" and OPTIMIZERS in reader.keys:
            mock_class = self._import_lightning("core.optimizer._MockOptimizer")
            state[OPTIMIZERS] = [None if isinstance(o, mock_class) else o for o in self.optimizers]
            state |= self._match_schedulers(entries.get(SCHEDULERS))
        if SCHEDULERS not in state:
            check_allowed(SCHEDULERS, entries.get(SCHEDULERS))
        report = reader.restore(state, strict=self.lightning_module.strict_loading)
        _cast_optimizer_state(state.get(OPTIMIZERS, ()), reader)
        _log_report(report, self.is_global_zero)
        if SCHEDULERS in state:  # Lightning loads these again, after hooks may have edited them.
            entries[SCHEDULERS] = [scheduler.state_dict() for scheduler in state[SCHEDULERS]]
        return entries
