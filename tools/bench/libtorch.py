"""Times the C++ API beside torch::save and torch::load of a model and its Adam.

The libraries are interleaved within each round, and each result is the median of the rounds.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import page_cache
from bench import LIMIT, PHASES, ROOT, Times, measure_seconds, run_limits

PROGRAMS = ROOT / "build/dev/bin"
LIBRARIES = {"libckpt": "libckpt", "torch": "torch::save and torch::load"}


def send_request(program: subprocess.Popen[str], *arguments: object) -> list[float]:
    assert program.stdin and program.stdout
    print(*arguments, file=program.stdin, flush=True)
    if not (reply := program.stdout.readline()):
        raise SystemExit("libtorch_contenders failed")
    return list(map(float, reply.split()))


def run_library(
    program: subprocess.Popen[str], library: str, directory: Path, times: Times
) -> None:
    [seconds] = send_request(program, library, "save", directory)
    if library == "torch":  # It leaves its files in the page cache.
        seconds += measure_seconds(lambda: page_cache.sync(directory))
    times[library, "save"].append(seconds)
    for phase, prepare in (("cold", page_cache.evict), ("warm", page_cache.warm)):
        prepare(directory)
        times[library, phase] += send_request(program, library, "restore", directory)
    page_cache.discard(directory)


def print_report(times: Times) -> None:
    def get_best_times(name: str) -> list[float]:
        return [
            min(
                statistics.median(v) for (n, p), v in times.items() if n.startswith(name) and p == q
            )
            for q in PHASES
        ]

    libckpt_times = get_best_times("libckpt")
    print("| | Save | Cold restore | Warm restore |\n| --- | ---: | ---: | ---: |")
    for name, label in (LIBRARIES | {LIMIT: LIMIT}).items():
        print(f"| {label} |", *(f"{seconds * 1e3:.0f} ms |" for seconds in get_best_times(name)))
    for name, pattern in (("torch", ".1f"), (LIMIT, ".0%")):
        ratios = (
            baseline_time / libckpt_time
            for baseline_time, libckpt_time in zip(get_best_times(name), libckpt_times, strict=True)
        )
        print(f"| libckpt's speed / {name}'s |", *(f"{ratio:{pattern}} |" for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = ["large", "many"]
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", type=Path, default=ROOT / "runs", help="on the disk to measure")
    args = parser.parse_args()
    args.dir.mkdir(parents=True, exist_ok=True)
    for workload in args.workloads:
        command = [PROGRAMS / "libtorch_contenders", workload]
        times: Times = defaultdict(list)
        with (
            tempfile.TemporaryDirectory(dir=args.dir) as temporary_directory,
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            ) as program,
        ):
            size, tensors = map(int, send_request(program))
            print(f"\n## {workload}: {size / 1e6:,.0f} MB in {tensors:,} tensors\n", flush=True)
            directory = Path(temporary_directory) / "checkpoint"
            for _ in range(args.rounds):
                for library in LIBRARIES:
                    run_library(program, library, directory, times)
                run_limits(PROGRAMS / "machine_limit", size, directory, times)
        print_report(times)


if __name__ == "__main__":
    main()
