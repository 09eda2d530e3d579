"""Trains a small model with DeepSpeed on CPU ranks."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY_SIZE = 11
WIDTH = 7


class Model(nn.Module):
    """Has tied and frozen parameters, buffers, and sizes that no rank count divides."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = nn.Parameter(torch.ones(1))
        self.embedding = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 4, padding="same")
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("counter", torch.tensor(seed + 3))

    def forward(self, tokens):
        hidden = self.frozen(self.embedding(tokens)) + self.shift.to(self.gain.dtype)
        hidden = self.convolution(hidden.transpose(1, 2)).transpose(1, 2)
        logits = self.head(self.norm(hidden) * self.gain).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def make_batch(step):
    return torch.randint(VOCABULARY_SIZE, (3, 6), generator=torch.Generator().manual_seed(step))


def make_optimizer(model):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def import_deepspeed():
    """Configures DeepSpeed for CPU ranks without compiled operators, and returns it."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed caches a process group, and each call of a RankPool has a new one.
    deepspeed.utils.groups._WORLD_GROUP = None
    # The ranks must number their parameters and modules alike, whatever each has run before.
    deepspeed.zero.Init.param_id = 0
    offload = deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload
    offload._register_deepspeed_module.__defaults__ = ([0],)
    return deepspeed


def train_and_save(directory, zero_options, step_count=2, bf16=False, **save_options):
    """Saves after `step_count` steps. Returns the losses of the two following steps.

    All ranks get the same batch, so that the gradients do not depend on the rank count.
    """
    deepspeed = import_deepspeed()
    model = Model()
    optimizer, scheduler = make_optimizer(model)
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"reduce_bucket_size": 1000, **zero_options},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )
    losses = []
    for step in range(step_count + 2):
        if step == step_count:
            engine.save_checkpoint(str(directory), client_state={"epoch": 5}, **save_options)
        loss = engine(make_batch(step))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses[step_count:]


def convert_to_universal(tag_directory, output_directory):
    """Returns {parameter: {"fp32" or state key: tensor}} from DeepSpeed's universal converter."""
    import_deepspeed()
    from deepspeed.checkpoint import ds_to_universal

    ds_to_universal.main(
        argparse.Namespace(
            input_folder=str(tag_directory),
            output_folder=str(output_directory),
            num_extract_workers=1,
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=True,
            inject_missing_state=True,
        )
    )
    parameters = {}
    for file in output_directory.glob("zero/*/*.pt"):
        value = torch.load(file, weights_only=False)
        value = value["param"] if isinstance(value, dict) else value
        parameters.setdefault(file.parent.name, {})[file.stem] = value
    return parameters
