"""Times a Trainer's stall per checkpoint and its resume, with libckpt's strategy and Lightning's.

The libraries are interleaved within each round, and each result is the median of the rounds.
"""

import gc
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from bench import measure_seconds
from lightning.pytorch.callbacks import ModelCheckpoint
from resume_report import ResumedError, Times, complete_times, make_parser, print_report, run_rounds
from workloads import MODELS, flatten_tensors

from libckpt.lightning import SingleDeviceStrategy

UPSTREAM = "Lightning"
STRATEGIES: dict[str, Callable[[], Any]] = {
    UPSTREAM: lambda: "auto",
    "libckpt": SingleDeviceStrategy,
    "libckpt, background=True": partial(SingleDeviceStrategy, background=True),
}
SAVES = 3
TOKENS = torch.zeros(SAVES + 1, 1, 1, dtype=torch.long)


class Module(pl.LightningModule):
    def __init__(self, workload: str) -> None:
        super().__init__()
        self.model = MODELS[workload]()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.model(batch).square().mean()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), fused=True)

    def compute_fingerprint(self) -> list[int]:
        tensors = flatten_tensors({"model": self, "optim": self.trainer.optimizers[0]})
        return sorted(int(tensor.view(torch.int32).sum()) for tensor in tensors.values())


class TimedCheckpoint(ModelCheckpoint):
    """Saves after every step, and removes the previous checkpoint."""

    def __init__(self, directory: Path, save_last: bool) -> None:
        super().__init__(directory, every_n_train_steps=1, save_last=save_last)
        self.stalls: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self.stalls.append(
            measure_seconds(partial(super().on_train_batch_end, trainer, *args, **kwargs))
        )
        # In a real job, writeback has finished before the next checkpoint.
        if isinstance(trainer.strategy, SingleDeviceStrategy):
            trainer.strategy.wait()
        os.sync()


class StopAtFirstStep(pl.Callback):
    def on_train_batch_start(self, *_: object) -> None:
        self.reached = time.perf_counter()
        raise ResumedError


def fit(name: str, module: Module, callback: pl.Callback, steps: int, resume: str | None) -> None:
    pl.Trainer(
        strategy=STRATEGIES[name](),
        accelerator="cpu",
        callbacks=[callback],
        max_steps=steps,
        enable_checkpointing=resume is None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, TOKENS, ckpt_path=resume)


def measure_resume(name: str, module: Module, path: str, expected: list[int]) -> float:
    """Returns the seconds from building the Trainer to the start of the first step."""
    for tensor in module.state_dict().values():
        tensor.zero_()
    module.trainer = None
    gc.collect()
    start, stop = time.perf_counter(), StopAtFirstStep()
    try:
        fit(name, module, stop, SAVES + 1, path)
    except ResumedError:
        if module.compute_fingerprint() == expected:
            return stop.reached - start
    sys.exit(f"{name} did not resume with the saved values")


def measure(name: str, module: Module, directory: Path, save_last: bool) -> Times:
    saver = TimedCheckpoint(directory, save_last)
    fit(name, module, saver, SAVES, None)
    module.zero_grad()
    expected = module.compute_fingerprint()
    resume = partial(measure_resume, name, module, saver.best_model_path, expected)
    return complete_times(saver.stalls, directory, resume)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--workload", choices=["large", "small"], default="large")
    parser.add_argument("--save-last", action="store_true", help="two saves for each checkpoint")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    module = Module(args.workload)
    rounds = run_rounds(
        args, STRATEGIES, lambda name, path: measure(name, module, path, args.save_last)
    )
    size = 3 * sum(parameter.nbytes for parameter in module.parameters())
    print(f"{size / 1e9:.2f} GB of weights and Adam's state; Lightning {version('lightning')}\n")
    print_report(rounds)


if __name__ == "__main__":
    main()
