"""DTensors and explicit `libckpt.Shard` values."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support.states import make_index_tensor
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import libckpt

PLACEMENTS = {
    "rows": Shard(0),
    "columns": Shard(1),
    "replicated": Replicate(),
    "strided": _StridedShard(0, split_factor=2),
    "finely strided": _StridedShard(1, split_factor=3),
}


def make_dtensor(full_tensor, mesh_shape, placements):
    mesh = init_device_mesh("cpu", mesh_shape)
    return distribute_tensor(full_tensor, mesh, [PLACEMENTS[p] for p in placements])


def save_distributed(shapes, mesh_shape, placements, path):
    libckpt.save(
        [make_dtensor(make_index_tensor(shape), mesh_shape, placements) for shape in shapes], path
    )


def restore_distributed(shapes, mesh_shape, placements, path):
    state = [make_dtensor(torch.zeros(shape), mesh_shape, placements) for shape in shapes]
    libckpt.restore(state, path)
    for shape, tensor in zip(shapes, state, strict=True):
        assert torch.equal(
            tensor.to_local(),
            make_dtensor(make_index_tensor(shape), mesh_shape, placements).to_local(),
        )


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_restore_rows_sharded_on_both_mesh_axes_is_exact(ranks, path, world_size):
    shapes = [(5, 3), (2, 3)]
    ranks.run(save_distributed, 4, shapes, (2, 2), ["rows", "rows"], path)

    ranks.run(restore_distributed, world_size, shapes, (world_size,), ["rows"], path)
    assert all(map(torch.equal, libckpt.load(path), [make_index_tensor(shape) for shape in shapes]))


@pytest.mark.parametrize(
    ("mesh_shape", "placements"),
    [
        ((2, 2), ["rows", "columns"]),
        ((2, 2), ["replicated", "columns"]),
        ((2, 2), ["replicated", "replicated"]),
        ((2, 2), ["strided", "rows"]),
        ((2, 2), ["strided", "finely strided"]),
        ((4,), ["strided"]),
    ],
)
def test_dtensor_any_placement_round_trips(ranks, path, mesh_shape, placements):
    shapes = [(8, 12), (16, 6, 2)]
    ranks.run(save_distributed, 4, shapes, mesh_shape, placements, path)
    assert all(map(torch.equal, libckpt.load(path), [make_index_tensor(shape) for shape in shapes]))

    ranks.run(save_distributed, 3, shapes, (3,), ["columns"], path)
    ranks.run(restore_distributed, 4, shapes, mesh_shape, placements, path)


def save_fsdp_over_tensor_parallel(row_count, path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    layer = nn.Linear(2, row_count, bias=False)
    layer.weight.data = make_index_tensor((row_count, 2))
    fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    libckpt.save(layer, path)


@pytest.mark.parametrize("row_count", [1, 3, 5, 7, 9])
def test_save_fsdp_over_tensor_parallel_uneven_rows_is_exact(ranks, path, row_count):
    ranks.run(save_fsdp_over_tensor_parallel, 4, row_count, path)

    assert torch.equal(libckpt.load(path)["weight"], make_index_tensor((row_count, 2)))


def save_on_some_ranks(path):
    mesh = DeviceMesh("cpu", [1, 2])
    state = {
        str(p): distribute_tensor(make_index_tensor([5]), mesh, [p])
        for p in (Shard(0), Replicate())
    }
    libckpt.save(state, path)
    libckpt.restore(state, path)


def test_dtensor_on_subset_of_ranks_round_trips(ranks, path):
    ranks.run(save_on_some_ranks, 3, path)

    assert [tensor.tolist() for tensor in libckpt.load(path).values()] == [[0, 1, 2, 3, 4]] * 2


@st.composite
def covering_boxes(draw, shape):
    """Draws a box for each of 4 ranks. The boxes cover `shape`, and may overlap or be empty."""
    boxes = [[(0, extent) for extent in shape]]
    for _ in range(3):
        box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        dim = draw(st.integers(0, len(shape) - 1))
        begin, end = box[dim]
        split_index = draw(st.integers(begin, end))
        halves = (begin, min(end, split_index + draw(st.integers(0, 2)))), (split_index, end)
        boxes += [[*box[:dim], half, *box[dim + 1 :]] for half in halves]
    return boxes


def make_local_shard(full_tensor, boxes):
    box = boxes[dist.get_rank()]
    index = tuple(slice(*interval) for interval in box)
    return libckpt.Shard(full_tensor[index], full_tensor.shape, [begin for begin, _ in box])


def reshard_boxes(shape, saved_boxes, target_boxes, path, share_reads):
    libckpt.save({"w": make_local_shard(make_index_tensor(shape), saved_boxes)}, path)
    shard = make_local_shard(torch.zeros(shape), target_boxes)
    libckpt.restore({"w": shard}, path, share_reads=share_reads)
    assert torch.equal(
        shard.tensor, make_local_shard(make_index_tensor(shape), target_boxes).tensor
    )


@settings(max_examples=40)
@given(st.data(), st.lists(st.integers(1, 9), min_size=1, max_size=3), st.booleans())
def test_restore_random_boxes_from_random_boxes_is_exact(ranks, path, data, shape, share_reads):
    saved_boxes, target_boxes = data.draw(covering_boxes(shape)), data.draw(covering_boxes(shape))

    ranks.run(reshard_boxes, 4, shape, saved_boxes, target_boxes, path, share_reads)

    assert torch.equal(libckpt.load(path)["w"], make_index_tensor(shape))


def cast_shards(path):
    libckpt.save({"w": make_index_tensor((5, 3))}, path)
    state = {"w": make_dtensor(torch.zeros(5, 3, dtype=torch.bfloat16), (2,), ["columns"])}
    libckpt.restore(state, path, cast=True)
    assert torch.equal(state["w"].full_tensor(), make_index_tensor((5, 3)).bfloat16())


def test_restore_dtensor_with_cast_converts_shards(ranks, path):
    ranks.run(cast_shards, 2, path)


class Average:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["tensor"]


def restore_stateful(path):
    libckpt.save(Average(make_dtensor(make_index_tensor((5, 3)), (2,), ["rows"])), path)
    average = Average(make_dtensor(torch.zeros(5, 3), (2,), ["columns"]))
    libckpt.restore(average, path)
    assert average.tensor.placements == (Shard(1),)
    assert torch.equal(average.tensor.full_tensor(), make_index_tensor((5, 3)))


def test_restore_stateful_object_receives_dtensors_with_target_placements(ranks, path):
    ranks.run(restore_stateful, 2, path)


def make_partial_dtensor(rank):
    return DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()])


def make_shards_with_gap(rank):
    return libckpt.Shard(torch.ones(2), [5], [3 * rank])


def make_replicas_with_differing_element(rank):
    values = torch.zeros(300_000)
    values[123_457] = rank
    return libckpt.Shard(values, [300_000], [0])


def make_shards_with_differing_overlap(rank):
    return libckpt.Shard(torch.full([3], rank), [5], [2 * rank])


def make_out_of_bounds_shard(rank):
    return libckpt.Shard(torch.ones(3), [5], [3 * rank])


def make_shards_with_different_shapes(rank):
    return libckpt.Shard(torch.ones(2), [4 + rank], [2 * rank])


def make_shard_on_one_rank(rank):
    return libckpt.Shard(torch.ones(2), [2], [0]) if rank else torch.ones(2)


def make_per_rank_shard(rank):
    return libckpt.PerRank(libckpt.Shard(torch.ones(2), [4], [2 * rank]))


def make_flattened_fsdp(rank):
    return FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))


def save_value(make_value, path):
    libckpt.save({"layer": {"w": make_value(dist.get_rank())}}, path)


@pytest.mark.parametrize(
    ("make_value", "expected_text"),
    [
        (make_partial_dtensor, "partial values"),
        (make_shards_with_gap, "leave a gap"),
        (make_replicas_with_differing_element, "disagree"),
        (make_shards_with_differing_overlap, "disagree"),
        (make_out_of_bounds_shard, "does not fit the global shape"),
        (make_shards_with_different_shapes, "Declare the same dtype and global shape"),
        (make_shard_on_one_rank, "same structure on all ranks"),
        (make_per_rank_shard, "inside a PerRank"),
        (make_flattened_fsdp, "use_orig_params=True"),
    ],
)
def test_save_invalid_shards_error_names_tensor_on_all_ranks(
    ranks, path, make_value, expected_text
):
    for outcome in ranks.try_run(save_value, 2, make_value, path):
        assert isinstance(outcome.error, libckpt.InvalidError), outcome.trace
        assert '"layer/w"' in str(outcome.error)
        assert expected_text in str(outcome.error)
    assert not list(path.parent.iterdir())


def save_twice(path):
    rank, replica = dist.get_rank(), torch.zeros(2)
    state = {
        "w": libckpt.Shard(torch.zeros(2), [4], [2 * rank]),
        "copy": libckpt.Shard(replica, [2], [0]),
    }
    for step in range(2):
        state["w"].tensor.fill_(10 * step + rank)
        libckpt.save(state | {"step": step}, path)
    replica.fill_(rank)
    with pytest.raises(libckpt.InvalidError, match="disagree"):
        libckpt.save(state | {"step": 2}, path)


def test_save_repeated_layout_stores_and_validates_new_values(ranks, path):
    ranks.run(save_twice, 2, path)

    tree = libckpt.load(path)
    assert (tree["w"].tolist(), tree["step"]) == ([10, 10, 11, 11], 1)
