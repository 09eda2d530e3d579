"""States, classes and files for the tests of PyTorch's formats."""

import argparse
import enum
import pathlib
import types
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


class Color(enum.Enum):
    RED = 1


@dataclass
class Config:
    scale: torch.Tensor
    means: np.ndarray
    color: Color = Color.RED


def make_weights_only_values():
    """Returns values that `torch.load(weights_only=True)` accepts."""
    grid = torch.arange(24.0).reshape(2, 3, 4)
    dtypes = (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.complex128)
    return {
        "scalars": [None, True, -1, 255, 65536, 2**31, -(2**63), 2**63, -(2**200), -0.0, np.inf],
        "text": ["", "naïve\n\\ 🙂", "\ud800", b"", bytes(range(256)), bytearray(b"\xff"), 1 - 2j],
        "containers": [(), (1, [2, {3: (4,)}]), {5, "six"}, Counter("aab"), OrderedDict(z=1, a=2)],
        "keys": {1: "a", "1": "b", (1, 2): "c", None: "d", "a/b%": "e"},
        "torch": [torch.float16, torch.device("cuda", 1), torch.device("cpu"), torch.Size([2, 3])],
        "dtypes": [grid.to(dtype) for dtype in dtypes],
        "views": [grid.permute(2, 0, 1), grid[:, ::2, 1:], grid[1, 2, 3], grid[0, 0].expand(3, 4)],
        "lazy": [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag],
        "empty": torch.empty(0, 3),
        "trained": [
            nn.Parameter(grid),
            nn.Parameter(grid + 1, False),
            grid.clone().requires_grad_(),
        ],
        "module": nn.BatchNorm1d(2).state_dict(),
    }


def make_extended_values():
    """Returns values that `weights_only=True` rejects and that libckpt stores without pickle."""
    grid = np.arange(24).reshape(2, 3, 4)
    fields = np.dtype([("a", "u1"), ("b", ">f8", (2,))], align=True)
    return {
        "containers": [frozenset([1]), deque([1, 2], 5), deque(), defaultdict(list, a=[1])],
        "namespaces": [argparse.Namespace(lr=0.1, w=torch.ones(1)), types.SimpleNamespace(a=1)],
        "spans": [range(1, 9, 2), slice(None, 3)],
        "paths": [pathlib.Path("/a/b"), pathlib.PurePosixPath(), pathlib.PureWindowsPath("C:/x/y")],
        "arrays": [grid, np.asfortranarray(grid), grid.transpose(1, 2, 0), np.zeros((0, 2), "f2")],
        "odd arrays": [
            np.asfortranarray(grid.astype(">i2")),
            np.array(["ab", "ç"]),
            np.array(["ab"], "T"),
            np.array([1, 2], "M8[10s]"),
            np.array([[None, "x"], [1, (2,)]], object, order="F"),
            np.ones(2, fields),
        ],
        "scalars": [np.float32(0.1), np.uint64(2**64 - 1), np.bool_(True), np.str_("s")],
        "dtype": np.dtype("<f4"),
        "large": bytes(2**20 + 1),
    }


def rewrite_zip(path, change=lambda name, data: data, **options):
    """Rewrites a zip file with `zipfile`. `change` returns a record's data, or None to drop it."""
    with zipfile.ZipFile(path) as archive:
        records = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in records.items():
            if data is not None:
                archive.writestr(name, data)


def write_pickle_archive(path, pickle, **options):
    """Writes a torch.save file with `pickle` and a four-element float32 storage named "0"."""
    torch.save(torch.arange(4.0), path)
    rewrite_zip(path, lambda name, data: pickle if name.endswith("data.pkl") else data, **options)
    return path


def patch_location_tag(monkeypatch, device):
    """Makes torch.save tag floating-point storages that are larger than a scalar with `device`."""
    monkeypatch.setattr(
        torch.serialization,
        "location_tag",
        lambda storage: device if 8 < storage.nbytes() != 5056 else "cpu",
    )


def run_command(ckpt, *arguments):
    result = ckpt(*arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
