"""`ckpt doctor` on two isolated network namespaces connected by a veth pair."""

import subprocess
import sys

import pytest
from support.doctor import DoctorProcess, make_manual_variables, make_srun_variables
from support.hosts import create_two_hosts

ADDRESSES = {"a": "10.232.0.1", "b": "10.232.0.2"}


@pytest.fixture(scope="module")
def make_prefix(tmp_path_factory):
    """`make_prefix("a", setup)` runs a command on host a, after the shell command `setup`."""
    etc_directory = tmp_path_factory.mktemp("etc")
    (etc_directory / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    (etc_directory / "nsswitch.conf").write_text("hosts: files dns\n")
    with create_two_hosts(ADDRESSES.values()) as namespaces:
        names = dict(zip(ADDRESSES, namespaces, strict=True))
        for host in names:
            # As on Debian, a host's own name is a loopback address there.
            addresses = ADDRESSES | {host: "127.0.1.1", "localhost": "127.0.0.1"}
            (etc_directory / host).write_text(
                "".join(f"{address} {name}\n" for name, address in addresses.items())
            )

        def prefix(host, setup="true"):
            script = f"hostname {host} && mount --bind {etc_directory / host} /etc/hosts"
            for file in ("resolv.conf", "nsswitch.conf"):
                script += f" && mount --bind {etc_directory / file} /etc/{file}"
            shell = ["sh", "-c", f'{script} && {setup} && exec "$@"', "sh"]
            return ["ip", "netns", "exec", names[host], "unshare", "--uts", *shell]

        yield prefix


def run_on_hosts(make_prefix, hosts, address, *arguments, setup="true"):
    """Runs rank i on host `hosts[i]`. A dash means that the rank is not started."""
    ranks = make_manual_variables(range(len(hosts)), MASTER_ADDR=address)
    started = [
        DoctorProcess(rank, *arguments, prefix=make_prefix(host, setup))
        for rank, host in zip(ranks, hosts, strict=True)
        if host != "-"
    ]
    return [doctor.wait_for_report() for doctor in started]


def test_two_hosts_with_shared_directory_pass(make_prefix, tmp_path):
    for report in run_on_hosts(
        make_prefix, "aabb", "a", "--nodes", 2, "--devices-per-node", 2, "--path", tmp_path
    ):
        assert report.errors == []
        assert "ranks 0-1 on a; ranks 2-3 on b" in report.get_check_text("roll call")
        assert "free; 4 ranks wrote" in report.get_check_text("path")
    assert list(tmp_path.iterdir()) == []


def test_missing_rank_zero_is_reported_on_both_hosts(make_prefix):
    for report in run_on_hosts(make_prefix, "-abb", "a", "--timeout", 2):
        assert report.contains_text("Missing: rank 0", "rank 1 on a; ranks 2-3 on b")


def test_master_host_without_ranks_reports_no_response(make_prefix):
    for report in run_on_hosts(make_prefix, "--bb", "a", "--timeout", 1):
        assert report.errors == ["no_answer"]
        assert report.contains_text('MASTER_ADDR="a" (10.232.0.1', "refused", "Rank 0 is missing")


def test_unassigned_master_address_reports_no_response(make_prefix):
    first, second = run_on_hosts(make_prefix, "ab", "10.232.0.9", "--timeout", 1)
    assert first.errors == second.errors == ["no_answer"]
    assert first.contains_text("does not belong to its host")
    assert second.seconds < 10


def test_master_address_of_other_host_is_rejected(make_prefix):
    for report in run_on_hosts(make_prefix, "ab", "b"):
        assert report.errors == ["bad_address"]
        assert report.contains_text("resolves to a host other than rank 0's", "an address of a")


def test_localhost_master_address_on_two_hosts_gets_hint(make_prefix):
    for report in run_on_hosts(make_prefix, "ab", "localhost", "--timeout", 1):
        assert report.contains_text('they cannot reach MASTER_ADDR="localhost"')


def test_nonlocal_bind_elects_one_server(make_prefix, tmp_path):
    setup = "echo 1 > /proc/sys/net/ipv4/ip_nonlocal_bind"
    reports = run_on_hosts(make_prefix, "ab", ADDRESSES["a"], "--path", tmp_path, setup=setup)
    assert [report.errors for report in reports] == [[], []]


def test_temporary_dns_failure_under_srun_is_retried(make_prefix):
    setup = f"{{ (sleep 1; echo {ADDRESSES['a']} late >> /etc/hosts) & }}"
    started = [
        DoctorProcess(task, prefix=make_prefix("a", setup))
        for task in make_srun_variables(2, MASTER_ADDR="late")
    ]
    assert [doctor.wait_for_report().errors for doctor in started] == [[], []]


@pytest.mark.parametrize(("address", "timeout"), [("c", 0.5), ("a:29500", 600), ("g[1-4]", 600)])
def test_unresolvable_address_is_retried_only_if_valid_host_name(make_prefix, address, timeout):
    for report in run_on_hosts(make_prefix, "ab", address, "--timeout", timeout):
        assert report.errors == ["bad_address"]
        assert report.contains_text(f'MASTER_ADDR="{address}" does not resolve')


def test_unresponsive_dns_server_does_not_exceed_timeout(make_prefix):
    server_script = (
        "from socket import *; s = socket(type=SOCK_DGRAM); s.bind(('127.0.0.1', 53)); input('.')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [*make_prefix("b"), sys.executable, "-c", server_script], **pipes
    ) as server:
        server.stdout.read(1)
        (report,) = run_on_hosts(make_prefix, "-b", "c", "--timeout", 1)
        server.communicate(b"\n")
    assert report.contains_text("the name server does not respond")


def test_host_local_directory_is_reported_as_unshared(make_prefix, tmp_path):
    for report in run_on_hosts(
        make_prefix, "ab", "a", "--path", tmp_path, setup=f"mount -t tmpfs none {tmp_path}"
    ):
        assert report.errors == ["unshared_folder"]
        assert report.contains_text("For rank 1 on b", str(tmp_path))


@pytest.mark.parametrize(
    ("options", "code", "expected_text"),
    [
        ("ro", "bad_folder", "Read-only file system"),
        ("size=16k", "bad_folder", "No space left"),
        ("size=8m", "full_folder", "only 8.0 MiB free"),
    ],
)
def test_read_only_or_full_directory_is_reported(
    make_prefix, tmp_path, options, code, expected_text
):
    setup = f"mount -t tmpfs -o {options} none {tmp_path}"
    (report,) = run_on_hosts(make_prefix, "a", "a", "--path", tmp_path, setup=setup)
    assert report.codes[-1] == code
    assert report.contains_text(expected_text)


def test_missing_directory_is_tested_and_not_left_behind(make_prefix, tmp_path):
    for report in run_on_hosts(make_prefix, "ab", "a", "--path", tmp_path / "new" / "run"):
        assert report.errors == []
        assert 'run" does not exist yet' in report.get_check_text("path")
    assert list(tmp_path.iterdir()) == []


def test_small_shared_memory_is_warning(make_prefix):
    for report in run_on_hosts(
        make_prefix, "ab", "a", setup="mount -t tmpfs -o size=64m none /dev/shm"
    ):
        assert (report.errors, report.codes) == ([], ["small_shm"])
        assert report.contains_text("rank 0 on a; rank 1 on b", "64 MiB free", "--shm-size")
