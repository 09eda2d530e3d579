"""The Manager's steps: retention options, rollback, and fallback from corruption."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
from support.states import (
    assert_same,
    corrupt_tensor,
    get_manifest_path,
    list_part_files,
    make_training_state,
    take_state_snapshot,
    train_model,
)
from support.steps import list_names, make_step_state, save_steps

import libckpt
from libckpt import Manager


@pytest.mark.parametrize("options", [{}, {"overlap": True, "reuse": True, "compress": True}])
def test_resumed_run_equals_uninterrupted_run(path, options):
    def train_until(last_step):
        state = make_training_state()
        with Manager(path, keep=2, **options) as manager:
            for step in range(manager.restore_latest(state) or 0, last_step):
                train_model(state["model"], state["optim"], [step])
                manager.save(step + 1, state)
        return state

    train_until(3)
    assert_same(
        take_state_snapshot(train_until(6)), take_state_snapshot(make_training_state(steps=6))
    )
    assert list_names(path) == ["step-5", "step-6"]


def test_restore_latest_on_first_start_returns_none_and_creates_nothing(path):
    assert Manager(path).restore_latest(make_step_state(0)) is None
    assert Manager(path).steps() == []
    assert not path.exists()


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [
        ({}, [8, 9, 10, 11, 12]),
        ({"keep_every": 5}, [8, 9, 10, 11, 12]),
        ({"keep": 2}, [11, 12]),
        ({"keep": 1, "keep_every": 5}, [10, 12]),
    ],
)
def test_retention_keeps_selected_steps(path, options, expected_steps):
    assert save_steps(path, range(8, 13), **options).steps() == expected_steps


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 1)])
def test_best_step_is_kept_across_restarts(path, mode, best):
    for step, loss in enumerate([float("nan"), 3, torch.tensor(1.0), 1, None, 2]):
        with Manager(path, keep=1, best="loss", mode=mode) as manager:
            manager.restore_latest(make_step_state(0))
            manager.save(
                step, make_step_state(step), metrics=None if loss is None else {"loss": loss}
            )
    assert (manager.steps(), manager.best_step()) == ([best, 5], best)
    assert manager.metrics(5) == {"loss": 2}


def test_step_with_unreadable_metrics_is_kept(path):
    save_steps(path, [1, 2])
    get_manifest_path(path / "step-1").write_bytes(b"")
    assert save_steps(path, [3], resume=True, keep=1, best="loss").steps() == [1, 3]


def test_failed_save_deletes_nothing(path):
    save_steps(path, [1])
    (path / "step-2").write_text("not a checkpoint")
    with pytest.raises(libckpt.InvalidError, match="step-2"):
        save_steps(path, [2], resume=True, keep=1)
    assert libckpt.load(path / "step-1")["step"] == 1


def test_retention_keeps_user_files_and_symbolic_links(path, tmp_path):
    save_steps(path, [2])
    libckpt.save(make_step_state(1), tmp_path / "elsewhere")
    (path / "step-1").symlink_to(tmp_path / "elsewhere")
    (path / "step-2" / "notes.txt").write_text("user data")
    (path / "log.txt").write_text("user data")
    save_steps(path, [3], resume=True, keep=1)
    assert list_names(path) == ["log.txt", "step-1", "step-2.other-files", "step-3"]
    assert list_names(path / "step-2.other-files") == ["notes.txt"]
    assert libckpt.load(tmp_path / "elsewhere")["step"] == 1


def test_save_rejects_older_step_and_replaces_newest(path):
    manager = save_steps(path, [10, 20])
    with pytest.raises(libckpt.InvalidError, match=r"step 15.*already has step 20"):
        manager.save(15, make_step_state(15))
    manager.save(20, make_step_state(21)).result()
    assert (manager.steps(), libckpt.load(manager.path(20))["step"]) == ([10, 20], 21)


@pytest.mark.parametrize("step", [15, 40])
def test_rollback_renames_later_steps_at_next_save(path, step):
    save_steps(path, [10, 20, 30])
    with Manager(path, keep=1) as manager:
        manager.restore(state := make_step_state(0), 10)
        assert (state["step"], manager.steps()) == (10, [10, 20, 30])
        manager.save(step, state)
        manager.save(step + 1, state)
    assert set(list_names(path)) == {
        f"step-{step + 1}",
        "step-20.rolled-back",
        "step-30.rolled-back",
    }
    assert libckpt.load(path / "step-30.rolled-back")["step"] == 30


def test_restore_latest_cancels_rollback(path):
    manager = save_steps(path, [10, 20])
    manager.restore(make_step_state(0), 10)
    manager.restore_latest(make_step_state(0))
    manager.save(30, make_step_state(30)).result()
    assert manager.steps() == [10, 20, 30]


CORRUPTIONS = {
    "flipped bit": lambda step: corrupt_tensor(step, make_step_state(3)["w"]),
    "truncated part": lambda step: os.truncate(list_part_files(step)[0], 100),
    "missing part": lambda step: list_part_files(step)[0].unlink(),
    "missing manifest": lambda step: get_manifest_path(step).unlink(),
    "emptied": lambda step: (shutil.rmtree(step), step.mkdir()),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_step_is_skipped_with_warning_and_renamed(path, corruption, caplog):
    manager = save_steps(path, [1, 2, 3])
    CORRUPTIONS[corruption](path / "step-3")
    state = make_step_state(0)
    assert manager.restore_latest(state) == 2
    assert_same(state, make_step_state(2))
    assert "step 3 is DAMAGED" in caplog.text
    save_steps(path, [3], resume=True, keep=1)
    assert list_names(path) == ["step-3", "step-3.damaged"]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_restore_latest_with_all_steps_corrupt_always_raises(path, corruption):
    manager = save_steps(path, [3])
    CORRUPTIONS[corruption](path / "step-3")
    for _ in range(2):
        with pytest.raises(libckpt.DamagedError, match="every step"):
            manager.restore_latest(make_step_state(0))
    assert list_names(path) == ["step-3"]


def test_restore_latest_with_other_error_raises_and_renames_nothing(path):
    manager = save_steps(path, [1, 2])
    with pytest.raises(libckpt.MismatchError, match='"w"'):
        manager.restore_latest({"w": torch.zeros(3)})
    part = list_part_files(path / "step-2")[0]
    part.unlink()
    part.symlink_to(part)  # Opening it fails, even for root.
    with pytest.raises(libckpt.FileSystemError):
        manager.restore_latest(make_step_state(0))
    assert list_names(path) == ["step-1", "step-2"]


def test_fallback_that_would_keep_values_of_corrupt_step_raises(path):
    with Manager(path) as manager:
        manager.save(2, make_step_state(2))
        manager.save(3, make_step_state(3) | {"new": torch.ones(9)})
    corrupt_tensor(path / "step-3", make_step_state(3)["w"])
    with pytest.raises(libckpt.MismatchError, match='overwritten "new"'):
        manager.restore_latest(make_step_state(0) | {"new": torch.zeros(9)}, strict=False)


def test_single_checkpoint_as_run_directory_is_rejected(path):
    libckpt.save(make_step_state(1), path)
    for call in (
        lambda m: m.restore_latest(make_step_state(0)),
        lambda m: m.save(1, make_step_state(1)),
    ):
        with pytest.raises(libckpt.InvalidError, match="single checkpoint"):
            call(Manager(path))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: Manager(p, keep=0), "keep is 0"),
        (lambda p: Manager(p, keep_every=1.5), "keep_every is 1.5"),
        (lambda p: Manager(p, mode="lowest"), "mode"),
        (lambda p: Manager(p).save(-1, {}), "step is -1"),
        (lambda p: Manager(p).save({}, 1), "step is {}"),
        (lambda p: Manager(p).save(1, {}, {"loss": torch.ones(2)}), "metric 'loss'"),
        (lambda p: Manager(p, best="loss").save(1, {}, {"los": 1}), '"los"'),
        (lambda p: Manager(p).restore_latest({}, stict=False), "stict"),
        (lambda p: Manager(p).restore({}, 5), "step-5"),
    ],
)
def test_invalid_argument_is_named_in_error(path, call, message):
    with pytest.raises(libckpt.Error, match=message):
        call(path)


def test_reuse_stores_frozen_tensor_once(path):
    state = {"frozen": torch.randn(1 << 21), "lora": torch.zeros(1 << 15)}
    with Manager(path, keep=3, reuse=True) as manager:
        for step in range(5):
            state["lora"].normal_()
            manager.save(step, state)
    sizes = {file.stat().st_ino: file.stat().st_size for file in path.glob("*/*")}
    assert sum(sizes.values()) < 1.15 * state["frozen"].nbytes
    assert_same(libckpt.load(manager.path(4)), state)


def make_rank_state(step):
    return {
        "per_rank": libckpt.PerRank(torch.arange(64.0) + 100 * dist.get_rank() + step),
        "all": torch.ones(1 << 20),
    }


def save_on_ranks(path):
    with Manager(path, keep=2, reuse=True, compress=True) as manager:
        for step in (1, 2, 3):
            manager.save(step, make_rank_state(step))
    return manager.steps()


def restore_on_ranks(path):
    step = Manager(path).restore_latest(state := make_rank_state(0), share_reads=True)
    assert_same(state["per_rank"].value, make_rank_state(step)["per_rank"].value)
    assert state["all"].eq(1).all()
    return step


def test_corruption_on_one_rank_makes_all_ranks_fall_back(ranks, path, ckpt):
    assert ranks.run(save_on_ranks, 3, path) == [[2, 3]] * 3
    assert ckpt("verify", path / "step-3").returncode == 0
    corrupt_tensor(path / "step-3", torch.arange(64.0) + 203)
    assert ranks.run(restore_on_ranks, 3, path) == [2] * 3
    assert list_names(path) == ["step-2", "step-3.damaged"]


def save_rank_as_step(path):
    with Manager(path) as manager:
        manager.save(dist.get_rank(), {})


def test_save_with_different_steps_per_rank_is_rejected(ranks, path):
    for outcome in ranks.try_run(save_rank_as_step, 2, path):
        assert isinstance(outcome.error, libckpt.MismatchError)
    assert not path.exists()


def test_queries_wait_for_last_save(path):
    with Manager(path, keep=1, best="loss") as manager:
        for step in (1, 2, 3):
            manager.save(step, {"w": torch.zeros(1 << 21)}, {"loss": -step})
            queries = [
                manager.best_step,
                lambda: manager.steps()[0],
                lambda: -manager.metrics(3)["loss"],
            ]
            assert queries[step - 1]() == step


def test_save_of_same_step_without_metrics_keeps_it_best(path):
    with Manager(path, keep=1, best="loss") as manager:
        manager.save(1, make_step_state(1), {"loss": 1})
        manager.save(1, make_step_state(1))
        manager.save(2, make_step_state(2), {"loss": 2})
    assert (manager.steps(), manager.best_step()) == ([1, 2], 1)


def test_wait_raises_error_already_raised_by_other_save(path, tmp_path):
    manager = save_steps(path, [1])
    (path / "step-2").write_text("not a checkpoint")
    manager.save(2, make_step_state(2))
    Manager(tmp_path / "other").wait()
    with pytest.raises(libckpt.InvalidError, match="step-2"):
        libckpt.save({}, tmp_path / "other")
    with pytest.raises(libckpt.InvalidError, match="step-2"):
        manager.wait()
    manager.close()


def test_failed_save_after_rollback_renames_nothing(path):
    manager = save_steps(path, [10, 20])
    manager.restore(make_step_state(0), 10)
    incomplete_state = {"w": libckpt.Shard(torch.ones(2), (4,), (0,))}
    with pytest.raises(libckpt.Error, match='"w"'):
        manager.save(15, incomplete_state).result()
    assert list_names(path) == ["step-10", "step-20"]


@pytest.mark.parametrize("subdirectory", ["", "runs/a"])
def test_dangling_link_as_run_directory_raises(path, tmp_path, subdirectory):
    path.symlink_to(tmp_path / "unmounted")
    with pytest.raises(libckpt.NotFoundError, match="unmounted"):
        Manager(path / subdirectory).restore_latest(make_step_state(0))


def test_restore_latest_of_concurrently_deleted_step_takes_newer_step(path, monkeypatch):
    reader = save_steps(path, [1])
    restore = libckpt._manager.restore_with_check

    def restore_after_deletion(state, step, *args, **options):
        if step.name == "step-1":
            libckpt.open(step).close()
            save_steps(path, [2], keep=1)
        return restore(state, step, *args, **options)

    monkeypatch.setattr(libckpt._manager, "restore_with_check", restore_after_deletion)
    state = make_step_state(0)
    assert reader.restore_latest(state) == state["step"] == 2
    assert list_names(path) == ["step-2"]
