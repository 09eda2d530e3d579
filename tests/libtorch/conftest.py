"""These tests run programs from build/dev, which `make test` builds."""

import os
import subprocess

import pytest
from support.libtorch import BUILD_DIRECTORY, ROOT


@pytest.fixture(scope="session")
def run_cpp():
    """Runs a command of main.cc, and returns its output."""
    program = BUILD_DIRECTORY / "bin/libtorch_tests"
    if not program.exists():
        pytest.skip("run `make test`, which builds the LibTorch adapter")

    def run_command(*arguments, gpus=None, expect_failure=False):
        """If `gpus`, a dict of environment variables, is given, uses simulated GPUs."""
        simulator = [] if gpus is None else [ROOT / "tests/simgpu/run"]
        environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        result = subprocess.run(
            [*simulator, program, *map(str, arguments)],
            env=environment | ({"CUDA_VISIBLE_DEVICES": ""} if gpus is None else gpus),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == int(expect_failure), result.stderr
        return result.stderr if expect_failure else result.stdout

    return run_command
