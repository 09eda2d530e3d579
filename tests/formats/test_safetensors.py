"""safetensors files, indexes and model directories, compared with the reference library."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.formats import (
    assert_exit_status,
    assert_success,
    encode_safetensors,
    list_file_names,
    make_edge_case_tree,
    make_random_tensor,
    make_tensor_per_dtype,
)
from support.states import assert_same

import libckpt

INDEX = "model.safetensors.index.json"
LAYERS = {f"h.{i}.weight": torch.full((100,), float(i)) for i in range(6)}


def sort_by_name(tensors):
    return dict(sorted(tensors.items()))


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_every_dtype_round_trips_with_reference_library(path):
    tensors = sort_by_name(make_tensor_per_dtype() | {"a/b%": torch.ones(1), "": torch.tensor(2)})
    save_file(tensors, path)
    assert_same(sort_by_name(libckpt.load(path)), tensors)
    libckpt.save(tensors, path, format="safetensors")
    assert_same(sort_by_name(load_file(path)), tensors)
    assert read_metadata(path) == {"format": "pt"}


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="PyTorch lacks the dtype")
def test_save_float4_doubles_last_dimension_in_header(path):
    tensors = {"w": make_random_tensor("float4_e2m1fn_x2", 2, 3)}
    libckpt.save(tensors, path, format="safetensors")
    assert b'"shape":[2,6]' in path.read_bytes()
    assert_same(libckpt.load(path), tensors)


def test_save_nested_and_tied_tensors_stores_all_names(path):
    libckpt.save(make_edge_case_tree(), path, format="safetensors")
    tensors = load_file(path)
    assert torch.equal(tensors["model/w"], make_edge_case_tree()["model"]["w"])
    assert torch.equal(tensors["model/tied"], tensors["model/w"])


def test_save_unsupported_dtype_names_tensor(tmp_path, path):
    with pytest.raises(libckpt.Error, match=r'"a/z".*complex128'):
        libckpt.save({"a": {"z": make_random_tensor("complex128", 2)}}, path, format="safetensors")
    assert list_file_names(tmp_path) == []


@pytest.mark.parametrize("format", ["ckpt", "hdf5", "torch"])
def test_convert_round_trip_keeps_file_metadata(ckpt, tmp_path, path, format):
    save_file(LAYERS, path, metadata={"rank": "8", "format": "np"})
    assert "@rank" in assert_success(ckpt("inspect", path))
    assert_success(ckpt("convert", path, tmp_path / "between", "--to", format))
    assert_success(ckpt("convert", tmp_path / "between", tmp_path / "back.safetensors"))
    assert read_metadata(tmp_path / "back.safetensors").items() >= {("rank", "8"), ("format", "np")}


def test_load_with_stale_tree_metadata_gives_edited_tensors(path):
    weight = torch.ones(3)
    libckpt.save({"a": weight, "b": weight, "step": 1}, path, format="safetensors")
    metadata = read_metadata(path)
    save_file({"a": weight, "b": weight + 1}, path, metadata)
    assert_same(libckpt.load(path), {"a": weight, "b": weight + 1, "step": 1})
    save_file({"a": weight, "c": weight + 2}, path, metadata)
    assert_same(libckpt.load(path), {"a": weight, "c": weight + 2})


@pytest.mark.parametrize("index", [0, 10_000, 700_001, -1])
def test_load_tie_with_modified_copy_is_untied(path, index):
    weight = torch.zeros(1_100_000)
    libckpt.save({"a": weight, "b": weight}, path, format="safetensors")
    loaded = libckpt.load(path)
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()
    changed = {"a": weight, "b": weight.clone()}
    changed["b"][index] = 1
    save_file(changed, path, read_metadata(path))
    assert_same(libckpt.load(path), changed)


def test_restore_tied_weight_from_one_name_fills_both(path):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    save_file({"0.weight": torch.ones(5, 3)}, path)
    with pytest.raises(libckpt.MismatchError, match="missing"):
        libckpt.restore(model, path)
    model[1].weight = model[0].weight
    assert sorted(libckpt.restore(model, path).restored) == ["0.weight", "1.weight"]
    assert torch.equal(model[1].weight, torch.ones(5, 3))


def test_load_header_length_with_pickle_magic_is_safetensors(path):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(0x0280)
    path.write_bytes(encode_safetensors(header, b"\7"))
    assert libckpt.load(path)["w"].item() == 7


def make_header_entry(shape=(4,), offsets=(0, 4), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "expected_substring"),
    [
        ({"w": make_header_entry([8], [0, 8])}, "truncated"),
        ({"w": make_header_entry([3])}, "does not match"),
        ({"w": make_header_entry([2**62, 4, 1])}, "does not match"),
        ({"w": make_header_entry([-4])}, "no valid shape"),
        ({"w": make_header_entry([1] * 65 + [4])}, "does not match"),
        ({"w": make_header_entry([2], [0, 2])}, "no tensor covers"),
        ({"w": make_header_entry(), "v": make_header_entry([2], [1, 3])}, "overlap"),
        ({"w": make_header_entry(dtype="F6_E2M3")}, "F6_E2M3"),
        ({"w": 1}, "no dtype"),
        ({"w": make_header_entry(), "__metadata__": {"libckpt": "[1"}}, "malformed"),
        ({"w": make_header_entry(), "__metadata__": {"libckpt": '{"version":2}'}}, "newer release"),
        (b'{"w":{},"w":{}}', "twice"),
        (b'{"w":' + b"[" * 100_000, "deeper"),
        (b'{"w\xff":1}', "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_open_malformed_header_names_cause(path, header, expected_substring):
    path.write_bytes(encode_safetensors(header, bytes(4)))
    with pytest.raises(libckpt.Error, match=expected_substring):
        libckpt.open(path)


def test_open_header_beyond_limit_is_rejected(path):
    path.write_bytes((2**40).to_bytes(8, "little") + b'{"')
    with pytest.raises(libckpt.Error, match="limit is 100000000"):
        libckpt.open(path)


@pytest.fixture
def sharded(ckpt, tmp_path, path):
    save_file(LAYERS, path)
    directory = tmp_path / "model"
    assert_success(
        ckpt("convert", path, directory, "--to", "safetensors", "--max-shard-size", "0.8kB")
    )
    return directory


def test_convert_max_shard_size_bounds_indexed_shards(sharded):
    shards = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
    assert list_file_names(sharded) == [*shards, INDEX]
    index = json.loads((sharded / INDEX).read_text())
    assert index["metadata"] == {"total_size": 2400}
    assert_same({k: load_file(sharded / v)[k] for k, v in index["weight_map"].items()}, LAYERS)
    assert_same(libckpt.load(sharded), LAYERS)


def test_convert_nested_tree_to_shards_round_trips(ckpt, tmp_path, path):
    libckpt.save(make_edge_case_tree(), path)
    assert_success(ckpt("convert", path, tmp_path / "s", "--to=safetensors", "--max-shard-size=16"))
    assert_same(libckpt.load(tmp_path / "s"), make_edge_case_tree())


def test_load_index_with_bom_and_crlf_succeeds(sharded):
    text = (sharded / INDEX).read_text().replace("\n", "\r\n")
    (sharded / INDEX).write_bytes(text.encode("utf-8-sig"))
    assert_same(libckpt.load(sharded / INDEX), LAYERS)


def test_load_directory_of_symlinks_succeeds(sharded, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(sharded.iterdir())):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    assert_same(libckpt.load(sharded), LAYERS)
    assert_same(libckpt.load(sharded / INDEX), LAYERS)


@pytest.mark.parametrize("name", ["../checkpoint", "a/../../checkpoint", "{path}", "", "a\0"])
def test_open_index_with_path_outside_directory_is_rejected(ckpt, sharded, path, name):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"h.0.weight": name.format(path=path)}}))
    assert_exit_status(ckpt("inspect", sharded), 2, "outside its directory")


def test_read_invalid_shards_names_cause(ckpt, sharded):
    first, second, _ = sorted(sharded.glob("*.safetensors"))
    first.write_bytes(second.read_bytes())
    assert_exit_status(ckpt("verify", sharded), 1, first.name, "does not contain it")
    first.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert_exit_status(ckpt("verify", sharded), 2, first.name, "Git LFS")
    first.unlink()
    assert_exit_status(ckpt("verify", sharded), 1, first.name, "missing")
    (sharded / INDEX).unlink()
    assert_exit_status(ckpt("verify", sharded), 1, "index is missing")


def test_load_index_of_torch_files_merges_shards(ckpt, tmp_path):
    files = {name: f"pytorch_model-{i // 3}.bin" for i, name in enumerate(LAYERS)}
    for file in set(files.values()):
        torch.save({k: v for k, v in LAYERS.items() if files[k] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(libckpt.load(tmp_path), LAYERS)
    assert_success(ckpt("verify", tmp_path))


def test_model_directory_resolves_to_its_weights_file(ckpt, tmp_path):
    save_file(LAYERS, tmp_path / "a.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert_same(libckpt.load(tmp_path), LAYERS)
    save_file({}, tmp_path / "b.safetensors")
    assert_exit_status(ckpt("inspect", tmp_path), 2, "a.safetensors", "b.safetensors")


@pytest.mark.parametrize("size", ["800", "1200", "1GB"])
def test_write_into_model_directory_replaces_only_weights(ckpt, sharded, size):
    (sharded / "config.json").write_text("{}")
    command = ["convert", sharded, sharded, "--to=safetensors", f"--max-shard-size={size}"]
    assert_exit_status(ckpt(*command), 2, "--force")
    assert_success(ckpt(*command, "--rename", "h.=g.", "--force"))
    assert_same(libckpt.load(sharded), {"g" + name[1:]: value for name, value in LAYERS.items()})
    assert len(list_file_names(sharded)) == {"800": 5, "1200": 4, "1GB": 2}[size]
    assert (sharded / "config.json").read_text() == "{}"
