"""Non-tensor values round-trip with their types and keys."""

import argparse
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.states import assert_same, save_and_load

import libckpt

VALUES = {
    "none": None,
    "bools": [True, False],
    "integers": [0, -1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 7**900],
    "floats": [0.0, -0.0, float("nan"), float("inf"), 5e-324, 1.0],
    "complex": 1 - 2j,
    "text": ["", "a\0b", "\u00e9\U0001f600", "\udc80"],
    "bytes": [b"", bytes(range(256)), bytes(range(256)) * 9000, bytearray(b"ab")],
    "empty containers": [{}, [], (), set(), frozenset(), deque(), Counter(), OrderedDict()],
    "sets": [{1, "a", (2, 3)}, frozenset({None})],
    "keys": {1: "a", "1": "b", None: "c", 2.5: "d", (1, "x"): "e", b"k": "f", False: "g"},
    "OrderedDict": OrderedDict(z=1, a=2),
    "Counter": Counter({30: 2, 10: 1}),
    "defaultdict": [defaultdict(list, a=[1]), defaultdict(int), defaultdict(None, b=2)],
    "deque": [deque([1, 2], maxlen=5), deque([torch.ones(2)])],
    "paths": [pathlib.Path("runs/a"), pathlib.PurePosixPath("/x"), pathlib.PureWindowsPath("c:/x")],
    "Namespace": argparse.Namespace(lr=0.1, nested=argparse.Namespace(w=torch.ones(2))),
    "torch types": [torch.bfloat16, torch.device("cuda:3"), torch.device("cpu"), torch.Size([2])],
    "NumPy scalars": [np.float32(1.5), np.float64(2), np.int8(-3), np.bool_(True), np.str_("a")],
    "NumPy dtypes": [np.dtype("<f2"), np.dtype(">i4"), np.dtype([("a", "u1")])],
    "range": range(1, 9, 2),
}

ARRAYS = {
    "float16": np.arange(6, dtype=np.float16).reshape(2, 3),
    "uint64": np.array([2**64 - 1], np.uint64),
    "bool": np.array([True, False]),
    "complex128": np.array([1 + 2j]),
    "longdouble": np.array([1, 2], np.longdouble) / 3,
    "big-endian": np.arange(4, dtype=">i4"),
    "datetime": np.array(["2020-01-02", "NaT"], "datetime64[ms]"),
    "timedelta": np.array([3], "timedelta64[h]"),
    "unicode": np.array(["a", "\u00e9tude"]),
    "bytes": np.array([b"ab", b"c"]),
    "structured": np.array([(1, 2.5)], [("a", "u1"), ("b", ">f8")]),
    "aligned structure": np.array([(1, 2.5)], np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    "field of a structure": np.array([(1, 2.5), (2, 3.5)], [("a", "u1"), ("b", "f8")])["b"],
    "objects": np.array([{"a": 1}, None, [2]], object),
    "variable strings": np.array(
        ["a", "b" * 40], "T" if hasattr(np.dtypes, "StringDType") else "U"
    ),
    "scalar": np.array(3.0),
    "empty": np.zeros((0, 3), np.int16),
    "column-major": np.asfortranarray(np.arange(15.0).reshape(3, 5)),
    "reversed": np.arange(12).reshape(3, 4)[::-1, ::-2],
    "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
}

keys = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.binary(max_size=3)
numbers = st.lists(st.integers(-99, 99), max_size=4)
leaves = keys | st.floats() | numbers.map(torch.tensor) | numbers.map(np.array)


def make_container_strategy(children):
    lists = st.lists(children, max_size=4)
    dicts = st.dictionaries(keys | st.tuples(keys, keys), children, max_size=4)
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(deque),
        dicts,
        dicts.map(OrderedDict),
        dicts.map(lambda entries: defaultdict(list, entries)),
        st.sets(keys, max_size=3),
    )


trees = st.recursive(leaves, make_container_strategy, max_leaves=12)


@pytest.mark.parametrize("name", VALUES)
def test_plain_value_round_trips(path, name):
    assert_same(save_and_load({"v": VALUES[name]}, path), {"v": VALUES[name]})


@pytest.mark.parametrize("name", VALUES)
def test_restore_placeholder_is_replaced_by_value(path, name):
    libckpt.save({"v": VALUES[name]}, path)
    state = {"v": None}
    libckpt.restore(state, path)
    assert_same(state["v"], VALUES[name])


@pytest.mark.parametrize("name", ARRAYS)
def test_load_array_is_equal_and_writable(path, name):
    loaded = save_and_load({"v": ARRAYS[name]}, path)["v"]
    assert_same(loaded, ARRAYS[name])
    assert loaded.flags.writeable


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="needs NumPy 2")
def test_numpy_string_dtype_round_trips(path):
    assert_same(save_and_load([np.dtype("T")], path), [np.dtype("T")])


@given(trees)
def test_generated_tree_round_trips(path, tree):
    assert_same(save_and_load(tree, path), tree)


@given(trees)
def test_restore_generated_tree_into_loaded_copy_changes_nothing(path, tree):
    state = save_and_load({"tree": tree}, path)
    report = libckpt.restore(state, path)
    assert_same(state, {"tree": tree})
    assert report.missing == report.unexpected == []


def test_restore_plain_container_is_replaced(path):
    libckpt.save({"losses": [1.0, 2.0], "config": {"a": 1}}, path)
    state = {"losses": [9.0] * 5, "config": {"b": 2}}
    libckpt.restore(state, path)
    assert state == {"losses": [1.0, 2.0], "config": {"a": 1}}


@pytest.mark.parametrize("make_container", [list, tuple, lambda items: {str(i): i for i in items}])
@pytest.mark.parametrize("saved_length", [0, 5, 3000])
def test_restore_long_scalar_container_is_replaced(path, make_container, saved_length):
    libckpt.save(
        {"outer": {"values": make_container(range(saved_length)), "weight": torch.ones(1)}}, path
    )
    state = {"outer": {"values": make_container(range(-2000, 0)), "weight": torch.zeros(1)}}
    libckpt.restore(state, path)
    assert state["outer"]["values"] == make_container(range(saved_length))


def test_restore_tensor_after_many_scalars_is_updated_in_place(path):
    libckpt.save({"values": [*range(2000), torch.ones(3)]}, path)
    target = torch.zeros(3)
    state = {"values": [0] * 2000 + [target]}
    libckpt.restore(state, path)
    assert state["values"][:-1] == list(range(2000))
    assert state["values"][-1] is target and target.tolist() == [1, 1, 1]


def test_restore_long_root_dict_updates_each_entry(path):
    libckpt.save({str(i): i for i in range(2000)}, path)
    state = {str(i): -1 for i in range(2000)}
    libckpt.restore(state, path)
    assert state == {str(i): i for i in range(2000)}


def test_save_cyclic_container_raises(path):
    loop = []
    loop.append(loop)
    with pytest.raises(libckpt.InvalidError, match="loop"):
        libckpt.save({"loop": loop}, path)
    assert not path.exists()
