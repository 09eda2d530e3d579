"""The base class of all strategies."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from libckpt._background import SnapshotLocation, validate_snapshot_location
from libckpt._core import background as core
from libckpt._encode import StateDictOf
from libckpt._errors import Error
from libckpt._optimizers import get_local_optimizer, get_local_state_dict, get_parameters
from libckpt._pickles import list_allowed_classes
from libckpt._rng import RNG
from libckpt._session import PathLike, logger, open_session, resolve_group
from libckpt._wrappers import is_optimizer
from libckpt.lightning import _load, _position
from libckpt.lightning._callbacks import BackgroundSaves, uploads_files
from libckpt.lightning._objects import make_allow_list, mark_for_pickling
from libckpt.lightning._packages import LightningPackageMixin
from libckpt.lightning._paths import (
    get_storage_path,
    is_upstream_directory,
    patch_last_checkpoint_search,
    validate_save_path,
)
from libckpt.lightning._reading import GENERATORS, OPTIMIZERS, POSITION, SCHEDULERS, WEIGHTS, Reader
from libckpt.lightning._requeue import Requeue
from libckpt.lightning._upstream_shards import check_pickles
from libckpt.lightning._writing import Writer

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy
else:
    Strategy = object


def has_positional_keys(optimizer: Any, state: object) -> bool:
    """Whether `state` still lists the optimizer's parameters as `state_dict` does."""
    if not (is_optimizer(optimizer) and isinstance(state, dict) and "state" in state):
        return False
    keys = [key for group in state.get("param_groups", ()) for key in group.get("params", ())]
    return bool(keys) and keys == list(range(len(get_parameters(optimizer))))


class CheckpointStrategy(LightningPackageMixin, Strategy):
    """Saves on all ranks, orders removals after saves, and stores the state for an exact resume."""

    def __init__(
        self,
        *args: Any,
        background: bool = False,
        snapshot: SnapshotLocation = "host",
        compress: bool = False,
        allow: Iterable[Any] = (),
        **kwargs: Any,
    ) -> None:
        self._allow = list_allowed_classes(allow)
        self._in_background = background
        validate_snapshot_location(snapshot)
        self._writer = Writer(compress, snapshot)
        self._reset_run()
        for package in ("lightning.pytorch", "pytorch_lightning"):
            if callbacks := sys.modules.get(f"{package}.callbacks"):
                patch_last_checkpoint_search(callbacks.ModelCheckpoint)
        super().__init__(*args, **kwargs)

    def _reset_run(self) -> None:
        self._exit_stack = ExitStack()
        self._background_saves: BackgroundSaves | None = None
        self._resumed: dict[str, Any] = {}
        self._unrecorded_reader: Reader | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_exit_stack": ExitStack(),
            "_background_saves": None,
            "_unrecorded_reader": None,
        }

    @property
    def _trainer(self) -> Any:
        return getattr(self.lightning_module, "_trainer", None)

    def _get_group(self) -> dist.ProcessGroup | None:
        """Returns None for a single rank, and in the parent process of spawned ranks."""
        return resolve_group(None, local=getattr(self, "world_size", 1) == 1)

    def _list_model_checkpoints(self) -> list[Any]:
        base_class = self._import_lightning("callbacks.ModelCheckpoint")
        return [c for c in getattr(self._trainer, "callbacks", ()) if isinstance(c, base_class)]

    def setup_environment(self) -> None:
        _load.set_root_device(self.root_device)
        super().setup_environment()

    def setup(self, trainer: Any) -> None:
        if trainer.state.fn == "fit":
            for callback in self._list_model_checkpoints():
                directory = validate_save_path(callback.dirpath)
                if self.is_global_zero and (
                    directory.startswith("s3://") or os.path.isdir(directory)
                ):
                    core.remove_stale_files(directory)
            if type(self.checkpoint_io).__name__ != "TorchCheckpointIO" and self.is_global_zero:
                name = type(self.checkpoint_io).__name__
                logger.warning("%s is not used: libckpt's strategies save by themselves.", name)
        super().setup(trainer)

    def process_dataloader(self, dataloader: object) -> object:
        if self._trainer.training:  # Workers shuffle before Lightning sets the epoch.
            _position.set_sampler_epoch(dataloader, self._trainer, self._package)
        return super().process_dataloader(dataloader)

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer, resumed = self._trainer, self._resumed
        self._exit_stack.close()
        self._reset_run()
        self._exit_stack.callback(Requeue(trainer, self._package).close)
        if self._in_background and self._list_model_checkpoints():  # The Tuner's runs have none.
            self._background_saves = BackgroundSaves(trainer, self._package, self.wait)
            self._exit_stack.callback(self._background_saves.close)
        if POSITION in resumed:
            _position.load_loader_states(trainer, self._package)
        if GENERATORS in resumed:
            _position.set_generators(resumed[GENERATORS], self.root_device)
        if POSITION in resumed:
            _position.resume_from(resumed[POSITION], trainer, self._package)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._writer.remove_unlinked()
        super().on_train_batch_start(batch, batch_idx)

    def teardown(self) -> None:
        try:
            self.wait()
            if not getattr(self._trainer, "interrupted", False):
                self._writer.remove_unlinked()
        except Error:  # Already logged. It must not mask the exception that ended the run.
            if not getattr(self._trainer, "interrupted", False):
                raise
        self._exit_stack.close()
        self._reset_run()
        super().teardown()

    def wait(self) -> None:
        """Blocks until the background save, if any, is durable. Raises its error."""
        self._writer.wait()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Returns this rank's optimizer state, without communication."""
        if isinstance(optimizer, self._import_lightning("core.optimizer.LightningOptimizer")):
            optimizer = optimizer.optimizer
        if is_optimizer(optimizer):
            return get_local_state_dict(optimizer)
        return super().optimizer_state(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None
    ) -> None:
        """Saves to a directory at rank 0's `filepath`. Every rank must call it."""
        if storage_options is not None:
            raise TypeError(f"{type(self).__name__} takes no storage_options. Leave them out.")
        self.wait()
        group = None if self._should_save_locally() else self._get_group()
        if group is None and not self.is_global_zero:
            return
        path = validate_save_path(filepath)
        for callback in self._list_model_checkpoints():
            callback._fs.invalidate_cache()  # It checks through s3fs whether a name is in use.
        path, is_link = self._broadcast_from_rank_zero("save", (path, os.path.islink(path)), group)
        state = self._attach_source_objects(checkpoint)
        as_file = any(map(uploads_files, getattr(self._trainer, "loggers", ())))
        if is_link:
            return self._writer.replace_link(state, path, group, as_file)
        if as_file:
            return self._writer.save_file(state, path, group)
        in_background = self._background_saves is not None and self._background_saves.is_allowed
        self._writer.save(state, path, group, in_background)

    def _should_save_locally(self) -> bool:
        """True after an exception, which other ranks may not see, if rank 0 has all state."""
        failure = sys.exc_info()[1]
        return (
            getattr(self._trainer, "interrupted", False)
            and failure is not None
            and not isinstance(
                failure, self._import_lightning("utilities.exceptions.SIGTERMException")
            )
            and not self.restore_checkpoint_after_setup
            and all(get_local_optimizer(optimizer) is optimizer for optimizer in self.optimizers)
        )

    def _broadcast_from_rank_zero(
        self, verb: str, value: Any, group: dist.ProcessGroup | None
    ) -> Any:
        """Broadcasts rank 0's `value`, after a barrier that reports missing ranks on timeout.

        Paths differ by rank if they contain a metric.
        """
        if group is None:
            return value
        with open_session(verb, "/", group, None) as session:
            session.barrier()
            session.finish()
        return self.broadcast(value)

    def _attach_source_objects(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Attaches the modules and optimizers, which identify replicas, shards and parameters."""
        state = {
            key: value if key in (WEIGHTS, OPTIMIZERS, SCHEDULERS) else mark_for_pickling(value)
            for key, value in checkpoint.items()
        }
        weights, saved = state.get(WEIGHTS), state.get(OPTIMIZERS)
        if self.model is not None and isinstance(weights, dict):
            state[WEIGHTS] = StateDictOf(self.model, weights)
        if isinstance(saved, list) and len(saved) == len(self.optimizers):
            state[OPTIMIZERS] = [
                StateDictOf(optimizer, entries)
                if has_positional_keys(optimizer, entries)
                else entries
                for optimizer, entries in zip(self.optimizers, saved, strict=True)
            ]
        if saved is not None and self._trainer is not None:
            state |= {GENERATORS: RNG(), POSITION: _position.get_position(self._trainer)}
        return state

    def remove_checkpoint(self, filepath: PathLike) -> None:
        """Removes a checkpoint after the pending background save, if any, is durable."""
        if (path := get_storage_path(filepath)) is None:
            return super().remove_checkpoint(os.fspath(filepath))
        if self.is_global_zero:
            self._writer.remove(path, [c.last_model_path for c in self._list_model_checkpoints()])

    def load_checkpoint(
        self, checkpoint_path: PathLike, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Opens rank 0's `checkpoint_path`, which may hold any format. Every rank must call it."""
        self.wait()
        group = self._get_group()
        path = get_storage_path(checkpoint_path) or os.fspath(checkpoint_path)
        path, is_upstream = self._broadcast_from_rank_zero(
            "restore", (path, is_upstream_directory(path)), group
        )
        if is_upstream:
            if weights_only is not False:
                check_pickles(path, self._allow)
            return super().load_checkpoint(path, weights_only=weights_only)
        owners = self.lightning_module, getattr(self._trainer, "datamodule", None)
        hyper_parameters = [getattr(owner, "hparams", None) for owner in owners]
        reader = Reader(path, group, make_allow_list(self._allow, weights_only, hyper_parameters))
        entries = reader.read(key for key in reader.keys if key not in (WEIGHTS, OPTIMIZERS))
        self._resumed = {key: entries.pop(key) for key in (GENERATORS, POSITION) if key in entries}
        checkpoint = self._start_restore(reader, entries)
        self._unrecorded_reader = reader
        return checkpoint

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """Also records a completed resume, for which Lightning has no hook except this barrier."""
        super().barrier(*args, **kwargs)  # type: ignore[safe-super]
        if args == ("_CheckpointConnector.resume_end",):
            reader, self._unrecorded_reader = self._unrecorded_reader, None
            if reader is not None and self._trainer.ckpt_path:
                reader.record_read()

    def _match_schedulers(self, saved: object) -> dict[str, list[Any]]:
        """Returns a state entry with the target schedulers, or {} if `saved` has another count.

        Restoring them with the optimizers aligns their per-group values with the groups.
        """
        schedulers = [config.scheduler for config in self.lr_scheduler_configs]
        has_match = isinstance(saved, list) and len(saved) == len(schedulers) > 0
        return {SCHEDULERS: schedulers} if has_match else {}

    def _start_restore(self, reader: Reader, entries: dict[str, Any]) -> dict[str, Any]:
        """Returns the checkpoint that hooks see. `entries` lacks the weights and optimizers."""
        raise NotImplementedError
