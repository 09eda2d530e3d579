"""States of several shapes, most of them a model with a stepped Adam."""

import importlib
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

State = dict[str, Any]


def make_transformer(layers: int, width: int, vocabulary: int) -> nn.Module:
    blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks)


def _make_linear_stack(count: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(count)))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "large": lambda: make_transformer(12, 768, 52_000),  # 1.5 GB with Adam
    "small": lambda: make_transformer(2, 96, 1_100),  # 4 MB
    "many": lambda: _make_linear_stack(2_500),  # 20,000 tensors
}


def make_training_state(model: nn.Module) -> State:
    """Returns a training state after one Adam step with random gradients."""
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optim": optimizer}


def flatten_tensors(state: State) -> dict[str, torch.Tensor]:
    """Returns the state's tensors by name, which is the fastest input for the baselines."""
    tensors = dict(state["model"].state_dict())
    for index, entries in state["optim"].state_dict()["state"].items() if "optim" in state else ():
        tensors.update((f"optim.{index}.{key}", value) for key, value in entries.items())
    return tensors


def _load_hub_model() -> nn.Module:
    models = importlib.import_module("transformers").AutoModel
    model: nn.Module = models.from_pretrained("distilbert/distilgpt2")
    return model


def _make_single_tensor_state() -> State:
    weight = torch.rand(1 << 10, 1 << 10).repeat(1431, 1).add_(torch.rand(1431 << 10, 1))
    return {"model": nn.ParameterDict({"weight": weight})}


def _make_strided_state() -> State:
    """Transposed matrices and channels-last kernels."""
    layers = [nn.Linear(1536, 1536) for _ in range(12)]
    for layer in layers:
        layer.weight = nn.Parameter(layer.weight.detach().t())
    kernels = [nn.Conv2d(512, 512, 3) for _ in range(12)]
    for kernel in kernels:
        kernel.weight = nn.Parameter(kernel.weight.detach().to(memory_format=torch.channels_last))
    return make_training_state(nn.Sequential(*layers, *kernels))


def _make_non_tensor_state(scale: int = 1) -> State:
    """About 100 MB when pickled."""
    generator, count = random.Random(0), 3_000_000 * scale
    values = {
        "losses": [generator.random() for _ in range(count)],
        "order": generator.sample(range(count), count),
        "seen": {f"shard-{i:07}.jsonl": generator.randbytes(36).hex() for i in range(count // 5)},
    }
    return {"model": nn.Linear(1, 2), "values": values}


WORKLOADS: dict[str, Callable[[], State]] = {
    "large": lambda: make_training_state(MODELS["large"]()),
    "small": lambda: make_training_state(MODELS["small"]()),
    "many": lambda: make_training_state(MODELS["many"]()),
    "hub": lambda: make_training_state(_load_hub_model()),
    "huge": _make_single_tensor_state,
    "strided": _make_strided_state,
    "values": _make_non_tensor_state,
}
TENFOLD: dict[str, Callable[[], State]] = {
    "large-x10": lambda: {"model": make_transformer(480, 768, 440_000)},
    "many-x10": lambda: make_training_state(_make_linear_stack(25_000)),
    "values-x10": lambda: _make_non_tensor_state(10),
}
