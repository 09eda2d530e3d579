"""ModelCheckpoint, background saves, failures and requeueing."""

import logging.handlers
import os
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.utilities import _scan_checkpoints
from support.formats import list_file_names
from support.lightning_training import (
    Net,
    ValidatedNet,
    fit_model,
    make_strategy,
    make_trainer,
    seed_run,
    take_snapshot,
)

import libckpt

BACKGROUND = {"background": True}


def fit_and_list_checkpoints(directory, kind, options, checkpoint_options):
    seed_run()
    checkpoint_callback = ModelCheckpoint(directory, **checkpoint_options)
    trainer = make_trainer(make_strategy(kind, **options), checkpoint_callback, max_epochs=4)
    trainer.fit(ValidatedNet())
    [best] = trainer.validate(ckpt_path="best", verbose=False)
    return {name: os.path.islink(directory / name) for name in list_file_names(directory)}, best


@pytest.mark.parametrize(
    "checkpoint_options",
    [
        {"save_last": True},
        {"save_last": "link"},
        {"monitor": "val", "save_top_k": 2, "save_last": True},
        {"monitor": "val", "save_top_k": 3, "filename": "best"},
        {"monitor": "val", "save_weights_only": True},
        {"every_n_train_steps": 1, "save_top_k": -1, "filename": "{epoch}"},
    ],
    ids=str,
)
def test_model_checkpoint_retains_same_files_as_upstream(run_job, tmp_path, checkpoint_options):
    expected = run_job(
        fit_and_list_checkpoints, 1, tmp_path / "upstream", "upstream", {}, checkpoint_options
    )
    assert (
        run_job(fit_and_list_checkpoints, 1, tmp_path / "blocking", "ddp", {}, checkpoint_options)
        == expected
    )
    assert (
        run_job(
            fit_and_list_checkpoints,
            1,
            tmp_path / "background",
            "ddp",
            BACKGROUND,
            checkpoint_options,
        )
        == expected
    )


def test_save_file_name_differs_by_rank_uses_name_of_rank_0(run_job, tmp_path):
    checkpoint_options = {"monitor": "loss", "filename": "{loss:.4f}", "save_top_k": 2}
    options = {
        "model": ValidatedNet,
        "checkpoint_options": checkpoint_options | {"save_last": False},
    }
    run_job(fit_model, 2, tmp_path / "upstream", 4, "upstream", **options)
    first, second = run_job(
        fit_and_list_checkpoints, 2, tmp_path / "libckpt", "ddp", BACKGROUND, checkpoint_options
    )
    assert first == second and list(first[0]) == list_file_names(tmp_path / "upstream")


class WideNet(Net):
    def __init__(self):
        super().__init__(100_000)

    def on_train_start(self):
        self.start_snapshot = self.end_snapshot = None

    on_train_end = on_train_start


def test_save_replicas_are_written_once_and_balanced(run_job, directory):
    run_job(fit_model, 2, directory, 1, model=WideNet)
    sizes = [file.stat().st_size for file in (directory / "last.ckpt").glob("part-*")]
    state_bytes = 3 * sum(4 * parameter.numel() for parameter in WideNet().parameters())
    assert len(sizes) == 2 and min(sizes) > 0.3 * state_bytes and sum(sizes) < 1.25 * state_bytes


def kill_during_second_save(directory):
    from libckpt import _session

    def slow_down_store(trainer, *_):
        if trainer.current_epoch == 1:
            trainer.strategy.wait()
            get_attribute = _session._ClonedStore.__getattr__
            if trainer.global_rank == 1:
                _session._ClonedStore.__getattr__ = lambda *args: (
                    time.sleep(0.3) or get_attribute(*args)
                )

    def kill_process(trainer, *_):
        if trainer.current_epoch == 2:
            time.sleep(0.2)  # A removal that does not wait for the commit would run now.
            os.kill(os.getpid(), signal.SIGKILL)

    seed_run()
    hooks = LambdaCallback(on_train_epoch_end=slow_down_store, on_train_epoch_start=kill_process)
    strategy = make_strategy("ddp", background=True)
    make_trainer(strategy, hooks, ModelCheckpoint(directory, save_top_k=1), max_epochs=3).fit(Net())


def test_kill_before_commit_keeps_previous_checkpoint(run_job, try_run_job, directory):
    outcomes = try_run_job(kill_during_second_save, 2, directory)
    assert [outcome.error for outcome in outcomes] == ["exit code -9"] * 2
    assert [name for name in list_file_names(directory) if name[0] != "."] == [
        "epoch=0-step=3.ckpt"
    ]
    checkpoint_options = {"save_last": False, "filename": "other"}
    resumed = run_job(
        fit_model,
        2,
        directory,
        3,
        resume=directory / "epoch=0-step=3.ckpt",
        checkpoint_options=checkpoint_options,
    )
    assert resumed[0][1] == run_job(fit_model, 2, None, 3)[0][1]
    assert list_file_names(directory) == ["epoch=0-step=3.ckpt", "other.ckpt"]


def fit_with_file_size_limit(directory, options, epoch_count):
    def limit_file_size(trainer, *_):
        if trainer.current_epoch == 1 and trainer.global_rank == 1:
            trainer.strategy.wait()
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    logging.getLogger("libckpt").addHandler(log := logging.handlers.BufferingHandler(100))
    callbacks = LambdaCallback(on_train_epoch_start=limit_file_size), ModelCheckpoint(directory)
    with pytest.raises(libckpt.FileSystemError, match="too large"):
        make_trainer(make_strategy("ddp", **options), *callbacks, max_epochs=epoch_count).fit(Net())
    return sum("too large" in record.getMessage() for record in log.buffer)


@pytest.mark.parametrize(("options", "epoch_count"), [({}, 3), (BACKGROUND, 2), (BACKGROUND, 3)])
def test_save_failure_raises_on_all_ranks_and_removes_nothing(
    run_job, directory, options, epoch_count
):
    log_counts = run_job(fit_with_file_size_limit, 2, directory, options, epoch_count)
    assert log_counts == [1 if options else 0] * 2
    assert list_file_names(directory) == ["epoch=0-step=3.ckpt"]


class UploadingLogger(CSVLogger):
    def after_save_checkpoint(self, checkpoint_callback):
        assert os.path.isdir(checkpoint_callback.best_model_path)


class ModelLogger(CSVLogger):
    """Finds the checkpoints to upload in the same way as Lightning's W&B and MLflow loggers."""

    _log_model = "all"

    def after_save_checkpoint(self, checkpoint_callback):
        for _, path, *_ in _scan_checkpoints(checkpoint_callback, {}):
            step = torch.load(path, weights_only=True)["global_step"]
            Path(self.save_dir, f"{step} {Path(path).name}").touch()


def fit_uploading(directory, epoch_count, upload_directory):
    return fit_model(
        directory,
        epoch_count,
        resume="last",
        strategy=BACKGROUND,
        logger=ModelLogger(upload_directory),
    )


def test_logger_with_log_model_receives_resumable_files(run_job, directory, tmp_path):
    run_job(fit_model, 2, directory, 1)
    run_job(fit_uploading, 2, directory, 2, tmp_path)
    assert {"6 epoch=1-step=6.ckpt", "6 last.ckpt"} <= set(list_file_names(tmp_path))
    resumed = run_job(fit_model, 2, directory, 3, resume="last")
    assert [end for _, end in resumed] == [end for _, end in run_job(fit_model, 2, None, 3)]
    assert list_file_names(directory) == ["epoch=2-step=9.ckpt", "last.ckpt"]


def record_save_calls(directory, case):
    """Returns the function that each save called: "save" or "save_async"."""
    from libckpt._integration import writer

    calls = []
    for name in ("save", "save_async"):
        original = getattr(writer, name)
        setattr(writer, name, lambda *a, n=name, f=original, **k: calls.append(n) or f(*a, **k))

    def save_explicitly(trainer, _):
        assert case != "plain" or os.path.isdir(checkpoint_callback.best_model_path)
        trainer.save_checkpoint(directory / "explicit")
        assert libckpt.load(directory / "explicit")["global_step"] == 6

    checkpoint_callback = ModelCheckpoint(directory, save_last="link" if case == "link" else None)
    logger = UploadingLogger(directory) if case == "logger" else CSVLogger(directory)
    callbacks = LambdaCallback(on_train_end=save_explicitly), checkpoint_callback
    trainer = make_trainer(
        make_strategy("ddp", **BACKGROUND), *callbacks, max_epochs=1, logger=logger
    )
    trainer.fit(Net())
    assert trainer.callbacks == list(callbacks) and "file_exists" not in vars(checkpoint_callback)
    return calls


@pytest.mark.parametrize(
    ("case", "first_call"), [("plain", "save_async"), ("link", "save"), ("logger", "save")]
)
def test_save_with_immediate_reader_is_blocking(run_job, directory, case, first_call):
    assert run_job(record_save_calls, 1, directory, case) == [[first_call, "save"]]


def check_link_after_each_removal(directory):
    strategy = make_strategy("ddp")
    remove = strategy.remove_checkpoint

    def remove_and_check(path):
        remove(path)
        assert (directory / "last.ckpt").exists()

    strategy.remove_checkpoint = remove_and_check
    make_trainer(strategy, ModelCheckpoint(directory, save_last="link"), max_epochs=3).fit(Net())


def test_last_symlink_never_dangles(run_job, directory):
    run_job(check_link_after_each_removal, 1, directory)
    assert list_file_names(directory) == ["epoch=2-step=18.ckpt", "last.ckpt"]


def test_save_over_symlink_leaves_link_target_unchanged(run_job, directory):
    run_job(fit_model, 2, directory, 1, checkpoint_options={"save_last": "link", "save_top_k": -1})
    checkpoint_options = {"save_top_k": -1, "enable_version_counter": False}
    run_job(fit_model, 2, directory, 2, resume="last", checkpoint_options=checkpoint_options)
    assert libckpt.load(directory / "epoch=0-step=3.ckpt")["global_step"] == 3
    assert libckpt.load(directory / "last.ckpt")["global_step"] == 6
    assert len(list_file_names(directory)) == 3 and not (directory / "last.ckpt").is_symlink()


@pytest.mark.parametrize("options", [{}, BACKGROUND])
def test_upstream_last_file_is_resumed_from_and_replaced(run_job, directory, options):
    run_job(fit_model, 2, directory, 1, "upstream")
    assert (directory / "last.ckpt").is_file()
    run_job(fit_model, 2, directory, 3, resume="last", strategy=options)
    assert list_file_names(directory) == ["epoch=2-step=9.ckpt", "last.ckpt"]
    assert (directory / "last.ckpt").is_dir()
    assert libckpt.load(directory / "last.ckpt")["global_step"] == 9


def test_remove_checkpoint_preserves_user_files(run_job, directory):
    run_job(fit_model, 1, directory, 1)
    (directory / "epoch=0-step=6.ckpt" / "notes.txt").write_text("user data")
    run_job(fit_model, 1, directory, 2, resume="last")
    assert [file.read_text() for file in directory.glob("*/notes.txt")] == ["user data"]
    assert not (directory / "epoch=0-step=6.ckpt").exists()


def fail_on_rank_zero(directory):
    def raise_error(trainer, *_):
        if trainer.global_rank == 0 and trainer.global_step == 2:
            raise ZeroDivisionError

    strategy = make_strategy("ddp")
    strategy.barrier = lambda *_: None  # The barrier after the save would wait for rank 1.
    callbacks = LambdaCallback(on_train_batch_end=raise_error), OnExceptionCheckpoint(directory)
    make_trainer(strategy, *callbacks).fit(Net())


def test_exception_on_rank_0_only_saves_checkpoint(try_run_job, directory):
    assert "ZeroDivisionError" in try_run_job(fail_on_rank_zero, 2, directory)[0].error
    assert libckpt.load(directory / "on_exception.ckpt")["global_step"] == 2


def save_on_rank_zero(directory):
    trainer = make_trainer(make_strategy("ddp"), max_epochs=1)
    trainer.fit(Net())
    if trainer.is_global_zero:
        with pytest.raises(libckpt.DeadlineError, match="rank 1"):
            trainer.save_checkpoint(directory)
    torch.distributed.barrier()


def test_save_on_one_rank_times_out_and_names_missing_rank(run_job, directory):
    run_job(save_on_rank_zero, 2, directory, env={"LIBCKPT_TIMEOUT": 1})
    assert not directory.exists()


def test_url_checkpoint_directory_raises_before_training(try_run_job):
    [outcome] = try_run_job(fit_model, 1, "memory://bucket/run", 1)
    assert "mounted file systems and s3" in outcome.error and "in setup" in outcome.error


class SignallingNet(ValidatedNet):
    """Sends SIGUSR1 to rank 1 only, in the middle of a step."""

    def __init__(self, hook=None):
        super().__init__()
        self.hook = hook

    def send_signal_if(self, hook, condition):
        if self.hook == hook and condition and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    def on_after_backward(self):
        self.send_signal_if("backward", self.global_step == 4)

    def on_validation_batch_start(self, batch, index):
        self.send_signal_if("validation", self.global_step == 3 and index == 0)


def fit_under_slurm(directory, hook):
    seed_run()
    snapshots = {}
    recorder = LambdaCallback(
        on_train_batch_end=lambda t, *_: snapshots.update({t.global_step: take_snapshot(t)})
    )
    module = SignallingNet(hook)
    trainer = make_trainer(make_strategy("ddp", **BACKGROUND), recorder, default_root_dir=directory)
    trainer.fit(module)
    return module.start_snapshot, snapshots


@pytest.mark.parametrize(("hook", "step"), [("backward", 5), ("validation", 3)])
def test_requeue_signal_saves_between_steps_before_requeue(run_job, tmp_path, hook, step):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\ncd {tmp_path}\necho "$@" hpc*/manifest* >> calls\n')
    scontrol.chmod(0o755)
    options = {"launcher": "slurm", "env": {"PATH": f"{tmp_path}:{os.environ['PATH']}"}}
    [(_, snapshots), _] = run_job(fit_under_slurm, 2, tmp_path, hook, **options)
    assert Path(tmp_path, "calls").read_text() == "requeue 7 hpc_ckpt_1.ckpt/manifest.libckpt\n"
    [(start, _), _] = run_job(fit_under_slurm, 2, tmp_path, None, **options)
    assert start == snapshots[step]
