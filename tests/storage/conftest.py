"""Simulated hosts, each with its own FUSE mount of one directory at the same path."""

import os
import select
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def passthrough_fs(tmp_path_factory):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("/dev/fuse is not accessible")
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("/dev/fuse cannot be used: mounting is not permitted")
    program = tmp_path_factory.mktemp("fuse") / "passthrough_fs"
    source = Path(__file__).with_name("passthrough_fs.c")
    compiler = os.environ.get("CXX") or "g++"
    subprocess.run([compiler, "-xc", "-std=c23", source, "-o", program, "-lfuse3"], check=True)
    return program


class Cluster:
    """`mount_point` shows the contents of `source` on each host, and is empty elsewhere."""

    def __init__(self, program, root):
        self.program, self.source, self.mount_point = program, root / "source", root / "mount"
        self.servers = []
        self.source.mkdir()
        self.mount_point.mkdir()

    def add_host(self, *limitations, source=None):
        """Mounts in a new mount namespace, and returns the command prefix that enters that."""
        command = [self.program, source or self.source, self.mount_point, *limitations]
        server = subprocess.Popen(["unshare", "--mount", *command], stdout=subprocess.PIPE)
        self.servers.append(server)
        assert select.select([server.stdout], [], [], 30)[0]
        assert server.stdout.readline() == b"mounted\n"
        return ["nsenter", f"--target={server.pid}", "--mount"]

    def close(self):
        for server in self.servers:
            server.kill()
            server.communicate()


@pytest.fixture
def cluster(passthrough_fs, tmp_path):
    cluster = Cluster(passthrough_fs, tmp_path)
    yield cluster
    cluster.close()
