"""`open` lists names and reads single tensors and slices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support.states import assert_same, flip_bit, list_part_files, make_training_state

import libckpt


@pytest.fixture(scope="module")
def opened_checkpoint(tmp_path_factory):
    """Yields a tensor that spans several blocks, and an open checkpoint that contains it."""
    tensor = torch.arange(37 * 101 * 211, dtype=torch.int32).reshape(37, 101, 211)
    path = tmp_path_factory.mktemp("dense")
    libckpt.save({"t": tensor}, path)
    with libckpt.open(path) as checkpoint:
        yield tensor, checkpoint


def test_keys_are_tensor_names(path):
    state = make_training_state(steps=1)
    libckpt.save(state, path)
    names = [name for name, _ in state["model"].named_parameters()]
    expected = {f"model/{name}" for name in names} | {
        f"optim/state/{name}/{key}" for name in names for key in ("step", "exp_avg", "exp_avg_sq")
    }
    with libckpt.open(path) as checkpoint:
        assert set(checkpoint.keys()) == expected
        assert_same(checkpoint["model/a.bias"], state["model"].a.bias.detach())


def test_keys_slash_and_percent_are_escaped(path):
    one, two, three, four = map(torch.tensor, range(4))
    libckpt.save({"a/b": one, "a": {"b": two}, "a%2Fb": three, "list": [{7: four}]}, path)
    with libckpt.open(path) as checkpoint:
        assert_same(
            dict(checkpoint), {"a%2Fb": one, "a/b": two, "a%252Fb": three, "list/0/7": four}
        )


@given(st.lists(st.text("a/%2F. \n\u00e9", max_size=4), unique=True, max_size=6))
def test_keys_distinct_dict_keys_have_distinct_names(path, keys):
    libckpt.save({"d": {key: torch.tensor(i) for i, key in enumerate(keys)}}, path)
    with libckpt.open(path) as checkpoint:
        assert [tensor.item() for tensor in checkpoint.values()] == list(range(len(keys)))


def test_keys_integer_and_equal_string_stay_distinct(path):
    saved = {1: torch.tensor(1), "1": torch.tensor(2)}
    libckpt.save(saved, path)
    state = {"1": torch.tensor(0), 1: torch.tensor(0)}
    libckpt.restore(state, path)
    assert state == saved
    with libckpt.open(path) as checkpoint:
        assert sorted(tensor.item() for tensor in checkpoint.values()) == [1, 2]


def test_info_returns_tensor_metadata(path):
    libckpt.save(make_training_state(steps=1), path)
    with libckpt.open(path) as checkpoint:
        info = checkpoint.info("model/head.weight")
        assert (info.dtype, info.shape, info.nbytes) == (torch.float32, (2, 4), 32)
        assert (info.device, info.role, info.per_rank) == (torch.device("cpu"), "parameter", False)
        assert checkpoint.info("optim/state/a.bias/exp_avg").role == "moment"
        assert checkpoint.info("optim/state/a.bias/step").role == "host_kept"


def has_positive_steps(index):
    items = index if isinstance(index, tuple) else (index,)
    return all((item.step or 1) > 0 for item in items if isinstance(item, slice))


@given(basic_indices((37, 101, 211), allow_newaxis=True).filter(has_positive_steps))
def test_slice_any_basic_index_equals_tensor_indexing(opened_checkpoint, index):
    tensor, checkpoint = opened_checkpoint
    assert_same(checkpoint.slice("t")[index], tensor[index])


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (37, IndexError),
        ((0, 0, 0, 0), IndexError),
        (slice(None, None, -1), libckpt.InvalidError),
        ([1, 2], libckpt.InvalidError),
    ],
)
def test_slice_unsupported_index_raises(opened_checkpoint, index, error):
    with pytest.raises(error):
        opened_checkpoint[1].slice("t")[index]


def test_slice_reads_only_overlapping_blocks(path):
    tensor = torch.arange(4 << 20, dtype=torch.int32).reshape(1024, -1)
    libckpt.save({"t": tensor}, path)
    flip_bit(list_part_files(path)[0], tensor.nbytes // 2)
    with libckpt.open(path) as checkpoint:
        assert_same(checkpoint.slice("t")[2:4], tensor[2:4])
        with pytest.raises(libckpt.DamagedError):
            checkpoint["t"]


def test_getitem_unknown_name_raises_key_error(opened_checkpoint):
    assert "u" not in opened_checkpoint[1]
    with pytest.raises(KeyError, match="'u'") as caught:
        opened_checkpoint[1]["u"]
    assert isinstance(caught.value, libckpt.Error)


def test_close_rejects_reads_and_keeps_returned_tensors(path):
    libckpt.save({"t": torch.ones(3)}, path)
    with libckpt.open(path) as checkpoint:
        tensor = checkpoint["t"]
    with pytest.raises(libckpt.InvalidError, match="closed"):
        checkpoint["t"]
    assert_same(tensor, torch.ones(3))
