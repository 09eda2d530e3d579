"""libckpt.preflight, and the launch checks that trainer integrations use."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from support.doctor import (
    CKPT,
    find_free_port,
    make_environment,
    make_manual_variables,
    make_sbatch_variables,
    make_srun_variables,
    parse_reports,
)

import libckpt
from libckpt._preflight import check_launcher, run_rendezvous, run_with_timeout


@pytest.fixture
def set_launch_variables(monkeypatch):
    """Clears this process's launcher variables, and returns a function that replaces them."""

    def set_variables(**variables):
        environment = make_environment(**variables)
        for name in set(os.environ) - set(environment):
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    set_variables()
    return set_variables


def test_preflight_mismatch_raises_with_counts_and_fix(set_launch_variables):
    set_launch_variables(**make_srun_variables(1, SLURM_NTASKS_PER_NODE=2)[0])
    with pytest.raises(libckpt.LaunchError, match=r"expects 2 ranks.*SLURM_NTASKS=1.*--ntasks=2"):
        libckpt.preflight(world_size=2)
    with pytest.raises(libckpt.Error, match=r"1 node of 2 devices.*SLURM_NTASKS_PER_NODE=2"):
        check_launcher(devices=2, num_nodes=1)


def test_preflight_warning_is_logged_without_raising(set_launch_variables, caplog):
    set_launch_variables(**make_srun_variables(1, SLURM_NTASKS_PER_NODE=2)[0])
    libckpt.preflight()
    assert "Slurm's counts disagree" in caplog.text


def test_preflight_is_disabled_by_variable(set_launch_variables):
    set_launch_variables(**make_sbatch_variables(4))
    with pytest.raises(libckpt.LaunchError, match="srun"):
        libckpt.preflight()
    set_launch_variables(**make_sbatch_variables(4), LIBCKPT_PREFLIGHT=0)
    libckpt.preflight()


@pytest.mark.parametrize(
    "arguments",
    [
        {"world_size": "2"},
        {"world_size": 2**40},
        {"nodes": -1},
        {"timeout": 0},
        {"timeout": "1"},
        {"device": "mps"},
        {"rank": 0},
    ],
    ids=str,
)
def test_preflight_invalid_arguments_raise(set_launch_variables, arguments):
    with pytest.raises(libckpt.InvalidError, match=next(iter(arguments)).replace("_", ".")):
        libckpt.preflight(**arguments)


def test_preflight_reads_timeout_from_environment(set_launch_variables):
    set_launch_variables(**make_manual_variables([1], 2)[0], LIBCKPT_PREFLIGHT_TIMEOUT=0.3)
    with pytest.raises(libckpt.LaunchError, match="Missing: rank 0"):
        libckpt.preflight(device=torch.device("cpu"))


def test_preflight_interrupt_releases_port(set_launch_variables):
    set_launch_variables(**make_manual_variables([0], 2)[0])
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        libckpt.preflight(timeout=600)
    with pytest.raises(libckpt.LaunchError, match="Missing: rank 1"):
        libckpt.preflight(timeout=timedelta(seconds=0.3))


def test_preflight_with_explicit_ranks_is_repeatable(set_launch_variables):
    set_launch_variables(MASTER_ADDR="127.0.0.1", MASTER_PORT=find_free_port())

    def run_preflight(rank):
        return [libckpt.preflight(4, rank=rank, device="cpu", timeout=20) for _ in range(25)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_preflight, range(4))) == [[None] * 25] * 4


def test_preflight_separates_jobs_by_port(set_launch_variables):
    def run_preflight(rank, port):
        libckpt.preflight(2, rank=rank, address="127.0.0.1", port=port, device="cpu", timeout=20)

    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(run_preflight, [0, 0, 1, 1], [find_free_port(), find_free_port()] * 2))
            == [None] * 4
        )


def test_first_collective_timeout_is_diagnosed(set_launch_variables):
    options = {"local_rank": 0, "address": "127.0.0.1", "port": find_free_port(), "device": "cpu"}
    with ThreadPoolExecutor(2) as pool:
        report, _ = pool.map(
            lambda rank: run_rendezvous(rank=rank, world_size=2, **options), range(2)
        )
    assert run_with_timeout(report, lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        run_with_timeout(report, lambda: 1 / 0)
    release = threading.Event()
    with pytest.raises(libckpt.LaunchError, match=r"All 2 ranks.*after 0.2 s.*GLOO_SOCKET_IFNAME"):
        run_with_timeout(report, release.wait, timeout=0.2)
    release.set()


def check_preflight_in_process_group():
    libckpt.preflight(world_size=2)
    with pytest.raises(libckpt.LaunchError, match="expects 3 ranks, but its process group has 2"):
        libckpt.preflight(world_size=3)


def test_preflight_reads_world_size_from_process_group(ranks):
    ranks.run(check_preflight_in_process_group, 2)


def run_torchrun(*command):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, "--no-python", *command],
        env=make_environment(),
        capture_output=True,
        text=True,
        timeout=180,
    )


JOB_SCRIPT = """
import libckpt, torch.distributed as dist
libckpt.preflight(world_size=2, nodes=1, devices_per_node=2)
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
"""


def test_doctor_and_preflight_under_torchrun_leave_job_startable():
    script = '"$0" doctor --json --world-size 2 && exec "$1" -c "$2"'
    result = run_torchrun("sh", "-c", script, CKPT, sys.executable, JOB_SCRIPT)
    assert result.returncode == 0, result.stderr
    assert [report.json["launcher"] for report in parse_reports(result.stdout)] == ["torchrun"] * 2


def test_doctor_under_torchrun_reports_world_size_mismatch():
    result = run_torchrun(CKPT, "doctor", "--json", "--world-size", "4")
    assert result.returncode != 0
    assert parse_reports(result.stdout)[0].contains_text("WORLD_SIZE=2", "--nproc-per-node=4")
