"""Network helpers: free ports, and two network namespaces that are connected only to each other."""

import os
import shutil
import signal
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress

import pytest


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_ip(arguments):
    return subprocess.run(
        ["ip", *arguments.split()], check=True, capture_output=True, text=True
    ).stdout


def remove_host(name):
    for pid in run_ip(f"netns pids {name}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    run_ip(f"netns delete {name}")


@contextmanager
def create_two_hosts(addresses):
    """Yields the names of two namespaces joined by a veth pair. Skips the test if unsupported."""
    names = [f"libckpt-{uuid.uuid4().hex[:8]}" for _ in addresses]
    with ExitStack() as cleanup:
        for name in names:
            if not shutil.which("ip") or subprocess.call(["ip", "netns", "add", name]):
                pytest.skip("needs iproute2, and permission to create network namespaces")
            cleanup.callback(remove_host, name)
            if subprocess.call(["ip", "netns", "exec", name, "true"]):
                pytest.skip("cannot enter a network namespace, as in a plain chroot")
        run_ip(f"link add veth0 netns {names[0]} type veth peer name veth0 netns {names[1]}")
        for name, address in zip(names, addresses, strict=True):
            run_ip(f"-n {name} address add {address}/24 dev veth0")
            run_ip(f"-n {name} link set veth0 up")
            run_ip(f"-n {name} link set lo up")
        yield names
