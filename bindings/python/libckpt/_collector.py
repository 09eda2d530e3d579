"""Pausing Python's cyclic garbage collector."""

import gc
import os
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_pauses: list[None] = []


def pause_gc(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Disables the collector during `function`, whose time a full collection could double."""

    @wraps(function)
    def call_without_gc(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not gc.isenabled():
            return function(*args, **kwargs)
        _pauses.append(None)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()
            del _pauses[-1:]

    return call_without_gc


def _end_pauses() -> None:
    """Re-enables the collector in a forked child, where the pausing threads do not exist."""
    if _pauses:
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_end_pauses)
