"""libckpt.transformers, with the real transformers, peft and trl."""

import json
import logging
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from support.deepspeed_training import import_deepspeed
from support.framework_training import (
    assert_ranks_killed,
    copy_training_state,
    corrupt_optimizer_state,
    list_checkpoint_names,
    make_model,
    make_trainer,
    run_trainer,
)
from support.rank_pool import run_in_subprocess
from support.states import assert_same, flip_bit

import libckpt
import libckpt.transformers
from libckpt._integration import directory, weights


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("kind", ["full", "lora", "sft"])
def test_trainer_killed_during_save_resumes_exactly(ranks, tmp_path, kind, world_size):
    expected = ranks.run(run_trainer, world_size, tmp_path / "reference", kind)
    output = tmp_path / "run"
    assert_ranks_killed(
        ranks.try_run(run_trainer, world_size, output, kind, kill_at="checkpoint-6")
    )
    assert list_checkpoint_names(output) == ["checkpoint-2", "checkpoint-4"]

    # Another seed shows that the weights are restored. LoRA's frozen base is not saved.
    seed = 0 if kind == "lora" else 1
    resumed = ranks.run(run_trainer, world_size, output, kind, resume=True, seed=seed)
    for (first_step, *actual), (_, *reference) in zip(resumed, expected, strict=True):
        assert first_step == 4
        assert_same(actual, reference)
    assert not list(output.glob(".*"))
    assert (output / "README.md").exists() == (kind == "sft")  # TRL's own _save_checkpoint ran.


class StateRecorder(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
        self.initial_state = copy_training_state(model, optimizer)


def resume_and_record(output, kind, seed):
    recorder = StateRecorder()
    trainer = make_trainer(output, kind, {"callbacks": [recorder]}, seed=seed, max_steps=6)
    trainer.train(resume_from_checkpoint=True)
    assert (trainer._initial_global_step, trainer.state.global_step) == (4, 6)
    return recorder.initial_state


@pytest.mark.parametrize(
    ("saved_kind", "resumed_kind", "world_size"),
    [
        ("fsdp2", "fsdp2", 3),
        ("fsdp2-lora", "fsdp2-lora", 3),
        ("full", "full", 3),
        ("fsdp2", "full", 1),
    ],
)
def test_trainer_at_other_rank_count_restores_all_state(
    ranks, tmp_path, saved_kind, resumed_kind, world_size
):
    _, expected, _ = ranks.run(run_trainer, 2, tmp_path, saved_kind, max_steps=4)[0]
    seed = 0 if "lora" in saved_kind else 1
    for actual in ranks.run(resume_and_record, world_size, tmp_path, resumed_kind, seed):
        assert_same(actual, expected)


def test_fsdp2_trainer_at_same_rank_count_resumes_exactly(ranks, tmp_path):
    _, *expected = ranks.run(run_trainer, 2, tmp_path, "fsdp2")[0]
    resume = str(tmp_path / "checkpoint-4")
    _, *actual = ranks.run(run_trainer, 2, tmp_path, "fsdp2", resume=resume, seed=1)[0]
    assert_same(actual, expected)


def train_with_small_shards(output, kind):
    with mock.patch.object(weights, "MAX_SHARD_BYTES", 10_000):
        return run_trainer(output, kind, max_steps=2)[1]


@pytest.mark.parametrize(("kind", "world_size"), [("full", 1), ("fsdp2", 2), ("lora", 1)])
def test_checkpoint_loads_with_from_pretrained(ranks, tmp_path, kind, world_size):
    expected = ranks.run(train_with_small_shards, world_size, tmp_path, kind)[0]
    path = tmp_path / "checkpoint-2"
    if kind == "lora":
        model = peft.PeftModel.from_pretrained(make_model(), path)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(path)
        assert len(list(path.glob("model-*.safetensors"))) > world_size
        assert model.lm_head.weight is model.transformer.wte.weight
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, expected[name]["value"]), name


def test_checkpoint_stores_each_weight_once(ranks, tmp_path):
    _, expected, _ = ranks.run(run_trainer, 1, tmp_path, max_steps=2)[0]
    path = tmp_path / "checkpoint-2"
    assert safetensors.torch.load_file(path / "model.safetensors").keys() == expected.keys()
    names = list(libckpt.open(path / "training_state"))
    assert {name.split("/")[0] for name in names} <= {"optim", "rng"}
    assert "optim/state/transformer.wte.weight/exp_avg" in names


def test_checkpoint_is_one_tree_for_restore_and_verify(ranks, ckpt, tmp_path):
    _, expected, _ = ranks.run(run_trainer, 1, tmp_path, max_steps=2)[0]
    path, model = tmp_path / "checkpoint-2", make_model(seed=1)
    libckpt.restore(model, path)
    assert torch.equal(model.lm_head.weight, expected["transformer.wte.weight"]["value"])
    assert ckpt("verify", path).returncode == 0
    flip_bit(path / "model.safetensors", 20_000)
    assert ckpt("verify", path).returncode == 1


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


CORRUPTIONS = {
    "flipped_weight": lambda path: flip_bit(path / "model.safetensors", 20_000),
    "missing_config": lambda path: (path / "config.json").unlink(),
    "missing_checksums": lambda path: (path / "checksums.libckpt.json").unlink(),
    "truncated_checksums": lambda path: truncate_file(path / "checksums.libckpt.json"),
    "truncated_optimizer": lambda path: truncate_file(next(path.glob("training_state/part-*"))),
}
UPSTREAM_CORRUPTIONS = {
    "missing_state": lambda path: (path / "trainer_state.json").unlink(),
    "truncated_state": lambda path: truncate_file(path / "trainer_state.json"),
    "missing_optimizer": lambda path: (path / "optimizer.pt").unlink(),
    "truncated_optimizer": lambda path: truncate_file(path / "optimizer.pt"),
    "truncated_weights": lambda path: truncate_file(path / "model.safetensors"),
    "incomplete_marker": lambda path: (path / "checkpoint-is-incomplete.txt").touch(),
}


@pytest.mark.parametrize(
    ("kind", "corruptions"), [("full", CORRUPTIONS), ("upstream", UPSTREAM_CORRUPTIONS)]
)
def test_resume_skips_corrupt_checkpoint_and_rejects_its_path(ranks, tmp_path, kind, corruptions):
    _, *expected = ranks.run(run_trainer, 1, tmp_path / "saved", kind, max_steps=4)[0]
    for name, corrupt in corruptions.items():
        output = shutil.copytree(tmp_path / "saved", tmp_path / name)
        path = output / "checkpoint-4"
        corrupt(path)
        (path / "notes.txt").write_text("not part of the checkpoint")
        error = ranks.try_run(run_trainer, 1, output, resume=str(path))[0].error
        assert isinstance(error, libckpt.DamagedError) and str(path) in str(error), name

        first_step, *actual = ranks.run(run_trainer, 1, output, resume=True, seed=1, max_steps=4)[0]
        assert first_step == 2, name
        assert_same(actual, expected)
        assert (path / "notes.txt").exists() and not (path / "optimizer.pt").exists()
        assert ranks.run(run_trainer, 1, output, resume=True, max_steps=5)[0][0] == 4


@pytest.mark.parametrize(
    ("kind", "world_size"), [("full", 1), ("full", 2), ("fsdp2", 2), ("sft", 1), ("lora", 1)]
)
def test_resume_with_corrupt_optimizer_block_uses_previous_checkpoint(
    ranks, tmp_path, kind, world_size
):
    _, *expected = ranks.run(run_trainer, world_size, tmp_path, kind, max_steps=4)[0]
    corrupt_optimizer_state(tmp_path / "checkpoint-4")
    options = {"resume": True, "seed": int(kind != "lora"), "max_steps": 4}
    first_step, *actual = ranks.run(run_trainer, world_size, tmp_path, kind, **options)[0]
    assert first_step == 2
    assert_same(actual, expected)

    for name in list_checkpoint_names(tmp_path):
        corrupt_optimizer_state(tmp_path / name)
    for outcome in ranks.try_run(run_trainer, world_size, tmp_path, kind, **options):
        assert isinstance(outcome.error, libckpt.DamagedError)
        assert "has no intact checkpoint" in str(outcome.error)


def train_and_select_best(output, kind, limit):
    """Step 4 has the best metric."""
    losses = iter([3.0, 1.0, 2.0, 4.0])
    trainer = make_trainer(
        output,
        kind,
        {"compute_metrics": lambda _: {"error": next(losses)}},
        eval_strategy="steps",
        eval_steps=2,
        metric_for_best_model="error",
        greater_is_better=False,
        load_best_model_at_end=True,
        save_total_limit=limit,
    )
    trainer.train()
    return trainer.model.state_dict(), trainer.state.best_model_checkpoint


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_retention_and_best_model_match_upstream(ranks, tmp_path, limit):
    expected, _ = ranks.run(train_and_select_best, 2, tmp_path / "upstream", "upstream", limit)[0]
    output = tmp_path / "run"
    for actual, best_path in ranks.run(train_and_select_best, 2, output, "full", limit):
        assert best_path == str(output / "checkpoint-4")
        assert_same(actual, expected)
    assert list_checkpoint_names(output) == list_checkpoint_names(tmp_path / "upstream")
    trainer_state = json.loads((output / "checkpoint-4/trainer_state.json").read_text())
    assert trainer_state["best_model_checkpoint"] == best_path


def test_retention_deletes_higher_steps_of_earlier_run_first(ranks, tmp_path):
    ranks.run(run_trainer, 1, tmp_path, save_steps=8)
    ranks.run(run_trainer, 1, tmp_path, max_steps=4, save_total_limit=2)
    assert list_checkpoint_names(tmp_path) == ["checkpoint-2", "checkpoint-4"]


def test_resume_reads_upstream_save_over_libckpt_checkpoint(ranks, ckpt, tmp_path):
    ranks.run(run_trainer, 1, tmp_path, seed=1, max_steps=2)
    ranks.run(run_trainer, 1, tmp_path, "upstream", max_steps=2)
    assert ckpt("verify", tmp_path / "checkpoint-2").returncode == 0
    options = {"resume": True, "max_steps": 4, "save_strategy": "no"}
    expected = ranks.run(run_trainer, 1, tmp_path, "upstream", **options)
    assert_same(ranks.run(run_trainer, 1, tmp_path, **options), expected)


def test_save_only_model_writes_no_training_state(ranks, tmp_path):
    ranks.run(run_trainer, 2, tmp_path, max_steps=2, save_only_model=True)
    assert not (tmp_path / "checkpoint-2/training_state").exists()
    assert ranks.run(run_trainer, 2, tmp_path, resume=True, max_steps=3)[0][0] == 2


def train_with_blocked_writer(output):
    """The write of step 2 cannot finish until step 3 has ended."""
    has_stepped, write_files = threading.Event(), directory.write_files

    class StepObserver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 3:
                assert list_checkpoint_names(output) == []
                has_stepped.set()

    def write_after_step(*arguments):
        assert has_stepped.wait(30)
        return write_files(*arguments)

    with mock.patch.object(directory, "write_files", write_after_step):
        make_trainer(output, "full", {"callbacks": [StepObserver()]}).train()


def test_background_save_overlaps_training_and_stores_snapshot(ranks, tmp_path):
    ranks.run(train_with_blocked_writer, 1, tmp_path / "run")
    ranks.run(run_trainer, 1, tmp_path / "upstream", "upstream")
    actual, expected = (
        safetensors.torch.load_file(tmp_path / name / "checkpoint-2/model.safetensors")
        for name in ("run", "upstream")
    )
    assert_same(dict(sorted(actual.items())), dict(sorted(expected.items())))


def train_with_parameter_clamping(output):
    class ParameterClamp(transformers.TrainerCallback):
        @torch.no_grad()
        def on_step_begin(self, args, state, control, model, **kwargs):
            for parameter in model.parameters():
                parameter.clamp_(-1, 1)

    make_trainer(output, "full", {"callbacks": [ParameterClamp()]}, max_steps=4).train()


def test_background_save_allows_callback_to_modify_parameters(ranks, tmp_path):
    ranks.run(train_with_parameter_clamping, 1, tmp_path)
    assert list_checkpoint_names(tmp_path) == ["checkpoint-2", "checkpoint-4"]


def train_with_reading_callback(output):
    steps = []

    class CheckpointReader(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            path = Path(args.output_dir, f"checkpoint-{state.global_step}/trainer_state.json")
            steps.append(json.loads(path.read_text())["global_step"])

    make_trainer(output, "full", {"callbacks": [CheckpointReader()]}).train()
    return steps


def test_on_save_callback_sees_complete_checkpoint(ranks, tmp_path):
    assert ranks.run(train_with_reading_callback, 2, tmp_path) == [[2, 4, 6, 8]] * 2


def train_with_failing_writer(output):
    write_files = directory.write_files

    def write_or_fail(path, *arguments):
        if "checkpoint-4" in path and dist.get_rank() == 1:
            raise libckpt.FileSystemError("no space left on device")
        return write_files(path, *arguments)

    with mock.patch.object(directory, "write_files", write_or_fail):
        make_trainer(output, save_total_limit=1).train()


def test_failed_save_raises_on_all_ranks_and_keeps_previous_checkpoint(ranks, tmp_path):
    for outcome in ranks.try_run(train_with_failing_writer, 2, tmp_path):
        assert isinstance(outcome.error, libckpt.FileSystemError), outcome.trace
    assert os.listdir(tmp_path) == ["checkpoint-2"]


def test_resume_after_kill_between_renames_completes_committed_save(ranks, tmp_path):
    ranks.run(run_trainer, 1, tmp_path, max_steps=2)
    pending = tmp_path / ".libckpt-tree-0123456789abcdef-checkpoint-2"
    (pending / "old").mkdir(parents=True)
    (pending / ".libckpt-moving").write_text(f"{directory.CHECKSUMS_NAME}\0")
    (tmp_path / "checkpoint-2").rename(pending / "new")
    assert ranks.run(run_trainer, 1, tmp_path, resume=True, max_steps=3)[0][0] == 2
    assert not pending.exists()


class CustomFormatTrainer(libckpt.transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        torch.save(self.model.state_dict(), Path(output_dir, "pytorch_model.bin"))


def train_with_custom_format(output, resume, seed):
    trainer = make_trainer(output, "full", {"trainer_class": CustomFormatTrainer}, seed=seed)
    trainer.train(resume)
    return copy_training_state(trainer.model, trainer.optimizer)


def test_subclass_with_custom_weight_format_resumes_exactly(ranks, tmp_path):
    expected = ranks.run(train_with_custom_format, 1, tmp_path, None, 0)
    assert not list(tmp_path.glob("*/*.safetensors"))
    resume = str(tmp_path / "checkpoint-4")
    assert_same(ranks.run(train_with_custom_format, 1, tmp_path, resume, 1), expected)


def train_with_unsupported_feature(output):
    with mock.patch.object(logging.getLogger("libckpt"), "warning") as log_warning:
        run_trainer(output, max_steps=2, save_on_each_node=True)
    message, *arguments = log_warning.call_args.args
    return message % tuple(arguments)


def test_unsupported_feature_uses_upstream_checkpoints_with_warning(ranks, tmp_path):
    assert "save_on_each_node" in ranks.run(train_with_unsupported_feature, 1, tmp_path)[0]
    assert (tmp_path / "checkpoint-2/optimizer.pt").exists()


def train_with_deepspeed(output):
    import_deepspeed()
    configuration = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000},
    }
    with mock.patch.object(logging.getLogger("libckpt"), "warning") as log_warning:
        trainer = make_trainer(output, max_steps=2, deepspeed=configuration)
    trainer.train()
    return log_warning.call_args.args[1]


def test_deepspeed_uses_its_own_checkpoints_with_warning(tmp_path):
    # A new process, because DeepSpeed keeps global state.
    assert run_in_subprocess(train_with_deepspeed, tmp_path) == "DeepSpeed"
    assert (tmp_path / "checkpoint-2/latest").exists()


@pytest.mark.parametrize(
    ("owner", "attribute", "value", "expected_message"),
    [
        ("libckpt.transformers.transformers", "__version__", "6.0.0", "transformers 6.0.0"),
        ("transformers.Trainer", "_load_rng_state", lambda self: None, "_load_rng_state has"),
        ("transformers.Trainer", "_run_epoch", lambda self: None, "_load_rng_state has"),
    ],
)
def test_constructor_rejects_unsupported_release(
    monkeypatch, owner, attribute, value, expected_message
):
    monkeypatch.setattr(f"{owner}.{attribute}", value)
    with pytest.raises(libckpt.VersionError, match=expected_message):
        libckpt.transformers.Trainer()


def test_class_definition_rejects_mixin_after_trainer():
    with pytest.raises(libckpt.InvalidError, match="before a subclass"):
        type("MisorderedTrainer", (transformers.Trainer, libckpt.transformers.CheckpointMixin), {})
