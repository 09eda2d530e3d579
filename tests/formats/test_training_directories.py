"""Directories in the layouts of Trainer and Accelerate, written here without those packages."""

import ctypes
import json
import math
import random

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.formats import assert_success, parse_json_output
from support.states import assert_same, flip_bit, take_snapshot
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import libckpt


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def make_optimizer(model):
    parameters = list(model.parameters())
    return torch.optim.AdamW([{"params": parameters[::2]}, {"params": parameters[1::2]}])


@pytest.fixture
def trained():
    model = make_model(0)
    optimizer = make_optimizer(model)
    model(torch.randn(3, 4)).square().sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.fixture
def trainer_directory(path, trained):
    """A checkpoint-N of two ranks."""
    model, optimizer = trained
    path.mkdir()
    safetensors.torch.save_file(model.state_dict(), path / "model.safetensors")
    torch.save(optimizer.state_dict(), path / "optimizer.pt")
    torch.save({"last_epoch": 1}, path / "scheduler.pt")
    torch.save({"scale": 8.0}, path / "scaler.pt")
    for rank in range(2):
        generator = torch.Generator().manual_seed(rank)
        rng = {"python": random.getstate(), "numpy": np.random.get_state()}
        torch.save({**rng, "cpu": generator.get_state()}, path / f"rng_state_{rank}.pth")
    history = [{"loss": math.nan, "grad_norm": -math.inf, "note": 'a "NaN" \\'}]
    (path / "trainer_state.json").write_text(json.dumps({"global_step": 1, "log_history": history}))
    (path / "config.json").write_text('{"limit": Infinity}')
    (path / "merges.txt").write_text("a b\n")
    return path


def assert_restores_state(directory, trained):
    model = make_model(1)
    optimizer = make_optimizer(model)
    libckpt.restore({"model": model, "optim": optimizer}, directory)
    assert_same(take_snapshot(model, optimizer), take_snapshot(*trained))


def assert_verify_reports(ckpt, directory, file_name):
    result = ckpt("verify", directory)
    assert result.returncode == 1, result.stdout + result.stderr
    assert file_name in result.stdout


def test_load_trainer_directory_has_all_entries(trainer_directory, trained, ckpt):
    state = libckpt.load(trainer_directory)
    assert list(state) == ["model", "optim", "sched", "rng", "scaler", "trainer_state"]
    assert_same(state["optim"], trained[1].state_dict())
    (record,) = state["trainer_state"]["log_history"]
    assert math.isnan(record.pop("loss"))
    assert record == {"grad_norm": -math.inf, "note": 'a "NaN" \\'}
    result = parse_json_output(ckpt("verify", trainer_directory, "--json"))
    assert result["files"] == len(list(trainer_directory.iterdir()))
    assert not result["checksums"]
    assert_restores_state(trainer_directory, trained)


@pytest.mark.parametrize("format", ["ckpt", "torch", "safetensors"])
def test_convert_trainer_directory_keeps_optimizer(
    format, trainer_directory, trained, ckpt, tmp_path
):
    assert_success(ckpt("convert", trainer_directory, tmp_path / "out", "--to", format))
    assert_success(ckpt("diff", trainer_directory, tmp_path / "out"))
    assert_restores_state(tmp_path / "out", trained)


def test_restore_module_or_state_dict_selects_weights(trainer_directory, trained):
    for make_target, options in [
        (lambda model: model, {}),
        (lambda model: model, {"select": "model"}),
        (lambda model: model, {"rename": {"model/": ""}, "strict": False}),
        (nn.Module.state_dict, {}),
    ]:
        model = make_model(1)
        libckpt.restore(make_target(model), trainer_directory, **options)
        assert_same(model.state_dict(), trained[0].state_dict())
    report = libckpt.restore(make_model(1), trainer_directory, exclude="1.bias")
    assert set(report.skipped) == {"1.bias"}


def restore_generator(directory):
    torch.manual_seed(99)
    libckpt.restore({"rng": libckpt.RNG()}, directory)
    return torch.initial_seed()


def test_restore_rng_gives_each_saved_rank_its_state(trainer_directory, ranks):
    assert ranks.run(restore_generator, 3, trainer_directory) == [0, 1, 99]


def test_truncated_optimizer_fails_only_what_needs_it(trainer_directory, trained, ckpt, tmp_path):
    file = trainer_directory / "optimizer.pt"
    file.write_bytes(file.read_bytes()[:-100])
    assert_verify_reports(ckpt, trainer_directory, file.name)
    output = tmp_path / "out.safetensors"
    for arguments in (["inspect"], ["convert", output], ["diff", trainer_directory]):
        result = ckpt(arguments[0], trainer_directory, *arguments[1:])
        assert result.returncode != 0
        assert file.name in result.stderr
    with pytest.raises(libckpt.DamagedError, match=file.name):
        assert_restores_state(trainer_directory, trained)
    with pytest.raises(libckpt.DamagedError, match=file.name):
        libckpt.load(trainer_directory)

    model = make_model(1)
    libckpt.restore(model, trainer_directory)
    assert_same(model.state_dict(), trained[0].state_dict())
    assert_success(ckpt("convert", trainer_directory, output, "--select", "model"))
    assert safetensors.torch.load_file(output).keys() == model.state_dict().keys()


@pytest.mark.parametrize(
    "file_name",
    [
        "model.safetensors",
        "scheduler.pt",
        "scaler.pt",
        "rng_state_1.pth",
        "trainer_state.json",
        "config.json",
    ],
)
def test_verify_reports_each_truncated_file(file_name, trainer_directory, ckpt):
    file = trainer_directory / file_name
    file.write_bytes(file.read_bytes()[:-5])
    assert_verify_reports(ckpt, trainer_directory, file_name)


@pytest.mark.parametrize(
    "file_name",
    ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth"],
)
def test_verify_reports_each_missing_file(file_name, trainer_directory, ckpt):
    (trainer_directory / file_name).unlink()
    assert_verify_reports(ckpt, trainer_directory, file_name)


def test_restore_positional_state_into_other_groups_raises(trainer_directory):
    model = make_model(1)
    first, first_bias, second, second_bias = model.parameters()
    for groups in (
        [[first, first_bias, second, second_bias]],
        [[second, first], [second_bias, first_bias]],
    ):
        optimizer = torch.optim.AdamW([{"params": group} for group in groups])
        with pytest.raises(libckpt.MismatchError, match="saved by position"):
            libckpt.restore({"model": model, "optim": optimizer}, trainer_directory)
        assert not optimizer.state


def test_load_optimizer_with_param_names_is_keyed_by_name(trainer_directory, trained):
    state_dict = trained[1].state_dict()
    for group, suffix in zip(state_dict["param_groups"], ("weight", "bias"), strict=True):
        group["param_names"] = [f"0.{suffix}", f"1.{suffix}"]
    torch.save(state_dict, trainer_directory / "optimizer.pt")
    assert_same(
        libckpt.load(trainer_directory)["optim"]["state"]["1.weight"], state_dict["state"][1]
    )
    assert_restores_state(trainer_directory, trained)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_restore_fsdp_sharded_state_dict_directories(path, trained, ckpt):
    model, optimizer = trained
    dcp.save({"model": model.state_dict()}, checkpoint_id=path / "pytorch_model_fsdp_0")
    named_state = get_optimizer_state_dict(model, optimizer)
    dcp.save({"optimizer": named_state}, checkpoint_id=path / "optimizer_0")
    torch.save(
        {"step": 3, "torch_manual_seed": torch.get_rng_state()}, path / "random_states_0.pkl"
    )
    assert list(libckpt.load(path)) == ["model", "optim", "rng", "step"]
    assert_restores_state(path, trained)
    (path / "optimizer_0" / ".metadata").unlink()
    assert_verify_reports(ckpt, path, ".metadata")


def test_load_fsdp_local_shards_raises(trainer_directory):
    (trainer_directory / "optimizer.pt").rename(trainer_directory / "optimizer_0_rank0.bin")
    with pytest.raises(libckpt.InvalidError, match=r"optimizer_0_rank0\.bin.*local shards"):
        libckpt.load(trainer_directory)


def test_load_published_model_with_trainer_files_stays_flat(path, trained):
    path.mkdir()
    safetensors.torch.save_file(trained[0].state_dict(), path / "model.safetensors")
    torch.save({}, path / "training_args.bin")
    (path / "trainer_state.json").write_text("{}")
    assert libckpt.load(path).keys() == trained[0].state_dict().keys()


class Digest(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


def compute_digest(data):
    """Returns XXH3-128 in hexadecimal, from the library that libckpt is built with."""
    hash_bytes = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    hash_bytes.restype = Digest
    digest = hash_bytes(data, ctypes.c_size_t(len(data)))
    return f"{digest.high:016x}{digest.low:016x}"


@pytest.fixture
def libckpt_directory(path, trained):
    """The layout of libckpt.transformers.Trainer."""
    model, optimizer = trained
    libckpt.save({"model": model, "optim": optimizer, "rng": libckpt.RNG()}, path / "full")
    state = libckpt.load(path / "full")
    libckpt.save({"optim": state["optim"], "rng": libckpt.RNG()}, path / "directory/training_state")
    directory = path / "directory"
    safetensors.torch.save_file(model.state_dict(), directory / "model.safetensors")
    (directory / "trainer_state.json").write_text('{"global_step": 1}')
    (directory / "merges.txt").write_text("a b\n")
    files = {}
    for file in filter(lambda entry: entry.is_file(), directory.iterdir()):
        data = file.read_bytes()
        blocks = [data[offset : offset + 64] for offset in range(0, len(data), 64)]
        files[file.name] = {
            "size": len(data),
            "digests": list(map(compute_digest, blocks)),
        }
    checksums = {"version": 1, "block_size": 64, "has_training_state": True, "files": files}
    (directory / "checksums.libckpt.json").write_text(json.dumps(checksums))
    return directory


def test_libckpt_layout_restores_and_checks_digests(libckpt_directory, trained, ckpt):
    assert list(libckpt.load(libckpt_directory)) == ["model", "optim", "rng", "trainer_state"]
    assert_restores_state(libckpt_directory, trained)
    assert parse_json_output(ckpt("verify", libckpt_directory, "--json"))["checksums"]
    for name in ("merges.txt", "model.safetensors"):
        file = libckpt_directory / name
        flip_bit(file, file.stat().st_size - 1)
        assert_verify_reports(ckpt, libckpt_directory, name)
    with pytest.raises(libckpt.DamagedError, match="digest"):
        libckpt.restore(make_model(1), libckpt_directory)


@pytest.mark.parametrize(
    "file_name", ["checksums.libckpt.json", "merges.txt", "training_state/manifest.libckpt"]
)
def test_verify_libckpt_layout_reports_missing_file(file_name, libckpt_directory, ckpt):
    (libckpt_directory / file_name).unlink()
    assert_verify_reports(ckpt, libckpt_directory, file_name)
