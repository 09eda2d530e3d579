"""Directories that the real Trainer and Accelerate write read as one tree."""

import accelerate
import torch
import transformers
from support.formats import assert_success
from support.states import assert_same, make_training_state, take_snapshot, take_state_snapshot

import libckpt


def make_trainer(output_directory, seed):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=2,
        weight_decay=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(16, (16, 8))]
    model = transformers.GPT2LMHeadModel(config)
    return transformers.Trainer(model, arguments, train_dataset=samples)


def test_restore_trainer_checkpoint_matches_trainer(tmp_path, ckpt):
    saved = make_trainer(tmp_path, seed=0)
    saved.train()
    directory = tmp_path / "checkpoint-2"
    entries = ["model", "optim", "sched", "rng", "trainer_state", "training_args"]
    assert list(libckpt.load(directory)) == entries
    assert_success(ckpt("verify", directory))
    assert_success(ckpt("convert", directory, tmp_path / "native"))
    assert_success(ckpt("diff", directory, tmp_path / "native"))

    for source in (directory, tmp_path / "native"):
        target = make_trainer(tmp_path, seed=1)
        target.create_optimizer_and_scheduler(2)
        state = {"model": target.model, "optim": target.optimizer, "sched": target.lr_scheduler}
        libckpt.restore({**state, "rng": libckpt.RNG()}, source)
        assert_same(take_state_snapshot(state), take_snapshot(saved.model, saved.optimizer))
        assert target.lr_scheduler.last_epoch == 2
        expected = torch.load(directory / "rng_state.pth", weights_only=False)["cpu"]
        assert_same(torch.get_rng_state(), expected)

    model = make_trainer(tmp_path, seed=1).model
    libckpt.restore(model, directory)
    assert_same(model.state_dict(), saved.model.state_dict())


def test_restore_accelerate_state_matches_each_object(path, ckpt):
    accelerator = accelerate.Accelerator(cpu=True)
    saved = [make_training_state(seed, steps=2) for seed in (0, 1)]
    scheduler = torch.optim.lr_scheduler.StepLR(saved[0]["optim"], 1)
    for state in saved:
        accelerator.prepare(state["model"], state["optim"])
    accelerator.prepare(scheduler)
    accelerator.register_for_checkpointing(scheduler)
    accelerator.save_state(path)
    expected_rng = torch.get_rng_state()
    assert_success(ckpt("verify", path))
    assert libckpt.load(path).keys() == {
        *("model", "optim", "sched", "rng", "step", "model_1", "optim_1", "custom_checkpoint_0")
    }

    targets = [make_training_state(seed) for seed in (2, 3)]
    state = {"rng": libckpt.RNG()}
    for suffix, target in zip(("", "_1"), targets, strict=True):
        state |= {f"model{suffix}": target["model"], f"optim{suffix}": target["optim"]}
    libckpt.restore(state, path)
    assert_same(torch.get_rng_state(), expected_rng)
    for actual, expected in zip(targets, saved, strict=True):
        assert_same(take_state_snapshot(actual), take_state_snapshot(expected))
