"""Runs the samples on CPUs, with the command lines that a user would type."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import libckpt

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture(autouse=True)
def _import_samples(monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES)


def run_demo(*options):
    result = subprocess.run(
        [sys.executable, SAMPLES / "demo.py", "--steps=9", "--length=16", *options],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("world_size", [2, 3])
def test_demo_killed_job_resumes_bit_exact_and_adds_rank(tmp_path, world_size):
    text = tmp_path / "text"
    text.write_text(Path(__file__).read_text()[:700])  # Short, so that the runs cross epochs.

    output = run_demo(f"--ranks={world_size}", f"--output={tmp_path}", f"--text={text}")

    assert f"step 4: torchrun and {world_size} ranks died of SIGKILL" in output
    assert "resumed from step 3" in output
    for entry in "model", "optim", "sched", "data", "rng":
        assert f"{entry:6} bit-identical" in output
    final = libckpt.load(tmp_path / "killed/step-12")
    assert (final["step"], len(final["rng"])) == (12, world_size + 1)


def test_compare_detects_single_bit_difference(tmp_path, capsys):
    from demo import compare_checkpoints

    libckpt.save({"model": {"w": torch.tensor([1.0, 0.0])}}, tmp_path / "a")
    libckpt.save({"model": {"w": torch.tensor([1.0, -0.0])}}, tmp_path / "b")

    assert not compare_checkpoints(tmp_path / "a", tmp_path / "b")
    assert "model/w" in capsys.readouterr().out


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
def test_batches_any_world_size_resumes_with_same_batch(world_size):
    from text_data import Batches

    def make_batches():
        return Batches(list(range(100)), length=4, batch_size=7)

    original = make_batches()
    for _ in range(3):
        original.get_next_batch(0, 1)
    sequences = []
    for rank in range(world_size):
        resumed = make_batches()
        resumed.load_state_dict(original.state_dict())
        sequences += resumed.get_next_batch(rank, world_size)[0].tolist()

    assert sorted(sequences) == sorted(original.get_next_batch(0, 1)[0].tolist())


def test_join_job_invalid_launch_raises_before_process_group_init(monkeypatch):
    from training import init_job

    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
        monkeypatch.setenv(name, "2")
    with pytest.raises(libckpt.LaunchError, match="RANK=2 is not below WORLD_SIZE=2"):
        init_job()


def start_sample(sample, world_size, checkpoint, *options):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={world_size}", SAMPLES / sample]
    command += [f"--checkpoint={checkpoint}", "--length=16", *options]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE)


def run_sample(sample, world_size, step_count, checkpoint):
    job = start_sample(sample, world_size, checkpoint, f"--steps={step_count}")
    output = job.communicate(timeout=600)[0]
    assert job.returncode == 0
    return output


def test_fsdp_sample_after_sigterm_resumes_bit_exact_and_under_ddp(tmp_path):
    from demo import compare_checkpoints

    with start_sample(
        "train_fsdp.py", 3, tmp_path / "resumed", "--steps=1000", "--save-every=2"
    ) as job:
        next(line for line in job.stdout if line.startswith("step 2:"))
        job.send_signal(signal.SIGTERM)
        last_line = [line for line in job.stdout if line.startswith("step ")][-1]
    step = libckpt.Manager(tmp_path / "resumed").steps()[-1]
    assert last_line.startswith(f"step {step}:")

    run_sample("train_fsdp.py", 3, step + 2, tmp_path / "uninterrupted")
    assert f"resumed from step {step}" in run_sample(
        "train_fsdp.py", 3, step + 2, tmp_path / "resumed"
    )
    assert compare_checkpoints(
        *(tmp_path / run / f"step-{step + 2}" for run in ("uninterrupted", "resumed"))
    )
    output = run_sample("train_ddp.py", 2, step + 3, tmp_path / "resumed")
    assert f"resumed from step {step + 2}" in output
