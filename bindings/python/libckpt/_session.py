"""Collective sessions on a process group, and validation of their arguments."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from libckpt import _core
from libckpt._errors import InvalidError, summarize_error

PathLike = str | os.PathLike[str]

logger = logging.getLogger("libckpt")


def validate_path(path: PathLike) -> str:
    """Returns `path` as a str. Raises InvalidError if it is not a valid path."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidError(f"the path is a {type(path).__name__}. Pass a str or an os.PathLike.")
    if "\0" in (text := os.fsdecode(path)):
        raise InvalidError(f"the path {text!r} holds a NUL character. Remove it.")
    return text


def resolve_group(group: dist.ProcessGroup | None, local: bool) -> dist.ProcessGroup | None:
    """Returns the participating group, or None for a single-process operation."""
    if local and group is not None:
        raise InvalidError("local=True and group= contradict each other. Pass only one.")
    if local or not (dist.is_available() and dist.is_initialized()):
        return None
    if dist.get_rank(group) < 0:
        raise InvalidError(f"rank {dist.get_rank()} is not in group=. Call only on its members.")
    return None if dist.get_world_size(group) == 1 else group or dist.group.WORLD


def validate_timeout(timeout: object) -> float | None:
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if not isinstance(timeout, Real | None):
        raise InvalidError(f"the timeout is {timeout!r}. Pass a number of seconds.")
    return None if timeout is None else float(timeout)


def make_group(
    group: dist.ProcessGroup | None,
    timeout: float | timedelta | None,
    dedicated_client: bool = False,
) -> _core.Group:
    """With `dedicated_client`, uses a cloned store, so that training's waits do not block it."""
    seconds = validate_timeout(timeout)
    if group is None:
        return _core.make_group(None, 0, 1, seconds, logger.warning)
    store: Any = dist.distributed_c10d._get_process_group_store(group)
    if dedicated_client and hasattr(store, "clone"):
        if group not in _cloned_stores:
            _cloned_stores[group] = _ClonedStore(store)
        store = _cloned_stores[group]
    return _core.make_group(store, group.rank(), group.size(), seconds, logger.warning)


class _ClonedStore:
    """A cloned store. Keeps the original, which may be the server, alive after its group ends."""

    def __init__(self, store: Any) -> None:
        self._original, self._clone = store, store.clone()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._clone, name)


_cloned_stores: WeakKeyDictionary[dist.ProcessGroup, _ClonedStore] = WeakKeyDictionary()


@contextmanager
def open_session(
    verb: str, path: PathLike, group: dist.ProcessGroup | None, timeout: float | timedelta | None
) -> Iterator[_core.Session]:
    """Yields a session that reports any exception to the other ranks. The caller must finish it."""
    try:
        path = validate_path(path)
    except InvalidError:  # The caller raises it again in the session, for all ranks.
        path = ""
    session = _core.Session(_core.format_operation_name(verb, path), make_group(group, timeout))
    try:
        yield session
    except BaseException as error:
        session.fail(*summarize_error(error))
        raise


@contextmanager
def propagate_errors(
    verb: str, group: dist.ProcessGroup | None, timeout: float | timedelta | None
) -> Iterator[None]:
    """Makes an InvalidError from argument validation fail the operation on all ranks."""
    try:
        yield
    except InvalidError:
        with open_session(verb, "", group, timeout):
            raise
