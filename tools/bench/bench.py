"""Times saves, restores, loads and slices beside the baselines and the machine's limit.

The libraries are interleaved within each round, and each result is the median of the rounds.
"""

import argparse
import gc
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import page_cache
import torch
from baselines import BASELINES, LIBCKPT, ROWS, Library
from workloads import TENFOLD, WORKLOADS, State, flatten_tensors

ROOT = Path(__file__).resolve().parents[2]
PHASES = ("save", "cold", "warm")
TITLES = {
    "save": "Save",
    "cold": "Cold restore",
    "warm": "Warm restore",
    "load": "Warm load",
    "slice": "Cold slice",
}
LIMIT = "machine limit"
# Request size and threads. The limit is the best of these.
LIMIT_SETTINGS = [(1 << 20, len(os.sched_getaffinity(0))), (1 << 20, 8), (4 << 20, 8)]

Times = dict[tuple[str, str], list[float]]


def measure_seconds(action: Callable[[], object], collect: bool = True) -> float:
    if collect:
        gc.collect()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure_extra_memory(action: Callable[[], object]) -> int:
    """Returns the peak increase of resident memory during `action`, in bytes."""

    def read(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    action()
    return read("VmHWM") - before


def sample_values(state: State) -> list[torch.Tensor]:
    """Returns values from every page, to verify a restore without a second copy of the state."""
    return [t[..., ::257].clone() if t.ndim else t.clone() for t in flatten_tensors(state).values()]


def touch_pages(loaded: Any) -> None:
    """Reads from every page of the large tensors, so that memory-mapped ones are loaded."""
    if isinstance(loaded, torch.Tensor) and loaded.numel() > 1 << 14:
        loaded.as_strided([loaded.numel() // 1024], [1024]).sum()
    elif isinstance(loaded, dict) and "values" not in loaded:
        for value in loaded.values():
            touch_pages(value)


def randomize_state(state: State) -> None:
    """Randomizes a state that a failed restore has left at zero."""
    for tensor in flatten_tensors(state).values():
        tensor.copy_(torch.rand(tensor.shape))


def run_library(library: Library, state: State, directory: Path, times: Times) -> None:
    expected, values = sample_values(state), state.get("values")
    times[library.name, "save"].append(measure_seconds(partial(library.save, state, directory)))
    for phase, prepare in (("cold", page_cache.evict), ("warm", page_cache.warm)):
        for tensor in flatten_tensors(state).values():
            tensor.zero_()
        if values:
            state["values"] = None
        prepare(directory)
        times[library.name, phase].append(
            measure_seconds(partial(library.restore, state, directory))
        )
        if (
            not all(map(torch.equal, expected, sample_values(state)))
            or state.get("values") != values
        ):
            sys.exit(f"{library.name} restored wrong values")
    if load := library.load:
        loaded: list[Any] = []
        seconds = measure_seconds(lambda: loaded.append(load(directory)))
        times[library.name, "load"].append(
            seconds + measure_seconds(lambda: touch_pages(loaded[0]), collect=False)
        )
        loaded.clear()
    name, first = next(iter(state["model"].state_dict().items()))
    if (read_rows := library.slice) and len(first) >= ROWS.stop:
        page_cache.evict(directory)
        times[library.name, "slice"].append(measure_seconds(partial(read_rows, directory, name)))
    page_cache.discard(directory)


def run_limits(program: Path, size: int, directory: Path, times: Times) -> None:
    for request, threads in LIMIT_SETTINGS:
        directory.mkdir()
        for phase, mode in zip(PHASES, ("write", "read", "copy"), strict=True):
            (page_cache.warm if phase == "warm" else page_cache.evict)(directory)
            arguments = [program, mode, directory / "bytes", size, request, threads]
            seconds = float(subprocess.check_output(list(map(str, arguments))))
            times[f"{LIMIT} {request} {threads}", phase].append(seconds)
        page_cache.discard(directory)


def print_report(times: Times) -> None:
    median = {key: statistics.median(values) for key, values in times.items() if values}
    for phase in PHASES if any(name.startswith(LIMIT) for name, _ in times) else ():
        limits = [median[f"{LIMIT} {size} {threads}", phase] for size, threads in LIMIT_SETTINGS]
        median[LIMIT, phase] = min(limits)
    phases = [phase for phase in TITLES if (LIBCKPT.name, phase) in median]

    def print_row(label: str, cell: Callable[[str], str]) -> None:
        print(f"| {label:30} | " + " | ".join(f"{cell(phase):>12}" for phase in phases) + " |")

    def format_milliseconds(name: str, phase: str) -> str:
        seconds = median.get((name, phase))
        return f"{seconds * 1e3:.{0 if seconds >= 0.02 else 1}f} ms" if seconds else ""

    def format_speedup(names: list[str], pattern: str, phase: str) -> str:
        baseline_times = [median[name, phase] for name in names if (name, phase) in median]
        return (
            pattern.format(min(baseline_times) / median[LIBCKPT.name, phase])
            if baseline_times
            else ""
        )

    baselines = [baseline.name for baseline in BASELINES]
    print_row("", TITLES.__getitem__)
    print_row("---", lambda phase: "---:")
    for name in [LIBCKPT.name, *baselines, LIMIT]:
        if (name, "save") in median:
            print_row(name, partial(format_milliseconds, name))
    print_row("libckpt's speed / best baseline's", partial(format_speedup, baselines, "{:.2f}x"))
    print_row("libckpt's speed / limit", partial(format_speedup, [LIMIT], "{:.0%}"))


def run_workload(workload: str, parent: Path, args: argparse.Namespace) -> None:
    state = (WORKLOADS | TENFOLD)[workload]()
    sizes = [tensor.nbytes for tensor in flatten_tensors(state).values()]
    print(f"\n## {workload} in {parent}: {sum(sizes) / 1e6:,.0f} MB in {len(sizes):,} tensors\n")
    baselines = [
        baseline for baseline in BASELINES if any(map(baseline.name.startswith, args.baselines))
    ]
    if "values" in state:
        baselines = [baseline for baseline in baselines if baseline.supports_values]
    native, is_tenfold = LIBCKPT, workload in TENFOLD
    if is_tenfold:  # The other measurements need memory for a second copy of the state.
        native, baselines = replace(LIBCKPT, load=None, slice=None), []
    times: Times = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=parent) as temporary_directory:
        directory = Path(temporary_directory) / "checkpoint"
        # First, so that it counts the buffers that later calls reuse.
        memory = measure_extra_memory(
            lambda: (LIBCKPT.save(state, directory), LIBCKPT.restore(state, directory))
        )
        page_cache.discard(directory)
        for _ in range(args.rounds):
            for baseline in list(baselines):
                try:
                    run_library(baseline, state, directory, times)
                except Exception as error:
                    print(f"{baseline.name} does not run here: {error!r:.200}\n")
                    baselines.remove(baseline)
                    page_cache.discard(directory)
                    randomize_state(state)
            run_library(native, state, directory, times)
            if "values" not in state and not is_tenfold:
                run_limits(args.limit_program, sum(sizes), directory, times)
    print_report(times)
    print(f"\nExtra host memory of libckpt's save and restore: {memory / 1e6:.0f} MB.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS | TENFOLD, default=list(WORKLOADS)
    )
    parser.add_argument("--baselines", nargs="*", default=[""], help="prefixes of their names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--dir", type=Path, nargs="+", default=[ROOT / "runs"], help="on the disks to measure"
    )
    parser.add_argument("--limit-program", type=Path, default=ROOT / "build/dev/bin/machine_limit")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for parent in args.dir:
        parent.mkdir(parents=True, exist_ok=True)
        for workload in args.workloads:
            run_workload(workload, parent, args)


if __name__ == "__main__":
    main()
