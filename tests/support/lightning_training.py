"""A small LightningModule with dropout, batch norm and a scheduler, and functions that train it."""

import os

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset

import libckpt.lightning as ckpt_lightning

QUIET_OPTIONS = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def make_dataset():
    values = torch.randn(24, 9, generator=torch.Generator().manual_seed(1))
    return TensorDataset(values[:, :8], values[:, 8:])


class Net(pl.LightningModule):
    def __init__(self, width=10, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1)
        )

    def training_step(self, batch, _):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def train_dataloader(self):
        return DataLoader(make_dataset(), 4, shuffle=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    def on_train_start(self):
        self.start_snapshot = take_snapshot(self.trainer)

    def on_train_end(self):
        self.end_snapshot = take_snapshot(self.trainer)


class ValidatedNet(Net):
    def validation_step(self, batch, _):
        self.log("val", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def val_dataloader(self):
        return DataLoader(make_dataset(), 6)


class CompiledNet(Net):
    """Has torch.compile's wrapper, but skips tracing, which takes seconds."""

    def __init__(self):
        super().__init__()
        self.net = torch.compile(self.net, backend="eager")
        self.net.forward = self.net._orig_mod.forward


class ShardedNet(Net):
    def configure_model(self):
        if not isinstance(self.net[0].weight, DTensor):
            for layer in (self.net[0], self.net):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class CpuFSDPStrategy(ckpt_lightning.FSDPStrategy):
    """Passes the CPU device to FSDP, where Lightning would pass a GPU index."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy({nn.Linear}),
            device_id=self.root_device,
            use_orig_params=True,
        )


def _gather_tensor(tensor, is_flat):
    if isinstance(tensor, DTensor):
        return tensor.full_tensor().detach().flatten()
    if is_flat:
        shards = [None] * dist.get_world_size()
        dist.all_gather_object(shards, tensor.detach().clone().flatten())
        return torch.cat(shards)
    return tensor.detach().flatten()


def take_snapshot(trainer):
    """Returns the unsharded parameters and moments as lists, which are equal under any layout."""
    is_flat = isinstance(trainer.model, FullyShardedDataParallel)
    optimizer = trainer.optimizers[0]
    values = {"step": trainer.global_step, "lr": optimizer.param_groups[0]["lr"]}
    for i, parameter in enumerate(trainer.lightning_module.parameters()):
        values[i] = _gather_tensor(parameter, is_flat).tolist()
        for name in ("exp_avg", "exp_avg_sq"):
            moment = optimizer.state.get(parameter, {}).get(name, torch.empty(0))
            values[i, name] = _gather_tensor(moment, is_flat).tolist()
    return values


def get_world_size():
    return int(os.environ.get("SLURM_NTASKS") or os.environ.get("WORLD_SIZE", 1))


def make_strategy(kind, **options):
    """`kind` is "ddp", "fsdp", "model_parallel", or "upstream" for Lightning's own strategy."""
    if kind == "upstream":
        return "auto" if get_world_size() == 1 else "ddp"
    if kind == "model_parallel":
        return ckpt_lightning.ModelParallelStrategy(get_world_size(), 1, **options)
    if kind == "fsdp":
        return CpuFSDPStrategy(**options)
    return (
        ckpt_lightning.DDPStrategy if get_world_size() > 1 else ckpt_lightning.SingleDeviceStrategy
    )(**options)


def make_trainer(strategy, *callbacks, **options):
    defaults = {"accelerator": "cpu", "devices": get_world_size(), "max_epochs": 2, **QUIET_OPTIONS}
    has_checkpoint_callback = any(isinstance(callback, Checkpoint) for callback in callbacks)
    return pl.Trainer(
        strategy=strategy,
        callbacks=list(callbacks),
        enable_checkpointing=has_checkpoint_callback,
        **defaults | options,
    )


def seed_run(resume=None):
    """Seeds a resumed run with different weights. Lightning's samplers use the global seed."""
    pl.seed_everything(0)
    torch.manual_seed(99 if resume else 0)


def fit_model(
    directory,
    epoch_count,
    kind="ddp",
    resume=None,
    model=None,
    checkpoint_options=(),
    strategy=(),
    **options,
):
    """Trains up to `epoch_count` epochs, and returns the snapshots at the start and the end."""
    seed_run(resume)
    module = (model or (ShardedNet if kind == "model_parallel" else Net))()
    callbacks = (
        [ModelCheckpoint(directory, **{"save_last": True} | dict(checkpoint_options))]
        if directory
        else []
    )
    trainer = make_trainer(
        make_strategy(kind, **dict(strategy)), *callbacks, max_epochs=epoch_count, **options
    )
    trainer.fit(module, ckpt_path=resume)
    return module.start_snapshot, module.end_snapshot
