"""Each rank reads only the bytes that it needs, and bytes that several ranks need are read once."""

import os
import re
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor

import libckpt

SHAPE = (4096, 2048)
TENSOR_BYTES = 4 * 4096 * 2048


def make_full_tensor():
    return torch.arange(TENSOR_BYTES // 4, dtype=torch.int32).reshape(SHAPE)


def make_local_shard(tensor, layout):
    """For layout "halves", ranks 0 and 2 have the same rows, as do ranks 1 and 3."""
    if layout == "replicas":
        return tensor
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if layout == "halves":
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2))
        placements = [dist.tensor.Replicate(), dist.tensor.Shard(0)]
        return dist.tensor.distribute_tensor(tensor, mesh, placements)
    dim = ["rows", "columns"].index(layout)
    offset = [0, 0]
    offset[dim] = rank * SHAPE[dim] // world_size
    return libckpt.Shard(tensor.chunk(world_size, dim)[rank].clone(), SHAPE, offset)


def get_local_tensor(shard):
    return (
        shard.tensor if isinstance(shard, libckpt.Shard) else getattr(shard, "_local_tensor", shard)
    )


def save_rows(path):
    libckpt.save({"w": make_local_shard(make_full_tensor(), "rows")}, path)


def read_io_counter(name):
    return int(re.findall(rf"{name}: (\d+)", Path("/proc/self/io").read_text())[0])


def restore_and_count_bytes(layout, path, counter, share_reads):
    state = {"w": make_local_shard(torch.zeros(SHAPE, dtype=torch.int32), layout)}
    initial_count = read_io_counter(counter)
    libckpt.restore(state, path, share_reads=share_reads)
    count = read_io_counter(counter) - initial_count
    assert torch.equal(
        get_local_tensor(state["w"]), get_local_tensor(make_local_shard(make_full_tensor(), layout))
    )
    return count


@pytest.mark.parametrize("layout", ["rows", "columns", "replicas", "halves"])
def test_restore_reads_each_byte_from_disk_once(ranks, path, layout):
    ranks.run(save_rows, 2, path)
    for part in path.iterdir():
        with part.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    assert (
        sum(ranks.run(restore_and_count_bytes, 4, layout, path, "read_bytes", None))
        <= 1.1 * TENSOR_BYTES
    )


@pytest.mark.parametrize("layout", ["rows", "columns", "replicas", "halves"])
def test_restore_shared_reads_requests_each_byte_once(ranks, path, layout):
    ranks.run(save_rows, 2, path)

    counts = ranks.run(restore_and_count_bytes, 4, layout, path, "rchar", True)

    assert TENSOR_BYTES <= sum(counts) <= 1.1 * TENSOR_BYTES
    assert max(counts) <= 1.3 * TENSOR_BYTES / 4


def restore_then_all_reduce(path):
    with pytest.raises(libckpt.DamagedError, match=r'"w".*partly overwritten'):
        libckpt.restore({"w": torch.zeros(SHAPE, dtype=torch.int32)}, path, share_reads=True)
    dist.all_reduce(total := torch.ones(1))
    return total.item()


def test_restore_shared_reads_error_on_one_rank_raises_on_all(ranks, path):
    ranks.run(save_rows, 2, path)
    with max(path.glob("part-*")).open("r+b") as part:
        part.seek(TENSOR_BYTES // 4)
        part.write(b"corrupt")

    assert ranks.run(restore_then_all_reduce, 3, path, timeout_seconds=20) == [3, 3, 3]


def signal_rank_1_during_exchange(path, signal_number):
    if dist.get_rank() == 1:
        dist.batch_isend_irecv = lambda operations: os.kill(os.getpid(), signal_number)
    libckpt.restore({"w": torch.zeros(SHAPE, dtype=torch.int32)}, path, share_reads=True, timeout=1)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_restore_shared_reads_lost_rank_is_named(ranks, path, signal_number):
    ranks.run(save_rows, 2, path)

    rank_0_outcome, _ = ranks.try_run(
        signal_rank_1_during_exchange, 2, path, signal_number, timeout_seconds=5
    )

    assert isinstance(rank_0_outcome.error, libckpt.RankLostError), rank_0_outcome.trace
    assert "rank 1" in str(rank_0_outcome.error)
