"""The accepted spellings of paths, names and devices."""

import os
import stat

import pytest
import torch
from support.formats import (
    FORMATS,
    assert_exit_status,
    assert_success,
    list_file_names,
    parse_json_output,
)
from support.states import assert_same

import libckpt

STATE = {"w": torch.arange(4.0)}
REMAP = "--map=cpu=cuda:0"


def test_manager_directory_resolves_to_latest_step(ckpt, tmp_path, path):
    with libckpt.Manager(path) as manager:
        for step in (9, 10):
            manager.save(step, {"w": torch.full((2,), step)})
    latest = path / "step-10"
    for command in ("inspect", "verify"):
        assert parse_json_output(ckpt(command, path, "--json"))["path"] == str(latest)
    assert ckpt("diff", path, path / "step-9").returncode == 1
    assert_success(ckpt("convert", path, tmp_path / "out.pt"))
    assert_success(ckpt("remap", path, tmp_path / "out", REMAP))
    for other in (latest, tmp_path / "out.pt", tmp_path / "out"):
        assert_success(ckpt("diff", other, path))


@pytest.mark.parametrize("format", FORMATS)
def test_manager_directory_is_rejected_as_output(ckpt, path, format):
    with libckpt.Manager(path) as manager:
        manager.save(1, STATE)
    assert_exit_status(ckpt("convert", path, path, "--to", format, "--force"), 2, str(path))
    assert list_file_names(path) == ["step-1"]


@pytest.mark.parametrize("format", FORMATS)
def test_paths_accept_spaces_unicode_tilde_and_symlinks(ckpt, tmp_path, monkeypatch, format):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    libckpt.save(STATE, tmp_path / "in")
    (tmp_path / "link").symlink_to("in")
    name = "my runs/é 100%: [a]*"
    assert_success(ckpt("convert", "link/", f"~/{name}", "--to", format))
    (tmp_path / "latest").symlink_to(name)
    assert_success(ckpt("convert", "~/in", "latest", "--to", format, "--force"))
    assert (tmp_path / "latest").is_symlink()
    for spelling in (f"~/{name}", f"./{name}", "latest"):
        assert_success(ckpt("diff", "in", spelling))
    assert list_file_names(tmp_path) == ["in", "latest", "link", "my runs"]


@pytest.mark.parametrize("format", FORMATS)
def test_special_characters_in_names_round_trip(ckpt, tmp_path, path, format):
    keys = ["a/b", "a.b", ".", "..", "", " ", "%2F", "é", "\n\x1b", "-x", "a=b"]
    state = {"x/y": {key: torch.tensor([i]) for i, key in enumerate(keys)}}
    libckpt.save(state, path)
    assert_success(ckpt("convert", path, tmp_path / "all", "--to", format))
    assert_same(libckpt.load(tmp_path / "all"), state)
    assert_success(
        ckpt("convert", tmp_path / "all", tmp_path / "part", "--to", format, "--select=x%2Fy")
    )
    assert_same(libckpt.load(tmp_path / "part"), state["x/y"])


@pytest.mark.parametrize("url", ["gs://bucket/a", "hf://me/model", "https://example.invalid/a.pt"])
def test_unsupported_url_is_rejected_as_input_and_output(ckpt, tmp_path, monkeypatch, path, url):
    monkeypatch.chdir(tmp_path)
    libckpt.save(STATE, path)
    for arguments in (
        ["inspect", url],
        ["verify", url],
        ["diff", path, url],
        ["convert", url, "out"],
        ["convert", path, url],
        ["remap", path, url, REMAP],
    ):
        assert_exit_status(ckpt(*arguments), 2, url, "URL")
    assert list_file_names(tmp_path) == [path.name]


@pytest.mark.parametrize("format", FORMATS)
def test_new_files_follow_umask(ckpt, tmp_path, path, format):
    libckpt.save(STATE, path)
    previous_umask = os.umask(0o007)
    try:
        assert_success(ckpt("convert", path, tmp_path / "new" / "out", "--to", format))
    finally:
        os.umask(previous_umask)
    for created in [tmp_path / "new", *(tmp_path / "new").rglob("*")]:
        assert stat.S_IMODE(created.stat().st_mode) == (0o770 if created.is_dir() else 0o660)


@pytest.mark.parametrize("rule", ["CPU=CUDA:1", "cpu = cuda:1", "*=Cuda:1"])
def test_device_names_are_case_insensitive(ckpt, tmp_path, path, rule):
    libckpt.save(STATE, path)
    assert_success(ckpt("remap", path, tmp_path / "out", "--map", rule))
    report = parse_json_output(ckpt("inspect", tmp_path / "out", "--json"))
    assert report["tensors"][0]["devices"] == ["cuda:1"]
