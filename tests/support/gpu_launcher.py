"""Runs test functions as jobs: one new process per rank, in which CUDA is not yet initialized.

A CUDA context lasts until its process exits, so tests cannot share processes. Importing torch takes
seconds, so a server process, `serve`, imports it once and forks every rank.
"""

import faulthandler
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import gpus

TESTS_DIRECTORY = Path(__file__).resolve().parents[1]
SIMULATOR = TESTS_DIRECTORY / "simgpu" / "run"
SERVER_PROGRAM = """
import sys
sys.path[:1] = sys.argv[1:]
from support.gpu_launcher import serve
serve()
"""
TIMEOUT_SECONDS = 120
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHELASTIC_", "SLURM_", "OMPI_")


class Launcher:
    """Starts the server and sends it jobs. Runs in the pytest process."""

    def __init__(self, make_directory):
        self.make_directory = make_directory
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(LAUNCHER_VARIABLES)
        }
        environment |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-c", SERVER_PROGRAM, TESTS_DIRECTORY, TESTS_DIRECTORY / "gpu"]
        if not gpus.USE_REAL_GPUS:
            command.insert(0, SIMULATOR)
            environment.pop("CUDA_VISIBLE_DEVICES", None)
            environment["SIMGPU_DEVICES"] = "4"
        self.server = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.gpu_ids = []  # Identifiers for CUDA_VISIBLE_DEVICES.
        [count] = self.run(gpus.get_gpu_count, min_gpu_count=0)
        visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
        gpu_ids = visible_devices.split(",") if visible_devices else map(str, range(count))
        self.gpu_ids = list(gpu_ids)[:count]

    def close(self):
        self.server.communicate(timeout=TIMEOUT_SECONDS)

    def run(
        self,
        function,
        *args,
        world_size=1,
        backend="gloo",
        min_gpu_count=1,
        real_gpus=None,
        visible_gpus=None,
        exclusive=False,
        broken_gpu=None,
        env=(),
    ):
        """Calls `function(*args)` on every rank and returns the results, or fails the test.

        If `world_size` is above 1, the ranks have a process group of `backend`. The job sees all
        GPUs, or `visible_gpus`, and is skipped on fewer than `min_gpu_count`. `real_gpus=True`
        restricts it to real GPUs, and `False` to simulated ones. `exclusive` allows one process
        per GPU. Creating a context on `broken_gpu` fails.
        """
        if real_gpus not in (None, gpus.USE_REAL_GPUS):
            pytest.skip(f"needs {'real' if real_gpus else 'simulated'} GPUs")
        if gpus.USE_REAL_GPUS and (exclusive or broken_gpu is not None):
            pytest.skip("only simulated GPUs can be made exclusive or broken")
        if min_gpu_count > len(self.gpu_ids):
            pytest.skip(f"needs {min_gpu_count} GPUs")

        directory = self.make_directory()
        (directory / "contexts.log").touch()
        environment = dict(env) | {
            "SIMGPU_CONTEXT_LOG": str(directory / "contexts.log"),
            "SIMGPU_LOCK_DIR": str(directory),
            "SIMGPU_EXCLUSIVE": str(int(exclusive)),
            "SIMGPU_BROKEN": "" if broken_gpu is None else str(broken_gpu),
        }
        if visible_gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpu_ids[i] for i in visible_gpus)
        module = function.__module__
        job = (module, function.__name__, args, environment, backend)
        (directory / "job").write_bytes(pickle.dumps(job))

        print(world_size, directory, file=self.server.stdin, flush=True)
        reply = self.server.stdout.readline()
        if not reply:
            pytest.fail("the job server exited; see its standard error", pytrace=False)
        exit_codes = [int(code) for code in reply.split()]
        report = "\n".join(
            f"{function.__name__}, rank {rank}: exit code {code}\n"
            + (directory / f"{rank}.log").read_text(errors="replace")
            for rank, code in enumerate(exit_codes)
        )
        if any(exit_codes):
            pytest.fail(report, pytrace=False)
        print(report)
        return [
            pickle.loads((directory / f"{rank}.result").read_bytes()) for rank in range(world_size)
        ]


def prepare_nccl_rank(rank, world_size):
    """NCCL lets ranks share a GPU if their host ids differ. They then use loopback sockets."""
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if world_size > gpus.get_gpu_count():
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    gpus.use_gpu(rank % gpus.get_gpu_count())


def run_rank(directory, rank, world_size):
    """Entry point of a forked rank. It exits normally, to detect crashes in destructors."""
    with open(directory / f"{rank}.log", "a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)  # Print all stacks, then terminate.
    signal.alarm(TIMEOUT_SECONDS)
    try:
        module, name, args, environment, backend = pickle.loads((directory / "job").read_bytes())
        os.environ.update(environment)
        function = getattr(importlib.import_module(module), name)
        if world_size > 1:
            if backend == "nccl":
                prepare_nccl_rank(rank, world_size)
            dist.init_process_group(
                backend, f"file://{directory}/store", rank=rank, world_size=world_size
            )
        (directory / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        if world_size > 1:
            gpus.wait_for_all_ranks()
            dist.destroy_process_group()
    except BaseException:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)
    sys.exit(0)


def run_job(directory, world_size):
    """Returns each rank's exit code. The first failure kills the other ranks."""
    running_ranks = {}
    for rank in range(world_size):
        (directory / f"{rank}.log").touch()
        pid = os.fork()
        if pid == 0:
            run_rank(directory, rank, world_size)
        running_ranks[pid] = rank
    exit_codes = [0] * world_size
    while running_ranks:
        pid, status = os.wait()
        exit_codes[running_ranks.pop(pid)] = os.waitstatus_to_exitcode(status)
        if status:
            for other_pid in running_ranks:
                os.kill(other_pid, signal.SIGKILL)
    return exit_codes


def serve():
    torch.optim.Adam([torch.zeros(1)])  # The first optimizer imports much of torch.
    assert not gpus.is_cuda_initialized(), "ranks forked from here could not use CUDA"
    gc.collect()
    gc.freeze()
    for request in sys.stdin:
        world_size, directory = request.rstrip("\n").split(" ", 1)
        print(*run_job(Path(directory), int(world_size)), flush=True)
