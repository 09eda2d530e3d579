"""Directories that DeepSpeed writes on CPU ranks, with its universal converter as the oracle."""

import shutil

import pytest
import torch
from support.deepspeed_training import (
    Model,
    convert_to_universal,
    make_batch,
    make_optimizer,
    train_and_save,
)
from support.formats import assert_success, parse_json_output
from support.states import assert_same, flip_bit
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import libckpt

TAG = "global_step2"
OPTIMIZER_FILE = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL_FILE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"

# The rank count, the ZeRO options, and the other arguments of train_and_save().
CASES = {
    "stage1-2ranks": (2, {"stage": 1}, {}),
    "stage2-2ranks": (2, {"stage": 2}, {}),
    "stage3-2ranks": (2, {"stage": 3}, {}),
    "stage1-3ranks": (3, {"stage": 1}, {}),
    "stage2-3ranks": (3, {"stage": 2}, {}),
    "stage3-3ranks": (3, {"stage": 3, "sub_group_size": 5}, {}),
    "stage2-round-robin": (3, {"stage": 2, "round_robin_gradients": True}, {}),
    "stage2-bf16": (2, {"stage": 2, "parameter_alignment": True}, {"bf16": True}),
    "stage3-bf16": (2, {"stage": 3}, {"bf16": True}),
    "stage3-later": (2, {"stage": 3}, {"step_count": 3, "tag": TAG}),
    "stage2-later": (2, {"stage": 2}, {"step_count": 3, "tag": TAG}),
    "stage3-no-frozen": (2, {"stage": 3}, {"exclude_frozen_parameters": True}),
    "stage2-no-step": (2, {"stage": 2}, {"step_count": 0}),
    "stage2-elastic": (2, {"stage": 2, "elastic_checkpoint": True}, {}),
    "stage0": (2, {"stage": 0}, {}),
}
FLOAT32_CASES = [name for name in CASES if name.endswith("ranks")]


@pytest.fixture(scope="module")
def get_checkpoint(ranks, tmp_path_factory):
    """Returns the directory of a case, and the losses of the two steps after its save."""
    cache = {}

    def get(case):
        if case not in cache:
            rank_count, zero_options, options = CASES[case]
            directory = tmp_path_factory.mktemp(case)
            losses = ranks.run(
                train_and_save, rank_count, directory, zero_options, timeout_seconds=180, **options
            )
            cache[case] = directory, losses[0]
        return cache[case]

    return get


@pytest.fixture
def copy_checkpoint(get_checkpoint, path):
    return lambda case: shutil.copytree(get_checkpoint(case)[0], path)


@pytest.mark.parametrize("case", [*FLOAT32_CASES, "stage2-bf16", "stage3-bf16"])
def test_load_zero_matches_universal_converter(case, get_checkpoint, ranks, tmp_path):
    directory, _ = get_checkpoint(case)
    (expected,) = ranks.run(convert_to_universal, 1, directory / TAG, tmp_path / "universal")
    state = libckpt.load(directory)
    model = Model()
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert list(state["model"]) == list(model.state_dict())
    assert state["optim"]["state"].keys() == trainable.keys()
    assert [group["params"] for group in state["optim"]["param_groups"]] == [
        [name for name, p in trainable.items() if (p.ndim > 1) == is_matrix]
        for is_matrix in (True, False)
    ]
    for name, parameter in trainable.items():
        actual = {"fp32": state["model"][name], **state["optim"]["state"][name]}
        assert actual["step"] == 2
        for key in ("fp32", "exp_avg", "exp_avg_sq"):
            assert_same(actual[key], expected[name][key].view(parameter.shape), f"{name}/{key}")
    assert state["model"]["head.weight"] is state["model"]["embedding.weight"]
    initial = (model.bfloat16() if "bf16" in case else model).state_dict()
    for name in ("frozen.weight", "frozen.bias", "counter"):
        assert_same(state["model"][name], initial[name], name)
    assert (state["epoch"], state["global_steps"], state["sched"]["last_epoch"]) == (5, 2, 2)


def test_load_round_robin_layout_matches_default_layout(get_checkpoint):
    # The universal converter is no oracle here: it mixes up the reordered parameters.
    actual = libckpt.load(get_checkpoint("stage2-round-robin")[0])
    expected = libckpt.load(get_checkpoint("stage2-3ranks")[0])
    assert actual["optim"]["param_groups"] == expected["optim"]["param_groups"]
    torch.testing.assert_close(actual["model"], expected["model"])
    torch.testing.assert_close(actual["optim"]["state"], expected["optim"]["state"])


def resume_under_fsdp2(directory, shard_columns=False):
    """Returns the full restored tensors, and the losses of the next two steps."""
    model = Model(seed=1)
    world_size = torch.distributed.get_world_size()

    def choose_placement(parameter):
        can_split = parameter.ndim == 3 and parameter.shape[2] % world_size == 0
        return Shard(2) if shard_columns and can_split else None

    fully_shard(
        model, mesh=init_device_mesh("cpu", (world_size,)), shard_placement_fn=choose_placement
    )
    optimizer, scheduler = make_optimizer(model)
    state = {"model": model, "optim": optimizer, "sched": scheduler}
    libckpt.restore(state, directory, share_reads=shard_columns)
    restored = {
        name: {
            "weight": parameter.full_tensor().detach(),
            **{
                k: v.full_tensor()
                for k, v in optimizer.state.get(parameter, {}).items()
                if k != "step"
            },
        }
        for name, parameter in model.named_parameters()
    }
    losses = []
    for step in (2, 3):
        loss = model(make_batch(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return restored, losses


@pytest.mark.parametrize("case", FLOAT32_CASES)
def test_restore_zero_under_fsdp2_at_other_rank_count_continues_run(case, get_checkpoint, ranks):
    directory, expected_losses = get_checkpoint(case)
    saved = libckpt.load(directory)
    rank_count = 3 if CASES[case][0] == 2 else 2
    for restored, losses in ranks.run(resume_under_fsdp2, rank_count, directory, rank_count == 2):
        for name, tensors in restored.items():
            expected = {"weight": saved["model"][name], **saved["optim"]["state"].get(name, {})}
            expected.pop("step", None)
            assert_same(tensors, expected, name)
        # Averaging over another number of ranks rounds the gradients differently.
        assert losses == pytest.approx(expected_losses, rel=1e-5)


@pytest.mark.parametrize("case", ["stage2-3ranks", "stage3-3ranks"])
def test_read_zero_slices_and_strided_targets_match_full_tensors(case, get_checkpoint):
    directory, _ = get_checkpoint(case)
    expected = libckpt.load(directory)["model"]
    name = "convolution.weight"
    with libckpt.open(directory) as checkpoint:
        for index in [(slice(2, 6), slice(1, 4), slice(2, 4)), (slice(None), slice(6, 7))]:
            assert_same(checkpoint.slice(f"model/{name}")[index], expected[name][index].clone())
    model = Model(seed=1)
    weight = model.convolution.weight
    weight.data = weight.data.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    libckpt.restore(model, directory)
    for key, tensor in model.state_dict().items():
        assert torch.equal(tensor, expected[key]), key


@pytest.mark.parametrize("case", ["stage2-bf16", "stage3-3ranks"])
def test_commands_on_zero_keep_all_state(case, get_checkpoint, ckpt, tmp_path):
    directory, _ = get_checkpoint(case)
    summary = parse_json_output(ckpt("inspect", directory, "--stats", "--json"))
    assert (summary["format"], summary["ranks"]) == ("deepspeed", CASES[case][0])
    assert_success(ckpt("verify", directory))
    for output in ("native", "out.pt", "out.safetensors"):
        assert_success(ckpt("convert", directory / TAG, tmp_path / output))
        assert_success(ckpt("diff", directory, tmp_path / output))
    assert_success(ckpt("remap", directory, tmp_path / "remapped", "--map", "cpu=cuda:0"))
    assert_same(libckpt.load(tmp_path / "remapped")["optim"], libckpt.load(directory)["optim"])


@pytest.mark.parametrize(
    ("case", "file_name"),
    [
        ("stage1-3ranks", OPTIMIZER_FILE.format(0)),
        ("stage1-3ranks", OPTIMIZER_FILE.format(2)),
        ("stage1-3ranks", "mp_rank_00_model_states.pt"),
        ("stage3-3ranks", OPTIMIZER_FILE.format(1)),
        ("stage3-3ranks", MODEL_FILE.format(2)),
    ],
)
def test_load_zero_without_rank_file_names_it(case, file_name, copy_checkpoint):
    directory = copy_checkpoint(case)
    (directory / TAG / file_name).unlink()
    with pytest.raises(libckpt.DamagedError, match=f'{file_name}" is missing'):
        libckpt.load(directory)


@pytest.mark.parametrize(
    ("file_name", "layout"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("offloaded_tensors", "NVMe offloading"),
    ],
)
def test_load_unsupported_layout_names_it(file_name, layout, copy_checkpoint):
    directory = copy_checkpoint("stage2-2ranks")
    (directory / TAG / file_name).touch()
    with pytest.raises(libckpt.InvalidError, match=f"{layout}.*{file_name}"):
        libckpt.load(directory)


@pytest.mark.parametrize(
    ("stage", "file_name"),
    [(2, OPTIMIZER_FILE.format(1)), (3, OPTIMIZER_FILE.format(1)), (3, MODEL_FILE.format(1))],
)
def test_load_zero_with_file_of_other_step_raises(
    stage, file_name, get_checkpoint, copy_checkpoint
):
    directory = copy_checkpoint(f"stage{stage}-2ranks")
    shutil.copy(get_checkpoint(f"stage{stage}-later")[0] / TAG / file_name, directory / TAG)
    with pytest.raises(libckpt.DamagedError, match=f"{file_name}.*different saves"):
        libckpt.load(directory)


def test_corrupt_partition_fails_verify_and_partial_conversion(copy_checkpoint, ckpt, tmp_path):
    directory = copy_checkpoint("stage3-2ranks")
    file = directory / TAG / OPTIMIZER_FILE.format(0)
    first_values = libckpt.load(directory)["model"]["embedding.weight"][0].numpy().tobytes()
    flip_bit(file, file.read_bytes().index(first_values))
    result = ckpt("verify", directory)
    assert result.returncode == 1
    assert file.name in result.stdout
    result = ckpt(
        "convert", directory, tmp_path / "out.pt", "--select", "model", "--exclude", "convolution.*"
    )
    assert result.returncode != 0
    assert "CRC32" in result.stderr
    assert not (tmp_path / "out.pt").exists()


def test_convert_zero3_model_file_alone_raises(get_checkpoint, ckpt, tmp_path):
    file = get_checkpoint("stage3-2ranks")[0] / TAG / MODEL_FILE.format(0)
    result = ckpt("convert", file, tmp_path / "out.safetensors", "--select", "module")
    assert result.returncode != 0
    assert "Give the path of its directory" in result.stderr


def test_load_zero3_with_excluded_frozen_parameters_omits_them(get_checkpoint):
    weights = libckpt.load(get_checkpoint("stage3-no-frozen")[0])["model"]
    assert Model().state_dict().keys() - weights.keys() == {"frozen.weight", "frozen.bias"}


def test_load_zero_before_first_step_has_initial_weights(get_checkpoint):
    state = libckpt.load(get_checkpoint("stage2-no-step")[0])
    assert_same(dict(state["model"]), dict(Model().state_dict()))
    assert state["optim"]["state"] == {}


def test_elastic_optimizer_state_is_rejected_but_weights_are_read(get_checkpoint, ckpt, tmp_path):
    directory, _ = get_checkpoint("stage2-elastic")
    result = ckpt("convert", directory, tmp_path / "out.pt")
    assert result.returncode != 0
    assert "elastic_checkpoint" in result.stderr
    assert_success(ckpt("convert", directory, tmp_path / "out.pt", "--select", "model"))
    expected = libckpt.load(get_checkpoint("stage2-2ranks")[0])["model"]
    assert_same(dict(torch.load(tmp_path / "out.pt")), dict(expected))


def test_restore_deepspeed_without_zero_continues_run(get_checkpoint, ranks):
    directory, expected_losses = get_checkpoint("stage0")
    _, losses = ranks.run(resume_under_fsdp2, 3, directory)[0]
    assert losses == pytest.approx(expected_losses, rel=1e-5)


def test_trainer_directory_with_zero_has_master_and_saved_weights(copy_checkpoint):
    directory = copy_checkpoint("stage3-bf16")
    masters = libckpt.load(directory)["model"]
    saved_model = Model(seed=2).bfloat16()
    torch.save(saved_model.state_dict(), directory / "pytorch_model.bin")
    (directory / "trainer_state.json").write_text('{"global_step": 2}')
    state = libckpt.load(directory)
    assert_same(state["model"], masters)
    assert_same(dict(state["saved_model"]), dict(saved_model.state_dict()))

    (directory / TAG / f"bf16_{OPTIMIZER_FILE.format(1)}").unlink()
    model = Model(seed=1).bfloat16()
    libckpt.restore(model, directory)
    assert_same(model.state_dict(), saved_model.state_dict())
    with pytest.raises(libckpt.DamagedError, match=OPTIMIZER_FILE.format(1)):
        libckpt.restore({"model": model}, directory)
