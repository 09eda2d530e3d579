"""`restore_latest` in directories with unexpected contents, and ranks that fail in a Manager."""

import ctypes
import time

import pytest
import torch
import torch.distributed as dist
from support.rank_pool import run_in_subprocess
from support.states import assert_same, corrupt_tensor
from support.steps import list_names, make_step_state, save_steps

import libckpt
from libckpt import Manager


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(make_step_state(100), path)


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-500/optimizer.pt",
        "checkpoint-500/trainer_state.json",
        "checkpoints/checkpoint_3/model.safetensors",
        "epoch=1-step=50.ckpt",
        "run.CKPT",
        "lightning_logs/version_0/checkpoints/last.ckpt",
        "step-100.pt",
        "step_100/__0_0.distcp",
        "step-0100/manifest.libckpt",
        "global_step100/mp_rank_00_model_states.pt",
        "iter_0001000/mp_rank_00/model_optim_rng.pt",
        "1000.pt",
        "last/manifest.libckpt",
        "model_best.pth.tar",
        "__0_0.distcp",
    ],
)
def test_restore_latest_with_only_external_checkpoints_raises(path, name):
    create_file(path / name)
    with pytest.raises(libckpt.InvalidError, match=r"no step-N.*rename it to step-N") as raised:
        Manager(path).restore_latest(make_step_state(0))
    assert f'contains "{name.split("/")[0]}' in str(raised.value)


def test_external_checkpoint_renamed_as_advised_is_resumed(path):
    create_file(path / "step-100.pt")
    create_file(path / "step-50.pt")
    (path / "step-100.pt").rename(path / "step-100")
    with Manager(path, keep=1) as manager:
        state = make_step_state(0)
        assert manager.restore_latest(state) == state["step"] == 100
        manager.save(101, state)
    assert list_names(path) == ["step-100", "step-101", "step-50.pt"]


def test_restore_latest_with_other_tensor_files_warns(path, caplog):
    create_file(path / "data" / "train.pt")
    assert Manager(path).restore_latest(make_step_state(0)) is None
    assert 'nothing was restored. It contains "data/train.pt"' in caplog.text


def test_restore_latest_with_only_logs_is_silent(path, caplog):
    for name in ["config.yaml", "model_args.json", "logs/events.out.tfevents.1", "step_5/a.png"]:
        create_file(path / name)
    assert Manager(path).restore_latest(make_step_state(0)) is None
    assert not caplog.records


@pytest.mark.parametrize("name", ["notes.txt", ".DS_Store", "samples/1.png"])
def test_step_directory_with_only_user_files_is_skipped_and_then_reused(path, name, caplog):
    save_steps(path, [1])
    (user_file := path / "step-2" / name).parent.mkdir(parents=True)
    user_file.write_text("user data")
    with Manager(path, keep=1) as manager:
        assert manager.restore_latest(make_step_state(0)) == 1
        assert 'step-2" is not a checkpoint' in caplog.text
        manager.save(2, make_step_state(2))
    assert (list_names(path), user_file.read_text()) == (["step-2"], "user data")
    assert libckpt.load(path)["step"] == 2


def test_text_file_named_as_step_is_skipped_and_not_moved_by_rollback(path):
    manager = save_steps(path, [1, 2])
    (path / "step-9").write_text("user data")
    assert manager.restore_latest(make_step_state(0)) == 2
    manager.restore(state := make_step_state(0), 1)
    manager.save(3, state).result()
    assert list_names(path) == ["step-1", "step-2.rolled-back", "step-3", "step-9"]


def drop_capabilities():
    """Makes file modes apply to the calling thread and its children, even if it runs as root."""
    capability_version_3 = 0x20080522
    header = (ctypes.c_uint32 * 2)(capability_version_3, 0)
    assert ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)()) == 0


def resume_in_read_only_directory(path):
    drop_capabilities()
    manager = Manager(path)
    path.chmod(0o555)
    state = make_step_state(0)
    assert manager.restore_latest(state) == 1
    assert_same(state, make_step_state(1))
    assert list_names(path) == ["step-1", "step-3"]
    path.chmod(0o755)
    manager.save(2, state).result()


def test_restore_latest_in_read_only_directory_falls_back(path):
    save_steps(path, [1, 3])
    corrupt_tensor(path / "step-3", make_step_state(3)["w"])
    run_in_subprocess(resume_in_read_only_directory, path)
    assert list_names(path) == ["step-1", "step-2", "step-3.rolled-back"]


def raise_on_one_rank(path, failing_rank, failing_step, peer_action):
    with Manager(path) as manager:
        for step in range(1, 4):
            if step == failing_step and dist.get_rank() == failing_rank:
                raise ZeroDivisionError("training failed")
            while step == failing_step and peer_action == "should_stop":
                manager.should_stop()
                time.sleep(0.01)
            if peer_action == "should_stop":
                manager.should_stop()
            manager.save(step, make_step_state(step))
            if step == failing_step and peer_action == "raise":
                raise KeyError("a collective failed")


@pytest.mark.parametrize(
    ("failing_rank", "failing_step", "peer_action"),
    [(1, 1, "save"), (1, 2, "save"), (0, 3, "save"), (1, 3, "raise"), (1, 2, "should_stop")],
)
def test_exception_on_one_rank_ends_all_ranks(ranks, path, failing_rank, failing_step, peer_action):
    arguments = path, failing_rank, failing_step, peer_action
    outcomes = ranks.try_run(raise_on_one_rank, 3, *arguments, timeout_seconds=30)
    assert isinstance(outcomes.pop(failing_rank).error, ZeroDivisionError)
    for outcome in outcomes:
        if peer_action == "raise":
            assert isinstance(outcome.error, KeyError)
        else:
            assert isinstance(outcome.error, libckpt.RankLostError)
            assert f"rank {failing_rank}" in str(outcome.error)
            assert "training failed" in str(outcome.error)
    assert Manager(path).steps() == list(range(1, failing_step))


def raise_after_last_call_and_restart(path, failing_ranks):
    for step in (1, 2):
        try:
            with Manager(path, timeout=20) as manager:
                manager.restore_latest(make_step_state(0))
                time.sleep(0.3 * dist.get_rank())
                manager.save(step, make_step_state(step))
                if dist.get_rank() in failing_ranks:
                    raise ZeroDivisionError
        except ZeroDivisionError:
            pass
    return manager.steps()


@pytest.mark.parametrize("failing_ranks", [[0], [0, 1]])
def test_exception_after_save_affects_neither_it_nor_next_manager(ranks, path, failing_ranks):
    assert ranks.run(raise_after_last_call_and_restart, 2, path, failing_ranks) == [[1, 2]] * 2
