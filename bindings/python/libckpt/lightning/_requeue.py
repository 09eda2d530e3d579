"""Deferral of Slurm's requeue signal until all ranks are between two steps.

Lightning saves inside the signal handler. There one rank can be halfway through an optimizer step,
while another is in a collective that waits for it and so never joins the save.
"""

from __future__ import annotations

import math
import signal
import threading
from typing import Any

from libckpt.lightning._packages import import_from


class Requeue:
    """Replaces Lightning's signal handler until `close`. Lightning itself resets the signal."""

    def __init__(self, trainer: Any, package: str) -> None:
        self._trainer = trainer
        self._callback = None
        environment = trainer._accelerator_connector.cluster_environment
        slurm = import_from(package, "plugins.environments.SLURMEnvironment")
        if not (isinstance(environment, slurm) and environment.auto_requeue):
            return
        self._signal = environment.requeue_signal
        self._handler: Any = signal.getsignal(self._signal)
        handler_class = import_from(package, "trainer.connectors.signal_connector._HandlersCompose")
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not (in_main_thread and isinstance(self._handler, handler_class)):
            return
        self._received = False
        self._remaining_votes = 0
        signal.signal(self._signal, self._record_signal)
        self._callback = import_from(package, "callbacks.LambdaCallback")(
            on_train_batch_end=self._after_training_batch,
            on_validation_start=self._before_validation,
            on_validation_batch_end=self._after_validation_batch,
        )
        trainer.callbacks.append(self._callback)

    def close(self) -> None:
        self._trainer.callbacks = [c for c in self._trainer.callbacks if c is not self._callback]

    def _record_signal(self, *_: object) -> None:
        self._received = True

    def _after_training_batch(self, *_: object) -> None:
        if not self._trainer.fit_loop._should_accumulate():  # Gradients are not saved.
            self._vote()

    def _before_validation(self, *_: object) -> None:
        """Enables a vote after each validation batch if all ranks have the same batch count."""
        strategy, batches = self._trainer.strategy, sum(self._trainer.num_val_batches)
        is_count_equal = strategy.broadcast(batches) == batches and math.isfinite(batches)
        self._remaining_votes = batches if strategy.reduce_boolean_decision(is_count_equal) else 0

    def _after_validation_batch(self, *_: object) -> None:
        self._remaining_votes -= 1
        if self._remaining_votes >= 0:
            self._vote()

    def _vote(self) -> None:
        if self._trainer.strategy.reduce_boolean_decision(self._received, all=False):
            self._handler(self._signal, None)
            self._received = False
