"""Saves and removals, in an order that never leaves a run without a checkpoint."""

from __future__ import annotations

import hashlib
import os
from functools import partial

import torch.distributed as dist

from libckpt._background import PendingSave, SnapshotLocation
from libckpt._core import background, storage
from libckpt._integration import writer
from libckpt._save import save


class Writer(writer.Writer):
    """Adds Lightning's single files, symbolic links and removals."""

    def __init__(self, compress: bool, snapshot: SnapshotLocation) -> None:
        super().__init__(compress, snapshot)
        self._linked: list[str] = []

    def save_file(self, state: object, path: str, group: dist.ProcessGroup | None) -> None:
        """Writes one file in Lightning's own format."""
        save(state, path, format="torch", group=group, local=not group)

    def replace_link(
        self, state: object, path: str, group: dist.ProcessGroup | None, as_file: bool
    ) -> None:
        """Replaces the symbolic link `path`, as Lightning does, and leaves its target unchanged."""
        directory, name = os.path.split(path)
        digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        staging_path = os.path.join(directory, f".libckpt-unlinked-{digest}")
        if as_file:
            self.save_file(state, staging_path, group)
        else:
            self.save(state, staging_path, group, in_background=False)
        if group is None or group.rank() == 0:
            storage.remove_file(os.path.abspath(path))
            storage.move_checkpoint(staging_path, path)

    def remove(self, path: str, links: list[str]) -> None:
        """Removes a checkpoint once the last save is durable and none of `links` points to it."""
        if any(os.path.islink(link) and _points_to(link, path) for link in links):
            self._linked.append(path)
        elif self._pending:
            self.submit_task(partial(_remove_after, self._pending, path))
        else:
            background.remove_checkpoint(path)

    def remove_unlinked(self) -> None:
        """Runs the deferred removals. Call it after ModelCheckpoint has updated its links."""
        while self._linked:
            self.remove(self._linked.pop(), [])


def _points_to(link: str, path: str) -> bool:
    return link != path and os.path.realpath(link) == os.path.realpath(path)


def _remove_after(pending: PendingSave, path: str) -> None:
    pending.result()
    background.remove_checkpoint(path)
