"""Optimizer state and learning rates follow their parameters, or the restore is rejected."""

import pytest
import torch
import torch.distributed as dist
from support.states import Net, assert_same, make_training_state, take_state_snapshot, train_model
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler as lr

import libckpt

SCHEDULERS = {
    "lambda": lambda o: lr.LambdaLR(o, lambda epoch: 0.5**epoch),
    "cyclic": lambda o: lr.CyclicLR(
        o, get_learning_rates(o), [2 * r for r in get_learning_rates(o)], 4
    ),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 5),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ConstantLR(o, 0.5)], [3]),
}


def get_learning_rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def make_scheduled_state(rates, scheduler, step_count=0):
    model = Net()
    groups = [{"params": getattr(model, name).parameters(), "lr": r} for name, r in rates.items()]
    optimizer = optim.SGD(groups, momentum=0.9)
    state = {"sched": SCHEDULERS[scheduler](optimizer), "model": model, "optim": optimizer}
    take_steps(state, step_count)
    return state


def take_steps(state, step_count):
    for step in range(step_count):
        train_model(state["model"], state["optim"], [step])
        state["sched"].step()


def test_optimizer_with_fewer_parameters_reports_extra_state(path):
    def make_state(layers):
        model = Net()
        groups = [{"params": getattr(model, name).parameters()} for name in layers]
        return {"model": model, "optim": optim.Adam(groups)}

    saved, target = make_state("ab"), make_state("a")
    train_model(*saved.values(), range(2))
    libckpt.save(saved, path)
    with pytest.raises(libckpt.MismatchError, match=r"optim/state/b\.weight"):
        libckpt.restore(target, path)
    assert not target["optim"].state
    report = libckpt.restore(target, path, strict=False)
    assert report.unexpected == ["optim/state/b.bias", "optim/state/b.weight"]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_scheduler_with_reversed_groups_keeps_rates_with_parameters(path, scheduler):
    saved = make_scheduled_state({"a": 1e-5, "b": 0.1}, scheduler, 2)
    target = make_scheduled_state({"b": 0.1, "a": 1e-5}, scheduler)
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    for state in saved, target:
        take_steps(state, 3)
    assert get_learning_rates(target["optim"]) == get_learning_rates(saved["optim"])[::-1]
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


def test_scheduler_that_saves_its_optimizer_keeps_rates_with_parameters(path):
    saved = make_scheduled_state({"a": 1e-5, "b": 0.1}, "restarts", 2)
    target = make_scheduled_state({"b": 0.1, "a": 1e-5}, "restarts")

    def make_checkpoint_state(state):
        scheduler = state["sched"]
        get_attributes = {"state_dict": lambda self: dict(vars(self))}
        scheduler.__class__ = type("Complete", (type(scheduler),), get_attributes)
        return {"model": state["model"], "sched": scheduler}

    libckpt.save(make_checkpoint_state(saved), path)
    libckpt.restore(make_checkpoint_state(target), path)
    for state in saved, target:
        take_steps(state, 3)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


def test_scheduler_with_function_per_group_and_reversed_groups_is_rejected(path):
    states = [make_scheduled_state(dict.fromkeys(order, 0.1), "lambda") for order in ("ab", "ba")]
    for state in states:
        state["sched"].lr_lambdas = [lambda epoch: 1, lambda epoch: 0.5**epoch]
    libckpt.save(states[0], path)
    with pytest.raises(libckpt.MismatchError, match="sched/lr_lambdas"):
        libckpt.restore(states[1], path)


def test_parameters_saved_as_copies_match_optimizer_state_by_name(path):
    def copy_entries(module, state_dict, *_):
        state_dict.update({key: value.clone() for key, value in state_dict.items()})

    saved, target = make_training_state(0, 2), make_training_state(1, order="ba")
    for state in saved, target:
        state["model"].register_state_dict_post_hook(copy_entries)
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


def test_scheduler_with_unknown_list_and_reversed_groups_is_rejected(path):
    saved = make_scheduled_state({"a": 1e-5, "b": 0.1}, "lambda", 2)
    target = make_scheduled_state({"b": 0.1, "a": 1e-5}, "lambda")
    saved["sched"].peaks, target["sched"].peaks = [1, 2], [0, 0]
    libckpt.save(saved, path)
    with pytest.raises(libckpt.MismatchError, match="sched/peaks"):
        libckpt.restore(target, path)
    assert not target["optim"].state


@pytest.mark.parametrize("scheduler", ["lambda", "cyclic", "restarts"])
def test_scheduler_with_excluded_groups_keeps_new_rate(path, scheduler):
    libckpt.save(make_scheduled_state({"a": 0.1}, scheduler, 2), path)
    target = make_scheduled_state({"a": 0.004}, scheduler)
    libckpt.restore(target, path, exclude=["optim/param_groups"])
    take_steps(target, 1)
    expected = make_scheduled_state({"a": 0.004}, scheduler, 3)
    assert get_learning_rates(target["optim"]) == get_learning_rates(expected["optim"])


@pytest.mark.parametrize("is_raw_state_dict", [False, True])
@pytest.mark.parametrize(
    ("saved", "target"),
    [("Adam", "Adamax"), ("Adamax", "Adam"), ("AdamW", "Adam"), ("Adam", "RAdam")],
)
def test_optimizer_of_other_class_is_rejected_with_both_names(
    path, saved, target, is_raw_state_dict
):
    model = Net()
    optimizer = getattr(optim, saved)(model.parameters())
    train_model(model, optimizer, [0])
    if (
        is_raw_state_dict
        and saved == "AdamW"
        and "decoupled_weight_decay" not in optimizer.defaults
    ):
        pytest.skip("this PyTorch gives Adam and AdamW equal state dicts")
    libckpt.save({"optim": optimizer.state_dict() if is_raw_state_dict else optimizer}, path)
    with pytest.raises(libckpt.MismatchError, match=f'"{saved}".*"{target}"'):
        libckpt.restore({"optim": getattr(optim, target)(model.parameters())}, path)


def test_optimizer_subclass_with_inherited_step_is_accepted(path):
    class AdamWSubclass(optim.AdamW):
        pass

    saved, target = make_training_state(0, 2), make_training_state(1)
    target["optim"] = AdamWSubclass(target["model"].parameters())
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


@pytest.mark.parametrize("shares_rate", [False, True])
def test_stepped_optimizer_keeps_tensor_addresses(path, shares_rate):
    def make_state(rate, step_count, shares_rate):
        model = Net(step_count)
        groups = [{"params": layer.parameters()} for layer in model.children()]
        for group in () if shares_rate else groups:
            group["lr"] = torch.tensor(rate)
        optimizer = optim.AdamW(groups, lr=torch.tensor(rate))
        train_model(model, optimizer, range(step_count))
        return {"model": model, "optim": optimizer}

    def list_tensors(optimizer):
        return get_learning_rates(optimizer) + [
            t for s in optimizer.state.values() for t in s.values()
        ]

    saved, target = make_state(0.25, 3, True), make_state(0.5, 1, shares_rate)
    tensors, groups = list_tensors(target["optim"]), list(target["optim"].param_groups)
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert list(map(id, list_tensors(target["optim"]))) == list(map(id, tensors))
    assert list(map(id, target["optim"].param_groups)) == list(map(id, groups))
    assert_same(tensors, list_tensors(saved["optim"]))


def test_optimizer_that_shares_groups_with_inner_optimizer_keeps_sharing(path):
    class GroupSharingOptimizer(optim.Optimizer):
        def __init__(self, rate):
            super().__init__(Net().parameters(), {})
            self.base = optim.SGD(self.param_groups, rate)
            self.param_groups = self.base.param_groups

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.base.param_groups = self.param_groups

    libckpt.save(GroupSharingOptimizer(0.5), path)
    target = GroupSharingOptimizer(1.0)
    libckpt.restore(target, path)
    assert target.param_groups is target.base.param_groups
    assert get_learning_rates(target.base) == [0.5]


@pytest.mark.parametrize("exclude", [[], ["optim/state", "optim/param_groups"]], ids=bool)
def test_rollback_drops_later_options_and_global_state_unless_excluded(path, exclude):
    state = make_training_state(0, 1)
    libckpt.save(state, path)
    optimizer = state["optim"]
    optimizer.param_groups[0]["swa_lr"] = optimizer.state["count"] = 1
    libckpt.restore(state, path, exclude=exclude)
    assert ("swa_lr" in optimizer.param_groups[0]) == ("count" in optimizer.state) == bool(exclude)


def test_shared_rate_tensor_with_different_saved_rates_is_split(path):
    model = Net()
    groups = [{"params": list(layer.parameters())} for layer in (model.a, model.b)]
    saved = [group | {"lr": torch.tensor(r)} for group, r in zip(groups, (1.0, 2.0), strict=True)]
    libckpt.save({"optim": optim.Adam(saved)}, path)
    target = optim.Adam(groups, lr=torch.tensor(0.5))
    libckpt.restore({"optim": target}, path)
    assert get_learning_rates(target) == [1, 2]


class RowScaledOptimizer(optim.Optimizer):
    """Its state has one value per row, so its shape differs from the parameter's."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            squares = parameter.grad.square().mean(1)
            state = self.state[parameter]
            state["rows"] = state["rows"] + squares if state else squares
            parameter -= 0.1 * parameter.grad / (state["rows"].sqrt().unsqueeze(1) + 1e-8)


def make_row_state(seed, is_sharded=True):
    torch.manual_seed(seed)
    model = nn.Linear(4, 6, bias=False)
    if is_sharded:
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "optim": RowScaledOptimizer(model.parameters())}


def run_row_training(path, is_resumed):
    state = make_row_state(int(is_resumed))
    if is_resumed:
        libckpt.restore(state, path)
        assert isinstance(state["optim"].state[state["model"].weight]["rows"], DTensor)
    else:
        train_model(*state.values(), range(2))
        libckpt.save(state, path)
    train_model(*state.values(), [2])
    return state["model"].weight.full_tensor().detach()


def test_dtensor_state_with_other_shape_uses_saved_placements(ranks, path):
    expected = ranks.run(run_row_training, 2, path, False)[0]
    assert_same(ranks.run(run_row_training, 2, path, True)[0], expected)
    torch.testing.assert_close(ranks.run(run_row_training, 3, path, True)[0], expected)


def restore_rows_saved_without_placements(path):
    state = make_row_state(1)
    with pytest.raises(libckpt.MismatchError, match="Take one optimizer step"):
        libckpt.restore(state, path)
    train_model(*state.values(), [0])
    libckpt.restore(state, path)
    return state["optim"].state[state["model"].weight]["rows"].full_tensor()


def test_dtensor_state_with_unknown_placements_needs_target_tensor(ranks, path):
    saved = make_row_state(0, is_sharded=False)
    train_model(*saved.values(), range(2))
    libckpt.save(saved, path)
    rows = ranks.run(restore_rows_saved_without_placements, 2, path)[0]
    assert_same(rows, saved["optim"].state[saved["model"].weight]["rows"])
