"""Fixtures for all test directories. Helper functions are in the `support` package."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support.hosts import find_free_port
from support.s3 import make_aws_environment

pytest.register_assert_rewrite("support.states", "support.formats", "support.doctor")

# A shell starts background jobs with SIGINT ignored, which children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test may use the developer's AWS account. tests/s3 replaces the endpoint with a real server.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(make_aws_environment(f"http://127.0.0.1:{find_free_port()}"))

settings.register_profile(
    "libckpt",
    derandomize=True,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("libckpt")


@pytest.fixture
def path(tmp_path):
    """The checkpoint path for a test. It does not exist yet."""
    return tmp_path / "checkpoint"


@pytest.fixture(scope="session")
def ranks():
    """Four Gloo ranks: `ranks.run(function, world_size, *args)`. See `rank_pool.RankPool`."""
    from support.rank_pool import RankPool

    pool = RankPool(4)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def ckpt():
    """Runs an installed command: `ckpt("verify", path)` returns the completed process."""

    def run(*arguments, program="ckpt"):
        command = [Path(sys.executable).with_name(program), *arguments]
        return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60)

    return run
