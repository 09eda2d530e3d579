"""torchrun on two hosts, which are network namespaces connected by a veth pair."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.hosts import create_two_hosts

import libckpt

JOB = Path(__file__).with_name("lost_rank_job.py")
ADDRESSES = ("10.231.0.1", "10.231.0.2")


@pytest.fixture
def hosts():
    with create_two_hosts(ADDRESSES) as names:
        yield names


def start_torchrun(host, node, directory, signal_number):
    """Mounts a tmpfs that only this host sees at `directory`/local."""
    mount_local_disk = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', directory / "local"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
    torchrun += [f"--nproc-per-node={2 - node}", f"--master-addr={ADDRESSES[0]}"]
    return subprocess.Popen(
        [
            "ip",
            "netns",
            "exec",
            host,
            *mount_local_disk,
            *torchrun,
            JOB,
            directory,
            str(int(signal_number)),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "veth0", "CUDA_VISIBLE_DEVICES": ""},
    )


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"]
)
def test_save_with_lost_rank_times_out_and_keeps_previous_checkpoint(
    hosts, tmp_path, signal_number
):
    (tmp_path / "local").mkdir()
    agents = [
        start_torchrun(host, node, tmp_path, signal_number) for node, host in enumerate(hosts)
    ]
    reports = [tmp_path / f"result-{rank}" for rank in (0, 1)]
    for _ in range(600):
        if all(report.exists() and report.read_text() for report in reports):
            break
        with suppress(subprocess.TimeoutExpired):
            agents[0].wait(0.2)
    for agent in agents:
        agent.kill()
        agent.wait()

    assert (tmp_path / "lost").exists()
    for results in (json.loads(report.read_text()) for report in reports):
        assert "file system that all ranks share" in results["local"]["text"]
        assert (results["good"], results["restored"]) == (None, 3000)
        assert results["lost"]["type"] == "DeadlineError"
        assert "rank 2 stopped making progress" in results["lost"]["text"]
        assert 3 <= results["lost"]["after"] < 8
    tree = libckpt.load(tmp_path / "shared")
    assert (tree["step"], tree["w"].unique().tolist()) == (1, [1])
    assert len(list((tmp_path / "shared").iterdir())) == 4
