"""Times the stall per save and a resume of Hugging Face's Trainer, with and without libckpt.

The trainers are interleaved within each round, and each result is the median of the rounds.
"Stall" includes the time that the next optimizer step waits for the snapshot. Only upstream's
saves return before they are durable.
"""

import gc
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from resume_report import ResumedError, Times, complete_times, make_parser, print_report, run_rounds

import libckpt.transformers
from libckpt._core import background

UPSTREAM = "transformers.Trainer"
TRAINERS: dict[str, Callable[..., Any]] = {
    UPSTREAM: transformers.Trainer,
    "libckpt": libckpt.transformers.Trainer,
    "libckpt, background=False": partial(libckpt.transformers.Trainer, background=False),
}
SAVE_COUNT = 4
TOKENS = torch.arange(16)


class StallTimer(transformers.TrainerCallback):
    """Sums, for each save, the time in the save and the wait before the next optimizer step."""

    reads_checkpoint = False

    def __init__(self) -> None:
        self.stalls: list[float] = []
        self.start_time = 0.0
        self.wait_for_checkpoint: Callable[[], None] = lambda: None

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        start_time = time.perf_counter()
        if pending := background.current():
            pending.wait_copied()
            self.stalls[-1] += time.perf_counter() - start_time
        # In a real job, the write has finished long before the next save.
        self.wait_for_checkpoint()
        os.sync()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.start_time = time.perf_counter()

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self.stalls.append(time.perf_counter() - self.start_time)


class StopAtFirstStep(transformers.TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        raise ResumedError


def make_trainer(name: str, model: Any, directory: Path, callback: Any, step_count: int) -> Any:
    args = transformers.TrainingArguments(
        output_dir=str(directory),
        max_steps=step_count,
        save_steps=1,
        save_total_limit=1,
        per_device_train_batch_size=1,
        logging_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [{"input_ids": TOKENS, "labels": TOKENS}] * 2 * SAVE_COUNT
    trainer = TRAINERS[name](model, args, train_dataset=rows, callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def compute_fingerprint(trainer: Any) -> list[int]:
    return [
        int(tensor.detach().view(torch.int32).sum(dtype=torch.int32))
        for parameter in trainer.model.parameters()
        for tensor in (parameter, trainer.optimizer.state[parameter]["exp_avg_sq"])
    ]


def measure_resume(name: str, model: Any, directory: Path, expected: list[int]) -> float:
    """Returns the seconds from the call of `train` until the first step could use its state."""
    for tensor in model.state_dict().values():
        tensor.zero_()
    trainer = make_trainer(name, model, directory, StopAtFirstStep(), SAVE_COUNT + 2)
    gc.collect()
    start_time = time.perf_counter()
    try:
        trainer.train(resume_from_checkpoint=True)
    except ResumedError:
        seconds = time.perf_counter() - start_time
        if compute_fingerprint(trainer) == expected:
            return seconds
    sys.exit(f"{name} did not resume with the saved values")


def measure_trainer(name: str, model: Any, directory: Path) -> Times:
    timer = StallTimer()
    trainer = make_trainer(name, model, directory, timer, SAVE_COUNT + 1)
    timer.wait_for_checkpoint = getattr(trainer, "wait_for_checkpoint", lambda: None)
    trainer.train()
    expected = compute_fingerprint(trainer)
    # The save of the last step blocks, because training ends there.
    stalls = timer.stalls[:-1]
    del trainer, timer
    resume = partial(measure_resume, name, model, directory, expected)
    return complete_times(stalls, directory, resume)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or directory")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    rounds = run_rounds(args, TRAINERS, lambda name, path: measure_trainer(name, model, path))
    size = 3 * sum(parameter.nbytes for parameter in model.parameters())
    print(
        f"{size / 1e9:.2f} GB of weights and AdamW state; transformers {transformers.__version__}"
    )
    print()
    print_report(rounds)


if __name__ == "__main__":
    main()
