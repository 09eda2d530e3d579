"""Checkpoints exchanged between Python and C++."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support.libtorch import make_model, make_training_state, train_steps

import libckpt

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.8, 0.9), "amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.2, "fused": True}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("RMSprop", {"lr": 0.01, "alpha": 0.8, "momentum": 0.5, "centered": True}),
    ("LBFGS", {"lr": 0.5, "max_iter": 2, "max_eval": 9, "history_size": 4}),
    ("LBFGS", {"max_iter": 1, "max_eval": 9, "line_search_fn": "strong_wolfe"}),
]


def assert_close(state, expected):
    assert state["step"] == expected["step"]
    for actual, reference in (
        (state["model"].state_dict(), expected["model"].state_dict()),
        [[group["lr"] for group in s["optim"].param_groups] for s in (state, expected)],
    ):
        torch.testing.assert_close(actual, reference, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_training_through_cpp_matches_python_only_run(run_cpp, tmp_path, name, options):
    libckpt.save(train_steps(make_training_state(name, **options), 2), tmp_path / "a")
    run_cpp("train", name, 3, tmp_path / "a", tmp_path / "b")
    state = make_training_state(name, seed=1, lr=9.0)
    libckpt.restore(state, tmp_path / "b")

    assert_close(train_steps(state, 3), train_steps(make_training_state(name, **options), 8))


def test_cpp_save_matches_python_names_dtypes_and_roles(run_cpp, tmp_path):
    libckpt.save(train_steps(make_training_state("Adam"), 2), tmp_path / "a")
    run_cpp("train", "Adam", 0, tmp_path / "a", tmp_path / "b")

    with libckpt.open(tmp_path / "a") as python, libckpt.open(tmp_path / "b") as from_cpp:
        assert list(from_cpp.keys()) == list(python.keys())
        for name in list(python.keys()):
            assert from_cpp.info(name) == python.info(name)
            assert torch.equal(from_cpp[name], python[name])
    loaded, restore_target = libckpt.load(tmp_path / "b"), make_training_state("Adam", seed=1)
    restore_target["model"].load_state_dict(loaded["model"])
    restore_target["optim"].load_state_dict(loaded["optim"])
    restore_target["sched"].load_state_dict(loaded["sched"])
    restore_target["step"] = loaded["step"]
    assert_close(train_steps(restore_target, 1), train_steps(make_training_state("Adam"), 3))


def test_cpp_resumes_from_torch_save_file(run_cpp, tmp_path):
    state = train_steps(make_training_state("AdamW"), 2)
    dicts = {key: state[key].state_dict() for key in ("model", "optim", "sched")}
    torch.save(dicts | {"step": 2}, tmp_path / "a.pt")
    run_cpp("train", "AdamW", 2, tmp_path / "a.pt", tmp_path / "b")
    libckpt.restore(state, tmp_path / "b")

    assert_close(state, train_steps(make_training_state("AdamW"), 4))


def test_state_dict_round_trips_as_torch_save_file(run_cpp, tmp_path):
    saved = train_steps(make_training_state("SGD"), 2)["model"].state_dict()
    torch.save(saved, tmp_path / "python.pt")
    run_cpp("weights", tmp_path / "python.pt", tmp_path / "cpp.pt")

    round_tripped = torch.load(tmp_path / "cpp.pt", weights_only=True)
    assert list(round_tripped) == list(saved)
    torch.testing.assert_close(round_tripped, saved, rtol=0, atol=0)
    make_model(1).load_state_dict(round_tripped)


def test_cpp_resume_restores_options_state_and_step_counts(run_cpp, tmp_path):
    run_cpp("train", "Adam", 4, "-", tmp_path / "uninterrupted")
    run_cpp("train", "Adam", 3, "-", tmp_path / "three")
    run_cpp("train", "Adam", 1, tmp_path / "three", tmp_path / "resumed")

    uninterrupted, resumed = (
        libckpt.load(tmp_path / name) for name in ("uninterrupted", "resumed")
    )
    assert [group["lr"] for group in resumed["optim"]["param_groups"]] == [3.5, 0.125]
    assert resumed["optim"]["param_groups"][1]["betas"] == (0.5, 0.6)
    torch.testing.assert_close(resumed["model"], uninterrupted["model"], rtol=0, atol=0)
    torch.testing.assert_close(
        resumed["optim"]["state"], uninterrupted["optim"]["state"], rtol=0, atol=0
    )


def test_unsupported_optimizer_options_are_rejected(run_cpp, tmp_path):
    libckpt.save(train_steps(make_training_state("SGD", maximize=True), 1), tmp_path / "a")
    assert "maximize=True" in run_cpp(
        "train", "SGD", 1, tmp_path / "a", tmp_path / "b", expect_failure=True
    )

    state = train_steps(make_training_state("NAdam"), 1)
    libckpt.save(state | {"optim": state["optim"].state_dict()}, tmp_path / "a")
    assert "mu_product" in run_cpp(
        "train", "Adam", 1, tmp_path / "a", tmp_path / "b", expect_failure=True
    )


def test_generators_and_non_tensor_values_round_trip(run_cpp, tmp_path):
    torch.manual_seed(1)
    generator = torch.Generator().manual_seed(2)
    run_metadata = {"directory": Path("runs/é"), "note": None}
    state = {"rng": libckpt.RNG(), "generator": generator, "seed": 2**63, "best": np.float32(0.5)}
    state |= {"run": run_metadata, "history": {5: (1, True)}, "drawn": None}
    libckpt.save(state, tmp_path / "a")
    expected = [torch.cat([torch.rand(3), torch.rand(3, generator=generator)]) for _ in range(2)]

    run_cpp("values", tmp_path / "a", tmp_path / "b")
    state["run"], python_state = {}, random.getstate()
    libckpt.restore(state, tmp_path / "b")

    assert torch.equal(state["drawn"], expected[0])
    assert torch.equal(torch.cat([torch.rand(3), torch.rand(3, generator=generator)]), expected[1])
    assert random.getstate() == python_state
    assert (state["seed"], state["best"], state["run"]) == (2**63 + 1, 1.5, run_metadata)
    assert state["history"] == {5: (2.0, True)}
