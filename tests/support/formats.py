"""States and CLI assertions for the tests of external formats."""

import argparse
import json
import struct
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import torch

FORMATS = ["ckpt", "safetensors", "hdf5", "torch", "dcp", "libtorch"]

DTYPES = [
    *("float64", "float32", "float16", "bfloat16", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (64, 32, 16, 8)),
    *(f"float8_{layout}" for layout in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")),
]


def make_random_tensor(dtype, *shape):
    """Returns a tensor of random bits, which may include NaNs."""
    dtype = getattr(torch, dtype)
    generator = torch.Generator().manual_seed(dtype.itemsize)
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(256, size, dtype=torch.uint8, generator=generator).view(dtype)


def make_tensor_per_dtype():
    return {name: make_random_tensor(name, 3, 5) for name in DTYPES} | {
        "bool": torch.arange(5) % 2 == 0
    }


def make_edge_case_tree():
    """Returns a tree that a flat mapping from names to tensors cannot represent."""
    weight = torch.arange(6.0).reshape(2, 3)
    return {
        "model": OrderedDict(w=weight, tied=weight, scalar=torch.tensor(3), none=torch.ones(0, 4)),
        "keys": {1: torch.ones(1), "1": torch.ones(2), "a/b": torch.ones(3), "": torch.ones(4)},
        "more keys": {".": torch.ones(1), "%": torch.ones(2), "\0é\udc80": torch.ones(3)},
        "model/w": torch.zeros(1),
        "__metadata__": torch.zeros(2),
        "libckpt": "a value",
        "list": [torch.ones(2), (1, torch.zeros(1)), [], {}],
        "floats": [float("nan"), float("inf"), -0.0, 1.0, 5e-324, 0.1],
        "step": 7,
        "best": float("nan"),
        "big": 2**80,
        "text": "a\0\udc80",
        "bytes": b"\xff\0",
        "nothing": None,
        "flag": True,
        "containers": [Counter("aab"), defaultdict(list, a=[1]), deque([1], 3), {1}],
        "arguments": argparse.Namespace(lr=0.1, path=Path("a/b"), dtype=torch.bfloat16),
        "array": np.arange(4, dtype=np.uint32),
        "parameter": torch.nn.Parameter(torch.ones(2)),
    }


def assert_success(result):
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def parse_json_output(result):
    return json.loads(assert_success(result))


def assert_exit_status(result, status, *expected_substrings):
    assert result.returncode == status, result.stdout + result.stderr
    for substring in expected_substrings:
        assert substring in result.stderr


def measure_peak_rss_kb(*arguments):
    """Returns the peak RSS of a `ckpt` command, which must succeed."""
    # Spawned from a small intermediate process, because a child's peak RSS includes its parent's.
    spawn = "os.posix_spawn(sys.argv[1], sys.argv[1:], {})"
    measure = f"import os, sys; _, status, usage = os.wait4({spawn}, 0)"
    measure += "; print(status, usage.ru_maxrss)"
    command = [Path(sys.executable).with_name("ckpt"), *arguments]
    status, peak = subprocess.check_output([sys.executable, "-Sc", measure, *command]).split()[-2:]
    assert status == b"0"
    return int(peak)


def encode_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())
