"""The Python side of background saves: their input, their handle, and waiting at exit."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Literal, get_args

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from libckpt._core import NameFilter, background
from libckpt._errors import DeadlineError, InvalidError
from libckpt._save_encoder import SaveEncoder
from libckpt._session import validate_timeout
from libckpt._tensors import has_direct_memory

SnapshotLocation = Literal["host", "device"]

_exiting = threading.Event()


class PendingSave:
    """The handle of a background save. Dropping it does not cancel the save."""

    def __init__(self, core: background.PendingSave) -> None:
        self._core = core
        if _exiting.is_set():
            _wait_at_exit()

    def result(self, timeout: float | timedelta | None = None) -> None:
        """Returns when the checkpoint is durable on every rank, or raises the save's error.

        Raises `DeadlineError` if the save is still running after `timeout` seconds. The save is
        not cancelled.
        """
        if (seconds := validate_timeout(timeout)) is not None and not self._core.wait_for(seconds):
            raise DeadlineError(
                f"the save is still running after {seconds:g} s. Call result() again."
            )
        self._core.result()

    def done(self) -> bool:
        """Returns whether the save has completed or failed."""
        return self._core.wait_for(0)

    def wait_copied(self) -> None:
        """Blocks until the state may be modified. This is needed only with `overlap=True`."""
        self._core.wait_copied()


class SaveInput:
    """An encoded state, and its tensors that are copied after the save call has returned."""

    def __init__(
        self,
        state: object,
        world_size: int,
        overlap: bool,
        snapshot: SnapshotLocation,
        name_filter: NameFilter,
    ) -> None:
        self.name_filter = name_filter
        self.uses_device_memory = snapshot == "device"
        self._table = table = SaveEncoder(state, world_size).table
        self.core = table.core
        self.overlapped = background.overlappable_tensors(table.core) if overlap else []
        # A detached tensor keeps its memory even if the caller assigns to the original's `.data`.
        self._versions = [
            (index, tensor, _get_version(tensor))
            for index in self.overlapped
            for tensor in _list_versioned_tensors(table.tensors[index], table.get_memory([index]))
        ]
        if self.overlapped:
            _register_step_hook()

    def find_changed(self) -> int | None:
        """Returns the id of an overlapped tensor that was modified since encoding, or None."""
        return next(
            (i for i, tensor, version in self._versions if _get_version(tensor) != version), None
        )


def _get_version(tensor: torch.Tensor) -> tuple[int, int]:
    """Includes the address, because `share_memory_` and `resize_` do not change the version."""
    return tensor._version, tensor.data_ptr() if has_direct_memory(tensor) else 0


def _list_versioned_tensors(tensor: torch.Tensor, shards: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the detached shards, and `tensor` too if it is a DTensor with its own version."""
    return [shard.detach() for shard in shards] + [tensor] * all(p is not tensor for p in shards)


def validate_snapshot_limit(max_snapshot_bytes: int | None) -> int:
    if max_snapshot_bytes is None:
        return sys.maxsize
    if not isinstance(max_snapshot_bytes, int | float) or not max_snapshot_bytes >= 0:
        raise InvalidError(f"max_snapshot_bytes is {max_snapshot_bytes!r}. Pass 0 or more.")
    return int(min(max_snapshot_bytes, sys.maxsize))


def validate_snapshot_location(snapshot: SnapshotLocation) -> None:
    if snapshot not in get_args(SnapshotLocation):
        raise InvalidError(f'snapshot is {snapshot!r:.60}. Use "host" or "device".')


@functools.cache
def _register_step_hook() -> None:
    """Makes every optimizer wait, since one outside the state may update parameters in it."""
    register_optimizer_step_pre_hook(_wait_for_copy)


def _wait_for_copy(*_: object) -> None:
    if pending := background.current():
        pending.wait_copied()


def _wait_at_exit() -> None:
    """Waits for the save, which needs the interpreter. The core reports a failure at exit."""
    _exiting.set()
    try:
        background.wait()
    except BaseException:
        background.cancel()
        raise
    # A forked worker exits through os._exit(), so only an exception here sets its exit status.
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and (failed := background.current()):
        failed.result()


atexit.register(_wait_at_exit)
with suppress(RuntimeError):  # Python is already shutting down.
    threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]  # Workers skip `atexit`.
