"""Real architectures from transformers and timm, built from small configs, resume bit for bit."""

import pytest
import torch
from support.states import assert_same

import libckpt

pytestmark = pytest.mark.filterwarnings("ignore")

TEXT = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = TEXT | ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
SEQUENCE_TO_SEQUENCE = TEXT | {"d_model": 16, "decoder_start_token_id": 0}

# Maps a model type to its auto class suffix and its config.
TRANSFORMERS = {
    "gpt2": ("CausalLM", TEXT | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}),
    "llama": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4, "router_jitter_noise": 0.1}),
    "gpt_neox": ("CausalLM", TEXT | ENCODER),
    "mamba": ("CausalLM", TEXT | {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 2}),
    "bert": ("MaskedLM", TEXT | ENCODER),
    "albert": ("MaskedLM", TEXT | ENCODER | {"embedding_size": 8}),
    "t5": (
        "Seq2SeqLM",
        SEQUENCE_TO_SEQUENCE | {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2},
    ),
    "bart": (
        "Seq2SeqLM",
        SEQUENCE_TO_SEQUENCE
        | {
            f"{side}_{name}": value
            for side in ("encoder", "decoder")
            for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
        },
    ),
    "wav2vec2": (
        "AudioClassification",
        ENCODER
        | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (4, 2)}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    ),
    "vit": ("ImageClassification", ENCODER | {"image_size": 32, "patch_size": 8}),
}

# Maps a model name to the arguments that make the model small.
TIMM = {
    "resnet18": {"channels": (8, 8, 16, 16)},
    "mobilenetv3_small_050": {},
    "test_efficientnet": {},
    "test_nfnet": {},
    "convnextv2_atto": {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)},
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "window_size": 2,
        "embed_dim": 8,
        "depths": (2, 2),
        "num_heads": (1, 2),
    },
    "beit_base_patch16_224": {"img_size": 32, "embed_dim": 16, "depth": 2, "num_heads": 2},
    "xcit_nano_12_p16_224": {"img_size": 32, "embed_dim": 16, "depth": 1, "num_heads": 2},
}


def build_transformers_model(model_type):
    """Returns the model, and a function that computes its loss on a random batch."""
    import transformers

    task, options = TRANSFORMERS[model_type]
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)

    def compute_loss():
        if task.endswith("LM"):
            tokens = torch.randint(3, TEXT["vocab_size"], (2, 8))
            return model(input_ids=tokens, labels=tokens).loss
        inputs = torch.randn((2, 400) if task.startswith("Audio") else (2, 3, 32, 32))
        return model(inputs, labels=torch.randint(2, (2,))).loss

    return model, compute_loss


def build_timm_model(name):
    import timm

    model = timm.create_model(name, num_classes=4, drop_path_rate=0.1, **TIMM[name])

    def compute_loss():
        logits = model(torch.randn(4, 3, 32, 32))
        return torch.nn.functional.cross_entropy(logits, torch.randint(4, (4,)))

    return model, compute_loss


class Training:
    def __init__(self, name, seed):
        torch.manual_seed(seed)
        build_model = build_timm_model if name in TIMM else build_transformers_model
        self.model, self.compute_loss = build_model(name)
        parameters = list(self.model.train().parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1]},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.01, total_steps=10)
        self.state = {
            "model": self.model,
            "optim": self.optimizer,
            "sched": self.scheduler,
            "rng": libckpt.RNG(),
        }

    def train(self, step_count):
        """Returns the losses and the final state dicts."""
        losses = []
        for _ in range(step_count):
            self.optimizer.zero_grad()
            loss = self.compute_loss()
            loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            losses.append(loss.detach())
        assert torch.stack(losses).isfinite().all()
        optimizer_state = dict(sorted(self.optimizer.state_dict()["state"].items()))
        return losses, self.model.state_dict(), optimizer_state


@pytest.fixture(autouse=True)
def _use_one_thread():
    """With tensors this small, more threads only contend with the other test processes."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("name", [*TRANSFORMERS, *TIMM])
def test_restore_real_architecture_resumes_bit_for_bit(path, name):
    uninterrupted = Training(name, seed=0)
    uninterrupted.train(2)
    libckpt.save(uninterrupted.state, path)
    expected = uninterrupted.train(2)

    resumed = Training(name, seed=1)
    report = libckpt.restore(resumed.state, path)

    assert (report.missing, report.unexpected) == ([], [])
    assert_same(resumed.train(2), expected)
