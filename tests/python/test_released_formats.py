"""Checkpoints of every released format version load completely. Never regenerate released/."""

import collections
import fractions
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from support.states import assert_same
from torch import nn
from torch.distributed.fsdp import fully_shard

import libckpt

VERSION_1 = Path(__file__).with_name("released") / "version-1"
VERSION_1_RUN = VERSION_1.with_name("version-1-run")
VERSION_1_OBJECTS = VERSION_1.with_name("version-1-objects")

VALUES = {
    "scalars": [None, True, -7, 2**70, 0.5, 1j, "é", b"\0"],
    "containers": [(1,), {2}, collections.Counter("aab"), collections.deque([3], 4), Path("a/b")],
    "array": np.arange(6, dtype=np.int16).reshape(2, 3),
    "bfloat16": torch.tensor([1.5, -2], dtype=torch.bfloat16),
    "empty": torch.zeros(0, 2),
    7: "an integer key",
}


def make_tied_model():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    return model


def write_version_1(path):
    """Wrote released/version-1, on two ranks."""
    rank, model = dist.get_rank(), make_tied_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.25)
    model[0].weight.data.fill_(3)
    model[0].weight.grad = torch.full((2, 2), 2.0)
    optimizer.step()
    state = {
        "model": model,
        "optim": optimizer,
        "values": VALUES,
        "shard": libckpt.Shard(torch.full((2, 3), rank), (4, 3), (2 * rank, 0)),
        "own": libckpt.PerRank(torch.tensor([rank])),
        "pickled": fractions.Fraction(1, 3),
    }
    libckpt.save(state, path)


def test_load_version_1_returns_all_values(ckpt):
    tree = libckpt.load(VERSION_1, allow=[fractions.Fraction])

    assert_same(tree["values"], VALUES)
    assert tree["shard"].tolist() == [[0] * 3] * 2 + [[1] * 3] * 2
    assert [tensor.tolist() for tensor in tree["own"]] == [[0], [1]]
    assert tree["pickled"] == fractions.Fraction(1, 3)
    assert tree["model"]["0.weight"] is tree["model"]["1.weight"]
    assert ckpt("verify", VERSION_1).returncode == 0


def test_restore_version_1_updates_model_and_optimizer():
    model = make_tied_model()
    optimizer = torch.optim.SGD(model.parameters())

    libckpt.restore({"model": model, "optim": optimizer}, VERSION_1)

    assert model[0].weight.tolist() == [[2, 2], [2, 2]]
    assert optimizer.state[model[0].weight]["momentum_buffer"].tolist() == [[2, 2], [2, 2]]
    assert optimizer.param_groups[0]["momentum"] == 0.25


def make_run_state(step):
    """Covers what version-1 does not: codecs, reused parts and less common value types."""
    integers = torch.arange(1024) % 7
    return {
        "frozen": torch.arange(40_000, dtype=torch.int32) * 40_503 % 65_521 // 8_192,
        "planes": [integers.to(t) + step for t in (torch.uint8, torch.bfloat16, torch.complex128)],
        "blocks": torch.full((600_000,), step, dtype=torch.uint8),
        "values": [range(1, 9, 2), frozenset([1]), bytearray(b"a"), torch.Size([2]), torch.int8],
        "numpy": [np.float16(1), np.array(["a", "bc"]), np.dtype("<u2")],
        "ordered": collections.OrderedDict({"": 1, "a/b": 2, ("c", 1): 3}),
    }


def write_version_1_run(path):
    """Wrote released/version-1-run, on two ranks. Only step 2 was retained."""
    rank = dist.get_rank()
    random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
    norm = nn.BatchNorm1d(2)
    norm.running_mean += rank
    other_entries = {
        "norm": norm,
        "rng": libckpt.RNG(),
        "stage": {f"only{rank}": torch.ones(1) * rank},
    }
    with libckpt.Manager(path, keep=1, reuse=True, compress=True) as manager:
        for step in (1, 2):
            manager.save(step, make_run_state(step) | other_entries, metrics={"loss": 1 / step})


def test_restore_version_1_with_compression_and_reuse_is_exact(ckpt):
    manager = libckpt.Manager(VERSION_1_RUN)
    state = make_run_state(0) | {"norm": nn.BatchNorm1d(2), "rng": libckpt.RNG()}
    state["frozen"].zero_()
    state["values"] = state["numpy"] = state["ordered"] = None

    assert (manager.restore_latest(state), manager.metrics(2)) == (2, {"loss": 0.5})

    assert_same({key: state[key] for key in make_run_state(2)}, make_run_state(2))
    assert random.random() == random.Random(0).random()
    tree = libckpt.load(manager.path(2))
    assert [mean.tolist() for mean in tree["norm"]["running_mean"]] == [[0, 0], [1, 1]]
    assert tree["stage"].keys() == {"only0", "only1"}
    assert any(manager.path(2).glob("part-*-1.libckpt"))
    assert ckpt("verify", VERSION_1_RUN).returncode == 0


def make_objects(seed):
    """Uses the attributes `unset_buffers`, `replicated` and `algorithm`, and DTensor tags."""
    torch.manual_seed(seed)
    norm, sharded = nn.BatchNorm1d(2), fully_shard(nn.Linear(3, 4, bias=False))
    norm.register_buffer("cache", None if seed == 0 else torch.ones(1))
    return {"norm": norm, "sharded": sharded, "optim": torch.optim.Adafactor(sharded.parameters())}


def make_stepped_objects():
    state = make_objects(seed=0)
    state["norm"].running_mean += dist.get_rank()
    weight = state["sharded"].weight
    state["optim"].state[weight] = {
        "step": torch.tensor(1.0),
        "row_var": weight.detach()[:, :1] * 2,
    }
    return state


def write_version_1_objects(path):
    """Wrote released/version-1-objects, on two ranks."""
    libckpt.save(make_stepped_objects(), path)


def restore_objects():
    state = make_objects(seed=1)
    libckpt.restore(state, VERSION_1_OBJECTS)
    weight = state["sharded"].weight
    row_var = state["optim"].state[weight]["row_var"]
    assert state["norm"].cache is None
    assert state["norm"].running_mean.tolist() == [dist.get_rank()] * 2
    assert row_var.placements == weight.placements
    assert torch.equal(row_var.full_tensor(), weight.full_tensor()[:, :1] * 2)


def test_restore_version_1_with_object_attributes_is_exact(ranks):
    ranks.run(restore_objects, 2)
    assert libckpt.load(VERSION_1_OBJECTS)["norm"]["running_mean"].tolist() == [0, 0]
