"""Objects that a state refers to are restored in place, and references to them stay valid."""

import copy
import dataclasses
import functools
import itertools
import types
import weakref
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from support.states import Net, assert_same, make_training_state, take_state_snapshot, train_model
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import libckpt


class PhasedWarmUp(lr.LRScheduler):
    def __init__(self, optimizer, after):
        self.after, self.phase = after, self.warm_up
        self.get_epoch = functools.partial(self.add_to_epoch, 0)
        super().__init__(optimizer)

    def add_to_epoch(self, offset):
        return self.last_epoch + offset

    def warm_up(self):
        if self.get_epoch() == 2:
            self.phase = self.decay
        return [rate * (self.get_epoch() + 1) / 3 for rate in self.base_lrs]

    def decay(self):
        self.after.step()
        return self.after.get_last_lr()

    def get_lr(self):
        return self.phase()


class AttributeState:
    """A stateful object whose state dict is a copy of its attributes."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@dataclasses.dataclass(slots=True, frozen=True)
class SlottedRecord:
    value: object
    count: int = 0


HOLDERS = {
    "slots": SlottedRecord,
    "deep": lambda value: SlottedRecord(
        SlottedRecord(
            SlottedRecord(SlottedRecord(SlottedRecord(types.SimpleNamespace(value=value))))
        )
    ),
    "deque": lambda value: SlottedRecord(deque([value])),
    "partial": lambda value: functools.partial(SlottedRecord, value),
    "set": lambda value: SlottedRecord(frozenset([value])),
    "stateful": lambda value: AttributeState(value=value),
    "stateful of slots": lambda value: AttributeState(value=SlottedRecord(value)),
}
REFERENCES = {
    "model": lambda model: model,
    "parameter": lambda model: model.weight,
    "detached": lambda model: model.weight.detach(),
}


def make_layer(value):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data.fill_(value)
    return layer


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("step_count", [1, 4])
def test_nested_scheduler_and_methods_drive_target_optimizer(path, step_count):
    def make_state(seed):
        state = make_training_state(seed)
        return state | {
            "sched": PhasedWarmUp(state["optim"], lr.ExponentialLR(state["optim"], 0.5))
        }

    def take_steps(state, count):
        for step in range(count):
            train_model(state["model"], state["optim"], [step])
            state["sched"].step()

    saved, target = make_state(0), make_state(1)
    inner = target["sched"].after
    take_steps(saved, step_count)
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert target["sched"].after is inner
    assert target["sched"].phase.__self__ is target["sched"]
    for state in saved, target:
        take_steps(state, 4)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


def test_nested_object_without_target_is_rejected(path):
    libckpt.save({"outer": AttributeState(inner=AttributeState(count=1))}, path)
    with pytest.raises(libckpt.MismatchError, match="outer/inner"):
        libckpt.restore({"outer": AttributeState(inner=None)}, path)


def test_model_and_optimizer_in_stateful_object_are_matched_by_name(path):
    saved, target = make_training_state(0, 3), make_training_state(1, order="ba")
    libckpt.save({"trainer": AttributeState(**saved)}, path)
    trainer = AttributeState(**target)
    libckpt.restore({"trainer": trainer}, path)
    assert (trainer.model, trainer.optim, trainer.step) == (target["model"], target["optim"], 3)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


def test_second_reference_to_model_and_optimizer_stays_valid(path):
    saved, target = make_training_state(0, 3), make_training_state(1, 1)
    libckpt.save(
        {"callback": AttributeState(**saved), "slots": SlottedRecord(saved["optim"], 5), **saved},
        path,
    )
    callback, slots = AttributeState(**target), SlottedRecord(target["optim"])
    state = {"callback": callback, "slots": slots, **target}
    libckpt.restore(state, path)
    assert (callback.model, callback.optim, callback.step) == (target["model"], target["optim"], 3)
    assert state["slots"] is slots
    assert (slots.value, slots.count) == (target["optim"], 5)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize("holder", HOLDERS)
def test_holder_of_model_is_restored_in_place_or_rejected(path, holder, reference):
    def make_state(model):
        return {
            "step": model.weight[0, 0].item(),
            "holder": HOLDERS[holder](REFERENCES[reference](model)),
        }

    def save_and_restore():
        libckpt.save(make_state(make_layer(1)), path)
        libckpt.restore(state, path)

    model = make_layer(0)
    state = make_state(model)
    if is_rejected := holder == "set":
        with pytest.raises(libckpt.InvalidError, match="holds a model"):
            save_and_restore()
    else:
        save_and_restore()
    assert model.weight.unique().tolist() == [state["step"]] == [0 if is_rejected else 1]


def test_array_over_parameter_is_restored_in_place(path):
    libckpt.save({"w": make_layer(1).weight.detach().numpy()}, path)
    model = make_layer(0)
    libckpt.restore({"w": model.weight.detach().numpy()}, path)
    assert model.weight.unique().tolist() == [1]


def test_objects_in_extra_state_are_restored_in_place(path):
    class ExtraStateLinear(nn.Linear):
        def __init__(self, count):
            super().__init__(1, 1)
            self.extra = {"counter": AttributeState(count=count), "function": self.forward}

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    libckpt.save(ExtraStateLinear(3), path)
    target = ExtraStateLinear(0)
    expected = dict(target.extra)
    libckpt.restore(target, path)
    assert target.extra == expected
    assert expected["counter"].count == 3


@pytest.mark.parametrize("index", [0, slice(None)], ids=["row", "full"])
def test_dropped_tensor_that_other_data_uses_is_not_overwritten(path, index):
    class Cursor(AttributeState):
        def state_dict(self):
            return {"current": self.current}

    data = torch.zeros(2, 2)
    libckpt.save(Cursor(current=torch.ones(2, 2)[index]), path)
    target = Cursor(data=data, current=data[index])
    libckpt.restore(target, path)
    assert target.current.all()
    assert not data.any()


def test_saved_copy_of_model_with_reference_as_target_is_rejected(path):
    libckpt.save({"model": Net(0), "tracker": AttributeState(best=Net(1))}, path)
    model = Net(2)
    with pytest.raises(libckpt.MismatchError, match="tracker/best"):
        libckpt.restore({"model": model, "tracker": AttributeState(best=model)}, path)


def test_tensor_that_only_an_optimizer_trains_is_restored_in_place(path):
    def make_state(value):
        tensor = torch.full((1,), value, requires_grad=True)
        return tensor, {"optim": torch.optim.SGD([tensor]), "owner": AttributeState(tensor=tensor)}

    libckpt.save(make_state(1.0)[1], path)
    tensor, state = make_state(0.0)
    libckpt.restore(state, path)
    assert state["owner"].tensor is tensor
    assert tensor == 1


def test_references_to_groups_and_parameters_refer_to_target(path):
    def make_state(seed):
        state = make_training_state(seed)
        weight = state["model"].a.weight
        return state | {
            "warmup": AttributeState(
                groups=state["optim"].param_groups, late=None if seed else weight
            ),
            "average": SlottedRecord({weight: seed}),
        }

    libckpt.save(make_state(0), path)
    state = make_state(1)
    libckpt.restore(state, path)
    ((key, value),) = state["average"].value.items()
    assert state["warmup"].groups is state["optim"].param_groups
    assert state["warmup"].late is key is state["model"].a.weight
    assert value == 0


def test_set_proxy_and_array_that_refer_to_model_stay_valid(path):
    def make_state(model):
        view = AttributeState(array=model.a.weight.detach().numpy())
        return {
            "model": model,
            "set": set(model.parameters()),
            "proxy": weakref.proxy(model),
            "view": view,
        }

    libckpt.save(make_state(Net(0)), path)
    model = Net(1)
    state = make_state(model)
    libckpt.restore(state, path)
    assert set(map(id, state["set"])) == set(map(id, model.parameters()))
    assert state["view"].array.ctypes.data == model.a.weight.data_ptr()
    assert_same(model.state_dict(), Net(0).state_dict())


def test_generator_that_owner_copies_on_load_continues(path):
    class CopyingOwner(AttributeState):
        def load_state_dict(self, state):
            super().load_state_dict(copy.deepcopy(state))

    saved, target = (CopyingOwner(generator=np.random.default_rng(seed)) for seed in (0, 1))
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert target.generator.random() == saved.generator.random()


@pytest.mark.parametrize("target", [{}, defaultdict(AttributeState)], ids=["dict", "defaultdict"])
def test_saved_objects_for_empty_dict_are_rejected(path, target):
    libckpt.save({"meters": {"loss": AttributeState(count=1)}}, path)
    with pytest.raises(libckpt.MismatchError, match="meters/loss"):
        libckpt.restore({"meters": target}, path)


def test_history_next_to_nested_optimizer_may_change_size(path):
    saved, target = make_training_state(0, 2), make_training_state(1)
    libckpt.save({"trainer": AttributeState(**saved, losses=[torch.ones(3)])}, path)
    trainer = AttributeState(**target, losses=[torch.zeros(1), torch.zeros(1)])
    libckpt.restore({"trainer": trainer}, path)
    assert_same(trainer.losses, [torch.ones(3)])
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


def test_method_of_model_outside_state_is_rejected(path):
    model = make_layer(1)
    libckpt.save({"forward": model.forward, "model": model}, path)
    with pytest.raises(libckpt.InvalidError, match=r'"forward".*holds a model'):
        libckpt.restore({"forward": make_layer(0).forward}, path)


def test_stateful_object_keeps_tensor_address(path):
    libckpt.save({"average": AttributeState(values=[torch.ones(2)], grown=torch.ones(3))}, path)
    tensor = torch.zeros(2)
    target = AttributeState(values=[tensor], grown=torch.zeros(0))
    libckpt.restore({"average": target}, path)
    assert target.values[0].data_ptr() == tensor.data_ptr()
    assert_same([tensor, target.grown], [torch.ones(2), torch.ones(3)])


def test_stateful_object_with_alias_of_weight_does_not_overwrite_it(path):
    libckpt.save(
        {"model": make_layer(1), "average": AttributeState(value=torch.full((2, 2), 5.0))}, path
    )
    model = make_layer(0)
    average = AttributeState(value=model.weight.data)
    libckpt.restore({"model": model, "average": average}, path)
    assert (model.weight[0, 0], average.value[0, 0]) == (1, 5)


def test_state_dict_target_is_as_strict_as_its_module(path):
    torch.save(Net().state_dict(), path)
    model = Net(1, order="a")
    with pytest.raises(libckpt.MismatchError, match=r"b\.weight"):
        libckpt.restore(model.state_dict(), path)
    report = libckpt.restore({"a.bias": model.a.bias}, path)
    assert "b.weight" in report.skipped


def test_rng_with_invalid_state_changes_nothing(path):
    libckpt.save({"w": torch.ones(1), "rng": {"torch": torch.ones(3).byte()}}, path)
    state = {"w": torch.zeros(1), "rng": libckpt.RNG()}
    with pytest.raises(libckpt.MismatchError, match="generator 'torch'"):
        libckpt.restore(state, path)
    assert state["w"] == 0


@pytest.mark.parametrize("wrap", [lambda loader: loader, SlottedRecord], ids=["direct", "nested"])
def test_plain_data_loader_is_rejected(path, wrap):
    with pytest.raises(libckpt.InvalidError, match=r'"data".*StatefulDataLoader'):
        libckpt.save({"data": wrap(DataLoader(range(4)))}, path)
    assert not path.exists()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("order", [1, -1], ids=["rng first", "rng last"])
@pytest.mark.parametrize(("worker_count", "batch_count"), [(0, 0), (0, 2), (0, 4), (0, 5), (1, 2)])
def test_stateful_loader_without_generator_continues_random_numbers(
    path, order, worker_count, batch_count
):
    def make_state(seed):
        torch.manual_seed(seed)
        loader = StatefulDataLoader(range(8), batch_size=2, shuffle=True, num_workers=worker_count)
        return dict([("rng", libckpt.RNG()), ("data", loader)][::order])

    def iterate_epochs(loader):
        while True:
            for batch in loader:
                yield batch, torch.rand(1)

    saved = make_state(0)
    batches = iterate_epochs(saved["data"])
    list(itertools.islice(batches, batch_count))
    libckpt.save(saved, path)
    expected = list(itertools.islice(batches, 6))
    target = make_state(1)
    libckpt.restore(target, path)
    assert_same(list(itertools.islice(iterate_epochs(target["data"]), 6)), expected)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_wrapped_loader_with_epoch_set_after_restore_continues(path):
    def make_state():
        sampler = DistributedSampler(range(20), num_replicas=1, rank=0)
        loader = StatefulDataLoader(range(20), sampler=sampler)
        methods = {"state_dict": loader.state_dict, "load_state_dict": loader.load_state_dict}
        return loader, {"rng": libckpt.RNG(), "data": AttributeState(**methods)}

    def iterate_epoch(loader):
        loader.sampler.set_epoch(3)
        return ((batch, torch.rand(1)) for batch in loader)

    loader, state = make_state()
    batches = iterate_epoch(loader)
    next(batches)
    libckpt.save(state, path)
    expected = list(batches)
    loader, state = make_state()
    libckpt.restore(state, path)
    assert_same(list(iterate_epoch(loader)), expected)
