"""A resumed Lightning run equals an uninterrupted one, on CPUs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from support.lightning_training import (
    Net,
    ValidatedNet,
    fit_model,
    make_dataset,
    make_strategy,
    make_trainer,
    seed_run,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import libckpt
import libckpt.lightning as ckpt_lightning

SAMPLE = Path(__file__).parents[2] / "samples" / "train_lightning.py"


def get_end_snapshots(results):
    return [end for _, end in results]


@pytest.mark.parametrize(
    ("kind", "world_size"), [("ddp", 1), ("ddp", 2), ("model_parallel", 2), ("fsdp", 2)]
)
def test_resume_at_epoch_end_is_bit_exact(run_job, directory, kind, world_size):
    uninterrupted = run_job(fit_model, world_size, None, 4, kind)
    stopped = run_job(fit_model, world_size, directory, 2, kind)
    assert get_end_snapshots(
        run_job(fit_model, world_size, directory, 4, kind, "last")
    ) == get_end_snapshots(uninterrupted)
    assert get_end_snapshots(stopped) != get_end_snapshots(uninterrupted)


def test_resume_with_upstream_strategy_diverges(run_job, directory):
    run_job(fit_model, 1, directory, 2, "upstream")
    resumed = run_job(fit_model, 1, directory, 4, "upstream", "last")
    assert get_end_snapshots(resumed) != get_end_snapshots(
        run_job(fit_model, 1, None, 4, "upstream")
    )


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        (("ddp", 2), ("ddp", 3)),
        (("model_parallel", 2), ("model_parallel", 3)),
        (("fsdp", 2), ("ddp", 1)),
        (("ddp", 1), ("fsdp", 2)),
        (("upstream", 1), ("ddp", 2)),
        (("upstream", 1), ("model_parallel", 2)),
        (("upstream", 1), ("fsdp", 2)),
    ],
    ids=str,
)
def test_resume_other_device_count_or_layout_is_exact(run_job, directory, saved, resumed):
    [(_, expected), *_] = run_job(fit_model, saved[1], directory, 1, saved[0])
    for start, end in run_job(fit_model, resumed[1], None, 2, resumed[0], directory / "last.ckpt"):
        assert start == expected
        assert end["step"] > expected["step"]


class WorkerLoaderNet(Net):
    def train_dataloader(self):
        return DataLoader(make_dataset(), 4, shuffle=True, num_workers=1)


class PlateauNet(ValidatedNet):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val"}


class ZeroNet(Net):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)


class StatefulLoaderNet(Net):
    def train_dataloader(self):
        sampler = DistributedSampler(make_dataset(), self.trainer.world_size, self.global_rank)
        return StatefulDataLoader(make_dataset(), 4, sampler=sampler)


class GeneratorLoaderNet(Net):
    def train_dataloader(self):
        return DataLoader(
            make_dataset(), 4, shuffle=True, generator=torch.Generator().manual_seed(3)
        )


class ShuffledLoaderNet(Net):
    def train_dataloader(self):
        return StatefulDataLoader(make_dataset(), 4, shuffle=True)


class StepEstimatingNet(StatefulLoaderNet):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1 / self.trainer.estimated_stepping_batches)


CONFIGURATIONS = {
    "loader with generator": (1, {"model": GeneratorLoaderNet}),
    "shuffling stateful loader": (1, {"model": ShuffledLoaderNet}),
    "validation": (1, {"model": ValidatedNet}),
    "saved after validation": (
        1,
        {"model": PlateauNet, "checkpoint_options": {"save_on_train_epoch_end": False}},
    ),
    "saved after the last batch": (1, {"checkpoint_options": {"every_n_train_steps": 6}}),
    "plateau": (1, {"model": PlateauNet}),
    "max_steps": (1, {"max_steps": 100}),
    "max_steps and validation": (1, {"model": PlateauNet, "max_steps": 100}),
    "reloaded loader": (1, {"reload_dataloaders_every_n_epochs": 1}),
    "accumulation": (1, {"accumulate_grad_batches": 4}),
    "double precision": (1, {"precision": "64-true"}),
    "bfloat16": (1, {"precision": "bf16-true"}),
    "loader workers": (2, {"model": WorkerLoaderNet}),
    "ZeRO": (2, {"model": ZeroNet}),
    "background": (2, {"strategy": {"background": True, "compress": True}}),
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_resume_any_configuration_is_bit_exact(run_job, directory, name):
    world_size, options = CONFIGURATIONS[name]
    run_job(fit_model, world_size, directory, 2, **options)
    resumed = run_job(fit_model, world_size, directory, 4, resume="last", **options)
    assert get_end_snapshots(resumed) == get_end_snapshots(
        run_job(fit_model, world_size, None, 4, **options)
    )


@pytest.mark.parametrize("model", [StatefulLoaderNet, StepEstimatingNet])
def test_resume_mid_epoch_with_stateful_loader_is_bit_exact(run_job, directory, model):
    checkpoint_options = {"every_n_train_steps": 4, "save_top_k": -1}
    uninterrupted = run_job(
        fit_model, 2, directory, 3, model=model, checkpoint_options=checkpoint_options
    )
    resumed = run_job(fit_model, 2, None, 3, resume=directory / "epoch=1-step=4.ckpt", model=model)
    assert get_end_snapshots(resumed) == get_end_snapshots(uninterrupted)


def fit_then_save(path, options):
    seed_run()
    trainer = make_trainer(make_strategy("ddp"), **options)
    trainer.fit(PlateauNet())
    trainer.save_checkpoint(path)


@pytest.mark.parametrize(
    ("saved_options", "resumed_options"),
    [
        ({}, {}),
        ({"reload_dataloaders_every_n_epochs": 1},) * 2,
        ({"max_steps": 12}, {"max_steps": 24}),
    ],
    ids=str,
)
def test_resume_from_save_after_fit_is_bit_exact(
    run_job, directory, saved_options, resumed_options
):
    run_job(fit_then_save, 1, directory, saved_options)
    resumed = run_job(fit_model, 1, None, 4, resume=directory, model=PlateauNet, **resumed_options)
    assert get_end_snapshots(resumed) == get_end_snapshots(
        run_job(fit_model, 1, None, 4, model=PlateauNet, **resumed_options)
    )


@pytest.mark.parametrize(
    ("kind", "precision", "dtype"),
    [
        ("ddp", "bf16-true", torch.bfloat16),
        ("ddp", "64-true", torch.float64),
        ("model_parallel", "bf16-true", torch.bfloat16),
    ],
)
def test_resume_other_precision_casts_moments(run_job, directory, kind, precision, dtype):
    [(_, expected)] = run_job(fit_model, 1, directory, 1)
    [(start, end)] = run_job(
        fit_model, 1, None, 2, kind, directory / "last.ckpt", precision=precision
    )
    assert start[0, "exp_avg"] == torch.tensor(expected[0, "exp_avg"]).to(dtype).tolist()
    assert end["step"] == 12


def fit_averaged(directory, resume=None):
    seed_run(resume)
    module, average = Net(), EMAWeightAveraging(decay=0.5)
    callbacks = [] if resume else [ModelCheckpoint(directory, save_top_k=-1)]
    make_trainer(make_strategy("ddp"), average, *callbacks, max_epochs=3).fit(
        module, ckpt_path=resume
    )
    return module.end_snapshot


def test_resume_with_weight_averaging_callback_is_bit_exact(run_job, directory):
    uninterrupted = run_job(fit_averaged, 2, directory)
    assert run_job(fit_averaged, 2, directory, directory / "epoch=1-step=6.ckpt") == uninterrupted


def fit_spawned(directory, epoch_count, start_method, resume=None):
    seed_run(resume)
    module = Net()
    strategy = ckpt_lightning.DDPStrategy(start_method=start_method, background=True)
    trainer = make_trainer(
        strategy, ModelCheckpoint(directory, save_last=True), devices=2, max_epochs=epoch_count
    )
    trainer.fit(module, ckpt_path=resume)
    trainer.save_checkpoint(directory / "parent", weights_only=True)
    return [parameter.flatten().tolist() for parameter in module.parameters()]


def test_resume_spawned_ranks_is_bit_exact_and_returns_weights(run_job, directory):
    [(_, uninterrupted), _] = run_job(fit_model, 2, None, 4)
    run_job(fit_spawned, 1, directory, 2, "fork")
    [weights] = run_job(fit_spawned, 1, directory, 4, "spawn", "last")
    assert weights == [uninterrupted[i] for i in range(len(weights))]
    saved = libckpt.load(directory / "parent")["state_dict"]
    assert saved["net.0.weight"].flatten().tolist() == weights[0]


def test_sample_launches_ranks_and_resumes_on_other_device_count(directory):
    def run_sample(device_count, epoch_count):
        options = (
            f"--accelerator cpu --devices {device_count} --epochs {epoch_count} --batches 2".split()
        )
        command = [sys.executable, SAMPLE, "--checkpoints", directory, *options]
        result = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "epoch 0:" in run_sample(2, 1)
    output = run_sample(1, 2)
    assert "epoch 1:" in output and "epoch 0:" not in output
    assert libckpt.load(directory / "last.ckpt")["global_step"] == 4


def resume_and_overwrite_step(directory):
    step_path = directory / "step-1"
    trainer = make_trainer(make_strategy("ddp"), max_epochs=1)
    trainer.fit(Net())
    trainer.save_checkpoint(step_path)
    with pytest.raises(libckpt.MismatchError):
        make_trainer(make_strategy("ddp")).fit(Net(width=3), ckpt_path=step_path)
    with pytest.raises(libckpt.InvalidError, match="already exists"):
        libckpt.Manager(directory).save(1, {"step": 1})
    make_trainer(make_strategy("ddp")).fit(Net(), ckpt_path=step_path)
    libckpt.Manager(directory).save(1, {"step": 1}).result()


def test_only_successful_resume_lets_manager_overwrite_step(run_job, directory):
    run_job(resume_and_overwrite_step, 1, directory)
    assert libckpt.load(directory / "step-1") == {"step": 1}
