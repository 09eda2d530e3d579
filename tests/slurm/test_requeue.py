"""samples/train.sbatch, from its submission through a requeue to its end."""

import re
import sys
import time
from pathlib import Path

import torch

import libckpt

ROOT = Path(__file__).parents[2]
STEPS = 150


def wait_until(condition):
    return any(condition() or time.sleep(0.1) for _ in range(3000))


def test_signalled_job_is_requeued_and_matches_uninterrupted_run(run_shell, tmp_path):
    def submit_job(name, options=""):
        (tmp_path / f"{name}.out").touch()
        return run_shell(
            f"sbatch --parsable {options} -D {ROOT} -o {tmp_path}/{name}.out --ntasks-per-node=1 "
            f"{ROOT}/samples/train.sbatch --steps {STEPS} --save-every 10 --batch-size 2 "
            f"--checkpoint {tmp_path}/{name}",
            PYTHON=sys.executable,
            OMP_NUM_THREADS=1,
        ).stdout.strip()

    def get_job_field(job, name):
        return re.search(rf"\b{name}=(\S+)", run_shell(f"scontrol show job {job}").stdout)[1]

    def has_ended(job):
        return get_job_field(job, "JobState") in ("COMPLETED", "FAILED")

    read_output = (tmp_path / "stopped.out").read_text
    job = submit_job("stopped")
    assert wait_until(lambda: "saving" in read_output() or has_ended(job))
    run_shell(f"scancel --signal=USR1 {job}")
    assert wait_until(lambda: get_job_field(job, "JobState") != "RUNNING")
    stop_step = int(re.findall(r"step (\d+): loss", read_output())[-1])
    assert stop_step < STEPS

    assert wait_until(lambda: has_ended(job))
    assert (get_job_field(job, "JobState"), get_job_field(job, "Restarts")) == ("COMPLETED", "1"), (
        read_output()
    )
    assert f"resumed from step {stop_step}\n" in read_output()

    job = submit_job("uninterrupted")
    assert wait_until(lambda: has_ended(job))
    resumed, uninterrupted = (
        libckpt.load(tmp_path / run / f"step-{STEPS}") for run in ("stopped", "uninterrupted")
    )
    torch.testing.assert_close(resumed["model"], uninterrupted["model"], rtol=0, atol=0)
    torch.testing.assert_close(
        resumed["optim"]["state"], uninterrupted["optim"]["state"], rtol=0, atol=0
    )
