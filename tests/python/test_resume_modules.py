"""Modules with wrappers, hooks, extra state and unusual layers are restored completely."""

import itertools

import pytest
import torch
from support.states import Net, assert_same, make_batch, take_snapshot, train_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations

import libckpt


def compile_model(model):
    return torch.compile(model, backend="eager")


def wrap_layers(model):
    model.a, model.b = checkpoint_wrapper(model.a), compile_model(model.b)
    return model


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "compiled": compile_model,
    "ddp of compiled": lambda model: DistributedDataParallel(compile_model(model)),
    "compiled ddp": lambda model: compile_model(DistributedDataParallel(model)),
    "data parallel": nn.DataParallel,
    "checkpointed": checkpoint_wrapper,
    "wrapped layers": wrap_layers,
}

LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(4, momentum=None),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "hooked spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "hooked weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "lazy linear": lambda: nn.LazyLinear(3),
    "lazy batch norm": nn.LazyBatchNorm1d,
}


class WithExtraState(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def restore_between_wrappers(saved_wrapper, target_wrapper, path):
    def make_state(seed, wrapper, step_count):
        model = Net(seed)
        layers = nn.ModuleDict(dict(model.named_children()))
        optimizer = torch.optim.Adam(model.parameters())
        train_model(model, optimizer, range(step_count))
        return layers, {"model": WRAPPERS[wrapper](model), "optim": optimizer}

    (original, saved), (resumed, target) = (
        make_state(0, saved_wrapper, 2),
        make_state(1, target_wrapper, 0),
    )
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(take_snapshot(resumed, target["optim"]), take_snapshot(original, saved["optim"]))
    assert list(libckpt.load(path)["model"]) == list(Net().state_dict())


@pytest.mark.parametrize(
    ("saved_wrapper", "target_wrapper"), list(itertools.product(WRAPPERS, repeat=2))
)
def test_restore_any_wrapper_from_any_wrapper_is_exact(ranks, path, saved_wrapper, target_wrapper):
    ranks.run(restore_between_wrappers, 1, saved_wrapper, target_wrapper, path)


def test_save_layer_named_like_wrapper_attribute_keeps_name(path):
    model = nn.ModuleDict({"module": nn.Linear(2, 2), "_orig_mod": nn.Linear(2, 2)})
    libckpt.save(model, path)
    assert_same(libckpt.load(path), model.state_dict())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("name", LAYERS)
def test_resume_special_layer_is_bit_exact(path, name):
    def make_state(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), LAYERS[name]())
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    saved, target = make_state(0), make_state(1)
    train_model(*saved.values(), range(3))
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    train_model(*saved.values(), range(3, 6))
    train_model(*target.values(), range(3, 6))
    assert_same(target["model"].state_dict(), saved["model"].state_dict())


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16], ids=str)
def test_restore_quantized_model_reproduces_outputs(path, dtype):
    saved, target = (torch.ao.quantization.quantize_dynamic(Net(s), dtype=dtype) for s in (0, 1))
    libckpt.save({"model": saved}, path)
    libckpt.restore({"model": target}, path)
    assert_same(target(make_batch(0)), saved(make_batch(0)))


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_restore_quantization_aware_model_resizes_scales(path):
    def make_model(seed):
        model = Net(seed)
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
        return torch.ao.quantization.prepare_qat(model)

    saved, target = make_model(0), make_model(1)
    saved(make_batch(0))
    libckpt.save({"model": saved}, path)
    libckpt.restore({"model": target}, path)
    assert_same(target.state_dict(), saved.state_dict())


@pytest.mark.parametrize("extra", [{"seen": torch.arange(5), 3: "x"}, torch.arange(5), None])
def test_restore_extra_state_of_any_shape_is_exact(path, extra):
    saved, target = WithExtraState(extra), WithExtraState(torch.zeros(1))
    libckpt.save({"model": nn.Sequential(saved)}, path)
    libckpt.restore({"model": nn.Sequential(target)}, path)
    assert_same(target.state_dict(), saved.state_dict())


def test_restore_post_hook_runs_once_with_restored_weights(path):
    saved, target, hook_weights = Net(0), Net(1), []
    target.a.register_load_state_dict_post_hook(
        lambda m, _: hook_weights.append(m.weight.detach().clone())
    )
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(hook_weights, [saved.a.weight.detach()])


def test_restore_pre_hook_modifies_loaded_values(path):
    def double_weight(module, entries, prefix, *_):
        entries[prefix + "weight"] = entries[prefix + "weight"] * 2

    saved, target = Net(0), Net(1)
    target.a.register_load_state_dict_pre_hook(double_weight)
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert torch.equal(target.a.weight, saved.a.weight * 2)


def test_restore_non_persistent_buffer_is_unchanged(path):
    saved, target = Net(0), Net(1)
    saved.register_buffer("cache", torch.ones(2), persistent=False)
    target.register_buffer("cache", torch.zeros(3), persistent=False)
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(target.cache, torch.zeros(3))
