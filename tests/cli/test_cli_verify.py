"""`ckpt verify` accepts a valid checkpoint and lists all corruption in an invalid one."""

import json

import pytest
import torch
from support.states import corrupt_tensor

import libckpt

STATE = {name: torch.arange(9.0) + 100 * i for i, name in enumerate(["first", "second", "third"])}


@pytest.fixture(autouse=True)
def _save(path):
    libckpt.save(STATE, path)


def test_verify_valid_checkpoint_passes(ckpt, path):
    result = ckpt("verify", path)
    assert (result.returncode, result.stderr) == (0, "")
    assert "OK" in result.stdout
    report = json.loads(ckpt("verify", path, "--json").stdout)
    assert (report["ok"], report["errors"]) == (True, [])


def test_verify_lists_exactly_the_corrupt_tensors(ckpt, path):
    part = corrupt_tensor(path, STATE["first"])
    corrupt_tensor(path, STATE["third"])
    result = ckpt("verify", path)
    assert result.returncode == 1
    assert part.name in result.stdout
    assert [name for name in STATE if f'"{name}"' in result.stdout] == ["first", "third"]


@pytest.mark.parametrize("pattern", ["part-*", "manifest*"])
def test_verify_json_schema_is_same_for_any_corrupt_file(ckpt, path, pattern):
    (file,) = path.glob(pattern)
    file.write_bytes(file.read_bytes()[:-1])
    result = ckpt("verify", path, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (1, False)
    assert file.name in report["errors"][0]
