"""`restore` from state dicts that torch.save wrote."""

from collections import OrderedDict

import pytest
import torch
from support.states import Net, assert_same, make_training_state, take_state_snapshot, train_model
from torch import nn

import libckpt


def save(state, path, prefix=""):
    model = OrderedDict((prefix + k, v) for k, v in state["model"].state_dict().items())
    torch.save({"model": model, "optim": state["optim"].state_dict(), "step": state["step"]}, path)


WRAPPERS = {
    "": lambda model: model,
    "module.": nn.DataParallel,
    "_orig_mod.": torch.compile,
    "module._orig_mod.": lambda model: nn.DataParallel(torch.compile(model)),
    "_orig_mod.module.": lambda model: torch.compile(nn.DataParallel(model)),
}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("saved", WRAPPERS)
def test_restore_across_wrappers_matches_parameters(path, saved, named):
    state = make_training_state()
    wrapped = WRAPPERS[saved](state["model"])
    parameters = wrapped.named_parameters() if named else wrapped.parameters()
    state["optim"] = torch.optim.AdamW(parameters)
    train_model(state["model"], state["optim"], range(2))
    torch.save({"model": wrapped.state_dict(), "optim": state["optim"].state_dict()}, path)
    for wrap in WRAPPERS.values():
        target = make_training_state(seed=1, order="ba" if named else "ab")
        libckpt.restore({"model": wrap(target["model"]), "optim": target["optim"]}, path)
        assert_same(take_state_snapshot(target), take_state_snapshot(state))


def make_model_with_module_attribute(seed):
    torch.manual_seed(seed)
    model = nn.Linear(1, 1)
    model.module = nn.Linear(1, 1)
    return model


@pytest.mark.parametrize("wrap", [WRAPPERS[""], nn.DataParallel])
def test_restore_submodule_named_module_is_not_stripped(path, wrap):
    torch.save(wrap(make_model_with_module_attribute(0)).state_dict(), path)
    target = make_model_with_module_attribute(1)
    libckpt.restore(target, path)
    assert_same(target.state_dict(), make_model_with_module_attribute(0).state_dict())


@pytest.mark.parametrize(
    "layout",
    [
        lambda k, v: {"model": {k.replace(".", "._orig_mod."): v}},
        lambda k, v: {f"model.{k}": v},
        lambda k, v: {"model": {k.split(".")[0]: {k.split(".")[1]: v}}},
    ],
    ids=["inner wrapper", "flat", "nested"],
)
def test_restore_same_dotted_name_matches_any_nesting(path, layout):
    torch.save(layout("0.weight", torch.ones(1, 1)), path)
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    assert libckpt.restore({"model": model}, path).restored == ["model/0.weight"]
    assert model[0].weight.item() == 1


def test_restore_pickled_model_needs_no_classes(path):
    def build(seed):
        model = nn.Sequential(Net(seed), nn.BatchNorm1d(2), nn.Linear(4, 4), nn.GRU(1, 1))
        model[2].weight = model[0].a.weight
        model.cache = torch.ones(1)
        return model

    torch.save(nn.DataParallel(build(0)), path)
    target = build(1)
    libckpt.restore(target, path)
    assert_same(target.state_dict(), build(0).state_dict())


def test_restore_ambiguous_name_is_rejected(path):
    torch.save({"weight": torch.zeros(1, 1), "module.weight": torch.ones(1, 1)}, path)
    model = nn.Linear(1, 1, bias=False)
    with pytest.raises(libckpt.MismatchError, match="ambiguous"):
        libckpt.restore(model, path, strict=False)
    libckpt.restore(model, path, exclude="weight")
    assert model.weight.item() == 1


def test_restore_without_matches_suggests_select(path):
    save(make_training_state(), path, "module.")
    with pytest.raises(libckpt.MismatchError, match='select="model"'):
        libckpt.restore(Net(), path, strict=False)
    assert len(libckpt.restore(Net(), path, select="model").restored) == 6


def test_restore_lightning_checkpoint_with_rename_matches(path):
    state = make_training_state(steps=2)
    weights = {f"net._orig_mod.{k}": v for k, v in state["model"].state_dict().items()}
    torch.save({"state_dict": weights, "optimizer_states": [state["optim"].state_dict()]}, path)
    target = make_training_state(seed=1)
    del target["step"]
    libckpt.restore(
        target, path, rename={"state_dict/net.": "model/", "optimizer_states/0": "optim"}
    )
    assert_same(take_state_snapshot(target), take_state_snapshot(state))


@pytest.mark.parametrize("glob", ["model/head", "model/module.head.*"])
def test_restore_excluded_parameter_excludes_optimizer_state(path, glob):
    state = make_training_state(steps=2)
    save(state, path, "module.")
    target = make_training_state(seed=1, classes=5)
    libckpt.restore(target, path, exclude=glob)
    assert_same(take_state_snapshot(target)["b.bias"], take_state_snapshot(state)["b.bias"])
    assert list(take_state_snapshot(target)["head.bias"]) == ["value"]


def test_restore_ambiguous_parameter_order_is_rejected(path):
    state = make_training_state(steps=2)
    save(state, path)
    target = make_training_state(seed=1, order="ba")
    with pytest.raises(libckpt.MismatchError, match="ambiguous"):
        libckpt.restore(target, path)
    model = target["model"]
    layers = (model.a, model.b, model.head)
    target["optim"] = torch.optim.AdamW([p for layer in layers for p in layer.parameters()])
    libckpt.restore(target, path)
    assert_same(take_state_snapshot(target), take_state_snapshot(state))


def test_restore_parameter_order_is_inferred_from_shapes(path):
    state = make_training_state(steps=2)
    save(state, path)
    model = Net(1)
    model._modules = dict(reversed(model._modules.items()))
    target = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    libckpt.restore(target, path)
    assert_same(take_state_snapshot(target), take_state_snapshot(state))


@pytest.mark.parametrize(
    ("make", "expected_substring"),
    [
        (lambda ps: torch.optim.AdamW([{"params": ps[:2]}, {"params": ps[2:]}]), "ambiguous"),
        (lambda ps: torch.optim.AdamW(ps[::-1]), "shape"),
        (lambda ps: torch.optim.AdamW(ps[:2]), "missing"),
        (torch.optim.SGD, "another kind of optimizer"),
    ],
)
def test_restore_mismatched_optimizer_is_rejected(path, make, expected_substring):
    save(make_training_state(steps=1), path)
    model = Net()
    with pytest.raises(libckpt.MismatchError, match=expected_substring):
        libckpt.restore({"model": model, "optim": make(list(model.parameters()))}, path)


@pytest.mark.parametrize(
    "shapes",
    [
        {"exp_avg_sq_row": (2,), "exp_avg_sq_col": (3,)},
        {"state1": (2, 3), "qmap1": (256,), "absmax1": (4,)},
        {"func_evals": (), "prev_flat_grad": (8,)},
    ],
    ids=["Adafactor", "8-bit Adam", "L-BFGS"],
)
def test_restore_optimizer_state_of_other_shape_succeeds(path, shapes):
    weight = nn.Parameter(torch.ones(2, 3))
    optimizer = torch.optim.SGD([weight])
    state = {name: torch.rand(shape) for name, shape in shapes.items()}
    torch.save({"optim": optimizer.state_dict() | {"state": {0: state}}}, path)
    libckpt.restore({"optim": optimizer}, path)
    assert_same(optimizer.state[weight], state)


def test_load_device_map_moves_optimizer_state_with_parameter(path):
    state = make_training_state(steps=1)
    save(state, path)
    loaded = libckpt.load(path, {"model/b.*": "meta"})["optim"]["state"]
    assert [i for i, optimizer_state in loaded.items() if optimizer_state["exp_avg"].is_meta] == [
        2,
        3,
    ]
    assert not any(optimizer_state["step"].is_meta for optimizer_state in loaded.values())
