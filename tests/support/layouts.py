"""One small model under each of PyTorch's sharding strategies.

A layout is a function `(net, lr)` that returns the state of one rank. Its name is the test id.
"""

import functools
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import libckpt

MOMENTS = ("exp_avg", "exp_avg_sq")
STEP_COUNT = 7


class Block(nn.Module):
    """On 3 or 4 ranks, most shards are uneven and some are empty."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(6, 10)
        self.down = nn.Linear(10, 6)
        self.gate = nn.Linear(6, 2)
        self.mix = nn.Parameter(torch.randn(5, 2, 3))
        self.register_buffer("scale", torch.rand(6))

    def forward(self, x):
        gate = self.gate(x).sum(-1, keepdim=True) * self.mix.mean()
        return x + self.down(self.up(x).relu()) * self.scale + gate


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleDict({str(i): Block() for i in range(4)})
        self.shift = nn.Parameter(torch.randn(6))

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return x + self.shift


def make_parameter_groups(parameters, lr):
    named = list(parameters)
    return [
        {"params": [p for name, p in named if "bias" not in name], "lr": lr},
        {"params": [p for name, p in named if "bias" in name], "lr": 2 * lr},
    ]


def _make_state(model, lr, make_optimizer=torch.optim.Adam):
    return {
        "model": model,
        "optim": make_optimizer(make_parameter_groups(model.named_parameters(), lr)),
    }


def _fully_shard(net, mesh):
    for module in [*net.blocks.values(), net]:
        fully_shard(module, mesh=mesh)
    return net


def _apply_tensor_parallel(net, mesh):
    for block in net.blocks.values():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return net


def _make_1d_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def _make_2d_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def ddp(net, lr):
    return _make_state(DistributedDataParallel(net), lr)


def fsdp2(net, lr):
    return _make_state(_fully_shard(net, _make_1d_mesh()), lr)


def hsdp(net, lr):
    return _make_state(_fully_shard(net, _make_2d_mesh()), lr)


def tp(net, lr):
    return _make_state(_apply_tensor_parallel(net, _make_1d_mesh()), lr)


def fsdp2_tp(net, lr):
    mesh = _make_2d_mesh()
    return _make_state(_fully_shard(_apply_tensor_parallel(net, mesh["inner"]), mesh["outer"]), lr)


def fsdp1(net, lr):
    with warnings.catch_warnings(action="ignore"):
        model = FullyShardedDataParallel(
            net,
            auto_wrap_policy=ModuleWrapPolicy({Block}),
            device_id=torch.device("cpu"),
            use_orig_params=True,
        )
    return _make_state(model, lr)


def zero(net, lr):
    make_optimizer = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam)
    return _make_state(DistributedDataParallel(net), lr, make_optimizer)


def pipeline(net, lr):
    for name in list(net.blocks):
        if int(name) * dist.get_world_size() // 4 != dist.get_rank():
            del net.blocks[name]
    return _make_state(net, lr)


def manual_shards(net, lr):
    """Splits each parameter along its last dimension, and declares it with `libckpt.Shard`."""
    entries, local_parameters = dict(net.named_buffers()), {}
    for name, full_parameter in net.named_parameters():
        parts = full_parameter.detach().tensor_split(dist.get_world_size(), dim=-1)
        local_parameters[name] = nn.Parameter(parts[dist.get_rank()].clone())
        start = sum(part.shape[-1] for part in parts[: dist.get_rank()])
        entries[name] = libckpt.Shard(
            local_parameters[name], full_parameter.shape, [0] * (full_parameter.dim() - 1) + [start]
        )
    # The optimizer comes first, so it is visited before the declarations of the shards.
    return {
        "optim": torch.optim.Adam(make_parameter_groups(local_parameters.items(), lr)),
        "model": entries,
    }


ANY_WORLD_SIZE_LAYOUTS = (ddp, fsdp2, fsdp1, tp, zero, pipeline, manual_shards)
JOBS = [(layout, size) for layout in ANY_WORLD_SIZE_LAYOUTS for size in (1, 2, 3, 4)] + [(hsdp, 4)]
if torch.__version__ >= "2.8":  # Earlier versions cannot shard uneven rows twice.
    JOBS.append((fsdp2_tp, 4))


def build_state(layout, seed, lr):
    return layout(Net(seed), lr)


def get_local_parameters(state):
    """Returns this rank's parameters, keyed by their names in the unwrapped model."""
    model = state["model"]
    if isinstance(model, dict):
        return {name: v.tensor for name, v in model.items() if isinstance(v, libckpt.Shard)}
    return {
        name.replace("_fsdp_wrapped_module.", "").removeprefix("module."): parameter
        for name, parameter in nn.Module.named_parameters(model)
    }


def get_local_tensor(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def get_local_optimizer_state(state):
    """Returns this rank's optimizer state. For ZeRO, that is the inner optimizer's."""
    return getattr(state["optim"], "optim", state["optim"]).state


def compute_moment(name, values):
    """Returns the test value of moment `name`: an elementwise function of the parameter."""
    return values * 3 if name == "exp_avg" else values * values


def set_moments(state):
    optimizer = getattr(state["optim"], "optim", state["optim"])
    is_flat = isinstance(state["model"], FullyShardedDataParallel)
    for group in optimizer.param_groups:
        for p in group["params"]:
            if p.numel() or not is_flat:
                moments = {name: compute_moment(name, p.detach()) for name in MOMENTS}
                optimizer.state[p] = {"step": torch.tensor(float(STEP_COUNT)), **moments}
