"""Compiled submodules and module versions under the strategies."""

import math

import pytest
import torch
from support.lightning_training import CompiledNet, Net, ShardedNet, fit_model
from torch import nn

import libckpt
import libckpt.lightning


class HookMixin:
    def on_load_checkpoint(self, checkpoint):
        assert list(checkpoint["state_dict"]) == list(self.state_dict())


class HookedNet(HookMixin, Net):
    pass


class HookedCompiledNet(HookMixin, CompiledNet):
    pass


@pytest.mark.parametrize("kind", ["ddp", "upstream"])
@pytest.mark.parametrize("saved_class", [Net, CompiledNet])
def test_resume_with_other_compilation_is_exact(run_job, directory, saved_class, kind):
    [(_, expected)] = run_job(fit_model, 1, directory, 1, kind, model=saved_class)
    for target_class in (Net, CompiledNet, HookedNet, HookedCompiledNet):
        [(actual, _)] = run_job(fit_model, 1, None, 2, "ddp", directory / "last.ckpt", target_class)
        assert actual == expected, target_class


def reverse_parameters(base_class):
    class ReversedNet(base_class):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(list(self.parameters())[::-1], self.hparams.lr)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    return ReversedNet


def resume_reversed(path, base_class):
    return fit_model(None, 2, "ddp", path, reverse_parameters(base_class))[0]


def fit_compiled(directory, keeps_wrapper_levels):
    if keeps_wrapper_levels:  # libckpt 0.1 saved keys with `_orig_mod`.
        libckpt.lightning._layouts.remove_wrapper_levels = lambda _, weights: (weights, None)
    return fit_model(directory, 1, model=CompiledNet)[1]


@pytest.mark.parametrize("keeps_wrapper_levels", [False, True])
def test_resume_compiled_run_matches_optimizer_state_by_name(
    run_job, directory, keeps_wrapper_levels
):
    expected = run_job(fit_compiled, 1, directory, keeps_wrapper_levels)
    for base_class in (Net, CompiledNet):
        assert run_job(resume_reversed, 1, directory / "last.ckpt", base_class) == expected


class RenamedNet(Net):
    """Its last layer has another name, which a load hook translates."""

    def __init__(self):
        super().__init__()
        self.net.add_module("head", self.net.pop(3))
        self.register_load_state_dict_pre_hook(self.rename_head)

    @staticmethod
    def rename_head(module, state_dict, *args):
        for name in ("weight", "bias"):
            if f"net.3.{name}" in state_dict:
                state_dict[f"net.head.{name}"] = state_dict.pop(f"net.3.{name}")


def test_resume_with_parameters_renamed_by_load_hook_is_exact(run_job, directory):
    [(_, expected)] = run_job(fit_model, 1, directory, 1)
    assert (
        run_job(fit_model, 1, None, 2, "ddp", directory / "last.ckpt", RenamedNet)[0][0] == expected
    )


class TiedNet(Net):
    def __init__(self):
        super().__init__()
        self.net[1].bias = self.net[0].bias


def test_resume_untied_weights_into_tied_module_is_rejected(run_job, try_run_job, directory):
    run_job(fit_model, 1, directory, 1)
    [outcome] = try_run_job(fit_model, 1, None, 2, "ddp", directory / "last.ckpt", TiedNet)
    assert "MismatchError" in outcome.error and "state_dict/net.1.bias" in outcome.error


def load_weights(cls, path):
    module = libckpt.lightning.load_from_checkpoint(cls, path)
    return [parameter.flatten().tolist() for parameter in module.parameters()]


def test_save_compiled_submodule_has_plain_keys(run_job, directory):
    [(_, expected), _] = run_job(fit_model, 2, directory, 1, model=CompiledNet)

    with libckpt.open(directory / "last.ckpt") as checkpoint:
        assert "state_dict/net.0.weight" in checkpoint
        assert not [name for name in checkpoint if "_orig_mod" in name]
    for cls in (Net, CompiledNet):
        assert run_job(load_weights, 1, cls, directory / "last.ckpt") == [
            [expected[i] for i in range(6)]
        ]


class Scale(nn.Module):
    """Version 1 stores the scale, and version 2 its logarithm."""

    def __init__(self, version):
        super().__init__()
        self._version = version
        self.register_buffer("scale", torch.tensor(4.0 if version == 1 else 0.0))

    def _load_from_state_dict(self, state_dict, prefix, local_metadata, *args):
        if local_metadata["version"] < self._version:
            state_dict[f"{prefix}scale"] = state_dict[f"{prefix}scale"].log()
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)


def make_versioned_class(kind, version, compiled=False, hooked=False):
    class VersionedNet(ShardedNet if kind == "model_parallel" else Net):
        def __init__(self):
            super().__init__()
            self.extra = torch.compile(Scale(version)) if compiled else Scale(version)

        def on_load_checkpoint(self, checkpoint):
            assert not hooked or "state_dict" in dict(checkpoint)

        def on_train_start(self):
            self.start_snapshot = self.extra.scale.item()

    return VersionedNet


def fit_version(directory, kind, version, resume=None, **options):
    model = make_versioned_class(kind, version, **options)
    return fit_model(directory, version, kind, resume, model)[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ddp", {}),
        ("ddp", {"hooked": True}),
        ("ddp", {"compiled": True}),
        ("ddp", {"compiled": True, "hooked": True}),
        ("model_parallel", {}),
        ("fsdp", {}),
    ],
    ids=str,
)
def test_resume_passes_saved_module_version(run_job, directory, kind, options):
    run_job(fit_version, 2, directory, kind, 1)
    scales = run_job(fit_version, 2, None, kind, 2, directory / "last.ckpt", **options)
    assert scales == pytest.approx([math.log(4)] * 2)


def load_scale(path):
    module = libckpt.lightning.load_from_checkpoint(make_versioned_class("ddp", 2), path)
    return module.extra.scale.item()


@pytest.mark.parametrize("kind", ["ddp", "upstream"])
def test_load_and_resume_from_compiled_run_pass_saved_module_version(run_job, directory, kind):
    run_job(fit_version, 1, directory, kind, 1, compiled=True)
    path = directory / "last.ckpt"
    scales = run_job(load_scale, 1, path) + run_job(fit_version, 1, None, "ddp", 2, path)
    assert scales == pytest.approx([math.log(4)] * 2)
