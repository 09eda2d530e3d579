"""Files that libckpt writes or remaps load in PyTorch, and round-trip exactly."""

import pickle
import pickletools
import random
import struct
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.states import (
    assert_same,
    flip_bit,
    make_training_state,
    take_state_snapshot,
    train_model,
)
from support.torch_files import (
    Color,
    Config,
    make_extended_values,
    make_weights_only_values,
    patch_location_tag,
    run_command,
)
from torch import nn

import libckpt


def test_save_safe_values_loads_with_weights_only(path):
    libckpt.save(make_weights_only_values(), path, format="torch")
    for mmap in (False, True):
        assert_same(torch.load(path, weights_only=True, mmap=mmap), make_weights_only_values())
    assert zipfile.ZipFile(path).testzip() is None


def test_save_any_tensor_size_writes_valid_crcs(path):
    def save(size):
        state = [torch.full((n,), 7, dtype=torch.uint8) for n in (size, 5, 5_000_000)]
        libckpt.save(state, path, format="torch")
        data = path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
            for entry in archive.infolist():
                assert struct.pack("<4sI", b"PK\7\10", entry.CRC) in data
        return data.index(b"\7" * 1000)

    to_end_of_span = 2**22 - save(2**22)
    for short in range(2, 10):
        save(to_end_of_span - short)


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_convert_corrupt_input_fails_without_hanging(ckpt, tmp_path, path, format):
    torch.save({"w": torch.ones(3_000_000), "after": torch.ones(1_000_000)}, path)
    flip_bit(path, 100_000)
    result = ckpt("convert", path, tmp_path / "out", "--to", format)
    assert (result.returncode, "CRC32" in result.stderr) == (1, True)
    assert not (tmp_path / "out").exists()


def test_save_numpy_numbers_loads_with_weights_only(path):
    values = [np.float16(0.25), np.float32(0.5), np.float64(0.1), np.int8(-3), np.bool_(True)]
    libckpt.save(values, path, format="torch")
    assert_same(torch.load(path, weights_only=True), [0.25, 0.5, 0.1, -3, True])


def test_convert_rename_updates_module_metadata(ckpt, tmp_path, path):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.ReLU())
    torch.save(nn.DataParallel(model).state_dict(), path)
    run_command(ckpt, "convert", path, tmp_path / "out.pt", "--rename", "module.=")
    assert torch.load(tmp_path / "out.pt")._metadata == model.state_dict()._metadata


def test_save_extended_values_loads_with_same_types(path):
    libckpt.save(make_extended_values(), path, format="torch")
    expected = pickle.loads(
        pickle.dumps(make_extended_values(), 2)
    )  # NumPy makes the byte order native.
    assert_same(torch.load(path, weights_only=False), expected)


@pytest.mark.parametrize("format", ["torch", "dcp", "libtorch"])
def test_convert_edge_case_tree_round_trips(ckpt, tmp_path, path, format):
    values = make_weights_only_values() | {
        "keys": {1: "a", None: {}},
        "other": make_extended_values(),
    }
    objects = {"config": Config(torch.ones(2), np.arange(3)), "sparse": torch.eye(2).to_sparse()}
    libckpt.save(make_training_state(steps=1) | objects | {"values": values}, path)
    run_command(ckpt, "convert", path, tmp_path / "out", "--to", format)
    run_command(ckpt, "convert", tmp_path / "out", tmp_path / "back")
    for result in (tmp_path / "out", tmp_path / "back"):
        run_command(ckpt, "diff", path, result)
        loaded = libckpt.load(result, allow=[Config, Color])
        assert_same(loaded["values"], values)
        assert_same(vars(loaded["config"]), vars(objects["config"]))
        assert libckpt.open(result).info("model/a.weight").role == "parameter"


def draw_random_numbers():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("origin", ["libckpt", "torch"])
def test_export_resumes_training_and_rng_states_in_pytorch(ckpt, tmp_path, path, origin):
    state = make_training_state(steps=3)
    if origin == "libckpt":
        libckpt.save(state | {"rng": libckpt.RNG(), "best": np.float32(0.5)}, path)
    else:
        rng = {"python": random.getstate(), "numpy": np.random.get_state()}
        dicts = {key: state[key].state_dict() for key in ("model", "optim")}
        torch.save(dicts | {"rng": rng | {"torch": torch.get_rng_state()}, "best": 0.5}, path)
    expected = draw_random_numbers()
    train_model(state["model"], state["optim"], [3])
    run_command(ckpt, "convert", path, tmp_path / "out.pt")
    for loaded in (torch.load(tmp_path / "out.pt", weights_only=True), libckpt.load(path)):
        target = make_training_state(seed=1)
        for key in ("model", "optim"):
            target[key].load_state_dict(loaded[key])
        rng = loaded["rng"][0] if isinstance(loaded["rng"], libckpt.ByRank) else loaded["rng"]
        random.setstate(rng["python"])
        np.random.set_state(rng["numpy"])
        torch.set_rng_state(rng["torch"])
        assert (draw_random_numbers(), loaded["best"]) == (expected, 0.5)
        train_model(target["model"], target["optim"], [3])
        assert_same(take_state_snapshot(target), take_state_snapshot(state))
    for file in (path, tmp_path / "out.pt"):
        libckpt.restore({"rng": libckpt.RNG()}, file)
        assert draw_random_numbers() == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("zipped", [True, False])
def test_convert_unknown_objects_through_native_format_round_trips(ckpt, tmp_path, path, zipped):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    quantized = torch.quantize_per_tensor(torch.eye(2), 0.5, 1, torch.qint8)
    state = {"model": model, "w": model[0].weight, "q": quantized, "color": Color.RED}
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    run_command(ckpt, "convert", path, tmp_path / "converted")
    libckpt.save(libckpt.load(path), tmp_path / "resaved")
    for native in ("converted", "resaved"):
        run_command(ckpt, "convert", tmp_path / native, tmp_path / f"{native}.pt")
        round_tripped = torch.load(tmp_path / f"{native}.pt", weights_only=False)
        assert_same(round_tripped["model"].state_dict(), model.state_dict())
        assert round_tripped["w"] is round_tripped["model"][0].weight
        assert torch.equal(round_tripped["q"], quantized)
        assert round_tripped["color"] is Color.RED


def make_rank_state(offset=0):
    model = nn.BatchNorm1d(1)
    model.running_mean += dist.get_rank() + 1 + offset
    only = {"only": 7 + offset} if dist.get_rank() else {}
    return {"model": model, "position": 10 * dist.get_rank() + offset, "sparse": only}


def save_and_restore_per_rank_values(path):
    libckpt.save(make_rank_state(), path, format="torch")
    state = make_rank_state(offset=5)
    libckpt.restore(state, path)
    state["model"] = state["model"].state_dict()
    assert_same(state, make_rank_state() | {"model": make_rank_state()["model"].state_dict()})


def test_save_rank_buffers_exports_first_rank_and_restores_each(ranks, path):
    ranks.run(save_and_restore_per_rank_values, 2, path)
    loaded = torch.load(path, weights_only=True)
    assert (loaded["model"]["running_mean"].item(), loaded["position"]) == (1, [0, 10])


def test_libtorch_archive_includes_every_submodule(path):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ReLU())
    extras = {"step": 2**40, 'odd "né"': torch.ones(1).to(torch.uint16), "sizes": [1, 2]}
    libckpt.save({"model": model} | extras, path, format="libtorch")
    archive = torch._C.import_ir_module(torch._C.CompilationUnit(), str(path), None, {}, False)
    saved = archive.getattr("model")
    assert_same(saved.getattr("0").getattr("weight").detach(), model[0].weight.detach())
    assert "running_mean" in dict(torch._C.BufferDict(saved.getattr("1")).items())
    assert saved.hasattr("2")
    assert_same({key: archive.getattr(key) for key in extras}, extras)


def list_opcodes(path):
    """Omits memo and frame opcodes, which may differ after a string is replaced."""
    with zipfile.ZipFile(path) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        listing = [(op.name, value) for op, value, _ in pickletools.genops(archive.read(name))]
    return [entry for entry in listing if not any(w in entry[0] for w in ("GET", "UNI", "FRAME"))]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(("protocol", "zipped"), [(2, True), (4, True), (2, False), (5, False)])
def test_remap_gpu_file_loads_without_gpu(ckpt, monkeypatch, tmp_path, path, protocol, zipped):
    tag = "cuda:0"
    weight = torch.arange(6.0)
    state = {
        "w": weight,
        "row": weight[2:],
        "device": tag,
        "config": Config(weight + 1, np.ones(1)),
    }
    with monkeypatch.context() as patch:
        patch_location_tag(patch, tag)
        torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path, weights_only=False)
    run_command(ckpt, "remap", path, tmp_path / "out", "--map", "cuda:*=cpu")
    loaded = torch.load(tmp_path / "out", weights_only=False)
    assert_same(vars(loaded.pop("config")), vars(state.pop("config")))
    assert_same(loaded, state)
    assert loaded["row"].data_ptr() == loaded["w"][2:].data_ptr()
    assert zipfile.is_zipfile(tmp_path / "out") == zipped
    if zipped:
        assert list_opcodes(tmp_path / "out") == list_opcodes(path)
        assert zipfile.ZipFile(tmp_path / "out").namelist() == zipfile.ZipFile(path).namelist()


def test_remap_keeps_record_offsets_that_pytorch_computes(ckpt, monkeypatch, tmp_path, path):
    state = [torch.arange(float(n)) for n in (5, 0, 100, 3)]
    patch_location_tag(monkeypatch, "mps:0")
    torch.save(state, path)
    run_command(ckpt, "remap", path, tmp_path / "out", "--map", "*=cpu")
    config = pytest.importorskip("torch.utils.serialization").config
    with config.patch("load.calculate_storage_offsets", True):
        assert_same(torch.load(tmp_path / "out", mmap=True), state)


@pytest.mark.parametrize("origin", ["upstream", "torch", "libtorch", "dcp"])
def test_remap_moves_optimizer_state_but_not_step_counters(ckpt, tmp_path, path, origin):
    state = make_training_state(steps=1) | {"rng": torch.get_rng_state()}
    if origin == "upstream":
        torch.save(state | {key: state[key].state_dict() for key in ("model", "optim")}, path)
    else:
        libckpt.save(state, path, format=origin)
    run_command(
        ckpt, "remap", path, tmp_path / "out", "--map", "model/b.*=cuda:3", "--map", "cpu=cuda:1"
    )
    with libckpt.open(tmp_path / "out") as c:
        devices = [str(c.info(name).device) for name in c if "step" not in name]
        assert {str(c.info(name).device) for name in c if "step" in name} == {"cpu"}
    optimizer_state = ["cuda:1"] * 4 + ["cuda:3"] * 4 + ["cuda:1"] * 4
    assert devices == optimizer_state[::2] + optimizer_state + ["cpu"]


def test_remap_shared_storage_to_two_devices_is_rejected(ckpt, tmp_path, path):
    weight = torch.ones(4)
    torch.save({"a": weight[:2], "b": weight[2:]}, path)
    result = ckpt("remap", path, tmp_path / "out", "--map", "a=cuda:0")
    assert (result.returncode, "share a storage" in result.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
