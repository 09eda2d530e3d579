"""DDP and FSDP2 over NCCL. The ranks share a GPU where the machine has too few."""

import ctypes
import itertools
import subprocess
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.gpu_training import assert_tensors_equal, copy_tensors, make_state, train_steps
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import libckpt

WRAPPERS = {"fsdp": fully_shard, "ddp": DistributedDataParallel}


def make_distributed_state(layout, seed):
    state = make_state(2047, seed, WRAPPERS[layout], fused=True)
    torch.manual_seed(dist.get_rank())
    return state


def save_and_resume(directory):
    for layout, options in zip(WRAPPERS, [{"overlap": True}, {"snapshot": "device"}], strict=True):
        state = make_distributed_state(layout, seed=0)
        train_steps(state, 2)
        torch.save(copy_tensors(state), directory / f"{layout}-{dist.get_rank()}.pt")
        pending = libckpt.save_async(state, directory / layout, timeout=30, **options)
        train_steps(state, 2)
        pending.result()

        resumed = make_distributed_state(layout, seed=1)
        libckpt.restore(resumed, directory / layout, timeout=30)
        train_steps(resumed, 2)
        assert_tensors_equal(resumed, copy_tensors(state))


def restore_into_each_layout(directory):
    for saved, layout, share_reads in itertools.product(WRAPPERS, WRAPPERS, (None, True)):
        state = make_distributed_state(layout, seed=1)
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as send:
            libckpt.restore(state, directory / saved, share_reads=share_reads, timeout=30)
        assert_tensors_equal(state, torch.load(directory / f"{saved}-0.pt"))
        if layout == "ddp":  # On one host, the ranks share the page cache by default.
            assert send.called == bool(share_reads)


def test_nccl_ranks_resume_exactly_at_any_rank_count(run_job, tmp_path):
    run_job(save_and_resume, tmp_path, world_size=2, backend="nccl", real_gpus=True)
    run_job(restore_into_each_layout, tmp_path, world_size=3, backend="nccl", real_gpus=True)


def replace_boot_id(directory):
    """libckpt identifies a host by its boot id. The mount is private to this process."""
    new_mount_namespace, path = 0x20000, directory / f"boot-id-{dist.get_rank()}"
    path.write_text(path.name)
    assert ctypes.CDLL(None).unshare(new_mount_namespace) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", path, "/proc/sys/kernel/random/boot_id"], check=True)


def restore_on_separate_hosts(directory):
    replace_boot_id(directory)
    expected = torch.arange(20_000_000, device="cuda")
    libckpt.save({"x": expected}, directory / "checkpoint", timeout=30)
    for share_reads in (None, False):
        target = torch.zeros_like(expected)
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as send:
            libckpt.restore({"x": target}, directory / "checkpoint", share_reads=share_reads)
        assert torch.equal(target, expected)
        assert send.called == (share_reads is None)


def test_restore_across_hosts_forwards_replicas_over_nccl_by_default(run_job, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode != 0:
        pytest.skip("needs permission to create a mount namespace")
    run_job(restore_on_separate_hosts, tmp_path, world_size=2, backend="nccl", real_gpus=True)
