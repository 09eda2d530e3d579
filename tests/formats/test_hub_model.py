"""A transformers model gives the same logits after conversion to the native format and back.

It is a tiny one, unless LIBCKPT_TEST_MODEL names a language model on the hub, such as gpt2.
"""

import os
from pathlib import Path

import pytest
import torch
from support.formats import assert_success

transformers = pytest.importorskip("transformers")


def test_convert_model_round_trip_gives_equal_logits(ckpt, tmp_path):
    if name := os.environ.get("LIBCKPT_TEST_MODEL"):
        from huggingface_hub import snapshot_download

        original = Path(
            snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
        )
    else:
        config = transformers.GPT2Config(vocab_size=99, n_embd=16, n_layer=2, n_head=2)
        transformers.GPT2LMHeadModel(config).save_pretrained(original := tmp_path / "original")
    size = (original / "model.safetensors").stat().st_size // 3
    native, round_tripped = tmp_path / "native", tmp_path / "back"
    assert_success(ckpt("convert", original, native))
    assert_success(
        ckpt("convert", native, round_tripped, "--to=safetensors", f"--max-shard-size={size}")
    )
    assert len(list(round_tripped.glob("*.safetensors"))) >= 3

    def compute_logits(directory):
        model = transformers.AutoModelForCausalLM.from_pretrained(directory)
        return model(torch.arange(20)[None]).logits

    assert torch.equal(compute_logits(round_tripped), compute_logits(original))
