"""Random number generators and data loaders continue from their saved position."""

import itertools
import random

import numpy as np
import pytest
import torch
from support.states import assert_same, save_and_load
from torchdata.stateful_dataloader import StatefulDataLoader

import libckpt


def draw_random_numbers():
    return [random.gauss(0, 1), random.random(), np.random.randn(3), torch.randn(5)]


def test_restore_rng_continues_all_global_generators(path):
    draw_random_numbers()  # Leaves a cached Gaussian in Python's generator and in NumPy's.
    libckpt.save({"rng": libckpt.RNG()}, path)
    expected = draw_random_numbers()
    libckpt.restore({"rng": libckpt.RNG()}, path)
    assert_same(draw_random_numbers(), expected)


def test_load_raw_generator_states_needs_no_allow_list(path):
    loaded = save_and_load([random.getstate(), np.random.get_state(), torch.get_rng_state()], path)
    expected = draw_random_numbers()
    random.setstate(loaded[0])
    np.random.set_state(loaded[1])
    torch.set_rng_state(loaded[2])
    assert_same(draw_random_numbers(), expected)


@pytest.mark.parametrize(
    ("saved_key", "native_key"), [("random", "python"), ("numpy", "numpy"), ("cpu", "torch")]
)
def test_restore_rng_sets_only_saved_generators(path, saved_key, native_key):
    rng = libckpt.RNG()
    saved = rng.state_dict()[native_key]
    libckpt.save({"rng": {saved_key: saved}}, path)
    draw_random_numbers()
    expected = rng.state_dict() | {native_key: saved}
    libckpt.restore({"rng": rng}, path)
    assert_same(rng.state_dict(), expected)


def test_restore_rng_unknown_generator_error_names_it(path):
    libckpt.save({"rng": {"xla": 1}}, path)
    with pytest.raises(libckpt.MismatchError, match=r"no generator called.*xla"):
        libckpt.restore({"rng": libckpt.RNG()}, path)


def test_save_and_load_do_not_advance_generators(path):
    state = {"rng": libckpt.RNG(), "w": torch.ones(2)}
    before = state["rng"].state_dict()
    save_and_load(state, path)
    assert_same(state["rng"].state_dict(), before)


@pytest.mark.parametrize(
    ("make_generator", "sample"),
    [
        (random.Random, lambda g: g.random()),
        (np.random.default_rng, lambda g: g.random(3)),
        (np.random.RandomState, lambda g: g.rand(3)),
        (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand(3, generator=g)),
    ],
    ids=["python", "numpy", "legacy numpy", "torch"],
)
def test_restore_generator_object_continues_in_place(path, make_generator, sample):
    saved, target = make_generator(0), make_generator(1)
    sample(saved)
    libckpt.save({"generator": saved}, path)
    libckpt.restore({"generator": target}, path)
    assert_same(sample(target), sample(saved))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("worker_count", [0, 2])
def test_restore_stateful_data_loader_continues_epoch(path, worker_count):
    def make_loader(seed):
        torch.manual_seed(seed)
        return StatefulDataLoader(range(40), batch_size=4, shuffle=True, num_workers=worker_count)

    saved = make_loader(0)
    batches = iter(saved)
    list(itertools.islice(batches, 3))
    libckpt.save({"data": saved}, path)
    remaining_batches = [next(batches) for _ in range(7)]
    target = make_loader(1)
    libckpt.restore({"data": target}, path)
    assert_same(list(target), remaining_batches)
