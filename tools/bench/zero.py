"""Times `ckpt convert` beside zero_to_fp32.py, on ZeRO checkpoints that DeepSpeed writes on CPUs.

Times include process startup. Inputs are in the page cache, and each result is a median.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import page_cache
import torch
import torch.distributed as dist
from convert import CKPT, Command, format_result, measure_command, print_heading, print_row
from torch import nn
from torch.multiprocessing.spawn import spawn

RANK_COUNT = 2
LAYER_COUNT = 30


def save_checkpoint(rank: int, directory: Path, stage: int, width: int) -> None:
    """Runs on each rank. Trains for one step, so that AdamW has its moments."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANK_COUNT))
    import deepspeed  # type: ignore[import-not-found,import-untyped,unused-ignore]

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    store = directory.with_name(f"store-{stage}")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANK_COUNT)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYER_COUNT)))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**7},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )
    engine.backward(engine(torch.randn(1, width)).sum())
    engine.step()
    engine.save_checkpoint(str(directory))
    dist.destroy_process_group()


def measure_stage(root: Path, stage: int, width: int, rounds: int) -> None:
    source, output = root / "source", root / "output"
    spawn(save_checkpoint, (source, stage, width), RANK_COUNT)
    page_cache.sync(source)
    size = sum(file.stat().st_size for file in source.rglob("*.pt"))
    weights = output / "model.safetensors"
    commands: list[Command] = [
        [CKPT, "convert", source, weights, "--select", "model"],
        [sys.executable, source / "zero_to_fp32.py", source, output, "--safe_serialization"],
        [CKPT, "convert", source, output / "native"],
    ]
    ckpt_result, baseline, full_result = (
        measure_command(command, rounds, source, output) for command in commands
    )
    # Both conversions must give the same tensors.
    output.mkdir()
    subprocess.run(commands[1], check=True, capture_output=True)
    expected = weights.rename(root / "expected.safetensors")
    subprocess.run(commands[0], check=True, capture_output=True)
    subprocess.run([CKPT, "diff", expected, weights], check=True, capture_output=True)
    print_heading(f"ZeRO-{stage}, {size / 1e9:.2f} GB", "ckpt", "zero_to_fp32.py", "Speedup")
    print_row(
        "Weights to safetensors",
        format_result(*ckpt_result),
        format_result(*baseline),
        f"{baseline[0] / ckpt_result[0]:.1f}x",
    )
    print_row("All state to native", format_result(*full_result), "", "")
    for directory in (source, output):
        shutil.rmtree(directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, choices=[1, 2, 3], nargs="+", default=[2, 3])
    parser.add_argument("--width", type=int, default=2048, help="the default gives 1.5 GB of state")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, default=Path("runs"))
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    options.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.dir.resolve()) as root:
        for stage in options.stages:
            measure_stage(Path(root), stage, options.width, options.rounds)


if __name__ == "__main__":
    main()
