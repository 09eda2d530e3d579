"""Per-rank buffers: other programs read rank 0's, and a restore gives each rank its own."""

import h5py
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from support.formats import FORMATS, assert_exit_status, assert_success
from support.states import assert_same
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import libckpt


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def make_trained_model():
    model = DistributedDataParallel(make_model())
    torch.manual_seed(dist.get_rank())
    model(torch.randn(8, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def save_trained_model(path, as_state_dict=False):
    model = make_trained_model()
    libckpt.save({"model": model.module.state_dict() if as_state_dict else model}, path)
    return model.module.state_dict()


def read_with_reference_library(path, format):
    if format == "safetensors":
        return safetensors.torch.load_file(path)
    if format == "torch":
        return torch.load(path)
    with h5py.File(path) as file:
        return {name: torch.as_tensor(dataset[()]) for name, dataset in file.items()}


def assert_loads_strictly(state_dict, expected):
    model = make_model(seed=1)
    model.load_state_dict(state_dict, strict=True)
    assert_same(model.state_dict(), expected)


def restore_model(path):
    model = make_model(seed=1)
    libckpt.restore(model, path)
    return model.state_dict()


@pytest.mark.parametrize("as_state_dict", [False, True])
@pytest.mark.parametrize("format", ["safetensors", "hdf5", "torch"])
def test_convert_ddp_buffers_exports_first_ranks(
    ranks, ckpt, tmp_path, path, format, as_state_dict
):
    expected = ranks.run(save_trained_model, 3, path, as_state_dict)
    assert not torch.equal(expected[0]["1.running_mean"], expected[1]["1.running_mean"])
    output = tmp_path / "output"
    assert_success(ckpt("convert", path, output, "--select", "model", "--to", format))

    assert_loads_strictly(read_with_reference_library(output, format), expected[0])
    assert_same(ranks.run(restore_model, 3, output), expected)
    assert_success(ckpt("verify", output))


def save_trained_model_as(path, format):
    model = make_trained_model()
    libckpt.save(model, path, format=format)
    return model.module.state_dict()


@pytest.mark.parametrize("format", FORMATS)
def test_save_ddp_buffers_in_any_format_restores_each_ranks(ranks, path, format):
    expected = ranks.run(save_trained_model_as, 2, path, format)

    assert_same(ranks.run(restore_model, 2, path), expected)
    assert_same(restore_model(path), expected[0])
    if format in ("safetensors", "hdf5", "torch"):
        assert_loads_strictly(read_with_reference_library(path, format), expected[0])


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_load_ddp_buffers_gives_first_ranks(ranks, path, as_state_dict):
    expected = ranks.run(save_trained_model, 2, path, as_state_dict)

    assert_loads_strictly(libckpt.load(path)["model"], expected[0])
    with libckpt.open(path) as checkpoint:
        means = libckpt.ByRank(state_dict["1.running_mean"] for state_dict in expected)
        assert_same(checkpoint["model/1.running_mean"], means)


def test_convert_ddp_buffers_moved_out_of_module_exports_first_ranks(ranks, ckpt, tmp_path, path):
    expected = ranks.run(save_trained_model, 2, path)
    output = tmp_path / "model.safetensors"
    assert_success(ckpt("convert", path, output, "--rename", "model/=", "--dtype", "fp64"))
    assert_loads_strictly(safetensors.torch.load_file(output), expected[0])


def save_large_buffer(path):
    model = nn.Module()
    model.register_buffer("queue", torch.full((33 << 20,), dist.get_rank(), dtype=torch.uint8))
    libckpt.save(model, path)


def test_convert_buffers_beyond_metadata_limit_needs_ranks_option(ranks, ckpt, tmp_path, path):
    ranks.run(save_large_buffer, 2, path)
    output = tmp_path / "model.safetensors"
    assert_exit_status(ckpt("convert", path, output), 2, '"queue"', "--ranks 1")
    assert_success(ckpt("convert", path, output, "--ranks", "1"))
    assert_same(
        safetensors.torch.load_file(output), {"queue": torch.zeros(33 << 20, dtype=torch.uint8)}
    )
