"""Tensor subclasses and quantized modules from torchao and bitsandbytes resume exactly."""

import pytest
import torch
import torch.distributed as dist
from support.states import assert_same
from torch import nn
from torch.distributed.fsdp import fully_shard

import libckpt


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 128, bias=False), nn.Linear(128, 128, bias=False))


def shard_model(model):
    if dist.is_initialized():
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def get_local_tensor(tensor):
    return getattr(tensor, "_local_tensor", tensor)


@pytest.mark.filterwarnings("ignore")
def test_torchao_observer_in_fresh_model_is_resized(path):
    from torchao.quantization.pt2e.observer import PerChannelMinMaxObserver

    saved, target = (nn.Sequential(nn.Linear(4, 3), PerChannelMinMaxObserver()) for _ in range(2))
    saved(torch.randn(5, 4))
    libckpt.save({"model": saved}, path)
    libckpt.restore({"model": target}, path)
    assert_same(target.state_dict(), saved.state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_quantized", [True, False])
def test_bitsandbytes_4bit_layer_reproduces_outputs(path, is_quantized):
    import bitsandbytes

    def make_layer(seed, is_quantized):
        torch.manual_seed(seed)
        layer = nn.Sequential(bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4"))
        return layer.to("cpu") if is_quantized else layer

    saved, target = make_layer(0, True), make_layer(1, is_quantized)
    weight = target[0].weight
    libckpt.save({"model": saved}, path)
    libckpt.restore({"model": target}, path)
    assert target[0].weight is weight
    assert_same(target.state_dict(), saved.state_dict())
    inputs = torch.randn(2, 64)
    assert_same(target(inputs), saved(inputs))


@pytest.mark.filterwarnings("ignore")
def test_torchao_int8_weights_are_restored_in_place(path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    saved, target = make_model(0), make_model(1)
    for model in saved, target:
        quantize_(model, Int8WeightOnlyConfig())
    weight = target[0].weight
    libckpt.save(saved, path)
    libckpt.restore(target, path)
    assert target[0].weight is weight
    inputs = torch.randn(2, 128)
    assert_same(target(inputs), saved(inputs))


def take_8bit_steps(state, steps):
    for step in steps:
        torch.manual_seed(step)
        state["optim"].zero_grad()
        state["model"](torch.randn(2, 128)).square().mean().backward()
        with torch.compiler.set_stance("force_eager"):
            state["optim"].step()


def make_8bit_state(seed, step_count):
    from torchao.optim import AdamW8bit

    model = shard_model(make_model(seed))
    state = {"model": model, "optim": AdamW8bit(model.parameters())}
    take_8bit_steps(state, range(step_count))
    return state


def list_8bit_codes(state):
    return [get_local_tensor(s["exp_avg"]).codes for s in state["optim"].state.values()]


def resume_8bit_optimizer(path):
    saved = make_8bit_state(0, 2)
    libckpt.save(saved, path)
    take_8bit_steps(saved, [2, 3])
    for step_count in 0, 1:
        target = make_8bit_state(1, step_count)
        addresses = [codes.data_ptr() for codes in list_8bit_codes(target)]
        libckpt.restore(target, path)
        assert not addresses or [c.data_ptr() for c in list_8bit_codes(target)] == addresses
        take_8bit_steps(target, [2, 3])
        assert_same(list_8bit_codes(target), list_8bit_codes(saved))
        assert_same(
            get_local_tensor(target["model"][0].weight), get_local_tensor(saved["model"][0].weight)
        )


def restore_8bit_optimizer_in_other_layout(path):
    for options in {}, {"per_rank": "rank0"}:
        target = make_8bit_state(1, 0)
        with pytest.raises(libckpt.MismatchError, match=r"each of 2 ranks|cannot be resharded"):
            libckpt.restore(target, path, **options)
        assert not target["optim"].state


@pytest.mark.filterwarnings("ignore")
def test_8bit_optimizer_in_one_process_resumes(path):
    resume_8bit_optimizer(path)


def test_8bit_optimizer_under_fsdp_resumes_only_in_saved_layout(ranks, path):
    ranks.run(resume_8bit_optimizer, 2, path, timeout_seconds=180)
    ranks.run(restore_8bit_optimizer_in_other_layout, 1, path)


def make_float8_state(seed, scale):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = shard_model(convert_to_float8_training(make_model(seed), config=config))
    get_local_tensor(model[0].weight)._precomputed_scale = scale and torch.tensor(scale)
    return {"model": model, "optim": torch.optim.Adam(model.parameters())}


def save_float8(path, scale):
    state = make_float8_state(0, scale)
    for index, parameter in enumerate(state["model"].parameters()):
        state["optim"].state[parameter] = {
            "step": torch.tensor(1.0),
            "exp_avg": torch.full_like(parameter, index),
        }
    libckpt.save(state, path)


def restore_float8(path, scale):
    state = make_float8_state(1, scale)
    libckpt.restore(state, path)
    weight = state["model"][1].weight
    assert get_local_tensor(state["optim"].state[weight]["exp_avg"]).unique().tolist() == [1]
    local = get_local_tensor(state["model"][0].weight)
    return local._tensor.detach(), local._precomputed_scale


@pytest.mark.parametrize(("saved_scale", "target_scale"), [(None, 3.0), (2.0, None)])
def test_float8_weights_under_fsdp_reshard(ranks, path, saved_scale, target_scale):
    ranks.run(save_float8, 2, path, saved_scale, timeout_seconds=180)
    ((weight, scale),) = ranks.run(restore_float8, 1, path, target_scale)
    assert_same(weight, make_model(0)[0].weight.detach())
    assert scale == saved_scale
