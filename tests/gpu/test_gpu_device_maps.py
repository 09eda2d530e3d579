"""`load(device_map=)`. Save and load are separate jobs, so each load starts with no context."""

import re

import pytest
import torch
from support.gpus import (
    CPU,
    MOMENTS,
    assert_opened,
    assert_tensor_equal,
    get_gpu,
    get_gpu_count,
    make_trained_state,
    make_values,
    use_gpu,
)

import libckpt


def save_state(path, head_gpu):
    libckpt.save(
        make_trained_state(get_gpu(0), head_device=get_gpu(head_gpu)) | {"table": make_values(5)},
        path,
    )


@pytest.fixture(scope="module")
def one_gpu_checkpoint(run_job, tmp_path_factory):
    """A checkpoint with a model and its Adam on GPU 0, and a table on the CPU."""
    path = tmp_path_factory.mktemp("one_gpu") / "checkpoint"
    run_job(save_state, path, 0)
    return path


@pytest.fixture(scope="module")
def two_gpu_checkpoint(run_job, tmp_path_factory):
    """Like `one_gpu_checkpoint`, with the model's head on GPU 1."""
    path = tmp_path_factory.mktemp("two_gpus") / "checkpoint"
    run_job(save_state, path, 1, min_gpu_count=2)
    return path


def check_load(path, device_map, expected_devices):
    """`expected_devices` lists the devices of the embedding, the head and the table."""
    embed, head, table = map(torch.device, expected_devices.split())
    loaded = libckpt.load(path, device_map=device_map)
    assert_opened(embed, head, table)
    assert_tensor_equal(loaded["table"], make_values(5), table, "table")

    expected = make_trained_state(CPU)
    keys = loaded["optim"]["param_groups"][0]["params"]
    for key, (name, parameter) in zip(keys, expected["model"].named_parameters(), strict=True):
        device = embed if name.startswith("embed") else head
        entry, saved = loaded["optim"]["state"][key], expected["optim"].state[parameter]
        assert_tensor_equal(loaded["model"][name], parameter.detach(), device, name)
        for moment in MOMENTS:
            assert_tensor_equal(entry[moment], saved[moment], device, f"{name}/{moment}")
        assert_tensor_equal(entry["step"], saved["step"], CPU, f"{name}/step")


def count_required_gpus(device_map, expected_devices):
    return 1 + max(
        map(int, re.findall(r"cuda:(\d)", f"{device_map} {expected_devices}")), default=0
    )


@pytest.mark.parametrize(
    ("device_map", "expected_devices"),
    [
        ("cpu", "cpu cpu cpu"),
        ("meta", "meta meta meta"),
        ("cuda:0", "cuda:0 cuda:0 cuda:0"),
        ("cuda:1", "cuda:1 cuda:1 cuda:1"),
        (get_gpu(0), "cuda:0 cuda:0 cuda:0"),
        (get_gpu(1), "cuda:1 cuda:1 cuda:1"),
        ("saved", "cuda:0 cuda:0 cpu"),
        ({"cuda:*": "cuda:0"}, "cuda:0 cuda:0 cpu"),
        ({"cuda:0": "cpu", "cpu": get_gpu(0)}, "cpu cpu cuda:0"),
        ({"model/embed*": "cuda:0"}, "cuda:0 cpu cpu"),
        ({"model/embed*": "meta", "*": "cuda:0"}, "meta cuda:0 cuda:0"),
        ({"model/head*": "cpu", "cuda:0": "saved"}, "cuda:0 cpu cpu"),
        ({"cuda:0": "saved", "model/head*": "cpu"}, "cuda:0 cuda:0 cpu"),
    ],
    ids=repr,
)
def test_load_device_map_from_one_gpu_selects_devices(
    run_job, one_gpu_checkpoint, device_map, expected_devices
):
    run_job(
        check_load,
        one_gpu_checkpoint,
        device_map,
        expected_devices,
        min_gpu_count=count_required_gpus(device_map, expected_devices),
    )


@pytest.mark.parametrize(
    ("device_map", "expected_devices"),
    [
        ("saved", "cuda:0 cuda:1 cpu"),
        ({"cuda:0": "cuda:1", "cuda:1": "cuda:0"}, "cuda:1 cuda:0 cpu"),
        ({"cuda:1": "cuda:1"}, "cpu cuda:1 cpu"),
        ({"cuda:*": "cuda:2"}, "cuda:2 cuda:2 cpu"),
        ({"cuda:1": "cuda:3", "cuda:*": "cuda:2"}, "cuda:2 cuda:3 cpu"),
        ({"cuda:*": "cuda:2", "cuda:1": "cuda:3"}, "cuda:2 cuda:2 cpu"),
        ({"model/embed*": "cuda:3", "*": "cuda:2"}, "cuda:3 cuda:2 cuda:2"),
    ],
    ids=repr,
)
def test_load_device_map_from_two_gpus_selects_devices(
    run_job, two_gpu_checkpoint, device_map, expected_devices
):
    run_job(
        check_load,
        two_gpu_checkpoint,
        device_map,
        expected_devices,
        min_gpu_count=count_required_gpus(device_map, expected_devices),
    )


each_local_alias = pytest.mark.parametrize(
    "local_alias", ["local", "cuda", torch.device("cuda")], ids=repr
)
TORCHRUN_VARIABLES = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}


@pytest.mark.gpu_job(min_gpu_count=2)
@each_local_alias
def test_local_with_current_context_uses_its_gpu(one_gpu_checkpoint, local_alias):
    use_gpu(1)
    check_load(one_gpu_checkpoint, local_alias, "cuda:1 cuda:1 cuda:1")


@pytest.mark.gpu_job(min_gpu_count=2, env=TORCHRUN_VARIABLES)
def test_local_current_context_overrides_launcher(one_gpu_checkpoint):
    use_gpu(0)
    check_load(one_gpu_checkpoint, "local", "cuda:0 cuda:0 cuda:0")


@pytest.mark.parametrize("env", [{}, TORCHRUN_VARIABLES], ids=["no launcher", "local rank 1"])
def test_local_with_one_visible_gpu_uses_it(run_job, one_gpu_checkpoint, env):
    run_job(
        check_load, one_gpu_checkpoint, "local", "cuda:0 cuda:0 cuda:0", visible_gpus=[-1], env=env
    )


@pytest.mark.parametrize(
    "env", [TORCHRUN_VARIABLES, {"LOCAL_RANK": "1"}], ids=["torchrun", "LOCAL_RANK"]
)
def test_local_without_context_uses_local_rank(run_job, one_gpu_checkpoint, env):
    run_job(
        check_load,
        one_gpu_checkpoint,
        {"cuda:*": "local"},
        "cuda:1 cuda:1 cpu",
        min_gpu_count=2,
        env=env,
    )


def check_load_rejected(path, device_map, message_pattern=None):
    with pytest.raises(libckpt.Error, match=message_pattern):
        libckpt.load(path, device_map=device_map)
    assert_opened()


@each_local_alias
def test_local_ambiguous_among_several_gpus_raises(run_job, one_gpu_checkpoint, local_alias):
    run_job(check_load_rejected, one_gpu_checkpoint, local_alias, min_gpu_count=2)


@pytest.mark.parametrize("target", ["local", "saved", "cuda:0"])
def test_gpu_target_without_visible_gpu_raises(run_job, one_gpu_checkpoint, target):
    run_job(check_load_rejected, one_gpu_checkpoint, target, visible_gpus=[])


def test_glob_without_match_raises(run_job, one_gpu_checkpoint):
    device_map = {"model/embed*": "cuda:0", "model/decoder*": "cuda:0"}
    run_job(check_load_rejected, one_gpu_checkpoint, device_map, "model/decoder")


@pytest.mark.gpu_job
def test_missing_gpu_raises(one_gpu_checkpoint):
    missing = f"cuda:{get_gpu_count()}"
    check_load_rejected(one_gpu_checkpoint, {"model/embed*": "cuda:0", "*": missing}, missing)


def test_missing_saved_gpu_raises(run_job, two_gpu_checkpoint):
    run_job(check_load_rejected, two_gpu_checkpoint, "saved", "cuda:1", visible_gpus=[0])
