"""The rendezvous among processes on loopback."""

import json
import signal
import socket
import struct
import subprocess
import time
from contextlib import suppress

import pytest
from support.doctor import (
    CKPT,
    DoctorProcess,
    find_free_port,
    make_environment,
    make_manual_variables,
    make_mpirun_variables,
    make_sbatch_variables,
    make_srun_variables,
    run_doctor,
    run_doctors,
)


def get_common_report(reports):
    assert all(report.json["findings"] == reports[0].json["findings"] for report in reports)
    return reports[0]


def test_duplicate_and_missing_ranks_are_reported_before_timeout():
    report = get_common_report(run_doctors(make_manual_variables([0, 1, 0, 1]), "--timeout", 600))
    assert report.errors == ["duplicate_ranks", "missing_ranks"]
    host = report.json["host"]
    assert report.contains_text(
        "Duplicated: ranks 0-1", f"rank 1 (on {host}, {host})", "Missing: ranks 2-3"
    )


@pytest.mark.parametrize(
    ("ranks", "missing"), [([0, 1], "ranks 2-3"), ([1, 2, 3], "rank 0"), ([2], "ranks 0-1, 3")]
)
def test_missing_ranks_are_reported_by_every_started_rank(ranks, missing):
    reports = run_doctors(make_manual_variables(ranks, 4), "--timeout", 1.5)
    assert get_common_report(reports).errors == ["missing_ranks"]
    assert reports[0].contains_text(f"Missing: {missing} of a world size of 4")
    assert 1.5 <= reports[0].seconds < 10


def test_earliest_deadline_ends_rendezvous_for_all_ranks():
    long_timeout_rank, short_timeout_rank = make_manual_variables([0, 1], 3)
    first = DoctorProcess(long_timeout_rank, "--timeout", 600)
    time.sleep(0.3)
    assert get_common_report(
        [run_doctor(short_timeout_rank, "--timeout", 1), first.wait_for_report()]
    ).contains_text("Missing: rank 2")


def test_incomplete_slurm_nodes_are_reported():
    tasks = make_srun_variables(
        2, 2, 2, MASTER_ADDR="127.0.0.1", SLURM_STEP_NODELIST="gpu[08-09],big"
    )
    report = get_common_report(run_doctors(tasks[:3], "--timeout", 1.5))
    assert report.contains_text("ranks 3-5", "gpu09 (1 of 2 processes), big (0 of 2 processes)")


def test_json_under_srun_is_shortened_to_atomic_write_size(tmp_path):
    hosts = ",".join(f"{'h' * 200}{node}" for node in range(8))
    variables = {"SLURM_TASK_PID": 1, "SLURM_STEP_NODELIST": hosts, "MASTER_ADDR": "127.0.0.1"}
    task = make_srun_variables(*[1] * 8, **variables)[0]
    report = run_doctor(task, "--timeout", 0.2)
    assert len(json.dumps(report.json, separators=(",", ":"))) < 1024
    assert report.json["shortened"]
    assert report.contains_text("Missing: ranks 1-7", "7 (0 of 1 process)")
    with open(tmp_path / "report.json", "w") as file:
        command = [CKPT, "doctor", "--json", "--timeout=0.2"]
        subprocess.run(command, env=make_environment(**task), stdout=file)
    full_report = json.loads((tmp_path / "report.json").read_text())
    assert not full_report["shortened"]
    assert full_report["findings"][0]["cause"].count("(0 of 1 process)") == 7


def test_world_size_or_check_list_mismatch_is_reported():
    first, second = make_manual_variables([0, 1])
    report = get_common_report(run_doctors([first, second | {"WORLD_SIZE": 4}], "--timeout", 600))
    assert report.contains_text("disagree on the world size: 2 (rank 0", "4 (rank 1")
    started = [DoctorProcess(first), DoctorProcess(second, "--path", ".")]
    assert get_common_report([process.wait_for_report() for process in started]).errors == [
        "other_checks"
    ]


def test_layout_is_checked_without_launcher_layout_variables():
    ranks = make_mpirun_variables(2, OMPI_COMM_WORLD_LOCAL_SIZE=None, MASTER_ADDR="localhost")
    assert get_common_report(run_doctors(ranks, "--nodes", 2)).contains_text(
        "expects 2 nodes", "are on 1"
    )


def test_rendezvous_survives_late_rank_zero_and_killed_server():
    ranks = make_manual_variables(range(3))
    server_process = DoctorProcess(ranks[1])
    time.sleep(0.3)
    waiting = DoctorProcess(ranks[2])
    time.sleep(0.3)
    server_process.process.send_signal(signal.SIGKILL)
    server_process.process.communicate()
    assert [r.errors for r in [*run_doctors(ranks[:2]), waiting.wait_for_report()]] == [[]] * 3


def test_concurrent_jobs_of_64_and_3_ranks_stay_separate():
    reports = run_doctors(make_manual_variables(range(64)) + make_manual_variables(range(3)))
    assert [report.errors for report in reports] == [[]] * 67
    assert "64 processes joined" in reports[0].get_check_text("roll call")
    assert "3 processes joined" in reports[-1].get_check_text("roll call")


def test_low_open_file_limit_is_not_reported_as_missing_ranks():
    def make_ulimit_prefix(option):
        return ["sh", "-c", f'ulimit {option} 30 && exec "$@"', "sh"]

    report = get_common_report(
        run_doctors(make_manual_variables(range(40)), prefix=make_ulimit_prefix("-Sn"))
    )
    assert report.errors == []
    assert report.contains_text("only 30 files", "40 ranks", "ulimit -n")
    report = run_doctor(
        make_manual_variables([0], 40)[0], "--timeout", 600, prefix=make_ulimit_prefix("-n")
    )
    assert report.errors == ["few_open_files"]


def test_long_wait_logs_likely_cause_before_timeout():
    process = DoctorProcess(
        make_manual_variables([0], 4, **make_sbatch_variables(4))[0], stderr=subprocess.PIPE
    ).process
    with process:
        line = process.stderr.readline()
        process.kill()
    assert "for ranks 1-3. This batch script runs without srun" in line


def test_master_port_is_neither_required_nor_bound():
    ranks = make_manual_variables(range(2))
    address = ("127.0.0.1", ranks[0]["MASTER_PORT"])
    assert "port_in_use" not in get_common_report(run_doctors(ranks)).codes
    with socket.socket() as server:
        server.bind(address)
        server.listen()
        report = get_common_report(run_doctors(ranks))
        assert report.errors == []
        assert report.contains_text(f"MASTER_PORT={address[1]} is in use")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_client_sends_nothing_to_unrelated_service():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ranks = make_manual_variables([0], 2, LIBCKPT_PREFLIGHT_PORT=server.getsockname()[1])
        assert run_doctor(ranks[0], "--timeout", 0.5).contains_text(
            "are in use", "LIBCKPT_PREFLIGHT_PORT"
        )
        with server.accept()[0] as connection:
            assert connection.recv(100) == b""


def encode_frame(message):
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    return struct.pack("!I", len(body)) + body


def connect_to_server(port):
    """Returns a connection to a rendezvous server that is starting, and the server's handshake."""
    for _ in range(1000):
        with suppress(ConnectionRefusedError):
            connection = socket.create_connection(("127.0.0.1", port), timeout=30)
            (length,) = struct.unpack("!I", connection.recv(4, socket.MSG_WAITALL))
            return connection, json.loads(connection.recv(length, socket.MSG_WAITALL))
        time.sleep(0.01)
    raise TimeoutError


def make_rank_info(job_id, **overrides):
    fields = {"job_id": job_id, "check_list": "doctor", "rank": 1, "world_size": 2, "host": "h"}
    fields |= {"host_id": "k", "node": -1, "local_size": -1, "is_missing_gpu": True, "findings": []}
    fields |= {"gpu": {"index": -1, "name": "", "uuid": "", "pci_bus_id": ""}}
    fields |= {"nccl_host_id": "", "allows_shared_gpu": False}
    return fields | {"timeout": 60, "exits_early": False} | overrides


def test_server_drops_invalid_messages_and_closes_port():
    port = find_free_port()
    ranks = make_manual_variables(range(2), LIBCKPT_PREFLIGHT_PORT=port)
    first = DoctorProcess(ranks[0])
    idle_connection, handshake = connect_to_server(port)
    job_id = handshake["job_id"]
    for invalid_message in [
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack("!I", 16 * 1024 + 1),
        encode_frame(b""),
        encode_frame(b"\xff\xfe"),
        encode_frame(b"[" * 16000),
        encode_frame({"rank": 1}),
        encode_frame(make_rank_info("another job")),
        *(
            encode_frame(make_rank_info(job_id, rank=rank))
            for rank in (-1, 2, "1", 2**32 + 1, 1e19, 1.5)
        ),
        encode_frame(make_rank_info(job_id, world_size=2**30)),
        encode_frame(make_rank_info(job_id, timeout=-1)),
    ]:
        with connect_to_server(port)[0] as connection, suppress(ConnectionResetError):
            connection.sendall(invalid_message)
            assert connection.recv(100) == b"", invalid_message
    with idle_connection:
        assert run_doctor(ranks[1]).errors == first.wait_for_report().errors == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_lost_rank_is_reported_with_escaped_host_name():
    port = find_free_port()
    first = DoctorProcess(make_manual_variables([0], 2, LIBCKPT_PREFLIGHT_PORT=port)[0])
    connection, handshake = connect_to_server(port)
    with connection:
        connection.sendall(encode_frame(make_rank_info(handshake["job_id"], host="a\x1b[2Jb")))
        assert connection.recv(4)
    report = first.wait_for_report()
    assert report.errors == ["lost_ranks"]
    assert report.contains_text("rank 1 on a\\x1b[2Jb stopped responding")


@pytest.mark.parametrize("rank_count", [1, 8, 9])  # 9 ranks save in two groups.
def test_path_check_saves_and_restores_on_all_ranks(tmp_path, rank_count):
    for report in run_doctors(make_manual_variables(range(rank_count)), "--path", tmp_path / "new"):
        assert report.errors == []
        assert "a save and a restore succeeded on all ranks" in report.get_check_text("path")
    assert list(tmp_path.iterdir()) == []
