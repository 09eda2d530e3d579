"""These tests are collected only inside the cluster that `make test-slurm` starts."""

import os
import subprocess

import pytest
from support.doctor import make_environment

collect_ignore_glob = [] if "LIBCKPT_TEST_CLUSTER" in os.environ else ["test_*.py"]


@pytest.fixture
def run_shell(tmp_path):
    """Runs a command line on the login node in an empty directory, merging stderr into stdout."""

    def run(line, **variables):
        cluster_variables = {"SLURM_CONF": os.environ["SLURM_CONF"]}
        cluster_variables |= {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
        cluster_variables |= {"OMPI_MCA_oob_tcp_if_include": "lo", "CUDA_VISIBLE_DEVICES": None}
        return subprocess.run(
            ["bash", "-c", line],
            cwd=tmp_path,
            env=make_environment(**cluster_variables | variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )

    yield run
    run("scancel --me")


@pytest.fixture
def run_sbatch(run_shell, tmp_path):
    """Submits a script or a file and waits. The result's stdout ends with the job's output."""

    def run(options, script=None, **variables):
        if script is not None:
            (tmp_path / "job").write_text(f"#!/bin/bash\n{script}\n")
            options += " job"
        line = f"sbatch -Q --wait -o job.out {options}; status=$?; cat job.out; exit $status"
        return run_shell(line, **variables)

    return run
