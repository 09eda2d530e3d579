"""Restores into targets that share memory, and casts that could overflow."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.states import assert_same
from torch import nn

import libckpt

VIEWS = {
    "full": lambda base: base,
    "transposed": lambda base: base.t(),
    "top": lambda base: base[:3],
    "bottom": lambda base: base[2:],
    "left": lambda base: base[:, :2],
    "right": lambda base: base[:, 2:],
    "diagonal": lambda base: base.diagonal(),
    "flat": lambda base: base.view(-1)[3:9],
}


def make_views(base, names):
    return {name: VIEWS[name](base) for name in names}


@given(
    st.lists(st.sampled_from(sorted(VIEWS)), min_size=2, max_size=3, unique=True),
    st.integers(0, 15),
    st.sampled_from([torch.float32, torch.float16]),
)
def test_overlapping_views_are_rejected_only_if_values_conflict(path, names, index, dtype):
    saved = {k: v.clone() for k, v in make_views(torch.arange(16.0).view(4, 4), names).items()}
    first = saved[names[0]]
    first[torch.unravel_index(torch.tensor(index % first.numel()), first.shape)] = -1
    expected = make_views(torch.zeros(4, 4), names)
    for name in names:
        expected[name].copy_(saved[name])
    libckpt.save(saved, path)
    base = torch.zeros(4, 4, dtype=dtype)
    target = make_views(base, names)
    if all(torch.equal(expected[name], saved[name]) for name in names):
        libckpt.restore(target, path, cast=True)
        assert all(torch.equal(target[name].float(), saved[name]) for name in names)
    else:
        with pytest.raises(libckpt.MismatchError, match=f"{names[0]}.*(share memory|one tensor)"):
            libckpt.restore(target, path, cast=True)
        assert not base.any()


def test_flat_buffer_larger_than_window_is_compared_in_full(path):
    def make_state(flat):
        return {"flat": flat, "view": flat[1000:].view(-1, 1000)}

    saved = make_state(torch.arange(5_001_000.0))
    libckpt.save(saved, path)
    target = make_state(torch.zeros(5_001_000))
    libckpt.restore(target, path)
    assert_same(target, saved)
    saved["view"] = saved["view"].clone()
    saved["view"][-1, -1] = 0
    libckpt.save(saved, path)
    with pytest.raises(libckpt.MismatchError, match='"flat" and "view"'):
        libckpt.restore(target, path)


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1e10, torch.float16),
        (-65520.0, torch.float16),
        (torch.finfo(torch.float32).max, torch.bfloat16),
        (500.0, torch.float8_e4m3fn),
        (300, torch.uint8),
        (-1, torch.uint8),
        (1 << 31, torch.int32),
        (float("nan"), torch.int64),
    ],
)
def test_cast_with_overflow_changes_nothing(path, value, dtype, has_hook):
    model = nn.Linear(1, 1)
    libckpt.save(model.state_dict() | {"values": torch.tensor([1, value])}, path)
    model.register_buffer("values", torch.zeros(2).to(dtype))
    model.weight.data.fill_(7)
    if has_hook:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(libckpt.MismatchError, match=r'"values".*overflows'):
        libckpt.restore(model, path, cast=True)
    assert model.weight == 7
    assert not model.values.float().any()


def test_cast_within_range_equals_pytorch(path):
    saved = {
        "half": torch.tensor([65519.0, 1e-12, float("inf"), -float("inf"), float("nan")]),
        "byte": torch.tensor([0, 255]),
        "scalar": torch.tensor(2.5).double(),
    }
    expected = {
        "half": saved["half"].half(),
        "byte": saved["byte"].byte(),
        "scalar": torch.tensor(2.5),
    }
    libckpt.save(saved, path)
    target = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    libckpt.restore(target, path, cast=True)
    assert_same(target, expected)
