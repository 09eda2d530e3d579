"""The measurements and the table that the Lightning and Hugging Face Trainer benchmarks share."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import page_cache

COLUMNS = ("Stall", "First stall", "Cold resume", "Warm resume")

Times = dict[str, float]
"""The seconds for each of COLUMNS."""


class ResumedError(Exception):
    """Ends a run where its first step would begin."""


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    runs = Path(__file__).parents[2] / "runs"
    parser.add_argument("--dir", type=Path, default=runs, help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def complete_times(stalls: list[float], directory: Path, resume: Callable[[], float]) -> Times:
    """Adds the seconds that `resume` returns to the stalls, and then deletes `directory`."""
    times = {"Stall": statistics.median(stalls[1:]), "First stall": stalls[0]}
    for column, prepare in (("Cold resume", page_cache.evict), ("Warm resume", page_cache.warm)):
        prepare(directory)
        times[column] = resume()
    page_cache.discard(directory)
    return times


def run_rounds(
    args: argparse.Namespace, names: Iterable[str], measure: Callable[[str, Path], Times]
) -> dict[str, list[Times]]:
    """Calls `measure(name, directory)` for each of `names` in each round."""
    args.dir.mkdir(parents=True, exist_ok=True)
    rounds = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=args.dir) as directory:
        for _ in range(args.rounds):
            for name in names:
                rounds[name].append(measure(name, Path(directory, "run")))
    return rounds


def print_report(rounds: dict[str, list[Times]]) -> None:
    """Prints each median, and its speedup over that of the first name."""
    baseline = next(iter(rounds))

    def get_seconds(name: str, column: str) -> float:
        values = [times[column] for times in rounds[name]]
        # Only a process's first background save allocates the snapshot.
        return values[0] if column == "First stall" else statistics.median(values)

    def format_cell(name: str, column: str) -> str:
        speedup = get_seconds(baseline, column) / get_seconds(name, column)
        suffix = "" if name == baseline else f" ({speedup:.1f}x)"
        return f"{get_seconds(name, column) * 1e3:.0f} ms{suffix}"

    print(f"| | {' | '.join(COLUMNS)} |\n| --- |{' ---: |' * len(COLUMNS)}")
    for name in rounds:
        print(f"| {name} | {' | '.join(format_cell(name, column) for column in COLUMNS)} |")
