"""`ckpt inspect` and `ckpt-inspect` list a checkpoint's contents."""

import json

import pytest
import torch
import torch.distributed as dist
from support.formats import DTYPES, make_random_tensor
from support.states import make_training_state
from torch import nn

import libckpt


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def parse_rows(result):
    assert (result.returncode, result.stderr) == (0, "")
    return {
        tokens[0]: " ".join(tokens[1:])
        for tokens in map(str.split, result.stdout.splitlines())
        if tokens
    }


def test_inspect_lists_dtypes_shapes_sizes_devices_and_values(ckpt, path):
    libckpt.save(make_training_state(steps=3), path)
    rows = parse_rows(ckpt("inspect", path))
    assert rows["model/head.weight"] == "float32 [2, 4] 32 B cpu"
    assert rows["optim/state/a.bias/exp_avg"] == "float32 [4] 16 B cpu"
    assert rows["step"] == "3"


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_ckpt_inspect_matches_inspect_subcommand(ckpt, path, options):
    libckpt.save({"w": torch.ones(2)}, path)
    result = ckpt(path, *options, program="ckpt-inspect")
    assert (result.returncode, result.stdout) == (0, ckpt("inspect", path, *options).stdout)


def test_inspect_json_describes_tensors_ties_values_and_files(ckpt, path):
    weight = torch.ones(2, 3, dtype=torch.bfloat16)
    libckpt.save({"w": weight, "tied": weight, "step": 3, "best": float("nan")}, path)
    report = parse_strict_json(ckpt("inspect", path, "--json").stdout)
    first, second = report["tensors"]
    expected = {"name": "w", "dtype": "bfloat16", "shape": [2, 3], "bytes": 12, "devices": ["cpu"]}
    assert {key: first[key] for key in expected} == expected
    assert (second["name"], second["tied_to"]) == ("tied", "w")
    assert {v["name"]: v["value"] for v in report["values"]} == {"step": 3, "best": "nan"}
    assert (report["ranks"], report["tensor_bytes"]) == (1, 12)
    sizes = [file.stat().st_size for file in path.iterdir()]
    assert (report["files"], report["stored_bytes"]) == (len(sizes), sum(sizes))


def save_on_ranks(path):
    libckpt.save({"shared": torch.ones(2), "per_rank": torch.tensor(dist.get_rank())}, path)


def test_inspect_shows_rank_count_and_per_rank_values(ckpt, ranks, path):
    ranks.run(save_on_ranks, 3, path)
    result = ckpt("inspect", path)
    assert "3 ranks" in result.stdout
    assert "per rank" in parse_rows(result)["per_rank"]
    report = parse_strict_json(ckpt("inspect", path, "--json").stdout)
    assert {t["name"]: t["per_rank"] for t in report["tensors"]} == {
        "shared": False,
        "per_rank": True,
    }


def test_inspect_folds_repeated_layers_unless_all(ckpt, path):
    libckpt.save({f"h.{i}.weight": torch.ones(2) for i in range(50)}, path)
    assert parse_rows(ckpt("inspect", path))["h.*.weight"].startswith("(x50)")
    assert {f"h.{i}.weight" for i in range(50)} <= parse_rows(ckpt("inspect", path, "--all")).keys()


def test_inspect_folds_training_state_to_row_limit(ckpt, path):
    layers = [nn.TransformerDecoderLayer(8, 2, 8 + i) for i in range(24)]
    model = nn.Sequential(nn.Embedding(9, 8), *layers)
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    libckpt.save({"model": model, "optim": optimizer, "step": 3}, path)
    rows = parse_rows(ckpt("inspect", path))
    assert len(rows) <= 42
    assert rows["model/*.linear*.weight"].startswith("(x48)")
    assert rows["optim/state/*/exp_avg"].startswith(f"(x{len(optimizer.state)})")
    assert rows["step"] == "3"


def test_inspect_folds_unrelated_names_by_subtree_then_truncates(ckpt, path):
    tokens = [a + b for a in "abcdefgh" for b in "abcdefgh"]
    libckpt.save({"many": {token: torch.ones(1) for token in tokens}, "step": 3}, path)
    assert parse_rows(ckpt("inspect", path))["many/*"].startswith("(x64)")
    libckpt.save({token: torch.ones(1) for token in tokens}, path)
    assert "and 24 more" in ckpt("inspect", path).stdout


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "uint64"])
def test_inspect_stats_match_torch(ckpt, path, dtype):
    tensor = make_random_tensor(dtype, 300_001)
    libckpt.save({"w": tensor}, path)
    stats = parse_strict_json(ckpt("inspect", path, "--stats", "--json").stdout)["tensors"][0][
        "stats"
    ]
    values = tensor.cdouble().abs() if tensor.is_complex() else tensor.double()
    finite = values[values.isfinite()]
    assert (stats["nan"], stats["inf"]) == (values.isnan().sum(), values.isinf().sum())
    assert [stats["min"], stats["max"]] == pytest.approx(
        [finite.min().item(), finite.max().item()], rel=1e-15
    )
    assert stats["mean"] == pytest.approx((finite / len(finite)).sum().item(), rel=1e-6, abs=1e-9)


def test_inspect_stats_report_non_finite_tensors(ckpt, path):
    nan, inf = float("nan"), float("inf")
    state = {
        "w": torch.tensor([1, 4, nan, inf, -inf]),
        "bad": torch.tensor(nan),
        "no": torch.ones(0),
    }
    libckpt.save(state, path)
    rows = parse_rows(ckpt("inspect", path, "--stats"))
    assert rows["w"].endswith("min 1 max 4 mean 2.5 NaN 1 Inf 2")
    assert rows["warning:"] == 'NaN or Inf is in "w", "bad".'
    assert (
        parse_strict_json(ckpt("inspect", path, "--stats", "--json").stdout)["tensors"][1]["stats"][
            "min"
        ]
        is None
    )


def get_warnings(ckpt, path):
    return {
        w["code"]: w["message"]
        for w in parse_strict_json(ckpt("inspect", path, "--json").stdout)["warnings"]
    }


def test_inspect_warns_of_devices_and_wrapper_prefixes(ckpt, path):
    state = make_training_state(steps=1)
    torch.save({"model": state["model"].state_dict(), "optim": state["optim"].state_dict()}, path)
    assert get_warnings(ckpt, path) == {}
    ckpt("remap", path, path, "--force", "--map", "*=cuda:0")
    assert list(get_warnings(ckpt, path)) == ["gpu_tags"]
    ckpt("remap", path, path, "--force", "--map", "optim/*=cuda:1")
    assert "is on cuda:1, and its parameter on cuda:0" in get_warnings(ckpt, path)["moment_device"]
    torch.save({"module._orig_mod.w": torch.ones(1), "a.module.w": torch.ones(1)}, path)
    text = ckpt("inspect", path).stdout
    assert '"module." is in 1 name' in text
    assert '"_orig_mod." is in 1 name' in text
