"""Modules and optimizers inside other objects, and tensors that several entries share."""

import enum
import functools
import io
import itertools
import pathlib

import pytest
import torch
from support.states import assert_same, make_training_state, take_state_snapshot, train_model
from torch import nn

import libckpt


class Holder:
    def __init__(self, value):
        self.value = value


class Rebinding(Holder):
    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Copying(Rebinding):
    def load_state_dict(self, state):
        self.value.copy_(state["value"])


class ExtraState(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.values = [value]

    def get_extra_state(self):
        return self.values

    def set_extra_state(self, state):
        self.values = state


class OmitsModel(Holder):
    def __getstate__(self):
        return {"count": self.count}


WRAPPERS = {
    "state dict": Rebinding,
    "nested state dict": lambda value: Rebinding([Rebinding(value)]),
    "extra state": ExtraState,
    "pickle": Holder,
    "pickle in state dict": lambda value: Rebinding(Holder(value)),
    "partial": lambda value: functools.partial(Holder, value),
}


def make_model(seed, width=2):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout())


def list_modes(model):
    return [module.training for module in model.modules()]


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_nested_module_gets_values_and_modes_of_pytorch_round_trip(path, wrapper, is_training):
    source, target = make_model(0).train(is_training), make_model(1).train(not is_training)
    source[1].train(not is_training)
    torch.save(source, stream := io.BytesIO())
    expected = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    address = target[0].weight.data_ptr()
    libckpt.save({"owner": WRAPPERS[wrapper](source)}, path)
    libckpt.restore({"owner": WRAPPERS[wrapper](target)}, path)
    assert list_modes(target) == list_modes(expected)
    assert_same(target.state_dict(), expected.state_dict())
    assert target[0].weight.data_ptr() == address


@pytest.mark.parametrize("wrapper", [Rebinding, Holder])
@pytest.mark.parametrize("make_module", [nn.Dropout, lambda: nn.BatchNorm1d(2, affine=False)])
def test_nested_module_without_parameters_gets_saved_mode(path, wrapper, make_module):
    libckpt.save({"owner": wrapper(make_module().eval()), "step": 1}, path)
    state = {"owner": wrapper(make_module()), "step": 0}
    libckpt.restore(state, path)
    assert not state["owner"].value.training


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_direct_module_keeps_target_mode(path, wrapper):
    def make_state(model):
        return {"owner": WRAPPERS[wrapper](model), "model": model}

    libckpt.save(make_state(make_model(0).eval()), path)
    target = make_model(1)
    libckpt.restore(make_state(target), path)
    assert all(list_modes(target))


def test_excluded_nested_module_keeps_target_mode(path):
    libckpt.save({"owner": Rebinding(make_model(0).eval()), "step": 1}, path)
    target = make_model(1)
    libckpt.restore({"owner": Rebinding(target), "step": 0}, path, exclude="owner/value")
    assert all(list_modes(target))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_nested_module_of_other_shape_is_rejected_unchanged(path, wrapper):
    libckpt.save({"w": torch.ones(1), "owner": WRAPPERS[wrapper](make_model(0))}, path)
    target = make_model(1, width=3)
    state = {"w": torch.zeros(1), "owner": WRAPPERS[wrapper](target)}
    with pytest.raises(libckpt.MismatchError, match="shape"):
        libckpt.restore(state, path)
    assert state["w"] == 0
    assert_same(target.state_dict(), make_model(1, width=3).state_dict())


@pytest.mark.parametrize("wrapper", [Holder, ExtraState])
@pytest.mark.parametrize("target_step_count", [0, 1])
def test_nested_model_and_optimizer_continue_training(path, wrapper, target_step_count):
    source, target = make_training_state(0, 3), make_training_state(1, target_step_count)
    libckpt.save({"owner": wrapper(source)}, path)
    libckpt.restore({"owner": wrapper(target)}, path)
    for state in source, target:
        train_model(state["model"], state["optim"], [3, 4])
        state["step"] = 5
    assert_same(take_state_snapshot(target), take_state_snapshot(source))


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: [v], lambda v: {"key": v}])
@pytest.mark.parametrize("current", [None, 0])
def test_object_in_extra_state_without_target_is_rejected_unchanged(path, wrap, current):
    saved, target = ExtraState(None), ExtraState(None)
    saved.values, target.values = wrap(Rebinding(1)), current
    libckpt.save({"model": nn.Sequential(saved)}, path)
    with pytest.raises(libckpt.MismatchError, match="no object there"):
        libckpt.restore({"model": nn.Sequential(target)}, path)
    assert target.values is current


@pytest.mark.parametrize("has_missing_key", [False, True])
def test_object_as_extra_state_is_loaded_before_set_extra_state(path, has_missing_key):
    class ReadsExtraState(ExtraState):
        def set_extra_state(self, state):
            self.received = state.value

    saved, target = ReadsExtraState(None), ReadsExtraState(None)
    saved.values, target.values = Rebinding(1), Rebinding(0)
    saved.weight, target.weight = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))
    if has_missing_key:  # The restore then calls load_state_dict() for validation.
        target.bias = nn.Parameter(torch.zeros(1))
    libckpt.save(saved, path)
    report = libckpt.restore(target, path, strict=False)
    assert (target.received, target.weight.item()) == (1, 1)
    assert report.missing == (["bias"] if has_missing_key else [])


def test_model_that_getstate_omits_stays_in_holder(path):
    source, target = OmitsModel(make_model(0)), OmitsModel(model := make_model(1))
    source.count, target.count = 3, 0
    libckpt.save({"owner": source}, path)
    libckpt.restore({"owner": target}, path)
    assert (target.value, target.count) == (model, 3)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: {model},
        lambda model: set(model.parameters()),
        lambda model: Rebinding(frozenset([model])),
        lambda model: model.forward,
        lambda model: Holder(model.forward),
        lambda model: itertools.repeat(model),
    ],
    ids=["set", "parameter set", "set in state dict", "method", "held method", "iterator"],
)
def test_save_rejects_unrestorable_reference_to_model(path, wrap):
    with pytest.raises(libckpt.InvalidError, match="holds a model"):
        libckpt.save({"owner": wrap(make_model(0))}, path)
    assert not path.exists()


def test_set_and_method_of_direct_module_refer_to_target(path):
    def make_state(model):
        return {"set": {model}, "method": model.forward, "model": model}

    libckpt.save(make_state(make_model(0)), path)
    state = make_state(model := make_model(1))
    libckpt.restore(state, path)
    assert state == make_state(model)


ENTRY_KINDS = {"direct": lambda t: t, "pickle": Holder, "rebinding": Rebinding, "copying": Copying}


@pytest.mark.parametrize(("first", "second"), itertools.product(ENTRY_KINDS, repeat=2))
def test_aliased_targets_with_different_saved_values_are_exact_or_rejected(path, first, second):
    def make_state(a, b):
        return {"a": ENTRY_KINDS[first](a), "b": ENTRY_KINDS[second](b)}

    libckpt.save(make_state(torch.full((2,), 1.0), torch.full((2,), 2.0)), path)
    shared = torch.zeros(2)
    state = make_state(shared, shared)
    kinds = {first, second}
    if kinds == {"direct"} or ("copying" in kinds and "rebinding" not in kinds):
        with pytest.raises(libckpt.MismatchError, match="different values"):
            libckpt.restore(state, path)
    else:
        libckpt.restore(state, path)
        assert [getattr(v, "value", v).tolist() for v in state.values()] == [[1, 1], [2, 2]]


def test_tensor_entry_is_filled_in_place_unless_target_is_none(path):
    libckpt.save({"a": torch.ones(2), "b": torch.ones(2)}, path)
    state = {"a": (tensor := torch.zeros(2)), "b": None}
    libckpt.restore(state, path)
    assert state["a"] is tensor
    assert_same([tensor, state["b"]], [torch.ones(2)] * 2)


class Split(enum.Enum):
    TRAIN = 1


@pytest.mark.parametrize("key", [1 << 63, pathlib.Path("a"), torch.float16, Split.TRAIN], ids=str)
def test_module_under_non_scalar_key_is_matched(path, key):
    libckpt.save({"models": {key: make_model(0)}}, path)
    state = {"models": {key: (target := make_model(1))}}
    libckpt.restore(state, path)
    assert state == {"models": {key: target}}
    assert_same(target.state_dict(), make_model(0).state_dict())
