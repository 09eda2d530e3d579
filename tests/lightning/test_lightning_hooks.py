"""Hooks, upstream Lightning's files, `load_from_checkpoint`, and the Tuner."""

import copy
from argparse import Namespace
from collections import deque
from fractions import Fraction
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from support.lightning_training import (
    CompiledNet,
    Net,
    ShardedNet,
    fit_model,
    make_dataset,
    make_strategy,
    make_trainer,
    seed_run,
)
from torch import nn
from torch.utils.data import DataLoader

import libckpt
import libckpt.lightning as ckpt_lightning

PUBLIC_FILES = Path(__file__).parents[3] / "shared" / "public-files"


class CountingDataModule(pl.LightningDataModule):
    def __init__(self, batch_size=4):
        super().__init__()
        self.save_hyperparameters()
        self.batch_count = 0

    def train_dataloader(self):
        return DataLoader(make_dataset(), self.hparams.batch_size)

    def on_after_batch_transfer(self, batch, _):
        self.batch_count += 1 + self.trainer.global_rank
        return batch

    def state_dict(self):
        return {"seen": self.batch_count}

    def load_state_dict(self, state):
        self.batch_count = state["seen"]


class RankZeroCallback(pl.Callback):
    message = None

    def state_dict(self):
        return {"message": self.message} if self.message else {}

    def load_state_dict(self, state):
        self.message = state["message"]

    def on_train_batch_end(self, trainer, *_):
        self.message = "seen" if trainer.is_global_zero else None


class HookedNet(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["a/b"] = torch.arange(3)
        if self.trainer.is_global_zero:
            checkpoint["from rank 0"] = 7

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint["a/b"].tolist(), checkpoint["from rank 0"]


def fit_with_all_state(directory, resume):
    module, data, callback, early_stopping = (
        HookedNet(),
        CountingDataModule(),
        RankZeroCallback(),
        EarlyStopping("loss"),
    )
    scaler = torch.amp.GradScaler("cpu", growth_interval=1, init_scale=4)
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    callbacks = callback, early_stopping, ModelCheckpoint(directory, save_last=True)
    trainer = make_trainer(make_strategy("ddp"), *callbacks, max_epochs=1, plugins=[plugin])
    trainer.fit(module, data, ckpt_path=resume)
    state = data.batch_count, scaler.get_scale(), early_stopping.best_score.item()
    return state, callback.message, getattr(module, "loaded", None)


def test_resume_restores_hook_callback_data_and_precision_state(run_job, directory):
    expected = run_job(fit_with_all_state, 2, directory, None)
    after = run_job(fit_with_all_state, 2, directory, "last")
    assert [state[:2] for state, *_ in expected] == [(3, 32), (6, 32)]
    assert after == [(state, "seen", ([0, 1, 2], 7)) for state, *_ in expected]
    assert (
        ckpt_lightning.load_from_checkpoint(
            CountingDataModule, directory / "last.ckpt", batch_size=2
        ).batch_count
        == 3
    )


class RenamedNet(Net):
    """Names its layers `body`, where the checkpoints of `Net` have `net`."""

    def __init__(self):
        super().__init__()
        self._modules["body"] = self._modules.pop("net")
        self.__dict__["net"] = self.body

    def on_load_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {k.replace("net.", "body."): v for k, v in weights.items()}


class RenamedOnLoadNet(RenamedNet):
    on_load_checkpoint = Net.on_load_checkpoint

    def load_state_dict(self, weights, strict):
        super().load_state_dict({k.replace("net.", "body."): v for k, v in weights.items()}, strict)


class InspectingNet(Net):
    def on_load_checkpoint(self, checkpoint):
        for checkpoint_copy in (
            dict(checkpoint),
            checkpoint.copy(),
            copy.deepcopy(checkpoint),
            {**checkpoint},
        ):
            assert list(checkpoint_copy["optimizer_states"][0]["state"]) == list(range(6))


class RankZeroInspectingNet(Net):
    def on_load_checkpoint(self, checkpoint):
        assert not self.trainer.is_global_zero or "net.0.bias" in checkpoint.get("state_dict")


@pytest.mark.parametrize(
    ("saved_class", "model"),
    [
        (Net, RenamedNet),
        (Net, RenamedOnLoadNet),
        (Net, InspectingNet),
        (Net, RankZeroInspectingNet),
        (Net, CompiledNet),
        (CompiledNet, CompiledNet),
    ],
)
def test_resume_module_that_reads_or_edits_checkpoint_is_exact(
    run_job, directory, saved_class, model
):
    [(_, expected), _] = run_job(fit_model, 2, directory, 1, model=saved_class)
    results = run_job(fit_model, 2, None, 2, "ddp", directory / "last.ckpt", model)
    assert [start for start, _ in results] == [expected] * 2


class PartialNet(Net):
    def __init__(self):
        super().__init__()
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.0.bias"]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_resume_weights_dropped_by_hook_requires_non_strict_loading(
    run_job, try_run_job, directory, kind
):
    [(_, expected), _] = run_job(fit_model, 2, directory, 1, kind, model=PartialNet)
    [(start, _), _] = run_job(fit_model, 2, None, 2, kind, directory / "last.ckpt", PartialNet)
    assert {key for key in expected if start[key] != expected[key]} == {1}
    for outcome in try_run_job(fit_model, 2, None, 2, kind, directory / "last.ckpt", Net):
        assert "net.0.bias" in outcome.error


class ReorderedNet(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(list(self.parameters())[::-1], self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


def test_resume_reordered_parameters_matches_moments_by_name(run_job, directory):
    [(_, expected)] = run_job(fit_model, 1, directory, 1)
    assert (
        run_job(fit_model, 1, None, 2, "ddp", directory / "last.ckpt", ReorderedNet)[0][0]
        == expected
    )


class NoOptimizerNet(Net):
    def configure_optimizers(self):
        return None

    def on_train_start(self):
        self.start_snapshot = self.end_snapshot = self.global_step, self.current_epoch

    on_train_end = pl.LightningModule.on_train_end


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_resume_module_without_optimizer_restores_progress(run_job, directory, kind):
    run_job(fit_model, 2, directory, 1, kind, model=NoOptimizerNet)
    assert run_job(fit_model, 2, directory, 2, kind, "last", NoOptimizerNet)[0][0] == (3, 1)


@pytest.mark.parametrize(
    ("kind", "model"), [("ddp", CompiledNet), ("ddp", Net), ("model_parallel", Net), ("fsdp", Net)]
)
def test_resume_converted_checkpoint_in_upstream_lightning_is_exact(
    run_job, ckpt, directory, kind, model
):
    [(_, expected), _] = run_job(
        fit_model, 2, directory, 1, kind, model=model if kind == "ddp" else None
    )
    result = ckpt("convert", directory / "last.ckpt", directory / "upstream.ckpt")
    assert result.returncode == 0, result.stderr
    assert (
        run_job(fit_model, 1, None, 2, "upstream", directory / "upstream.ckpt", model)[0][0]
        == expected
    )
    assert (
        run_job(fit_model, 2, None, 2, "ddp", directory / "upstream.ckpt", model)[1][0] == expected
    )


def fit_upstream_sharded(directory):
    module = ShardedNet()
    checkpoint_callback = ModelCheckpoint(directory)
    make_trainer(ModelParallelStrategy(2, 1), checkpoint_callback, max_epochs=1).fit(module)
    return module.end_snapshot


def test_resume_from_upstream_sharded_directory_is_exact(run_job, directory):
    [expected, _] = run_job(fit_upstream_sharded, 2, directory)
    resumed = run_job(fit_model, 2, None, 2, "model_parallel", directory / "epoch=0-step=3.ckpt")
    assert resumed[0][0] == expected


@pytest.mark.parametrize("kind", ["ddp", "model_parallel", "upstream"])
def test_load_from_checkpoint_applies_overrides_and_device_map(run_job, directory, kind):
    [(_, expected), _] = run_job(fit_model, 2, directory, 1, kind)
    module = ckpt_lightning.load_from_checkpoint(Net, directory / "last.ckpt", lr=0.5)
    assert dict(module.hparams) == {"width": 10, "lr": 0.5}
    for i, parameter in enumerate(module.parameters()):
        assert parameter.flatten().tolist() == expected[i]
    device_map = {"state_dict/net.1.*": "meta", "*": "cpu"}
    module = ckpt_lightning.load_from_checkpoint(Net, directory / "last.ckpt", device_map)
    assert {k.split(".")[1] for k, v in module.state_dict().items() if v.is_meta} == {"1"}


class LoadableNet(Net):
    load_from_checkpoint = classmethod(ckpt_lightning.load_from_checkpoint)


def test_load_from_checkpoint_as_classmethod_returns_subclass(run_job, directory):
    [(_, expected)] = run_job(fit_model, 1, directory, 1)
    with pytest.raises(IsADirectoryError):
        Net.load_from_checkpoint(directory / "last.ckpt")
    module = LoadableNet.load_from_checkpoint(
        checkpoint_path=directory / "last.ckpt", map_location="cpu", lr=0.5
    )
    assert type(module) is LoadableNet and module.hparams.lr == 0.5
    assert module.net[0].weight.flatten().tolist() == expected[0]


class FractionNet(Net):
    def __init__(self, share=Fraction(1, 3)):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.parametrize("kind", ["ddp", "upstream"])
def test_pickled_hyperparameter_requires_allow_only_when_used(run_job, directory, kind):
    run_job(fit_model, 1, directory, 1, kind, model=FractionNet)
    path = directory / "last.ckpt"
    run_job(fit_model, 1, None, 2, "ddp", path, Net)
    with pytest.raises(libckpt.MismatchError, match=r"hyper_parameters/share.*fractions\.Fraction"):
        ckpt_lightning.load_from_checkpoint(FractionNet, path)
    for options in {"allow": [Fraction]}, {"weights_only": False}, {"share": Fraction(1, 3)}:
        assert (
            ckpt_lightning.load_from_checkpoint(FractionNet, path, **options).hparams.share * 3 == 1
        )


@pytest.mark.parametrize(
    "wrap",
    [lambda v: Namespace(share=v), lambda v: deque([v]), lambda v: {v}, lambda v: {v: 1}],
    ids=["namespace", "deque", "set", "key"],
)
def test_load_from_checkpoint_nested_disallowed_object_raises(tmp_path, wrap):
    share = wrap(Fraction(1, 3))
    libckpt.save({"state_dict": Net().state_dict(), "hyper_parameters": {"share": share}}, tmp_path)
    with pytest.raises(libckpt.MismatchError, match=r"hyper_parameters/share.*fractions\.Fraction"):
        ckpt_lightning.load_from_checkpoint(FractionNet, tmp_path)
    assert (
        ckpt_lightning.load_from_checkpoint(FractionNet, tmp_path, allow=Fraction).hparams.share
        == share
    )


class ComposedNet(Net):
    def __init__(self, body=None, losses=None):
        super().__init__()
        self.net = self.net if body is None else body
        self.hparams.update(body=self.net, losses=losses or {"main": [nn.HuberLoss(delta=3)]})

    def on_save_checkpoint(self, checkpoint):
        checkpoint["activation"] = nn.LeakyReLU(0.25)

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["activation"].negative_slope == 0.25


def test_modules_in_hyperparameters_and_hook_entries_load_as_modules(run_job, ckpt, directory):
    [(_, expected), _] = run_job(fit_model, 2, directory, 1, model=ComposedNet)
    path, allow = directory / "last.ckpt", {"allow": [nn.LeakyReLU]}
    assert (
        run_job(fit_model, 1, None, 2, "ddp", path, ComposedNet, strategy=allow)[0][0] == expected
    )
    with pytest.raises(libckpt.MismatchError, match="hyper_parameters/body"):
        ckpt_lightning.load_from_checkpoint(ComposedNet, path, **allow)
    result = ckpt("convert", path, directory / "upstream.ckpt")
    assert result.returncode == 0, result.stderr
    for module in (
        ckpt_lightning.load_from_checkpoint(ComposedNet, path, weights_only=False),
        ComposedNet.load_from_checkpoint(directory / "upstream.ckpt", weights_only=False),
    ):
        assert module.hparams.losses["main"][0].delta == 3
        assert module.net[0].weight.flatten().tolist() == expected[0]


def test_invalid_arguments_raise_descriptive_errors(tmp_path):
    libckpt.save({"model": nn.Linear(2, 2)}, tmp_path / "plain")
    with pytest.raises(libckpt.InvalidError, match="not a Lightning checkpoint"):
        ckpt_lightning.load_from_checkpoint(Net, tmp_path / "plain")
    with pytest.raises(libckpt.NotFoundError):
        ckpt_lightning.load_from_checkpoint(Net, tmp_path / "absent")
    with pytest.raises(libckpt.InvalidError, match="not a LightningModule"):
        ckpt_lightning.load_from_checkpoint(nn.Linear, tmp_path / "plain")
    with pytest.raises(libckpt.DeviceError, match="root device"):
        ckpt_lightning.load_from_checkpoint(Net, tmp_path / "plain", "local")
    with pytest.raises(libckpt.InvalidError, match="use_orig_params"):
        ckpt_lightning.FSDPStrategy(use_orig_params=False)


class WeightCollector(pl.LightningModule):
    def __init__(self, **_):
        super().__init__()

    def load_state_dict(self, weights, strict):
        self.weights = weights


@pytest.mark.parametrize("tool", ["PINA", "torchLoom"])
def test_load_from_checkpoint_of_old_lightning_release_returns_weights(tool):
    if not PUBLIC_FILES.exists():
        pytest.skip("needs the sample checkpoints in shared/public-files")
    [path] = (PUBLIC_FILES / tool).glob("*.ckpt")
    expected = torch.load(path, "cpu", weights_only=True)["state_dict"]
    torch.testing.assert_close(
        ckpt_lightning.load_from_checkpoint(WeightCollector, path).weights, expected
    )


def run_tuner(directory, background):
    seed_run()
    module = Net()
    expected = copy.deepcopy(module.state_dict())
    trainer = make_trainer(
        make_strategy("ddp", background=background), default_root_dir=directory, max_epochs=1
    )
    Tuner(trainer).lr_find(module, num_training=20, early_stop_threshold=None)
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
    trainer.fit(module)
    return trainer.global_step


@pytest.mark.parametrize("background", [False, True])
def test_tuner_restores_weights_and_removes_its_checkpoint(run_job, tmp_path, background):
    assert run_job(run_tuner, 1, tmp_path, background) == [6]
    assert not list(tmp_path.iterdir())
