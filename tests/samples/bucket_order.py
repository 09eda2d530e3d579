"""Reports which DDP configurations resume exactly. Usage: torchrun bucket_order.py DIRECTORY"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import libckpt

sys.path.insert(0, str(Path(__file__).parents[2] / "samples"))

from language_model import ByteTransformer, compute_summed_loss
from text_data import Batches, read_text

LENGTH = 16
CONFIGURATIONS = {
    "defaults": ({}, False),
    "static_graph": ({"static_graph": True}, False),
    "one large bucket": ({"bucket_cap_mb": 1000}, False),
    "find_unused_parameters": ({"find_unused_parameters": True}, False),
    "throwaway pass": ({}, True),
}


def train_model(path, step_count, options, throwaway_pass):
    """Trains from `path`, if it exists, up to `steps` with a new DDP, and returns the weights."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = DistributedDataParallel(ByteTransformer(LENGTH), **options)
    if throwaway_pass:
        model(torch.zeros(1, LENGTH, dtype=torch.long)).sum().backward()
        model.zero_grad()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    batches = Batches(list(read_text(None)[:10_000].encode()), LENGTH, 12)
    state = {"model": model, "optim": optimizer, "data": batches, "rng": libckpt.RNG(), "step": 0}
    if path.exists():
        libckpt.restore(state, path)
    while state["step"] < step_count:
        compute_summed_loss(model, *batches.get_next_batch(rank, world_size)).backward()
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
    libckpt.save(state, path)
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def main():
    dist.init_process_group("gloo")
    for name, configuration in CONFIGURATIONS.items():
        directory = Path(sys.argv[1]) / name
        expected = train_model(directory / "uninterrupted", 10, *configuration)
        train_model(directory / "resumed", 5, *configuration)
        actual = train_model(directory / "resumed", 10, *configuration)
        fraction = (actual != expected).float().mean().item()
        if dist.get_rank() == 0:
            print(f"{name}: {f'{fraction:.0%} of weights differ' if fraction else 'exact'}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
