"""A training loop that runs kernels, for tests on real GPUs."""

import torch

import libckpt


def make_model(width, seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(3))).cuda()


def make_state(width=1024, seed=0, wrap=lambda model: model, **adam_options):
    model = wrap(make_model(width, seed))
    optimizer = torch.optim.AdamW(model.parameters(), **adam_options)
    return {"model": model, "optim": optimizer, "rng": libckpt.RNG()}


def train_steps(state, step_count, forward=None):
    width = next(state["model"].parameters()).shape[1]
    for _ in range(step_count):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = torch.randn(64, width, device="cuda")
        (forward or state["model"])(inputs).square().mean().backward()
        state["optim"].step()
        state["optim"].zero_grad()


def copy_tensors(state):
    """Returns the parameters and the optimizer state, unsharded and on the CPU."""
    tensors = []
    for parameter in state["model"].parameters():
        entry = state["optim"].state[parameter]
        tensors += [parameter, *(entry[key] for key in sorted(entry))]
    tensors = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


def assert_tensors_equal(state, expected):
    torch.testing.assert_close(copy_tensors(state), expected, rtol=0, atol=0)
