"""The CLI's name filters, regular-expression renames, tied names and config files."""

import pytest
import safetensors.torch
import torch
from support.formats import assert_exit_status, assert_success, list_file_names, parse_json_output
from support.states import assert_same, make_training_state, take_state_snapshot
from torch import nn

import libckpt


@pytest.fixture
def saved(path):
    state = make_training_state(seed=1, steps=2)
    libckpt.save(state, path)
    return state


@pytest.fixture
def model_directory(tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    safetensors.torch.save_file({"weight": torch.ones(2)}, directory / "model.safetensors")
    for name in ("config.json", "tokenizer.model", "tokenizer_config.json", "notes.txt"):
        (directory / name).write_text(name)
    return directory


def test_convert_include_keeps_groups_of_included_optimizer_state(ckpt, saved, path, tmp_path):
    assert_success(ckpt("convert", path, tmp_path / "out", "--include=*head*", "--exclude=*.bias"))
    loaded = libckpt.load(tmp_path / "out")
    assert list(loaded) == ["model", "optim"]
    assert list(loaded["model"]) == list(loaded["optim"]["state"]) == ["head.weight"]
    assert loaded["optim"]["param_groups"][0]["lr"] == 0.01


def test_convert_rename_regex_keeps_optimizer_restorable(ckpt, saved, path, tmp_path):
    assert_success(ckpt("convert", path, tmp_path / "out", r"--rename-regex=\b(a|b)\.=\1$0."))
    model = nn.ModuleDict({"a$0": nn.Linear(4, 4), "b$0": nn.Linear(4, 4), "head": nn.Linear(4, 2)})
    target = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    libckpt.restore(target, tmp_path / "out")
    assert_same(take_state_snapshot(target)["b$0.bias"], take_state_snapshot(saved)["b.bias"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--include=haed", '"haed" in include matches no name'),
        ("--rename-regex=gamma=weight", '"gamma" in rename matches no saved name'),
        (r"--rename-regex=/a\.=/b.", 'two entries would be named "model/b.weight"'),
        ("--rename-regex=(a=b", "is not a valid ECMAScript regular expression"),
        (r"--rename-regex=(a)=\2", "has 1 group"),
        ("--rename-regex=a=b\\", "has a backslash"),
        ("--rename-regex=a", "PATTERN=REPLACEMENT"),
    ],
)
def test_convert_invalid_rule_fails_without_output(option, message, ckpt, saved, path, tmp_path):
    assert_exit_status(ckpt("convert", path, tmp_path / "out", option), 2, message)
    assert not (tmp_path / "out").exists()


def test_inspect_lists_only_filtered_names(ckpt, saved, path):
    options = ["--include=model/head", "--include=step", "--exclude=*.bias", "--stats", "--json"]
    report = parse_json_output(ckpt("inspect", path, *options))
    assert [entry["name"] for entry in report["tensors"] + report["values"]] == [
        "model/head.weight",
        "step",
    ]
    assert report["tensors"][0]["stats"]["max"] == saved["model"].head.weight.max().item()


def test_diff_glob_may_match_in_only_one_checkpoint(ckpt, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    libckpt.save({"same": torch.ones(1), "step": 1}, a)
    libckpt.save({"same": torch.ones(1), "step": 2, "extra": 0}, b)
    assert_success(ckpt("diff", a, b, "--include=same"))
    assert_success(ckpt("diff", a, b, "--exclude=step", "--exclude=extra"))
    assert_exit_status(ckpt("diff", a, b, "--include=extra"), 1)
    assert_exit_status(ckpt("diff", a, b, "--exclude=absent"), 2, "matches no name")


def test_convert_drop_tied_keeps_first_name(ckpt, path, tmp_path):
    tied = torch.ones(2)
    libckpt.save({"embedding": tied, "equal": tied.clone(), "head": tied}, path)
    output = tmp_path / "out.safetensors"
    assert_success(ckpt("convert", path, output, "--drop-tied"))
    assert sorted(safetensors.torch.load_file(output)) == ["embedding", "equal"]


@pytest.mark.parametrize("input_name", ["", "model.safetensors"])
@pytest.mark.parametrize("format_name", ["ckpt", "dcp", "safetensors"])
def test_convert_to_directory_copies_config_files(
    format_name, input_name, ckpt, model_directory, path
):
    assert_success(ckpt("convert", model_directory / input_name, f"{path}/", "--to", format_name))
    for name in ("config.json", "tokenizer.model", "tokenizer_config.json"):
        assert (path / name).read_text() == name
    assert not (path / "notes.txt").exists()
    assert_success(ckpt("diff", model_directory, path))


def test_convert_no_config_files_writes_only_weights(ckpt, model_directory, path):
    arguments = [model_directory, f"{path}/", "--to=safetensors", "--no-config-files"]
    assert_success(ckpt("convert", *arguments))
    assert list_file_names(path) == ["model.safetensors"]


def test_convert_replaces_config_files_only_with_force(ckpt, model_directory, path):
    path.mkdir()
    for name in ("config.json", "vocab.txt"):
        (path / name).write_text("old")
    arguments = ["convert", model_directory, path, "--to=safetensors"]
    assert_exit_status(ckpt(*arguments), 2, "--force")
    assert (path / "config.json").read_text() == "old"
    assert f'replaced "{path}/config.json"' in assert_success(ckpt(*arguments, "--force"))
    assert (path / "config.json").read_text() == "config.json"
    assert (path / "vocab.txt").read_text() == "old"
    assert "config.json" not in assert_success(ckpt(*arguments, "--force"))
