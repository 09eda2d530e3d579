"""Separate CMake projects on the installed package, and the C++ sample that one of them builds."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.libtorch import BUILD_DIRECTORY, ROOT

import libckpt

CONSUMER = Path(__file__).parent / "consumer"
CPU_ONLY_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def run_command(*arguments, expect_failure=False):
    result = subprocess.run(
        arguments, env=os.environ | CPU_ONLY_VARIABLES, capture_output=True, text=True, timeout=600
    )
    assert bool(result.returncode) == expect_failure, result.stdout + result.stderr
    return result.stdout + result.stderr


def configure_project(source, build, *options, expect_failure=False):
    return run_command(
        "cmake", "-S", source, "-B", build, "-G", "Ninja", *options, expect_failure=expect_failure
    )


@pytest.fixture
def prefix(run_cpp, tmp_path):
    """The installation prefix, renamed after installing to test that it is relocatable."""
    run_command("cmake", "--install", BUILD_DIRECTORY, "--prefix", tmp_path / "installed")
    return (tmp_path / "installed").rename(tmp_path / "my prefix")


def test_project_without_torch_builds_against_installed_package(prefix, tmp_path):
    disable_libtorch = "-DCMAKE_DISABLE_FIND_PACKAGE_LibTorch=ON"
    configure_project(
        CONSUMER, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}", disable_libtorch
    )
    run_command("cmake", "--build", tmp_path / "build")
    program = tmp_path / "build/buffers"

    assert [run_command(program, tmp_path / "walk") for _ in range(2)] == [
        "step 100\n",
        "step 200\n",
    ]
    assert libckpt.load(tmp_path / "walk")["positions"].std() == pytest.approx(200**0.5, rel=0.05)
    assert "libtorch.so" not in run_command("readelf", "-d", program)


def test_public_headers_include_no_private_dependencies(prefix):
    for header in (prefix / "include").rglob("*.h"):
        for name in re.findall(r'#include [<"](.+)[>"]', header.read_text()):
            is_torch_header = "libtorch" in header.parts and re.match("(ATen|c10|torch)/", name)
            assert name.isidentifier() or is_torch_header or (prefix / "include" / name).exists(), (
                header
            )


def test_different_libtorch_release_is_rejected(prefix, tmp_path):
    other = tmp_path / "other"
    for name in "lib/libtorch.so", "include/torch/csrc/api/include/torch/version.h":
        (other / name).parent.mkdir(parents=True)
        (other / name).touch()
    (other / "share/cmake/Torch").mkdir(parents=True)
    (other / "share/cmake/Torch/TorchConfigVersion.cmake").write_text("set(PACKAGE_VERSION 1.13.1)")

    search = f"-DCMAKE_PREFIX_PATH={prefix};{other}/share/cmake"
    output = configure_project(
        ROOT / "samples/cpp", tmp_path / "build", search, expect_failure=True
    )
    assert "'1.13.1'" in output


def test_project_builds_with_add_subdirectory(run_cpp, tmp_path):
    """Compiles only the consumer's source file, because build/dev covers the library."""
    configure_project(
        CONSUMER, tmp_path, f"-DCKPT_SOURCE={ROOT}", f"-DPython_EXECUTABLE={sys.executable}"
    )
    commands = run_command("ninja", "-C", tmp_path, "-t", "commands", "buffers", "ckpt_libtorch")
    [compile_command] = [line for line in commands.splitlines() if line.endswith("buffers.cc")]
    subprocess.run(
        f"{compile_command} -fsyntax-only -MF /dev/null", shell=True, cwd=tmp_path, check=True
    )
    assert "ckpt/libckpt/libckpt.a" in commands


def make_torchrun_command(program, rank_count, *options):
    launcher = sys.executable, "-m", "torch.distributed.run", "--no-python", "--standalone"
    return [
        *launcher,
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={rank_count}",
        program,
        *options,
    ]


def run_as_srun_tasks(program, rank_count, *options):
    """Starts the ranks with the variables that srun would give, and returns rank 0's output."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.getsockname()[1]}
    job = {"JOB_ID": 1, "STEP_ID": 0, "NODEID": 0, "STEP_NUM_NODES": 1}
    job |= {"NTASKS": rank_count, "STEP_NUM_TASKS": rank_count, "STEP_TASKS_PER_NODE": rank_count}
    tasks = []
    for rank in range(rank_count):
        slurm = {f"SLURM_{k}": v for k, v in (job | {"PROCID": rank, "LOCALID": rank}).items()}
        variables = (
            os.environ | CPU_ONLY_VARIABLES | {k: str(v) for k, v in (slurm | rendezvous).items()}
        )
        tasks.append(
            subprocess.Popen([program, *options], env=variables, stdout=subprocess.PIPE, text=True)
        )
    try:
        outputs = [task.communicate(timeout=120)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [0] * rank_count
    return outputs[0]


def test_sample_resumes_exactly_after_kill_and_at_new_rank_count(prefix, tmp_path):
    configure_project(ROOT / "samples/cpp", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run_command("cmake", "--build", tmp_path / "build", "--target", "train")
    program = tmp_path / "build/train"
    options = "--steps", "70", "--save-every", "13", "--checkpoint"
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "killed"
    run_as_srun_tasks(program, 2, *options, uninterrupted)

    command = make_torchrun_command(program, 2, *options, killed, "--pause-at", "30")
    with subprocess.Popen(
        command, env=os.environ | CPU_ONLY_VARIABLES, stdout=subprocess.PIPE
    ) as job:
        paused = (int(line.split()[-1]) for line in job.stdout if line.startswith(b"paused"))
        for pid in next(paused), next(paused):
            os.kill(pid, signal.SIGKILL)
    assert "resumed from step 26" in run_as_srun_tasks(program, 2, *options, killed)

    with libckpt.open(uninterrupted / "step-70") as a, libckpt.open(killed / "step-70") as b:
        names = list(a.keys())
        assert list(b.keys()) == names
    a, b = (libckpt.load(directory / "step-70") for directory in (uninterrupted, killed))
    assert a["optim"].pop("param_groups") == b["optim"].pop("param_groups")
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    assert "optim/state/0.weight/exp_avg" in names

    assert "resumed from step 70" in run_as_srun_tasks(
        program, 3, *options, killed, "--steps", "80"
    )
    final = libckpt.load(killed / "step-80")
    assert (final["data"], len(final["rng"])) == (80 * 120, 3)
    assert final["optim"]["state"]["0.weight"]["step"] == 80
    assert libckpt.Manager(killed).metrics(80)["loss"] < 0.7  # An untrained model has 1.1.
