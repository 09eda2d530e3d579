"""Layers that use each of the ways in which a module can customize its state dict."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

WIDTH = 4


def make_linear():
    return nn.Linear(WIDTH, WIDTH)


class TiedPair(nn.Sequential):
    def __init__(self, is_tied=True):
        super().__init__(make_linear(), nn.Tanh(), make_linear())
        if is_tied:
            self[2].weight = self[0].weight


class ExtraState(nn.Linear):
    """Its output depends on a Python value and on a tensor that is not a buffer."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.call_count, self.total = 0, torch.zeros(WIDTH)

    def forward(self, x):
        self.call_count += 1
        self.total = self.total + x.detach().mean(0)
        return super().forward(x) + self.total / self.call_count

    def get_extra_state(self):
        return {"call_count": self.call_count, "total": self.total}

    def set_extra_state(self, state):
        self.call_count, self.total = state["call_count"], state["total"]


class Versioned(nn.Module):
    """Version 1 stores its offset, and version 2 the negated offset."""

    def __init__(self, version=1):
        super().__init__()
        self._version = version
        self.register_buffer("offset", torch.randn(WIDTH))

    def forward(self, x):
        return x + self.offset if self._version == 1 else x - self.offset

    def _load_from_state_dict(self, state_dict, prefix, local_metadata, *args):
        key = f"{prefix}offset"
        if local_metadata.get("version", 1) < self._version and key in state_dict:
            state_dict[key] = -state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)


class RenamedKey(nn.Module):
    """Version 1 calls its buffer `gain`. Version 2 calls it `scale`, and renames it in a hook."""

    def __init__(self, version=1):
        super().__init__()
        self.buffer_name = "gain" if version == 1 else "scale"
        self.register_buffer(self.buffer_name, torch.rand(WIDTH))
        if version == 2:
            self.register_load_state_dict_pre_hook(self.rename_gain)

    @staticmethod
    def rename_gain(module, state_dict, prefix, *args):
        if f"{prefix}gain" in state_dict:
            state_dict[f"{prefix}scale"] = state_dict.pop(f"{prefix}gain")

    def forward(self, x):
        return x * getattr(self, self.buffer_name)


def make_transposing_linear():
    """Its hooks store the weight transposed, in a new tensor."""

    def transpose_weight(module, state_dict, prefix, *args):
        if (key := f"{prefix}weight") in state_dict:
            state_dict[key] = state_dict[key].detach().t().contiguous()

    layer = make_linear()
    layer.register_state_dict_post_hook(transpose_weight)
    layer.register_load_state_dict_pre_hook(transpose_weight)
    return layer


class CachedBuffer(nn.Module):
    """A hook recomputes a value from the loaded buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.rand(WIDTH))
        self.update_cache(self)
        self.register_load_state_dict_post_hook(self.update_cache)

    @staticmethod
    def update_cache(module, *args):
        module.cached_square = module.scale.square()

    def forward(self, x):
        return x * self.cached_square


class GrowingBuffer(nn.Module):
    """Its buffer gains a row with each call, and takes the saved shape when it loads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(0, WIDTH))

    def forward(self, x):
        self.history = torch.cat([self.history, x.detach().mean(0, keepdim=True)])
        return x - self.history.mean(0)

    def _load_from_state_dict(self, state_dict, prefix, *args):
        if (saved := state_dict.get(f"{prefix}history")) is not None:
            self.history = torch.empty_like(saved)
        super()._load_from_state_dict(state_dict, prefix, *args)


class DeferredBuffer(nn.Module):
    """Its buffer is None until the first call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("first_mean", None)

    def forward(self, x):
        if self.first_mean is None:
            self.first_mean = x.detach().mean(0)
        return x - self.first_mean


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).t()


def make_symmetric_linear():
    return parametrize.register_parametrization(make_linear(), "weight", Symmetric())


def make_frozen_linear():
    return make_linear().requires_grad_(False)


LAYERS = {
    "linear": make_linear,
    "frozen": make_frozen_linear,
    "dropout": lambda: nn.Dropout(0.2),
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "tied": TiedPair,
    "weight_norm": lambda: parametrizations.weight_norm(make_linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(make_linear()),
    "hooked_spectral_norm": lambda: nn.utils.spectral_norm(make_linear()),
    "symmetric": make_symmetric_linear,
    "extra_state": ExtraState,
    "versioned": Versioned,
    "renamed_key": RenamedKey,
    "transposing": make_transposing_linear,
    "cached": CachedBuffer,
    "growing": GrowingBuffer,
    "deferred": DeferredBuffer,
}

VARIANTS = {
    "untied": lambda: TiedPair(is_tied=False),
    "versioned_2": lambda: Versioned(2),
    "renamed_key_2": lambda: RenamedKey(2),
    "unbiased": lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    "wide": lambda: nn.Sequential(nn.Linear(WIDTH, 6), nn.Linear(6, WIDTH)),
    "narrow": lambda: nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)),
}
"""Layers that only a change between the saved run and its target introduces."""
