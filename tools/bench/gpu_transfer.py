"""Times saves and restores of GPU tensors beside the baselines and the limits of storage and bus.

A save is timed until it is durable, and a restore until the values are in existing GPU tensors.
Every restored value is checked. Libraries are interleaved, and each result is a median.
"""

import argparse
import gc
import statistics
import subprocess
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import page_cache
import torch
from gpu_baselines import BASELINES, LIBCKPT, Library, Tensors
from gpu_limits import measure_bus, measure_seconds, measure_storage

Times = dict[str, dict[str, list[float]]]
"""Seconds by contender and phase."""

LAYER_SHAPES = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008), (4096,), (4096,)]


def make_random(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * 0.02).to(dtype)


def make_language_model(layer_count: int) -> list[torch.Tensor]:
    shapes = [(32000, 4096), *LAYER_SHAPES * layer_count]
    return [make_random(shape, torch.bfloat16) for shape in shapes]


def make_strided() -> list[torch.Tensor]:
    kernels = [make_random((512, 512, 3, 3)) for _ in range(48)]
    matrices = [make_random((4096, 4096)).t() for _ in range(8)]
    return matrices + [kernel.contiguous(memory_format=torch.channels_last) for kernel in kernels]


WORKLOADS: dict[str, Callable[[], list[torch.Tensor]]] = {
    "large": partial(make_language_model, 13),  # 5.5 GB
    "medium": partial(make_language_model, 4),  # 1.9 GB
    "small": lambda: [make_random((100, 100)) for _ in range(100)],  # 4 MB
    "many": lambda: [make_random((48, 64)) for _ in range(20_000)],  # 0.25 GB
    "strided": make_strided,  # 1.0 GB
}


def concatenate_values(tensors: Tensors) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


class Benchmark:
    def __init__(self, workload: str, directory: Path) -> None:
        tensors = WORKLOADS[workload]()
        self.source: Tensors = {f"layers.{i}.weight": tensor for i, tensor in enumerate(tensors)}
        self.target = {name: torch.empty_like(tensor) for name, tensor in self.source.items()}
        self.size = sum(tensor.nbytes for tensor in tensors)
        self.directory = directory / "checkpoint"
        self.is_tmpfs = b"tmpfs" in subprocess.check_output(["stat", "-f", "-c%T", directory])
        self.restore_phases = ["warm"] if self.is_tmpfs else ["cold", "warm"]
        self.times: Times = defaultdict(lambda: defaultdict(list))

    def clear_directory(self) -> None:
        page_cache.discard(self.directory)
        self.directory.mkdir()

    def prepare_cache(self, phase: str) -> None:
        (page_cache.evict if phase == "cold" else page_cache.warm)(self.directory)

    def run_library(self, library: Library) -> None:
        path, times = self.directory / library.filename, self.times[library.name]
        if library.save:
            self.clear_directory()
            times["save"].append(measure_seconds(partial(library.save, self.source, path)))
        for phase in self.restore_phases:
            torch._foreach_zero_(list(self.target.values()))
            self.prepare_cache(phase)
            seconds = measure_seconds(partial(library.restore, self.target, path))
            if not torch.equal(concatenate_values(self.target), concatenate_values(self.source)):
                raise SystemExit(f"{library.name} restored wrong values")
            times[phase].append(seconds)

    def run_limits(self) -> None:
        self.clear_directory()
        for phase in ["save", *self.restore_phases]:
            self.prepare_cache(phase)
            is_save, is_direct = phase == "save", phase != "warm" and not self.is_tmpfs
            seconds = measure_storage(self.directory, self.size, is_save, is_direct)
            self.times["Storage alone"][phase].append(seconds)
            self.times["Bus alone"][phase].append(measure_bus(self.size, is_save))

    def print_table(self) -> None:
        phases = ["save", *self.restore_phases]
        print("| ms (min-max) |", " | ".join(phases), "|\n| --- |" + " ---: |" * len(phases))
        for name, times in self.times.items():
            print(f"| {name} |", " | ".join(format_times(times[phase]) for phase in phases), "|")


def format_times(seconds: list[float]) -> str:
    if not seconds:
        return ""
    median, low, high = (1e3 * f(seconds) for f in (statistics.median, min, max))
    digits = int(median < 20)
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def run_workload(workload: str, parent: Path, args: argparse.Namespace) -> None:
    baselines = [
        baseline for baseline in BASELINES if not baseline.name.startswith(tuple(args.skip))
    ]
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        benchmark = Benchmark(workload, Path(directory))
        gc.freeze()  # Excludes PyTorch's long-lived objects from collections.
        for round_index in range(args.rounds):
            for baseline in baselines if round_index < args.baseline_rounds else ():
                try:
                    benchmark.run_library(baseline)
                except Exception as error:
                    print(f"{baseline.name} failed: {error!r:.200}")
            for library in LIBCKPT:
                benchmark.run_library(library)
            benchmark.run_limits()
    size = f"{benchmark.size / 1e6:,.0f} MB in {len(benchmark.source):,} tensors"
    print(f"\n## {workload} in {parent}: {size}, {torch.cuda.get_device_name()}\n")
    benchmark.print_table()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--dir", type=Path, nargs="+", default=[Path("runs"), Path("/dev/shm")])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--baseline-rounds", type=int, default=3, help="rounds that include the baselines"
    )
    parser.add_argument("--skip", nargs="+", default=[], help="prefixes of baselines' names")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for parent in args.dir:
        parent.mkdir(parents=True, exist_ok=True)
        for workload in args.workloads:
            run_workload(workload, parent, args)


if __name__ == "__main__":
    main()
