"""`restore` of model and adapter directories, with `from_pretrained` as the oracle."""

import json
import logging
import subprocess
import sys
from pathlib import Path
from unittest import mock

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download
from support.framework_training import copy_full_tensor, make_model
from support.states import assert_same
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.initialization import no_init_weights

import libckpt
from libckpt._pretrained.converted_weights import _ConversionRunner

TOKENS = torch.arange(1, 9)[None]
TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
DECODER = TEXT | {"num_key_value_heads": 2}
EXPERTS = DECODER | {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
VISION = {k: v for k, v in TEXT.items() if k not in ("vocab_size", "pad_token_id")} | {
    "image_size": 16,
    "patch_size": 8,
}
# More than 10 experts show that they are stacked in numeric order.
CONFIGS = {
    "MixtralForCausalLM": DECODER | {"num_local_experts": 11},
    "Qwen2MoeForCausalLM": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    "Qwen3MoeForCausalLM": EXPERTS | {"num_experts": 4, "tie_word_embeddings": True},
    "OlmoeForCausalLM": DECODER | {"num_experts": 4, "num_experts_per_tok": 2},
    "DeepseekV3ForCausalLM": EXPERTS | {"n_routed_experts": 8, "first_k_dense_replace": 1},
    "GraniteMoeForCausalLM": DECODER | {"num_local_experts": 4},
    "GPTNeoXForCausalLM": TEXT,
    "Gemma2ForCausalLM": DECODER | {"head_dim": 8},
    "MambaForCausalLM": {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1},
    "RobertaForMaskedLM": TEXT,
    "NomicBertModel": TEXT,
    "ViTForImageClassification": VISION,
    "CLIPModel": {"text_config": TEXT, "vision_config": VISION},
    "LlavaForConditionalGeneration": {
        "text_config": DECODER | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
    },
    "Wav2Vec2ForCTC": TEXT | {"conv_dim": (8,) * 7},
    "BartForConditionalGeneration": {
        "vocab_size": 64,
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
    },
}


def build_model(class_name, seed, **options):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**json.loads(json.dumps(CONFIGS[class_name] | options)))
    return randomize_parameters(model_class(config), seed)


def randomize_parameters(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().normal_(std=0.1)
    return model.eval()


def copy_tensors(model):
    """Includes the non-persistent buffers, and ignores activation checkpointing's level."""
    tensors = dict(model.named_buffers()) | model.state_dict()
    return {
        name.replace("_checkpoint_wrapped_module.", ""): copy_full_tensor(tensor)
        for name, tensor in sorted(tensors.items())
    }


def edit_weights(path, edit):
    tensors = safetensors.torch.load_file(path / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    edit(tensors)
    safetensors.torch.save_file(tensors, path / "model.safetensors", {"format": "pt"})


@pytest.fixture
def forbid_staging():
    """Fails the test if a saved tensor is read into temporary memory for a conversion."""
    with mock.patch.object(_ConversionRunner, "run_conversion", side_effect=AssertionError):
        yield


@pytest.fixture
def mixtral_path(tmp_path):
    build_model("MixtralForCausalLM", seed=0).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "class_name", "dropped_prefixes"),
    [
        ("distilbert/distilgpt2", "GPT2LMHeadModel", ()),
        ("google-t5/t5-small", "T5ForConditionalGeneration", ()),
        ("google-bert/bert-base-uncased", "BertForMaskedLM", ("bert.pooler", "cls.seq_rel")),
        ("HuggingFaceTB/SmolLM2-135M", "LlamaForCausalLM", ()),
    ],
)
@torch.no_grad()
def test_restore_hub_model_gives_equal_logits(name, class_name, dropped_prefixes, forbid_staging):
    try:
        hf_hub_download(name, "config.json")
        path = Path(hf_hub_download(name, "model.safetensors")).parent
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    model_class = getattr(transformers, class_name)
    expected, info = model_class.from_pretrained(
        path, dtype=torch.float32, output_loading_info=True
    )
    with no_init_weights():
        model = model_class(transformers.AutoConfig.from_pretrained(path)).eval()
    report = libckpt.restore(model, path)
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    assert torch.equal(model(TOKENS, **inputs).logits, expected(TOKENS, **inputs).logits)
    assert set(report.unexpected) == set(info["unexpected_keys"])
    assert all(any(n.startswith(prefix) for n in report.unexpected) for prefix in dropped_prefixes)
    assert not report.missing


@pytest.mark.parametrize("class_name", CONFIGS)
def test_restore_architecture_matches_from_pretrained(class_name, tmp_path):
    build_model(class_name, seed=0).save_pretrained(tmp_path, max_shard_size="100KB")
    model = build_model(class_name, seed=1)
    report = libckpt.restore(model, tmp_path)
    assert_same(copy_tensors(model), copy_tensors(type(model).from_pretrained(tmp_path)))
    assert not report.missing + report.unexpected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_restore_fused_experts_reads_directly(mixtral_path, forbid_staging, dtype):
    assert "model.layers.0.block_sparse_moe.experts.10.w1.weight" in libckpt.open(mixtral_path)
    config = transformers.AutoConfig.from_pretrained(mixtral_path)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    libckpt.restore(model, mixtral_path)
    expected = type(model).from_pretrained(mixtral_path, dtype=dtype)
    assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)


def restore_sharded(class_name, path):
    """Builds the model on the meta device, as a model too large for one rank is built."""
    with torch.device("meta"):
        model = build_model(class_name, seed=1)
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    layers = next(module for name, module in model.named_modules() if name.endswith("layers"))
    layers[0] = checkpoint_wrapper(layers[0])
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.fill_(7)
    libckpt.restore(model, path)
    return copy_tensors(model)


@pytest.mark.parametrize(
    "class_name", ["MixtralForCausalLM", "NomicBertModel", "LlavaForConditionalGeneration"]
)
def test_restore_fsdp2_model_matches_from_pretrained(ranks, tmp_path, class_name):
    build_model(class_name, seed=0).save_pretrained(tmp_path)
    expected = copy_tensors(getattr(transformers, class_name).from_pretrained(tmp_path))
    for actual in ranks.run(restore_sharded, 3, class_name, tmp_path):
        assert_same(dict(sorted(actual.items())), expected)


def test_restore_after_init_empty_weights_computes_buffers(mixtral_path):
    expected = transformers.MixtralForCausalLM.from_pretrained(mixtral_path)
    with accelerate.init_empty_weights():
        model = type(expected)(expected.config)
    for buffer in model.to_empty(device="cpu").buffers():
        buffer.fill_(7)
    libckpt.restore(model, mixtral_path)
    assert_same(copy_tensors(model), copy_tensors(expected))


def test_restore_keeps_modified_buffers_of_loaded_model(mixtral_path):
    model = transformers.MixtralForCausalLM.from_pretrained(mixtral_path)
    model.model.rotary_emb.inv_freq /= 2
    expected = copy_tensors(model)
    libckpt.restore(model, mixtral_path)
    assert_same(copy_tensors(model), expected)


EXPERT = "model.layers.1.block_sparse_moe.experts.3.w1.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "is missing 'model.norm.weight'"),
        (lambda tensors: tensors.pop(EXPERT), "cannot convert .*layers.1.block_sparse_moe"),
        (lambda tensors: tensors.update({EXPERT: torch.ones(2, 2)}), "cannot convert"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(2, 2)}), "shape"),
    ],
)
def test_restore_mismatched_directory_changes_nothing(mixtral_path, edit, message):
    edit_weights(mixtral_path, edit)
    model = build_model("MixtralForCausalLM", seed=1)
    expected = copy_tensors(model)
    with pytest.raises(libckpt.MismatchError, match=message):
        libckpt.restore(model, mixtral_path)
    assert_same(copy_tensors(model), expected)


def test_restore_new_head_needs_exclude_and_reports_dropped_head(mixtral_path, caplog):
    model = transformers.MixtralForSequenceClassification(
        transformers.AutoConfig.from_pretrained(mixtral_path)
    )
    with pytest.raises(libckpt.MismatchError, match=r"is missing 'score\.weight'"):
        libckpt.restore(model, mixtral_path)
    assert libckpt.restore(model, mixtral_path, strict=False).missing == ["score.weight"]
    with caplog.at_level(logging.WARNING, "libckpt"):
        report = libckpt.restore(model, mixtral_path, exclude="score")
    assert (report.unexpected, report.skipped) == (["lm_head.weight"], ["score.weight"])
    assert "'lm_head.weight', which the model lacks" in caplog.text


def test_restore_base_model_removes_prefix_and_skips_ignored_names(mixtral_path):
    ignored_name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_weights(mixtral_path, lambda tensors: tensors.update({ignored_name: torch.ones(4)}))
    expected = transformers.MixtralModel.from_pretrained(mixtral_path)
    model = transformers.MixtralModel(expected.config)
    assert libckpt.restore(torch.compile(model), mixtral_path).skipped == [ignored_name]
    assert_same(copy_tensors(model), copy_tensors(expected))


def test_restore_quantized_directory_is_not_cast(mixtral_path):
    model = build_model("MixtralForCausalLM", seed=1)
    file = mixtral_path / "config.json"
    config = json.loads(file.read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    file.write_text(json.dumps(config))
    with pytest.raises(libckpt.MismatchError):
        libckpt.restore(model, mixtral_path)


def test_restore_weights_file_or_dict_or_rename_does_not_convert(mixtral_path):
    model = build_model("MixtralForCausalLM", seed=1)
    for state, path, options in (
        (model, mixtral_path / "model.safetensors", {}),
        (dict(model.state_dict()), mixtral_path, {}),
        (model, mixtral_path, {"rename": {"model.": "model."}}),
    ):
        report = libckpt.restore(state, path, strict=False, **options)
        assert "model.layers.0.mlp.experts.down_proj" in report.missing


def test_restore_plain_module_imports_no_hugging_face_package(tmp_path):
    model = torch.nn.Linear(2, 2)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    code = (
        "import sys, torch, libckpt; libckpt.restore(torch.nn.Linear(2, 2), sys.argv[1]); "
        "assert not {'transformers', 'peft'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


GPT2_OPTIONS = {"target_modules": ["c_attn"], "fan_in_fan_out": True}
ADAPTERS = {
    "lora": lambda **options: peft.LoraConfig(**GPT2_OPTIONS | {"r": 2} | options),
    "dora": lambda: peft.LoraConfig(use_dora=True, **GPT2_OPTIONS),
    "modules_to_save": lambda: peft.LoraConfig(modules_to_save=["ln_f"], **GPT2_OPTIONS),
    "embedding": lambda: peft.LoraConfig(target_modules=["wpe"], trainable_token_indices=[1, 2]),
    "ia3": lambda: peft.IA3Config(feedforward_modules=[], **GPT2_OPTIONS),
    "adalora": lambda: peft.AdaLoraConfig(total_step=4, **GPT2_OPTIONS),
    "vera": lambda: peft.VeraConfig(r=2, **GPT2_OPTIONS),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
}


def build_adapter_model(kind, seed, **options):
    return randomize_parameters(peft.get_peft_model(make_model(), ADAPTERS[kind](**options)), seed)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_restore_adapter_matches_from_pretrained(kind, tmp_path, forbid_staging):
    build_adapter_model(kind, seed=0).save_pretrained(tmp_path)
    model = build_adapter_model(kind, seed=1)
    expected = peft.PeftModel.from_pretrained(make_model(), tmp_path)(TOKENS).logits
    assert not torch.equal(model(TOKENS).logits, expected)
    report = libckpt.restore(model, tmp_path)
    assert torch.equal(model(TOKENS).logits, expected)
    assert not report.missing + report.unexpected


def restore_sharded_adapter(path):
    model = build_adapter_model("lora", seed=1)
    fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    libckpt.restore(model, path)
    return copy_tensors(model)


def test_restore_adapter_into_fsdp2_model(ranks, tmp_path):
    (saved := build_adapter_model("lora", seed=0)).save_pretrained(tmp_path)
    for actual in ranks.run(restore_sharded_adapter, 3, tmp_path):
        assert_same(actual, copy_tensors(saved))


def test_restore_adapter_subdirectory_selects_adapter(tmp_path):
    def build_two_adapters(seed):
        model = build_adapter_model("lora", seed)
        model.add_adapter("other", ADAPTERS["lora"]())
        return randomize_parameters(model.requires_grad_(), seed)

    saved, model = build_two_adapters(seed=0), build_two_adapters(seed=1)
    saved.save_pretrained(tmp_path)
    expected = copy_tensors(model)
    expected |= {name: value for name, value in copy_tensors(saved).items() if ".other." in name}
    libckpt.restore(model, tmp_path / "other")
    assert_same(copy_tensors(model), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_alpha": 3}, "saved with lora_alpha=8, but the adapter 'default' has 3"),
        ({"alpha_pattern": {"c_attn": 3}}, "saved with alpha_pattern={}"),
        ({"bias": "all"}, "saved with bias='none'"),
        ({"init_lora_weights": "pissa"}, "saved with init_lora_weights=True"),
        ({"trainable_token_indices": [3]}, "saved with trainable_token_indices=None"),
        ({"r": 3}, "shape"),
        ({"target_modules": ["c_attn", "c_fc"]}, "is missing .*c_fc.lora_A.default"),
        ({"layers_to_transform": [0]}, "has .*h.1.attn.c_attn.lora_A"),
    ],
)
def test_restore_mismatched_adapter_changes_nothing(tmp_path, options, message):
    build_adapter_model("lora", seed=0).save_pretrained(tmp_path)
    model = build_adapter_model("lora", seed=1, **options)
    expected = copy_tensors(model)
    with pytest.raises(libckpt.MismatchError, match=message):
        libckpt.restore(model, tmp_path)
    assert_same(copy_tensors(model), expected)
