"""The samples' models: a small transformer over bytes, or one from the Hugging Face hub."""

import importlib
import importlib.util
import sys

import torch
from torch import nn


class ByteTransformer(nn.Module):
    """Predicts the next byte. It has dropout, and its head is tied to its embedding."""

    def __init__(self, length: int, width: int = 96, layers: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, dropout=0.1, batch_first=True, norm_first=True, bias=False
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.embedding(tokens) + self.positions[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: torch.Tensor = self.head(self.norm(hidden))
        return logits


def require_transformers() -> None:
    """Exits with installation instructions if `transformers` is missing."""
    if importlib.util.find_spec("transformers") is None:
        sys.exit(f"--model needs transformers. Run: {sys.executable} -m pip install transformers")


def load_model_and_tokens(name: str | None, text: str, length: int) -> tuple[nn.Module, list[int]]:
    """Returns the hub model `name` or a new `ByteTransformer`, and `text` as its tokens."""
    if name is None:
        return ByteTransformer(length), list(text.encode())
    require_transformers()
    transformers = importlib.import_module("transformers")
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model.train(), tokenizer.encode(text, verbose=False)


def compute_summed_loss(
    model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    """Returns the cross-entropy of either kind of model, summed over the tokens."""
    output = model(inputs)
    logits = output if isinstance(output, torch.Tensor) else output.logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
