"""Loop state that an exact resume needs and that Lightning's checkpoints omit."""

from __future__ import annotations

from typing import Any

import torch

from libckpt._rng import RNG
from libckpt.lightning._packages import FABRIC, import_from


def _get_monitored_metrics(trainer: Any) -> set[str]:
    """Returns the metrics of plateau schedulers, which step after the epoch's checkpoint."""
    return {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}


def _get_loader_generators(trainer: Any) -> dict[str, torch.Generator]:
    """Returns the `generator` attributes of the training loaders and their samplers."""
    generators = {}
    for i, loader in enumerate(getattr(trainer.fit_loop._combined_loader, "flattened", ())):
        for name, owner in ("loader", loader), ("sampler", getattr(loader, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generators[f"{name} {i}"] = generator
    return generators


def get_position(trainer: Any) -> dict[str, Any]:
    names = _get_monitored_metrics(trainer)
    if trainer.validating:  # Training metrics are still the previous epoch's.
        for metric in trainer.fit_loop.epoch_loop._results.result_metrics:
            names -= {metric.meta.forked_name(on_step=False)} if metric.meta.on_epoch else set()
    return {
        "loader_epoch": trainer.fit_loop._last_train_dl_reload_epoch,
        "loader_generators": {k: v.get_state() for k, v in _get_loader_generators(trainer).items()},
        "ranks": trainer.world_size,
        "monitors": {k: v for k, v in trainer.callback_metrics.items() if k in names},
    }


def set_generators(saved: dict[str, Any], device: torch.device) -> None:
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        RNG().load_state_dict(saved, [index])
    else:
        RNG().load_state_dict(saved | {"cuda": []})


def set_sampler_epoch(loader: object, trainer: Any, package: str) -> None:
    import_from(FABRIC[package], "utilities.data._set_sampler_epoch")(loader, trainer.current_epoch)


def load_loader_states(trainer: Any, package: str) -> None:
    """Lightning skips this if `estimated_stepping_batches` made the loaders before the resume."""
    fit_loop = trainer.fit_loop
    if fit_loop.restarted_mid_epoch and fit_loop._combined_loader_states_to_load:
        fit_loop._load_combined_loader_states()
        _make_iterator(trainer, package)


def _make_iterator(trainer: Any, package: str) -> None:
    for loader in trainer.fit_loop._combined_loader.flattened:
        set_sampler_epoch(loader, trainer, package)
    iter(trainer.fit_loop._data_fetcher)


def resume_from(position: dict[str, Any], trainer: Any, package: str) -> None:
    """Makes the next epoch start as it would in an uninterrupted run."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    if not epoch_loop._num_ready_batches_reached():
        return
    if position.get("ranks") == trainer.world_size:  # Otherwise all ranks have rank 0's states.
        for name, generator in _get_loader_generators(trainer).items():
            generator.set_state(position["loader_generators"].get(name, generator.get_state()))
    if fit_loop.restarted_on_epoch_end or fit_loop.resumed_on_epoch_end:
        _finish_epoch(position, trainer)
        _clear_restart_flags(position, trainer, package)
    elif epoch_loop.restarted_on_train_batch_end and epoch_loop.batch_progress.is_last_batch:
        # Lightning would reuse the iterator that it created before it restored the epoch.
        _make_iterator(trainer, package)
    elif fit_loop.restarted_mid_epoch and epoch_loop.restarted_on_last:
        # Saved after the last validation. A restart would skip the remaining end-of-epoch steps.
        if _get_monitored_metrics(trainer) <= position["monitors"].keys():
            trainer.callback_metrics.update(position["monitors"])
            fit_loop._restarting = False
        fit_loop._last_train_dl_reload_epoch = position["loader_epoch"]
    elif fit_loop.epoch_progress.total.ready == fit_loop.epoch_progress.total.processed:
        _clear_restart_flags(position, trainer, package)  # Saved when training had ended.


def _finish_epoch(position: dict[str, Any], trainer: Any) -> None:
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    if fit_loop.restarted_on_epoch_end:  # With max_steps, the epoch would be re-entered.
        fit_loop.epoch_progress.total.completed += 1
        fit_loop.epoch_progress.current.completed = fit_loop.epoch_progress.current.processed
    if _get_monitored_metrics(trainer) <= position["monitors"].keys():
        trainer.callback_metrics.update(position["monitors"])
        epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def _clear_restart_flags(position: dict[str, Any], trainer: Any, package: str) -> None:
    """Clears the restart flags, so that the next epoch's iterator uses the restored generators."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    import_from(package, "loops._Loop").restarting.fset(fit_loop, False)
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()
    fit_loop._last_train_dl_reload_epoch = position["loader_epoch"]
