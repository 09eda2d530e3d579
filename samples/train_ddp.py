"""Trains a language model with DDP. Run the same command again, and it resumes bit for bit.

torchrun --standalone --nproc-per-node 2 samples/train_ddp.py --checkpoint runs/ddp
"""

import torch
from torch.nn.parallel import DistributedDataParallel
from training import main


def parallelize(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    # find_unused_parameters stops DDP from regrouping gradients after a process's first step,
    # which above two ranks makes a resumed run round differently. See docs/resuming.md.
    return DistributedDataParallel(module.to(device), find_unused_parameters=True)


if __name__ == "__main__":
    main(parallelize, __doc__, checkpoint="runs/ddp")
