"""Equal replicas are written once, with the I/O split among ranks. Diverged ones are all stored."""

import pytest
import torch
import torch.distributed as dist
from support.states import Net, assert_same, list_part_files, take_state_snapshot, train_model
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import libckpt


def make_ddp_state(seed, group=None):
    model = DistributedDataParallel(Net(seed), process_group=group)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.01)}


def train_on_local_data(state, steps):
    train_model(state["model"], state["optim"], [10 * step + dist.get_rank() for step in steps])


def save_wide_model(path, layer_count, width, uses_ddp):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layer_count)))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    wrapped = DistributedDataParallel(model) if uses_ddp else model
    libckpt.save({"model": wrapped, "optim": optimizer}, path)
    assert_same(libckpt.load(path)["model"], model.state_dict())


@pytest.mark.parametrize("world_size", [2, 3, 4])
@pytest.mark.parametrize(("layer_count", "width"), [(24, 512), (1, 2560)], ids=["many", "one"])
def test_save_ddp_replicas_are_written_once_and_balanced(
    ranks, path, world_size, layer_count, width
):
    ranks.run(save_wide_model, world_size, path, layer_count, width, uses_ddp=True)
    sizes = [part.stat().st_size for part in list_part_files(path)]
    assert sizes == pytest.approx(
        [2 * layer_count * width * width * 4 / world_size] * world_size, rel=0.15
    )
    assert sum(sizes) == pytest.approx(2 * layer_count * width * width * 4, rel=0.01)


def test_save_undeclared_equal_values_are_written_once(ranks, path):
    ranks.run(save_wide_model, 3, path, 4, 512, uses_ddp=False)
    assert sum(p.stat().st_size for p in list_part_files(path)) == pytest.approx(8 << 20, rel=0.01)


def train_and_save(path):
    state = make_ddp_state(0)
    train_on_local_data(state, range(3))
    libckpt.save(state, path)
    at_save = take_state_snapshot(state)
    train_on_local_data(state, range(3, 6))
    return at_save, take_state_snapshot(state)


def restore_and_train(path):
    state = make_ddp_state(1)
    libckpt.restore(state, path)
    at_restore = take_state_snapshot(state)
    train_on_local_data(state, range(3, 6))
    return at_restore, take_state_snapshot(state)


def test_resume_ddp_is_bit_exact(ranks, path):
    expected = ranks.run(train_and_save, 2, path)
    assert_same(ranks.run(restore_and_train, 2, path), expected)


@pytest.mark.parametrize(("saved_world_size", "target_world_size"), [(2, 3), (4, 1), (1, 4)])
def test_restore_ddp_other_world_size_is_exact(ranks, path, saved_world_size, target_world_size):
    expected, _ = ranks.run(train_and_save, saved_world_size, path)[0]
    for restored, _ in ranks.run(restore_and_train, target_world_size, path):
        assert_same(restored, expected)


def restore_diverged_replicas(path):
    saved, target = make_ddp_state(0), make_ddp_state(1)
    train_on_local_data(saved, range(2))
    layer = saved["model"].module.a
    layer.weight.data += dist.get_rank()
    saved["optim"].state[layer.bias]["exp_avg"] += dist.get_rank()
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))
    return layer.weight.detach()


def test_save_diverged_replicas_are_stored_per_rank(ranks, path):
    weights = ranks.run(restore_diverged_replicas, 3, path)
    loaded = libckpt.load(path)["model"]
    assert_same(loaded["a.weight"], libckpt.ByRank(weights))
    assert isinstance(loaded["b.weight"], torch.Tensor)


def restore_ddp_in_pairs(path):
    group, _ = dist.new_subgroups(2)
    pair = dist.get_rank() // 2
    saved, target = make_ddp_state(pair, group), make_ddp_state(9, group)
    train_on_local_data(saved, range(2))
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert_same(take_state_snapshot(target), take_state_snapshot(saved))
    return target["model"].module.a.weight.tolist()


def test_restore_ddp_subgroups_preserves_weights_of_each_group(ranks, path):
    weights = ranks.run(restore_ddp_in_pairs, 4, path)
    assert weights[0] == weights[1] != weights[2] == weights[3]
