"""`ckpt convert` and `ckpt remap`."""

import pytest
import torch
import torch.distributed as dist
from support.formats import (
    DTYPES,
    FORMATS,
    assert_exit_status,
    assert_success,
    list_file_names,
    make_random_tensor,
    parse_json_output,
)
from support.states import (
    Net,
    assert_same,
    corrupt_tensor,
    make_training_state,
    take_state_snapshot,
)

import libckpt


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert_state(ckpt, path, output_path):
    def convert(state, *options):
        libckpt.save(state, path)
        assert_success(ckpt("convert", path, output_path, "--force", *options))
        return libckpt.load(output_path)

    return convert


@pytest.mark.parametrize(
    ("name", "format"),
    [("a", "ckpt"), ("a.v2", "ckpt"), ("a.safetensors", "safetensors"), ("a.H5", "hdf5")]
    + [(f"new/a.{suffix}", "torch") for suffix in ("pt", "pth", "bin", "ckpt")],
)
def test_convert_infers_format_from_suffix(ckpt, tmp_path, path, name, format):
    libckpt.save({"w": torch.ones(1)}, path)
    assert parse_json_output(ckpt("convert", path, tmp_path / name, "--json"))["format"] == format
    assert parse_json_output(ckpt("inspect", tmp_path / name, "--json"))["format"] == format


@pytest.mark.parametrize("format", FORMATS)
def test_convert_existing_output_requires_force(ckpt, path, output_path, format):
    libckpt.save({"w": torch.ones(1)}, path)
    output_path.write_text("user data")
    assert_exit_status(ckpt("convert", path, output_path, "--to", format), 2, "--force")
    assert output_path.read_text() == "user data"
    assert_success(ckpt("convert", path, output_path, "--to", format, "--force"))
    assert_success(
        ckpt("convert", output_path, output_path, "--to", format, "--force", "--rename", "w=v")
    )
    assert list(libckpt.load(output_path)) == ["v"]


@pytest.mark.parametrize("format", FORMATS)
def test_convert_force_keeps_unrelated_files(ckpt, path, output_path, format):
    libckpt.save({"w": torch.ones(1)}, path)
    output_path.mkdir()
    (output_path / "notes").write_text("user data")
    result = ckpt("convert", path, output_path, "--to", format, "--force")
    assert result.returncode == (0 if format in ("safetensors", "dcp") else 2)
    assert (output_path / "notes").read_text() == "user data"


@pytest.mark.parametrize("format", FORMATS)
def test_convert_corrupt_input_leaves_no_output(ckpt, tmp_path, path, output_path, format):
    weight = torch.arange(9.0)
    libckpt.save({"w": weight}, path)
    corrupt_tensor(path, weight)
    assert_exit_status(ckpt("convert", path, output_path, "--to", format), 1, '"w"')
    assert list_file_names(tmp_path) == [path.name]


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("--to onnx", "safetensors"),
        ("--select modle", '"model"'),
        ("--exclude nothing*", "matches no name"),
        ("--rename nothing=x", "starts no saved name"),
        ("--rename model", "OLD=NEW"),
        ("--rename model/a.=model/b.", '"model/b.weight"'),
        ("--rename model/a.bias=step", '"step"'),
        ("--dtype int8", "bf16"),
        ("--ranks 0", "--ranks"),
        ("--to hdf5 --compress", "--compress"),
        ("--to hdf5 --ranks 2", "--ranks"),
        ("--max-shard-size 1GB", "safetensors"),
        ("--to safetensors --max-shard-size big", "5GB"),
    ],
)
def test_convert_invalid_option_fails_without_output(
    ckpt, tmp_path, path, output_path, options, expected_text
):
    libckpt.save({"model": Net(), "step": 1}, path)
    assert_exit_status(ckpt("convert", path, output_path, *options.split()), 2, expected_text)
    assert list_file_names(tmp_path) == [path.name]


def test_convert_applies_select_exclude_rename_in_order(convert_state):
    options = ["--select=model", "--exclude=head", "--exclude=*.bias", "--rename=a.=first."]
    net = Net()
    expected = {"first.weight": net.a.weight.detach(), "b.weight": net.b.weight.detach()}
    assert_same(dict(convert_state(make_training_state(), *options)), expected)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("a/module.=a/", {"a": {"x": 1, "y": 2}, "b": {"z": 3}}),
        ("a=b b=a", {"b": {"module.x": 1, "module.y": 2}, "a": {"z": 3}}),
        ("a/module.=", {"b": {"z": 3}, "x": 1, "y": 2}),
        ("a/module.x=b/c/x", {"a": {"module.y": 2}, "b": {"z": 3, "c": {"x": 1}}}),
        ("b=", {"a": {"module.x": 1, "module.y": 2}, "z": 3}),
        ("=top/", {"top": {"a": {"module.x": 1, "module.y": 2}, "b": {"z": 3}}}),
    ],
)
def test_convert_rename_moves_entries_between_levels(convert_state, rules, expected):
    state = {"a": {"module.x": 1, "module.y": 2}, "b": {"z": 3}}
    assert_same(convert_state(state, *(f"--rename={rule}" for rule in rules.split())), expected)


def test_convert_rules_apply_to_optimizer_state(convert_state, output_path):
    state = make_training_state(steps=2)
    optimizer_state = convert_state(state, "--exclude", "model/head*")["optim"]["state"]
    assert list(optimizer_state) == ["a.weight", "a.bias", "b.weight", "b.bias"]
    convert_state(state, "--rename", "model/a.=model/b.", "--rename", "model/b.=model/a.")
    restore_target = make_training_state(seed=1)
    libckpt.restore(restore_target, output_path)
    assert_same(
        take_state_snapshot(restore_target)["a.weight"], take_state_snapshot(state)["b.weight"]
    )


def make_tied_model():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("format", FORMATS)
def test_convert_exclude_in_pickled_model_gives_none(ckpt, path, output_path, format):
    model, restore_target = make_tied_model(), make_tied_model()
    torch.save({"model": model}, path)
    assert_success(ckpt("convert", path, output_path, "--to", format, "--exclude", "model/1"))
    loaded = libckpt.load(output_path, allow=[torch.nn.Sequential, torch.nn.Linear])["model"]
    assert (loaded[1].weight, loaded[1].bias) == (None, None)
    assert torch.equal(loaded[2].weight, model[0].weight)
    report = libckpt.restore({"model": restore_target}, output_path, strict=False)
    assert (sorted(report.missing), report.unexpected) == (["model/1.bias", "model/1.weight"], [])
    assert torch.equal(restore_target[2].bias, model[2].bias)


def test_convert_exclude_keeps_tied_tensor_under_other_name(ckpt, path, output_path):
    model = make_tied_model()
    torch.save(model, path)
    assert_success(ckpt("convert", path, output_path, "--to", "torch", "--exclude", "0"))
    loaded = torch.load(output_path, weights_only=False)
    assert loaded[0].bias is None
    assert torch.equal(loaded[2].weight, model[2].weight)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("--exclude sparse/values", 'a part of the tensor "sparse"'),
        ("--rename model/1=model/x", 'within "model": it is a pickled'),
        ("--select model --rename 1=x", "within the state: it is a pickled"),
    ],
)
def test_convert_rule_that_breaks_pickled_object_is_rejected(
    ckpt, path, output_path, options, expected_text
):
    torch.save({"model": make_tied_model(), "sparse": torch.eye(2).to_sparse()}, path)
    assert_exit_status(ckpt("convert", path, output_path, *options.split()), 2, expected_text)


@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32", "float64"])
def test_convert_dtype_rounds_like_torch(convert_state, target):
    floats = {name: make_random_tensor(name, 300_000) for name in DTYPES if "float" in name}
    floats["ties"] = (torch.arange(2**19, dtype=torch.int32) << 12).view(torch.float32)
    for name, values in floats.items():
        in_range = (values.double().abs() < 65520) | ~values.double().isfinite()
        floats[name] = (
            values.view(torch.uint8).view(len(in_range), -1)[in_range].view(values.dtype).flatten()
        )
    del floats["float64"]  # Older releases of torch round it twice.
    for name, actual in convert_state(floats, "--dtype", target).items():
        expected = floats[name].to(getattr(torch, target))
        assert torch.equal(actual.isnan(), expected.isnan()), name
        assert_same(actual[~actual.isnan()], expected[~expected.isnan()], name)


@pytest.mark.parametrize(("target", "step"), [("fp16", 2**-10), ("bf16", 2**-7), ("fp32", 2**-23)])
def test_convert_dtype_rounds_float64_once(convert_state, target, step):
    near_midpoint = torch.tensor(
        [1 + step / 2 + d for d in (-(2**-40), 0, 2**-40)], dtype=torch.float64
    )
    assert convert_state(near_midpoint, "--dtype", target).tolist() == [1, 1, 1 + step]


def test_convert_dtype_keeps_integers_and_optimizer_state(convert_state):
    state = make_training_state(steps=1) | {"ids": torch.arange(3)}
    loaded = convert_state(state, "--dtype", "bf16")
    assert loaded["model"]["a.bias"].dtype == torch.bfloat16
    assert_same(loaded["ids"], state["ids"])
    assert_same(loaded["optim"]["state"]["a.bias"], state["optim"].state[state["model"].a.bias])


TINY_TENSOR = torch.full((2,), 1e-9)


@pytest.mark.parametrize(
    ("entries", "options"),
    [
        ({"optim": {"state": {0: {"v": TINY_TENSOR}}, "param_groups": [{"params": [0]}]}}, []),
        (
            {"optim": {"state": {"shared": [TINY_TENSOR]}, "param_groups": []}},
            ["--exclude=*_groups"],
        ),
        ({"optim": {"state.w.exp_avg_sq": TINY_TENSOR, "param_groups.w.lr": 0.1}}, []),
        ({"optim.state.w.exp_avg_sq": TINY_TENSOR, "optim.param_groups.0.lr": 0.1}, []),
        ({"sched": {"base_lrs": [TINY_TENSOR], "last_epoch": 1}}, []),
    ],
    ids=["state dict", "groups excluded", "flattened", "flattened with the model", "scheduler"],
)
def test_convert_dtype_keeps_optimizer_state_of_torch_file(
    ckpt, path, output_path, entries, options
):
    torch.save(entries | {"w": torch.ones(2)}, path)
    assert_success(ckpt("convert", path, output_path, "--dtype", "fp16", *options))
    with libckpt.open(output_path) as checkpoint:
        tensors = dict(checkpoint)
    assert tensors.pop("w").dtype == torch.float16
    assert_same(list(tensors.values()), [TINY_TENSOR])


@pytest.mark.parametrize(("target", "value"), [("fp16", 1e5), ("bf16", torch.finfo().min)])
def test_convert_dtype_overflow_is_rejected(ckpt, path, output_path, target, value):
    libckpt.save({"w": torch.tensor([value])}, path)
    assert_exit_status(ckpt("convert", path, output_path, "--dtype", target), 2, '"w"', "infinite")


def test_convert_compress_is_lossless_and_kept_by_remap(ckpt, convert_state, output_path):
    state = {"w": torch.randn(100_000).bfloat16().float()}
    assert_same(convert_state(state, "--compress"), state)
    assert_success(ckpt("remap", output_path, output_path, "--map", "cpu=cuda:0", "--force"))
    assert parse_json_output(ckpt("inspect", output_path, "--json"))["stored_bytes"] < 250_000


def test_convert_ranks_shards_by_rows(ckpt, convert_state, output_path):
    state = {
        "w": torch.randn(10, 3),
        "few": torch.ones(2),
        "one": torch.tensor(1),
        "no": torch.ones(0),
    }
    assert_same(convert_state(state, "--ranks", "4"), state)
    report = parse_json_output(ckpt("inspect", output_path, "--json"))
    assert (report["ranks"], [t["chunks"] for t in report["tensors"]]) == (4, [4, 2, 1, 0])
    assert_success(ckpt("verify", output_path))


def save_per_rank_values(path):
    rank = dist.get_rank()
    libckpt.save(
        {"per_rank": libckpt.PerRank([torch.tensor(rank)])} | {f"only{rank}": torch.ones(1)}, path
    )


def restore_per_rank_value(path):
    state = {"per_rank": libckpt.PerRank([torch.tensor(9)])}
    libckpt.restore(state, path)
    return state["per_rank"].value[0].item()


@pytest.mark.parametrize("options", [[], ["--ranks=3"]])
def test_convert_keeps_per_rank_values(ckpt, ranks, path, output_path, options):
    ranks.run(save_per_rank_values, 2, path)
    assert_success(ckpt("convert", path, output_path, *options))
    assert_success(ckpt("verify", output_path))
    assert_success(ckpt("diff", path, output_path))
    assert ranks.run(restore_per_rank_value, 2, output_path) == [0, 1]


def get_devices(ckpt, path):
    return {
        t["name"]: t["devices"][0]
        for t in parse_json_output(ckpt("inspect", path, "--json"))["tensors"]
    }


@pytest.mark.parametrize("format", ["ckpt", "safetensors", "hdf5", "torch"])
def test_remap_changes_only_device_tags(ckpt, tmp_path, path, output_path, format):
    libckpt.save(make_training_state(steps=1), path, format=format)
    assert_success(
        ckpt("remap", path, output_path, "--map", "model/head*=cuda:1", "--map", "cpu=cuda:0")
    )
    swapped = tmp_path / "swapped"
    assert_success(
        ckpt("remap", output_path, swapped, "--map", "cuda:0=cuda:1", "--map", "cuda:1=cuda:0")
    )
    devices = get_devices(ckpt, swapped)
    assert (devices["model/head.bias"], devices["model/a.bias"]) == ("cuda:0", "cuda:1")
    assert {device for name, device in devices.items() if name.endswith("/step")} == {"cpu"}
    assert parse_json_output(ckpt("inspect", swapped, "--json"))["format"] == format
    assert_same(libckpt.load(swapped), libckpt.load(path))
    assert_exit_status(ckpt("remap", path, output_path, "--map", "cpu=cpu"), 2, "--force")
    assert_exit_status(ckpt("remap", path, tmp_path / "x", "--map", "cpu=gpu"), 2, "gpu")


@pytest.mark.parametrize("compress", [True, False])
def test_remap_checkpoint_larger_than_its_tensors_keeps_compression(
    ckpt, path, output_path, compress
):
    libckpt.save({"w": torch.zeros(50_000), "log": "x" * 300_000}, path, compress=compress)
    assert_success(ckpt("remap", path, output_path, "--map", "cpu=cuda:0"))
    before, after = (parse_json_output(ckpt("inspect", p, "--json")) for p in (path, output_path))
    assert before["stored_bytes"] > before["tensor_bytes"]
    assert after["stored_bytes"] == pytest.approx(before["stored_bytes"], abs=100)
