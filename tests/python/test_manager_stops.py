"""A Manager loop that is signalled or killed."""

import multiprocessing
import os
import random
import signal
import subprocess
import time

import pytest
import torch
import torch.distributed as dist
from support.rank_pool import run_in_subprocess

import libckpt


def run_until_stopped(path, signal_number, signalled_ranks, is_synchronized):
    rank = dist.get_rank()
    delay_generator = random.Random(rank)
    with libckpt.Manager(path) as manager:
        for step in range(2000):
            dist.barrier() if is_synchronized else time.sleep(
                delay_generator.uniform(0, 0.002 * (rank + 1))
            )
            if step == 10 and rank in signalled_ranks:
                os.kill(os.getpid(), signal_number)
            if manager.should_stop():
                assert manager.should_stop()
                manager.save(step, {"step": step})
                return step


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("signalled_ranks", [[0], [2], [0, 1, 2]])
@pytest.mark.parametrize("is_synchronized", [True, False])
def test_should_stop_after_signal_on_any_rank_is_true_in_same_step(
    ranks, path, signal_number, signalled_ranks, is_synchronized
):
    (step,) = set(
        ranks.run(run_until_stopped, 3, path, signal_number, signalled_ranks, is_synchronized)
    )
    assert step == 11 if is_synchronized else 10 < step < 2000
    assert libckpt.Manager(path).steps() == [step]


def signal_before_during_and_after(path):
    events = []
    signal.signal(signal.SIGUSR1, lambda *_: events.append("user handler"))
    with libckpt.Manager(path) as manager:
        signal.raise_signal(signal.SIGUSR1)
        events.append(manager.should_stop())
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        multiprocessing.current_process().daemon = False
        worker.start()
        worker.terminate()
        worker.join()
        events += [worker.exitcode, manager.should_stop()]
        signal.raise_signal(signal.SIGUSR1)
        events.append(manager.should_stop())
    signal.raise_signal(signal.SIGUSR1)
    return events


def test_signal_handlers_apply_from_first_call_to_close_and_not_in_children(path):
    events = run_in_subprocess(signal_before_during_and_after, path)
    assert events == ["user handler", False, -signal.SIGTERM, False, True, "user handler"]


def signal_late_and_after_handler_reset(path):
    events = []
    signal.signal(signal.SIGTERM, lambda *_: events.append("user handler"))
    with libckpt.Manager(path) as manager:
        manager.should_stop()
        signal.raise_signal(signal.SIGTERM)
        events.append("closing")
    with libckpt.Manager(path) as manager:
        manager.should_stop()
        signal.signal(signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.SIG_IGN))
        events.append(manager.should_stop())
        signal.raise_signal(signal.SIGUSR1)
        events.append(manager.should_stop())
    return [*events, manager.should_stop()]


def test_signal_after_last_call_or_handler_reset_is_not_lost(path):
    events = run_in_subprocess(signal_late_and_after_handler_reset, path)
    assert events == ["closing", "user handler", False, True, True]


def signal_loader_worker():
    multiprocessing.current_process().daemon = False
    loader = torch.utils.data.DataLoader(
        range(9),
        num_workers=1,
        worker_init_fn=libckpt.shield_worker,
        multiprocessing_context="fork",
    )
    batches = iter(loader)
    next(batches)
    (worker,) = multiprocessing.active_children()
    subprocess.run(["sh", "-c", f"kill -USR1 {worker.pid}; kill {worker.pid}"], check=True)
    events = [next(batches).item() for _ in range(5)]
    worker.terminate()
    worker.join()
    return events, worker.exitcode


def test_shield_worker_ignores_signals_except_from_parent():
    assert run_in_subprocess(signal_loader_worker) == ([1, 2, 3, 4, 5], 0)


def make_state():
    weight = torch.nn.Parameter(torch.zeros(200_000))
    weight.grad = -torch.ones(200_000)
    frozen = torch.arange(300_000.0)
    return {"weight": weight, "optim": torch.optim.SGD([weight], lr=1), "frozen": frozen, "step": 0}


def train_until_killed(state, path, options, report_fd):
    with libckpt.Manager(path, keep=1, **options) as manager:
        manager.restore_latest(state)
        os.write(report_fd, b"%d\n" % state["step"])
        while True:
            state["optim"].step()
            state["step"] += 1
            manager.save(state["step"], state)
            os.write(report_fd, b"%d\n" % (state["step"] - 1))  # save() waited for that step.


def kill_repeatedly(path, kill_count):
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    generator, state, step = random.Random(1), make_state(), 0
    for _ in range(kill_count):
        options = {name: generator.random() < 0.5 for name in ("overlap", "reuse", "compress")}
        read_fd, write_fd = os.pipe()
        if (child := os.fork()) == 0:
            try:
                train_until_killed(state, path, options, write_fd)
            finally:
                os._exit(1)
        os.close(write_fd)
        with open(read_fd) as lines:
            first_lines = [lines.readline()]
            time.sleep(generator.uniform(0, 0.06))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            durable_step = int((first_lines + lines.readlines())[-1])

        manager = libckpt.Manager(path, local=True)
        assert max(manager.steps(), default=0) >= max(durable_step, step)
        for step in manager.steps():
            saved = libckpt.load(manager.path(step))
            assert saved["step"] == step
            assert saved["weight"].eq(step).all()
            assert saved["frozen"].equal(state["frozen"])
    with libckpt.Manager(path, keep=1, local=True) as manager:
        manager.save(step + 1, state)
    return step


def test_training_loop_killed_200_times_keeps_every_durable_step(path):
    step = run_in_subprocess(kill_repeatedly, path, 200, timeout_seconds=900)
    assert step > 20
    assert os.listdir(path) == [f"step-{step + 1}"]
