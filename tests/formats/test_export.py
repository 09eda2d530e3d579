"""Several ranks write one Hugging Face directory in parallel."""

import json
import resource
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from support import layouts
from support.formats import list_file_names
from support.states import assert_same, make_index_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import libckpt

INDEX_NAME = "model.safetensors.index.json"


def read_shards(directory):
    """Returns each shard's tensors, and checks that the index lists exactly those."""
    weight_map = json.loads((directory / INDEX_NAME).read_text())["weight_map"]
    shards = {f.name: safetensors.torch.load_file(f) for f in directory.glob("*.safetensors")}
    assert {name: file for file, tensors in shards.items() for name in tensors} == weight_map
    return list(shards.values())


def assert_exported(directory, expected, shard_count):
    shards = read_shards(directory)
    assert len(shards) == shard_count
    actual = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert_same(dict(sorted(actual.items())), dict(sorted(expected.items())))


def export_layout(path, layout):
    libckpt.save(layouts.build_state(layout, seed=1, lr=0.1)["model"], path, format="safetensors")


@pytest.mark.parametrize(
    ("layout", "world_size"),
    [job for job in layouts.JOBS if job[1] == 3 or job[0] in (layouts.hsdp, layouts.fsdp2_tp)],
)
def test_export_of_each_layout_writes_one_shard_per_rank(layout, world_size, ranks, path):
    ranks.run(export_layout, world_size, f"{path}/", layout)
    assert_exported(path, layouts.Net(seed=1).state_dict(), world_size)


@pytest.mark.parametrize("world_size", [1, 3])
def test_export_to_single_file_holds_full_tensors(world_size, ranks, path):
    ranks.run(export_layout, world_size, path, layouts.fsdp2)
    expected = dict(layouts.Net(seed=1).state_dict())
    torch.testing.assert_close(safetensors.torch.load_file(path), expected, rtol=0, atol=0)


def make_mixed_tensors():
    """The first two exceed the 32 MiB that a rank receives in one round."""
    return {
        "large": torch.arange(20_000_000, dtype=torch.int32).reshape(1000, 100, 200),
        "wide": make_index_tensor((3, 3_000_001)),
        "odd": torch.arange(7, dtype=torch.uint8),
        "double": make_index_tensor((5, 2)).double(),
        "empty": torch.zeros(0, 3),
        "scalar": torch.tensor(3),
    }


def export_mixed_tensors(path, max_file_bytes=None):
    state = make_mixed_tensors()
    for name, dim in (("large", 1), ("wide", 1), ("odd", 0), ("double", 0)):
        parts = state[name].tensor_split(dist.get_world_size(), dim)
        offset = [0] * state[name].dim()
        offset[dim] = sum(part.shape[dim] for part in parts[: dist.get_rank()])
        state[name] = libckpt.Shard(parts[dist.get_rank()], state[name].shape, offset)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if max_file_bytes and dist.get_rank() == 1:
        assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        libckpt.save(state, path, format="safetensors", max_shard_size=10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_export_in_several_rounds_is_exact(ranks, path):
    ranks.run(export_mixed_tensors, 2, path)
    assert_exported(path, make_mixed_tensors(), shard_count=5)


def test_export_write_error_on_one_rank_fails_all_and_keeps_old_files(ranks, path):
    libckpt.save({"old": torch.ones(1)}, f"{path}/", format="safetensors")
    outcomes = ranks.try_run(export_mixed_tensors, 2, path, max_file_bytes=1 << 20)
    assert [type(outcome.error) for outcome in outcomes] == [libckpt.FileSystemError] * 2
    assert list_file_names(path) == ["model.safetensors"]
    assert list(libckpt.load(path)) == ["old"]


def test_export_replaces_weights_and_keeps_other_files_of_model_directory(ranks, path):
    libckpt.save({"old": torch.ones(1)}, f"{path}/", format="safetensors")
    (path / "notes.txt").write_text("notes")
    for outcome in ranks.try_run(export_layout, 2, path, layouts.fsdp2):
        assert "notes.txt" in str(outcome.error)
    (path / "config.json").write_text("{}")
    for world_size in (2, 2, 3):
        ranks.run(export_layout, world_size, path, layouts.fsdp2)
        assert_exported(path, layouts.Net(seed=1).state_dict(), world_size)
    ranks.run(export_layout, 1, path, layouts.fsdp2)
    assert list_file_names(path) == ["config.json", "model.safetensors", "notes.txt"]


def export_and_restore_per_rank_value(path, is_tensor):
    def make_state(offset):
        value = dist.get_rank() + offset
        return {
            "a": torch.ones(8) + offset,
            "b": torch.zeros(8) + offset,
            "value": torch.tensor(value) if is_tensor else value,
        }

    libckpt.save(make_state(0), f"{path}/", format="safetensors")
    libckpt.restore(target := make_state(5), path)
    assert_same(target, make_state(0))


@pytest.mark.parametrize("is_tensor", [False, True])
def test_export_keeps_values_that_differ_by_rank(is_tensor, ranks, path):
    ranks.run(export_and_restore_per_rank_value, 2, path, is_tensor)
    assert (path / INDEX_NAME).exists() != is_tensor


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_shard_size": "5GB"}, 'max_shard_size= is for the format "safetensors"'),
        ({"max_shard_size": -1, "format": "safetensors"}, "is not a size"),
        ({"drop_tied": True}, "drop_tied=True is for external formats"),
    ],
)
def test_save_invalid_export_option_raises(options, message, path):
    with pytest.raises(libckpt.InvalidError, match=message):
        libckpt.save({}, path, **options)


def export_transformers_model(directory):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=99,
        hidden_size=16,
        intermediate_size=22,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    tokens = torch.arange(20)[None]
    expected_logits = model(tokens).logits
    if dist.get_rank() == 0:
        model.save_pretrained(directory / "upstream")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    for drop_tied in (False, True):
        output = Path(directory, str(drop_tied))
        if dist.get_rank() == 0:
            config.save_pretrained(output)
        libckpt.save(model, output, format="safetensors", drop_tied=drop_tied)
        loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
            output, output_loading_info=True
        )
        assert not any(info.values())
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert torch.equal(loaded(tokens).logits, expected_logits)


def test_export_of_fsdp2_model_gives_equal_logits_in_from_pretrained(ranks, tmp_path):
    pytest.importorskip("transformers")
    ranks.run(export_transformers_model, 2, tmp_path, timeout_seconds=180)
    upstream = safetensors.torch.load_file(tmp_path / "upstream/model.safetensors")
    assert_exported(tmp_path / "True", upstream, shard_count=2)
    tied_copy = {"lm_head.weight": upstream["model.embed_tokens.weight"]}
    assert_exported(tmp_path / "False", upstream | tied_copy, shard_count=2)
