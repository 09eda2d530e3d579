"""`RankPool` reports each rank's outcome, and recovers after a rank exits or hangs."""

import os
import time

import pytest
import torch
import torch.distributed as dist


def all_reduce_ranks():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return dist.get_rank(), total.item()


def fail_on_rank_1(failure_mode):
    dist.barrier()
    if dist.get_rank() == 1:
        {"raise": lambda: 1 / 0, "exit": lambda: os._exit(1), "hang": lambda: time.sleep(60)}[
            failure_mode
        ]()


def test_run_creates_group_of_requested_size(ranks):
    for world_size in (4, 1, 3):
        assert ranks.run(all_reduce_ranks, world_size) == [
            (r, world_size * (world_size + 1) // 2) for r in range(world_size)
        ]


def test_run_error_on_one_rank_fails_test(ranks):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 1: .*ZeroDivisionError"):
        ranks.run(fail_on_rank_1, 2, "raise")


@pytest.mark.parametrize(
    ("failure_mode", "error"),
    [("raise", ZeroDivisionError), ("exit", ChildProcessError), ("hang", TimeoutError)],
)
def test_pool_after_rank_failure_is_reusable(ranks, failure_mode, error):
    outcomes = ranks.try_run(
        fail_on_rank_1, 2, failure_mode, timeout_seconds=1 if failure_mode == "hang" else 60
    )
    assert type(outcomes[1].error) is error
    assert ranks.run(all_reduce_ranks, 2) == [(0, 3), (1, 3)]
