"""Every format carries a state dict's `_metadata`, from which a module upgrades old entries."""

import json
import math

import pytest
import torch
from support.formats import FORMATS, assert_success
from torch import nn

import libckpt


class Scale(nn.Module):
    """Version 1 stores the scale, and version 2 its logarithm."""

    def __init__(self, version, value=0.0):
        super().__init__()
        self._version = version
        self.scale = nn.Parameter(torch.tensor(value))

    def _load_from_state_dict(self, state_dict, prefix, local_metadata, *args):
        if local_metadata["version"] < self._version:
            state_dict[f"{prefix}scale"] = state_dict[f"{prefix}scale"].log()
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)


def make_saved_model():
    return nn.ModuleDict({"old": Scale(1, 4.0), "new": Scale(2, 4.0)})


def read_scales(path, call):
    model = nn.ModuleDict({"old": Scale(2), "new": Scale(2)})
    if call == "restore":
        libckpt.restore(model, path)
    else:
        model.load_state_dict(libckpt.load(path))
    return [model["old"].scale.item(), model["new"].scale.item()]


EXPECTED_SCALES = pytest.approx([math.log(4), 4])


@pytest.mark.parametrize("call", ["load", "restore"])
@pytest.mark.parametrize("format", FORMATS)
def test_save_in_any_format_keeps_module_versions(path, format, call):
    libckpt.save(make_saved_model(), path, format=format)
    assert read_scales(path, call) == EXPECTED_SCALES


@pytest.mark.parametrize("call", ["load", "restore"])
@pytest.mark.parametrize(
    "options",
    [*([f"--to={f}"] for f in FORMATS), ["--to=safetensors", "--max-shard-size=4"]],
    ids=str,
)
def test_convert_with_select_and_rename_keeps_module_versions(ckpt, tmp_path, path, options, call):
    torch.save({"model": nn.ModuleDict({"net": make_saved_model()}).state_dict()}, path)
    output = tmp_path / "output"
    assert_success(ckpt("convert", path, output, "--select=model", "--rename=net.=", *options))
    assert read_scales(output, call) == EXPECTED_SCALES


@pytest.mark.parametrize("call", ["load", "restore"])
def test_index_of_torch_shards_keeps_module_versions(tmp_path, call):
    weight_map = {}
    for name, module in make_saved_model().items():
        torch.save(module.state_dict(prefix=f"{name}."), tmp_path / f"{name}.bin")
        weight_map[f"{name}.scale"] = f"{name}.bin"
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert read_scales(tmp_path, call) == EXPECTED_SCALES
