"""A collective call succeeds or fails on all ranks, and no rank blocks indefinitely."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support.hosts import find_free_port
from support.states import assert_same, corrupt_tensor

import libckpt


def catch_error(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except libckpt.Error as error:
        return error
    return None


def save_in_pairs(path):
    group, _ = dist.new_subgroups(2)
    path = path / str(dist.get_rank() // 2)
    libckpt.save({"rank": dist.get_rank()}, path, group=group)
    state = {"rank": None}
    libckpt.restore(state, path, group=group)
    return state["rank"]


def test_save_and_restore_in_disjoint_groups_are_independent(ranks, path):
    assert ranks.run(save_in_pairs, 4, path) == [0, 1, 2, 3]
    assert [libckpt.load(path / pair)["rank"] for pair in "01"] == [[0, 1], [2, 3]]


def save_in_group_without_rank_0(path):
    return catch_error(libckpt.save, {"step": 1}, path, group=dist.new_group([1, 2]))


def test_save_on_rank_outside_group_raises(ranks, path):
    non_member, *members = ranks.run(save_in_group_without_rank_0, 3, path)
    assert isinstance(non_member, libckpt.InvalidError)
    assert members == [None, None]
    assert libckpt.load(path) == {"step": 1}


def make_local_calls_on_rank_1(path):
    if dist.get_rank() == 0:
        return None
    state = {"step": 0}
    libckpt.save({"step": 5}, path, local=True)
    libckpt.restore(state, path, local=True)
    return state, libckpt.load(path)


def test_local_calls_and_load_involve_no_other_rank(ranks, path):
    assert ranks.run(make_local_calls_on_rank_1, 2, path)[1] == ({"step": 5}, {"step": 5})


def save_without_ranks(absent_ranks, path, timeout):
    start = time.monotonic()
    if dist.get_rank() in absent_ranks:
        return None
    return catch_error(libckpt.save, {"step": 1}, path, timeout=timeout), time.monotonic() - start


@pytest.mark.parametrize(
    ("world_size", "absent_ranks", "expected_text"),
    [(2, [1], "rank 1"), (2, [0], "rank 0"), (4, [1, 3], "ranks 1, 3")],
)
def test_save_timeout_reports_missing_ranks(ranks, path, world_size, absent_ranks, expected_text):
    for error, seconds in filter(
        None, ranks.run(save_without_ranks, world_size, absent_ranks, path, 1)
    ):
        assert isinstance(error, libckpt.DeadlineError)
        assert f"{expected_text} never arrived" in str(error).replace(" and ", ", ")
        assert 1 <= seconds < 10
    assert list(path.parent.iterdir()) == []


def save_with_timeout_variable(path):
    os.environ["LIBCKPT_TIMEOUT"] = "0.3"
    return save_without_ranks([1], path, None)


def test_save_timeout_is_read_from_environment(ranks, path):
    error, _ = ranks.run(save_with_timeout_variable, 2, path)[0]
    assert isinstance(error, libckpt.DeadlineError)
    assert "0.3 s" in str(error)


def save_with_late_rank(late_rank, path, next_path):
    if dist.get_rank() == late_rank:
        dist.barrier()
    error = catch_error(
        libckpt.save, {"step": 1}, path, timeout=30 if dist.get_rank() == late_rank else 0.3
    )
    if dist.get_rank() != late_rank:
        dist.barrier()
    libckpt.save({"step": 2}, next_path, timeout=30)
    return error


@pytest.mark.parametrize("late_rank", [0, 1])
@pytest.mark.parametrize("next_name", ["checkpoint", "next"])
def test_save_late_rank_fails_and_does_not_join_next_call(ranks, path, late_rank, next_name):
    errors = ranks.run(save_with_late_rank, 2, late_rank, path, path.with_name(next_name))
    assert [type(error) for error in errors] == [libckpt.DeadlineError] * 2
    assert [entry.name for entry in path.parent.iterdir()] == [next_name]
    assert_same(libckpt.load(path.with_name(next_name)), {"step": 2})


def skip_one_save(path):
    save_without_ranks([1], path / "1", 0.3)
    dist.barrier()
    libckpt.save({"step": 2}, path / "2", timeout=20)


def test_save_after_skipped_save_succeeds(ranks, path):
    ranks.run(skip_one_save, 2, path)
    assert os.listdir(path) == ["2"]
    assert_same(libckpt.load(path / "2"), {"step": 2})


class ExitsWhenSaved:
    def __reduce__(self):
        os._exit(1)


def exit_during_save(path):
    libckpt.save({"v": ExitsWhenSaved() if dist.get_rank() == 1 else 2}, path, timeout=1)


def test_save_rank_exit_names_rank_and_keeps_previous_checkpoint(ranks, path):
    libckpt.save({"v": 1}, path)
    rank_0_outcome, _ = ranks.try_run(exit_during_save, 2, path)
    assert isinstance(rank_0_outcome.error, libckpt.DeadlineError)
    assert "rank 1" in str(rank_0_outcome.error)
    assert libckpt.load(path) == {"v": 1}


def fail_on_one_rank(failing_rank, path):
    state = {"lock": threading.Lock() if dist.get_rank() == failing_rank else None}
    error = catch_error(libckpt.save, state, path)
    is_committed = path.exists()
    libckpt.save({"step": 2}, path)
    return error, is_committed


@pytest.mark.parametrize("failing_rank", [0, 2])
def test_save_error_on_one_rank_raises_on_all_and_next_save_succeeds(ranks, path, failing_rank):
    for rank, (error, is_committed) in enumerate(
        ranks.run(fail_on_one_rank, 3, failing_rank, path)
    ):
        assert isinstance(error, libckpt.InvalidError)
        assert '"lock"' in str(error)
        assert rank == failing_rank or f"rank {failing_rank}" in str(error)
        assert not is_committed
    assert libckpt.load(path) == {"step": 2}


def save_invalid_path_on_rank_1(path):
    return catch_error(libckpt.save, {"step": 1}, None if dist.get_rank() else path, timeout=2)


def test_save_invalid_argument_on_one_rank_raises_on_all(ranks, path):
    errors = ranks.run(save_invalid_path_on_rank_1, 2, path)
    assert [type(error) for error in errors] == [libckpt.InvalidError] * 2


def save_to_per_rank_path(path):
    return catch_error(libckpt.save, {"step": 1}, path / f"of-{dist.get_rank()}")


def test_save_different_paths_raises_mismatch(ranks, path):
    for error in ranks.run(save_to_per_rank_path, 2, path):
        assert isinstance(error, libckpt.MismatchError)
        assert "of-0" in str(error)
        assert "of-1" in str(error)
    assert not path.exists()


def save_to_equivalent_path(path):
    libckpt.save({"step": 1}, [path, os.path.relpath(path), f"{path}/"][dist.get_rank()])


def test_save_equivalent_paths_succeeds(ranks, path):
    ranks.run(save_to_equivalent_path, 3, path)
    assert libckpt.load(path) == {"step": 1}


def save_or_restore(path):
    state = {"step": 2}
    return catch_error([libckpt.save, libckpt.restore][dist.get_rank()], state, path), state


def test_different_operations_raise_mismatch(ranks, path):
    libckpt.save({"step": 1}, path)
    for error, state in ranks.run(save_or_restore, 2, path):
        assert isinstance(error, libckpt.MismatchError)
        assert "restore" in str(error)
        assert state == {"step": 2}
    assert libckpt.load(path) == {"step": 1}


def restore_with_shape_mismatch(failing_rank, path):
    state = {
        "step": 0,
        "a": torch.zeros(2),
        "b": torch.zeros(3 if dist.get_rank() == failing_rank else 2),
    }
    return catch_error(libckpt.restore, state, path), state["step"], state["a"].tolist()


@pytest.mark.parametrize("failing_rank", [0, 2])
def test_restore_mismatch_on_one_rank_modifies_no_rank(ranks, path, failing_rank):
    libckpt.save({"step": 1, "a": torch.ones(2), "b": torch.ones(2)}, path)
    for error, *values in ranks.run(restore_with_shape_mismatch, 3, failing_rank, path):
        assert isinstance(error, libckpt.MismatchError)
        assert '"b"' in str(error)
        assert values == [0, [0, 0]]


def call_with_per_rank_tensor(operation, path):
    return catch_error(operation, {"per_rank": torch.arange(9.0) + 100 * dist.get_rank()}, path)


def test_restore_corruption_on_one_rank_raises_on_all(ranks, path):
    ranks.run(call_with_per_rank_tensor, 2, libckpt.save, path)
    part = corrupt_tensor(path, torch.arange(9.0) + 100)
    for error in ranks.run(call_with_per_rank_tensor, 2, libckpt.restore, path):
        assert isinstance(error, libckpt.DamagedError)
        assert part.name in str(error)


def count_store_keys(path):
    counts = []
    for _ in range(2):
        for _ in range(5):
            libckpt.save({"rank": dist.get_rank()}, path)
            libckpt.restore({"rank": None}, path)
        dist.barrier()
        counts.append(dist.distributed_c10d._get_default_store().num_keys())
        dist.barrier()
    return counts


def test_repeated_calls_do_not_accumulate_store_keys(ranks, path):
    first, second = ranks.run(count_store_keys, 3, path)[0]
    assert second == first


TORCHRUN_JOB = """
import sys, torch, torch.distributed as dist, libckpt

dist.init_process_group("gloo")
libckpt.save({"per_rank": torch.tensor(dist.get_rank() + 1)}, sys.argv[1])
state = {"per_rank": torch.tensor(0)}
libckpt.restore(state, sys.argv[1])
libckpt.save({"doubled": 2 * state["per_rank"].item()}, sys.argv[1])
dist.destroy_process_group()
"""


def test_save_and_restore_under_torchrun_succeed(path, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(TORCHRUN_JOB)
    port = find_free_port()
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, script, path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "LIBCKPT_TIMEOUT": "60"},
        check=True,
        timeout=180,
    )
    assert_same(libckpt.load(path), {"doubled": libckpt.ByRank([2, 4])})
