"""No flipped bit or truncation yields a wrong value, and `ckpt verify` detects each one."""

import ctypes
import ctypes.util
import os
import struct

import pytest
import torch
import torch.distributed as dist
from support.states import (
    assert_same,
    find_tensor_bytes,
    flip_bit,
    get_manifest_path,
    list_part_files,
)

import libckpt


def make_small_state(rank):
    return {
        "first": torch.arange(11.0, 20.0),
        "nested": {"second": torch.arange(500, 507)},
        "per_rank": torch.arange(5.0) + 1000 * (rank + 1),
        "position": 70 + rank,
        "note": "text",
    }


def save_small_state(path):
    libckpt.save(make_small_state(dist.get_rank()), path)


@pytest.fixture(params=[1, 2], ids=["1 rank", "2 ranks"])
def world_size(request, ranks, path):
    """The number of ranks that have saved a small checkpoint at `path`."""
    ranks.run(save_small_state, request.param, path)
    return request.param


def flip_each_byte(path, stride=1):
    """Flips one bit at a time: in every `stride`th byte and in the last byte of each file."""
    for file in sorted(path.iterdir()):
        length = file.stat().st_size
        for offset in sorted({*range(0, length, stride), length - 1}):
            flip_bit(file, offset, offset % 8)
            yield file, offset
            flip_bit(file, offset, offset % 8)


def resize_each_file(path, stride):
    for file in sorted(path.iterdir()):
        contents = file.read_bytes()
        for length in sorted(
            {*range(0, len(contents), stride), len(contents) - 1, len(contents) + 1}
        ):
            os.truncate(file, length)
            yield file, length
            file.write_bytes(contents)


def test_load_flipped_bit_never_returns_wrong_value(world_size, path):
    expected = libckpt.load(path)
    for file, offset in flip_each_byte(path):
        try:
            loaded = libckpt.load(path)
        except libckpt.DamagedError as error:
            assert file.name in str(error), offset
        else:
            assert file != get_manifest_path(path), offset
            assert_same(loaded, expected, f"{file.name} at {offset}")


def test_load_resized_file_error_names_file(world_size, path):
    for file, _ in resize_each_file(path, 29):
        with pytest.raises(libckpt.DamagedError, match=file.name):
            libckpt.load(path)


def test_verify_flipped_bit_or_resized_file_fails(world_size, path, ckpt):
    for cases in (flip_each_byte(path, 7), resize_each_file(path, 211)):
        for file, offset in cases:
            result = ckpt("verify", path)
            assert result.returncode == 1, (file.name, offset)
            assert file.name in result.stdout + result.stderr, offset
    assert ckpt("verify", path).returncode == 0


def test_load_corrupt_data_error_names_file_and_tensor(world_size, path):
    state = make_small_state(world_size - 1)
    tensors = {"first": state["first"], "nested/second": state["nested"]["second"]}
    for name, tensor in (tensors | {"per_rank": state["per_rank"]}).items():
        part, start = find_tensor_bytes(path, tensor)
        for offset in range(start, start + tensor.nbytes):
            flip_bit(part, offset)
            with pytest.raises(libckpt.DamagedError, match=f'"{name}".*{part.name}'):
                libckpt.load(path)
            flip_bit(part, offset)


def test_restore_corruption_in_any_block_raises(path):
    tensor = torch.arange((5 << 18) + 3, dtype=torch.int32)
    libckpt.save({"big": tensor}, path)
    (part,) = list_part_files(path)
    for offset in [*range(0, tensor.nbytes, 1 << 19), tensor.nbytes - 1]:
        flip_bit(part, offset)
        with pytest.raises(libckpt.DamagedError, match=f'"big".*{part.name}'):
            libckpt.restore({"big": torch.zeros_like(tensor)}, path)
        flip_bit(part, offset)


def test_load_missing_file_error_names_file(world_size, path, tmp_path):
    for file in sorted(path.iterdir()):
        file.rename(tmp_path / "moved")
        with pytest.raises(libckpt.DamagedError, match=f"{file.name}.*missing"):
            libckpt.load(path)
        (tmp_path / "moved").rename(file)


def test_load_part_of_other_checkpoint_raises(path, tmp_path):
    libckpt.save(make_small_state(0), path)
    libckpt.save(make_small_state(1), tmp_path / "other")
    list_part_files(tmp_path / "other")[0].replace(list_part_files(path)[0])
    with pytest.raises(libckpt.DamagedError, match=list_part_files(path)[0].name):
        libckpt.load(path)


def test_save_over_corrupt_checkpoint_succeeds(path):
    libckpt.save(make_small_state(0), path)
    os.truncate(get_manifest_path(path), 10)
    libckpt.save(make_small_state(1), path)
    assert_same(libckpt.load(path), make_small_state(1))
    assert len(list_part_files(path)) == 1


class Digest(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


def compute_xxh3_128(data):
    if not (library := ctypes.util.find_library("xxhash")):
        pytest.skip("libxxhash is not installed as a shared library")
    function = ctypes.CDLL(library).XXH3_128bits
    function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_size_t), Digest
    return bytes(function(data, len(data)))


def test_load_newer_format_version_error_names_version(path, ckpt):
    libckpt.save(make_small_state(0), path)
    frame = get_manifest_path(path).read_bytes()
    assert frame[-16:] == compute_xxh3_128(frame[:-16])
    newer_frame = frame[:8] + struct.pack("<Q", 77) + frame[16:-16]
    get_manifest_path(path).write_bytes(newer_frame + compute_xxh3_128(newer_frame))
    with pytest.raises(libckpt.VersionError, match=r"version 77.*Upgrade"):
        libckpt.load(path)
    result = ckpt("verify", path)
    assert result.returncode == 2
    assert "version 77" in result.stderr
