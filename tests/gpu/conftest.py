"""GPU tests. They use four simulated GPUs, or with LIBCKPT_TEST_REAL_GPUS=1 the real ones.

CUDA is never initialized in the pytest process. A test either launches functions with the `run_job`
fixture, or is marked `gpu_job` and runs as one job. Both take the options of `Launcher.run`.
"""

import inspect

import pytest
import torch
from support import gpu_launcher, gpus


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu_job(**options): run the test in a process with GPUs")


@pytest.fixture(scope="session")
def run_job(tmp_path_factory):
    if torch.version.cuda is None and not gpus.USE_REAL_GPUS:
        pytest.skip("simulated GPUs need a CUDA build of torch")
    launcher = gpu_launcher.Launcher(lambda: tmp_path_factory.mktemp("job"))
    try:
        if not launcher.gpu_ids:
            pytest.fail("torch finds no GPU", pytrace=False)
        yield launcher.run
    finally:
        launcher.close()


@pytest.fixture(autouse=True)
def _provide_run_job(run_job):
    """Adds `run_job` to the fixtures of every test, for the hook below."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("gpu_job")
    if marker is None:
        return None
    fixtures = pyfuncitem.funcargs
    args = [fixtures[name] for name in inspect.signature(pyfuncitem.function).parameters]
    fixtures["run_job"](pyfuncitem.function, *args, **marker.kwargs)
    return True
