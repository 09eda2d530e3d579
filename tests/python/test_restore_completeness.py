"""Unusual states are either restored completely or rejected, never silently skipped."""

import collections
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

import libckpt


def make_layer(value):
    module = nn.Linear(4, 4, bias=False)
    module.weight.data.fill_(value)
    return module


def test_rename_onto_excluded_name_restores_renamed_entry(path):
    libckpt.save({"model": make_layer(1), "ema": make_layer(2), "step": 3}, path)
    state = {"model": make_layer(0), "step": 0}

    libckpt.restore(state, path, rename={"ema": "model"}, exclude=["model"])

    assert state["model"].weight.unique().tolist() == [2]


def test_exclude_matches_name_after_rename(path):
    libckpt.save({"old": {"a": make_layer(1), "b": make_layer(2)}}, path)
    state = {"new": {"a": make_layer(0), "b": make_layer(0)}}

    libckpt.restore(state, path, rename={"old": "new"}, exclude=["new/b"])

    assert [module.weight[0, 0].item() for module in state["new"].values()] == [1, 0]


def test_restore_nested_generator_continues_in_place(path):
    generator = torch.Generator().manual_seed(1)
    state = {"data": {"generators": [generator], "epoch": 0}}
    libckpt.save(state, path)
    expected = torch.rand(3, generator=generator)

    libckpt.restore(state, path)

    assert torch.equal(torch.rand(3, generator=generator), expected)


Pair = collections.namedtuple("Pair", "model step")


class DictSubclass(dict):
    pass


@dataclasses.dataclass
class ModelHolder:
    model: nn.Module


def test_restore_models_in_named_tuple_and_dict_subclass_in_place(path):
    libckpt.save(
        {"pair": Pair(make_layer(1), 5), "subclass": DictSubclass(nets=[make_layer(2)])}, path
    )
    first, second = make_layer(0), make_layer(0)
    state = {"pair": Pair(first, 0), "subclass": DictSubclass(nets=[second])}

    libckpt.restore(state, path)

    assert (first.weight[0, 0], second.weight[0, 0], state["pair"].step) == (1, 2, 5)


class TupleSubclass(tuple):
    pass


@pytest.mark.parametrize(
    "cls", [DictSubclass, collections.OrderedDict, collections.UserDict, TupleSubclass]
)
def test_save_rejects_container_attribute_that_is_not_an_item(path, cls):
    container = cls([("model", make_layer(1))])
    libckpt.save({"container": container}, path)
    container.step = 5

    with pytest.raises(libckpt.InvalidError, match="attribute 'step'"):
        libckpt.save({"container": container}, path)


def test_save_accepts_container_attribute_that_is_an_item(path):
    container = DictSubclass(model=make_layer(1), step=5)
    vars(container).update(container)

    libckpt.save(container, path)

    assert libckpt.load(path)["step"] == 5


def test_restore_model_inside_plain_object_fills_it_in_place(path):
    libckpt.save({"holder": ModelHolder(make_layer(1))}, path)

    model = make_layer(0)
    libckpt.restore({"holder": ModelHolder(model)}, path)

    assert model.weight[0, 0] == 1
    assert libckpt.load(path, allow=[ModelHolder, nn.Linear])["holder"].model.weight[0, 0] == 1


def test_restore_empty_group_without_moments_restores_options(path):
    def make_state(first_lr, second_lr):
        model = make_layer(0)
        groups = [{"params": model.parameters(), "lr": first_lr}, {"params": [], "lr": second_lr}]
        return {"model": model, "optim": torch.optim.SGD(groups)}

    libckpt.save(make_state(0.5, 0.125), path)
    state = make_state(1, 1)

    libckpt.restore(state, path, exclude=["optim/state"])

    assert [group["lr"] for group in state["optim"].param_groups] == [0.5, 0.125]


def make_many_parameters(stages):
    """Two models share one optimizer. The parameter order depends on the `stages` of the rank."""
    state = {
        key: nn.ParameterDict({f"p{s}_{i}": torch.zeros(1) for s in stages for i in range(600)})
        for key in "ab"
    }
    return state | {
        "optim": torch.optim.SGD([*state["a"].values(), *state["b"].values()], momentum=0.9)
    }


def get_marker_value(key, name):
    return float(10 * (key == "b") + int(name[1]))


def save_many_parameters(path):
    state = make_many_parameters([dist.get_rank()])
    for key in "ab":
        for name, parameter in state[key].items():
            state["optim"].state[parameter]["momentum_buffer"] = torch.tensor(
                [get_marker_value(key, name)]
            )
    libckpt.save(state, path)


def test_restore_stages_with_over_1000_parameters_matches_by_name(ranks, path):
    ranks.run(save_many_parameters, 2, path)
    state = make_many_parameters([0, 1])

    libckpt.restore(state, path)

    for key in "ab":
        for name, parameter in state[key].items():
            assert state["optim"].state[parameter]["momentum_buffer"] == get_marker_value(key, name)


def save_replicated_stages(path):
    norm = nn.BatchNorm1d(1)
    norm.running_mean.fill_(10 + dist.get_rank())
    libckpt.save({"model": nn.ModuleDict({f"stage{dist.get_rank() // 2}": norm})}, path)


def restore_stage(path):
    norm = nn.BatchNorm1d(1)
    libckpt.restore({"model": nn.ModuleDict({f"stage{dist.get_rank() % 2}": norm})}, path)
    return norm.running_mean.item()


def test_restore_stage_buffers_uses_first_rank_that_saved_them(ranks, path):
    ranks.run(save_replicated_stages, 4, path)

    assert ranks.run(restore_stage, 2, path) == [10, 12]
    assert ranks.run(restore_stage, 4, path) == [10, 12, 10, 13]


def resume_experts(path):
    rank = dist.get_rank()
    experts = nn.ModuleList([make_layer(rank), make_layer(rank + 5)])
    state = {"model": experts, "optim": torch.optim.Adam(experts.parameters())}
    experts[rank](torch.ones(4)).sum().backward()
    state["optim"].step()
    libckpt.save(state, path)
    libckpt.restore(state, path)
    return list(state["optim"].state_dict()["state"])


def test_restore_rank_local_parameter_receives_no_moments_of_other_rank(ranks, path):
    assert ranks.run(resume_experts, 2, path) == [[0], [1]]


def resume_memory_bank(path):
    module = make_layer(0)
    module.bank = nn.Parameter(torch.zeros(1_000_000), requires_grad=False)
    model = DistributedDataParallel(module)
    module.bank[20_000] = dist.get_rank()
    libckpt.save(model, path)
    libckpt.restore(model, path)
    return module.bank[20_000].item()


def test_save_parameter_not_synchronized_by_ddp_is_compared_in_full(ranks, path):
    assert ranks.run(resume_memory_bank, 2, path) == [0, 1]


def save_adagrad(path):
    net = nn.Sequential(make_layer(1), make_layer(2))
    model = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
    optimizer = torch.optim.Adagrad(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    libckpt.save({"model": model, "optim": optimizer}, path)


def test_save_empty_flat_shard_omits_unstepped_state(ranks, path):
    ranks.run(save_adagrad, 2, path)

    assert [state["step"] for state in libckpt.load(path)["optim"]["state"].values()] == [1, 1]
