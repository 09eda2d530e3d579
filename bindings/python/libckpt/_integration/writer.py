"""A framework's saves, and the work that must follow each one."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch.distributed as dist

from libckpt._background import PendingSave, SnapshotLocation, validate_snapshot_location
from libckpt._core import background
from libckpt._save import save, save_async


class Writer:
    """The pending background save of one trainer, and the tasks that are queued after it."""

    def __init__(self, compress: bool, snapshot: SnapshotLocation) -> None:
        validate_snapshot_location(snapshot)
        self._compress = compress
        self._snapshot = snapshot
        self._pending: PendingSave | None = None
        self._executor: ThreadPoolExecutor | None = None
        self._tasks: list[Future[None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._compress, self._snapshot)

    def save(
        self,
        state: object,
        path: str,
        group: dist.ProcessGroup | None,
        in_background: bool,
        overlap: bool = False,
    ) -> None:
        options: dict[str, Any] = {"compress": self._compress, "group": group, "local": not group}
        if not in_background:
            return save(state, path, **options)
        self._pending = save_async(state, path, snapshot=self._snapshot, overlap=overlap, **options)

    def submit_task(self, task: Callable[[], None]) -> None:
        """Runs `task` on a background thread, after the tasks that were submitted earlier."""
        self._executor = self._executor or ThreadPoolExecutor(1, "libckpt writer")
        self._tasks.append(self._executor.submit(task))

    def wait(self) -> None:
        """Waits for the save and the tasks, and raises the first error."""
        # The waits come first, so that an interrupt leaves the save pending.
        if self._pending:
            background.wait()
        wait(self._tasks)
        if self._executor:
            self._executor.shutdown()
        pending, tasks = self._pending, self._tasks
        self._pending, self._executor, self._tasks = None, None, []
        if pending:
            pending.result()
        for task in tasks:
            task.result()
