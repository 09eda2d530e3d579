"""Values that differ by rank are never merged. At another world size, `per_rank=` applies."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.states import assert_same
from torch import nn

import libckpt
from libckpt import ByRank, PerRank


def make_local_values(rank):
    return {"seen": torch.full((3,), rank), "position": 100 + rank, "shared": torch.ones(2)}


def save_local_values(path):
    libckpt.save(make_local_values(dist.get_rank()), path)


def restore_local_values(path, **options):
    state = make_local_values(-1)
    report = libckpt.restore(state, path, **options)
    return state, sorted(report.skipped)


def test_restore_undeclared_per_rank_values_returns_each_to_its_rank(ranks, path):
    ranks.run(save_local_values, 2, path)
    assert_same(
        ranks.run(restore_local_values, 2, path), [(make_local_values(r), []) for r in range(2)]
    )


def test_load_and_open_per_rank_values_return_by_rank(ranks, path):
    ranks.run(save_local_values, 2, path)
    per_rank_tensors = ByRank(make_local_values(rank)["seen"] for rank in range(2))
    expected = {"seen": per_rank_tensors, "position": ByRank([100, 101]), "shared": torch.ones(2)}
    assert_same(libckpt.load(path), expected)
    with libckpt.open(path) as checkpoint:
        assert (checkpoint.ranks, checkpoint.info("seen").per_rank) == (2, True)
        assert_same(checkpoint["seen"], per_rank_tensors)
        assert_same(checkpoint.slice("seen")[1:], ByRank(tensor[1:] for tensor in per_rank_tensors))


def restore_one_differing_element(path):
    saved, target = torch.zeros(3 << 20), torch.ones(3 << 20)
    saved[1_234_567] = dist.get_rank()
    libckpt.save({"t": saved}, path)
    libckpt.restore({"t": target}, path)
    return torch.equal(target, saved)


def test_restore_one_differing_element_is_preserved(ranks, path):
    assert ranks.run(restore_one_differing_element, 2, path) == [True, True]


def restore_declared_values(path):
    rank = dist.get_rank()
    libckpt.save({"per_rank": PerRank([torch.arange(rank + 1), rank]), "equal": PerRank(7)}, path)
    target = torch.full((rank + 1,), -1)
    state = {"per_rank": PerRank([target, None]), "equal": PerRank(0)}
    libckpt.restore(state, path)
    return target, state["per_rank"].value[1], state["equal"].value


def test_per_rank_wrapper_equal_values_are_stored_per_rank(ranks, path):
    expected = [(torch.arange(rank + 1), rank, 7) for rank in range(3)]
    assert_same(ranks.run(restore_declared_values, 3, path), expected)
    assert_same(libckpt.load(path)["equal"], ByRank([7, 7, 7]))


@pytest.mark.parametrize("world_size", [1, 3])
def test_restore_other_world_size_without_policy_raises(ranks, path, world_size):
    ranks.run(save_local_values, 2, path)
    for outcome in ranks.try_run(restore_local_values, world_size, path):
        assert isinstance(outcome.error, libckpt.MismatchError)
        assert "per_rank=" in str(outcome.error)
        assert "seen" in str(outcome.error)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(
    ("policy", "state", "skipped"),
    [
        ("rank0", make_local_values(0), []),
        ("skip", make_local_values(-1), ["position", "seen"]),
        ({"pos*": "skip", "*": "rank0"}, make_local_values(0) | {"position": 99}, ["position"]),
    ],
    ids=["rank0", "skip", "by glob"],
)
def test_restore_other_world_size_applies_policy(ranks, path, world_size, policy, state, skipped):
    ranks.run(save_local_values, 2, path)
    results = ranks.run(restore_local_values, world_size, path, per_rank=policy)
    assert_same(results, [(state, skipped)] * world_size)


def test_restore_same_world_size_ignores_policy(ranks, path):
    ranks.run(save_local_values, 2, path)
    results = ranks.run(restore_local_values, 2, path, per_rank="rank0")
    assert_same(results, [(make_local_values(rank), []) for rank in range(2)])


def save_buffers(path):
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
    model.module.running_mean.fill_(10 + dist.get_rank())
    libckpt.save({"model": model}, path)


def restore_buffers(path):
    model = nn.BatchNorm1d(2)
    libckpt.restore({"model": model}, path)
    return model.running_mean[0].item()


@pytest.mark.parametrize("expected", [[10], [10, 11], [10, 10, 10]], ids=len)
def test_restore_buffers_at_other_world_size_uses_rank_0(ranks, path, expected):
    ranks.run(save_buffers, 2, path)
    assert ranks.run(restore_buffers, len(expected), path) == expected


def seed_generators(seed):
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(seed)


def draw_random_numbers():
    return random.random(), np.random.rand(), torch.rand(()).item()


def save_rng(path):
    seed_generators(dist.get_rank())
    libckpt.save({"rng": libckpt.RNG(), "step": 1}, path)
    return draw_random_numbers()


def restore_rng(path):
    seed_generators(99)
    report = libckpt.restore({"rng": libckpt.RNG(), "step": 0}, path)
    return draw_random_numbers(), report.skipped


@pytest.mark.parametrize(
    ("saved_world_size", "target_world_size"), [(2, 1), (2, 2), (2, 3), (1, 2)]
)
def test_restore_rng_continues_existing_ranks_and_skips_new_ranks(
    ranks, path, saved_world_size, target_world_size
):
    expected_results = [(numbers, []) for numbers in ranks.run(save_rng, saved_world_size, path)]
    seed_generators(99)
    assert (
        ranks.run(restore_rng, target_world_size, path)
        == [*expected_results, (draw_random_numbers(), ["rng"])][:target_world_size]
    )


def make_stage(layers, seed, lr=0.01):
    """Returns a pipeline stage: a model with only `layers`, and its optimizer."""
    model = nn.ModuleDict()
    for layer in layers:
        torch.manual_seed(seed + layer)
        model[f"layer{layer}"] = nn.Linear(3, 3)
    return {"model": model, "optim": torch.optim.Adam(model.parameters(), lr)}


def make_stepped_stage(layers):
    state = make_stage(layers, 0)
    sum(parameter.square().sum() for parameter in state["model"].parameters()).backward()
    state["optim"].step()
    return state


def save_stages(path):
    libckpt.save(make_stepped_stage([dist.get_rank()]), path)


def restore_stages(path, layers_by_rank):
    layers = layers_by_rank[dist.get_rank()]
    target, expected = make_stage(layers, 50), make_stepped_stage(layers)
    report = libckpt.restore(target, path)
    assert_same(target["model"].state_dict(), expected["model"].state_dict())
    assert_same(target["optim"].state_dict()["state"], expected["optim"].state_dict()["state"])
    return report.unexpected


@pytest.mark.parametrize("layers", [[[0], [1], [2]], [[2], [0], [1]], [[0, 2], [1]], [[0, 1, 2]]])
def test_restore_pipeline_stages_on_other_ranks_matches_by_name(ranks, path, layers):
    ranks.run(save_stages, 3, path)
    assert ranks.run(restore_stages, len(layers), path, layers) == [[]] * len(layers)


def test_load_pipeline_stages_merges_names(ranks, path):
    ranks.run(save_stages, 3, path)
    assert_same(libckpt.load(path)["model"], make_stepped_stage(range(3))["model"].state_dict())


def swap_stages_with_different_rates(path):
    rank = dist.get_rank()
    libckpt.save(make_stage([rank], 0, lr=[0.1, 0.2][rank]), path)
    target = make_stage([1 - rank], 50)
    libckpt.restore(target, path)
    return target["optim"].param_groups[0]["lr"]


def test_restore_swapped_stages_group_options_follow_parameters(ranks, path):
    assert ranks.run(swap_stages_with_different_rates, 2, path) == [0.2, 0.1]


def restore_local_layer(path):
    libckpt.restore({"model": make_stage([dist.get_rank()], 50)["model"]}, path)


def test_restore_name_in_no_target_raises_on_all_ranks(ranks, path):
    ranks.run(save_stages, 3, path)
    for outcome in ranks.try_run(restore_local_layer, 2, path):
        assert isinstance(outcome.error, libckpt.MismatchError)
        assert "model/layer2" in str(outcome.error)
        assert "model/layer1" not in str(outcome.error)
