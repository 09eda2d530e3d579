"""Lightning takes seconds to import, so one server process imports it and forks every rank."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from support import lightning_launcher


@pytest.fixture(scope="session")
def _server():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
        server.submit(lightning_launcher.preload_modules).result()
        yield server


def _call_in_server(server, launch, *args, **kwargs):
    return server.submit(launch, *args, **kwargs).result()


@pytest.fixture(scope="session")
def run_job(_server):
    """Calls `lightning_launcher.run_job` in the server."""
    return functools.partial(_call_in_server, _server, lightning_launcher.run_job)


@pytest.fixture(scope="session")
def try_run_job(_server):
    """Calls `lightning_launcher.try_run_job` in the server."""
    return functools.partial(_call_in_server, _server, lightning_launcher.try_run_job)


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "checkpoints"
