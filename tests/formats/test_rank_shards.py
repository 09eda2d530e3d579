"""Directories of DCP's HuggingFaceStorageWriter(save_distributed=True)."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.formats import assert_success
from support.states import assert_same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import libckpt

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(torch.__version__ < "2.9", reason="no save_distributed"),
]

TENSORS = {
    "columns": torch.arange(14, dtype=torch.bfloat16).reshape(2, 7),
    "replica": torch.arange(3.0),
    "rows": torch.arange(14.0).reshape(7, 2),
    "scalar": torch.tensor(1.5),
    "short": torch.ones(2, 2),
}


def save_shards(path, extra_values=(), **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = TENSORS | dict(extra_values)
    for name, dim in {"columns": 1, "rows": 0, "short": 0}.items():
        state[name] = distribute_tensor(state[name], mesh, [Shard(dim)])
    writer = dcp.HuggingFaceStorageWriter(str(path), save_distributed=True, **options)
    dcp.save(state, storage_writer=writer)


@pytest.mark.parametrize(
    ("rank_count", "options"),
    [
        (1, {}),
        (3, {}),
        (2, {"fqn_to_index_mapping": {name: 1 + i % 2 for i, name in enumerate(TENSORS)}}),
        (2, {"enable_consolidation": True}),
    ],
    ids=["one rank", "empty shards", "two files a rank", "consolidated"],
)
def test_load_directory_equals_dcp_load(ranks, ckpt, path, rank_count, options):
    ranks.run(save_shards, rank_count, path, **options)
    expected = {name: torch.zeros_like(tensor) for name, tensor in TENSORS.items()}
    dcp.load(expected, storage_reader=dcp.HuggingFaceStorageReader(str(path)))

    assert_same(dict(sorted(libckpt.load(path).items())), expected)
    assert_same(expected["rows"], TENSORS["rows"])
    assert_success(ckpt("verify", path))


def test_load_single_shard_is_rejected(ranks, tmp_path, path):
    ranks.run(save_shards, 2, path)
    shards = sorted(path.iterdir())
    for shard in [*shards, shutil.copy(shards[1], tmp_path / "model.safetensors")]:
        with pytest.raises(libckpt.InvalidError, match="only one rank's shards"):
            libckpt.load(shard)


@pytest.mark.parametrize("missing_rank", [0, 1])
def test_load_directory_with_missing_shard_is_rejected(ranks, path, missing_rank):
    ranks.run(save_shards, 3, path)
    sorted(path.iterdir())[missing_rank].unlink()
    with pytest.raises(libckpt.DamagedError, match="gaps"):
        libckpt.load(path)


def test_load_directory_with_non_tensor_values_names_cause(ranks, path):
    ranks.run(save_shards, 2, path, {"step": 7})
    with pytest.raises(libckpt.InvalidError, match="non-tensor values"):
        libckpt.load(path)


# Every rank's second file holds only "rows".
TWO_FILE_MAPPING = {name: 2 if name == "rows" else 1 for name in TENSORS}


@pytest.mark.parametrize(
    ("pattern", "expected_substring"),
    [
        ("shard-00003-model-00002-*", '"rows" has shards of only 2 of 3 ranks'),
        ("shard-*-model-00002-*", "model-00002-of-00002"),
    ],
    ids=["last rank", "all ranks"],
)
def test_load_directory_with_missing_file_number_is_rejected(
    ranks, path, pattern, expected_substring
):
    ranks.run(save_shards, 3, path, fqn_to_index_mapping=TWO_FILE_MAPPING)
    for shard in path.glob(pattern):
        shard.unlink()
    with pytest.raises(libckpt.DamagedError, match=expected_substring):
        libckpt.load(path)


def test_load_directory_whose_last_rank_has_only_empty_shard_in_file(ranks, path):
    mapping = {name: 2 if name == "short" else 1 for name in TENSORS}
    ranks.run(save_shards, 3, path, fqn_to_index_mapping=mapping)
    assert_same(dict(sorted(libckpt.load(path).items())), TENSORS)


def test_load_directory_with_files_of_two_saves_is_rejected(ranks, path):
    ranks.run(save_shards, 2, path)
    ranks.run(save_shards, 2, path, fqn_to_index_mapping=TWO_FILE_MAPPING)
    with pytest.raises(libckpt.DamagedError, match="different saves"):
        libckpt.load(path)


def test_restore_directory_without_last_rank_fails_by_shape(ranks, path):
    """The remaining files are a valid two-rank checkpoint, so only the target shows the loss."""
    ranks.run(save_shards, 3, path)
    max(path.iterdir()).unlink()
    target = {name: torch.zeros_like(TENSORS[name]) for name in ("columns", "rows")}
    with pytest.raises(libckpt.MismatchError, match="shape"):
        libckpt.restore(target, path, exclude=["replica", "scalar", "short"])
    assert not any(tensor.any() for tensor in target.values())
