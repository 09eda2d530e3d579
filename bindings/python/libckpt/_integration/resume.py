"""Resuming from the newest training directory whose data is intact.

The blocks of the training state are checked as they are read, so a corrupt one is detected after
its directory has been chosen. The resume then starts again from the previous directory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from libckpt._errors import DamagedError
from libckpt._integration import directory
from libckpt._session import logger

Result = TypeVar("Result")


class _ResumeCorruptionError(DamagedError):
    """Corruption in the directory that is being resumed, as opposed to any other checkpoint."""


@contextmanager
def allow_fallback() -> Iterator[None]:
    """Makes a DamagedError in the block select the previous directory in `resume_latest`."""
    try:
        yield
    except DamagedError as error:
        raise _ResumeCorruptionError(str(error)) from None


def resume_latest(
    root: str,
    prefix: str,
    group: dist.ProcessGroup | None,
    check_upstream: Callable[[str], None],
    resume: Callable[[str, dict[str, Any] | None], Result],
    not_found_error: Exception,
) -> Result:
    """Returns `resume(path, checksums)` for the newest intact directory. This is collective.

    Raises `not_found_error` if there is none. If a resume has begun by then, the target is partly
    overwritten, so this raises that resume's DamagedError instead.
    """
    corrupt_paths: list[str] = []
    while latest := directory.find_latest_directory(
        root, prefix, group, check_upstream, corrupt_paths
    ):
        try:
            return resume(*latest)
        except _ResumeCorruptionError as error:
            if directory.get_rank(group) == 0:
                logger.warning("skipped a checkpoint: %s", error)
            corrupt_paths.append(latest[0])
            not_found_error = DamagedError(f"{root!r} has no intact checkpoint: {error}")
    raise not_found_error
