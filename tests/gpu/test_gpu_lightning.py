"""Lightning on GPUs: the contexts of each process, and the device of resumed optimizer state.

Training collectives go through Gloo on the CPU, and the DDP wrapper is omitted, because neither
NCCL nor DDP's kernels run on simulated GPUs.
"""

import itertools
import os
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from support.gpus import (
    CPU,
    USE_REAL_GPUS,
    assert_opened,
    assert_trained,
    get_generator_states,
    get_gpu,
    is_cuda_initialized,
    log_real_contexts,
    make_initial_state,
    make_trained_state,
    make_values,
    seed_generators,
)
from support.lightning_launcher import run_job, try_run_job
from torch.utils.data import DataLoader

import libckpt
import libckpt.lightning as ckpt_lightning


def _stage_on_cpu(collective):
    def run_staged(tensor, *args, **kwargs):
        copy = tensor.cpu()
        collective(copy, *args, **kwargs)
        tensor.copy_(copy)

    return run_staged


class CpuCollectivesMixin:
    def __init__(self, **options):
        super().__init__(process_group_backend="gloo", **options)

    def setup_distributed(self):
        dist.broadcast, dist.all_reduce = (
            _stage_on_cpu(dist.broadcast),
            _stage_on_cpu(dist.all_reduce),
        )
        super().setup_distributed()

    def configure_ddp(self):
        pass

    def reduce_boolean_decision(self, decision, all=True):
        dist.all_reduce(count := torch.tensor(int(decision)))
        return bool(count == self.world_size if all else count)


class CkptStrategy(CpuCollectivesMixin, ckpt_lightning.DDPStrategy):
    pass


class UpstreamStrategy(CpuCollectivesMixin, DDPStrategy):
    pass


class Module(pl.LightningModule):
    """Each step assigns the values of `make_trained_state`, which it checks after a resume."""

    def __init__(self, fused=None):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.model = make_initial_state(CPU)["model"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=self.hparams.fused)

    def train_dataloader(self):
        return DataLoader(make_values(4, 2), 2, pin_memory=True)

    def on_train_epoch_start(self):
        if self.trainer.ckpt_path:
            assert_trained({"model": self.model, "optim": self.trainer.optimizers[0]}, self.device)
            if not isinstance(self.trainer.strategy, UpstreamStrategy):
                assert get_generator_states(self.device) == self.reseed_generators()

    def training_step(self, batch):
        assert batch.device == self.device == self.trainer.strategy.root_device
        trained_state = make_trained_state(self.device, fused=self.hparams.fused)
        self.model.load_state_dict(trained_state["model"].state_dict())
        for parameter, trained_parameter in zip(
            self.parameters(), trained_state["model"].parameters(), strict=True
        ):
            self.trainer.optimizers[0].state[parameter] = trained_state["optim"].state[
                trained_parameter
            ]
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()

    def reseed_generators(self):
        seed_generators(self.device, 7 + self.global_rank)
        return get_generator_states(self.device)

    def on_train_epoch_end(self):
        self.reseed_generators()

    def on_fit_end(self):
        if USE_REAL_GPUS:
            log_real_contexts()
        if not isinstance(self.trainer.strategy, UpstreamStrategy):
            assert_opened(self.trainer.strategy.root_device)


def fit_model(directory, strategy, devices, epoch_count=1, module=None, **options):
    trainer = pl.Trainer(
        strategy=strategy(**options),
        accelerator="cuda",
        devices=devices,
        max_epochs=epoch_count,
        callbacks=[ModelCheckpoint(directory, filename="last", enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module or Module(), ckpt_path="last" if epoch_count > 1 else None)
    assert (trainer.ckpt_path is not None) == (epoch_count > 1) or "start_method" in options


def read_context_log():
    """Returns the physical GPUs that each process of the job has opened, as sorted lists."""
    opened = {}
    for pid, index in map(
        str.split, Path(os.environ["SIMGPU_CONTEXT_LOG"]).read_text().splitlines()
    ):
        opened.setdefault(pid, set()).add(int(index))
    return sorted(map(sorted, opened.values()))


def clear_context_log():
    Path(os.environ["SIMGPU_CONTEXT_LOG"]).write_text("")


def load_then_fit(directory, load, strategy):
    module = load(directory / "last.ckpt")
    if strategy is CkptStrategy:
        assert not is_cuda_initialized()
    fit_model(directory / "next", strategy, 2, module=module)


def load_with_libckpt(path):
    return ckpt_lightning.load_from_checkpoint(Module, path)


@pytest.mark.gpu_job(min_gpu_count=2, exclusive=True)
def test_load_gpu_0_file_on_exclusive_gpus_opens_only_local_gpu(path):
    run_job(fit_model, 1, path, UpstreamStrategy, [0])
    with libckpt.open(path / "last.ckpt") as checkpoint:
        assert checkpoint.info("state_dict/model.head.bias").device == get_gpu(0)

    options = {"launcher": "slurm", "env": {"LIBCKPT_PREFLIGHT_TIMEOUT": 20}}
    call = path, Module.load_from_checkpoint, UpstreamStrategy
    outcomes = try_run_job(load_then_fit, 2, *call, **options, kill_on_first_exit=True)
    assert any("busy or unavailable" in outcome.error for outcome in outcomes)

    clear_context_log()
    run_job(load_then_fit, 2, path, load_with_libckpt, CkptStrategy, **options)
    assert read_context_log() == [[0], [1]]


@pytest.mark.gpu_job(min_gpu_count=3)
def test_resume_swapped_devices_puts_moments_on_parameter_gpu(path):
    run_job(fit_model, 2, path, CkptStrategy, [0, 2], background=True)
    run_job(fit_model, 2, path, CkptStrategy, [2, 0], 2)
    assert libckpt.load(path / "last.ckpt")["epoch"] == 1
    assert read_context_log() == [[0], [0], [2], [2]]


@pytest.mark.gpu_job(min_gpu_count=3)
def test_resume_spawned_ranks_swapped_devices_puts_moments_on_parameter_gpu(path):
    run_job(
        fit_model, 1, path, CkptStrategy, [0, 2], start_method="fork"
    )  # Same launcher as "spawn".
    run_job(fit_model, 1, path, CkptStrategy, [2, 0], 2, start_method="spawn")
    assert libckpt.load(path / "last.ckpt")["epoch"] == 1
    assert read_context_log() == [[0], [0], [2], [2]]


@pytest.mark.gpu_job(min_gpu_count=4, broken_gpu=0)
def test_fit_on_gpu_3_never_opens_broken_gpu_0(path):
    run_job(fit_model, 1, path, ckpt_lightning.SingleDeviceStrategy, [3])
    run_job(fit_model, 1, path, ckpt_lightning.SingleDeviceStrategy, [3], 2, background=True)
    run_job(fit_model, 1, path, CkptStrategy, [3], 3)
    run_job(fit_model, 1, path, CkptStrategy, [3], 4, start_method="spawn")
    assert libckpt.load(path / "last.ckpt")["epoch"] == 3
    assert read_context_log() == [[3]] * 4


def fit_fused(directory, strategy, epoch_count, fused):
    module = Module(fused)
    if (
        epoch_count > 1 and (directory / "last.ckpt").is_file()
    ):  # An upstream file has no RNG state.
        module.reseed_generators = lambda: get_generator_states(module.device)
    fit_model(directory, strategy, [0], epoch_count, module)


@pytest.mark.gpu_job
def test_resume_step_counters_stay_on_cpu_unless_fused(path):
    for first_strategy, fused in itertools.product(
        (UpstreamStrategy, ckpt_lightning.SingleDeviceStrategy), (None, True)
    ):
        directory = path / f"{first_strategy.__name__}-{fused}"
        run_job(fit_fused, 1, directory, first_strategy, 1, fused)
        run_job(fit_fused, 1, directory, ckpt_lightning.SingleDeviceStrategy, 2, fused)
    assert read_context_log() == [[0]] * 8


def load_with_maps(directory):
    assert (
        ckpt_lightning.load_from_checkpoint(Module, directory).device == CPU
        and not is_cuda_initialized()
    )
    split = ckpt_lightning.load_from_checkpoint(
        Module, directory, {"state_dict/model.head*": "cuda:1"}
    )
    assert split.model["head"].bias.device == get_gpu(1)
    assert split.model["embed"].weight.device == CPU
    assert ckpt_lightning.load_from_checkpoint(
        Module, directory, {"cuda:0": "cuda:1"}
    ).device == get_gpu(1)
    fit_model(directory.parent / "next", ckpt_lightning.SingleDeviceStrategy, [1])
    assert ckpt_lightning.load_from_checkpoint(Module, directory, "local").device == get_gpu(1)
    assert_opened(get_gpu(1))


@pytest.mark.gpu_job(min_gpu_count=2)
def test_load_from_checkpoint_opens_only_mapped_gpu(path):
    run_job(fit_model, 1, path, ckpt_lightning.SingleDeviceStrategy, [0])
    run_job(load_with_maps, 1, path / "last.ckpt")
