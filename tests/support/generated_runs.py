"""Small training runs, built from a specification that a seed generates."""

import copy
import random
from dataclasses import dataclass

import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import libckpt
from support.generated_layers import LAYERS, VARIANTS, WIDTH

OPTIMIZERS = {
    "sgd": lambda groups: optim.SGD(groups, momentum=0.9),
    "adam": optim.Adam,
    "adamw": lambda groups: optim.AdamW(groups, amsgrad=True),
    "adamax": optim.Adamax,
    "adagrad": optim.Adagrad,
    "rmsprop": lambda groups: optim.RMSprop(groups, momentum=0.5, centered=True),
    "nadam": optim.NAdam,
}


class WarmUp(lr_scheduler.LRScheduler):
    """Has another scheduler as an attribute, as the schedulers of many projects do."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.ExponentialLR(optimizer, 0.7)
        super().__init__(optimizer)

    def get_lr(self):
        return [lr * (self.last_epoch + 1) / 2 for lr in self.base_lrs]

    def step(self):
        super().step() if self.last_epoch < 1 else self.after.step()


def make_lambda_scheduler(optimizer):
    gammas = [0.9 - 0.2 * group["index"] for group in optimizer.param_groups]
    return lr_scheduler.LambdaLR(optimizer, [lambda step, g=gamma: g**step for gamma in gammas])


def make_chained_scheduler(optimizer):
    parts = [lr_scheduler.StepLR(optimizer, 2, 0.5), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.ChainedScheduler(parts)


def make_sequential_scheduler(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


SCHEDULERS = {
    "none": lambda optimizer: None,
    "multi_step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
    "lambda": make_lambda_scheduler,
    "chained": make_chained_scheduler,
    "sequential": make_sequential_scheduler,
    "warm_up": WarmUp,
}


def compile_module(module):
    """Wraps `module` as torch.compile does, but skips tracing, which takes seconds."""
    wrapper = torch.compile(module, backend="eager")
    wrapper.forward = module.__call__
    return wrapper


def checkpoint_module(module):
    """The activation checkpoint wrapper, without the second forward pass that updates buffers."""
    return checkpoint_wrapper(module, checkpoint_fn=lambda function, x, **options: function(x))


WRAPPERS = {
    "none": lambda module: module,
    "compile": compile_module,
    "checkpoint": checkpoint_module,
    "data_parallel": nn.DataParallel,
}

CONTAINERS = {
    "flat": lambda entries: entries,
    "nested": lambda entries: {"run": [{key: value} for key, value in entries.items()]},
}


@dataclass(frozen=True)
class Specification:
    layers: tuple[str, ...]
    layer_wrapper: str
    model_wrapper: str
    optimizer: str
    scheduler: str
    container: str
    group_count: int
    has_tensor_lr: bool
    group_order: int = 1
    """-1 reverses the groups."""
    parameter_order: int = 1
    """-1 reverses the parameters of each group."""
    group_shift: int = 0
    """Rotates the assignment of parameters to groups by this many groups."""
    dropped_group_count: int = 0


def generate_specification(generator: random.Random):
    layers = [*generator.choices(list(LAYERS), k=generator.randint(1, 4)), "linear", "linear"]
    generator.shuffle(layers)
    return Specification(
        layers=tuple(layers),
        layer_wrapper=generator.choice(["none", "none", "compile", "checkpoint"]),
        model_wrapper=generator.choice(list(WRAPPERS)),
        optimizer=generator.choice(list(OPTIMIZERS)),
        scheduler=generator.choice(list(SCHEDULERS)),
        container=generator.choice(list(CONTAINERS)),
        group_count=generator.randint(1, 3),
        has_tensor_lr=generator.random() < 0.2,
    )


def make_groups(specification, parameters):
    count = specification.group_count
    groups = []
    for index in range(count - specification.dropped_group_count):
        members = parameters[(index + specification.group_shift) % count :: count]
        lr = 0.01 * (index + 1)
        groups.append(
            {
                "params": members[:: specification.parameter_order],
                "lr": torch.tensor(lr) if specification.has_tensor_lr else lr,
                "index": index,
            }
        )
    return groups[:: specification.group_order]


class Run:
    """A model, its optimizer and its scheduler. `seed` sets the initial weights."""

    def __init__(self, specification, seed):
        torch.manual_seed(seed)
        self.layers = nn.ModuleList((LAYERS | VARIANTS)[name]() for name in specification.layers)
        body = nn.Sequential(*map(WRAPPERS[specification.layer_wrapper], self.layers))
        self.model = WRAPPERS[specification.model_wrapper](body)
        trained = [parameter for parameter in self.layers.parameters() if parameter.requires_grad]
        self.optimizer = OPTIMIZERS[specification.optimizer](make_groups(specification, trained))
        self.scheduler = SCHEDULERS[specification.scheduler](self.optimizer)
        self.objects = {"model": self.model, "optim": self.optimizer, "sched": self.scheduler}
        self.objects = {key: value for key, value in self.objects.items() if value is not None}
        self.state = CONTAINERS[specification.container](dict(self.objects))
        self.state["rng"] = libckpt.RNG()

    def train(self, step_count):
        """Returns the losses, and then the parameters."""
        losses = []
        for _ in range(step_count):
            self.layers.zero_grad()
            loss = self.model(torch.randn(8, WIDTH)).tanh().square().mean()
            loss.backward()
            self.optimizer.step()
            if self.scheduler is not None:
                self.scheduler.step()
            losses.append(loss.detach())
        return [*losses, *(parameter.detach().clone() for parameter in self.layers.parameters())]

    def copy_state_dicts(self):
        """Returns what a `torch.save` and `torch.load` round trip would return."""
        state_dicts = {key: value.state_dict() for key, value in self.objects.items()}
        return copy.deepcopy(state_dicts) | {"rng": torch.get_rng_state()}

    def load_state_dicts(self, state_dicts):
        for key, value in self.objects.items():
            value.load_state_dict(state_dicts[key])
        torch.set_rng_state(state_dicts["rng"])

    def take_snapshot(self):
        """Returns all values, with nested schedulers as their state dicts."""

        def expand(value):
            if isinstance(value, lr_scheduler.LRScheduler):
                return expand(value.state_dict())
            if isinstance(value, dict):
                return {key: expand(item) for key, item in value.items()}
            return value

        return expand(self.copy_state_dicts())

    def list_addresses(self):
        """Returns the data pointers of the parameters and of tensor learning rates."""
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return [t.data_ptr() for t in [*self.layers.parameters(), *rates] if torch.is_tensor(t)]
