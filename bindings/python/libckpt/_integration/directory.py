"""Training directories: a native checkpoint together with the files that a framework expects.

docs/frameworks.md describes the layout. Functions that take `group` are collective.
"""

from __future__ import annotations

import atexit
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch.distributed as dist

from libckpt import _core
from libckpt._core import storage
from libckpt._errors import (
    DamagedError,
    Error,
    FileSystemError,
    InvalidError,
    VersionError,
    summarize_error,
)
from libckpt._integration import files, upstream_checkpoints
from libckpt._integration.writer import Writer
from libckpt._session import logger, make_group, open_session

CHECKSUMS_NAME = "checksums.libckpt.json"
STATE_NAME = "training_state"

FileContents = Mapping[str, Any]
"""Maps relative paths to bytes or to NumPy arrays of uint8."""

FileSelector = Callable[[Collection[str]], list[str]]
"""Returns those of a directory's files that belong to a checkpoint that the framework wrote."""

_INDEX_NAMES = [CHECKSUMS_NAME, upstream_checkpoints.TRAINER_STATE_NAME]

_active_writers: list[DirectoryWriter] = []


def get_rank(group: dist.ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


def read_checksums(path: str) -> dict[str, Any] | None:
    """Returns the contents of the checksums file, or None if the framework wrote the directory."""
    file = f"{path}/{CHECKSUMS_NAME}"
    if storage.get_file_size(file) is None:
        return None
    try:
        checksums: dict[str, Any] = json.loads(storage.read_file(file))
        if checksums["version"] != 1 or checksums["block_size"] != storage.DIGEST_BLOCK_BYTES:
            raise VersionError(f"{file!r} was written by a newer libckpt. Upgrade libckpt.")
        is_valid = isinstance(checksums["has_training_state"], bool) and all(
            {"", ".."}.isdisjoint(name.split("/")) and {"size", "digests"} <= entry.keys()
            for name, entry in checksums["files"].items()
        )
    except VersionError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        raise DamagedError(f"{file!r} is corrupt. Copy it again, or use an earlier checkpoint.")
    is_stale = upstream_checkpoints.is_overwritten_by_upstream(path, checksums["files"])
    return None if is_stale else checksums


def list_checkpoint_files(path: str, select_upstream: FileSelector) -> list[str]:
    """Returns the files of the checkpoint at `path`, starting with those that mark it complete."""
    owned_names = {CHECKSUMS_NAME}
    with suppress(DamagedError):
        owned_names.update((read_checksums(path) or {}).get("files", ()))
    existing_names = files.list_files(path)
    owned_names.update(select_upstream(existing_names))
    names = [n for n in existing_names if n in owned_names or n.startswith(f"{STATE_NAME}/")]
    markers = [name for name in _INDEX_NAMES if name in names]
    return markers + [name for name in names if name not in markers]


def recover_directory(directory: str) -> None:
    """Completes or discards the interrupted saves of `directory` and of its subdirectories."""
    for message in storage.recover_trees(directory):
        logger.warning("cannot clean up after an interrupted save: %s", message)


def _recover_checkpoint(path: str) -> None:
    if not files.is_uri(path):  # Object storage keeps no files next to `path`.
        with suppress(FileSystemError):  # The parent may not be readable.
            recover_directory(os.path.dirname(storage.resolve_path(path)))
    recover_directory(path)


def remove_directory(path: str) -> None:
    """Deletes the directory `path`, so that it is complete or not resumable after a crash."""
    try:
        storage.remove_tree(path, _INDEX_NAMES)
        logger.info("deleted %r.", path)
    except (Error, OSError) as error:
        logger.warning("cannot delete the checkpoint %r: %s", path, error)


def list_numbered_directories(directory: str, prefix: str) -> list[str]:
    """Returns the paths `directory`/`prefix`N, in increasing order of N."""
    names = [n for n in files.list_names(directory) if re.fullmatch(rf"{prefix}[0-9]+", n)]
    names.sort(key=lambda name: int(name.removeprefix(prefix)))
    return [path for name in names if storage.is_directory(path := os.path.join(directory, name))]


def check_directory(path: str, check_upstream: Callable[[str], None]) -> dict[str, Any] | None:
    """Raises DamagedError if a file is missing or truncated. Reads no tensor data.

    Returns the checksums, or None for a directory that the framework wrote. For those,
    `check_upstream(path)` raises DamagedError if a required file is missing.
    """
    try:
        if checksums := read_checksums(path):
            for name, entry in checksums["files"].items():
                if (size := storage.get_file_size(f"{path}/{name}")) != entry["size"]:
                    problem = "is missing" if size is None else f"has {size} bytes"
                    raise DamagedError(f"{name} {problem}, but was saved with {entry['size']}.")
            if checksums["has_training_state"]:
                _core.open(f"{path}/{STATE_NAME}").list_tensors()
            return checksums
        names = files.list_files(path)
        if upstream_checkpoints.INCOMPLETE_MARKER in names or (
            CHECKSUMS_NAME not in names and storage.is_directory(f"{path}/{STATE_NAME}")
        ):
            raise DamagedError("its save did not finish.")
        check_upstream(path)
        for name in filter(upstream_checkpoints.STATE_FILE.fullmatch, names):
            _check_upstream_file(f"{path}/{name}")
    except Error as error:
        if error.code not in (_core.ErrorCode.DAMAGED, _core.ErrorCode.NOT_FOUND):
            raise
        raise DamagedError(f"the checkpoint {path!r} is incomplete or corrupt: {error}") from None
    return None


def is_complete(path: str, check_upstream: Callable[[str], None]) -> bool:
    try:
        check_directory(path, check_upstream)
    except DamagedError:
        return False
    return True


def _check_upstream_file(path: str) -> None:
    try:
        if not path.endswith((".distcp", ".index.json")):
            _core.open(os.path.dirname(path) if path.endswith("/.metadata") else path)
    except Error as error:
        # Other errors do not show that the framework's own loader would fail.
        if error.code in (_core.ErrorCode.DAMAGED, _core.ErrorCode.NOT_FOUND, _core.ErrorCode.IO):
            raise


def verify_directory(
    path: str, group: dist.ProcessGroup | None, check_upstream: Callable[[str], None]
) -> dict[str, Any] | None:
    """Like `check_directory`, but also compares digests. Each file is read by one rank."""

    def check_files() -> dict[str, Any] | None:
        _recover_checkpoint(path)
        if not storage.is_directory(path):
            raise InvalidError(f"there is no checkpoint directory at {path!r}.")
        return check_directory(path, check_upstream)

    with open_session("verification", path, group, None) as session:
        checksums = _run_on_rank_zero(session, group, check_files)
        entries = sorted(checksums["files"].items() if checksums else (), key=lambda e: e[0])
        for name, entry in entries[get_rank(group) :: 1 if group is None else group.size()]:
            if storage.compute_digests(f"{path}/{name}", session) != entry["digests"]:
                raise DamagedError(
                    f"{name} in the checkpoint {path!r} is corrupt or was edited: its digests "
                    f"differ from those in {CHECKSUMS_NAME}. Copy it again, or use an earlier "
                    "checkpoint."
                )
        session.barrier()
        session.finish()
    return checksums or None


def find_latest_directory(
    directory: str,
    prefix: str,
    group: dist.ProcessGroup | None,
    check_upstream: Callable[[str], None],
    excluded_paths: Collection[str] = (),
) -> tuple[str, dict[str, Any] | None] | None:
    """Returns the last numbered directory that `verify_directory` accepts, and its checksums."""

    def list_candidates() -> list[str]:
        recover_directory(directory)
        paths = [p for p in list_numbered_directories(directory, prefix) if p not in excluded_paths]
        for path in paths:  # This may complete a removal.
            recover_directory(path)
        return list(filter(storage.is_directory, paths))

    with open_session("listing", directory, group, None) as session:
        candidates = _run_on_rank_zero(session, group, list_candidates)
        session.finish()
    for path in reversed(candidates):
        try:
            return path, verify_directory(path, group, check_upstream)
        except DamagedError as error:
            if get_rank(group) == 0:
                logger.warning("skipped a checkpoint: %s", error)
    return None


def remove_oldest_directories(
    paths: list[str], limit: int, protected: Collection[str], check_upstream: Callable[[str], None]
) -> None:
    """Deletes all but `limit` of `paths`: incomplete checkpoints first, and then in order."""
    if (excess_count := len(paths) - limit) > 0:
        candidates = [path for path in paths if path not in protected]
        candidates.sort(key=lambda path: is_complete(path, check_upstream))
        for path in candidates[:excess_count]:
            remove_directory(path)


def _run_on_rank_zero(
    session: _core.Session, group: dist.ProcessGroup | None, function: Callable[[], Any]
) -> Any:
    """Returns rank 0's `function()` on all ranks. The result must be serializable as JSON."""
    return json.loads(session.broadcast(json.dumps(function() if get_rank(group) == 0 else None)))


def write_files(path: str, contents: FileContents, session: _core.Session) -> dict[str, Any]:
    """Writes each file durably, and returns their entries for the checksums file."""
    return {
        name: {
            "size": len(data),
            "digests": storage.write_file(f"{path}/{name}", np.frombuffer(data, np.uint8), session),
        }
        for name, data in contents.items()
    }


class _DirectoryTransaction:
    """Rank 0's part of a save. All ranks write below `output_path`.

    If the old and the new checkpoint consist of a native checkpoint alone, the save replaces only
    that, which is atomic on any storage.
    """

    def __init__(self, path: str, has_files: bool, select_upstream: FileSelector) -> None:
        self._select_upstream = select_upstream
        self._path = self.output_path = path
        self._tree: storage.TreeTransaction | None = None
        _recover_checkpoint(path)
        checksums = None
        with suppress(DamagedError):
            checksums = read_checksums(path)
        if has_files or not checksums or checksums["files"] or not checksums["has_training_state"]:
            self._tree = storage.begin_tree_transaction(path)
            self.output_path = self._tree.get_output_path()

    def commit(self, entries: dict[str, Any], has_state: bool, session: _core.Session) -> None:
        if not self._tree:
            return
        path = self.output_path
        for name, entry in entries.items():
            if storage.get_file_size(f"{path}/{name}") != entry["size"]:
                raise FileSystemError(
                    f"rank 0 does not see all of {name} in {path!r}. The path must be on storage "
                    "that all ranks share."
                )
        checksums = {
            "version": 1,
            "block_size": storage.DIGEST_BLOCK_BYTES,
            "has_training_state": has_state,
            "files": entries,
        }
        write_files(path, {CHECKSUMS_NAME: json.dumps(checksums).encode()}, session)
        self._tree.commit(list_checkpoint_files(self._path, self._select_upstream), CHECKSUMS_NAME)

    def close(self) -> None:
        if self._tree:
            self._tree.close()


class DirectoryWriter(Writer):
    """Saves training directories in the background, one at a time."""

    def save_directory(
        self,
        path: str,
        group: dist.ProcessGroup | None,
        state: object,
        collect_files: Callable[[], FileContents],
        select_upstream: FileSelector,
        after_commit: Callable[[], None],
        overlap: bool = False,
    ) -> None:
        """Returns once it has a snapshot. `wait` returns when the directory is at `path`.

        Args:
            state: The contents of the native checkpoint, or None to write only files.
            collect_files: Returns this rank's files. The lowest rank that has a name writes it.
            select_upstream: Selects the framework's files at `path`, which the commit deletes.
            after_commit: Called on rank 0's background thread.
        """
        wait_for_directories()
        path = storage.resolve_path(path)
        transaction: _DirectoryTransaction | None = None
        try:
            with open_session("preparation", path, group, None) as session:
                contents = collect_files()
                owners: dict[str, int] = {}
                for rank, names in enumerate(session.gather(json.dumps(list(contents)))):
                    owners = dict.fromkeys(json.loads(names), rank) | owners
                if get_rank(group) == 0:
                    transaction = _DirectoryTransaction(path, bool(owners), select_upstream)
                plan = [transaction.output_path, owners] if transaction else None
                output_path, owners = json.loads(session.broadcast(json.dumps(plan)))
                session.finish()
            contents = {n: data for n, data in contents.items() if owners[n] == get_rank(group)}
            if state is not None:
                self.save(state, f"{output_path}/{STATE_NAME}", group, True, overlap)
            session = _core.Session(
                _core.format_operation_name("commit", path),
                make_group(group, None, dedicated_client=True),
            )
        except BaseException:
            if transaction:
                transaction.close()
            raise
        pending = self._pending

        def commit_directory() -> None:
            with _abort_on_error(session, transaction, path):
                if pending:
                    pending.result()
                messages = session.gather(json.dumps(write_files(output_path, contents, session)))
                if transaction:
                    entries = {k: v for text in messages for k, v in json.loads(text).items()}
                    transaction.commit(entries, state is not None, session)
                    transaction.close()
                    after_commit()
                session.barrier()
                session.finish()

        _active_writers.append(self)
        self.submit_task(commit_directory)


@contextmanager
def _abort_on_error(
    session: _core.Session, transaction: _DirectoryTransaction | None, path: str
) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # Logged immediately, because the process may be killed before the next wait.
        logger.error("the background save to %r failed: %s", path, error)
        session.fail(*summarize_error(error))
        if transaction:
            transaction.close()
        raise


def wait_for_directories() -> None:
    """Waits for this process's background save of a directory, and raises its error."""
    while _active_writers:
        _active_writers[-1].wait()
        _active_writers.pop()


@atexit.register
def _exit_if_save_failed() -> None:
    try:
        wait_for_directories()
    except Exception:  # It has been logged. An atexit handler has no other way to set the status.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


os.register_at_fork(after_in_child=_active_writers.clear)
