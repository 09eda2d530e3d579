"""Times background saves beside DCP's, and saves that reuse a frozen backbone beside safetensors'.

The libraries are interleaved within each round, and each result is the median of the rounds.
"""

import argparse
import itertools
import statistics
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import page_cache
import torch
from baselines import BASELINES
from bench import ROOT, measure_seconds
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import async_save
from workloads import MODELS, State, flatten_tensors, make_training_state

import libckpt

StartSave = Callable[[State, Path], Any]
"""Starts a save, and returns something with `result()`."""


def make_dcp_saver() -> StartSave:
    """Stages synchronously, or the next step could modify tensors that are still being copied."""
    stager = DefaultStager(StagingOptions(False, False, False, False))
    return lambda state, path: async_save(
        flatten_tensors(state), checkpoint_id=path, async_stager=stager, no_dist=True
    )


def make_reference_copies(size: int) -> dict[str, Callable[[], object]]:
    """Returns reference copies of `size` bytes between two resident buffers."""
    source, target = torch.ones(size, dtype=torch.uint8), torch.zeros(size, dtype=torch.uint8)
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)
    shares = [np.array_split(tensor.numpy(), threads) for tensor in (target, source)]
    return {
        "Tensor.copy_": partial(target.copy_, source),
        "memcpy on every core": lambda: list(pool.map(np.copyto, *shares)),
    }


def train(state: State, steps: int) -> None:
    tokens = torch.zeros((64, 1), dtype=torch.long)
    for _ in range(steps):
        state["optim"].zero_grad(set_to_none=False)
        state["model"](tokens).square().mean().backward()
        state["optim"].step()


def measure_stalls(directory: Path, rounds: int, steps: int) -> None:
    state = make_training_state(MODELS["large"]())
    size = sum(tensor.nbytes for tensor in flatten_tensors(state).values())
    starts: dict[str, StartSave] = {
        "save_async": libckpt.save_async,
        "save_async, overlap=True": partial(libckpt.save_async, overlap=True),
        "dcp.async_save, cached stager": make_dcp_saver(),
    }
    copies = make_reference_copies(size)
    stalls, lost = defaultdict(list), defaultdict(list)

    def save_and_train(name: str, path: Path) -> None:
        pending: list[Any] = []
        stall = measure_seconds(lambda: pending.append(starts[name](state, path)))
        busy = measure_seconds(partial(train, state, steps), collect=False) + measure_seconds(
            pending[0].result, collect=False
        )
        stalls[name].append(stall)
        lost[name].append(stall + busy - undisturbed)
        page_cache.discard(path)

    for _ in range(rounds + 1):  # The first round allocates.
        undisturbed = measure_seconds(partial(train, state, steps))
        for name in starts:
            save_and_train(name, directory / "save")
        for name, copy in copies.items():
            stalls[name].append(measure_seconds(copy))

    print(f"\n{size / 1e9:.2f} GB; {steps} undisturbed steps take {undisturbed:.1f} s\n")
    print("| | Stall | First stall | Training time lost |\n| --- | ---: | ---: | ---: |")
    for name, times in stalls.items():
        total = f"{statistics.median(lost[name][1:]) * 1e3:.0f} ms" if name in starts else ""
        median, first = statistics.median(times[1:]) * 1e3, times[0] * 1e3
        print(f"| {name} | {median:.1f} ms | {first:.0f} ms | {total} |")


def measure_reuse(directory: Path, rounds: int) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(88))).requires_grad_(
        False
    )
    model.extend(torch.nn.Linear(2048, 14) for _ in range(88))  # With Adam, 2% of the state.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    state: State = {"model": model, "optim": torch.optim.Adam(trained)}
    manager, steps = libckpt.Manager(directory / "run", keep=3, reuse=True), itertools.count()
    safetensors = next(baseline for baseline in BASELINES if baseline.name == "safetensors")
    times, disk = defaultdict(list), []
    for _ in range(rounds + 1):
        for parameter in trained:
            parameter.grad = torch.randn_like(parameter)
        state["optim"].step()
        times["Manager, reuse=True"].append(
            measure_seconds(lambda: manager.save(next(steps), state).result())
        )
        files = {(s := file.stat()).st_ino: s.st_blocks for file in directory.glob("run/*/*")}
        disk.append(512 * sum(files.values()))
        times["safetensors"].append(
            measure_seconds(partial(safetensors.save, state, directory / "baseline"))
        )
        page_cache.discard(directory / "baseline")
    frozen = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    print(f"\n{disk[0] / 1e9:.2f} GB, {frozen / disk[0]:.1%} frozen, until durable\n")
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds[1:]) * 1e3:.0f} ms")
    print(f"{len(manager.steps())} kept steps take {disk[-1] / disk[0]:.3f} times the disk of one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=ROOT / "runs", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="training steps after each save")
    parser.add_argument("--only", choices=["stalls", "reuse"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # DCP warns of each save without a process group.
    args.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.dir) as directory:
        if args.only != "reuse":
            measure_stalls(Path(directory), args.rounds, args.steps)
        if args.only != "stalls":
            measure_reuse(Path(directory), args.rounds)


if __name__ == "__main__":
    main()
