"""Valid and invalid launches under the real srun, sbatch, salloc, torchrun and mpirun.

The GPUs are simulated, and NCCL is a fake.
"""

import os
import pty
import re
import select
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.doctor import CKPT, make_environment, parse_reports, set_up_simulated_gpus

SAMPLES = Path(__file__).parents[2] / "samples" / "slurm"
DOCTOR = "ckpt doctor --json"
TORCHRUN = "torchrun --rdzv-backend=c10d --rdzv-endpoint=node1:29400 --rdzv-id=1 --no-python"
MPIRUN = "mpirun.openmpi --oversubscribe"


@pytest.fixture(scope="module")
def gpu_variables(tmp_path_factory):
    return set_up_simulated_gpus(tmp_path_factory.mktemp("nccl"))


def assert_check_passed(result, rank_count, launcher):
    reports = parse_reports(result.stdout)
    assert result.returncode == 0, result.stdout
    assert [report.json["rank"] for report in reports] == list(range(rank_count))
    assert {report.json["launcher"] for report in reports} == {launcher}
    assert {code for report in reports for code in report.codes} <= {"small_shm"}
    return reports[0]


def assert_check_failed(result, rank_count, code, *expected_substrings):
    """`rank_count` is None for a launcher that kills the other ranks when the first one fails."""
    reports = parse_reports(result.stdout)
    assert result.returncode != 0
    assert len(reports) == (rank_count or max(len(reports), 1)), result.stdout
    assert all(
        report.errors[0] == code and report.contains_text(*expected_substrings)
        for report in reports
    )


def test_srun_valid_launch_passes(run_shell):
    expected = "--world-size 16 --nodes 2 --devices-per-node 8 --path ."
    report = assert_check_passed(
        run_shell(f"srun -N2 --ntasks-per-node=8 {DOCTOR} {expected}"), 16, "srun"
    )
    assert "ranks 0-7 on node1; ranks 8-15 on node2" in report.get_check_text("roll call")


def test_srun_uneven_tasks_and_smaller_step_pass(run_shell, run_sbatch):
    assert_check_passed(run_shell(f"srun -N2 -n5 -m cyclic {DOCTOR} --world-size 5"), 5, "srun")
    assert_check_passed(run_sbatch("-N2 --ntasks-per-node=2", f"srun -N1 -n1 {DOCTOR}"), 1, "srun")


@pytest.mark.parametrize(
    "gpu_request",
    ["--gpus-per-node=4", "--gpus-per-task=1", "--gpus-per-node=4 --gpu-bind=single:1"],
)
def test_srun_one_gpu_per_task_passes(run_shell, gpu_variables, gpu_request):
    result = run_shell(f"srun -N2 --ntasks-per-node=4 {gpu_request} {DOCTOR}", **gpu_variables)
    assert "on 8 GPUs returned the expected sum" in assert_check_passed(
        result, 8, "srun"
    ).get_check_text("nccl")


def test_srun_task_count_above_world_size_fails(run_sbatch):
    result = run_sbatch("-N2 --ntasks-per-node=8", f"srun {DOCTOR} --world-size 8")
    assert_check_failed(result, 16, "world_size", "8 ranks", "SLURM_NTASKS=16", "--ntasks=8")
    result = run_sbatch("-N2 --ntasks-per-node=8", f"WORLD_SIZE=8 srun {DOCTOR}")
    assert_check_failed(result, 16, "world_size", "16 tasks", "WORLD_SIZE=8")


def test_srun_too_few_tasks_per_node_fails(run_sbatch):
    result = run_sbatch("-N1 -n1 --ntasks-per-node=2", f"srun {DOCTOR} --devices-per-node 2")
    assert_check_failed(
        result, 1, "devices_per_node", "SLURM_NTASKS=1, SLURM_NTASKS_PER_NODE=2", "--ntasks=2"
    )


def test_sbatch_without_srun_fails(run_sbatch):
    assert_check_failed(
        run_sbatch("-N2 --ntasks-per-node=2", DOCTOR), 1, "no_srun", "4 tasks", "Put srun in front"
    )
    script = f"RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS {DOCTOR}"
    assert_check_failed(run_sbatch("-N2 --ntasks-per-node=2", script), 1, "no_srun", "4 tasks")


def test_sbatch_exported_rank_is_reported_as_duplicate(run_sbatch):
    script = f"export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS; srun {DOCTOR}"
    result = run_sbatch("-N2 --ntasks-per-node=2", script)
    assert_check_failed(
        result, 4, "duplicate_ranks", "4 processes are rank 0", "node2", "Missing: ranks 1-3"
    )


def test_srun_task_exiting_early_is_reported_missing(run_shell):
    task = f"[ $SLURM_PROCID = 0 ] || exec {DOCTOR} --timeout 2"
    result = run_shell(f"srun -N2 --ntasks-per-node=2 sh -c '{task}'")
    assert_check_failed(result, 3, "missing_ranks", "Missing: rank 0", "node1 (1 of 2 processes)")


def test_srun_host_list_as_master_address_fails(run_sbatch):
    result = run_sbatch("-N2 -n2", f"MASTER_ADDR=$SLURM_NODELIST srun {DOCTOR}")
    assert_check_failed(
        result, 2, "bad_address", '"node[1-2]" does not resolve', "scontrol show hostnames"
    )


def test_srun_fewer_gpus_than_tasks_fails(run_shell, gpu_variables):
    result = run_shell(f"srun -N1 -n4 --gpus-per-node=2 {DOCTOR}", **gpu_variables)
    assert_check_failed(result, 4, "too_few_gpus", "4 ranks", "only 2 GPUs", "--gpus-per-node")
    result = run_shell(f"srun -N1 -n2 --gpus-per-node=1 {DOCTOR}", **gpu_variables)
    assert_check_failed(result, 2, "shared_gpu", "ranks 0-1 on node1")


def test_srun_hidden_gpus_are_reported(run_shell):
    result = run_shell(f"srun -n1 --gpus=1 env CUDA_VISIBLE_DEVICES= {DOCTOR} --device cuda")
    assert_check_failed(result, 1, "no_gpu", "Slurm gave the job some", "--nv")


def test_salloc_command_passes(run_shell):
    assert_check_passed(run_shell(f"salloc -Q -N2 -n4 {DOCTOR}"), 1, "none")
    assert_check_passed(run_shell(f"salloc -Q -N2 -n4 srun {DOCTOR}"), 4, "srun")


@pytest.mark.parametrize("start", ["salloc -N2 -n4", "srun -N2 -n4 --pty sh"])
@pytest.mark.usefixtures("run_shell")
def test_interactive_allocation_commands_pass(tmp_path, start):
    pty_master, pty_slave = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), pty_slave)
    variables = make_environment(SLURM_CONF=os.environ["SLURM_CONF"], SHELL="/bin/sh")
    command = ["setsid", "--ctty", "--wait", *start.split()]
    with subprocess.Popen(command, env=variables, cwd=tmp_path, **streams) as session:
        try:
            output = b""
            while b"# " not in output:
                assert select.select([pty_master], [], [], 60)[0], output
                output += os.read(pty_master, 1000)
            line = f"{DOCTOR} > alone; setsid --wait {DOCTOR} > detached < /dev/null; "
            line += f"srun --overlap {DOCTOR} > step < /dev/null; exit\n"
            os.write(pty_master, line.encode())
            session.wait(60)
        finally:
            session.kill()
    os.close(pty_master)
    os.close(pty_slave)
    for name, rank_count, launcher in [
        ("alone", 1, "none"),
        ("detached", 1, "none"),
        ("step", 4, "srun"),
    ]:
        assert_check_passed(
            subprocess.CompletedProcess([], 0, (tmp_path / name).read_text()), rank_count, launcher
        )


def test_torchrun_inside_srun_is_checked(run_shell, gpu_variables):
    launch = f"srun -N2 -n2 --gpus-per-node=2 {TORCHRUN} --nnodes=2 --nproc-per-node=2"
    # torchrun imports PyTorch, which needs the real NCCL.
    libraries = f"env LD_LIBRARY_PATH={gpu_variables['LD_LIBRARY_PATH']}"
    directory = gpu_variables["FAKE_NCCL_DIRECTORY"]
    result = run_shell(f"{launch} {libraries} {DOCTOR} --nodes 2", FAKE_NCCL_DIRECTORY=directory)
    assert "on 4 GPUs" in assert_check_passed(result, 4, "torchrun").get_check_text("nccl")
    assert_check_failed(
        run_shell(f"{launch} {DOCTOR} --world-size 8"), None, "world_size", "--nproc-per-node=4"
    )


def test_mpirun_on_one_node_is_checked(run_shell, gpu_variables):
    report = assert_check_passed(
        run_shell(f"{MPIRUN} -np 4 {DOCTOR} --world-size 4", **gpu_variables), 4, "mpirun"
    )
    assert "on 4 GPUs" in report.get_check_text("nccl")
    assert_check_failed(
        run_shell(f"{MPIRUN} -np 2 {DOCTOR} --world-size 4"), None, "world_size", "-np 4"
    )
    assert_check_failed(
        run_shell(f"{MPIRUN} -np 5 {DOCTOR}", **gpu_variables), None, "too_few_gpus", "LOCAL_SIZE=5"
    )


def test_mpirun_across_nodes_requires_master_address(run_sbatch):
    job = "-N2 --ntasks-per-node=2"
    result = run_sbatch(job, f"{MPIRUN} -x MASTER_ADDR=node1 {DOCTOR} --nodes 2")
    assert "ranks 2-3 on node2" in assert_check_passed(result, 4, "mpirun").get_check_text(
        "roll call"
    )
    assert_check_failed(
        run_sbatch(job, f"{MPIRUN} {DOCTOR}"), None, "bad_address", "MASTER_ADDR is not set"
    )


def test_preflight_under_srun_checks_launch_before_job(run_sbatch):
    code = """if True:
        import os, libckpt, torch.distributed as dist
        libckpt.preflight(world_size=2, nodes=2)
        dist.init_process_group("gloo", rank=int(os.environ["SLURM_PROCID"]), world_size=2)
        dist.barrier()
        print("trained")
    """
    script = f"MASTER_ADDR=node1 MASTER_PORT=29500 srun {sys.executable} -c {shlex.quote(code)}"
    assert run_sbatch("-N2 -n2", script).stdout.count("trained") == 2
    result = run_sbatch("-N1 -n1", script)
    assert result.returncode != 0
    assert re.search(r"LaunchError.*\n- The job expects 2 ranks.*SLURM_NTASKS=1", result.stdout)


def test_doctor_sample_passes(run_sbatch, gpu_variables):
    result = run_sbatch(
        f"{SAMPLES}/doctor.sbatch 'runs/a b' --json --world-size 8", **gpu_variables
    )
    report = assert_check_passed(result, 8, "srun")
    assert "on 8 GPUs" in report.get_check_text("nccl")
    assert "8 ranks wrote" in report.get_check_text("path")


def test_apptainer_sample_runs_with_fake_apptainer(run_sbatch, gpu_variables, tmp_path):
    def write_script(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def submit_job():
        return run_sbatch(
            f"--gpus-per-node=1 {SAMPLES}/apptainer.sbatch image.sif runs train.py",
            PATH=f"{tmp_path}:{os.environ['PATH']}",
            FAKE_NCCL_DIRECTORY=gpu_variables["FAKE_NCCL_DIRECTORY"],
        )

    write_script("apptainer", 'export OPTIONS="$1 $2 $3 $4 $5"; shift 5; exec "$@"')
    (tmp_path / "train.py").write_text("import os; print('trained:', os.environ['OPTIONS'])")
    write_script("ckpt", f'CUDA_VISIBLE_DEVICES= exec {CKPT} "$@"')
    result = submit_job()
    assert "No GPU is visible" in result.stdout
    assert result.returncode != 0
    assert "trained" not in result.stdout

    write_script("ckpt", f'LD_LIBRARY_PATH={gpu_variables["LD_LIBRARY_PATH"]} exec {CKPT} "$@"')
    result = submit_job()
    assert result.returncode == 0, result.stdout
    assert len(re.findall(r"rank . of 2 on node.: OK", result.stdout)) == 2
    assert result.stdout.count(f"trained: exec --nv --bind {tmp_path}/runs image.sif") == 2
