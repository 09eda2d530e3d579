"""DCP directories with tensor subclasses."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.formats import assert_success
from support.states import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import libckpt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MATRIX = torch.arange(15.0).reshape(5, 3)


class TaggedTensor(torch.Tensor):
    """A subclass with a storage of its own."""


def test_load_subclass_with_storage_equals_dcp_load(ckpt, path):
    dcp.save({"w": MATRIX.as_subclass(TaggedTensor)}, checkpoint_id=path)
    expected, target = {"w": torch.zeros(5, 3)}, {"w": torch.zeros(5, 3)}
    with torch.serialization.safe_globals([TaggedTensor]):
        dcp.load(expected, checkpoint_id=path)

    assert_same(libckpt.load(path), expected)
    libckpt.restore(target, path)
    assert_same(target, expected)
    assert_success(ckpt("verify", path))


def save_wrapper(path):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    local = distribute_tensor(MATRIX, mesh, [Shard(0)]).to_local()
    wrapper = TwoTensor(local, -local)
    tensor = DTensor.from_local(
        wrapper, mesh, [Shard(0)], shape=MATRIX.shape, stride=MATRIX.stride()
    )
    dcp.save({"w": tensor, "plain": MATRIX}, checkpoint_id=path)


@pytest.mark.parametrize("rank_count", [1, 3])
def test_load_wrapper_subclass_gives_full_object(ranks, ckpt, path, rank_count):
    ranks.run(save_wrapper, rank_count, path)

    loaded = libckpt.load(path, allow=[TwoTensor])["w"]
    assert (type(loaded), loaded.shape) == (TwoTensor, MATRIX.shape)
    assert_same([loaded.a, loaded.b], [MATRIX, -MATRIX])
    assert libckpt.load(path)["w"].type_name.endswith(".TwoTensor")
    assert_success(ckpt("verify", path))


def make_quantized_model(seed):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 32))
    quantize_(model, Int8WeightOnlyConfig())
    return model


def test_load_and_restore_torchao_quantized_weight_equal_saved(path):
    source, target = make_quantized_model(0), make_quantized_model(1)
    dcp.save(source.state_dict(), checkpoint_id=path)

    loaded = libckpt.load(path)["0.weight"]
    libckpt.restore(target, path)

    assert type(loaded) is type(source[0].weight)
    assert_same(loaded.dequantize(), source[0].weight.dequantize())
    assert_same(target[0].weight.dequantize(), source[0].weight.dequantize())


def make_linear_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128, bias=False))


def make_float8_model():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = convert_to_float8_training(make_linear_model(), config=config)
    fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    assert type(model[0].weight._local_tensor) is not torch.Tensor
    return model


def save_float8_model(path):
    dcp.save(make_float8_model().state_dict(), checkpoint_id=path)


def restore_float8_model(path):
    model = make_float8_model()
    inner = model[0].weight._local_tensor._tensor.detach().zero_()
    libckpt.restore(model, path)
    return inner.clone()


def test_load_and_restore_sharded_float8_weight_give_high_precision_value(ranks, path):
    ranks.run(save_float8_model, 2, path)
    expected = dict(make_linear_model().state_dict())
    assert_same(libckpt.load(path), expected)
    assert_same(torch.cat(ranks.run(restore_float8_model, 4, path)), expected["0.weight"])


def save_8bit_optimizer(path):
    from torchao.optim import AdamW8bit

    model = fully_shard(make_linear_model(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = AdamW8bit(model.parameters())
    model(torch.ones(1, 128)).sum().backward()
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    dcp.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, checkpoint_id=path)
    return model[0].weight.full_tensor().detach()


def test_load_sharded_block_quantized_state_is_rejected_by_class_name(ranks, path):
    weight, _ = ranks.run(save_8bit_optimizer, 2, path)

    with pytest.raises(libckpt.InvalidError, match=r"exp_avg.*OptimState8bit.*several shards"):
        libckpt.load(path)
    model = make_linear_model()
    libckpt.restore({"model": model}, path)
    assert_same(model[0].weight.detach(), weight)
