"""What a write may replace, what it reports, and which modes it keeps."""

import json
import os
import stat
from pathlib import Path

import h5py
import pytest
import safetensors.torch
import torch
from support.states import assert_same

import libckpt

STATE = {"a": torch.arange(512.0), "b": torch.ones(512)}
SHARDED = ("--to", "safetensors", "--max-shard-size", "3kB")


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def source(tmp_path):
    libckpt.save(STATE, tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("format", ["ckpt", "torch", "safetensors", "dcp", "hdf5"])
@pytest.mark.parametrize("name", ["tuned.safetensors", "pytorch_model.bin"])
def test_save_to_directory_with_user_model_is_rejected(path, format, name):
    path.mkdir()
    (torch.save if name.endswith(".bin") else safetensors.torch.save_file)(STATE, path / name)
    files = read_files(path)
    with pytest.raises(libckpt.InvalidError, match=name):
        libckpt.save(STATE, path, format=format)
    assert read_files(path) == files


@pytest.mark.parametrize("format", ["ckpt", "torch", "safetensors", "dcp"])
def test_save_over_data_set_is_rejected_and_forced_conversion_replaces_it(
    tmp_path, source, ckpt, format
):
    images = tmp_path / "images.h5"
    with h5py.File(images, "w") as file:
        file["images"] = [1, 2, 3]
    contents = images.read_bytes()
    with pytest.raises(libckpt.InvalidError, match="hdf5"):
        libckpt.save(STATE, images, format=format)
    assert images.read_bytes() == contents
    assert (
        f'replaced "{images}"' in ckpt("convert", source, images, "--to", format, "--force").stdout
    )
    assert_same(libckpt.load(images), STATE)


def test_save_over_other_format_logs_deleted_files(path, caplog):
    libckpt.save(STATE, path, format="dcp")
    names = os.listdir(path)
    libckpt.save(STATE, path)
    assert [name for name in names if f'deleted "{path / name}"' not in caplog.text] == []
    caplog.clear()
    libckpt.save(STATE, path)
    assert caplog.text == ""


def test_conversion_into_input_directory_keeps_and_reports_input(tmp_path, ckpt):
    weights = tmp_path / "pytorch_model.bin"
    torch.save(STATE, weights)
    result = ckpt(
        "convert", weights, f"{tmp_path}/", "--to", "safetensors", "--dtype", "bf16", "--force"
    )
    assert f'"{weights}" was kept' in result.stdout
    assert_same(torch.load(weights), STATE)
    assert libckpt.load(tmp_path)["a"].dtype == torch.bfloat16


def test_conversion_to_shards_reports_shadowing_file(path, source, ckpt):
    assert ckpt("convert", source, f"{path}/", "--to", "safetensors").returncode == 0
    assert (
        'model.safetensors" was kept' in ckpt("convert", source, path, *SHARDED, "--force").stdout
    )
    assert (path / "model.safetensors").exists()


@pytest.mark.parametrize(
    "command", [("remap", "--map", "cpu=cuda:0"), ("convert", "--dtype", "bf16")]
)
def test_rewrite_of_index_in_place_replaces_and_names_its_shards(path, source, ckpt, command):
    assert ckpt("convert", source, path, *SHARDED).returncode == 0
    index = path / "model.safetensors.index.json"
    old_shards = set(path.glob("*.safetensors"))
    (path / "config.json").write_text("{}")
    result = ckpt(command[0], index, index, *command[1:], "--force")
    assert result.returncode == 0, result.stderr
    assert [shard for shard in old_shards if f'deleted "{shard}"' not in result.stdout] == []
    assert set(json.loads(index.read_text())["weight_map"]) == set(STATE)
    assert set(libckpt.load(index)) == set(STATE)
    assert (path / "config.json").exists()


def test_conversion_in_place_keeps_format(tmp_path, ckpt):
    best = tmp_path / "best.pth.tar"
    torch.save(STATE, best)
    assert ckpt("convert", best, best, "--dtype", "bf16", "--force").returncode == 0
    assert torch.load(best)["a"].dtype == torch.bfloat16


@pytest.mark.parametrize("old_format", ["ckpt", "torch", "dcp"])
@pytest.mark.parametrize("new_format", ["ckpt", "torch", "dcp"])
@pytest.mark.parametrize(("file_mode", "directory_mode"), [(0o600, 0o700), (0o664, 0o775)])
def test_overwrite_keeps_modes(path, old_format, new_format, file_mode, directory_mode):
    libckpt.save(STATE, path, format=old_format)
    for entry in [path, *path.glob("*")]:
        entry.chmod(directory_mode if entry.is_dir() else file_mode)
    libckpt.save(STATE, path, format=new_format)
    for entry in [path, *path.glob("*")]:
        assert get_mode(entry) == (directory_mode if entry.is_dir() else file_mode), entry


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
@pytest.mark.parametrize("format", ["ckpt", "torch"])
def test_overwrite_keeps_owner_and_group(path, format):
    libckpt.save({"w": torch.ones(2)}, path, format=format)
    for entry in (path, *path.glob("*")):
        os.chown(entry, 1234, 4321)
    libckpt.save({"w": torch.zeros(2)}, path, format=format)
    owners = {(entry.stat().st_uid, entry.stat().st_gid) for entry in (path, *path.glob("*"))}
    assert owners == {(1234, 4321)}


def test_overwrite_keeps_shards_private_beside_public_index(ckpt, tmp_path, path):
    libckpt.save({name: torch.ones(1000) for name in "abc"}, tmp_path / "source")
    assert ckpt("convert", tmp_path / "source", path, *SHARDED).returncode == 0
    for shard in path.glob("*.safetensors"):
        shard.chmod(0o600)
    assert ckpt("convert", tmp_path / "source", path, *SHARDED, "--force").returncode == 0
    assert {get_mode(shard) for shard in path.glob("*.safetensors")} == {0o600}


@pytest.mark.parametrize("format", ["ckpt", "torch", "safetensors", "dcp"])
def test_save_over_write_protected_files_is_rejected(path, source, ckpt, format):
    libckpt.save({"w": torch.ones(2)}, path, format=format)
    for file in filter(Path.is_file, (path, *path.glob("*"))):
        file.chmod(0o444)
    with pytest.raises(libckpt.InvalidError, match="is write-protected"):
        libckpt.save(STATE, path, format=format)
    assert list(libckpt.load(path)) == ["w"]
    assert ckpt("convert", source, path, "--to", format, "--force").returncode == 0
    assert_same(libckpt.load(path), STATE)


def test_failed_commit_leaves_no_journal(path, source, ckpt):
    (path / ".metadata").mkdir(parents=True)
    assert "Is a directory" in ckpt("convert", source, path, "--to", "dcp", "--force").stderr
    assert os.listdir(path) == [".metadata"]


@pytest.mark.parametrize(
    "command", [("remap", "--map", "cpu=cuda:0"), ("convert", "--dtype", "bf16")]
)
def test_rewrite_in_place_of_directory_with_two_models_is_rejected(path, source, ckpt, command):
    assert ckpt("convert", source, path, *SHARDED).returncode == 0
    safetensors.torch.save_file({"other": torch.ones(2)}, path / "model.safetensors")
    files = read_files(path)
    result = ckpt(command[0], path, path, *command[1:], "--force")
    assert result.returncode == 2 and "contains both" in result.stderr
    assert read_files(path) == files
