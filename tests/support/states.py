"""Small training states, exact comparison of values, and access to checkpoint files."""

import argparse
import math
import struct
from collections import defaultdict, deque

import numpy as np
import torch
from torch import nn

import libckpt


def get_raw_bytes(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
    if dense.numel() == 0:
        return b""
    return dense.as_strided(dense.shape, (1,)).view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected, name="state"):
    """Compares types, order and bits, so NaN equals NaN and 0.0 differs from -0.0."""
    assert type(actual) is type(expected), name
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        assert actual.layout == expected.layout, name
        same_bits = get_raw_bytes(actual.to_dense()) == get_raw_bytes(expected.to_dense())
        assert same_bits, f"{name}: {actual} != {expected}"
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        if expected.dtype.hasobject or expected.dtype.names:
            assert_same(actual.tolist(), expected.tolist(), name)
        elif expected.dtype.char in "gG":  # These have padding bytes.
            assert np.array_equal(actual, expected), name
        else:
            assert actual.tobytes() == expected.tobytes(), name
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected), f"keys of {name}")
        if isinstance(expected, defaultdict):
            assert actual.default_factory is expected.default_factory, name
        for key, value in expected.items():
            assert_same(actual[key], value, f"{name}/{key}")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), name
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None), name
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{name}/{index}")
    elif isinstance(expected, argparse.Namespace):
        assert_same(vars(actual), vars(expected), name)
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected), name
    else:
        assert actual == expected, name


def make_index_tensor(shape):
    """Returns a float32 tensor whose elements equal their row-major indices."""
    return torch.arange(float(math.prod(shape))).reshape(shape)


def save_and_load(state, path, **options):
    libckpt.save(state, path)
    return libckpt.load(path, **options)


class Net(nn.Module):
    """Layers `a` and `b` have equal shapes, so that a swap cannot fail on shape."""

    def __init__(self, seed=0, order="ab", classes=2):
        super().__init__()
        torch.manual_seed(seed)
        for name in order:
            self.add_module(name, nn.Linear(4, 4))
        self.head = nn.Linear(4, classes)

    def forward(self, x):
        return self.head(self.b(self.a(x).tanh()).tanh())


def make_batch(step):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(step))


def train_model(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(make_batch(step)).square().mean().backward()
        optimizer.step()


def make_training_state(seed=0, steps=0, **options):
    model = Net(seed, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train_model(model, optimizer, range(steps))
    return {"model": model, "optim": optimizer, "step": steps}


def take_snapshot(model, optimizer):
    """Returns copies of each parameter and its optimizer state, by name."""
    return {
        name: {"value": parameter.detach().clone()}
        | {key: value.clone() for key, value in sorted(optimizer.state.get(parameter, {}).items())}
        for name, parameter in sorted(model.named_parameters())
    }


def take_state_snapshot(state):
    return take_snapshot(state["model"], state["optim"])


def list_part_files(path):
    return sorted(path.glob("part-*"))


def get_manifest_path(path):
    return path / "manifest.libckpt"


def flip_bit(file, offset, bit=0):
    with file.open("r+b") as stream:
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ 1 << bit]))


def find_tensor_bytes(path, tensor):
    """Returns the part file that contains the bytes of a small `tensor`, and their offset."""
    (location,) = [
        (part, offset)
        for part in list_part_files(path)
        if (offset := part.read_bytes().find(get_raw_bytes(tensor))) >= 0
    ]
    return location


def corrupt_tensor(path, tensor):
    """Flips one bit of a small `tensor` in the checkpoint at `path`. Returns the part file."""
    part, offset = find_tensor_bytes(path, tensor)
    flip_bit(part, offset)
    return part
