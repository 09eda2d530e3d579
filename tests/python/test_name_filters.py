"""`include`, `exclude` and regular-expression renames, in every call that accepts them."""

import re

import pytest
import torch
import torch.distributed as dist
from support import layouts
from support.states import Net, assert_same, make_training_state, take_state_snapshot
from torch import nn

import libckpt

HEAD = ("head.bias", "head.weight")


def list_tensor_names(path):
    with libckpt.open(path) as checkpoint:
        return sorted(checkpoint.keys())


def list_leaf_names(value, name=""):
    if name.endswith("param_groups"):
        return [f"{name}/{index}" for index in range(len(value))]
    if isinstance(value, dict):
        return [n for k, v in value.items() for n in list_leaf_names(v, f"{name}/{k}".lstrip("/"))]
    return [name]


@pytest.fixture
def saved(path):
    state = make_training_state(seed=1, steps=2)
    libckpt.save(state, path)
    return state


def test_restore_include_changes_only_matching_parameters_and_their_state(saved, path):
    target = make_training_state(seed=2, steps=1)
    expected = take_state_snapshot(target) | {k: take_state_snapshot(saved)[k] for k in HEAD}
    report = libckpt.restore(target, path, include=["*head*"])
    assert_same(take_state_snapshot(target), expected)
    assert target["step"] == 1
    assert report.missing == report.unexpected == []
    for leaf in list_leaf_names(libckpt.load(path)):
        outcomes = [
            outcome
            for outcome in ("restored", "skipped")
            if any(f"{leaf}/".startswith(f"{name}/") for name in getattr(report, outcome))
        ]
        is_included = "head" in leaf or "param_groups" in leaf
        assert outcomes == ["restored" if is_included else "skipped"], leaf


@pytest.mark.parametrize("entry", ["model", "optim"])
def test_restore_include_of_one_entry_keeps_the_other(entry, saved, path):
    target = make_training_state(seed=2, steps=1)
    before, after = take_state_snapshot(target), take_state_snapshot(saved)
    libckpt.restore(target, path, include=entry)
    for name, values in take_state_snapshot(target).items():
        for key, value in values.items():
            is_restored = (key == "value") == (entry == "model")
            assert_same(value, (after if is_restored else before)[name][key])


def test_restore_exclude_overrides_include(saved, path):
    report = libckpt.restore(
        make_training_state(), path, include="model/head", exclude=["*.bias", "model/a.weight"]
    )
    assert report.restored == ["model/head.weight"]


def test_restore_include_is_strict_only_about_included_names(path):
    libckpt.save({"model": {"x.lora_A": torch.ones(2), "extra": torch.ones(1)}}, path)
    target = {"model": {"x.lora_A": torch.zeros(2), "base": torch.zeros(1)}}
    report = libckpt.restore(target, path, include=["*lora_*"])
    assert (report.restored, sorted(report.skipped)) == (
        ["model/x.lora_A"],
        ["model/base", "model/extra"],
    )
    with pytest.raises(libckpt.MismatchError, match=r'missing "second/y\.lora_B"'):
        libckpt.restore(target | {"second": {"y.lora_B": torch.zeros(2)}}, path, include="*lora_*")
    with pytest.raises(libckpt.MismatchError, match='"model/extra", which the state lacks'):
        libckpt.restore(target, path, include=["*lora_*", "*extra"])


def test_restore_include_does_not_restore_part_of_a_non_tensor_value(path):
    libckpt.save({"lora_A": torch.ones(1), "config": {"lora_rank": 8, "lr": 1}}, path)
    target = {"lora_A": torch.zeros(1), "config": {"lora_rank": 4, "lr": 2}}
    assert libckpt.restore(target, path, include="*lora_*").skipped == ["config"]
    assert target["config"] == {"lora_rank": 4, "lr": 2}
    with pytest.raises(libckpt.InvalidError, match='"config/lr" in include matches no name'):
        libckpt.restore(target, path, include="config/lr")


def test_restore_include_matches_names_without_wrapper_prefix(path):
    torch.save({f"module.{k}": v for k, v in Net(seed=1).state_dict().items()}, path)
    target = Net(seed=2)
    assert sorted(libckpt.restore(target, path, include="head").restored) == list(HEAD)
    assert_same(target.head.weight, Net(seed=1).head.weight)
    assert_same(target.a.weight, Net(seed=2).a.weight)


@pytest.mark.parametrize("call", ["save", "save_async", "torch", "manager"])
def test_save_include_writes_only_matching_names_and_resumes(call, path):
    state = make_training_state(seed=1, steps=2)
    if call == "manager":
        with libckpt.Manager(path, include=["*head*", "step"]) as manager:
            manager.save(2, state)
    elif call == "save_async":
        libckpt.save_async(state, path, include=["*head*", "step"], overlap=True).result()
    else:
        format_name = "torch" if call == "torch" else "ckpt"
        libckpt.save(state, path, include=["*head*", "step"], format=format_name)
    assert all("head" in name for name in list_tensor_names(path))
    target = make_training_state(seed=2, steps=1)
    expected = take_state_snapshot(target) | {k: take_state_snapshot(state)[k] for k in HEAD}
    libckpt.restore(target, path, include=["*head*", "step"])
    assert_same(take_state_snapshot(target), expected)
    assert target["step"] == 2


def test_save_exclude_omits_optimizer_state_of_parameter(path):
    libckpt.save(make_training_state(steps=1), path, exclude=["model/a", "model/b"])
    loaded = libckpt.load(path)
    assert sorted(loaded["model"]) == sorted(loaded["optim"]["state"]) == list(HEAD)


def test_save_async_does_not_snapshot_omitted_tensors(path):
    state = {"small": torch.ones(4), "huge": torch.ones(1).expand(1 << 40)}
    libckpt.save_async(state, path, include="small").result()
    assert_same(libckpt.load(path), {"small": torch.ones(4)})


def test_load_filters_relative_to_select(saved, path):
    loaded = libckpt.load(path, select="model", include=["head", "a"], exclude="*.bias")
    assert list(loaded) == ["a.weight", "head.weight"]
    assert_same(loaded["head.weight"].data, saved["model"].head.weight.data)
    assert libckpt.load(path, include=iter(["step"])) == {"step": 2}


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_unmatched_glob_raises_in_every_call(option, saved, path, tmp_path):
    options = {option: ["step", "model/haed*"]}
    for call in (
        lambda: libckpt.load(path, **options),
        lambda: libckpt.restore(saved, path, **options),
        lambda: libckpt.save(saved, tmp_path / "new", **options),
        lambda: libckpt.save_async(saved, tmp_path / "new", **options).result(),
    ):
        with pytest.raises(libckpt.InvalidError, match=rf'"model/haed\*" in {option} matches no'):
            call()
    assert not (tmp_path / "new").exists()


def test_empty_include_raises(saved, path):
    with pytest.raises(libckpt.InvalidError, match="include= is empty"):
        libckpt.save(saved, path, include=[])


def save_with_filter(path, layout):
    state = layouts.build_state(layout, seed=1, lr=0.1)
    layouts.set_moments(state)
    libckpt.save(state, path, include="*blocks.3.up.weight")
    with pytest.raises(libckpt.MismatchError, match="different globs"):
        libckpt.save(state, path, include=["model", "optim"][dist.get_rank()])


@pytest.mark.parametrize("layout", [layouts.pipeline, layouts.fsdp2])
def test_save_include_on_ranks_needs_a_match_on_only_one(layout, ranks, path):
    ranks.run(save_with_filter, 2, path, layout)
    loaded = libckpt.load(path)
    assert list(loaded["model"]) == list(loaded["optim"]["state"]) == ["blocks.3.up.weight"]
    assert_same(
        loaded["model"]["blocks.3.up.weight"].data, layouts.Net(1).blocks["3"].up.weight.data
    )


def test_regex_rename_applies_rules_in_order_after_prefixes(path):
    torch.save({"old.0.gamma": torch.full((2,), 2.0), "old.0.BETA": torch.full((2,), 3.0)}, path)
    target = nn.ModuleDict({"norm1": nn.LayerNorm(2)})
    rename = {
        re.compile(r"\.gamma$"): ".weight",
        re.compile(r"(?<=\.)beta$", re.IGNORECASE): "bias",
        re.compile(r"^new\.(?P<index>\d+)"): lambda match: f"norm{int(match['index']) + 1}",
        "old": "new",
    }
    libckpt.restore(target, path, rename=rename)
    assert (target.norm1.weight.tolist(), target.norm1.bias.tolist()) == ([2, 2], [3, 3])


def test_regex_rename_moves_optimizer_state_with_parameter(saved, path):
    target = make_training_state(seed=2)
    swap = {re.compile(r"/([ab])\."): lambda match: {"a": "/b.", "b": "/a."}[match[1]]}
    libckpt.restore(target, path, rename=swap)
    actual, expected = take_state_snapshot(target), take_state_snapshot(saved)
    assert_same(actual["a.weight"], expected["b.weight"])
    assert_same(actual["b.bias"], expected["a.bias"])


def test_regex_rename_moves_entries_between_levels(path):
    libckpt.save({"old": {"x": torch.ones(1)}, "group": {"y": torch.ones(1)}}, path)
    target = {"new": {"x": torch.zeros(1)}, "y": torch.zeros(1)}
    libckpt.restore(target, path, rename={re.compile("^old$"): "new", re.compile("^group/"): ""})
    assert_same(target, {"new": {"x": torch.ones(1)}, "y": torch.ones(1)})


@pytest.mark.parametrize(
    ("rename", "error_type", "message"),
    [
        ({re.compile("gamma"): "weight"}, libckpt.InvalidError, '"gamma" in rename matches no'),
        ({re.compile(r"/a\."): "/b."}, libckpt.MismatchError, 'both "model/a.weight" and'),
        ({re.compile("a"): r"\2"}, libckpt.InvalidError, "invalid group reference"),
        ({re.compile("a"): 1}, libckpt.InvalidError, "cannot replace"),
        ({re.compile(b"a"): "b"}, libckpt.InvalidError, "cannot replace"),
    ],
)
def test_invalid_regex_rename_raises_before_any_change(rename, error_type, message, saved, path):
    target = make_training_state(seed=2)
    expected = take_state_snapshot(target)
    with pytest.raises(error_type, match=message):
        libckpt.restore(target, path, rename=rename)
    assert_same(take_state_snapshot(target), expected)
