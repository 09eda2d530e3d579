"""libckpt.accelerate, with the real accelerate."""

import os
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from support.framework_training import (
    assert_ranks_killed,
    copy_training_state,
    corrupt_optimizer_state,
    enable_fsdp2,
    kill_during_save,
    list_checkpoint_names,
    make_model,
    make_rows,
    reset_accelerate,
)
from support.states import assert_same

import libckpt
import libckpt.accelerate


class StepCounter:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Job:
    """A training loop over one epoch of a stateful data loader."""

    def __init__(self, project_directory, kind="ddp", seed=0, total_limit=None):
        reset_accelerate()
        module = accelerate if kind == "upstream" else libckpt.accelerate
        self.accelerator = accelerator = module.Accelerator(
            cpu=True,
            project_config=ProjectConfiguration(
                project_directory and str(project_directory),
                automatic_checkpoint_naming=project_directory is not None,
                total_limit=total_limit,
            ),
            dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True),
        )
        if kind == "fsdp2":
            enable_fsdp2(accelerator)
        model = make_model(seed)
        torch.manual_seed(seed + accelerator.process_index)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        tokens = torch.tensor([row["input_ids"] for row in make_rows(48)])
        self.model, self.optimizer, self.scheduler, self.loader = accelerator.prepare(
            model, optimizer, scheduler, torch.utils.data.DataLoader(tokens, 2)
        )
        self.counter = StepCounter()
        accelerator.register_for_checkpointing(self.counter)

    def train(self, last_step, path=None):
        for batch in self.loader:
            self.accelerator.backward(self.model(batch, labels=batch).loss)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            self.counter.step += 1
            if self.counter.step % 2 == 0:
                self.accelerator.save_state(path and str(path))
            if self.counter.step == last_step:
                break
        getattr(self.accelerator, "wait_for_checkpoint", self.accelerator.wait_for_everyone)()
        return self.copy_state()

    def copy_state(self):
        return copy_training_state(self.model, self.optimizer), self.scheduler.get_last_lr()


def run_job(project_directory, kind="ddp", resume=False, kill_at=None, last_step=8, **options):
    if kill_at:
        kill_during_save(kill_at)
    job = Job(project_directory, kind, seed=int(resume), **options)
    if resume:
        job.accelerator.load_state()
    return job.counter.step, job.train(last_step)


@pytest.mark.parametrize("world_size", [1, 2])
def test_accelerator_killed_during_save_resumes_exactly(ranks, tmp_path, world_size):
    expected = ranks.run(run_job, world_size, tmp_path / "reference")
    project = tmp_path / "run"
    assert_ranks_killed(
        ranks.try_run(run_job, world_size, project, kill_at="checkpoint_2", total_limit=1)
    )
    assert list_checkpoint_names(project / "checkpoints") == ["checkpoint_1"]

    resumed = ranks.run(run_job, world_size, project, resume=True, total_limit=2)
    for (first_step, actual), (_, reference) in zip(resumed, expected, strict=True):
        assert first_step == 4
        assert_same(actual, reference)
    assert sorted(os.listdir(project / "checkpoints")) == ["checkpoint_2", "checkpoint_3"]


def test_load_state_with_corrupt_optimizer_block_uses_previous_checkpoint(ranks, tmp_path):
    _, expected = ranks.run(run_job, 2, tmp_path, last_step=4)[0]
    corrupt_optimizer_state(tmp_path / "checkpoints/checkpoint_1")
    # The run then replaces the corrupt checkpoint.
    assert_same(ranks.run(run_job, 2, tmp_path, resume=True, last_step=4)[0], (2, expected))
    assert_same(ranks.run(load_job_state, 2, tmp_path, "ddp")[0], (4, expected))


def load_job_state(project_directory, kind, path=None):
    job = Job(project_directory, kind, seed=1)
    job.accelerator.load_state(path, **({"per_rank": "rank0"} if kind == "fsdp2" else {}))
    return job.counter.step, job.copy_state()


def test_fsdp2_accelerator_at_other_rank_count_restores_all_state(ranks, tmp_path):
    _, expected = ranks.run(run_job, 2, tmp_path, "fsdp2", last_step=4)[0]
    for actual in ranks.run(load_job_state, 3, tmp_path, "fsdp2"):
        assert_same(actual, (4, expected))


def test_load_state_skips_incomplete_upstream_checkpoint(ranks, tmp_path):
    _, expected = ranks.run(run_job, 1, tmp_path / "reference", "upstream", last_step=2)[0]
    ranks.run(run_job, 1, tmp_path, "upstream", last_step=4)
    (tmp_path / "checkpoints/checkpoint_1/random_states_0.pkl").unlink()
    assert_same(ranks.run(load_job_state, 1, tmp_path, "ddp")[0], (2, expected))


def train_into_directory(path, kind, last_step):
    return Job(None, kind).train(last_step, path)


def test_save_state_over_upstream_checkpoint_keeps_other_files(ranks, tmp_path):
    (tmp_path / "train.log").write_text("log")
    ranks.run(train_into_directory, 1, tmp_path, "upstream", 2)
    expected = ranks.run(train_into_directory, 1, tmp_path, "ddp", 4)[0]
    assert sorted(os.listdir(tmp_path)) == ["checksums.libckpt.json", "train.log", "training_state"]
    assert_same(ranks.run(load_job_state, 1, None, "ddp", tmp_path)[0], (4, expected))


def test_save_state_does_not_follow_directory_links(ranks, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).symlink_to(".")
    expected = ranks.run(train_into_directory, 1, tmp_path, "ddp", 4)[0]
    assert (tmp_path / "first").is_symlink()
    assert_same(ranks.run(load_job_state, 1, None, "ddp", tmp_path)[0], (4, expected))


def save_between_user_files(path, names):
    job = Job(None)
    job.accelerator.register_save_state_pre_hook(lambda models, weights, _: weights.clear())
    job.accelerator.register_save_state_pre_hook(
        lambda *args: Path(args[2], "hook").write_text("1")
    )
    for name in names:
        (path / name).write_text("user")
    job.train(4, path)


def test_save_state_with_hooks_keeps_files_that_accelerate_does_not_write(ranks, tmp_path):
    names = [
        "adapter_model.safetensors",
        "model.safetensors",
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "scheduler.pt",
        "trainer_state.json",
    ]
    ranks.run(save_between_user_files, 1, tmp_path, names)
    assert [(tmp_path / name).read_text() for name in names] == ["user"] * len(names)


def save_and_load_with_hooks(path, saves_model):
    def save_hook(models, weights, output_directory):
        if job.accelerator.is_main_process:
            job.accelerator.unwrap_model(models[0]).save_pretrained(f"{output_directory}/gpt2")
            if saves_model:
                weights.pop()

    def load_hook(models, input_directory):
        if saves_model:
            model = job.accelerator.unwrap_model(models.pop())
            saved = type(model).from_pretrained(Path(input_directory, "gpt2"))
            model.load_state_dict(saved.state_dict())

    job = Job(None)
    job.accelerator.register_save_state_pre_hook(save_hook)
    expected = job.train(4, path)
    job = Job(None, seed=1)
    job.accelerator.register_load_state_pre_hook(load_hook)
    job.accelerator.load_state(path)
    assert_same(job.copy_state(), expected)


@pytest.mark.parametrize("saves_model", [False, True])
def test_state_hooks_write_and_read_their_files(ranks, path, saves_model):
    ranks.run(save_and_load_with_hooks, 2, path, saves_model)
    assert (path / "gpt2/config.json").exists()
    assert (path / "model.safetensors").exists() != saves_model


def test_unreported_save_error_sets_exit_status(tmp_path):
    program = (
        "import libckpt.accelerate; from libckpt._integration import directory\n"
        "directory.write_files = lambda *_: 1 / 0\n"
        "libckpt.accelerate.Accelerator(cpu=True).save_state('state')"
    )
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "failed: division by zero" in result.stderr
    assert os.listdir(tmp_path) == []


def test_constructor_rejects_unsupported_release(monkeypatch):
    monkeypatch.setattr(accelerate, "__version__", "2.0.0")
    with pytest.raises(libckpt.VersionError, match=r"accelerate 2\.0\.0"):
        libckpt.accelerate.Accelerator(cpu=True)


def make_linear_accelerator(module):
    reset_accelerate()
    accelerator = module.Accelerator(cpu=True)
    return accelerator, accelerator.prepare(torch.nn.Linear(1, 1))


def save_bias(module, path, bias):
    accelerator, model = make_linear_accelerator(module)
    torch.nn.init.constant_(accelerator.unwrap_model(model).bias, bias)
    accelerator.save_state(str(path))
    if module is libckpt.accelerate:
        accelerator.wait_for_checkpoint()


def load_bias(path):
    accelerator, model = make_linear_accelerator(libckpt.accelerate)
    accelerator.load_state(str(path))
    return accelerator.unwrap_model(model).bias.item()


def save_and_load_bias(path, kind, bias):
    module = accelerate if kind == "upstream" else libckpt.accelerate
    save_bias(module, path, bias)
    return load_bias(path)


def test_save_state_keeps_exported_weights(ranks, tmp_path):
    names = ["model.safetensors", "adapter_model.safetensors", "model.pt", "trainer_state.json"]
    for name in names:
        (tmp_path / name).write_text("export")
    for bias in (1, 2):
        assert ranks.run(save_and_load_bias, 1, tmp_path, "libckpt", bias) == [bias]
    assert [(tmp_path / name).read_text() for name in names] == ["export"] * len(names)


def test_load_state_reads_latest_save_of_either_accelerator(ranks, tmp_path):
    for bias, kind in enumerate(["libckpt", "upstream", "libckpt"]):
        assert ranks.run(save_and_load_bias, 1, tmp_path, kind, bias) == [bias]
        assert libckpt.load(tmp_path)["model"]["bias"] == bias
    assert sorted(os.listdir(tmp_path)) == ["checksums.libckpt.json", "training_state"]
