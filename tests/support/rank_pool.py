"""Runs test functions in other processes: a pool of Gloo ranks, or a single subprocess.

All processes are forked from a server that has imported torch, so they start in milliseconds.
Functions must be defined at module level; their arguments and results must be picklable.
"""

import multiprocessing
import os
import pickle
import re
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

_GRACE_SECONDS = 2
_UNSUPPORTED_LAYOUT_ERRORS = re.compile(
    "does not support uneven sharding|no attribute 'record_event'"
)

# Every optimizer imports torch._dynamo, which takes as long as torch itself.
PRELOADED_MODULES = ["torch", "torch._dynamo", "numpy", "libckpt", "pytest"]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED_MODULES)


@dataclass
class Outcome:
    """The return value or the exception of a function on one rank."""

    value: object = None
    error: BaseException | None = None
    trace: str = ""


class RankPool:
    """Runs a function on several ranks, each time under a fresh default process group."""

    def __init__(self, size):
        self._size = size
        self._workers = []

    def run(self, function, world_size, *args, timeout_seconds=60, **kwargs):
        """Returns each rank's result. Fails the test if a rank raises, dies or hangs."""
        outcomes = self._run_on_workers(
            function, world_size, args, kwargs, timeout_seconds, _GRACE_SECONDS
        )
        if traces := [f"rank {r}: {o.trace}" for r, o in enumerate(outcomes) if o.error]:
            if torch.__version__ < "2.8" and (
                match := _UNSUPPORTED_LAYOUT_ERRORS.search(traces[0])
            ):
                pytest.skip(f"this PyTorch cannot build the layout: {match[0]}")
            pytest.fail("\n".join(traces), pytrace=False)
        return [outcome.value for outcome in outcomes]

    def try_run(self, function, world_size, *args, timeout_seconds=60, **kwargs):
        """Returns each rank's `Outcome`.

        The error is a ChildProcessError if the rank exited, and a TimeoutError if it hung.
        """
        return self._run_on_workers(
            function, world_size, args, kwargs, timeout_seconds, timeout_seconds
        )

    def close(self):
        """Kills the worker processes. The next call starts new ones."""
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []

    def _run_on_workers(self, function, world_size, args, kwargs, timeout_seconds, grace_seconds):
        if not 1 <= world_size <= self._size:
            raise ValueError(f"the pool has {self._size} ranks, not {world_size}")
        call = pickle.dumps((function, args, kwargs))
        if not all(process.is_alive() for process, _ in self._workers):
            self.close()
        while len(self._workers) < world_size:
            self._workers.append(_start_worker())
        pipes = [pipe for _, pipe in self._workers[:world_size]]
        # A TCPStore does a DNS lookup for each connection, which can stall for seconds.
        directory = tempfile.TemporaryDirectory(prefix="rank-pool-")
        store_file = os.path.join(directory.name, "store")
        is_reusable = False
        try:
            for rank, pipe in enumerate(pipes):
                pipe.send((sys.path, store_file, rank, world_size, timeout_seconds, call))
            outcomes = _collect_outcomes(pipes, timeout_seconds, grace_seconds)
            if all(pipe in outcomes and outcomes[pipe] for pipe in pipes):
                is_reusable = _leave_group(pipes)
        finally:
            if not is_reusable:
                self.close()
            directory.cleanup()
        timed_out = _make_failure(TimeoutError("the rank timed out and was killed"))
        exited = _make_failure(ChildProcessError("the rank's process exited"))
        return [outcomes.get(pipe, timed_out) or exited for pipe in pipes]


@contextmanager
def start_process(function, *args):
    """Yields a new process that runs `function` without a process group. Kills it on exit."""
    process = _context.Process(target=function, args=args, daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run_in_subprocess(function, *args, timeout_seconds=120):
    """Returns `function(*args)` from a new process, which isolates memory use and rlimits."""
    pool = RankPool(1)
    try:
        return pool.run(function, 1, *args, timeout_seconds=timeout_seconds)[0]
    finally:
        pool.close()


def _start_worker():
    parent_pipe, child_pipe = _context.Pipe()
    process = _context.Process(target=_serve_tasks, args=(child_pipe,), daemon=True)
    process.start()
    child_pipe.close()
    return process, parent_pipe


def _make_failure(error):
    return Outcome(error=error, trace=str(error))


def _collect_outcomes(pipes, timeout_seconds, grace_seconds):
    """Returns the outcome for each pipe, or None if the rank exited.

    After the first failure, the other ranks have `grace_seconds` to finish.
    """
    outcomes = {}
    deadline = time.monotonic() + timeout_seconds
    while pending_pipes := [pipe for pipe in pipes if pipe not in outcomes]:
        if not (ready := wait(pending_pipes, max(0, deadline - time.monotonic()))):
            break
        for pipe in ready:
            try:
                outcomes[pipe] = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                outcomes[pipe] = None
            if outcomes[pipe] is None or outcomes[pipe].error:
                deadline = min(deadline, time.monotonic() + grace_seconds)
    return outcomes


def _leave_group(pipes):
    """Call after all ranks have replied: leaving earlier breaks the other ranks' connections."""
    try:
        for pipe in pipes:
            pipe.send("leave")
        return all(pipe.poll(10) and pipe.recv() == "left" for pipe in pipes)
    except (EOFError, ConnectionError):
        return False


def _serve_tasks(pipe):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    environment = dict(os.environ)
    while True:
        try:
            sys.path[:], *task = pipe.recv()
        except EOFError:
            return
        pipe.send_bytes(_run_task(*task))
        pipe.recv()
        if dist.is_initialized():
            dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)
        pipe.send("left")


def _run_task(store_file, rank, world_size, timeout_seconds, call):
    """Returns a pickled Outcome. multiprocessing's pickler would put tensors in shared memory."""
    try:
        function, args, kwargs = pickle.loads(call)
        timeout = timedelta(seconds=max(timeout_seconds, 60))
        store = dist.FileStore(store_file, -1)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world_size, timeout=timeout
        )
        return pickle.dumps(Outcome(function(*args, **kwargs)))
    except BaseException as error:
        trace = _format_error(error)
        try:
            return pickle.dumps(Outcome(error=pickle.loads(pickle.dumps(error)), trace=trace))
        except Exception:
            return pickle.dumps(Outcome(error=RuntimeError(repr(error)), trace=trace))


def _format_error(error):
    """Includes the locals of a failed assertion, since pytest does not rewrite it in a worker."""
    lines = traceback.format_exception(error)
    if isinstance(error, AssertionError):
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        lines += [f"  {name} = {value!r:.400}\n" for name, value in frame.f_locals.items()]
    return "".join(lines)
