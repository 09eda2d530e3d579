"""Measures the training time that one background save costs a GPU training loop, beside DCP's.

The time lost is that of all steps from the call until the save is durable, minus the time of as
many undisturbed steps. Each step ends by reading its loss.
"""

import argparse
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_limits import measure_seconds
from torch import nn
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import async_save

import libckpt


class Training:
    """A transformer of 670 million parameters under AdamW: 8 GB of state."""

    def __init__(self, token_count: int) -> None:
        with torch.device("cuda"):
            layers = [
                nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True) for _ in range(12)
            ]
            self.model = nn.Sequential(nn.Embedding(32000, 2048), *layers)
            self.tokens = torch.randint(32000, (token_count // 512, 512))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)

    def run_step(self) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.model(self.tokens).float().square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()

    def measure_step(self) -> float:
        return statistics.median(measure_seconds(self.run_step) for _ in range(7))


def make_savers(training: Training) -> dict[str, Callable[[Path], Any]]:
    state = {"model": training.model, "optim": training.optimizer}
    stager = DefaultStager(StagingOptions(True, False, False, True))  # Pinned and non-blocking.

    def start_dcp_save(path: Path) -> Any:
        entries = {"model": training.model.state_dict(), "optim": training.optimizer.state_dict()}
        writer = FileSystemWriter(path, thread_count=1)
        return async_save(entries, storage_writer=writer, async_stager=stager, no_dist=True)

    return {
        "idle": lambda path: ThreadPoolExecutor().submit(time.sleep, 1),  # Shows the noise.
        "device": partial(libckpt.save_async, state, snapshot="device"),
        "overlap": partial(libckpt.save_async, state, overlap=True),
        "host": partial(libckpt.save_async, state),
        "dcp": start_dcp_save,
    }


def measure_save(training: Training, start_save: Callable[[], Any]) -> list[float]:
    """Returns the seconds in the call, lost by the second step, lost in all, and until durable."""
    step_seconds = training.measure_step()
    start = time.perf_counter()
    pending = start_save()
    step_ends = [time.perf_counter() - start]
    while len(step_ends) <= 2 or not pending.done():
        training.run_step()
        step_ends.append(time.perf_counter() - start)
    pending.result()
    lost = [end - step_count * step_seconds for step_count, end in enumerate(step_ends)]
    return [lost[0], lost[2], lost[-1], step_ends[-1]]


def main() -> None:
    names = ["idle", "device", "overlap", "host", "dcp"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--tokens", type=int, default=16384, help="in each step")
    parser.add_argument("--rounds", type=int, default=4, help="including each library's first save")
    parser.add_argument("--savers", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    training = Training(args.tokens)
    training.measure_step()
    step = f"a step takes {training.measure_step() * 1e3:.0f} ms"
    print(f"\n## Background saves of 8 GB, {torch.cuda.get_device_name()}: {step}\n")
    print("| ms, by round | In the call | Lost in 2 steps | Lost in all | Until durable |")
    print("| --- | ---: | ---: | ---: | ---: |")
    savers = make_savers(training)
    with tempfile.TemporaryDirectory(dir=args.dir) as directory:
        path = Path(directory) / "checkpoint"
        for name in args.savers:
            rounds = []
            for _ in range(args.rounds):
                rounds.append(measure_save(training, partial(savers[name], path)))
                shutil.rmtree(path, ignore_errors=True)
            cells = [
                ", ".join(f"{x * 1e3:.0f}" for x in cell) for cell in zip(*rounds, strict=True)
            ]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
