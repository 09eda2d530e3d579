"""Tensors larger than 2 and 4 GiB round-trip, and a large state needs little extra memory."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.rank_pool import run_in_subprocess

import libckpt


@pytest.fixture(autouse=True)
def _remove_checkpoint(path):
    yield
    shutil.rmtree(path, ignore_errors=True)


def check_markers_at_boundaries(boundary, path):
    size = boundary + 4099
    indices = [0, size - 1] + [
        offset + delta for offset in range(2**31, size, 2**31) for delta in (-1, 0, 1)
    ]
    markers = torch.arange(1, len(indices) + 1, dtype=torch.uint8)
    large_tensor = torch.from_numpy(np.zeros(size, np.uint8))  # Untouched pages take no memory.
    large_tensor[indices] = markers
    libckpt.save({"big": large_tensor, "small": torch.arange(5)}, path)

    large_tensor[indices] = 0
    large_tensor[1 :: 2**26] = 255
    state = {"big": large_tensor, "small": torch.zeros(5, dtype=torch.int64)}
    libckpt.restore(state, path)
    assert torch.equal(large_tensor[indices], markers)
    assert np.count_nonzero(large_tensor.numpy()) == len(indices)
    assert torch.equal(state["small"], torch.arange(5))
    with libckpt.open(path) as checkpoint:
        assert checkpoint.info("big").shape == (size,)
        assert torch.equal(checkpoint.slice("big")[boundary - 2 :], large_tensor[boundary - 2 :])


@pytest.mark.parametrize("gibibytes", [2, 4])
def test_tensor_above_32_bit_size_boundary_round_trips(path, gibibytes):
    run_in_subprocess(check_markers_at_boundaries, gibibytes << 30, path, timeout_seconds=300)


def get_peak_rss_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure_extra_memory(case, path):
    """Returns the growth of the peak RSS over a save and a restore of one 600 MB tensor."""
    rows, columns = 15_000, 10_000
    source = torch.ones(columns, rows).t() if case == "strided" else torch.ones(rows, columns)
    if case == "conjugate":
        source = source.view(torch.complex64).conj()
    source[::1000, ::1000] = 3
    target = source
    if case in ("cast", "conjugate"):
        target = torch.ones(source.shape, dtype=torch.bfloat16 if case == "cast" else source.dtype)
    initial_peak = get_peak_rss_bytes()
    libckpt.save({"t": source}, path)
    target[::1000, ::1000] = 0
    libckpt.restore({"t": target}, path, cast=case == "cast")
    assert (target[::1000, ::1000] == 3).all()
    return get_peak_rss_bytes() - initial_peak


@pytest.mark.parametrize("case", ["contiguous", "strided", "cast", "conjugate"])
def test_save_and_restore_extra_host_memory_is_under_256_mb(path, case):
    assert run_in_subprocess(measure_extra_memory, case, path) < 256e6
