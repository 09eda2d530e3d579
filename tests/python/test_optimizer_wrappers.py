"""Optimizers inside wrappers and containers are matched by name and resharded."""

import copy

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.states import Net, assert_same, take_snapshot, train_model
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.fsdp import fully_shard

import libckpt

FLAT_OPTIONS = dcp_state.StateDictOptions(flatten_optimizer_state_dict=True)


class CountingWrapper:
    """A wrapper whose state dict has an entry besides the optimizer's."""

    def __init__(self, optimizer):
        self.inner, self.count = optimizer, 0

    def state_dict(self):
        return {"base": self.inner.state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["base"])
        self.count = state["count"]


class DelegatingWrapper:
    def __init__(self, optimizer):
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


class CopyingWrapper(optim.Optimizer):
    """Derives from `Optimizer`, but returns a copy of the wrapped optimizer's state dict."""

    def __init__(self, optimizer):
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.inner = optimizer

    def state_dict(self):
        return copy.deepcopy(self.inner.state_dict())

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class OptimizerContainer(optim.Optimizer):
    """Has the interface of torchtitan's container: several optimizers, and a flat state dict."""

    def __init__(self, model, attribute="model_parts"):
        setattr(self, attribute, [model])
        self.model = model
        self.optimizers = [optim.AdamW(layer.parameters(), 0.01) for layer in model.children()]
        super().__init__(model.parameters(), {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self):
        return dcp_state.get_optimizer_state_dict(self.model, self.optimizers, options=FLAT_OPTIONS)

    def load_state_dict(self, state):
        dcp_state.set_optimizer_state_dict(self.model, self.optimizers, state, options=FLAT_OPTIONS)


def wrap_with_accelerate(optimizer):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(optimizer)


def wrap_with_fabric(optimizer):
    from lightning.fabric import Fabric

    return Fabric(accelerator="cpu").setup_optimizers(optimizer)


WRAPPERS = {
    "accelerate": wrap_with_accelerate,
    "fabric": wrap_with_fabric,
    "counting": CountingWrapper,
    "delegating": DelegatingWrapper,
    "copying": CopyingWrapper,
    "nested": lambda optimizer: DelegatingWrapper(CopyingWrapper(optimizer)),
}


def make_model(seed, order="ab"):
    model = Net(seed, order)
    if dist.is_initialized():
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def gather_state(model, optimizers):
    return {
        (name, key): value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, parameter in sorted(model.named_parameters())
        for optimizer in optimizers
        for key, value in sorted(optimizer.state.get(parameter, {}).items())
    }


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_optimizer_with_reordered_parameters_matches_by_name(path, wrapper):
    saved, target = Net(0), Net(1, order="ba")
    optimizers = [optim.Adam(model.parameters()) for model in (saved, target)]
    train_model(saved, optimizers[0], range(2))
    wrappers = list(map(WRAPPERS[wrapper], optimizers))
    wrappers[0].count = 2
    libckpt.save({"model": saved, "optim": wrappers[0]}, path)
    libckpt.restore({"model": target, "optim": wrappers[1]}, path)
    assert_same(take_snapshot(target, optimizers[1]), take_snapshot(saved, optimizers[0]))
    assert wrapper != "counting" or wrappers[1].count == 2


def test_fabric_module_uses_names_of_wrapped_module(path):
    from lightning.fabric import Fabric

    def make_model(seed):
        return nn.Sequential(Net(seed), nn.BatchNorm1d(2))

    fabric, target = Fabric(accelerator="cpu"), make_model(1)
    libckpt.save(fabric.setup(make_model(0)), path)
    assert_same(libckpt.load(path), make_model(0).state_dict())
    target[0].register_load_state_dict_pre_hook(lambda *_: None)
    libckpt.restore(fabric.setup(target), path)
    assert_same(target.state_dict(), make_model(0).state_dict())


def run_wrapped(path, wrapper, is_resumed):
    model = make_model(int(is_resumed), "ba" if is_resumed else "ab")
    optimizer = optim.Adam(model.parameters())
    state = {"model": model, "optim": WRAPPERS[wrapper](optimizer)}
    if is_resumed:
        libckpt.restore(state, path)
    else:
        train_model(model, optimizer, range(2))
        libckpt.save(state, path)
    result = {key: value.clone() for key, value in gather_state(model, [optimizer]).items()}
    train_model(model, optimizer, [2])
    return result


@pytest.mark.parametrize("wrapper", ["accelerate", "counting", "delegating"])
def test_wrapped_optimizer_under_fsdp_reshards(ranks, path, wrapper):
    expected = ranks.run(run_wrapped, 2, path, wrapper, False)[0]
    assert_same(ranks.run(run_wrapped, 1, path, wrapper, True)[0], expected)
    assert_same(ranks.run(run_wrapped, 2, path, wrapper, True)[0], expected)


class AppState:
    """Combines a model and an optimizer, with DCP's state dicts if `uses_dcp`."""

    def __init__(self, uses_dcp, seed):
        self.uses_dcp = uses_dcp
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        self.model = fully_shard(Net(seed, classes=1), mesh=mesh)  # Rank 1's head is empty.
        self.optimizer = optim.Adam(self.model.parameters())

    def state_dict(self):
        if self.uses_dcp:
            return dcp_state.get_state_dict(self.model, self.optimizer)
        return self.model.state_dict(), self.optimizer.state_dict()

    def load_state_dict(self, state):
        if self.uses_dcp:
            dcp_state.set_state_dict(
                self.model, self.optimizer, model_state_dict=state[0], optim_state_dict=state[1]
            )
        else:
            self.model.load_state_dict(state[0])
            self.optimizer.load_state_dict(state[1])


def resume_app_state(path, uses_dcp):
    saved, target = AppState(uses_dcp, 0), AppState(uses_dcp, 1)
    train_model(saved.model, saved.optimizer, range(2))
    libckpt.save({"app": saved}, path)
    libckpt.restore({"app": target}, path)
    for app in saved, target:
        train_model(app.model, app.optimizer, [2])
    assert_same(*(gather_state(app.model, [app.optimizer]) for app in (target, saved)))


@pytest.mark.parametrize("uses_dcp", [True, False])
def test_object_with_sharded_state_dicts_resumes(ranks, path, uses_dcp):
    ranks.run(resume_app_state, 2, path, uses_dcp)


def run_container(path, writer, attribute):
    model = make_model(0 if writer else 1)
    container = OptimizerContainer(model, attribute)
    state = {"model": model, "optim": container}
    if writer is None:
        libckpt.restore(state, path)
    else:
        train_model(model, container, range(2))
    if writer == "dcp":
        dcp.save({key: value.state_dict() for key, value in state.items()}, checkpoint_id=path)
    elif writer == "libckpt":
        libckpt.save(state, path)
    return gather_state(model, container.optimizers)


@pytest.mark.parametrize("attribute", ["model_parts", "stages"])
@pytest.mark.parametrize("writer", ["libckpt", "dcp"])
def test_optimizer_container_reshards(ranks, path, writer, attribute):
    expected = ranks.run(run_container, 2, path, writer, attribute)[0]
    assert len(expected) == 18
    assert_same(ranks.run(run_container, 3, path, None, attribute)[0], expected)


@pytest.mark.parametrize(
    ("module", "base"),
    [("deepspeed.runtime.engine", Net), ("deepspeed.runtime.zero.stage_1_and_2", CountingWrapper)],
)
def test_deepspeed_object_is_rejected_at_save_and_restore(path, module, base):
    engine = type("Engine", (base,), {"__module__": module})(0)
    with pytest.raises(libckpt.InvalidError, match="save_checkpoint"):
        libckpt.save({"model": engine}, path)
    libckpt.save({"model": Net(1)}, path)
    with pytest.raises(libckpt.InvalidError, match="load_checkpoint"):
        libckpt.restore({"model": engine}, path)
