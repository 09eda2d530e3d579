"""The Python interface of the core's `Manager`."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import torch
import torch.distributed as dist

from libckpt._background import (
    PendingSave,
    SaveInput,
    SnapshotLocation,
    validate_snapshot_limit,
    validate_snapshot_location,
)
from libckpt._core import background
from libckpt._errors import InvalidError, RankLostError, summarize_error
from libckpt._name_options import Globs, make_name_filter
from libckpt._restore import Report, check_options, restore_with_check
from libckpt._session import PathLike, make_group, propagate_errors, resolve_group, validate_path


class Manager:
    """Saves one checkpoint per step in the background, deletes old steps, and resumes a run.

    It overwrites and deletes only steps that it wrote, and steps that this process has read
    together with all earlier ones. Each deletion is logged at level INFO.

    If a process group is initialized, every rank must make the same calls; only `steps`, `path`,
    `metrics` and `best_step` are not collective. Use it in a `with` block, or call `close`.

    Args:
        dir: The run directory, which the first save creates. Step 100 is saved to `dir/step-100`.
        keep: How many of the newest steps to keep. Without it, nothing is deleted. The
            newest step without NaN in its parameters is also kept.
        keep_every: Also keep every step that is a multiple of this.
        best: Also keep the step with the best value of this metric.
        mode: Whether the lowest or the highest value is best.
        reuse: Share unchanged data with the previous step, through hard links.
        include, exclude: The names that each step saves and omits, as for `save`.
        snapshot, overlap, compress, max_snapshot_bytes, group, local, timeout: As for `save_async`.
    """

    def __init__(
        self,
        dir: PathLike,
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        best: str | None = None,
        mode: Literal["min", "max"] = "min",
        include: Globs | None = None,
        exclude: Globs = (),
        snapshot: SnapshotLocation = "host",
        overlap: bool = False,
        reuse: bool = False,
        compress: bool = False,
        max_snapshot_bytes: int | None = None,
        group: dist.ProcessGroup | None = None,
        local: bool = False,
        timeout: float | timedelta | None = None,
    ) -> None:
        if mode not in ("min", "max"):
            raise InvalidError(f'mode is {mode!r}. Use "min" or "max".')
        if not isinstance(best, str | None):
            raise InvalidError(f'best is {best!r}. Pass the name of a metric, such as "loss".')
        validate_snapshot_location(snapshot)
        self._snapshot = snapshot
        self._name_filter = make_name_filter(include, exclude)
        self._core = background.Manager(
            validate_path(dir),
            None if keep is None else _to_integer("keep", keep),
            None if keep_every is None else _to_integer("keep_every", keep_every),
            best or "",
            mode == "max",
            bool(reuse),
            bool(compress),
            validate_snapshot_limit(max_snapshot_bytes),
        )
        self._overlap, self._group, self._local, self._timeout = overlap, group, local, timeout
        self._bound_group: tuple[object, ...] = ()
        self.report: Report | None = None
        """The report of the last restore."""

    def save(
        self, step: int, state: object, metrics: Mapping[str, SupportsFloat] | None = None
    ) -> PendingSave:
        """Saves `state` as `save_async` does. Old steps are deleted once this one is durable.

        A step below the newest is rejected, unless `restore` has rolled back; the steps after the
        restored one are then renamed to `step-N.rolled-back`. Rank 0's `metrics` are kept.
        """
        group = self._bind_group()
        with propagate_errors("save", group, self._timeout):
            step, values = _to_integer("the step", step), _convert_metrics(metrics)
        rank_count = 1 if group is None else group.size()
        return PendingSave(
            self._core.save(
                step,
                lambda: SaveInput(
                    state, rank_count, self._overlap, self._snapshot, self._name_filter
                ),
                values,
            )
        )

    def wait(self) -> None:
        """Returns when the last save is durable, or raises its error."""
        self._core.wait()

    def restore_latest(self, state: object, **options: Any) -> int | None:
        """Restores the newest step and returns it, or returns None if there is none.

        If that step is corrupt, all ranks restore the previous one, log a warning, and rename the
        corrupt one to `step-N.damaged`. It raises and renames nothing if all steps are corrupt, if
        the directory has only checkpoints that are not named `step-N`, and on any other error.
        `options` are those of `libckpt.restore`, except `group`, `local` and `timeout`.
        """
        return self._core.restore_latest(self._make_restorer(state, options))

    def restore(self, state: object, step: int, **options: Any) -> Report:
        """Restores `step`. The next save rolls the run back to it."""
        self._core.restore(_to_integer("the step", step), self._make_restorer(state, options))
        assert self.report is not None
        return self.report

    def should_stop(self) -> bool:
        """Returns whether to save and stop, because some rank received SIGTERM or SIGUSR1.

        Call it once per step on every rank. It becomes true in the same step on all, and stays so.
        The first call installs the signal handlers, and `close` removes them.
        """
        self._bind_group()
        return self._core.should_stop()

    def steps(self) -> list[int]:
        """Returns the saved steps in ascending order, after waiting for the last save."""
        return self._core.steps()

    def path(self, step: int) -> Path | Any:
        """Returns the path of the checkpoint of `step`: a Path, or a str for an s3:// URI."""
        path = self._core.path(_to_integer("the step", step))
        return path if path.is_absolute() else str(path).replace(":/", "://", 1)

    def metrics(self, step: int) -> dict[str, float]:
        """Returns the metrics that were saved with `step`."""
        return self._core.metrics(_to_integer("the step", step))

    def best_step(self) -> int | None:
        """Returns the saved step with the best value of the metric `best`; the earliest if tied."""
        return self._core.best_step()

    def close(self) -> None:
        """Waits for the last save, raising its error, and removes the signal handlers.

        If an exception is being handled, the later Manager calls of the other ranks raise
        `RankLostError` instead of waiting for this rank.
        """
        self._close_after(sys.exc_info()[1])

    def __enter__(self) -> Manager:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self._close_after(error)
        except RankLostError:  # It has been logged, and must not replace this rank's exception.
            if not isinstance(error, Exception):
                raise

    def _close_after(self, error: BaseException | None) -> None:
        try:
            if error is not None:
                if not self._bound_group:
                    with suppress(InvalidError):
                        group = resolve_group(self._group, self._local)
                        self._core.set_ranks(make_group(group, self._timeout))
                self._core.report_failure(summarize_error(error)[1])
            self._core.close()
        finally:
            self._core.set_ranks(make_group(None, None))  # Releases the job's store.
            self._bound_group = ()

    def _bind_group(self) -> dist.ProcessGroup | None:
        """Runs at each call, because the process group may be created after the Manager."""
        group = resolve_group(self._group, self._local)
        if self._bound_group != (bound_group := (group and weakref.ref(group),)):
            self._core.set_ranks(make_group(group, self._timeout, dedicated_client=True))
            self._bound_group = bound_group
        return group

    def _make_restorer(
        self, state: object, options: dict[str, Any]
    ) -> Callable[[Path, Callable[[list[str], list[str]], None]], None]:
        group = self._bind_group()
        check_options(options)  # Reports invalid options even if there is no step to restore.

        def restore(path: Path, check: Callable[[list[str], list[str]], None]) -> None:
            self.report = restore_with_check(state, path, group, self._timeout, check, **options)

        return restore


def shield_worker(worker_id: int = 0) -> None:
    """A `DataLoader`'s `worker_init_fn`, for loops that use `Manager.should_stop`.

    Launchers signal the workers together with their rank, and PyTorch fails the step when one dies.
    After this call, a worker ignores SIGUSR1, and SIGTERM from any process but its parent.
    """
    background.shield_worker()


def _to_integer(name: str, value: Any) -> int:
    try:
        if abs(number := operator.index(value)) < 1 << 63:
            return number
    except TypeError:
        pass
    raise InvalidError(f"{name} is {value!r:.60}. Pass an integer.")


def _convert_metrics(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise InvalidError(f'metrics is {metrics!r:.60}. Pass a dict, such as {{"loss": 0.5}}.')
    values = {}
    for name, value in (metrics or {}).items():
        try:
            values[str(name)] = float(value.detach() if torch.is_tensor(value) else value)
        except (TypeError, ValueError, RuntimeError):
            raise InvalidError(f"the metric {name!r} is {value!r:.60}. Pass one number.") from None
    return values
