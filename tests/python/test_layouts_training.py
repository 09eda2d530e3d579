"""Training after a restore is bit-identical to uninterrupted training."""

import pytest
import torch
import torch.distributed as dist
from support import layouts
from support.layouts import build_state, get_local_parameters, get_local_tensor

import libckpt


def train_steps(state, steps):
    for step in steps:
        # Tensor parallelism requires the same batch on all ranks.
        batch = torch.randn(4, 6, generator=torch.Generator().manual_seed(step))
        (state["model"](batch).square().mean() * (1 + dist.get_rank() // 2)).backward()
        state["optim"].step()
        state["optim"].zero_grad()


def assert_same_parameters(state, expected):
    expected_parameters = get_local_parameters(expected)
    for name, parameter in get_local_parameters(state).items():
        assert torch.equal(
            get_local_tensor(parameter), get_local_tensor(expected_parameters[name])
        ), name


def check_resume(layout, path):
    uninterrupted = build_state(layout, seed=1, lr=0.01)
    train_steps(uninterrupted, range(3))
    resumed = build_state(layout, seed=2, lr=0.5)
    libckpt.save(uninterrupted, path)
    libckpt.restore(resumed, path)
    for state in (uninterrupted, resumed):
        train_steps(state, range(3, 6))
    assert_same_parameters(resumed, uninterrupted)
    libckpt.save(resumed, path)
    steps = [moments["step"] for moments in libckpt.load(path)["optim"]["state"].values()]
    assert steps == [6] * 29


@pytest.mark.parametrize(
    ("layout", "world_size"),
    [
        (layouts.fsdp2, 3),
        (layouts.fsdp2, 4),
        (layouts.hsdp, 4),
        (layouts.fsdp2_tp, 4),
        (layouts.tp, 2),
        (layouts.fsdp1, 4),
        (layouts.zero, 2),
    ],
)
def test_resume_same_layout_is_bit_exact(ranks, path, layout, world_size):
    ranks.run(check_resume, world_size, layout, path)


def resume_after_evaluating(layout, path):
    saved, target = build_state(layout, seed=1, lr=0.01), build_state(layout, seed=2, lr=0.01)
    with torch.no_grad():
        expected = saved["model"](torch.ones(1, 6))
        target["model"](torch.ones(1, 6))
        libckpt.save(saved, path)
        libckpt.restore(target, path)
        assert torch.equal(target["model"](torch.ones(1, 6)), expected)


@pytest.mark.parametrize("layout", [layouts.fsdp1, layouts.fsdp2])
def test_restore_after_forward_pass_updates_gathered_parameters(ranks, path, layout):
    ranks.run(resume_after_evaluating, 2, layout, path)


def resume_on_meta(path):
    uninterrupted = build_state(layouts.fsdp2, seed=1, lr=0.01)
    train_steps(uninterrupted, range(2))
    libckpt.save(uninterrupted, path)
    with torch.device("meta"):
        net = layouts.Net(seed=2)
    model = layouts.fsdp2(net, lr=0.5)["model"]
    with pytest.raises(libckpt.MismatchError, match="to_empty"):
        libckpt.restore({"model": model}, path)
    model.to_empty(device="cpu")
    resumed = {
        "model": model,
        "optim": torch.optim.Adam(layouts.make_parameter_groups(model.named_parameters(), 1)),
    }

    libckpt.restore(resumed, path)

    for state in (uninterrupted, resumed):
        train_steps(state, range(2, 4))
    assert_same_parameters(resumed, uninterrupted)


def test_restore_model_built_on_meta_device_resumes_exactly(ranks, path):
    ranks.run(resume_on_meta, 3, path)
