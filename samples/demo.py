"""Kills a training job, resumes it, and checks that it ends exactly like an uninterrupted one.

Other options, such as --text and --length, go to train_ddp.py.
"""

import argparse
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from language_model import require_transformers

import libckpt

TRAIN = Path(__file__).with_name("train_ddp.py")
DEFAULT_OUTPUT = "runs/demo"
PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Job:
    """One torchrun command of train_ddp.py, whose ranks communicate over the loopback interface."""

    ranks: int
    checkpoint: str
    log_directory: Path
    options: list[str]

    def run(self) -> None:
        with self._start() as (_, lines):
            for line in lines:
                print("  ", line)

    def kill_after(self, step: int) -> None:
        """Sends SIGKILL to the launcher and every rank. They wait at `step`, so none can finish."""
        # Become the ranks' parent when their launcher dies, to collect their exit statuses.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        workers = []
        with self._start(f"--pause-at={step}") as (launcher, lines):
            for line in lines:
                if line.startswith("paused:"):
                    workers.append(int(line.split()[-1]))
                else:
                    print("  ", line)
                if len(workers) == self.ranks:
                    break
            launcher.kill()
            codes = [launcher.wait()]
            for worker in workers:  # Each is a session leader, and outlives the launcher.
                os.kill(worker, signal.SIGKILL)
            codes += [os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) for worker in workers]
        if codes != [-signal.SIGKILL] * (1 + self.ranks):
            sys.exit(f"The job did not die of SIGKILL: its processes ended with {codes}.")
        print(f"   step {step}: torchrun and {self.ranks} ranks died of SIGKILL")

    @contextmanager
    def _start(self, *extra_options: str) -> Iterator[tuple[subprocess.Popen[str], Iterator[str]]]:
        """Yields the launcher and its progress lines. Stderr goes to a log, shown on failure."""
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={self.ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += [
            "--",
            str(TRAIN),
            f"--checkpoint={self.checkpoint}",
            *self.options,
            *extra_options,
        ]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        log = self.log_directory / f"{os.path.basename(self.checkpoint)}.log"
        with log.open("w") as errors:
            launcher = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, env=env, text=True
            )

        def iterate_lines() -> Iterator[str]:
            for line in launcher.stdout or ():
                if line.startswith(("step ", "resumed ", "paused:")):  # Skips Gloo's own output.
                    yield line.rstrip()
            if launcher.wait() != 0:
                sys.exit(f"{log.read_text()}\nThe training job failed. Its errors are in {log}.")

        with launcher:
            try:
                yield launcher, iterate_lines()
            finally:
                launcher.terminate()


def iterate_leaves(value: object, name: str) -> Iterator[tuple[str, object]]:
    """Yields (name, value) for each leaf of a loaded tree, in a form that compares bitwise."""
    if isinstance(value, dict | list | tuple) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iterate_leaves(item, f"{name}/{key}")
    elif isinstance(value, torch.Tensor):
        data = value.detach().flatten().view(torch.uint8).numpy().tobytes()
        yield name, (value.dtype, value.shape, data)
    elif isinstance(value, np.ndarray):
        yield name, (value.dtype, value.shape, value.tobytes())
    else:
        yield name, repr(value)


def compare_checkpoints(first: str, second: str) -> bool:
    """Prints how each entry of two checkpoints compares, and returns whether all are identical."""
    trees = libckpt.load(first), libckpt.load(second)
    identical = True
    for entry in trees[0] | trees[1]:
        a, b = (dict(iterate_leaves(tree.get(entry), entry)) for tree in trees)
        differing = [name for name in a | b if a.get(name) != b.get(name)]
        if differing:
            print(f"   {entry:6} DIFFERS in {len(differing)} values, first in {differing[0]}")
            identical = False
        else:
            print(f"   {entry:6} bit-identical")
    return identical


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--output", default=DEFAULT_OUTPUT, help="the directory or s3:// URI for checkpoints")
    add("--ranks", type=int, default=2, help="ranks of the runs that are compared")
    add("--steps", type=int, help="steps of those runs: 60, or 6 with --model")
    add("--model", help="a Hugging Face model, such as distilbert/distilgpt2")
    args, options = parser.parse_known_args()
    if args.steps is None:
        args.steps = 6 if args.model else 60
    if args.steps < 3 or args.ranks < 1:
        parser.error("pass at least 3 steps and 1 rank")
    if args.model:
        require_transformers()
        options.append(f"--model={args.model}")
    return args, options


def main() -> None:
    args, options = parse_arguments()
    ranks, steps, interval = args.ranks, args.steps, args.steps // 3
    options += [f"--steps={steps}", f"--save-every={interval}"]
    output = args.output.rstrip("/")
    log_directory = Path(output)
    if output.startswith("s3://"):  # Each run gets a new prefix, so nothing needs deleting.
        output, log_directory = f"{output}/{time.strftime('%Y%m%d-%H%M%S')}", Path(DEFAULT_OUTPUT)
    uninterrupted, killed = f"{output}/uninterrupted", f"{output}/killed"
    log_directory.mkdir(parents=True, exist_ok=True)
    for checkpoint in uninterrupted, killed:
        shutil.rmtree(checkpoint, ignore_errors=True)
    gpus = torch.cuda.device_count()

    def format_ranks(count: int) -> str:
        return f"{count} {'GPU' if gpus >= count else 'CPU'} rank{'s' * (count != 1)}"

    print(f"1. Train for {steps} steps on {format_ranks(ranks)}")
    Job(ranks, uninterrupted, log_directory, options).run()

    print("2. Train again from the start, and kill the job")
    Job(ranks, killed, log_directory, options).kill_after(interval + interval // 2)

    print("3. Run the same command again")
    Job(ranks, killed, log_directory, options).run()

    print("4. Compare the two final checkpoints")
    if not compare_checkpoints(f"{uninterrupted}/step-{steps}", f"{killed}/step-{steps}"):
        sys.exit("The resumed run differs from the uninterrupted one.")

    other = 1 if 0 < gpus <= ranks else ranks + 1
    print(f"5. Continue with {format_ranks(other)}")
    Job(other, killed, log_directory, [*options, f"--steps={steps + interval}"]).run()

    final = f"{killed}/step-{steps + interval}"
    print(f"6. ckpt inspect {final}\n", flush=True)
    ckpt = shutil.which("ckpt", path=sysconfig.get_path("scripts")) or "ckpt"
    sys.exit(subprocess.call([ckpt, "inspect", final]))


if __name__ == "__main__":
    main()
