"""Objects of other classes are stored as pickles, and unpickled only if the class is allowed."""

import enum
import os
import threading
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from support.states import assert_same, save_and_load

import libckpt

Point = namedtuple("Point", "x y")


class Phase(enum.Enum):
    WARMUP = 1


@dataclass
class Config:
    value: object


class CallOnUnpickle:
    """Unpickles as `function(*args)`."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_load_unknown_class_returns_opaque(path):
    loaded = save_and_load({"config": Config(1), "step": 3}, path)
    assert isinstance(loaded["config"], libckpt.Opaque)
    assert loaded["config"].type_name == loaded["config"].needs == f"{__name__}.Config"
    assert loaded["step"] == 3


@pytest.mark.parametrize("value", [Config([1]), Point(1, 2), Phase.WARMUP], ids=repr)
def test_load_allowed_class_returns_instance(path, value):
    assert_same(save_and_load({"v": value}, path, allow=[type(value)])["v"], value)


def test_allow_accepts_single_function_and_rejects_non_callables(path):
    assert save_and_load({"v": CallOnUnpickle(abs, -2)}, path, allow=abs)["v"] == 2
    for allow in None, "abs", [3]:
        with pytest.raises(libckpt.InvalidError, match="allow= holds"):
            libckpt.load(path, allow=allow)


def test_load_torch_safe_globals_are_allowed(path):
    with torch.serialization.safe_globals([Config]):
        assert save_and_load({"v": Config(1)}, path)["v"] == Config(1)
    assert isinstance(libckpt.load(path)["v"], libckpt.Opaque)


def test_restore_classes_in_target_are_allowed(path):
    libckpt.save({"v": Config(Point(1, 2))}, path)
    state = {"v": Config(Point(0, 0))}
    libckpt.restore(state, path)
    assert state["v"] == Config(Point(1, 2))


def test_restore_unknown_class_raises_before_modifying_target(path):
    libckpt.save({"w": torch.ones(2), "v": Config(1)}, path)
    state = {"w": torch.zeros(2), "v": None}
    with pytest.raises(libckpt.Error, match=r"Config.*allow="):
        libckpt.restore(state, path)
    assert_same(state, {"w": torch.zeros(2), "v": None})
    libckpt.restore(state, path, allow=[Config])
    assert_same(state, {"w": torch.ones(2), "v": Config(1)})


def test_load_disallowed_function_is_not_called(path, tmp_path):
    marker = tmp_path / "ran"
    loaded = save_and_load(
        {"v": Config(CallOnUnpickle(os.mkdir, str(marker)))}, path, allow=[Config]
    )
    assert loaded["v"].needs.endswith(".mkdir")
    with pytest.raises(libckpt.Error, match="mkdir"):
        libckpt.restore({"v": Config(None)}, path)
    assert not marker.exists()


def test_load_from_bytes_allowed_is_not_called(path):
    function = torch.storage._load_from_bytes
    loaded = save_and_load({"v": CallOnUnpickle(function, b"not a file")}, path, allow=[function])
    assert loaded["v"].needs == "torch.storage._load_from_bytes"


def test_save_tensor_inside_object_is_stored_as_tensor(path):
    weight = torch.arange(5.0)
    assert_same(save_and_load({"v": Config(weight)}, path, allow=[Config])["v"].value, weight)
    with libckpt.open(path) as checkpoint:
        assert_same(list(checkpoint.values()), [weight])


def test_save_opaque_value_round_trips(path, tmp_path):
    opaque = save_and_load({"v": Config(torch.ones(2))}, path)
    assert_same(save_and_load(opaque, tmp_path / "copy", allow=[Config])["v"].value, torch.ones(2))


@pytest.mark.parametrize("value", [lambda: 0, threading.Lock(), Config(x for x in ())])
def test_save_unpicklable_value_error_names_entry(path, tmp_path, value):
    with pytest.raises(libckpt.InvalidError, match="hooks/1"):
        libckpt.save({"w": torch.ones(2), "hooks": [0, value]}, path)
    assert list(tmp_path.iterdir()) == []
