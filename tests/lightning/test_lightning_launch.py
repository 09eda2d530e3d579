"""Launch checks, and support for both `lightning.pytorch` and `pytorch_lightning`."""

import importlib
import pickle
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch
from support.lightning_training import QUIET_OPTIONS, Net, fit_model, make_dataset, make_trainer
from torch.utils.data import DataLoader

import libckpt
import libckpt.lightning as ckpt_lightning

STRATEGIES = [
    ckpt_lightning.DDPStrategy,
    ckpt_lightning.FSDPStrategy,
    ckpt_lightning.ModelParallelStrategy,
]


def fit_expecting_launch_error(strategy, options):
    with pytest.raises(libckpt.LaunchError) as caught:
        make_trainer(strategy(), **options).fit(Net())
    return str(caught.value)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("options", [{"devices": 4}, {"devices": 16, "num_nodes": 2}], ids=str)
def test_fit_task_count_mismatch_raises_without_waiting(run_job, strategy, options):
    absent_ranks = range(1, 16)
    [message] = run_job(
        fit_expecting_launch_error,
        16,
        strategy,
        options,
        launcher="slurm",
        absent_ranks=absent_ranks,
    )
    assert "SLURM_" in message and ("16" in message if len(options) == 1 else "2 nodes" in message)


def test_fit_missing_rank_error_names_rank(try_run_job):
    for outcome in try_run_job(
        fit_model, 3, None, 1, absent_ranks=[1], env={"LIBCKPT_PREFLIGHT_TIMEOUT": 1}
    ):
        assert "LaunchError" in outcome.error and "rank 1" in outcome.error


def test_fit_with_30_day_timeout_succeeds(run_job):
    first, second = run_job(fit_model, 2, None, 1, strategy={"timeout": timedelta(days=30)})
    assert first[1] == second[1] and first[1]["step"] == 3


def stall_first_collective():
    torch.distributed.all_reduce = lambda *_: threading.Event().wait()
    with pytest.raises(libckpt.LaunchError) as caught:
        fit_model(None, 1)
    return str(caught.value)


def test_fit_stalled_first_collective_raises_launch_error(run_job):
    for message in run_job(stall_first_collective, 2, env={"LIBCKPT_PREFLIGHT_TIMEOUT": 2}):
        assert "first collective" in message


class CustomStrategy(ckpt_lightning.DDPStrategy):
    def __init__(self, label, **options):
        super().__init__(**options)
        self.label = label


def fit_with_each_package(directory):
    packages = [importlib.import_module(n) for n in ("pytorch_lightning", "lightning.pytorch")]
    for epoch_count, package in enumerate(packages, 1):

        class Module(package.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 1)

            def training_step(self, batch):
                return self.layer(batch[0]).sum()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        for strategy in (*STRATEGIES, ckpt_lightning.SingleDeviceStrategy):
            bound_strategy = package.Trainer(
                strategy=strategy(), accelerator="cpu", **QUIET_OPTIONS
            ).strategy
            assert type(bound_strategy).__bases__ == (
                strategy,
                getattr(package.strategies, strategy.__name__),
            )
            assert type(pickle.loads(pickle.dumps(bound_strategy))) is type(bound_strategy)
        checkpoint_callback = package.callbacks.ModelCheckpoint(directory, save_last=True)
        strategy = CustomStrategy("custom", background=True, find_unused_parameters=True)
        options = {"accelerator": "cpu", "devices": 1, "max_epochs": epoch_count, **QUIET_OPTIONS}
        trainer = package.Trainer(strategy=strategy, callbacks=[checkpoint_callback], **options)
        trainer.fit(module := Module(), DataLoader(make_dataset(), 4), ckpt_path="last")
        assert strategy.label == "custom" and strategy._ddp_kwargs == {
            "find_unused_parameters": True
        }
        assert trainer.optimizers[0].state[module.layer.bias]["step"] == 6 * epoch_count
        assert (trainer.ckpt_path is None) == (epoch_count == 1)
        loaded = ckpt_lightning.load_from_checkpoint(Module, directory / "last.ckpt", "local")
        assert torch.equal(loaded.layer.bias, module.layer.bias)


def test_trainer_of_either_package_accepts_strategies_and_subclasses(run_job, directory):
    pytest.importorskip("pytorch_lightning")
    run_job(fit_with_each_package, 1, directory)


def test_import_does_not_import_lightning():
    code = "import sys, libckpt.lightning; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in modules and not {"lightning", "pytorch_lightning"} & set(modules)
