"""The examples of docs/frameworks.md, the Trainer sample and the Trainer benchmark."""

import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
from support.framework_training import (
    copy_training_state,
    list_checkpoint_names,
    make_model,
    make_rows,
    make_tokenizer,
    reset_accelerate,
)
from support.states import assert_same

import libckpt
import libckpt.transformers

ROOT = Path(__file__).parents[2]
SETTINGS = {"max_steps": 4, "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False}


def extract_recipes():
    """Returns the Python code of each section of the page, by heading."""
    sections = re.split(r"^## (.*)\n", (ROOT / "docs/frameworks.md").read_text(), flags=re.M)
    return {
        heading: code
        for heading, text in zip(sections[1::2], sections[2::2], strict=True)
        if (code := "".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)))
    }


def run_recipe(heading, **variables):
    """Returns the global variables after the recipe has run."""
    reset_accelerate()
    variables = {
        "libckpt": libckpt,
        "torch": torch,
        "transformers": transformers,
        "model": make_model(),
        "load_base_model": make_model,
        "tokenizer": make_tokenizer(),
        "dataset": datasets.Dataset.from_list(make_rows()),
        "settings": SETTINGS,
    } | variables
    exec(compile(extract_recipes()[heading], heading, "exec"), variables)
    return SimpleNamespace(**variables)


def check_trainer_recipe(heading):
    recipe = run_recipe(heading)
    assert_same(dict(recipe.model.state_dict()), dict(recipe.trainer.model.state_dict()))


def check_trl_recipe(heading):
    run_recipe(heading)
    assert {"tokenizer.json", "training_state"} <= set(os.listdir("runs/sft/checkpoint-4"))


def check_lora_recipe(heading):
    recipe = run_recipe(heading)
    assert_same(dict(recipe.loaded_lora_model.state_dict()), dict(recipe.lora_model.state_dict()))


def check_directories_recipe(heading):
    trained_model, trained_lora_model = run_recipe("Trainer").model, run_recipe("LoRA").lora_model
    lora_model = peft.get_peft_model(make_model(), trained_lora_model.peft_config["default"])
    recipe = run_recipe(heading, lora_model=lora_model)
    assert_same(dict(recipe.hub_model.state_dict()), dict(trained_model.state_dict()))
    assert_same(dict(lora_model.state_dict()), dict(trained_lora_model.state_dict()))


def check_ema_recipe(heading):
    recipe = run_recipe(heading)
    model = make_model(seed=1)
    ema = recipe.EmaCallback(model)
    trainer = libckpt.transformers.Trainer(
        model, recipe.args, train_dataset=recipe.dataset, callbacks=[ema]
    )
    trainer.train("runs/ema/checkpoint-2")
    assert_same(ema.state_dict(), recipe.ema.state_dict())


def check_accelerate_recipe(heading):
    run_recipe(heading)
    assert "model/lm_head.weight" in libckpt.open("runs/accelerate/training_state")


def check_fabric_recipe(heading):
    run_recipe(heading)
    model = make_model(seed=1)
    libckpt.restore({"model": model}, "runs/fabric")
    assert_same(model.state_dict(), make_model().state_dict())


def make_torchtitan_engine(seed, step_count):
    """Returns torchtitan's containers, in the attributes where its TrainingEngine has them."""
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

    model = make_model(seed)
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")]).build(
        model_parts=[model]
    )
    schedulers = LRSchedulersContainer.Config(warmup_steps=4).build(
        optimizers=optimizers, training_steps=10
    )
    for _ in range(step_count):
        model(torch.arange(8)[None]).logits.sum().backward()
        optimizers.step()
        schedulers.step()
    optim = SimpleNamespace(optimizers=optimizers, lr_schedulers=schedulers)
    return SimpleNamespace(model_parts=[model], optim=optim, num_completed_steps=2)


def check_torchtitan_recipe(heading):
    states = []
    for engine in (make_torchtitan_engine(0, 2), make_torchtitan_engine(1, 0)):
        run_recipe(heading, engine=engine)
        optimizer = engine.optim.optimizers.optimizers[0]
        state = copy_training_state(engine.model_parts[0], optimizer)
        states.append((state, engine.optim.lr_schedulers.state_dict()["last_epoch"]))
    assert_same(states[1], states[0])


def check_deepspeed_recipe(heading):
    from support import deepspeed_training

    expected_losses = deepspeed_training.train_and_save("runs/deepspeed", {"stage": 2})
    model = deepspeed_training.Model(seed=1)
    optimizer, _ = deepspeed_training.make_optimizer(model)
    run_recipe(heading, zero_model=model, zero_optimizer=optimizer)
    model(deepspeed_training.make_batch(2)).backward()
    optimizer.step()
    assert model(deepspeed_training.make_batch(3)).item() == pytest.approx(expected_losses[1])


RECIPE_CHECKS = {
    "Trainer": check_trainer_recipe,
    "TRL and other subclasses": check_trl_recipe,
    "LoRA": check_lora_recipe,
    "Model and adapter directories": check_directories_recipe,
    "EMA": check_ema_recipe,
    "Accelerate": check_accelerate_recipe,
    "Fabric": check_fabric_recipe,
    "torchtitan": check_torchtitan_recipe,
    "Leaving DeepSpeed": check_deepspeed_recipe,
}


def check_recipe(heading, directory):
    original_directory = os.getcwd()
    os.chdir(directory)
    try:
        RECIPE_CHECKS[heading](heading)
    finally:
        os.chdir(original_directory)


@pytest.mark.parametrize("heading", extract_recipes())
def test_recipe_runs(ranks, tmp_path, heading):
    ranks.run(check_recipe, 1, heading, tmp_path, timeout_seconds=180)


def run_script(path, *arguments):
    reset_accelerate()
    with (
        mock.patch.object(sys, "argv", [path.name, *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
    ):
        runpy.run_path(str(path), run_name="__main__")


def test_trainer_sample_resumes_exactly(ranks, tmp_path):
    sample = ROOT / "samples/train_transformers.py"
    for name, step_count in (("reference", 4), ("resumed", 2), ("resumed", 4)):
        options = ("--checkpoints", tmp_path / name, "--steps", step_count, "--save-every", 2)
        ranks.run(run_script, 1, sample, *options)
    assert list_checkpoint_names(tmp_path / "resumed") == ["checkpoint-2", "checkpoint-4"]
    expected, actual = (tmp_path / name / "checkpoint-4" for name in ("reference", "resumed"))
    assert_same(*(libckpt.load(path / "model.safetensors") for path in (actual, expected)))


def test_trainer_benchmark_resumes_saved_values(ranks, tmp_path):
    make_model().save_pretrained(tmp_path / "model")
    options = ("--model", tmp_path / "model", "--dir", tmp_path, "--rounds", 1)
    ranks.run(run_script, 1, ROOT / "tools/bench/trainer.py", *options)  # It exits on a mismatch.
