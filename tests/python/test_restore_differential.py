"""Compares `save` and `restore` with `state_dict` and `load_state_dict`, on generated runs.

Either training continues exactly as in the uninterrupted run, or the restore raises and leaves the
target unchanged.
"""

import random
from dataclasses import replace

import pytest
import torch
from support.generated_runs import OPTIMIZERS, WRAPPERS, Run, generate_specification
from support.states import assert_same

import libckpt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEP_COUNT = 3


def replace_layer(saved_name, target_name):
    """Returns a change that appends one layer to the saved run and another to the target."""

    def change(specification, generator):
        def insert(name):
            layers = specification.layers
            return replace(specification, layers=(*layers, name) if name else layers)

        return insert(saved_name), insert(target_name)

    return change


def replace_field(field, choices):
    def change(specification, generator):
        others = [choice for choice in choices if choice != getattr(specification, field)]
        return specification, replace(specification, **{field: generator.choice(others)})

    return change


def change_groups(**fields):
    def change(specification, generator):
        saved = replace(specification, group_count=generator.randint(2, 3))
        return saved, replace(saved, **fields)

    return change


def add_group(specification, generator):
    return change_groups(dropped_group_count=1)(specification, generator)[::-1]


# Each change maps one specification to a pair: (saved run, target).
EQUIVALENT_CHANGES = {
    "model_wrapper": replace_field("model_wrapper", WRAPPERS),
    "layer_wrapper": replace_field("layer_wrapper", ["none", "compile", "checkpoint"]),
    "parameter_order": replace_field("parameter_order", [-1]),
    "module_version": replace_layer("versioned", "versioned_2"),
    "renamed_key": replace_layer("renamed_key", "renamed_key_2"),
}
OTHER_CHANGES = {
    "group_order": change_groups(group_order=-1),
    "group_members": change_groups(group_shift=1),
    "dropped_group": change_groups(dropped_group_count=1),
    "added_group": add_group,
    "group_count": replace_field("group_count", [1, 2, 3]),
    "optimizer_class": replace_field("optimizer", OPTIMIZERS),
    "added_layer": replace_layer(None, "linear"),
    "dropped_layer": replace_layer("batch_norm", None),
    "dropped_bias": replace_layer("linear", "unbiased"),
    "shape": replace_layer("wide", "narrow"),
    "added_tie": replace_layer("untied", "tied"),
    "dropped_tie": replace_layer("tied", "untied"),
}


def build_target(specification, step_count):
    run = Run(specification, seed=1)
    run.train(step_count)
    return run


def is_pytorch_resume_exact(target, state_dicts, expected):
    try:
        target.load_state_dicts(state_dicts)
        actual = target.train(STEP_COUNT)
    except (KeyError, RuntimeError, ValueError):
        return False
    return len(actual) == len(expected) and all(map(torch.equal, actual, expected))


def check_resume(path, saved_specification, target_specification, generator):
    """Returns the restore's error or None, and whether `load_state_dict` resumes exactly."""
    source = Run(saved_specification, seed=0)
    source.train(generator.randint(1, 4))
    state_dicts = source.copy_state_dicts()
    libckpt.save(source.state, path)
    expected = source.train(STEP_COUNT)

    target_step_count = generator.choice([0, 0, 2])
    reference = build_target(target_specification, target_step_count)
    is_exact_in_pytorch = is_pytorch_resume_exact(reference, state_dicts, expected)

    target = build_target(target_specification, target_step_count)
    snapshot, addresses = target.take_snapshot(), target.list_addresses()
    try:
        libckpt.restore(target.state, path)
    except (libckpt.MismatchError, libckpt.InvalidError) as error:
        assert "partly overwritten" not in str(error)
        assert_same(target.take_snapshot(), snapshot)
        return error, is_exact_in_pytorch
    assert target.list_addresses() == addresses
    assert_same(target.train(STEP_COUNT), expected)
    return None, is_exact_in_pytorch


def check_generated_case(path, seed, change=None):
    generator = random.Random(seed)
    saved = target = generate_specification(generator)
    if change is not None:
        saved, target = change(saved, generator)
    print(f"saved:  {saved}\ntarget: {target}")  # Shown if the test fails.
    return check_resume(path, saved, target, generator)


@pytest.mark.parametrize("seed", range(40))
def test_restore_unchanged_target_resumes_exactly(path, seed):
    error, _ = check_generated_case(path, seed)
    assert error is None


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("change", EQUIVALENT_CHANGES)
def test_restore_equivalent_target_resumes_exactly(path, change, seed):
    error, _ = check_generated_case(path, f"{change} {seed}", EQUIVALENT_CHANGES[change])
    assert error is None


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("change", OTHER_CHANGES)
def test_restore_changed_target_is_exact_or_changes_nothing(path, change, seed):
    error, is_exact_in_pytorch = check_generated_case(
        path, f"{change} {seed}", OTHER_CHANGES[change]
    )
    # PyTorch turns Adam into AdamW when it loads the latter's options. libckpt rejects that.
    if is_exact_in_pytorch and change != "optimizer_class":
        assert error is None


def test_pytorch_reference_resumes_most_unchanged_targets(path):
    """Guards against a vacuous comparison, in which the PyTorch reference never succeeds."""
    assert sum(check_generated_case(path, seed)[1] for seed in range(10)) >= 5
