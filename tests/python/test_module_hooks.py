"""`restore` equals `load_state_dict` for modules with versions, hooks and overrides."""

import copy
import math
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from support.states import Net, assert_same, make_training_state, take_state_snapshot
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import libckpt


@pytest.fixture(params=["small", "large"])
def model_size(request, monkeypatch):
    """Above a size limit, only the entries under hooks go through `load_state_dict`."""
    if request.param == "large":
        monkeypatch.setattr(libckpt._modules, "_MAX_FULL_LOAD_BYTES", 0)


class ScaleV1(nn.Module):
    _version = 1

    def __init__(self, value):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([value]))


class ScaleV2(ScaleV1):
    """Version 2 stores the logarithm of the scale."""

    _version = 2

    def _load_from_state_dict(self, state_dict, prefix, metadata, *arguments):
        if metadata.get("version", 1) < 2:
            state_dict[prefix + "scale"] = state_dict[prefix + "scale"].log()
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)


class LinearWithBuffer(nn.Linear):
    def __init__(self, cache=None):
        super().__init__(2, 2)
        self.register_buffer("cache", cache)


def clone_state(module):
    return copy.deepcopy(module.state_dict())


def rename_old_keys(module, state_dict, prefix, *_):
    for key in [key for key in state_dict if key.startswith(prefix + "old.")]:
        state_dict[key.replace("old.", "a.")] = state_dict.pop(key)


def make_old_state():
    return OrderedDict((k.replace("a.", "old."), v) for k, v in Net(0).state_dict().items())


def make_renaming_net(**options):
    model = Net(1, **options)
    model.register_load_state_dict_pre_hook(rename_old_keys)
    return model


WRAPPERS = {
    "plain": lambda module: module,
    "parallel": nn.DataParallel,
    "compiled": lambda module: torch.compile(module, backend="eager"),
    "checkpointed": checkpoint_wrapper,
}


@pytest.mark.parametrize("format", ["ckpt", "torch", "safetensors", "hdf5", "dcp"])
@pytest.mark.parametrize(("saved", "expected"), [(ScaleV1, math.log(4)), (ScaleV2, 4)])
def test_version_in_any_format_reaches_load_hook(path, format, saved, expected):
    libckpt.save({"model": nn.Sequential(saved(4.0))}, path, format=format)
    target = nn.Sequential(ScaleV2(0.0))
    libckpt.restore({"model": target}, path)
    assert target[0].scale.item() == pytest.approx(expected)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("saved", "expected"), [(ScaleV1, math.log(4)), (ScaleV2, 4)])
@pytest.mark.usefixtures("model_size")
def test_version_under_wrappers_and_rename_reaches_load_hook(path, wrapper, saved, expected):
    torch.save({"net": nn.DataParallel(nn.Sequential(saved(4.0))).state_dict()}, path)
    layer = ScaleV2(0.0)
    target = WRAPPERS[wrapper](nn.Sequential(WRAPPERS[wrapper](layer)))
    libckpt.restore({"model": target}, path, rename={"net": "model"})
    assert layer.scale.item() == pytest.approx(expected)


@pytest.mark.usefixtures("model_size")
def test_version_hook_with_excluded_entry_leaves_it_unchanged(path):
    libckpt.save(nn.Sequential(ScaleV1(4.0), ScaleV1(4.0)), path)
    target = nn.Sequential(ScaleV2(7.0), ScaleV2(7.0))
    libckpt.restore(target, path, exclude="0")
    assert [layer.scale.item() for layer in target] == pytest.approx([7, math.log(4)])


def test_batch_norm_without_counter_is_accepted(path):
    saved = nn.BatchNorm1d(3)
    saved(torch.randn(4, 3))
    entries = {k: v for k, v in saved.state_dict().items() if k != "num_batches_tracked"}
    torch.save(entries, path)
    target, expected = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    expected.load_state_dict(entries)
    libckpt.restore(target, path)
    assert_same(target.state_dict(), expected.state_dict())


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.usefixtures("model_size")
def test_renaming_hook_receives_unknown_keys_and_keeps_addresses(path, wrapper):
    libckpt.save({"model": make_old_state()}, path)
    target = make_renaming_net()
    addresses = [parameter.data_ptr() for parameter in target.parameters()]
    report = libckpt.restore({"model": WRAPPERS[wrapper](target)}, path)
    assert_same(target.state_dict(), Net(0).state_dict())
    assert [parameter.data_ptr() for parameter in target.parameters()] == addresses
    assert report.missing == report.unexpected == []


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.update(extra=torch.ones(1)), "model/extra"),
        (lambda state: state.pop("head.bias"), "model/head.bias"),
        (lambda state: state.update({"head.bias": torch.ones(5)}), r"head.bias.*\[5\]"),
        (lambda state: state.update({"old.bias": torch.ones(4).double()}), "cast=True"),
    ],
)
@pytest.mark.usefixtures("model_size")
def test_hook_with_remaining_mismatch_changes_nothing(path, edit, message):
    saved = make_old_state()
    edit(saved)
    libckpt.save({"model": saved, "w": torch.ones(1)}, path)
    state = {"model": make_renaming_net(), "w": torch.zeros(1)}
    with pytest.raises(libckpt.MismatchError, match=message) as caught:
        libckpt.restore(state, path)
    assert "partly" not in str(caught.value)
    assert_same(state["model"].state_dict(), Net(1).state_dict())
    assert state["w"] == 0


@pytest.mark.usefixtures("model_size")
def test_renaming_hook_with_optimizer_matches_state_by_position(path):
    saved = make_training_state(0, 2)
    layers = saved["model"]._modules
    renamed = nn.ModuleDict({"old" if key == "a" else key: layer for key, layer in layers.items()})
    libckpt.save({"optim": saved["optim"], "model": renamed}, path)
    model = make_renaming_net()
    target = {"optim": torch.optim.AdamW(model.parameters()), "model": model}
    libckpt.restore(target, path)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


@pytest.mark.usefixtures("model_size")
def test_hook_without_strict_reports_remaining_names(path):
    saved = make_old_state()
    saved["extra"] = saved.pop("head.bias")
    libckpt.save(saved, path)
    target = make_renaming_net()
    report = libckpt.restore(target, path, strict=False)
    assert (report.missing, report.unexpected) == (["head.bias"], ["extra"])
    assert not {"head.bias", "extra"} & set(report.restored)
    assert_same(target.a.state_dict(), Net(0).a.state_dict())


def swap_layers(module, state_dict, *_):
    state_dict["a.weight"], state_dict["b.weight"] = state_dict["b.weight"], state_dict["a.weight"]


def transpose_weight(module, state_dict, *_):
    state_dict["a.weight"] = state_dict["a.weight"].t()


def blend_with_target(module, state_dict, *_):
    state_dict["a.weight"] = (state_dict["a.weight"] + module.a.weight) / 2


@pytest.mark.parametrize("hook", [swap_layers, transpose_weight, blend_with_target])
@pytest.mark.usefixtures("model_size")
def test_pre_hook_that_edits_values_equals_load_state_dict(path, hook):
    libckpt.save(Net(0), path)
    target, expected = Net(1), Net(1)
    for model in target, expected:
        model.register_load_state_dict_pre_hook(hook)
    expected.load_state_dict(Net(0).state_dict())
    libckpt.restore(target, path)
    assert_same(target.state_dict(), expected.state_dict())


def test_hook_that_drops_matching_key_changes_nothing(path):
    libckpt.save(Net(0), path)
    target = Net(1)
    target.b.register_load_state_dict_pre_hook(lambda _, entries, *__: entries.pop("b.bias"))
    with pytest.raises(libckpt.MismatchError, match=r"missing.*b\.bias"):
        libckpt.restore(target, path)
    assert_same(target.state_dict(), Net(1).state_dict())


@pytest.mark.parametrize("resizes_parameter", [True, False])
@pytest.mark.usefixtures("model_size")
def test_hook_with_other_shape_keeps_optimizer_state_consistent(path, resizes_parameter):
    def match_shapes(module, state_dict, *_):
        if resizes_parameter:
            module.w.data = torch.empty_like(state_dict["w"])
        else:
            state_dict["w"] = state_dict["w"][:2]

    def make_state(size):
        model = nn.ParameterDict({"w": torch.ones(size)})
        model.register_load_state_dict_pre_hook(match_shapes)
        return {"optim": torch.optim.Adam(model.parameters()), "model": model}

    saved, target = make_state(5), make_state(2)
    saved["model"].w.sum().backward()
    saved["optim"].step()
    libckpt.save(saved, path)
    if resizes_parameter:
        libckpt.restore(target, path)
    else:
        with pytest.raises(libckpt.MismatchError, match=r"shape \[5\]"):
            libckpt.restore(target, path)
    assert_same(
        take_state_snapshot(target),
        take_state_snapshot(saved if resizes_parameter else make_state(2)),
    )


@pytest.mark.parametrize("options", [{"strict": False}, {"exclude": "hooked"}], ids=str)
def test_hooked_module_without_saved_entries_is_not_loaded(path, options):
    libckpt.save({"model": Net(0)}, path)
    hooked, calls = nn.Sequential(nn.BatchNorm1d(1)), []
    hooked.register_load_state_dict_pre_hook(lambda *_: calls.append(None))
    report = libckpt.restore({"model": Net(1), "hooked": hooked}, path, **options)
    assert len(report.missing) == (5 if "strict" in options else 0)
    assert not calls


def test_post_hook_that_clears_missing_keys_suppresses_error(path):
    libckpt.save(Net(0, order="a"), path)
    target = Net(1)
    target.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    libckpt.restore(target, path)
    assert_same(target.head.state_dict(), Net(0, order="a").head.state_dict())


class ExtraStateNet(Net):
    """Calls `callback(self)` in `set_extra_state`, which runs before the submodules load."""

    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        self.callback(self)


def make_hooked_net(seed, hook_kind, callback):
    if hook_kind == "extra state":
        model = ExtraStateNet(seed)
        model.callback = callback
    elif hook_kind == "post-hook":
        model = Net(seed)
        model.a.register_load_state_dict_post_hook(lambda *_: callback(model))
    else:
        model = Net(seed)
        model.a.register_load_state_dict_pre_hook(lambda *_: callback(model))
    return model


def zero_weight(model):
    model.b.weight.data.zero_()


def permute_weight(model):
    model.b.weight.data.copy_(model.b.weight.flip(0))


def replace_weight(model):
    model.b.weight = nn.Parameter(torch.zeros_like(model.b.weight))


def record_weight(model):
    model.recorded = model.b.weight.detach().clone()


HOOK_KINDS = ["extra state", "post-hook", "pre-hook"]


@pytest.mark.parametrize("hook_kind", HOOK_KINDS)
@pytest.mark.parametrize("callback", [zero_weight, permute_weight, replace_weight, record_weight])
def test_hook_that_accesses_later_submodule_equals_load_state_dict(path, hook_kind, callback):
    saved, target, expected = (make_hooked_net(seed, hook_kind, callback) for seed in (0, 1, 1))
    expected.load_state_dict(saved.state_dict())
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(target.state_dict(), expected.state_dict())
    assert_same(getattr(target, "recorded", None), getattr(expected, "recorded", None))


@pytest.mark.parametrize("hook_kind", HOOK_KINDS)
@pytest.mark.parametrize("callback", [zero_weight, permute_weight, replace_weight])
def test_hook_that_writes_direct_entry_is_rejected(path, monkeypatch, hook_kind, callback):
    monkeypatch.setattr(libckpt._modules, "_MAX_FULL_LOAD_BYTES", 0)
    libckpt.save(make_hooked_net(0, hook_kind, callback), path)
    with pytest.raises(libckpt.MismatchError, match=r'wrote to "b\.weight"'):
        libckpt.restore(make_hooked_net(1, hook_kind, callback), path)


@pytest.mark.usefixtures("model_size")
def test_post_hook_that_writes_earlier_submodule_equals_load_state_dict(path):
    target, expected = Net(1), Net(1)
    for model in target, expected:
        model.head.register_load_state_dict_post_hook(lambda *_, model=model: zero_weight(model))
    expected.load_state_dict(Net(0).state_dict())
    libckpt.save(Net(0), path)
    libckpt.restore(target, path)
    assert_same(target.state_dict(), expected.state_dict())


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (4, 6)])
def test_checksum_depends_on_values_only(dtype, shape):
    compute_checksum = libckpt._assign.compute_checksum
    ones = torch.ones(shape, dtype=dtype)
    assert compute_checksum(ones) == compute_checksum(torch.ones((), dtype=dtype).expand(shape))
    assert (compute_checksum(ones) == compute_checksum(torch.zeros_like(ones))) == (0 in shape)


def test_override_that_is_not_strict_reports_skipped_names(path):
    class NonStrictNet(Net):
        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict, strict=False)

    libckpt.save(Net(0), path)
    assert sorted(libckpt.restore(NonStrictNet(1, order="a"), path).skipped) == [
        "b.bias",
        "b.weight",
    ]


def test_computed_entry_without_loader_is_restored_or_rejected(path):
    class ComputedEntryLinear(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "norm"] = self.weight.detach().norm()
            destination[prefix + "count"] = torch.tensor(self.count)

    saved, target = ComputedEntryLinear(2, 2), ComputedEntryLinear(2, 2)
    saved.count, target.count = 1, 2
    libckpt.save(saved, path)
    before = clone_state(target)
    with pytest.raises(libckpt.MismatchError, match="count"):
        libckpt.restore(target, path)
    assert_same(target.state_dict(), before)
    target.count = 1
    libckpt.restore(target, path)
    assert_same(target.state_dict(), saved.state_dict())


@pytest.mark.parametrize("saved", [None, torch.arange(3.0)])
@pytest.mark.parametrize("current", [None, torch.zeros(3)])
def test_buffer_that_starts_as_none_is_restored(path, saved, current):
    libckpt.save({"model": nn.Sequential(LinearWithBuffer(saved))}, path)
    target = LinearWithBuffer(current)
    libckpt.restore({"model": nn.Sequential(target)}, path)
    assert_same(target.cache, saved)


def test_batch_norm_without_statistics_rejects_saved_statistics(path):
    libckpt.save(nn.BatchNorm1d(2), path)
    target = nn.BatchNorm1d(2, track_running_stats=False)
    with pytest.raises(libckpt.MismatchError, match="running_mean"):
        libckpt.restore(target, path)
    assert target.running_mean is None


@pytest.mark.parametrize("saved", [torch.arange(3.0).expand(2, 3), torch.arange(6.0).view(2, 3)])
def test_expanded_buffer_is_restored(path, saved):
    libckpt.save(LinearWithBuffer(saved), path)
    target = LinearWithBuffer(torch.zeros(3).expand(2, 3))
    buffer, address = target.cache, target.cache.data_ptr()
    libckpt.restore(target, path)
    assert_same(buffer, saved)
    assert (target.cache.data_ptr() == address) == (saved.stride(0) == 0)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensor_is_restored(path, layout):
    def make_state(value):
        rows = [torch.full((length, 2), value) for length in (1, 3)]
        tensors = [torch.nested.nested_tensor(rows, layout=layout) for _ in range(2)]
        return {"model": LinearWithBuffer(tensors[0]), "tensor": tensors[1]}

    saved, target = make_state(1.0), make_state(0.0)
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(target["model"].cache.unbind(), saved["model"].cache.unbind())
    assert_same(target["tensor"].unbind(), saved["tensor"].unbind())


def test_scalar_saved_as_vector_is_accepted(path):
    libckpt.save(LinearWithBuffer(torch.ones(1)), path)
    target = LinearWithBuffer(torch.tensor(0.0))
    libckpt.restore(target, path)
    assert_same(target.cache, torch.tensor(1.0))


def restore_renamed_shards(path):
    target = fully_shard(make_renaming_net(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    libckpt.restore(target, path)
    return {key: value.full_tensor() for key, value in target.state_dict().items()}


def test_renaming_hook_under_fsdp_receives_shards(ranks, path):
    libckpt.save(make_old_state(), path)
    for result in ranks.run(restore_renamed_shards, 2, path):
        assert_same(result, dict(Net(0).state_dict()))


def restore_hooked_stage(path):
    saved, target = (nn.ModuleDict({f"stage{dist.get_rank()}": Net(seed)}) for seed in (0, 1))
    keys = []
    target.register_load_state_dict_pre_hook(lambda _, state_dict, *__: keys.extend(state_dict))
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert keys == list(saved.state_dict())
    assert_same(target.state_dict(), saved.state_dict())


def test_hook_of_pipeline_stage_receives_no_other_stage(ranks, path):
    ranks.run(restore_hooked_stage, 2, path)


def restore_with_one_failing_rank(path):
    state = {"model": make_renaming_net(classes=2 + dist.get_rank())}
    before = clone_state(state["model"])
    with pytest.raises(libckpt.MismatchError, match="head"):
        libckpt.restore(state, path)
    assert_same(state["model"].state_dict(), before)


def test_hook_failure_on_one_rank_rolls_back_all(ranks, path):
    libckpt.save({"model": make_old_state()}, path)
    ranks.run(restore_with_one_failing_rank, 2, path)
