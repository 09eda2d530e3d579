"""Detection of ModelCheckpoint's saves, which may run in the background.

Lightning has no hook for that, so two methods of each such callback are wrapped during a fit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from libckpt.lightning._packages import import_from

_WRAPPED = ("_save_checkpoint", "file_exists")


class BackgroundSaves:
    """Wraps the methods of a Trainer's ModelCheckpoint callbacks until `close`."""

    def __init__(self, trainer: Any, package: str, wait: Callable[[], None]) -> None:
        self.is_allowed = False
        """Whether the current save call may return before the checkpoint is durable."""
        self._trainer, self._wait = trainer, wait
        base_class = import_from(package, "callbacks.ModelCheckpoint")
        self._callbacks = [c for c in trainer.callbacks if isinstance(c, base_class)]
        uploads = any(_reads_checkpoints(logger, package) for logger in trainer.loggers)
        for callback in self._callbacks:
            customized = type(callback)._save_checkpoint is not base_class._save_checkpoint
            self._wrap(callback, not (uploads or customized or callback.save_last == "link"))
        # Insert it first, so that the best checkpoint exists for the other callbacks' hooks.
        self._waiter = import_from(package, "callbacks.LambdaCallback")(
            on_train_end=lambda *_: wait()
        )
        trainer.callbacks.insert(0, self._waiter)

    def close(self) -> None:
        self._trainer.callbacks = [c for c in self._trainer.callbacks if c is not self._waiter]
        for callback in self._callbacks:
            for name in _WRAPPED:
                delattr(callback, name)

    def _wrap(self, callback: Any, can_defer: bool) -> None:
        save, exists = (getattr(callback, name) for name in _WRAPPED)

        def save_in_background(*args: Any, **kwargs: Any) -> Any:
            self.is_allowed = can_defer and not self._trainer.interrupted
            try:
                return save(*args, **kwargs)
            finally:
                self.is_allowed = False

        def wait_and_check_exists(*args: Any, **kwargs: Any) -> Any:
            self._wait()  # A path that is still being written must count as existing.
            return exists(*args, **kwargs)

        callback._save_checkpoint, callback.file_exists = save_in_background, wait_and_check_exists


def uploads_files(logger: Any) -> bool:
    """Returns whether `log_model` is set. Lightning's loggers upload files, not directories."""
    return bool(getattr(logger, "_log_model", False))


def _reads_checkpoints(logger: Any, package: str) -> bool:
    """Returns whether a logger may open a checkpoint in `after_save_checkpoint`."""
    owner = type(logger).after_save_checkpoint.__module__.removeprefix(f"{package}.loggers.")
    if owner in ("wandb", "mlflow", "litlogger"):
        return uploads_files(logger)
    return owner not in ("logger", "tensorboard")
