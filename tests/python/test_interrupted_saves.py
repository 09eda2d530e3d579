"""After a kill, a full disk or a race, a path holds the old checkpoint or the new one."""

import fnmatch
import os
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from support.rank_pool import start_process

import libckpt


def make_state(step, megabytes=16):
    return {"step": step, "weights": [torch.full((megabytes << 16,), step + i) for i in range(2)]}


def load_step(path):
    """Returns the step that `path` holds, after checking that all its values are of that step."""
    state = libckpt.load(path)
    assert [w.aminmax() for w in state["weights"]] == [(state["step"] + i,) * 2 for i in range(2)]
    return state["step"]


def list_tree(directory):
    return {
        os.path.relpath(os.path.join(parent, name), directory)
        for parent, directories, files in os.walk(directory)
        for name in directories + files
    }


def assert_no_temporary_files(directory, checkpoints):
    assert set(os.listdir(directory)) == checkpoints
    for name in checkpoints:
        assert sorted(entry[:4] for entry in os.listdir(directory / name)) == ["mani", "part"]


def assert_recovers(directory, name):
    """`directory` held step 10 in last.ckpt when a save of step 20 to `name` was killed."""
    visible = set(os.listdir(directory)) & {"last.ckpt", name}
    assert {entry for entry in os.listdir(directory) if not entry.startswith(".")} == visible
    for entry in list_tree(directory) - visible:
        for pattern in ("last*.ckpt", "*ckpt_*"):
            assert not fnmatch.fnmatch(os.path.basename(entry), pattern)
    assert load_step(directory / "last.ckpt") in ((10, 20) if name == "last.ckpt" else (10,))
    if name != "last.ckpt" and name in visible:
        assert load_step(directory / name) == 20
    libckpt.save(make_state(30, 1), directory / name)
    assert load_step(directory / name) == 30
    assert_no_temporary_files(directory, {"last.ckpt", name})


def save_step_20(path):
    libckpt.save(make_state(20), path)


@pytest.mark.parametrize("name", ["last.ckpt", "last_ckpt_20.ckpt"], ids=["overwrite", "new"])
@pytest.mark.parametrize("change_count", range(1, 8))
def test_killed_save_leaves_complete_checkpoint(tmp_path, name, change_count):
    """The writer is killed after `change_count` observed change_count of the directory."""
    libckpt.save(make_state(10, 1), tmp_path / "last.ckpt")
    seen = list_tree(tmp_path)
    with start_process(save_step_20, tmp_path / name) as writer:
        while change_count and writer.is_alive():
            before, seen = seen, list_tree(tmp_path)
            change_count -= seen != before
    assert writer.exitcode in (0, -signal.SIGKILL)
    assert_recovers(tmp_path, name)


def die_at_byte(limit, path):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    save_step_20(path)


@pytest.mark.parametrize("name", ["last.ckpt", "last_ckpt_20.ckpt"], ids=["overwrite", "new"])
@pytest.mark.parametrize("limit", [0, 8 << 20, 16 << 20])
def test_save_killed_at_byte_limit_publishes_nothing(tmp_path, name, limit):
    libckpt.save(make_state(10, 1), tmp_path / "last.ckpt")
    with start_process(die_at_byte, limit, tmp_path / name) as writer:
        writer.join(60)
    assert writer.exitcode == -signal.SIGXFSZ
    assert [load_step(path) for path in tmp_path.glob("last*.ckpt")] == [10]
    assert_recovers(tmp_path, name)


def save_with_size_limit(limited_rank, limit, path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == limited_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        libckpt.save(make_state(20 + dist.get_rank()), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def assert_failed_cleanly(outcomes, cause, directory):
    for outcome in outcomes:
        assert isinstance(outcome.error, libckpt.FileSystemError), outcome.trace
        for text in (str(directory), "part-", cause):
            assert text in str(outcome.error)
    assert load_step(directory / "old") == 10
    assert_no_temporary_files(directory, {"old"})


@pytest.mark.parametrize("name", ["old", "new"])
@pytest.mark.parametrize(("size", "limited_rank"), [(1, 0), (2, 0), (2, 1)])
def test_failed_write_reports_file_and_cause_on_all_ranks(
    ranks, tmp_path, name, size, limited_rank
):
    libckpt.save(make_state(10, 1), tmp_path / "old")
    outcomes = ranks.try_run(save_with_size_limit, size, limited_rank, 5 << 20, tmp_path / name)
    assert_failed_cleanly(outcomes, "File too large", tmp_path)


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not permitted")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("name", ["old", "new"])
@pytest.mark.parametrize("size", [1, 2])
def test_full_disk_keeps_old_checkpoint_and_frees_space(ranks, small_disk, name, size):
    libckpt.save(make_state(10, 1), small_disk / "old")
    outcomes = ranks.try_run(save_with_size_limit, size, None, None, small_disk / name)
    assert_failed_cleanly(outcomes, "No space left", small_disk)
    libckpt.save(make_state(30, 6), small_disk / name)
    assert load_step(small_disk / name) == 30


@contextmanager
def stop_during_save(path):
    """Yields a process that is stopped in the middle of saving step 20."""

    def is_writing():
        return any(fnmatch.fnmatch(f"/{name}", "*/.*/part-*") for name in list_tree(path.parent))

    existed = path.exists()
    for _ in range(20):
        with start_process(save_step_20, path) as writer:
            while writer.is_alive() and not is_writing():
                time.sleep(0.0002)
            if writer.is_alive():
                os.kill(writer.pid, signal.SIGSTOP)
                time.sleep(0.1)
                if is_writing():
                    yield writer
                    return
        shutil.rmtree(path)
        if existed:
            libckpt.save(make_state(10, 1), path)
    pytest.fail("the writer always finished before it could be stopped")


@pytest.mark.parametrize("overwrite", [True, False])
def test_concurrent_writer_is_rejected_and_first_finishes(path, overwrite):
    if overwrite:
        libckpt.save(make_state(10, 1), path)
    with stop_during_save(path) as writer:
        with pytest.raises(libckpt.BusyError, match=str(path)):
            libckpt.save(make_state(30, 1), path)
        assert load_step(path) == 10 if overwrite else not path.exists()
        os.kill(writer.pid, signal.SIGCONT)
        writer.join(60)
    assert (writer.exitcode, load_step(path)) == (0, 20)


def test_overwritten_open_checkpoint_returns_old_values_or_raises(path):
    libckpt.save(make_state(10, 1), path)
    with libckpt.open(path) as checkpoint:
        libckpt.save(make_state(20, 1), path)
        try:
            assert checkpoint["weights/1"].aminmax() == (11, 11)
        except libckpt.ChangedError as error:
            assert "overwritten" in str(error)


def overwrite_repeatedly(path):
    for step in range(1, 60):
        libckpt.save(make_state(step, 1), path)


def test_reader_during_overwrites_sees_complete_checkpoints(path):
    libckpt.save(make_state(0, 1), path)
    steps = []
    with start_process(overwrite_repeatedly, path) as writer:
        while writer.is_alive():
            try:
                steps.append(load_step(path))
            except libckpt.ChangedError:
                continue
    assert writer.exitcode == 0
    assert steps == sorted(steps)
    assert load_step(path) == 59
