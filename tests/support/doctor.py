"""Starts `ckpt doctor` as launchers would, and reads its reports."""

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

CKPT = Path(sys.executable).with_name("ckpt")
SIMGPU = Path(__file__).parents[1] / "simgpu" / "run"
LAUNCH_VARIABLES = ("SLURM_", "OMPI_", "PMI", "MASTER_", "TORCHELASTIC_", "LIBCKPT_", "NCCL_")
LAUNCH_VARIABLES += ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "NODE_RANK", "SIMGPU_")


def make_environment(**variables):
    """Returns os.environ without launcher variables or GPUs, plus `variables` (None unsets)."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCH_VARIABLES)}
    merged = inherited | {"CUDA_VISIBLE_DEVICES": ""} | variables
    return {name: str(value) for name, value in merged.items() if value is not None}


def set_up_simulated_gpus(directory):
    """Builds the fake NCCL in `directory`; returns the variables for it and simulated GPUs."""
    nccl = find_spec("nvidia") and find_spec("nvidia.nccl")
    if not nccl:
        pytest.skip("needs nccl.h, which comes with a CUDA build of PyTorch")
    cuda = subprocess.check_output([SIMGPU, "--include-dir", sys.executable], text=True).strip()
    print_library_path = [
        SIMGPU,
        sys.executable,
        "-c",
        "import os; print(os.environ['LD_LIBRARY_PATH'])",
    ]
    simulator = subprocess.check_output(print_library_path, text=True).strip()
    command = [os.environ.get("CXX") or "g++", "-xc", "-O1", "-shared", "-fPIC", f"-I{cuda}"]
    command += [f"-I{nccl.submodule_search_locations[0]}/include", "-o", directory / "libnccl.so.2"]
    command += [Path(__file__).with_name("fake_nccl.c"), f"-L{simulator.split(':')[0]}"]
    subprocess.run([*command, "-lcuda"], check=True)
    variables = {"LD_LIBRARY_PATH": f"{directory}:{simulator}", "FAKE_NCCL_DIRECTORY": directory}
    return variables | {"CUDA_VISIBLE_DEVICES": None}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@dataclass
class Report:
    json: dict
    seconds: float = 0

    @property
    def codes(self):
        return [finding["code"] for finding in self.json["findings"]]

    @property
    def errors(self):
        return [f["code"] for f in self.json["findings"] if f["severity"] == "error"]

    @property
    def text(self):
        return " ".join(f"{f['cause']} {f['fix']}" for f in self.json["findings"])

    def get_check_text(self, check):
        return " ".join(c["text"] for c in self.json["checks"] if c["check"] == check)

    def contains_text(self, *expected_substrings):
        assert [text for text in expected_substrings if text not in self.text] == [], self.text
        return True


def parse_reports(output):
    """Returns the reports in a launcher's standard output, sorted by rank."""
    objects = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return [
        Report(json_object)
        for json_object in sorted(objects, key=lambda json_object: json_object["rank"])
    ]


class DoctorProcess:
    def __init__(self, variables, *arguments, prefix=(), **options):
        self.start = time.monotonic()
        self.process = subprocess.Popen(
            [*prefix, CKPT, "doctor", "--json", *map(str, arguments)],
            env=make_environment(**variables),
            stdout=subprocess.PIPE,
            text=True,
            **options,
        )

    def wait_for_report(self):
        try:
            output = self.process.communicate(timeout=90)[0]
        finally:
            self.process.kill()
        report = Report(json.loads(output), time.monotonic() - self.start)
        assert self.process.returncode == (1 if report.errors else 0)
        assert report.json["ok"] == (not report.errors)
        return report


def run_doctors(processes, *arguments, **options):
    """Runs one doctor for each dict of variables, concurrently."""
    started = [DoctorProcess(variables, *arguments, **options) for variables in processes]
    return [doctor.wait_for_report() for doctor in started]


def run_doctor(variables, *arguments, **options):
    return DoctorProcess(variables, *arguments, **options).wait_for_report()


def make_manual_variables(ranks, size=None, **overrides):
    """The variables of processes whose RANK and WORLD_SIZE are set manually, on loopback."""
    shared = {"WORLD_SIZE": size or len(ranks), "MASTER_ADDR": "127.0.0.1"}
    shared |= {"MASTER_PORT": find_free_port()}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} | overrides for rank in ranks]


def make_torchrun_variables(size, **overrides):
    """The variables that torchrun gives its workers on one node."""
    launcher_variables = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    launcher_variables |= {"LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1}
    return make_manual_variables(range(size), **launcher_variables | overrides)


def make_srun_variables(*layout, **overrides):
    """The variables that srun gives the tasks of a step with `layout[i]` tasks on node i."""
    task_locations = [
        (node, local_rank) for node, tasks in enumerate(layout) for local_rank in range(tasks)
    ]
    shared = {
        "SLURM_JOB_ID": find_free_port(),
        "SLURM_STEP_ID": 0,
        "SLURM_NTASKS": len(task_locations),
        "SLURM_STEP_NUM_TASKS": len(task_locations),
        "SLURM_NNODES": len(layout),
        "SLURM_STEP_NUM_NODES": len(layout),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, layout)),
        "SLURM_STEP_NODELIST": f"127.0.0.[1-{len(layout)}]",
    }
    return [
        shared
        | {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": local_rank}
        | overrides
        for rank, (node, local_rank) in enumerate(task_locations)
    ]


def make_mpirun_variables(size, **overrides):
    shared = {"OMPI_COMM_WORLD_SIZE": size, "OMPI_COMM_WORLD_LOCAL_SIZE": size}
    shared |= {"PMIX_NAMESPACE": find_free_port()}
    return [
        shared | {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank} | overrides
        for rank in range(size)
    ]


def make_sbatch_variables(tasks, nodes=1, **overrides):
    launcher_variables = {
        "SLURM_JOB_ID": 7,
        "SLURM_JOB_NAME": "train",
        "SLURM_PROCID": 0,
        "SLURM_LOCALID": 0,
    }
    return launcher_variables | {"SLURM_NTASKS": tasks, "SLURM_NNODES": nodes} | overrides
