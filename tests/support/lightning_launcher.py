"""Forks the ranks of a job, with the environment variables that a launcher would set."""

import faulthandler
import importlib
import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from support.hosts import find_free_port

TIMEOUT_SECONDS = 100


@dataclass
class Outcome:
    value: object = None
    error: str = ""
    """The traceback, or the exit code of a rank that exited abnormally."""
    log: str = ""


def preload_modules():
    for module in ("lightning.pytorch", "torch._dynamo", "torch.distributed.fsdp", "libckpt"):
        importlib.import_module(module)
    import torch

    torch.compile(torch.nn.Identity(), backend="eager")  # The first call imports for seconds.


def make_launcher_variables(launcher, rank, world_size):
    if launcher == "slurm":
        counts = ("NTASKS", "NTASKS_PER_NODE", "STEP_NUM_TASKS", "STEP_TASKS_PER_NODE")
        return {f"SLURM_{name}": world_size for name in counts} | {
            "SLURM_JOB_ID": 7,
            "SLURM_JOB_NAME": "train",
            "SLURM_STEP_ID": 0,
            "SLURM_NNODES": 1,
            "SLURM_STEP_NUM_NODES": 1,
            "SLURM_NODEID": 0,
            "SLURM_PROCID": rank,
            "SLURM_LOCALID": rank,
        }
    return {"LOCAL_RANK": rank, "WORLD_SIZE": world_size} if world_size > 1 else {}


def _run_rank(result_file, environment, function, args, kwargs):
    import torch

    with open(f"{result_file}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=2)
    os.environ.update({name: str(value) for name, value in environment.items()})
    sys.modules["mpi4py"] = None  # If it is installed, Lightning starts MPI to look for a launcher.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        outcome = Outcome(function(*args, **kwargs))
    except BaseException:
        outcome = Outcome(error=traceback.format_exc())
    sys.stdout.flush()
    Path(result_file).write_bytes(pickle.dumps(outcome))


def try_run_job(
    function,
    world_size,
    *args,
    launcher=None,
    env=(),
    absent_ranks=(),
    kill_on_first_exit=False,
    **kwargs,
):
    """Returns each rank's `Outcome`. The ranks in `absent_ranks` are not started.

    With `kill_on_first_exit`, the other ranks are killed as soon as one rank exits.
    """
    common_variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    common_variables |= {"OMP_NUM_THREADS": 1, **dict(env)}
    with tempfile.TemporaryDirectory() as directory:
        processes = {}
        for rank in sorted(set(range(world_size)) - set(absent_ranks)):
            result_file = Path(directory, str(rank))
            call = (
                result_file,
                make_launcher_variables(launcher, rank, world_size) | common_variables,
                function,
                args,
                kwargs,
            )
            processes[result_file] = multiprocessing.get_context("fork").Process(
                target=_run_rank, args=call
            )
            processes[result_file].start()
        if kill_on_first_exit:
            wait([process.sentinel for process in processes.values()])
            for result_file, process in processes.items():
                if not result_file.exists():
                    process.kill()
        outcomes = []
        for result_file, process in processes.items():
            process.join()
            exited = Outcome(error=f"exit code {process.exitcode}")
            outcomes.append(
                pickle.loads(result_file.read_bytes()) if process.exitcode == 0 else exited
            )
            outcomes[-1].log = Path(f"{result_file}.log").read_text(errors="replace")
    return outcomes


def run_job(function, world_size, *args, **kwargs):
    """Returns each rank's result of `function(*args, **kwargs)`. Raises if a rank fails."""
    outcomes = try_run_job(function, world_size, *args, **kwargs)
    if any(outcome.error for outcome in outcomes):
        raise AssertionError("".join(f"rank {r}: {o.error}{o.log}" for r, o in enumerate(outcomes)))
    return [outcome.value for outcome in outcomes]
