"""Behavior common to all formats that libckpt writes."""

import os
import random
import shutil
import struct
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.formats import (
    FORMATS,
    assert_exit_status,
    assert_success,
    encode_safetensors,
    list_file_names,
    make_edge_case_tree,
    measure_peak_rss_kb,
)
from support.states import assert_same, make_training_state, take_state_snapshot, train_model
from torch import nn

import libckpt

# A LibTorch archive stores modules, so it cannot represent every tree.
GENERAL_FORMATS = [format for format in FORMATS if format != "libtorch"]


@pytest.fixture
def convert_round_trip(ckpt, tmp_path):
    """Converts a checkpoint to a format and back to the native one. Returns both paths."""

    def convert(path, format):
        out, round_tripped = tmp_path / "out", tmp_path / "back"
        assert_success(ckpt("convert", path, out, "--to", format))
        assert_success(ckpt("convert", out, round_tripped))
        return out, round_tripped

    return convert


@pytest.mark.parametrize("format", ["ckpt", "safetensors", "hdf5"])
@pytest.mark.parametrize(
    "state",
    [make_edge_case_tree(), torch.ones(2), [torch.ones(1), 2], {}, 5],
    ids=lambda s: type(s).__name__,
)
def test_convert_round_trip_is_exact(convert_round_trip, tmp_path, path, format, state):
    libckpt.save(state, path)
    libckpt.save(state, tmp_path / "direct", format=format)
    for result in (*convert_round_trip(path, format), tmp_path / "direct"):
        assert_same(libckpt.load(result), state)


def make_tied_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("format", FORMATS)
def test_convert_tied_weight_stays_tied(convert_round_trip, path, format):
    libckpt.save({"model": make_tied_model(0)}, path)
    for result in convert_round_trip(path, format):
        target = make_tied_model(1)
        libckpt.restore({"model": target}, result)
        assert target[1].weight is target[0].weight
        assert_same(target.state_dict(), make_tied_model(0).state_dict())
        loaded = libckpt.load(result)["model"]
        assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()


@pytest.mark.parametrize("format", FORMATS)
def test_write_noncontiguous_tensor_keeps_element_order(path, format):
    grid = torch.arange(1200.0 * 1000).reshape(1200, 1000)
    state = {
        "transposed": grid[:3, :5].t(),
        "large": grid.t(),
        "rows": grid[::2],
        "kernel": grid[0, :120].reshape(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "fortran": np.asfortranarray(grid[:4, :6].numpy()),
    }
    libckpt.save(state, path, format=format)
    loaded = libckpt.load(path)
    for name, value in state.items():
        assert torch.equal(torch.as_tensor(loaded[name]), torch.as_tensor(value)), name


def draw_random_numbers():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("format", GENERAL_FORMATS)
def test_restore_training_and_rng_states_resumes_exactly(
    convert_round_trip, tmp_path, path, format
):
    state = make_training_state(steps=3) | {"rng": libckpt.RNG()}
    libckpt.save(state, path)
    libckpt.save(state, tmp_path / "direct", format=format)
    expected = draw_random_numbers()
    train_model(state["model"], state["optim"], [3])
    for result in (*convert_round_trip(path, format), tmp_path / "direct"):
        target = make_training_state(seed=1) | {"rng": libckpt.RNG()}
        libckpt.restore(target, result)
        assert (draw_random_numbers(), target["step"]) == (expected, 3)
        train_model(target["model"], target["optim"], [3])
        assert_same(take_state_snapshot(target), take_state_snapshot(state))


def make_rank_state(offset=0):
    rank = dist.get_rank()
    rows = torch.arange(3.0) + 3 * rank + offset
    local_values = {"position": 10 * rank + offset, "seen": torch.full((2,), rank + offset)}
    return {"w": libckpt.Shard(rows, (6,), (3 * rank,)), "own": libckpt.PerRank(local_values)}, rows


def save_and_restore(path, format):
    libckpt.save(make_rank_state()[0], path, format=format)
    state, rows = make_rank_state(offset=5)
    libckpt.restore(state, path)
    assert_same(rows, make_rank_state()[1])
    assert_same(state["own"].value, make_rank_state()[0]["own"].value)


@pytest.mark.parametrize("format", GENERAL_FORMATS)
def test_save_shards_and_per_rank_values_round_trips(ranks, tmp_path, path, format):
    ranks.run(save_and_restore, 2, path, format)
    assert libckpt.load(path)["w"].tolist() == list(range(6))
    assert list_file_names(tmp_path) == [path.name]


def save_expecting_error(path):
    with pytest.raises(libckpt.InvalidError, match="complex128"):
        libckpt.save({"z": torch.ones(1, dtype=torch.complex128)}, path, format="safetensors")
    with pytest.raises(libckpt.MismatchError, match="different formats"):
        libckpt.save({}, path, format=["hdf5", "safetensors"][dist.get_rank()])


def test_save_failed_conversion_raises_on_all_ranks_and_leaves_no_files(ranks, tmp_path, path):
    ranks.run(save_expecting_error, 2, path)
    assert list_file_names(tmp_path) == []


@pytest.mark.parametrize("old", FORMATS)
def test_save_over_any_format_replaces_only_what_the_rule_allows(tmp_path, old):
    for new in FORMATS:
        path = tmp_path / new / "checkpoint"
        libckpt.save({"w": torch.zeros(1)}, path, format=old)
        is_replaceable = old in (new, "ckpt", "dcp", "torch", "libtorch")
        with nullcontext() if is_replaceable else pytest.raises(libckpt.InvalidError, match=old):
            libckpt.save({"w": torch.ones(1)}, path, format=new)
        assert libckpt.load(path)["w"].item() == is_replaceable
        assert list_file_names(path.parent) == [path.name]


@pytest.mark.parametrize("format", FORMATS)
def test_save_over_non_checkpoint_is_rejected(tmp_path, format):
    (tmp_path / "user_file").write_text("mine")
    libckpt.save({}, tmp_path / "model.safetensors", format="safetensors")
    for existing_path in (tmp_path, tmp_path / "user_file"):
        with pytest.raises(libckpt.InvalidError, match="checkpoint"):
            libckpt.save({"w": torch.ones(1)}, existing_path, format=format)
    assert list_file_names(tmp_path) == ["model.safetensors", "user_file"]
    assert (tmp_path / "user_file").read_text() == "mine"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.99])
def test_read_truncated_file_is_corrupt(ckpt, path, format, fraction):
    libckpt.save({"w": torch.ones(5000)}, path, format=format)
    file = max(path.iterdir(), key=os.path.getsize) if path.is_dir() else path
    os.truncate(file, int(fraction * file.stat().st_size))
    result = ckpt("verify", path)
    assert result.returncode == 1
    assert "truncated" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("content", "status", "expected_substring"),
    [
        (b"", 1, "empty"),
        (bytes(9000), 1, "zeros"),
        (b"\x40\0\0", 1, "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\r\nsize 1\r\n", 2, "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><title>404</title>", 2, "HTML"),
        (b"Entry not found\n", 2, "Entry not found"),
        (b"\x1f\x8b" + bytes(30), 2, "gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inspect_non_checkpoint_file_names_its_type(
    ckpt, tmp_path, content, status, expected_substring
):
    path = tmp_path / "model.safetensors"
    path.write_bytes(content)
    for given in (path, tmp_path):
        assert_exit_status(ckpt("inspect", given), status, str(path), expected_substring)


def test_manager_directory_resolves_to_latest_step(path):
    with libckpt.Manager(path) as manager:
        for step in (9, 10):
            manager.save(step, {"step": step})
    assert libckpt.load(path) == {"step": 10}


SIZES = {"two": 2**31 + 4099, "four": 2**32 + 4099}


def get_marker_indices(size):
    return [0, size - 1] + [b + d for b in range(2**31, size, 2**31) for d in (-1, 0, 1)]


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """A sparse file with marker bytes in two large tensors, each followed by a small one."""
    header, end, markers = {}, 0, []
    for name, size in SIZES.items():
        for key, length, indices in (
            (name, size, get_marker_indices(size)),
            (f"after_{name}", 1, [0]),
        ):
            header[key] = {"dtype": "U8", "shape": [length], "data_offsets": [end, end + length]}
            markers += [(end + index, i + 1) for i, index in enumerate(indices)]
            end += length
    path = tmp_path_factory.mktemp("large") / "large.safetensors"
    with path.open("wb", buffering=0) as file:
        start = file.write(encode_safetensors(header))
        for offset, marker in markers:
            os.pwrite(file.fileno(), struct.pack("B", marker), start + offset)
    yield path
    path.unlink()


@pytest.mark.parametrize("format", FORMATS)
def test_convert_tensors_over_2_and_4_gib_uses_bounded_memory(large_file, tmp_path, format):
    out = tmp_path / "out"
    try:
        assert measure_peak_rss_kb("convert", large_file, out, "--to", format) < 256_000
        with libckpt.open(out) as c:
            for name, size in SIZES.items():
                found = [c.slice(name)[index].item() for index in get_marker_indices(size)]
                assert found == list(range(1, len(found) + 1))
                assert (c.info(name).shape, c[f"after_{name}"].tolist()) == ((size,), [1])
        if format == "torch":
            upstream = torch.load(out, weights_only=True, mmap=True)
            for name, size in SIZES.items():
                found = upstream[name][get_marker_indices(size)].tolist()
                assert found == list(range(1, len(found) + 1))
                assert (upstream[name].shape, upstream[f"after_{name}"].tolist()) == ((size,), [1])
    finally:
        shutil.rmtree(tmp_path)


def test_save_async_over_other_format_replaces_checkpoint(path):
    libckpt.save({"step": 1}, path, format="torch")
    libckpt.save_async({"step": 2}, path).result()
    assert libckpt.load(path) == {"step": 2}
