"""Tensors of any dtype, memory layout and aliasing round-trip exactly."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.states import assert_same, get_raw_bytes, save_and_load
from torch import nn

import libckpt

DENSE_DTYPES = sorted(
    {
        value
        for value in vars(torch).values()
        if isinstance(value, torch.dtype) and not str(value).startswith("torch.q")
    },
    key=str,
)

VIEWS = {
    "transposed": lambda: torch.arange(15.0).reshape(3, 5).t(),
    "every second row": lambda: torch.arange(24.0).reshape(6, 4)[::2],
    "channels last": lambda: (
        torch.arange(120.0).reshape(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    ),
    "offset": lambda: torch.arange(10.0)[3:7],
    "diagonal": lambda: torch.arange(16.0).reshape(4, 4).diagonal(),
    "expanded": lambda: torch.arange(3.0).expand(4, 3),
    "overlapping": lambda: torch.arange(8.0).unfold(0, 3, 1),
    "conjugate": lambda: torch.tensor([1 + 2j, 3 - 4j]).conj(),
    "negative": lambda: torch.tensor([1 + 2j, 3 - 4j]).conj().imag,
    "scalar": lambda: torch.tensor(2.5),
    "empty": lambda: torch.empty(3, 0, 2),
    "across blocks": lambda: torch.arange(1001 * 777.0).reshape(1001, 777).t()[1:, ::3],
}

SPARSE_CONVERTERS = {
    "coo": lambda t: t.to_sparse(),
    "csr": lambda t: t.to_sparse_csr(),
    "csc": lambda t: t.to_sparse_csc(),
    "bsr": lambda t: t.to_sparse_bsr((2, 2)),
}


@pytest.mark.parametrize("dtype", DENSE_DTYPES, ids=str)
def test_tensor_any_dtype_round_trips_bit_exact(path, dtype):
    torch.manual_seed(0)
    bits = torch.randint(2 if dtype is torch.bool else 256, (3, 5 * dtype.itemsize)).byte()
    loaded = save_and_load({"t": bits.view(dtype)}, path)["t"]
    assert (loaded.dtype, loaded.shape) == (dtype, (3, 5))
    assert get_raw_bytes(loaded) == get_raw_bytes(bits)
    target = torch.zeros_like(bits)
    libckpt.restore({"t": target.view(dtype)}, path)
    assert torch.equal(target, bits)


@pytest.mark.parametrize("name", VIEWS)
def test_load_saved_view_returns_equal_elements(path, name):
    assert_same(save_and_load({"t": VIEWS[name]()}, path)["t"], VIEWS[name]())


@pytest.mark.parametrize("name", VIEWS)
def test_restore_into_view_sets_every_element(path, name):
    state = {"t": VIEWS[name]()}
    saved = torch.randn(state["t"].shape, dtype=state["t"].dtype)
    libckpt.save({"t": saved}, path)
    libckpt.restore(state, path)
    assert_same(state["t"], saved)


def draw_view(data, shape, dtype):
    """Returns a zero tensor, and a view of it with `shape` and arbitrary strides."""
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.integers(1, 3)) for _ in shape]
    base = torch.zeros([shape[d] * steps[d] + 1 for d in order], dtype=dtype)
    view = base[tuple(slice(1, None, steps[d]) for d in order)]
    return base, view.permute([order.index(d) for d in range(len(shape))])


@given(
    st.data(),
    st.lists(st.integers(0, 5), max_size=4),
    st.sampled_from([torch.uint8, torch.int16, torch.float32, torch.int64, torch.complex128]),
)
def test_restore_any_strides_writes_only_elements_of_view(path, data, shape, dtype):
    _, source = draw_view(data, shape, dtype)
    source.copy_((torch.arange(source.numel()) % 251 + 1).reshape(shape))
    base, target = draw_view(data, shape, dtype)
    libckpt.save({"t": source}, path)
    libckpt.restore({"t": target}, path)
    assert torch.equal(target, source)
    assert base.count_nonzero() == source.numel()


def test_save_small_view_omits_rest_of_storage(path):
    libckpt.save({"t": torch.randn(1 << 20)[:10]}, path)
    assert sum(file.stat().st_size for file in path.iterdir()) < 100_000


def test_save_many_small_tensors_uses_few_files(path):
    state = {f"t{i}": torch.full((3,), i) for i in range(2000)}
    assert_same(save_and_load(state, path), state)
    assert len(list(path.iterdir())) < 5


def test_save_views_of_one_storage_round_trip(path):
    base = torch.arange(16.0).reshape(4, 4)
    state = {"base": base, "t": base.t(), "row": base[0], "bits": base.view(torch.int32)}
    assert_same(save_and_load(state, path), state)


def make_tied_model(seed, is_tied=True):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(1000, 256), "out": nn.Linear(256, 1000, False)})
    if is_tied:
        model["out"].weight = model["embed"].weight
    return model


def test_save_tied_weight_is_stored_once_and_loads_tied(path):
    model = make_tied_model(0)
    loaded = save_and_load(model, path)
    assert_same(loaded, model.state_dict())
    assert loaded["embed.weight"].data_ptr() == loaded["out.weight"].data_ptr()
    assert sum(file.stat().st_size for file in path.iterdir()) < 1.1 * model["out"].weight.nbytes


@pytest.mark.parametrize("is_tied", [True, False])
def test_restore_tied_weight_preserves_ties_of_target(path, is_tied):
    libckpt.save(make_tied_model(0), path)
    target = make_tied_model(1, is_tied)
    libckpt.restore(target, path)
    assert_same(target.state_dict(), make_tied_model(0).state_dict())
    assert (target["out"].weight.data_ptr() == target["embed"].weight.data_ptr()) == is_tied


def test_restore_different_weights_into_tied_weight_raises(path):
    libckpt.save(make_tied_model(0, is_tied=False), path)
    with pytest.raises(libckpt.MismatchError, match=r"out\.weight"):
        libckpt.restore(make_tied_model(1), path)


def test_load_preserves_parameter_type_and_requires_grad(path):
    state = [
        nn.Parameter(torch.ones(2)),
        nn.Parameter(torch.ones(2), requires_grad=False),
        torch.ones(2, requires_grad=True),
        torch.ones(2),
    ]
    loaded = save_and_load(state, path)
    assert_same(loaded, state)
    assert [tensor.requires_grad for tensor in loaded] == [True, False, True, False]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", SPARSE_CONVERTERS)
def test_sparse_tensor_round_trips_with_layout(path, layout):
    saved = SPARSE_CONVERTERS[layout](torch.eye(4) * 3)
    assert_same(save_and_load({"t": saved}, path)["t"], saved)
    state = {"t": SPARSE_CONVERTERS[layout](torch.ones(4, 4))}
    libckpt.restore(state, path)
    assert_same(state["t"], saved)


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32], ids=str)
def test_quantized_tensor_round_trips_with_scales(path, dtype):
    values = torch.arange(6.0).reshape(2, 3)
    scales, zero_points = torch.tensor([0.1, 0.3]), torch.tensor([1, 2])
    state = [
        torch.quantize_per_tensor(values, 0.1, 3, dtype),
        torch.quantize_per_channel(values, scales, zero_points, 0, dtype),
    ]
    for loaded, saved in zip(save_and_load(state, path), state, strict=True):
        assert (loaded.dtype, loaded.qscheme()) == (dtype, saved.qscheme())
        assert_same(loaded.int_repr(), saved.int_repr())
        assert_same(loaded.dequantize(), saved.dequantize())


def test_save_meta_tensor_error_names_tensor(path):
    with pytest.raises(libckpt.InvalidError, match=r"model/weight.*meta"):
        libckpt.save({"model": nn.Linear(2, 2, device="meta")}, path)
    assert not path.exists()


def test_restore_increments_autograd_version(path):
    weight = nn.Parameter(torch.ones(2))
    libckpt.save({"w": torch.zeros(2)}, path)
    loss = weight.square().sum()
    libckpt.restore({"w": weight}, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
