"""Times `ckpt` beside the usual Python scripts, between every pair of formats, and on large files.

Times include process startup. Inputs are in the page cache, and each result is a median.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import page_cache
import torch
from workloads import MODELS, flatten_tensors, make_training_state

CKPT = Path(sys.executable).with_name("ckpt")
FORMATS = ("ckpt", "torch", "safetensors", "hdf5", "dcp", "libtorch")

CONVERT = """
import sys, torch, safetensors.torch
safetensors.torch.save_file(torch.load(sys.argv[1], map_location="cpu"), sys.argv[2])
"""
INSPECT = """
import sys, torch
for name, tensor in torch.load(sys.argv[1], map_location="cpu", mmap=True).items():
    print(name, tensor.dtype, tensor.shape)
"""
# Measures from a small intermediate process, because a child's peak RSS includes its parent's.
MEASURE = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024)
sys.exit(status != 0)
"""

Command = Sequence[str | Path]


def measure_command(
    command: Command, rounds: int, inputs: Path, outputs: Path
) -> tuple[float, float]:
    """Returns the median seconds and the peak memory in bytes of `command`."""
    results = []
    for _ in range(rounds):
        outputs.mkdir()
        page_cache.warm(inputs)
        printed = subprocess.check_output([sys.executable, "-Sc", MEASURE, *command])
        results.append([float(token) for token in printed.split()[-2:]])
        page_cache.discard(outputs)
    return statistics.median(r[0] for r in results), max(r[1] for r in results)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def format_result(seconds: float, memory: float) -> str:
    return f"{seconds * 1e3:.0f} ms, {memory / 1e6:.0f} MB"


def convert(source: Path, directory: Path, format: str) -> Path:
    directory.mkdir()
    subprocess.check_output([CKPT, "convert", source, directory / "in", "--to", format])
    return directory / "in"


def measure_against_python(source: Path, out: Path, rounds: int) -> None:
    target = out / "out.safetensors"
    print_heading("From torch.save", "ckpt", "Python", "Speed over Python's")
    jobs: dict[str, tuple[Command, str | None]] = {
        "To safetensors": (["convert", source, target], CONVERT),
        "inspect": (["inspect", source], INSPECT),
        "To safetensors as bf16": (["convert", source, target, "--dtype", "bf16"], None),
        "To native, compressed": (["convert", source, out / "out", "--compress"], None),
        "remap": (["remap", source, out / "out", "--map", "cpu=cuda:0"], None),
        "inspect --stats": (["inspect", source, "--stats"], None),
        "verify": (["verify", source], None),
        "diff with itself": (["diff", source, source], None),
    }
    for name, (arguments, script) in jobs.items():
        ckpt_result = measure_command([CKPT, *arguments], rounds, source.parent, out)
        if script is None:
            print_row(name, format_result(*ckpt_result), "", "")
            continue
        python_result = measure_command(
            [sys.executable, "-c", script, source, target], rounds, source.parent, out
        )
        print_row(
            name,
            format_result(*ckpt_result),
            format_result(*python_result),
            f"{python_result[0] / ckpt_result[0]:.1f}x",
        )


def measure_format_pairs(source: Path, out: Path, rounds: int) -> None:
    print_heading("From, to", *FORMATS, "Peak memory")
    for first in FORMATS:
        path = convert(source, out.with_name(first), first)
        results = [
            measure_command(
                [CKPT, "convert", path, out / "out", "--to", second], rounds, path.parent, out
            )
            for second in FORMATS
        ]
        peak = max(memory for _, memory in results)
        print_row(
            first, *(f"{seconds * 1e3:.0f} ms" for seconds, _ in results), f"{peak / 1e6:.0f} MB"
        )
        page_cache.discard(path.parent)


def measure_large_files(out: Path) -> None:
    print_heading("torch.save to safetensors, one round", "ckpt")
    for name, count, size in (
        ("15 GB in 600 tensors", 600, 25_000_000),
        ("One of 6 GB", 1, 6 * 10**9),
    ):
        entries = {
            f"w{i}": {
                "dtype": "F32",
                "shape": [size // 4],
                "data_offsets": [i * size, (i + 1) * size],
            }
            for i in range(count)
        }
        header = json.dumps(entries).encode()
        zeros = out.with_name("zeros")
        zeros.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(zeros, 8 + len(header) + count * size)
        path = convert(zeros, out.with_name("large"), "torch")
        zeros.unlink()
        print_row(
            name,
            format_result(
                *measure_command(
                    [CKPT, "convert", path, out / "o.safetensors"], 1, path.parent, out
                )
            ),
        )
        page_cache.discard(path.parent)


def main() -> None:
    parts = ["python", "pairs", "large"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--model", choices=list(MODELS), default="large")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="'large' needs 30 GB")
    options = parser.parse_args()
    options.dir.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(dir=options.dir))
    try:
        source, out = root / "source" / "model.pt", root / "out"
        source.parent.mkdir()
        torch.save(flatten_tensors(make_training_state(MODELS[options.model]())), source)
        page_cache.sync(source.parent)
        print(f"{source.stat().st_size / 1e9:.2f} GB. ckpt syncs its output, and Python does not.")
        if "python" in options.only:
            measure_against_python(source, out, options.rounds)
        if "pairs" in options.only:
            measure_format_pairs(source, out, options.rounds)
        if "large" in options.only:
            measure_large_files(out)
    finally:
        shutil.rmtree(root)


if __name__ == "__main__":
    main()
