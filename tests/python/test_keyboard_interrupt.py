"""SIGINT interrupts a save or a restore, both during I/O and while it waits for other ranks."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support.rank_pool import run_in_subprocess

import libckpt


def interrupt_when(condition):
    def poll_and_interrupt():
        while not condition():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=poll_and_interrupt, daemon=True).start()


def interrupt_save(path, is_background):
    libckpt.save({"old": 1}, path)
    huge_state = {"t": torch.zeros(1).expand(1 << 36)}  # Compresses to almost nothing.
    interrupt_when(lambda: any(path.glob(".*/**/part-*")))
    with pytest.raises(KeyboardInterrupt):
        if is_background:
            libckpt.save_async(huge_state, path, compress=True, max_snapshot_bytes=0)
        else:
            libckpt.save(huge_state, path, compress=True)
    assert libckpt.load(path) == {"old": 1}
    libckpt.save({"new": 1}, path)


@pytest.mark.parametrize("is_background", [False, True])
def test_save_interrupted_keeps_previous_checkpoint(path, is_background):
    run_in_subprocess(interrupt_save, path, is_background, timeout_seconds=60)
    assert len(list(path.iterdir())) == 1


def interrupt_restore(path):
    size = 1 << 29
    libckpt.save({"t": torch.ones(1, dtype=torch.uint8).expand(size)}, path, compress=True)
    target = torch.zeros(2 * size, dtype=torch.uint8)[::2]  # A strided target is slow to restore.
    interrupt_when(lambda: target[0] == 1)
    with pytest.raises(KeyboardInterrupt):
        libckpt.restore({"t": target}, path)
    return int(target[:: 1 << 19].sum()), size >> 19


def test_restore_interrupted_stops_before_completion(path):
    restored_block_count, block_count = run_in_subprocess(interrupt_restore, path)
    assert 0 < restored_block_count < block_count


def interrupt_wait(path):
    if dist.get_rank() == 0:
        start = time.monotonic()
        interrupt_when(lambda: time.monotonic() > start + 0.2)
        with pytest.raises(KeyboardInterrupt):
            libckpt.save({}, path)
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(libckpt.RankLostError, match="rank 0 failed: KeyboardInterrupt"):
            libckpt.save({}, path)


def test_save_interrupted_while_waiting_fails_other_ranks(ranks, path):
    ranks.run(interrupt_wait, 2, path)
    assert not path.exists()
