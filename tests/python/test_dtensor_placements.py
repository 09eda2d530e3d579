"""libckpt computes the same shard offsets for a DTensor as PyTorch, for any placements."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from support.rank_pool import run_in_subprocess
from support.states import make_index_tensor
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, debug, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import libckpt
from libckpt._layouts import get_dtensor_layout

pytestmark = pytest.mark.skipif(
    not hasattr(debug, "_clear_sharding_prop_cache"), reason="this PyTorch cannot simulate ranks"
)


def simulate_rank(rank, mesh_shape):
    """Returns the device mesh of `rank` under a fake process group, which never communicates."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # The cache contains meshes with the coordinates of the previous rank.
    debug._clear_sharding_prop_cache()
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=math.prod(mesh_shape))
    return init_device_mesh("cpu", mesh_shape, mesh_dim_names=tuple("abc"[: len(mesh_shape)]))


def assert_layout_matches(tensor, description):
    """Each element of `tensor` must equal its row-major index in the full tensor."""
    full, local = make_index_tensor(tensor.shape), tensor._local_tensor.detach()
    layout = get_dtensor_layout(tensor)
    shards = [((0,) * full.ndim, local)] if layout is None else layout.split(local)
    assert sum(shard.numel() for _, shard in shards) == local.numel(), description
    for offset, shard in shards:
        box = tuple(
            slice(start, start + size) for start, size in zip(offset, shard.shape, strict=True)
        )
        assert torch.equal(shard, full[box]), description


def generate_placements(generator, mesh_shape):
    placements = []
    for mesh_dim in range(len(mesh_shape)):
        dim = generator.choice([0, 0, 0, 1])
        fsdp_factor = math.prod(mesh_shape[mesh_dim + 1 :])
        factor = generator.choice([2, 3, fsdp_factor, fsdp_factor])
        strided = _StridedShard(dim, split_factor=factor)
        placements.append(generator.choice([Replicate(), Shard(dim), Shard(dim), strided, strided]))
    return placements


def check_distributed_tensors(mesh_shape):
    generator = random.Random(str(mesh_shape))
    fsdp_placements = [_StridedShard(0, split_factor=math.prod(mesh_shape[1:]))]
    fsdp_placements += [Shard(0)] * (len(mesh_shape) - 1)
    cases = [((row_count, 2), fsdp_placements) for row_count in range(1, 41)]
    for _ in range(40):
        shape = generator.randint(1, 40), generator.randint(1, 7)
        cases.append((shape, generate_placements(generator, mesh_shape)))
    for rank in range(math.prod(mesh_shape)):
        mesh = simulate_rank(rank, mesh_shape)
        for shape, placements in cases:
            full = make_index_tensor(shape)
            tensor = distribute_tensor(full, mesh, placements, src_data_rank=None)
            assert_layout_matches(tensor, f"{shape} {placements} on rank {rank}")


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 3), (3, 4), (2, 2, 2)], ids=str)
def test_layout_generated_placements_equals_distribute_tensor(mesh_shape):
    run_in_subprocess(check_distributed_tensors, mesh_shape)


def check_fsdp_parameters(mesh_shape):
    for rank in range(math.prod(mesh_shape)):
        mesh = simulate_rank(rank, mesh_shape)
        inner_mesh = mesh[mesh.mesh_dim_names[1:]]
        placements = [Shard(0)] * inner_mesh.ndim
        module = nn.Module()
        for row_count in range(1, 14):
            full = make_index_tensor((row_count, 2))
            tensor = distribute_tensor(full, inner_mesh, placements, src_data_rank=None)
            module.register_parameter(f"rows{row_count}", nn.Parameter(tensor))
        fully_shard(module, mesh=mesh["a"])
        for name, parameter in module.named_parameters():
            assert_layout_matches(parameter.detach(), f"{name} on rank {rank}")


@pytest.mark.parametrize("mesh_shape", [(3, 3), (2, 2, 2)], ids=str)
def test_layout_uneven_fsdp_over_tensor_parallel_equals_fsdp_split(mesh_shape):
    run_in_subprocess(check_fsdp_parameters, mesh_shape)


def restore_strided_rows(path):
    placements = [_StridedShard(0, split_factor=4), Shard(0), Shard(0)]
    full = make_index_tensor((9, 2))
    libckpt.save({"w": full}, path)
    for rank in range(8):
        mesh = simulate_rank(rank, (2, 2, 2))
        target = distribute_tensor(torch.zeros(9, 2), mesh, placements, src_data_rank=None)
        libckpt.restore({"w": target}, path, local=True)
        expected = distribute_tensor(full, mesh, placements, src_data_rank=None)
        assert torch.equal(target.to_local(), expected.to_local()), rank


def test_restore_nine_strided_rows_on_eight_ranks_equals_distribute_tensor(path):
    run_in_subprocess(restore_strided_rows, path)
