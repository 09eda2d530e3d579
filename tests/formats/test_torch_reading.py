"""Reading a torch.save file gives the result of torch.load and executes no code."""

import io
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from support.states import assert_same, flip_bit, get_raw_bytes
from support.torch_files import (
    Color,
    Config,
    make_extended_values,
    make_weights_only_values,
    rewrite_zip,
    run_command,
    write_pickle_archive,
)
from torch import nn

import libckpt


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_load_every_protocol_gives_saved_values(path, protocol, zipped):
    state = {"safe": make_weights_only_values(), "other": make_extended_values()}
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    loaded = libckpt.load(path)
    assert_same(loaded, state)
    assert [t.requires_grad for t in loaded["safe"]["trained"]] == [True, False, True]
    assert loaded["safe"]["module"]._metadata == {"": {"version": 2}}


def test_load_protocol_0_gives_saved_values(path):
    values = [make_weights_only_values()[key] for key in ("scalars", "text", "containers", "keys")]
    assert_same(libckpt.load(write_pickle_archive(path, pickle.dumps(values, 0))), values)


def test_torch_file_tree_equals_native_tree(ckpt, tmp_path, path):
    state = {"safe": make_weights_only_values(), "other": make_extended_values()}
    torch.save(state, tmp_path / "upstream.pt")
    libckpt.save(state, path)
    run_command(ckpt, "diff", path, tmp_path / "upstream.pt")


def test_load_ties_identical_views_only(path):
    weight = torch.arange(6.0)
    torch.save({"a": weight, "b": weight.detach(), "half": weight[3:]}, path)
    loaded = libckpt.load(path)
    assert loaded["a"] is loaded["b"]
    assert loaded["half"].tolist() == [3, 4, 5]


def test_load_unknown_class_is_named_and_not_executed(tmp_path, path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"trap": Trap(), "w": torch.ones(1)}, path)
    assert libckpt.load(path)["trap"].type_name == "posix.mkdir"
    with pytest.raises(libckpt.MismatchError, match=r"posix\.mkdir"):
        libckpt.restore({"trap": None}, path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_load_object_names_tensors_and_is_constructed_if_allowed(path, protocol):
    torch.save({"config": Config(torch.ones(2), np.arange(3))}, path, pickle_protocol=protocol)
    opaque = libckpt.load(path)["config"]
    assert (opaque.type_name, list(opaque.values)) == (
        "support.torch_files.Config",
        ["scale", "means"],
    )
    with libckpt.open(path) as c:
        assert c["config/scale"].tolist() == [1, 1]
    built = libckpt.load(path, allow=[Config, Color])["config"]
    assert_same(vars(built), vars(Config(torch.ones(2), np.arange(3))))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_load_sparse_and_quantized_tensors_names_components(path):
    dense = torch.eye(3)
    quantized = torch.quantize_per_tensor(dense, 0.5, 1, torch.qint8)
    torch.save({"coo": dense.to_sparse(), "csr": dense.to_sparse_csr(), "q": quantized}, path)
    loaded = libckpt.load(path)
    for found in (loaded["coo"].to_dense(), loaded["csr"].to_dense(), loaded["q"].dequantize()):
        assert torch.equal(found, dense)
    with libckpt.open(path) as c:
        assert {"coo/indices", "coo/values", "csr/values", "q/storage/0"} <= set(c)


def test_load_sparse_tensor_with_invalid_indices_is_rejected(path):
    torch.save(torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False), path)
    with pytest.raises(libckpt.InvalidError, match="size is inconsistent"):
        libckpt.load(path)


def test_load_cyclic_value_keeps_cycle(path):
    loop = [torch.ones(1)]
    loop.append(({"again": loop},))
    torch.save(loop, path)
    inner = libckpt.load(path)[1][0]["again"]
    assert inner[1][0]["again"] is inner
    assert inner[0].item() == 1


def test_load_lightning_hyperparameters_gives_dict(path):
    data = pytest.importorskip("lightning.fabric.utilities.data")
    torch.save({"hyper_parameters": data.AttributeDict(lr=0.1)}, path)
    assert libckpt.load(path)["hyper_parameters"].lr == 0.1


def test_load_repacked_zip_succeeds(path):
    state = {"w": torch.arange(2.0**20), "n": 1}
    torch.save(state, path)
    rewrite_zip(path, compression=zipfile.ZIP_DEFLATED)
    assert_same(libckpt.load(path), state)


def test_load_zip_with_comment_succeeds(path):
    torch.save([1], path)
    rewrite_zip(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"mirrored" * 1000
    assert libckpt.load(path) == [1]


def test_load_big_endian_file_swaps_bytes(path):
    def swap(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<u4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    state = [torch.arange(4.0), torch.tensor([1 + 2j])]
    torch.save(state, path)
    rewrite_zip(path, swap)
    assert_same(libckpt.load(path), state)


def test_load_tar_format_gives_saved_values(path):
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "20" if value is ... else None

    def dumps(*values):
        return b"".join(v if isinstance(v, bytes) else pickle.dumps(v, 2) for v in values)

    main = io.BytesIO()
    Pickler(main, 2).dump({"w": ...})
    data = struct.pack("<q7f", 7, *range(7))
    members = {
        "sys_info": dumps({}),
        "pickle": main.getvalue(),
        "tensors": dumps(1, (20, 11, torch.FloatTensor), struct.pack("<6q", 2, 2, 3, 1, 2, 0)),
        "storages": dumps(1, (10, "cuda:1", torch.FloatStorage), data, [(11, 10, 1, 6)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 0.5
            tar.addfile(info, io.BytesIO(content))
    expected = torch.load(path, "cpu", weights_only=False)
    assert expected["w"].tolist() == [[1, 3, 5], [2, 4, 6]]
    assert_same(libckpt.load(path), expected)
    assert libckpt.open(path).info("w").device == torch.device("cuda:1")


def test_load_torchscript_gives_state_dict(tmp_path, path):
    script = getattr(torch.jit, "script", None) or torch.jit._script.script
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Sequential(nn.BatchNorm1d(3)))
    script(model).save(str(path))
    assert_same(libckpt.load(path), model.state_dict())


def test_slice_with_flipped_bit_outside_it_fails_crc(ckpt, path):
    weight = torch.arange(5000.0)
    torch.save({"w": weight, "fine": torch.ones(1)}, path)
    flip_bit(path, path.read_bytes().find(get_raw_bytes(weight)) + 19_000)
    with libckpt.open(path) as c:
        assert c["fine"].item() == 1
        with pytest.raises(libckpt.DamagedError, match=r'"w".*CRC32'):
            c.slice("w")[:2]
    assert ckpt("verify", path).returncode == 1


def test_load_file_without_crcs_succeeds(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(3), path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert libckpt.load(path).tolist() == [1, 1, 1]


@pytest.mark.parametrize("zipped", [True, False])
def test_load_file_truncated_at_any_byte_is_corrupt(path, zipped):
    torch.save({"w": torch.ones(9)}, path, _use_new_zipfile_serialization=zipped)
    for size in range(path.stat().st_size - 1, 15, -1):
        os.truncate(path, size)
        with pytest.raises(libckpt.DamagedError, match="truncated"):
            libckpt.load(path)


def make_tensor_pickle(offset, shape, strides):
    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\x04tQ"
    numbers = b"".join(pickle.dumps(value, 1)[:-1] for value in (offset, shape, strides))
    return b"ctorch._utils\n_rebuild_tensor\n(" + storage + numbers + b"tR."


@pytest.mark.parametrize(
    ("content", "error", "expected_substring"),
    [
        (b"N" + b"2\x86" * 60 + b".", libckpt.InvalidError, "expand"),
        (b"N" + b"\x85" * 10**6 + b".", libckpt.InvalidError, "nest more than 256"),
        (b"cx\ny\nN" + b"\x85" * 10**6 + b"R.", libckpt.InvalidError, "nests more than 2000"),
        (b"\x8e" + struct.pack("<Q", 2**62), libckpt.DamagedError, "truncated"),
        (b"Nr\xff\xff\xff\xffh\x00.", libckpt.DamagedError, "memo"),
        (b"\x80\x06N.", libckpt.VersionError, "protocol 6"),
        (make_tensor_pickle(1, (4,), (1,)), libckpt.DamagedError, "beyond its stored bytes"),
        (make_tensor_pickle(3, (2,), (-1,)), libckpt.DamagedError, "stride"),
        (make_tensor_pickle(0, (2**45,), (0,)), libckpt.InvalidError, "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_invalid_or_oversized_pickle_is_rejected(path, content, error, expected_substring):
    with pytest.raises(error, match=expected_substring) as error_info:
        libckpt.load(write_pickle_archive(path, content))
    assert str(path) in str(error_info.value)


def test_load_pickle_beyond_compression_ratio_is_rejected(path):
    write_pickle_archive(path, b"N0" * 10**7 + b"N.", compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(libckpt.InvalidError, match="times its compressed size"):
        libckpt.load(path)


def test_load_zip_with_unsupported_compression_names_file(path):
    torch.save([1], path)
    rewrite_zip(path, compression=zipfile.ZIP_BZIP2)
    with pytest.raises(libckpt.InvalidError, match=f'{path.name}" has .* deflate. Extract'):
        libckpt.load(path)


def test_load_non_checkpoint_zip_names_its_type(tmp_path):
    np.savez(tmp_path / "arrays.npz", a=np.ones(1))
    with pytest.raises(libckpt.InvalidError, match="zip archive, but no checkpoint"):
        libckpt.load(tmp_path / "arrays.npz")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_load_tpu_tensor_needs_no_tpu(path, dtype):
    weight = torch.linspace(-7, 9, 6).reshape(2, 3).to(dtype).t()

    class OnTpu:
        def __reduce__(self):
            array = (weight.float() if dtype is torch.bfloat16 else weight).numpy()
            return torch._utils._rebuild_device_tensor_from_numpy, (array, dtype, "xla:1", False)

    torch.save({"w": OnTpu()}, path)
    assert_same(libckpt.load(path), {"w": weight})


def test_load_dict_with_class_keys_round_trips(ckpt, tmp_path, path):
    state = {"callbacks": {Config: {"best": torch.ones(1)}, Color: {"best": torch.zeros(1)}}}
    torch.save(state, path)
    loaded = libckpt.load(path)["callbacks"]
    assert {key.type_name: value["best"].item() for key, value in loaded.items()} == {
        "support.torch_files.Config": 1,
        "support.torch_files.Color": 0,
    }
    run_command(ckpt, "convert", path, tmp_path / "native")
    assert_same(libckpt.load(tmp_path / "native", allow=[Config, Color]), state)


def test_slice_storages_beyond_4_gib_gives_values(path):
    sizes = {"two": 2**31 + 9, "after_two": 1, "four": 2**32 + 9, "after_four": 1}
    with torch.serialization.skip_data():  # Writes a sparse file without CRCs.
        torch.save({k: torch.empty(n, dtype=torch.uint8) for k, n in sizes.items()}, path)
    reader = torch._C.PyTorchFileReader(str(path))
    with path.open("r+b") as file:
        for i, size in enumerate(sizes.values()):
            file.seek(reader.get_record_offset(f"data/{i}") + size - 1)
            file.write(bytes([i + 1]))
    with libckpt.open(path) as c:
        assert [c.slice(name)[-1].item() for name in sizes] == [1, 2, 3, 4]
    path.unlink()
