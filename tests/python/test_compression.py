"""Saves with `compress=True`."""

import pytest
import torch
from support.states import assert_same, flip_bit, list_part_files

import libckpt


def count_stored_bytes(path):
    return sum(part.stat().st_size for part in list_part_files(path))


def make_weights(*shape, dtype=torch.bfloat16):
    return (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype)


@pytest.mark.parametrize(
    ("tensor", "max_ratio"),
    [
        (make_weights(1 << 20), 0.69),
        (make_weights(1 << 20, dtype=torch.float32), 0.85),
        (make_weights(1 << 16, dtype=torch.complex128), 0.6),
        (torch.zeros(1 << 20), 0.01),
        (torch.arange(1 << 18), 0.3),
        (torch.ones(1000, 1000, dtype=torch.bool).tril(), 0.15),
        (torch.randint(256, (1 << 20,), dtype=torch.uint8), 1.01),
    ],
)
def test_compress_any_dtype_reduces_size_and_round_trips(path, ckpt, tensor, max_ratio):
    libckpt.save({"t": tensor, "small": tensor[:3].clone()}, path, compress=True)
    assert count_stored_bytes(path) <= max_ratio * tensor.nbytes
    assert_same(libckpt.load(path), {"t": tensor, "small": tensor[:3]})
    assert ckpt("verify", path).returncode == 0


def test_compressed_tensor_strided_target_and_slice_are_exact(path):
    tensor = make_weights(1500, 700)
    libckpt.save({"t": tensor}, path, compress=True)
    target = {"t": torch.zeros(700, 1500, dtype=tensor.dtype).t()}
    libckpt.restore(target, path)
    assert_same(target["t"], tensor)
    with libckpt.open(path) as checkpoint:
        assert_same(checkpoint.slice("t")[300:900, 5:50], tensor[300:900, 5:50])


def test_compressed_slice_reads_only_overlapping_blocks(path):
    tensor = make_weights(1500, 700)
    libckpt.save({"t": tensor}, path, compress=True)
    flip_bit(list_part_files(path)[0], 1000)
    with libckpt.open(path) as checkpoint:
        assert_same(checkpoint.slice("t")[1000:], tensor[1000:])
        with pytest.raises(libckpt.DamagedError, match='"t"'):
            checkpoint.slice("t")[:1]
