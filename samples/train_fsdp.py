"""Trains a language model with FSDP2. It resumes on any number of ranks, and from DDP too.

torchrun --standalone --nproc-per-node 2 samples/train_fsdp.py --checkpoint runs/fsdp
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from training import main


def parallelize(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    stacks = [child for child in module.modules() if isinstance(child, torch.nn.ModuleList)]
    for stack in reversed(stacks):
        for block in stack:
            fully_shard(block, mesh=mesh)
    fully_shard(module, mesh=mesh)
    return module


if __name__ == "__main__":
    main(parallelize, __doc__, checkpoint="runs/fsdp")
