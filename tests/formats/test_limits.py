"""Writers enforce their readers' limits, and oversized input is rejected before it is allocated."""

import resource
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import h5py
import pytest
import torch
from support.formats import FORMATS, encode_safetensors
from support.torch_files import write_pickle_archive

import libckpt


@contextmanager
def limit_address_space(additional_bytes):
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + additional_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def assert_rejected_in_small_memory(path, status, expected_substring):
    """Runs `ckpt inspect` with 600 MB of address space."""
    command = ["prlimit", "--as=600000000", Path(sys.executable).with_name("ckpt"), "inspect", path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    assert expected_substring in result.stderr


def make_nested_dicts(depth):
    state = torch.ones(1)
    for _ in range(depth):
        state = {"k": state}
    return state


def get_innermost_value(state, depth):
    for _ in range(depth):
        state = state["k"]
    return state


@pytest.mark.parametrize("format", FORMATS)
def test_save_maximum_depth_is_readable(path, format):
    libckpt.save(make_nested_dicts(256), path, format=format)
    assert get_innermost_value(libckpt.load(path), 256).tolist() == [1]


def test_save_dcp_name_beyond_limit_is_rejected(path):
    with pytest.raises(libckpt.InvalidError, match="5000 bytes, and the limit for DCP is 4096"):
        libckpt.save({"x" * 5000: torch.ones(1)}, path, format="dcp")
    assert not path.exists()


@pytest.mark.parametrize(
    ("value_count", "expected_substring"),
    [(4_000_000, "ulimit -v"), (2**25, "limit of 33554432 values")],
)
def test_inspect_pickle_with_too_many_values_names_limit(path, value_count, expected_substring):
    write_pickle_archive(path, b"(" + b"N" * value_count + b"l.")
    assert_rejected_in_small_memory(path, 2, expected_substring)


@pytest.mark.parametrize(
    ("header", "expected_substring"),
    [
        (lambda: b'{"w":{"shape":[' + b"1," * 17_000_000 + b"1]}}", "limit of 1024 items"),
        (lambda: b"{" + b'"":0,' * 8_100_000 + b'"":0}', "limit of 16000000 values"),
        (lambda: b"{" + b'"":0,' * 2_000_000 + b'"":0}', "ulimit -v"),
    ],
    ids=["long array", "value limit", "memory limit"],
)
def test_inspect_oversized_safetensors_header_names_limit(path, header, expected_substring):
    path.write_bytes(encode_safetensors(header()))
    assert_rejected_in_small_memory(path, 2, expected_substring)


@pytest.mark.parametrize("is_attribute", [False, True], ids=["dataset", "attribute"])
@pytest.mark.parametrize("declared_length", [500_000_000, 2**31 - 1])
def test_inspect_hdf5_string_with_corrupt_length_names_limit(path, is_attribute, declared_length):
    with h5py.File(path, "w") as file:
        (file.attrs if is_attribute else file)["text"] = "x" * 1234
    content = path.read_bytes()
    descriptor = struct.pack("<IQ", 1234, content.index(b"GCOL"))
    assert content.count(descriptor) == 1
    path.write_bytes(
        content.replace(descriptor, struct.pack("<I", declared_length) + descriptor[4:])
    )
    assert_rejected_in_small_memory(path, 1, f"declares {declared_length} bytes, and the limit")


def test_load_unwritten_hdf5_strings_gives_fill_value(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("text", (2,), h5py.string_dtype(), fillvalue="fill")
    assert libckpt.load(path) == {"text": ["fill", "fill"]}


@pytest.mark.parametrize("string_bytes", [2**10, 2**20, 100 * 2**20])
def test_save_strings_beyond_limit_is_rejected_before_copying(path, string_bytes):
    state = {"texts": ["x" * string_bytes] * (1600 * 2**20 // string_bytes)}
    with (
        limit_address_space(500 * 2**20),
        pytest.raises(libckpt.InvalidError, match="limit of 1500 MiB"),
    ):
        libckpt.save(state, path)
