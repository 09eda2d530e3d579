"""The validation, the options and the report of `restore`."""

import pytest
import torch
from support.states import (
    Net,
    assert_same,
    corrupt_tensor,
    make_training_state,
    take_state_snapshot,
    train_model,
)
from torch import nn

import libckpt

MISMATCHES = {
    "missing": (lambda m: m.register_buffer("new", torch.ones(1)), "model/new"),
    "extra": (lambda m: m.head.register_parameter("bias", None), "model/head.bias"),
    "shape": (lambda m: m.add_module("head", nn.Linear(4, 3)), "model/head.weight"),
    "dtype": (lambda m: m.head.double(), "model/head.weight"),
    "meta": (lambda m: m.head.to("meta"), "model/head.weight"),
}


class Tracker:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.fixture
def saved(path):
    state = make_training_state(0, steps=3)
    libckpt.save(state, path)
    return state


def test_restore_updates_tensors_in_place_and_replaces_plain_values(saved, path):
    target = make_training_state(1, steps=1)
    addresses = [parameter.data_ptr() for parameter in target["model"].parameters()]
    report = libckpt.restore(target, path)
    assert [parameter.data_ptr() for parameter in target["model"].parameters()] == addresses
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))
    assert target["step"] == 3
    assert {"model/a.weight", "optim/state/a.weight/exp_avg", "step"} <= set(report.restored)
    assert report.missing == report.unexpected == report.skipped == []


def test_restore_entries_absent_from_target_are_skipped(saved, path):
    model = Net(1)
    report = libckpt.restore({"model": model}, path)
    assert_same(model.state_dict(), saved["model"].state_dict())
    assert sorted(report.skipped) == ["optim", "step"]


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_restore_mismatch_raises_before_modifying_target(saved, path, mismatch):
    change, name = MISMATCHES[mismatch]
    target = {"step": 0, "model": Net(1)}
    change(target["model"])
    with pytest.raises(libckpt.MismatchError, match=name):
        libckpt.restore(target, path)
    assert target["step"] == 0
    assert_same(target["model"].a.state_dict(), Net(1).a.state_dict())


def test_restore_non_strict_reports_missing_and_unexpected_names(saved, path):
    model = Net(1, order="ac")
    report = libckpt.restore({"model": model}, path, strict=False)
    assert sorted(report.missing) == ["model/c.bias", "model/c.weight"]
    assert sorted(report.unexpected) == ["model/b.bias", "model/b.weight"]
    assert_same(model.a.state_dict(), saved["model"].a.state_dict())
    assert_same(model.c.state_dict(), Net(1, order="ac").c.state_dict())


def test_restore_non_strict_shape_mismatch_raises_with_both_shapes(saved, path):
    with pytest.raises(libckpt.MismatchError) as caught:
        libckpt.restore({"model": Net(classes=3)}, path, strict=False)
    assert "[2, 4]" in str(caught.value)
    assert "[3, 4]" in str(caught.value)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("other_entries", [{}, {"step": 0}], ids=["model only", "with step"])
def test_restore_model_without_matching_name_raises(saved, path, strict, other_entries):
    with pytest.raises(libckpt.MismatchError):
        libckpt.restore({"model": nn.Sequential(Net()), **other_entries}, path, strict=strict)


def test_cast_converts_weights_and_preserves_moment_dtype(saved, path):
    target = make_training_state(1)
    target["model"].bfloat16()
    libckpt.restore(target, path, cast=True)
    expected = take_state_snapshot(saved)
    for entry in expected.values():
        entry["value"] = entry["value"].bfloat16()
    assert_same(take_state_snapshot(target), expected)


def test_cast_large_strided_target_is_exact(path):
    values, target = torch.randn(3, 1500, 1501), torch.zeros(1501, 3, 1500).half().permute(1, 2, 0)
    libckpt.save({"t": values}, path)
    libckpt.restore({"t": target}, path, cast=True)
    assert_same(target, values.half())


def test_select_restores_subtree_as_root(saved, path):
    model = Net(1)
    libckpt.restore(model, path, select="model")
    assert_same(model.state_dict(), saved["model"].state_dict())
    with pytest.raises(libckpt.Error, match="modle"):
        libckpt.restore(model, path, select="modle")


def test_exclude_leaves_parameters_and_their_moments_unchanged(saved, path):
    target = make_training_state(1, classes=7)
    head = {
        name: entry
        for name, entry in take_state_snapshot(target).items()
        if name.startswith("head")
    }
    report = libckpt.restore(target, path, exclude=["model/head.*"])
    assert_same(take_state_snapshot(target), take_state_snapshot(saved) | head)
    assert "model/head.weight" in report.skipped
    train_model(target["model"], target["optim"], [0])
    steps = {name: entry["step"].item() for name, entry in take_state_snapshot(target).items()}
    assert (steps["a.weight"], steps["head.weight"]) == (4, 1)


def test_rename_applies_to_weights_and_moments(saved, path):
    target = make_training_state(1)
    libckpt.restore(target, path, rename={"model/a.": "model/b.", "model/b.": "model/a."})
    assert_same(take_state_snapshot(target)["a.weight"], take_state_snapshot(saved)["b.weight"])
    assert_same(take_state_snapshot(target)["b.bias"], take_state_snapshot(saved)["a.bias"])


def test_select_exclude_and_rename_apply_in_order(saved, path):
    model = Net(1, order="ac", classes=7)
    libckpt.restore(model, path, select="model", exclude=["head.*"], rename={"b.": "c."})
    assert_same(model.c.state_dict(), saved["model"].b.state_dict())
    assert_same(model.head.state_dict(), Net(1, order="ac", classes=7).head.state_dict())


def test_restore_stateful_object_receives_complete_subtree(path):
    history = {"losses": torch.arange(9.0), "best": {3: 0.5}}
    libckpt.save({"tracker": Tracker(history)}, path)
    target = Tracker({"losses": torch.zeros(0), "other": 1})
    libckpt.restore({"tracker": target}, path)
    assert_same(target.state, history)


def test_restore_corruption_error_reports_partial_overwrite(saved, path):
    corrupt_tensor(path, saved["model"].b.weight)
    with pytest.raises(libckpt.DamagedError, match=r"(?s)model/b\.weight.*partly overwritten"):
        libckpt.restore(make_training_state(1), path)


def test_restore_cast_through_load_hook_converts(path):
    saved, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2).bfloat16()
    target.register_load_state_dict_pre_hook(lambda *arguments: None)
    libckpt.save(saved, path)
    libckpt.restore(target, path, cast=True)
    assert torch.equal(target.weight, saved.weight.bfloat16())
