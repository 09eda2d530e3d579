"""The changes of one restore, which are all planned before any is made."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Corrections:
    """Names that the core reports as restored, but that the target objects did not load."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


@dataclass
class Changes:
    strict: bool
    allow_cast: bool
    steps: list[Callable[[], object]] = field(default_factory=list)
    """Run in order, after the core has filled the target tensors."""
    final_steps: list[Callable[[], object]] = field(default_factory=list)
    """Run after `steps`, which may draw random numbers."""
    undo_steps: list[Callable[[], object]] = field(default_factory=list)
    """Run in reverse order if the restore fails before the core fills any tensor."""
    corrections: Corrections = field(default_factory=Corrections)
    subclasses_with_scalars: set[int] = field(default_factory=set)
    """The ids of the target DTensors whose local subclass also receives saved scalars."""


def join_name(parent: str, key: object) -> str:
    """Returns the full name of `key` in the container called `parent`."""
    level = str(key).replace("%", "%25").replace("/", "%2F")
    return f"{parent}/{level}" if parent else level
