"""Validation of the launchers' variables, which precedes the rendezvous."""

import json

import pytest
from support.doctor import (
    make_manual_variables,
    make_mpirun_variables,
    make_sbatch_variables,
    make_srun_variables,
    make_torchrun_variables,
    run_doctor,
    run_doctors,
)

# Exceeds the test's own timeout, so a case that waits for other ranks fails.
LONG_TIMEOUT = ("--timeout", 600)

INVALID_LAUNCHES = {
    "one task of two per node": (
        make_srun_variables(1, SLURM_NTASKS_PER_NODE=2)[0],
        "--devices-per-node 2",
        "devices_per_node",
        ["2 devices", "SLURM_NNODES=1, SLURM_NTASKS=1, SLURM_NTASKS_PER_NODE=2", "--ntasks=2"],
    ),
    "the same in a batch script": (
        make_sbatch_variables(1, SLURM_NTASKS_PER_NODE=2),
        "--world-size 2",
        "world_size",
        ["2 ranks", "SLURM_NTASKS=1", "SLURM_NTASKS_PER_NODE=2", "--ntasks=2"],
    ),
    "sixteen tasks for eight ranks": (
        make_srun_variables(8, 8)[3],
        "--nodes 2 --devices-per-node 4",
        "world_size",
        ["8 ranks (2 nodes of 4 devices)", "SLURM_NTASKS=16", "--ntasks=8 --ntasks-per-node=4"],
    ),
    "WORLD_SIZE below srun's": (
        make_srun_variables(8, 8, WORLD_SIZE=8, RANK=12)[12],
        "",
        "world_size",
        ["srun started 16 tasks", "WORLD_SIZE=8", "WORLD_SIZE=$SLURM_NTASKS"],
    ),
    "WORLD_SIZE above srun's": (
        make_srun_variables(8, 8, WORLD_SIZE=32, RANK=0)[0],
        "",
        "world_size",
        ["SLURM_NTASKS=16", "WORLD_SIZE=32"],
    ),
    "WORLD_SIZE above mpirun's": (
        make_mpirun_variables(2, WORLD_SIZE=4)[1],
        "",
        "world_size",
        ["OMPI_COMM_WORLD_SIZE=2", "WORLD_SIZE=4", "-np 4"],
    ),
    "no srun": (make_sbatch_variables(4), "", "no_srun", ["SLURM_NTASKS=4", "Put srun in front"]),
    "no srun on two nodes": (make_sbatch_variables(None, 2), "", "no_srun", ["SLURM_NNODES=2"]),
    "no srun with WORLD_SIZE": (make_sbatch_variables(4, WORLD_SIZE=4), "", "no_srun", ["4 tasks"]),
    "no srun with RANK copied": (
        make_sbatch_variables(8, 2) | make_manual_variables([0], 8)[0],
        "",
        "no_srun",
        ["8 tasks", "Put srun in front"],
    ),
    "no srun and another count": (
        make_sbatch_variables(16),
        "--world-size 8",
        "no_srun",
        ["16 tasks", "Put srun in front", "--ntasks=8"],
    ),
    "no launcher": ({}, "--world-size 4", "world_size", ["1 process", "--nproc-per-node=4"]),
    "other nodes": (
        make_srun_variables(2, 2)[0],
        "--nodes 4",
        "nodes",
        ["4 nodes", "SLURM_NNODES=2"],
    ),
    "uneven nodes": (
        make_srun_variables(3, 1)[3],
        "--devices-per-node 2",
        "devices_per_node",
        ["node 0 has 3"],
    ),
    "torchrun's workers": (
        make_torchrun_variables(2)[0],
        "--devices-per-node 8",
        "devices_per_node",
        ["LOCAL_WORLD_SIZE=2", "--nproc-per-node=8"],
    ),
    "more tasks than slots": (
        make_srun_variables(4, SLURM_NTASKS_PER_NODE=2, SLURM_STEP_TASKS_PER_NODE=None)[0],
        "",
        "slurm_counts",
        ["SLURM_NTASKS=4", "SLURM_NTASKS_PER_NODE=2"],
    ),
    "a layout that does not add up": (
        make_srun_variables(2, 2, SLURM_STEP_TASKS_PER_NODE="2(x3)")[0],
        "",
        "slurm_counts",
        ["6 tasks", "SLURM_NTASKS=4"],
    ),
    "rank out of range": (
        make_manual_variables([4], 4)[0],
        "",
        "bad_variable",
        ["RANK=4", "WORLD_SIZE=4"],
    ),
    "local rank out of range": (
        make_torchrun_variables(2, LOCAL_RANK=2)[1],
        "",
        "bad_variable",
        ["LOCAL_RANK=2", "LOCAL_WORLD_SIZE=2"],
    ),
    "single node below world size": (
        make_torchrun_variables(2, WORLD_SIZE=4)[0],
        "",
        "bad_variable",
        ["WORLD_SIZE=4"],
    ),
    "no RANK": ({"WORLD_SIZE": 2}, "", "bad_variable", ["RANK is not"]),
    "no WORLD_SIZE": ({"RANK": 1}, "", "bad_variable", ["WORLD_SIZE is not"]),
    "no ranks": (make_manual_variables([0], WORLD_SIZE=0)[0], "", "bad_variable", ["WORLD_SIZE=0"]),
    "world size above limit": (
        make_manual_variables([0], 2**31 - 1)[0],
        "",
        "bad_variable",
        ["1048576"],
    ),
    "unexpanded": ({"RANK": "$X. \x1b"}, "", "bad_variable", ['RANK is "$X. \\x1b"']),
    "not a port": (
        make_manual_variables([0], 2, MASTER_PORT=70000)[0],
        "",
        "bad_variable",
        ["70000"],
    ),
    "no address": (
        make_mpirun_variables(4, OMPI_COMM_WORLD_LOCAL_SIZE=2)[0],
        "",
        "bad_address",
        ["-x MASTER"],
    ),
}


@pytest.mark.parametrize("case", INVALID_LAUNCHES)
def test_invalid_launch_is_reported_without_waiting(case):
    variables, arguments, code, expected_substrings = INVALID_LAUNCHES[case]
    report = run_doctor(variables, *arguments.split(), *LONG_TIMEOUT)
    assert report.errors == [code]
    assert report.contains_text(*expected_substrings)


def merge_variables(outer, inner):
    return [base | overrides for base, overrides in zip(outer, inner, strict=True)]


def make_two_node_torchrun_variables():
    workers = make_torchrun_variables(4, LOCAL_WORLD_SIZE=2, GROUP_WORLD_SIZE=2)
    return [w | {"LOCAL_RANK": i % 2, "GROUP_RANK": i // 2} for i, w in enumerate(workers)]


def repeat_each_twice(tasks):
    return [task for task in tasks for _ in range(2)]


SHELL_VARIABLES = {"SLURM_JOB_NAME": "bash", "SLURM_PTY_PORT": 1}
VALID_LAUNCHES = {
    "no launcher": lambda: ([{}], ""),
    "no launcher with LOCAL_RANK=-1": lambda: ([{"LOCAL_RANK": -1}], "--world-size 1"),
    "srun": lambda: (make_srun_variables(2, 2), "--world-size 4 --nodes 2 --devices-per-node 2"),
    "uneven tasks": lambda: (
        make_srun_variables(2, 1, SLURM_NTASKS_PER_NODE=2),
        "--world-size 3 --nodes 2",
    ),
    "uneven tasks below the limit": lambda: (
        make_srun_variables(3, 2, SLURM_NTASKS_PER_NODE=4),
        "",
    ),
    "spawned in a batch script": lambda: (
        make_manual_variables(range(2), **make_sbatch_variables(2)),
        "",
    ),
    "a step within a larger job": lambda: (
        make_srun_variables(2, SLURM_NTASKS=8, SLURM_NNODES=4),
        "--nodes 1",
    ),
    "one task of a larger job": lambda: (
        make_srun_variables(1, SLURM_NTASKS_PER_NODE=2, SLURM_JOB_CPUS_PER_NODE="2(x2)"),
        "",
    ),
    "Slurm's numbers copied": lambda: (
        merge_variables(make_srun_variables(3), make_manual_variables(range(3))),
        "--world-size 3",
    ),
    "torchrun in srun": lambda: (
        merge_variables(
            repeat_each_twice(make_srun_variables(1, 1)), make_two_node_torchrun_variables()
        ),
        "--nodes 2",
    ),
    "spawned in srun": lambda: (
        merge_variables(
            repeat_each_twice(make_srun_variables(1, 1)), make_manual_variables(range(4))
        ),
        "",
    ),
    "torchrun in a batch script": lambda: (
        make_torchrun_variables(2, **make_sbatch_variables(8)),
        "--world-size 2",
    ),
    "mpirun in a batch script": lambda: (
        make_mpirun_variables(3, **make_sbatch_variables(3)),
        "--devices-per-node 3",
    ),
    "single process expected": lambda: ([make_sbatch_variables(4)], "--world-size 1"),
    "salloc": lambda: ([make_sbatch_variables(4, SLURM_PROCID=None)], ""),
    "salloc on a node": lambda: ([make_sbatch_variables(4, SLURM_STEP_ID=4294967290)], ""),
    "a shell from srun --pty": lambda: (make_srun_variables(4, **SHELL_VARIABLES)[:1], ""),
    "torchrun in that shell": lambda: (
        make_torchrun_variables(2, **make_srun_variables(4, **SHELL_VARIABLES)[0]),
        "",
    ),
    "Lightning's launcher": lambda: (
        make_manual_variables(range(2), RANK=None, NODE_RANK=0),
        "--world-size 2",
    ),
    "space around a number": lambda: (make_manual_variables(range(2), WORLD_SIZE=" 2\r"), ""),
}


@pytest.mark.parametrize("case", VALID_LAUNCHES)
def test_valid_launch_has_no_findings(case):
    processes, arguments = VALID_LAUNCHES[case]()
    reports = run_doctors(processes, *arguments.split())
    assert [set(report.codes) - {"small_shm"} for report in reports] == [set()] * len(processes)
    assert [report.json["rank"] for report in reports] == list(range(len(processes)))


@pytest.mark.parametrize(
    ("processes", "code"),
    [
        (make_srun_variables(1, SLURM_NTASKS_PER_NODE=2), "slurm_counts"),
        (make_torchrun_variables(1, **make_srun_variables(4)[0]), "nested_launchers"),
        (make_torchrun_variables(1, **make_sbatch_variables(2, nodes=2)), "idle_nodes"),
    ],
)
def test_underused_allocation_is_warning(processes, code):
    (report,) = run_doctors(processes)
    assert (report.errors, report.codes[0]) == ([], code)


@pytest.mark.parametrize(
    "arguments",
    [
        "--world-size 0",
        "--world-size two",
        "--timeout 0",
        "--timeout nan",
        "--device gpu",
        "--nodes 2 --devices-per-node 2 --world-size 5",
        "--nodes 100000 --devices-per-node 100000",
    ],
)
def test_invalid_options_exit_with_2(ckpt, arguments):
    result = ckpt("doctor", *arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert arguments.split()[-1] in result.stderr


def test_text_and_json_give_same_cause_and_fix(ckpt):
    text = ckpt("doctor", "--world-size", "3")
    (finding,) = json.loads(ckpt("doctor", "--world-size", "3", "--json").stdout)["findings"]
    assert text.returncode == 1
    assert finding["cause"] in text.stdout
    assert finding["fix"] in text.stdout
    assert text.stdout.endswith("FAILED, 1 error\n")
