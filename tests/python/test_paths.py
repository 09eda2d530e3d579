"""The paths that a save accepts, and the user files that it keeps."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from support.states import assert_same, list_part_files, save_and_load

import libckpt

STATE = {"w": torch.arange(3.0)}


@pytest.mark.parametrize("name", ["a/b/c", "last.ckpt", "a b\u00e9", "\udcff", "x" * 255, "dir/"])
def test_save_with_any_name_creates_missing_parents(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert_same(save_and_load(STATE, name), STATE)
    assert_same(libckpt.load(tmp_path / name), STATE)


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch, ckpt):
    monkeypatch.setenv("HOME", str(tmp_path))
    libckpt.Manager("~/my run\u00e9/").save(1, STATE).result()
    assert_same(libckpt.load(tmp_path / "my run\u00e9" / "step-1"), STATE)
    assert ckpt("verify", "~/my run\u00e9/").returncode == 0


@pytest.mark.parametrize("url", ["ftp://bucket/run", Path("gs://bucket/run")], ids=str)
def test_unsupported_url_is_rejected_by_every_writer(tmp_path, monkeypatch, ckpt, url):
    libckpt.save(STATE, tmp_path / "in")
    monkeypatch.chdir(tmp_path)
    for write in (
        lambda: libckpt.save(STATE, url),
        lambda: libckpt.save(STATE, url, format="torch"),
        lambda: libckpt.save_async(STATE, url),
        lambda: libckpt.Manager(url),
    ):
        with pytest.raises(libckpt.InvalidError, match="URL"):
            write()
    assert "URL" in ckpt("convert", "in", url).stderr
    assert os.listdir() == ["in"]


@pytest.mark.parametrize("format", ["ckpt", "torch", "safetensors", "hdf5", "dcp", "libtorch"])
@pytest.mark.parametrize("umask", [0o007, 0o077])
def test_new_files_follow_umask(tmp_path, format, umask):
    before = os.umask(umask)
    try:
        libckpt.save(STATE, tmp_path / "new" / "out", format=format)
    finally:
        os.umask(before)
    for created in tmp_path.rglob("*"):
        assert created.stat().st_mode & 0o777 == (0o777 if created.is_dir() else 0o666) & ~umask, (
            created
        )


@pytest.mark.parametrize("format", ["ckpt", "torch", "safetensors", "hdf5"])
def test_arbitrary_keys_round_trip(path, format):
    keys = ["", ".", "..", "a/b", "a.b", "%2F", "\x1b[2J\n", "\0", "\u00e9"]
    state = {key: {key: torch.tensor([i])} for i, key in enumerate(keys)}
    libckpt.save(state, path, format=format)
    assert_same(libckpt.load(path), state)


@pytest.mark.parametrize(
    "device_map",
    [
        "CPU",
        " cpu",
        torch.device("cpu"),
        {"CUDA:1": "Cpu"},
        {torch.device("cuda", 1): torch.device("cpu")},
    ],
)
def test_device_map_accepts_alternative_spellings(path, device_map):
    assert_same(save_and_load(STATE, path, device_map=device_map), STATE)


def test_save_to_empty_directory_succeeds(tmp_path):
    assert_same(save_and_load(STATE, tmp_path), STATE)


def test_save_over_user_file_is_rejected(path):
    path.write_text("notes")
    with pytest.raises(libckpt.InvalidError, match=str(path)):
        libckpt.save(STATE, path)
    with pytest.raises(libckpt.Error, match=str(path)):
        libckpt.save(STATE, path / "inside")
    assert path.read_text() == "notes"


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "part-00000"])
def test_save_to_directory_with_user_files_is_rejected(tmp_path, name):
    (tmp_path / name).write_text("notes")
    with pytest.raises(libckpt.InvalidError, match=name):
        libckpt.save(STATE, tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_overwrite_removes_old_parts_and_keeps_user_files(path):
    libckpt.save({"old": torch.ones(2)}, path)
    old_parts = list_part_files(path)
    (path / "logs").mkdir()
    user_files = [path / "config.json", path / "logs" / "0.txt", path / "part-notes.libckpt"]
    for file in user_files:
        file.write_text("user_files")
    assert_same(save_and_load(STATE, path), STATE)
    assert [file.read_text() for file in user_files] == ["user_files"] * 3
    assert not any(part.exists() for part in old_parts)


def test_save_through_symlink_keeps_symlink(path, tmp_path):
    libckpt.save({"old": 1}, path)
    (tmp_path / "latest").symlink_to(path)
    libckpt.save(STATE, tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink()
    assert_same(libckpt.load(path), STATE)


def test_moved_checkpoint_loads_after_siblings_are_deleted(tmp_path):
    for name in "ab":
        libckpt.save(STATE, tmp_path / "run" / name)
    (tmp_path / "run" / "b").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "run")
    assert_same(libckpt.load(tmp_path / "moved"), STATE)


@pytest.mark.parametrize("read", [libckpt.load, libckpt.open, lambda p: libckpt.restore({}, p)])
def test_missing_checkpoint_raises_file_not_found_error(path, read):
    with pytest.raises(FileNotFoundError, match=str(path)) as caught:
        read(path)
    assert isinstance(caught.value, libckpt.Error)


@pytest.mark.parametrize("invalid_path", [None, 3, "", "a\0b"])
def test_invalid_path_is_rejected(tmp_path, monkeypatch, invalid_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(libckpt.InvalidError, match="path"):
        libckpt.save(STATE, invalid_path)
    assert os.listdir(tmp_path) == []
