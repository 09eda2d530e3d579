"""A run resumed with any optimizer or scheduler equals an uninterrupted run."""

import inspect

import pytest
import torch
from support.states import (
    Net,
    assert_same,
    make_batch,
    make_training_state,
    take_snapshot,
    take_state_snapshot,
    train_model,
)
from torch import nn, optim
from torch.optim import lr_scheduler as lr
from torch.optim import swa_utils

import libckpt

OPTIMIZERS = {
    "ASGD": {"t0": 2},
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adamax": {},
    "LBFGS": {"max_iter": 2, "history_size": 4},
    "Muon": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "SparseAdam": {},
}


class StatefulDecay:
    """A stateful learning rate function."""

    def __init__(self):
        self.call_count = 0

    def __call__(self, epoch):
        self.call_count += 1
        return 0.9**self.call_count


SCHEDULERS = {
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.StepLR(o, 2), lr.ExponentialLR(o, 0.9)]),
    "ConstantLR": lambda o: lr.ConstantLR(o, total_iters=6),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 7),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 3, mode="triangular2"),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "LambdaLR": lambda o: lr.LambdaLR(o, StatefulDecay()),
    "LinearLR": lambda o: lr.LinearLR(o, total_iters=6),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, 6, 6]),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda epoch: 1 - epoch / 20),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.1, total_steps=12),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 8, 2),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=2),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ExponentialLR(o, 0.8)], [6]),
    "StepLR": lambda o: lr.StepLR(o, 3),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.01, anneal_epochs=7),
}


def list_subclass_names(module, base):
    return sorted(
        name
        for name, cls in inspect.getmembers(module, inspect.isclass)
        if issubclass(cls, base) and cls is not base and not name.startswith("_")
    )


def assert_resumes_exactly(path, make_state, take_step, save_step=4):
    """`make_state(seed)` builds a state, and `take_step(state, i)` runs training step `i`."""
    original, resumed = make_state(0), make_state(1)
    for i in range(save_step):
        take_step(original, i)
    libckpt.save(original, path)
    libckpt.restore(resumed, path)
    for i in range(save_step, 10):
        take_step(original, i)
        take_step(resumed, i)
    for key, value in original.items():
        if isinstance(value, optim.Optimizer):
            assert_same(resumed[key].state_dict()["state"], value.state_dict()["state"], key)
            assert resumed[key].state_dict()["param_groups"] == value.state_dict()["param_groups"]
        else:
            assert_same(resumed[key].state_dict(), value.state_dict(), key)


def take_training_step(state, i):
    train_model(state["model"], state["optim"], [i])


@pytest.mark.parametrize("save_step", [0, 4])
@pytest.mark.parametrize("name", list_subclass_names(optim, optim.Optimizer))
def test_resume_every_optimizer_is_bit_exact(path, name, save_step):
    def make_state(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(*(nn.Linear(4, 4, bias=name != "Muon") for _ in range(2)))
        if name == "SparseAdam":
            model = nn.Embedding(5, 4, sparse=True)
        optimizer = getattr(optim, name)(model.parameters(), 0.01 + seed, **OPTIMIZERS[name])
        return {"model": model, "optim": optimizer}

    def take_step(state, i):
        def closure():
            state["optim"].zero_grad()
            inputs = torch.tensor([i % 5, 2]) if name == "SparseAdam" else make_batch(i)
            loss = state["model"](inputs).square().mean()
            loss.backward()
            return loss

        state["optim"].step(closure)

    assert_resumes_exactly(path, make_state, take_step, save_step)


@pytest.mark.parametrize("name", [*list_subclass_names(lr, lr.LRScheduler), "SWALR"])
def test_resume_every_scheduler_is_bit_exact(path, name):
    def make_state(seed):
        model = Net(seed)
        optimizer = optim.SGD(model.parameters(), 0.1 + seed, momentum=0.9)
        return {"sched": SCHEDULERS[name](optimizer), "model": model, "optim": optimizer}

    def take_step(state, i):
        take_training_step(state, i)
        state["sched"].step(*([float(i)] if name == "ReduceLROnPlateau" else []))

    assert_resumes_exactly(path, make_state, take_step, save_step=5)


@pytest.mark.parametrize("option", ["fused", "foreach", "tensor lr", "named parameters"])
def test_resume_adam_variant_is_bit_exact(path, option):
    def make_state(seed):
        model = Net(seed)
        parameters = model.named_parameters() if "named" in option else model.parameters()
        rate = torch.tensor(0.01 + seed) if option == "tensor lr" else 0.01 + seed
        flags = {option: True} if option in ("fused", "foreach") else {}
        return {"model": model, "optim": optim.Adam(parameters, rate, **flags)}

    assert_resumes_exactly(path, make_state, take_training_step)


def test_resume_grad_scaler_is_bit_exact(path):
    def make_state(seed):
        state = make_training_state(seed)
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        return {"model": state["model"], "optim": state["optim"], "scaler": scaler}

    def take_step(state, i):
        state["optim"].zero_grad()
        loss = state["model"](make_batch(i)).square().mean() * (float("inf") if i == 1 else 1)
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optim"])
        state["scaler"].update()

    assert_resumes_exactly(path, make_state, take_step)


def test_resume_averaged_model_is_bit_exact(path):
    def make_state(seed):
        model = Net(seed)
        average = swa_utils.AveragedModel(model)
        return {"average": average, "model": model, "optim": optim.Adam(model.parameters())}

    def take_step(state, i):
        take_training_step(state, i)
        state["average"].update_parameters(state["model"])

    assert_resumes_exactly(path, make_state, take_step)


def test_restore_two_models_with_one_optimizer_matches_moments_by_name(path):
    def make_state(seed):
        torch.manual_seed(seed)
        encoder, decoder = nn.Linear(4, 4), nn.Linear(4, 4)
        saved_model = nn.Sequential(encoder, decoder)
        parameters = list(saved_model.parameters())[:: -1 if seed else 1]
        return saved_model, {
            "encoder": encoder,
            "decoder": decoder,
            "optim": optim.Adam(parameters),
        }

    (saved_model, saved), (target_model, target) = make_state(0), make_state(1)
    train_model(saved_model, saved["optim"], range(3))
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(
        take_snapshot(target_model, target["optim"]), take_snapshot(saved_model, saved["optim"])
    )
    with libckpt.open(path) as checkpoint:
        (name,) = [n for n in checkpoint if "decoder" in n and n.endswith("weight/exp_avg")]
        assert_same(checkpoint[name], saved["optim"].state[saved_model[1].weight]["exp_avg"])


def test_restore_float32_moments_of_bfloat16_parameters_are_not_rounded(path):
    def make_state():
        model = nn.Linear(4, 4, dtype=torch.bfloat16)
        return {"model": model, "optim": optim.Adam(model.parameters())}

    saved, target = make_state(), make_state()
    for parameter in saved["model"].parameters():
        moments = {key: torch.rand(parameter.shape) for key in ("exp_avg", "exp_avg_sq")}
        saved["optim"].state[parameter] = {"step": torch.tensor(3.0), **moments}
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


@pytest.mark.parametrize("step_count", [0, 2])
def test_restore_reordered_layers_matches_moments_by_name(path, step_count):
    saved, target = make_training_state(0, 3), make_training_state(1, step_count, order="ba")
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


def test_restore_reordered_groups_matches_options_by_parameters(path):
    def make_state(seed, rates):
        model = Net(seed)
        groups = [{"params": getattr(model, n).parameters(), "lr": r} for n, r in rates.items()]
        return {"model": model, "optim": optim.Adam(groups)}

    saved = make_state(0, {"a": 0.1, "b": 0.2, "head": 0.3})
    target = make_state(1, {"head": 1.0, "a": 1.0, "b": 1.0})
    take_training_step(saved, 0)
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert [group["lr"] for group in target["optim"].param_groups] == [0.3, 0.1, 0.2]
    take_training_step(saved, 1)
    take_training_step(target, 1)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


@pytest.mark.parametrize("step_count", [0, 2])
def test_restore_unstepped_optimizer_does_not_step(path, step_count):
    saved, reference, target = (
        make_training_state(0),
        make_training_state(0),
        make_training_state(1, step_count),
    )
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    for state in (saved, reference, target):
        take_training_step(state, 0)
        assert {moments["step"].item() for moments in state["optim"].state.values()} == {1}
    assert_same(take_state_snapshot(saved), take_state_snapshot(reference))
    assert_same(take_state_snapshot(target), take_state_snapshot(reference))


def test_restore_optimizer_without_model_matches_by_position(path):
    saved, target = make_training_state(0, 3), make_training_state(1)
    libckpt.save({"optim": saved["optim"]}, path)
    libckpt.restore({"optim": target["optim"]}, path)
    assert_same(target["optim"].state_dict()["state"], saved["optim"].state_dict()["state"])
    with pytest.raises(libckpt.MismatchError, match=r"\[2, 4\]"):
        libckpt.restore({"optim": make_training_state(classes=3)["optim"]}, path)


def test_restore_other_optimizer_class_raises(path):
    libckpt.save(make_training_state(0, 3), path)
    model = Net(1)
    with pytest.raises(libckpt.MismatchError, match="SGD"):
        libckpt.restore({"model": model, "optim": optim.SGD(model.parameters())}, path)


def test_load_result_is_accepted_by_load_state_dict(path):
    saved, target = make_training_state(0, 3), make_training_state(1)
    libckpt.save(saved, path)
    loaded = libckpt.load(path)
    target["model"].load_state_dict(loaded["model"])
    target["optim"].load_state_dict(loaded["optim"])
    take_training_step(saved, 3)
    take_training_step(target, 3)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))


def test_restore_saved_state_dicts_into_objects_is_exact(path):
    saved, target = make_training_state(0, 3), make_training_state(1)
    libckpt.save({key: saved[key].state_dict() for key in ("model", "optim")}, path)
    libckpt.restore({"model": target["model"], "optim": target["optim"]}, path)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))
