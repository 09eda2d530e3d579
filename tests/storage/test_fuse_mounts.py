"""Saves on real kernel mounts with the limitations of NFS, gcsfuse and mountpoint-s3."""

import os
import subprocess
import sys

import pytest
import torch
from support.doctor import CKPT, DoctorProcess, make_environment, make_manual_variables

import libckpt

OBJECT_MOUNT = ("no_directory_rename", "no_directory_sync", "sequential_writes")

TRAINING_LOOP = """
import sys, time, torch, torch.distributed as dist, libckpt
dist.init_process_group("gloo")
root, start = sys.argv[1], time.monotonic()
def make_state(step):
    return {"w": torch.full((3 << 20,), float(step)), "v": torch.full((3 << 20,), -float(step))}
def assert_restores(path, step):
    state = make_state(0)
    libckpt.restore(state, path)
    assert all(map(torch.equal, state.values(), make_state(step).values()))
with libckpt.Manager(f"{root}/new/run", keep=1) as manager:
    assert manager.restore_latest(make_state(0)) is None
    for step in (1, 2):
        manager.save(step, make_state(step)).result()
        assert_restores(manager.path(step), step)
for step, format in enumerate(["ckpt", "ckpt", "dcp"]):
    libckpt.save(make_state(step), f"{root}/last", format=format)
    assert_restores(f"{root}/last", step)
libckpt.save(make_state(3), f"{root}/last.h5", format="hdf5")
assert_restores(f"{root}/last.h5", 3)
assert time.monotonic() - start < 28, "a rank waited for its lookup cache to expire"
"""


@pytest.mark.parametrize("limitations", [("lookup_cache",), OBJECT_MOUNT], ids=["nfs", "gcsfuse"])
def test_training_loop_with_one_mount_per_rank_saves_and_restores(cluster, limitations):
    processes = [
        subprocess.Popen(
            [
                *cluster.add_host(*limitations),
                sys.executable,
                "-c",
                TRAINING_LOOP,
                cluster.mount_point,
            ],
            env=make_environment(**variables, LIBCKPT_TIMEOUT=60, GLOO_SOCKET_IFNAME="lo"),
        )
        for variables in make_manual_variables(range(2))
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert sorted(os.listdir(cluster.source)) == ["last", "last.h5", "new"]
    assert os.listdir(cluster.source / "new" / "run") == ["step-2"]


@pytest.mark.parametrize(
    "limitations", [(), ("lookup_cache",), OBJECT_MOUNT], ids=["plain", "nfs", "gcsfuse"]
)
def test_two_writers_with_host_local_locks_keep_one_complete_checkpoint(
    cluster, tmp_path, limitations
):
    for value in (0, 1, 2):
        libckpt.save({"w": torch.full((1 << 18,), value)}, tmp_path / str(value))
    target = cluster.source / "last"
    libckpt.save(libckpt.load(tmp_path / "0"), target)
    loop = 'for _ in $(seq 15); do "$0" convert "$1" "$2" --force 2>&1; done'
    writers = [
        subprocess.Popen(
            [
                *cluster.add_host(*limitations),
                "bash",
                "-c",
                loop,
                CKPT,
                tmp_path / name,
                cluster.mount_point / "last",
            ],
            stdout=subprocess.PIPE,
            text=True,
        )
        for name in "12"
    ]
    while any(writer.poll() is None for writer in writers):
        try:
            assert libckpt.load(target)["w"].unique().numel() == 1
        except libckpt.ChangedError:
            continue
    lines = [line for writer in writers for line in writer.communicate()[0].splitlines()]
    expected_substrings = ("written as", "replaced", "deleted", "another save is writing")
    assert [line for line in lines if not any(text in line for text in expected_substrings)] == []
    assert libckpt.load(target)["w"].unique().tolist() in ([1], [2])


def run_doctors_on(cluster, prefixes):
    doctors = [
        DoctorProcess(variables, "--path", cluster.mount_point / "new" / "run", prefix=prefix)
        for variables, prefix in zip(make_manual_variables(range(2)), prefixes, strict=True)
    ]
    return [doctor.wait_for_report() for doctor in doctors]


@pytest.mark.parametrize("limitations", [("lookup_cache",), OBJECT_MOUNT], ids=["nfs", "gcsfuse"])
def test_doctor_in_new_directory_passes_and_leaves_no_files(cluster, limitations):
    for report in run_doctors_on(cluster, [cluster.add_host(*limitations) for _ in range(2)]):
        assert report.errors == []
        assert report.seconds < 28
    assert os.listdir(cluster.source) == []


def test_doctor_on_mount_without_renames_reports_cause(cluster):
    for report in run_doctors_on(cluster, [cluster.add_host("no_rename") for _ in range(2)]):
        assert report.errors == ["bad_folder"]
        assert report.contains_text("cannot rename files", "s3://")


def test_doctor_on_unshared_caching_mounts_reports_unshared_directory(cluster, tmp_path):
    (tmp_path / "other").mkdir()
    prefixes = [
        cluster.add_host("lookup_cache", source=source) for source in (None, tmp_path / "other")
    ]
    for report in run_doctors_on(cluster, prefixes):
        assert report.errors == ["unshared_folder"]
    assert os.listdir(tmp_path / "other") == []
