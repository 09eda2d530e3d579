"""Replicas are compared in full, so a checkpoint never mixes the values of several ranks."""

import pytest
import torch
import torch.distributed as dist
from support.states import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import libckpt

# In a 16 MiB float32 tensor: the first, an arbitrary and the last element.
ELEMENT_INDICES = [0, 1_234_567, 2048 * 2048 - 1]


def save_in_mode(state, path, mode):
    if mode == "blocking":
        libckpt.save(state, path)
    else:
        libckpt.save_async(state, path, overlap=mode == "overlap").result()


def make_embedding_state(seed):
    torch.manual_seed(seed)
    model = DistributedDataParallel(nn.Embedding(100_000, 64, max_norm=1))
    return {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=0.1)}


def round_trip_embedding(path, mode):
    source, target = make_embedding_state(0), make_embedding_state(1)
    for step in range(2):
        source["optim"].zero_grad()
        source["model"](torch.tensor([500 + 10 * step + dist.get_rank()])).sum().backward()
        source["optim"].step()
    save_in_mode(source, path, mode)
    libckpt.restore(target, path)
    assert torch.equal(target["model"].module.weight, source["model"].module.weight)
    return target["model"].module.weight[500:520].tolist()


@pytest.mark.parametrize("mode", ["blocking", "background", "overlap"])
def test_save_ddp_embedding_with_max_norm_restores_each_ranks_rows(ranks, path, mode):
    first_rows, second_rows = ranks.run(round_trip_embedding, 2, path, mode)
    assert first_rows != second_rows


def make_linear_state(seed):
    torch.manual_seed(seed)
    model = DistributedDataParallel(nn.Linear(2048, 2048, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.module.weight]["momentum_buffer"] = torch.randn(2048, 2048)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    replica = DTensor.from_local(torch.randn(2048, 2048), mesh, [Replicate()])
    return {"model": model, "optim": optimizer, "dtensor": replica}


def get_replicas(state):
    weight = state["model"].module.weight
    momentum = state["optim"].state[weight]["momentum_buffer"]
    return [weight.detach(), momentum, state["dtensor"].to_local()]


def round_trip_differing_elements(path, mode):
    source, target = make_linear_state(0), make_linear_state(1)
    for tensor, index in zip(get_replicas(source), [*ELEMENT_INDICES[1:], 77_777], strict=True):
        tensor.view(-1)[index] = dist.get_rank()
    save_in_mode(source, path, mode)
    libckpt.restore(target, path)
    assert_same(get_replicas(target), get_replicas(source))


@pytest.mark.parametrize("mode", ["blocking", "background"])
def test_save_replicas_with_one_differing_element_restores_each_ranks_value(ranks, path, mode):
    ranks.run(round_trip_differing_elements, 2, path, mode)


def save_diverged_shard_replicas(path, mode, index):
    mesh = init_device_mesh("cpu", (2, 2))
    local = torch.zeros(2048, 2048)
    local.view(-1)[index] = dist.get_rank() == 3
    save_in_mode({"w": DTensor.from_local(local, mesh, [Replicate(), Shard(0)])}, path, mode)


@pytest.mark.parametrize("mode", ["blocking", "background"])
@pytest.mark.parametrize("index", ELEMENT_INDICES)
def test_save_shard_replicas_with_one_differing_element_is_rejected(ranks, path, mode, index):
    for outcome in ranks.try_run(save_diverged_shard_replicas, 4, path, mode, index):
        assert isinstance(outcome.error, libckpt.InvalidError)
        assert '"w": the shards of ranks 1 and 3' in str(outcome.error)
    assert not path.exists()
