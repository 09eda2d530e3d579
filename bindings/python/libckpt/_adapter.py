"""The Python implementation of the core's `RestoreAdapter` (checkpoint/restore_driver.h)."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from libckpt import _core, _subclasses
from libckpt._apply import ChangePlanner
from libckpt._changes import Changes, Corrections
from libckpt._decode import allocate_and_read, build_value
from libckpt._errors import Error, MismatchError, escape_surrogates
from libckpt._merge import make_unbound_method_error
from libckpt._pickles import AllowList
from libckpt._restore_encoder import RestoreEncoder
from libckpt._tensors import get_device, parse_dtype

CastRegion = tuple[int, int, Sequence[int], Sequence[int], str, int]
"""Target tensor id, shard index, offset in that shard, shape, saved dtype and staging offset."""


class RestoreAdapter:
    def __init__(
        self,
        state: object,
        encoder: RestoreEncoder,
        source: _core.Source,
        allowed: AllowList,
        options: _core.RestoreOptions,
    ) -> None:
        self._state, self._encoder, self._source, self._allowed = state, encoder, source, allowed
        self._changes = Changes(options.strict, options.cast)
        self._tensors: list[torch.Tensor] = []
        self._staging: torch.Tensor | None = None
        self.failure: BaseException | None = None
        """The exception that a target object raised, to be chained to the restore's error."""

    def allocate_tensors(
        self,
        plan: _core.LoadPlan,
        read: Callable[[_core.State, list[tuple[int, int, str]]], None],
    ) -> None:
        self._tensors = allocate_and_read(self._source, plan, read, self._encoder.table)

    def prepare_changes(self, plan: _core.LoadPlan) -> Corrections:
        first_method = len(self._allowed.bound_methods)
        change = build_value(plan, self._tensors, self._allowed, keep_opaque=False)
        planner = ChangePlanner(self._encoder, self._changes)
        with self._translate_errors():
            planner.plan_state(self._state, change)
        for method in self._allowed.bound_methods[first_method:]:
            if id(method) not in planner.merger.bound_methods:
                raise make_unbound_method_error(method, "the checkpoint")
        return self._take_corrections()

    def roll_back(self) -> None:
        for undo in reversed(self._changes.undo_steps):
            undo()

    def mark_written(self, indices: list[int]) -> None:
        table = self._encoder.table
        torch.autograd.graph.increment_version(table.get_memory(indices))
        written = set(indices) if self._encoder.subclass_targets else set()
        for target in self._encoder.subclass_targets:
            has_saved_scalars = id(target) in self._changes.subclasses_with_scalars
            if table.add(target) in written and not has_saved_scalars:
                _subclasses.drop_cached_scalars(target)

    def allocate_staging(self, device: int, byte_count: int) -> int:
        self._staging = None
        with self._translate_errors():
            self._staging = torch.empty(byte_count, dtype=torch.uint8, device=get_device(device))
        return self._staging.data_ptr()

    def convert_regions(self, regions: list[CastRegion]) -> None:
        staging = self._staging
        assert staging is not None
        with self._translate_errors():
            for index, shard_index, offset, shape, dtype_name, start in regions:
                dtype = parse_dtype(dtype_name)
                values = staging[start : start + math.prod(shape) * dtype.itemsize].view(dtype)
                box = tuple(slice(o, o + extent) for o, extent in zip(offset, shape, strict=True))
                shard = self._encoder.table.get_shards(index)[shard_index][1]
                shard.detach()[box].copy_(values.view(shape))
            if staging.is_cuda:
                torch.cuda.current_stream(staging.device).synchronize()

    def apply_changes(self) -> Corrections:
        self._staging = None
        self._changes.undo_steps.clear()
        with self._translate_errors():
            for step in (*self._changes.steps, *self._changes.final_steps):
                step()
        return self._take_corrections()

    def _take_corrections(self) -> Corrections:
        corrections, self._changes.corrections = self._changes.corrections, Corrections()
        return corrections

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.failure = error.__cause__
            raise
        except Exception as error:
            self.failure = error
            message = escape_surrogates(f"a target object rejected its saved state: {error!r}.")
            raise MismatchError(message) from error
