"""Conventions of all commands: exit codes, streams, and output that is safe on a terminal."""

import json
import os
import unicodedata

import pytest
import torch
from support.states import corrupt_tensor, get_manifest_path

import libckpt

COMMANDS = ["inspect", "verify"]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "create_input",
    [lambda p: None, os.mkdir, lambda p: p.write_text("notes")],
    ids=["missing", "directory", "file"],
)
def test_path_without_checkpoint_exits_with_2(ckpt, path, command, create_input):
    create_input(path)
    result = ckpt(command, path)
    assert (result.returncode, result.stdout) == (2, "")
    assert str(path) in result.stderr
    result = ckpt(command, path, "--json")
    assert result.returncode == 2
    assert str(path) in json.loads(result.stdout)["errors"][0]


@pytest.mark.parametrize("command", COMMANDS)
def test_corrupt_manifest_exits_with_1(ckpt, path, command):
    libckpt.save({"step": 1}, path)
    os.truncate(get_manifest_path(path), 40)
    result = ckpt(command, path)
    assert result.returncode == 1
    assert get_manifest_path(path).name in result.stdout + result.stderr


@pytest.mark.parametrize("arguments", [[], ["unknown"], ["verify"], ["inspect", ".", "--unknown"]])
def test_invalid_usage_exits_with_2(ckpt, arguments):
    result = ckpt(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--help" in result.stderr


def test_help_lists_commands_and_version_matches_package(ckpt):
    result = ckpt("--help")
    assert result.returncode == 0
    assert all(command in result.stdout for command in COMMANDS)
    assert ckpt("--version").stdout.split() == ["ckpt", libckpt.__version__]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("options", [[], ["--json"]], ids=["text", "json"])
@pytest.mark.parametrize(
    "control", ["\x1b[2J", "\r\x07\x08", "\n", "\x7f", "\x9b2J", "\u202e"], ids=ascii
)
def test_control_characters_are_escaped(ckpt, tmp_path, command, options, control):
    path, tensor, text = tmp_path / f"run{control}x", torch.arange(9.0), f"left{control}right"
    libckpt.save({text: tensor, "value": text, "keys": {text: 1}}, path)
    corrupt_tensor(path, tensor)
    result = ckpt(command, path, *options)
    output = result.stdout + result.stderr
    assert "left" in output
    assert text not in output
    assert {c for c in output if unicodedata.category(c) in ("Cc", "Cf")} == {"\n"}


def test_json_preserves_names(ckpt, path):
    name = 'a\x1b\n"\\\u00e9\U0001f600'
    libckpt.save({name: torch.ones(1)}, path)
    assert json.loads(ckpt("inspect", path, "--json").stdout)["tensors"][0]["name"] == name
