"""Python equivalents of the model and the training loop in tests/libtorch/support.h."""

from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIRECTORY = ROOT / "build/dev"


def make_model(seed):
    torch.manual_seed(seed)
    layers = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)
    return nn.Sequential(*layers).double()


def make_training_state(name, seed=0, **options):
    model = make_model(seed)
    parameters = list(model.parameters())
    groups = [{"params": parameters[-2:], "lr": 0.03}, {"params": parameters[:-2]}]
    optimizer = getattr(torch.optim, name)(parameters if name == "LBFGS" else groups, **options)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optim": optimizer, "sched": scheduler, "step": 0}


def train_steps(state, count):
    inputs = torch.arange(96, dtype=torch.float64).square().sin().view(16, 6)

    def closure():
        state["optim"].zero_grad()
        loss = (state["model"](inputs) - inputs[:, :3].cos()).square().mean()
        loss.backward()
        return loss

    for _ in range(count):
        state["optim"].step(closure)
        state["sched"].step()
        state["step"] += 1
    return state
