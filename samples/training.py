"""The training loop of the samples. Its saving and resuming are the same under any parallelism."""

import argparse
import os
import random
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from language_model import compute_summed_loss, load_model_and_tokens
from text_data import Batches, read_text

import libckpt

Parallelize = Callable[[torch.nn.Module, torch.device], torch.nn.Module]


def parse_arguments(description: str | None, checkpoint: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--checkpoint", default=checkpoint, help="the directory or s3:// URI of the saved steps")
    add("--steps", type=int, default=60, help="the step to train up to")
    add("--save-every", type=int, default=20, help="steps between saves")
    add("--batch-size", type=int, default=12, help="sequences per step, over all ranks")
    add("--length", type=int, default=64, help="tokens per sequence")
    add("--lr", type=float, help="peak learning rate: 3e-3, or 5e-5 with --model")
    add("--text", type=Path, help="a UTF-8 file to train on, instead of Python's help pages")
    add("--model", help="a Hugging Face model, such as distilbert/distilgpt2")
    add("--pause-at", type=int, help="wait to be killed after this step, to try a resume")
    return parser.parse_args()


def init_job() -> torch.device:
    """Starts the process group: on GPUs if each rank can have one, else on CPUs."""
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    libckpt.preflight(device="cuda" if on_gpus else "cpu")  # Explains a launch that would hang.
    if not on_gpus:
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_lr_factor(step: int, warm_up: int = 10) -> float:
    return float(min((step + 1) / warm_up, (warm_up / (step + 1)) ** 0.5))


def log(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(args: argparse.Namespace, device: torch.device, parallelize: Parallelize) -> bool:
    """Returns False if a signal stopped it early."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    seed_generators(0)  # All ranks start from the same weights.
    module, tokens = load_model_and_tokens(args.model, read_text(args.text), args.length)
    model = parallelize(module, device)
    seed_generators(rank)  # Dropout differs by rank.
    optimizer = torch.optim.AdamW(model.parameters(), args.lr or (5e-5 if args.model else 3e-3))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_lr_factor)
    batches = Batches(tokens, args.length, args.batch_size)

    state: dict[str, Any] = {
        "model": model,
        "optim": optimizer,
        "sched": scheduler,
        "data": batches,
        "rng": libckpt.RNG(),
        "step": 0,
    }

    def take_step() -> torch.Tensor:
        inputs, targets = batches.get_next_batch(rank, world_size)
        loss = compute_summed_loss(model, inputs.to(device), targets.to(device))
        loss = loss.div(args.batch_size * args.length)
        (loss * world_size).backward()  # Gradients are averaged, and shares may be unequal.
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state["step"] += 1
        return loss.detach()

    with libckpt.Manager(args.checkpoint, keep=2, overlap=True) as manager:
        if manager.restore_latest(state) is not None:
            log(f"resumed from step {state['step']}")
        stopping = False
        while state["step"] < args.steps and not stopping:
            loss, step = take_step(), state["step"]
            stopping = manager.should_stop()
            if step % args.save_every == 0 or step == args.steps or stopping:
                # Before the save: Gloo can abort a process that exits right after a collective.
                dist.all_reduce(loss)
                manager.save(step, state, metrics={"loss": loss})
                log(f"step {step}: loss {loss.item():.6f}, saving")
            if step == args.pause_at:
                manager.wait()
                print(f"paused: process {os.getpid()}\n", end="", flush=True)  # One write per rank.
                signal.pause()
    return bool(state["step"] >= args.steps)


def main(parallelize: Parallelize, description: str | None, checkpoint: str) -> None:
    args = parse_arguments(description, checkpoint)
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start this with: torchrun --standalone --nproc-per-node 2 {sys.argv[0]}")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    finished = train(args, init_job(), parallelize)
    dist.destroy_process_group()
    sys.exit(0 if finished else os.EX_TEMPFAIL)  # train.sbatch requeues on this status.
