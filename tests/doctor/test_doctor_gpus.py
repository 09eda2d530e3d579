"""The GPU checks, on simulated GPUs and with a fake NCCL."""

import fcntl
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.doctor import (
    SIMGPU,
    DoctorProcess,
    find_free_port,
    make_environment,
    make_manual_variables,
    make_mpirun_variables,
    make_srun_variables,
    make_torchrun_variables,
    run_doctor,
    run_doctors,
    set_up_simulated_gpus,
)


@pytest.fixture(scope="module")
def library_variables(tmp_path_factory):
    return set_up_simulated_gpus(tmp_path_factory.mktemp("nccl"))


@pytest.fixture
def gpu_variables(library_variables, tmp_path):
    test_variables = {"SIMGPU_LOCK_DIR": tmp_path, "SIMGPU_DEVICES": 2}
    return library_variables | test_variables | {"SIMGPU_CONTEXT_LOG": tmp_path / "contexts"}


def read_context_log(gpu_variables):
    """Returns the process ID and GPU of each CUDA context that was created."""
    path = gpu_variables["SIMGPU_CONTEXT_LOG"]
    lines = path.read_text().splitlines() if path.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def list_running_processes(gpu_variables):
    def is_running(pid):
        try:
            return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return False

    return [pid for pid, _ in read_context_log(gpu_variables) if is_running(pid)]


def with_visible_devices(processes, *visible):
    return [p | {"CUDA_VISIBLE_DEVICES": v} for p, v in zip(processes, visible, strict=True)]


VALID_LAUNCHES = {
    "torchrun": lambda: (make_torchrun_variables(2), {0, 1}),
    "one GPU visible per task": lambda: (
        with_visible_devices(make_srun_variables(2), 3, 1),
        {1, 3},
    ),
    "one per worker": lambda: (with_visible_devices(make_torchrun_variables(2), 2, 0), {0, 2}),
    "two per task": lambda: (
        with_visible_devices(make_srun_variables(3, SLURM_GPUS_PER_TASK=2), "0,1", "2,3", "4,5"),
        {0, 2, 4},
    ),
    "mpirun": lambda: (make_mpirun_variables(3), {0, 1, 2}),
}


@pytest.mark.parametrize("case", VALID_LAUNCHES)
def test_doctor_opens_only_local_gpu_and_all_reduces(gpu_variables, case):
    processes, expected_gpus = VALID_LAUNCHES[case]()
    gpu_variables |= {"SIMGPU_DEVICES": 6, "SIMGPU_EXCLUSIVE": 1}
    for report in run_doctors([gpu_variables | process for process in processes]):
        assert report.errors == []
        assert (
            f"on {len(expected_gpus)} GPUs returned the expected sum (NCCL 2.99.1"
            in report.get_check_text("nccl")
        )
    assert {gpu for _, gpu in read_context_log(gpu_variables)} == expected_gpus
    assert list_running_processes(gpu_variables) == []


def test_doctor_without_launcher_checks_all_gpus_or_given_device(gpu_variables):
    assert "on 1 GPU returned" in run_doctor(gpu_variables, "--device", "CUDA:1").get_check_text(
        "nccl"
    )
    assert {gpu for _, gpu in read_context_log(gpu_variables)} == {1}
    assert "on 2 GPUs returned" in run_doctor(gpu_variables).get_check_text("nccl")


def test_doctor_cpu_job_allows_more_ranks_than_gpus(gpu_variables):
    assert [
        r.errors
        for r in run_doctors(make_torchrun_variables(3, **gpu_variables), "--device", "cpu")
    ] == [[]] * 3
    assert read_context_log(gpu_variables) == []


@pytest.mark.parametrize("count", [1, 2])
def test_doctor_too_few_gpus_fails_without_rendezvous(gpu_variables, count):
    report = run_doctor(
        make_torchrun_variables(4, **gpu_variables | {"SIMGPU_DEVICES": count})[0], "--timeout", 600
    )
    assert report.errors == ["too_few_gpus"]
    assert report.contains_text("LOCAL_WORLD_SIZE=4", f"only {count} GPU", "--nproc-per-node")


def test_doctor_failed_rank_reports_cause_to_other_ranks(gpu_variables):
    ranks = make_manual_variables(range(3), **gpu_variables)
    waiting = [DoctorProcess(rank) for rank in ranks[:2]]
    time.sleep(1)
    assert run_doctor(ranks[2]).errors == ["too_few_gpus"]
    assert all(
        process.wait_for_report().contains_text("For rank 2", "LOCAL_RANK=2", "only 2 GPUs")
        for process in waiting
    )


def test_doctor_detects_shared_gpu_by_uuid(gpu_variables):
    for report in run_doctors(
        with_visible_devices(make_torchrun_variables(2, **gpu_variables), "1,0", "0,1")
    ):
        assert report.errors == ["shared_gpu"]
        assert report.contains_text("ranks 0-1", "GPU-11111111-1111-1111-1111-111111111111")
    assert read_context_log(gpu_variables) == []


@pytest.mark.parametrize(
    ("name", "values", "errors"),
    [
        ("NCCL_HOSTID", ("a", "b"), []),
        ("NCCL_HOSTID", ("a", "a"), ["shared_gpu"]),
        ("NCCL_MULTI_RANK_GPU_ENABLE", ("1", "1"), []),
        ("NCCL_MULTI_RANK_GPU_ENABLE", ("1", "0"), ["shared_gpu"]),
    ],
)
def test_doctor_shared_gpu_follows_nccl_variables(gpu_variables, name, values, errors):
    ranks = with_visible_devices(make_torchrun_variables(2, **gpu_variables), "1,0", "0,1")
    ranks = [rank | {name: value} for rank, value in zip(ranks, values, strict=True)]
    for report in run_doctors(ranks):
        assert report.errors == errors


def test_doctor_missing_gpu_fails_only_if_gpu_is_required(gpu_variables):
    for report in run_doctors(
        with_visible_devices(make_srun_variables(2, **gpu_variables), "0", "")
    ):
        assert report.errors == ["no_gpu"]
        assert report.contains_text("No GPU is visible to rank 1")
    without_gpus = gpu_variables | {"CUDA_VISIBLE_DEVICES": ""}
    assert "no_gpu" not in run_doctor(without_gpus).codes
    assert run_doctor(without_gpus, "--device", "cuda").errors == ["no_gpu"]
    assert run_doctor(make_srun_variables(1, **without_gpus, SLURM_STEP_GPUS=0)[0]).contains_text(
        "Slurm gave", "--nv"
    )


def test_doctor_reports_broken_gpu_on_every_rank(gpu_variables):
    for report in run_doctors(make_torchrun_variables(2, **gpu_variables, SIMGPU_BROKEN=1)):
        assert report.errors == ["bad_gpu"]
        assert report.contains_text("For rank 1", "cuda:1 (simgpu, PCI 0000:02:00.0)", "ECC")


def test_doctor_reports_held_exclusive_gpu_as_busy(gpu_variables, tmp_path):
    with open(tmp_path / "simgpu-0.lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        report = run_doctor(gpu_variables | {"SIMGPU_EXCLUSIVE": 1})
    assert report.errors == ["busy_gpu"]
    assert report.contains_text("cuda:0", "exclusive mode")


@pytest.mark.parametrize("launch", [lambda **v: make_torchrun_variables(2, **v), lambda **v: [v]])
def test_doctor_peer_to_peer_stall_reports_gpus_and_fix(gpu_variables, launch):
    for report in run_doctors(
        launch(**gpu_variables, FAKE_NCCL_FAULT="peer_stall"), "--timeout", 4
    ):
        assert report.errors == ["nccl_peer_to_peer"]
        assert report.contains_text("first all-reduce", "cuda:0 (", "cuda:1 (", "off, it worked")
        assert report.contains_text("NCCL_P2P_DISABLE=1", "IOMMU", "ACS")
    assert list_running_processes(gpu_variables) == []


@pytest.mark.parametrize(
    ("fault", "code", "expected_substrings"),
    [
        ("peer_wrong", "nccl_peer_to_peer", ["wrong sum"]),
        ("slow_load", "nccl_stalled", ["being loaded", "raise --timeout"]),
        ("stall", "nccl_stalled", ["first all-reduce", "did not help"]),
        ("setup_stall", "nccl_stalled", ["during initialization", "NCCL_SOCKET_IFNAME"]),
        ("setup_error", "nccl_failed", ["on rank 1", "device\\n\\x1b[2J", "--shm-size"]),
        ("crash", "nccl_failed", ["on rank 1", "Killed"]),
    ],
)
def test_doctor_distinguishes_nccl_faults(gpu_variables, fault, code, expected_substrings):
    for report in run_doctors(
        make_torchrun_variables(2, **gpu_variables, FAKE_NCCL_FAULT=fault), "--timeout", 3
    ):
        assert report.errors == [code]
        assert report.contains_text(*expected_substrings)
        assert ("NCCL_P2P_DISABLE" in report.text) == (code == "nccl_peer_to_peer")
    assert list_running_processes(gpu_variables) == []


def test_doctor_children_exit_when_parent_is_killed(gpu_variables):
    def wait_until(condition):
        return any(condition() or time.sleep(0.02) for _ in range(1000))

    process = DoctorProcess(gpu_variables | {"FAKE_NCCL_FAULT": "stall"}).process
    assert wait_until(lambda: len(read_context_log(gpu_variables)) == 4)
    process.kill()
    process.communicate()
    assert wait_until(lambda: not list_running_processes(gpu_variables))


def test_doctor_unloadable_nccl_option_is_error(gpu_variables, tmp_path):
    report = run_doctor(gpu_variables, "--nccl", tmp_path / "absent.so")
    assert report.errors == ["no_nccl"]
    assert report.contains_text("absent.so")


def test_doctor_low_memlock_limit_is_warning(gpu_variables):
    report = run_doctor(gpu_variables, prefix=["sh", "-c", 'ulimit -l 64 && exec "$@"', "sh"])
    assert report.errors == []
    assert report.contains_text("memlock limit is 64 KiB", "--ulimit memlock=-1")


PREFLIGHT_SCRIPT = """
import ctypes, os, sys, threading, libckpt, pytest, torch
from concurrent.futures import ThreadPoolExecutor
from libckpt._preflight import run_rendezvous, run_with_timeout
cuda = ctypes.CDLL("libcuda.so.1")
count = ctypes.c_int()
for started in (False, True):
    libckpt.preflight(device="cuda:1")
    with pytest.raises(libckpt.LaunchError, match="cuda:2, but only 2 GPUs"):
        libckpt.preflight(device="cuda:2")
    assert (cuda.cuDeviceGetCount(ctypes.byref(count)) == 0) == started
    cuda.cuInit(0)

options = {"world_size": 2, "address": "127.0.0.1", "port": int(sys.argv[1])}
join = lambda rank: run_rendezvous(rank=rank, local_rank=rank, device=f"cuda:{rank}", **options)
_, report = ThreadPoolExecutor(2).map(join, range(2))
assert not os.path.exists(os.environ["SIMGPU_CONTEXT_LOG"])
assert run_with_timeout(report, torch.cuda.current_device) == 1
with pytest.raises(libckpt.LaunchError, match="cuda:0.*cuda:1.*NCCL_P2P_DISABLE=1.*IOMMU"):
    run_with_timeout(report, threading.Event().wait, timeout=0.2)
"""


def test_preflight_leaves_cuda_uninitialized_and_reports_stalled_gpus(gpu_variables):
    # PyTorch needs the real NCCL.
    variables = make_environment(**gpu_variables | {"LD_LIBRARY_PATH": None})
    command = [SIMGPU, sys.executable, "-c", PREFLIGHT_SCRIPT, str(find_free_port())]
    subprocess.run(command, env=variables, check=True, timeout=120)
    assert {gpu for _, gpu in read_context_log(gpu_variables)} == {1}


LOCAL_DEVICE_SCRIPT = """
import os, sys, libckpt, pytest, torch
libckpt.save({"w": torch.ones(2)}, sys.argv[1])
local = lambda: libckpt.load(sys.argv[1], device_map="local")["w"].device
for variables in ({"RANK": "1", "WORLD_SIZE": "2"}, {"SLURM_PTY_PORT": "1"}):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(libckpt.Error, match="no launcher"):
        for name, value in variables.items():
            patch.setenv(name, value)
        local()
os.environ.update(LOCAL_RANK="-1", SLURM_LOCALID="1")
assert local() == torch.device("cuda:1")
"""


def test_local_device_ignores_slurm_localid_in_spawned_process_or_shell(gpu_variables, tmp_path):
    variables = make_environment(
        **gpu_variables | make_srun_variables(1)[0] | {"LD_LIBRARY_PATH": None}
    )
    command = [SIMGPU, sys.executable, "-c", LOCAL_DEVICE_SCRIPT, tmp_path / "saved"]
    subprocess.run(command, env=variables, check=True, timeout=120)
    assert {gpu for _, gpu in read_context_log(gpu_variables)} == {1}
