"""A checkpoint saved under any layout on 1-4 ranks restores under every other layout.

The expected values of a rank come from letting PyTorch shard the same weights in the target
layout. Each Adam moment is an elementwise function of its parameter.
"""

import pytest
import torch
from support import layouts
from support.layouts import (
    JOBS,
    MOMENTS,
    STEP_COUNT,
    build_state,
    get_local_optimizer_state,
    get_local_parameters,
    get_local_tensor,
)

import libckpt


def format_job_name(job):
    return f"{job[0].__name__}-{job[1]}"


def save_layout(layout, path):
    state = build_state(layout, seed=1, lr=0.25)
    layouts.set_moments(state)
    libckpt.save(state, path)


@pytest.fixture(scope="module")
def checkpoint_root(ranks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("layouts")
    for job in JOBS:
        ranks.run(save_layout, job[1], job[0], directory / format_job_name(job))
    return directory


@pytest.mark.parametrize("job", JOBS, ids=format_job_name)
def test_save_any_layout_stores_unsharded_state(checkpoint_root, job):
    net = layouts.Net(seed=1)

    tree = libckpt.load(checkpoint_root / format_job_name(job))

    torch.testing.assert_close(dict(tree["model"]), dict(net.state_dict()), rtol=0, atol=0)
    for name, parameter in net.named_parameters():
        expected = {key: layouts.compute_moment(key, parameter.detach()) for key in MOMENTS}
        expected["step"] = torch.tensor(float(STEP_COUNT))
        torch.testing.assert_close(tree["optim"]["state"][name], expected, rtol=0, atol=0)
    assert [group["lr"] for group in tree["optim"]["param_groups"]] == [0.25, 0.5]


def restore_each_checkpoint(layout, paths):
    expected = build_state(layout, seed=1, lr=0.25)
    layouts.set_moments(expected)
    state = build_state(layout, seed=2, lr=0.1)
    expected_parameters = get_local_parameters(expected)
    for index, path in enumerate(paths):
        for parameter in get_local_parameters(state).values():
            get_local_tensor(parameter.detach()).fill_(-1)
        # Alternate between an empty optimizer state and one that is restored in place.
        for moments in get_local_optimizer_state(state).values():
            for tensor in moments.values():
                get_local_tensor(tensor).fill_(-1)
        if index % 2 == 0:
            get_local_optimizer_state(state).clear()

        libckpt.restore(state, path, share_reads=index % 3 == 0)

        for name, parameter in get_local_parameters(state).items():
            reference, context = expected_parameters[name], f"{path.name}: {name}"
            assert torch.equal(get_local_tensor(parameter), get_local_tensor(reference)), context
            actual = get_local_optimizer_state(state).get(parameter, {})
            moments = get_local_optimizer_state(expected).get(reference, {})
            assert actual.keys() == moments.keys(), context
            for key, value in moments.items():
                assert type(actual[key]) is type(value), (context, key)
                is_equal = torch.equal(get_local_tensor(actual[key]), get_local_tensor(value))
                assert is_equal, (context, key)
        assert [group["lr"] for group in state["optim"].param_groups] == [0.25, 0.5], path.name
        state["optim"].param_groups[0]["lr"] = 0.1


@pytest.mark.parametrize("job", JOBS, ids=format_job_name)
def test_restore_any_layout_from_any_layout_is_exact(ranks, checkpoint_root, job):
    ranks.run(
        restore_each_checkpoint,
        job[1],
        job[0],
        [checkpoint_root / format_job_name(source) for source in JOBS],
    )
