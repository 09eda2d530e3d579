"""Saved weights under a model's names, and the rules for missing and unexpected names.

A conversion first runs on meta tensors, which gives its shapes before any target changes. Results
that are saved tensors, or stacks and concatenations of them, are then read directly into the
targets. Any other result is computed on the CPU when it is read, one conversion at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from libckpt import _core
from libckpt._errors import Error, MismatchError
from libckpt._session import logger
from libckpt._tensors import TensorTable, get_dtype_name, parse_dtype

Tensors = dict[str, torch.Tensor]
Conversion = Callable[[Tensors], Tensors]
"""Maps tensors by saved name to tensors by target name."""

NameCheck = Callable[[list[str], list[str]], None]
"""Receives the restored and the missing names before any target changes."""

ReportNames = tuple[list[str], list[str], list[str], list[str]]
"""The restored, missing, unexpected and skipped names."""


class _Region(NamedTuple):
    """The location of a saved tensor in an assembled one."""

    saved_id: int
    offset: list[int]
    dimensions: list[int]
    """For each dimension of the saved tensor, that of the assembled one."""


class _RegionTracer(TorchFunctionMode):
    """Records the regions of the results of `torch.stack` and `torch.cat`."""

    def __init__(self) -> None:
        super().__init__()
        self._regions: dict[int, tuple[torch.Tensor, list[_Region]]] = {}

    def add_saved_tensor(self, tensor: torch.Tensor, saved_id: int) -> None:
        region = _Region(saved_id, [0] * tensor.dim(), list(range(tensor.dim())))
        self._regions[id(tensor)] = tensor, [region]

    def get_regions(self, tensor: torch.Tensor) -> list[_Region]:
        """Returns [] for a tensor that another function produced or modified."""
        is_traced = id(tensor) in self._regions and tensor._version == 0
        return self._regions[id(tensor)][1] if is_traced else []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.stack, torch.cat):
            self._trace_join(result, func is torch.stack, *args, **(kwargs or {}))
        return result

    def _trace_join(
        self, result: torch.Tensor, is_stack: bool, tensors: Sequence[torch.Tensor], dim: int = 0
    ) -> None:
        if not all(self.get_regions(t) and t.numel() and t.dtype == result.dtype for t in tensors):
            return
        dim, begin, regions = dim % result.dim(), 0, []
        for tensor in tensors:
            for saved_id, offset, dimensions in self.get_regions(tensor):
                offset = offset.copy()
                if is_stack:
                    offset.insert(dim, 0)
                    dimensions = [index + (index >= dim) for index in dimensions]
                offset[dim] += begin
                regions.append(_Region(saved_id, offset, dimensions))
            begin += 1 if is_stack else tensor.shape[dim]
        self._regions[id(result)] = result, regions


class _ConversionRunner:
    """Runs conversions on the saved values, and keeps the results of the last one."""

    def __init__(self, source: _core.Source, saved_ids: Mapping[str, int], path: str) -> None:
        self._source, self._saved_ids, self._path = source, saved_ids, path
        self._last_conversion: Conversion | None = None
        self._results: Tensors = {}

    def allocate_tensors(self, names: Iterable[str], device: str) -> Tensors:
        tensors = {}
        for name in names:
            dtype, shape = self._source.get_dtype_and_shape(self._saved_ids[name])
            tensors[name] = torch.empty(shape, dtype=parse_dtype(dtype), device=device)
        return tensors

    def run_conversion(self, names: Collection[str], convert: Conversion) -> Tensors:
        if convert is not self._last_conversion:
            self._last_conversion, self._results = None, {}
            inputs, table = self.allocate_tensors(names, "cpu"), TensorTable(is_target=True)
            reads = [(self._saved_ids[name], table.add(inputs[name]), name) for name in names]
            self._source.read(table.core, reads)
            try:
                self._last_conversion, self._results = convert, convert(inputs)
            except Exception as error:
                raise MismatchError(
                    f"cannot convert {format_names(names)} in {self._path!r} for the model: "
                    f"{error!r}. Use the configuration that the weights were saved with."
                ) from error
        return self._results

    def compute_tensor(
        self, names: Collection[str], convert: Conversion, name: str, expected: torch.Tensor
    ) -> torch.Tensor:
        """The core reads the result through its address, so it must be laid out as `expected`."""
        result = self.run_conversion(names, convert)[name]
        return result.to("cpu", expected.dtype).reshape(expected.shape).contiguous()


class ConvertedWeights:
    """A source for the core, which `add_renamed`, `add_converted` and `add_tied` fill."""

    def __init__(self, source: _core.Source, saved_ids: Mapping[str, int], path: str) -> None:
        self.path = path
        self.saved_names = list(saved_ids)
        self.source = _core.MappedSource(source)
        self.allows_unexpected = False
        self.find_ignored_names: Callable[[list[str], list[str]], set[str]] = lambda *_: set()
        """Returns those of the missing and the unexpected names that are reported as skipped."""
        self.after_restore: Callable[[], None] = lambda: None
        self._base, self._saved_ids = source, saved_ids
        self._runner = _ConversionRunner(source, saved_ids, path)
        self._ids: dict[str, int] = {}
        self._renamed_ids: dict[int, int] = {}
        self._duplicate_names: list[str] = []

    def add_renamed(self, saved_name: str, name: str) -> None:
        """If several saved names map to `name`, the first is used and the others are unexpected."""
        if name in self._ids:
            self._duplicate_names.append(saved_name)
            return
        saved_id = self._saved_ids[saved_name]
        if saved_id not in self._renamed_ids:
            shape = self._base.get_dtype_and_shape(saved_id)[1]
            region = _Region(saved_id, [0] * len(shape), list(range(len(shape))))
            self._renamed_ids[saved_id] = self.source.add_assembled(shape, [region])
        self._add_entry(name, self._renamed_ids[saved_id])

    def add_converted(self, saved_names: Collection[str], convert: Conversion) -> None:
        tracer, results = _RegionTracer(), None
        with torch.inference_mode(False):  # Inference tensors have no version counter.
            inputs = self._runner.allocate_tensors(saved_names, "meta")
            for name, tensor in inputs.items():
                tracer.add_saved_tensor(tensor, self._saved_ids[name])
            try:
                with tracer:
                    results = convert(inputs)
            except Error:
                raise
            except Exception:  # It needs the values, or fails with them too.
                results = self._runner.run_conversion(saved_names, convert)
        for name, tensor in results.items():
            if name in self._ids:
                raise MismatchError(
                    f"{self.path!r} has {name!r} both directly and as "
                    f"{format_names(saved_names)}. Remove one of them from the directory."
                )
            if regions := tracer.get_regions(tensor):
                self._add_entry(name, self.source.add_assembled(tensor.shape, regions))
            else:
                expected = torch.empty_like(tensor, device="meta")
                compute = partial(self._runner.compute_tensor, saved_names, convert, name, expected)
                dtype = get_dtype_name(tensor.dtype)
                self._add_entry(name, self.source.add_computed(dtype, tensor.shape, compute))

    def add_tied(self, names: Sequence[str], target_names: Collection[str]) -> None:
        """Gives the first of `names` that has a value to those in `target_names` that have none."""
        if saved_name := next((name for name in names if name in self._ids), None):
            for name in names:
                if name not in self._ids and name in target_names:
                    self._add_entry(name, self._ids[saved_name])

    def _add_entry(self, name: str, tensor_id: int) -> None:
        self._ids[name] = tensor_id
        self.source.add_entry(name, tensor_id)

    def make_strict_check(
        self,
        target: _core.State,
        session: _core.Session,
        options: _core.RestoreOptions,
        next_check: NameCheck | None,
    ) -> NameCheck:
        """Returns the check that replaces the core's own for `strict=True`. This is collective."""
        unexpected = []
        if not self.allows_unexpected:
            unexpected = _core.plan_restore(self.source, target, session, options).get_report()[2]

        def check_names(restored: list[str], missing: list[str]) -> None:
            missing = self._adjust_report(([], missing, [], []))[1]
            problems = [f"is missing {format_names(missing)}"] if missing else []
            if unexpected:
                problems.append(f"has {format_names(unexpected)}, which the model lacks")
            if problems:
                raise MismatchError(
                    f"{self.path!r} {' and '.join(problems)}. Use the configuration that the "
                    "weights were saved with, or pass exclude= or strict=False to continue "
                    "without them."
                )
            if next_check:
                next_check(restored, missing)

        return check_names

    def finish_restore(self, names: ReportNames, should_warn: bool) -> ReportNames:
        self.after_restore()
        names = self._adjust_report(names)
        if names[2] and should_warn:
            logger.warning(
                "%r has %s, which the model lacks. The report lists them as unexpected.",
                self.path,
                format_names(names[2]),
            )
        return names

    def _adjust_report(self, names: ReportNames) -> ReportNames:
        restored, missing, unexpected, skipped = names
        unexpected = unexpected + self._duplicate_names
        ignored = self.find_ignored_names(missing, unexpected)
        return (
            restored,
            [name for name in missing if name not in ignored],
            [name for name in unexpected if name not in ignored],
            skipped + [name for name in missing + unexpected if name in ignored],
        )


def format_names(names: Collection[str]) -> str:
    suffix = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, list(names)[:3])) + suffix
