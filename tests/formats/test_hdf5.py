"""HDF5 files, compared with h5py."""

import struct

import h5py
import numpy as np
import pytest
import torch
from support.formats import (
    assert_exit_status,
    assert_success,
    make_edge_case_tree,
    make_random_tensor,
    make_tensor_per_dtype,
)
from support.states import assert_same, flip_bit

import libckpt

GRID = np.arange(700 * 900, dtype=np.int32).reshape(700, 900) // 3


def test_save_every_dtype_round_trips(path):
    tensors = make_tensor_per_dtype() | {
        name: make_random_tensor(name, 4) for name in ("complex128", "complex32")
    }
    libckpt.save(tensors, path, format="hdf5")
    assert_same(libckpt.load(path), tensors)


def test_save_groups_ties_and_scalars_are_readable_by_h5py(path):
    numbers = torch.tensor([1.5, -2.0, 0.0])
    dtypes = [torch.float16, torch.float64, torch.complex64, torch.int8, torch.bool]
    state = {str(dtype): numbers.to(dtype) for dtype in dtypes}
    libckpt.save(make_edge_case_tree() | state | {"bf16": numbers.bfloat16()}, path, format="hdf5")
    with h5py.File(path) as file:
        for name, tensor in state.items():
            assert_same(file[name][()], tensor.numpy())
        assert file["bf16"][()].tolist() == numbers.tolist()
        assert file["model/w"] == file["model/tied"]
        assert (file.attrs["step"], file["arguments"].attrs["lr"]) == (7, 0.1)


def test_load_after_h5py_edit_gives_new_values(path):
    libckpt.save({"a": [torch.ones(2)], "step": 1}, path, format="hdf5")
    with h5py.File(path, "r+") as file:
        file["a/0"][0] = 5
        file.attrs["step"] = 2
    assert_same(libckpt.load(path), {"a": [torch.tensor([5.0, 1.0])], "step": 2})
    with h5py.File(path, "r+") as file:
        file["b"] = [1]
    assert list(libckpt.open(path)) == ["a/0", "b"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": ">i4"},
        {"chunks": (64, 50), "dtype": ">i4"},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf"},
        {"scaleoffset": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("file_options", [{}, {"userblock_size": 8192, "libver": "v110"}], ids=str)
def test_load_each_storage_layout_gives_equal_values_and_slices(path, options, file_options):
    with h5py.File(path, "w", **file_options) as file:
        file.create_dataset("g/w", data=GRID, **options)
        file.create_dataset("unwritten", (3,), "f4", fillvalue=7)
    with libckpt.open(path) as c:
        assert_same(c["g/w"].numpy(), GRID)
        assert_same(c.slice("g/w")[60:70, 45:55].numpy(), GRID[60:70, 45:55])
        assert c["unwritten"].tolist() == [7, 7, 7]


def test_load_strings_and_tables_gives_non_tensor_values(path):
    table = np.array([(1, 2.5)], np.dtype([("a", "i2"), ("b", "f8")], align=True))
    with h5py.File(path, "w", track_order=True) as file:
        file["text"], file["texts"], file["table"] = "é", ["a", "b"], table
        file["link"] = h5py.SoftLink("/text")
        file["nowhere"] = h5py.SoftLink("/missing")
    assert_same(libckpt.load(path), {"text": "é", "texts": ["a", "b"], "table": table, "link": "é"})


def test_convert_unsupported_dataset_fails_unless_excluded(ckpt, tmp_path, path):
    with h5py.File(path, "w") as file:
        file["w"] = [1.0]
        file.create_dataset("ragged", (1,), h5py.vlen_dtype("i4"))
    assert isinstance(libckpt.load(path)["ragged"], libckpt.Opaque)
    assert_exit_status(ckpt("convert", path, tmp_path / "out"), 2, '"ragged"')
    assert_success(ckpt("convert", path, tmp_path / "out", "--exclude", "ragged"))


def test_load_fletcher32_mismatch_is_corrupt(ckpt, path):
    with h5py.File(path, "w") as file:
        offset = (
            file.create_dataset("w", data=GRID, fletcher32=True).id.get_chunk_info(3).byte_offset
        )
    flip_bit(path, offset + 9)
    result = ckpt("verify", path)
    assert (result.returncode, "/w" in result.stdout) == (1, True)
    with pytest.raises(libckpt.DamagedError):
        libckpt.load(path)


def add_external_link(file, other):
    file["a"] = h5py.SoftLink("/w")
    file["w"] = h5py.ExternalLink(other, "/secret")


def add_external_storage(file, other):
    file.create_dataset("w", (8,), "u1", external=[(other, 0, 8)])


def add_virtual_dataset(file, other):
    layout = h5py.VirtualLayout((1,), "i8")
    layout[:] = h5py.VirtualSource(other, "secret", (1,))
    file.create_virtual_dataset("w", layout)


@pytest.mark.parametrize("make", [add_external_link, add_external_storage, add_virtual_dataset])
def test_inspect_external_data_is_rejected(ckpt, tmp_path, path, make):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["secret"] = [1]
    with h5py.File(path, "w") as file:
        make(file, str(tmp_path / "other.h5"))
    assert_exit_status(ckpt("inspect", path), 2, '"/w"', "external file")


def add_plugin_filter(file):
    file.create_dataset("w", (8,), "u1", compression=32015, allow_unknown_filter=True)


def add_cycle(file):
    file.create_group("g")["again"] = file


def add_deep_groups(file):
    file.create_group("/".join("g" * 300))


def add_exponential_links(file):
    below = file.create_group(None)
    for _ in range(60):
        above = file.create_group(None)
        above["a"] = above["b"] = below
        below = above
    file["top"] = below


def add_huge_dataset(file):
    file.create_dataset("w", (2**20, 2**20), "f8", chunks=(8, 8))


@pytest.mark.parametrize(
    ("make", "expected_substring"),
    [
        (add_plugin_filter, "plugin"),
        (add_cycle, "itself"),
        (add_deep_groups, "deeper"),
        (add_exponential_links, "limit"),
        (add_huge_dataset, "limit"),
    ],
)
def test_inspect_file_beyond_limit_is_rejected(ckpt, path, make, expected_substring):
    with h5py.File(path, "w") as file:
        make(file)
    assert_exit_status(ckpt("inspect", path), 2, expected_substring)


@pytest.mark.parametrize(("offset", "value"), [(24, 2**32), (24, 2**64 - 16), (144, 0)])
def test_corruption_that_crashes_libhdf5_is_reported(path, offset, value):
    """The modified bytes are in the global heap, which libhdf5 parses with few checks."""
    with h5py.File(path, "w") as file:
        file.attrs["text"] = "x" * 100
    content = bytearray(path.read_bytes())
    struct.pack_into("<Q", content, content.index(b"GCOL") + offset, value)
    path.write_bytes(content)
    with pytest.raises(libckpt.DamagedError):
        libckpt.open(path)


@pytest.mark.parametrize(
    "options",
    [
        {"scaleoffset": 0},
        {"scaleoffset": 0, "shuffle": True},
        {"shuffle": True, "fletcher32": True},
    ],
    ids=str,
)
def test_load_lzf_after_other_filters_equals_h5py(path, options):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=GRID // 100, compression="lzf", **options)
        expected = file["w"][()]
    assert_same(libckpt.load(path)["w"].numpy(), expected)


def test_load_lzf_over_strings_equals_h5py(path):
    names = [f"layer {index}" for index in range(1000)]
    with h5py.File(path, "w") as file:
        file.create_dataset("names", data=names, dtype=h5py.string_dtype(), compression="lzf")
    assert libckpt.load(path) == {"names": names}


def test_load_lzf_chunk_of_wrong_size_is_corrupt(path):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("w", (100,), "u1", chunks=(100,), compression="lzf")
        dataset.id.write_direct_chunk((0,), b"\x02abc")
    with pytest.raises(libckpt.DamagedError, match="/w"):
        libckpt.load(path)


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_load_newest_file_format_is_exact_or_named(path, compression):
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("w", data=GRID, compression=compression)
    try:
        assert_same(libckpt.load(path)["w"].numpy(), GRID)
    except libckpt.InvalidError as error:  # With a libhdf5 that is older than h5py's.
        assert "newer HDF5 file format" in str(error)
