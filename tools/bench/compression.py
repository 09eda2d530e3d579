"""Compresses a Hugging Face model's bfloat16 weights beside ZipNN, on one core.

libckpt's times are those of a full save to and restore from a tmpfs directory, including digests.
ZipNN's are from memory to memory.
"""

import argparse
import importlib
import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from bench import measure_seconds
from huggingface_hub import hf_hub_download

import libckpt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dir", type=Path, default="/dev/shm")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    loaded = safetensors.torch.load_file(hf_hub_download(args.model, "model.safetensors"))
    weights = {name: tensor.to(torch.bfloat16, copy=True) for name, tensor in loaded.items()}
    target = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    raw_bytes = (
        torch.cat([tensor.flatten() for tensor in weights.values()])
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )
    # ZipNN 0.5 needs this name, which new releases of PyTorch lack, only for its lossy mode.
    vars(torch.jit).setdefault("script", lambda function: function)
    baseline = importlib.import_module("zipnn").ZipNN(bytearray_dtype="bfloat16", threads=1)

    times, sizes = defaultdict(list), {}
    results: list[Any] = []
    with tempfile.TemporaryDirectory(dir=args.dir) as directory:
        path = Path(directory) / "save"
        for _ in range(args.rounds):
            times["libckpt", 0].append(
                measure_seconds(partial(libckpt.save, weights, path, compress=True))
            )
            times["libckpt", 1].append(measure_seconds(partial(libckpt.restore, target, path)))
            sizes["libckpt"] = sum(file.stat().st_size for file in path.iterdir())
            shutil.rmtree(path)
            results[:] = [bytearray(raw_bytes)]  # ZipNN changes its input.
            times["ZipNN", 0].append(
                measure_seconds(lambda: results.append(baseline.compress(results[0])))
            )
            times["ZipNN", 1].append(
                measure_seconds(lambda: results.append(baseline.decompress(results[1])))
            )
            sizes["ZipNN"] = len(results[1])
    if bytes(results[2]) != raw_bytes or not all(
        map(torch.equal, weights.values(), target.values())
    ):
        raise SystemExit("The decompressed weights differ from the originals.")

    print(f"{args.model}: {len(raw_bytes) / 1e6:.0f} MB\n")
    print("| | Size | Compression | Decompression |\n| --- | ---: | ---: | ---: |")
    for name, size in sizes.items():
        speeds = (len(raw_bytes) / statistics.median(times[name, phase]) / 1e9 for phase in (0, 1))
        print(
            f"| {name} | {size / len(raw_bytes):.3f} |",
            *(f"{speed:.2f} GB/s |" for speed in speeds),
        )


if __name__ == "__main__":
    main()
