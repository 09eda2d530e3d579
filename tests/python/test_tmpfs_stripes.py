"""On tmpfs, a rank stripes a large state across several part files."""

import tempfile
from pathlib import Path

import pytest
import torch

import libckpt


@pytest.fixture
def directory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


def make_state():
    generator = torch.Generator().manual_seed(0)
    sizes = [9_000_001, 5, 4_000_000, 700]  # 52 MB, which a container's /dev/shm can hold.
    return {str(size): torch.rand(size, generator=generator) for size in sizes}


@pytest.mark.parametrize("compress", [False, True])
def test_save_on_tmpfs_uses_several_parts_and_restores_exactly(directory, ckpt, compress):
    state = make_state()
    libckpt.save(state, directory, compress=compress)
    assert len(list(directory.glob("part-*"))) == 3
    assert ckpt("verify", directory).returncode == 0
    torch.testing.assert_close(libckpt.load(directory), state, rtol=0, atol=0)


def test_reuse_on_tmpfs_links_every_stripe(directory):
    state = make_state()
    with libckpt.Manager(directory, reuse=True) as manager:
        manager.save(1, state)
        state["700"] += 1
        manager.save(2, state)
    link_counts = [file.stat().st_nlink for file in manager.path(2).glob("part-*")]
    assert link_counts.count(2) == 3
    torch.testing.assert_close(libckpt.load(manager.path(2)), state, rtol=0, atol=0)
