"""What a Manager may overwrite and delete, and which steps it keeps in addition to `keep`."""

import logging
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.states import get_manifest_path
from support.steps import list_names, make_step_state, save_steps
from torch import nn

import libckpt
from libckpt import Manager

VERSION_1_RUN = Path(__file__).with_name("released") / "version-1-run"


def test_save_over_step_of_other_run_is_rejected(path):
    save_steps(path, [100, 200, 300])
    with pytest.raises(libckpt.InvalidError, match=r"step-300.*already exists.*restore_latest"):
        Manager(path, keep=1).save(300, make_step_state(1))
    assert libckpt.load(path / "step-300")["step"] == 300


def test_save_over_step_of_other_run_without_manifest_is_rejected(path):
    save_steps(path, [1])
    get_manifest_path(path / "step-1").unlink()
    names = list_names(path / "step-1")
    with pytest.raises(libckpt.InvalidError, match="already exists"):
        save_steps(path, [1])
    assert list_names(path / "step-1") == names


def test_retention_without_restore_deletes_only_own_steps(path, caplog):
    first_manager = save_steps(path, [100, 200, 300], keep=3, best="loss")
    assert (first_manager.metrics(300), first_manager.best_step()) == ({}, None)  # Not reads.
    assert save_steps(path, [600, 900, 1200], keep=1, reuse=True).steps() == [100, 200, 300, 1200]
    assert caplog.text.count('does not delete "step-100", "step-200", "step-300"') == 1


READ_CALLS = {
    "restore_latest": lambda run: Manager(run).restore_latest(make_step_state(0)),
    "Manager.restore": lambda run: Manager(run).restore(make_step_state(0), 300),
    "restore": lambda run: libckpt.restore(make_step_state(0), run / "step-300"),
    "restore of the run": lambda run: libckpt.restore(make_step_state(0), run),
    "load": lambda run: libckpt.load(f"{run}/../{run.name}/step-300/"),
    "open": lambda run: libckpt.open(run / "step-300").close(),
    "link": lambda run: ((run / "last").symlink_to("step-300"), libckpt.load(run / "last")),
}


@pytest.mark.parametrize("call", READ_CALLS)
def test_read_by_any_call_allows_overwrite_and_deletion(path, call):
    save_steps(path, [100, 200, 300])
    READ_CALLS[call](path)
    assert save_steps(path, [300, 400], keep=1).steps() == [400]


def test_read_of_older_step_does_not_cover_newer_steps(path):
    save_steps(path, [100, 200, 300])
    libckpt.load(path / "step-200")
    with pytest.raises(libckpt.InvalidError, match="already exists"):
        save_steps(path, [300])
    assert save_steps(path, [400], keep=1).steps() == [300, 400]


def test_read_of_copy_or_of_deleted_run_does_not_count(path, tmp_path):
    save_steps(path, [1, 2])
    libckpt.load(path)
    shutil.rmtree(path)
    save_steps(path, [1, 2])
    libckpt.load(shutil.copytree(path, tmp_path / "copy"))
    assert save_steps(path, [3], keep=1).steps() == [1, 2, 3]


@pytest.mark.parametrize(
    "restore", [libckpt.restore, lambda state, run: Manager(run).restore_latest(state)]
)
def test_failed_restore_does_not_count_as_read(path, restore):
    save_steps(path, [1, 2])
    with pytest.raises(libckpt.MismatchError):
        restore({"w": torch.zeros(3)}, path)
    with pytest.raises(libckpt.InvalidError, match="already exists"):
        save_steps(path, [2])
    assert save_steps(path, [3], keep=1).steps() == [1, 2, 3]


@pytest.mark.parametrize("file_format", ["torch", "dcp"])
def test_step_of_other_format_is_overwritten_only_after_read(path, file_format):
    path.mkdir(exist_ok=True)
    libckpt.save(make_step_state(1), path / "step-5", format=file_format)
    with pytest.raises(libckpt.InvalidError, match=r"step-5.*already exists"):
        save_steps(path, [5])
    with pytest.raises(libckpt.InvalidError, match="already has step 5"):
        save_steps(path, [4])
    assert libckpt.load(path / "step-5")["step"] == 1
    save_steps(path, [5])
    assert libckpt.load(path / "step-5")["step"] == 5


@pytest.mark.parametrize("restored_step", [1, 3])
def test_save_over_symbolic_link_is_rejected(path, tmp_path, restored_step):
    manager = save_steps(path, [1])
    libckpt.save(make_step_state(3), tmp_path / "other-run")
    (path / "step-3").symlink_to(tmp_path / "other-run")
    manager.restore(make_step_state(0), restored_step)
    with pytest.raises(libckpt.InvalidError, match="symbolic link"):
        manager.save(3, make_step_state(9))
    assert libckpt.load(tmp_path / "other-run")["step"] == 3


def test_step_replaced_by_other_writer_is_not_deleted(path):
    manager = save_steps(path, [1, 2], keep=2)
    libckpt.save({"other": 1}, path / "step-1")
    manager.save(3, make_step_state(3))
    manager.save(4, make_step_state(4))
    assert manager.steps() == [1, 3, 4]


def save_colliding_step(path):
    save_steps(path, [1])
    with Manager(path, keep=1) as manager:
        with pytest.raises(libckpt.InvalidError, match="already exists"):
            manager.save(1, make_step_state(5))
        if dist.get_rank() == 0:
            assert libckpt.load(path)["step"] == 1
        manager.save(1, make_step_state(5))
        manager.save(2, make_step_state(2))
    return manager.steps()


def test_collision_raises_on_all_ranks_unless_rank_0_has_read_the_step(ranks, path):
    assert ranks.run(save_colliding_step, 2, path) == [[2], [2]]


def test_deletions_and_overwrites_are_logged_at_info(path, caplog):
    caplog.set_level(logging.INFO, "libckpt")
    (stale_directory := path / ".libckpt-removing-0123456789abcdef").mkdir(parents=True)
    save_steps(path, [1, 1, 2], keep=1)
    assert [(record.name, record.levelno) for record in caplog.records] == [
        ("libckpt", logging.INFO)
    ] * 3
    assert caplog.messages[0].startswith(f'deleted "{stale_directory}"')
    assert caplog.messages[1:] == [f'replaced "{path}/step-1".', f'deleted "{path}/step-1".']


@pytest.mark.parametrize("pattern", ["step-1", "step-1/*"])
def test_write_protected_step_is_skipped_and_retention_continues(path, caplog, pattern):
    manager = save_steps(path, [1], keep=1)
    for entry in path.glob(pattern):
        entry.chmod(entry.stat().st_mode & ~0o222)
    for step in (2, 3, 4):
        manager.save(step, make_step_state(step))
    manager.close()
    assert list_names(path) == ["step-1", "step-4"]
    assert caplog.text.count('step-1" is write-protected') == 1
    assert libckpt.load(path / "step-1")["step"] == 1


def make_model(has_nan=False, dtype=torch.float32):
    values = torch.ones(5, 3)
    values[-1, -1] = math.nan if has_nan else 1
    model = nn.ParameterDict({"weight": nn.Parameter(values.to(dtype).t(), requires_grad=False)})
    model.register_buffer("unused", torch.tensor(math.nan))
    return model


def save_diverging_run(path, make_state, **options):
    """Steps 1 and 2 have no NaN, and steps 3 to 5 do."""
    with Manager(path, keep=2, **options) as manager:
        for step in range(1, 6):
            manager.save(step, make_state(has_nan=step > 2))
    return manager.steps()


@pytest.mark.parametrize(
    "dtype",
    [
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    ],
)
def test_retention_keeps_newest_step_without_nan(path, dtype):
    def make_state(has_nan):
        return {"model": make_model(has_nan, getattr(torch, dtype)), "loss": torch.tensor(math.nan)}

    assert save_diverging_run(path, make_state) == [2, 4, 5]


@pytest.mark.parametrize("options", [{}, {"max_snapshot_bytes": 0}, {"compress": True}])
def test_nan_at_end_of_large_plain_tensor_is_detected(path, options):
    def make_state(has_nan):
        tensor = torch.full((3 << 20,), -math.inf)
        tensor[-1] = -math.nan if has_nan else math.inf
        return {"w": tensor[1::2], "integers": torch.tensor([-1], dtype=torch.int32)}

    assert save_diverging_run(path, make_state, **options) == [2, 4, 5]


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_nan_in_state_dict_is_detected(path, has_optimizer):
    def make_state(has_nan):
        model = nn.Linear(2, 2)
        model.bias.data[0] = math.nan if has_nan else 0
        optimizer = torch.optim.SGD(model.parameters(), lr=1) if has_optimizer else None
        return {"model": model.state_dict(), "optim": optimizer}

    assert save_diverging_run(path, make_state) == [2, 4, 5]


@pytest.mark.parametrize("other", [nn.Linear(1, 1), torch.tensor(math.nan)], ids=["module", "loss"])
def test_nan_in_state_dict_is_detected_beside_other_entry(path, other):
    def make_state(has_nan):
        return {"model": {"w": torch.full((2,), math.nan if has_nan else 1.0)}, "other": other}

    assert save_diverging_run(path, make_state) == [2, 4, 5]


def test_step_with_nan_parameter_is_not_best(path):
    with Manager(path, keep=1, best="loss") as manager:
        for step, loss in [(2, 1.0), (3, 0.0), (4, 3.0)]:
            manager.save(step, {"model": make_model(has_nan=step == 3)}, metrics={"loss": loss})
    assert (manager.steps(), manager.best_step()) == ([2, 4], 2)


def test_nan_in_optimizer_state_is_ignored(path):
    def make_state(has_nan):
        model = make_model(has_nan)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
        optimizer.state[model["weight"]]["momentum_buffer"] = torch.full((3, 5), math.nan)
        return {"model": model, "optim": optimizer}

    assert save_diverging_run(path, make_state) == [2, 4, 5]


def test_step_saved_again_with_nan_keeps_copy_without_nan(path):
    with Manager(path, keep=1) as manager:
        for value in (1.0, math.nan, math.nan):
            manager.save(1, {"w": torch.full((2,), value)})
    assert list_names(path) == ["step-1", "step-1.before-nan"]
    assert libckpt.load(path / "step-1")["w"].isnan().all()
    assert libckpt.load(path / "step-1.before-nan")["w"].tolist() == [1, 1]


def test_resume_from_nan_step_warns_and_keeps_step_without_nan(path, caplog):
    save_diverging_run(path, lambda has_nan: {"model": make_model(has_nan)})
    assert 'step-3", but its parameter "model/weight" contains NaN' in caplog.text
    caplog.clear()
    with Manager(path, keep=1) as manager:
        state = {"model": make_model()}
        assert manager.restore_latest(state) == 5
        (message,) = caplog.messages
        assert message.startswith("restored step 5")
        assert '"model/weight" contains NaN' in message
        assert "without NaN is step 2" in message
        manager.save(6, state)
        assert manager.steps() == [2, 6]
        manager.save(7, {"model": make_model()})
        assert manager.steps() == [7]


def test_steps_without_nan_record_are_scanned(path, caplog):
    for step in (1, 2, 3):  # Like those of release 0.2, these manifests have no step_info.
        libckpt.save({"model": make_model(has_nan=step == 3)}, path / f"step-{step}")
    with Manager(path, keep=1) as manager:
        manager.restore_latest(state := {"model": make_model()})
        assert '"model/weight" contains NaN' in caplog.text
        assert "without NaN is step 2" in caplog.text
        manager.save(4, state)
    assert manager.steps() == [2, 4]


def save_nan_in_last_shard(path):
    rank = dist.get_rank()

    def make_state(has_nan):
        shard = torch.full((2,), math.nan if has_nan and rank == 1 else 1.0)
        return {"w": libckpt.Shard(shard, (4,), (2 * rank,))}

    return save_diverging_run(path, make_state)


def test_nan_in_shard_of_other_rank_is_detected(ranks, path):
    assert ranks.run(save_nan_in_last_shard, 2, path) == [[2, 4, 5]] * 2


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [
        ({"best": "val_loss"}, [2, 5, 6]),
        ({"best": "accuracy", "mode": "max"}, [2, 3, 6]),
        ({}, [2, 6]),
    ],
)
def test_best_step_survives_change_of_best_metric(path, options, expected_steps):
    with Manager(path, keep=1, best="loss") as manager:
        for step, loss in [(1, 3), (2, 1), (3, 2)]:
            manager.save(step, make_step_state(step), {"loss": loss, "accuracy": step})
    for step, loss in [(4, 9), (5, 7), (6, 8)]:
        with Manager(path, keep=1, **options) as manager:
            manager.restore_latest(make_step_state(0))
            manager.save(step, make_step_state(step), {"val_loss": loss, "accuracy": 0})
    assert manager.steps() == expected_steps


@pytest.mark.parametrize(("best", "expected_steps"), [("val_loss", [2, 3]), ("loss", [3])])
def test_released_step_survives_only_if_best_metric_changed(path, best, expected_steps):
    libckpt.open(shutil.copytree(VERSION_1_RUN, path)).close()
    with Manager(path, keep=1, best=best) as manager:
        manager.save(3, make_step_state(3), {best: 0.1})
    assert manager.steps() == expected_steps
