"""Reading and writing torch.distributed.checkpoint directories."""

import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import layouts
from support.formats import measure_peak_rss_kb
from support.states import (
    assert_same,
    flip_bit,
    get_raw_bytes,
    make_training_state,
    take_state_snapshot,
    train_model,
)
from support.torch_files import patch_location_tag, run_command
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import libckpt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def get_dcp_state_dicts(state, **options):
    dicts = get_state_dict(state["model"], state["optim"], options=StateDictOptions(**options))
    return dict(zip(("model", "optim"), dicts, strict=True))


def train_steps(state, steps):
    for seed in steps:
        batch = torch.randn(4, 6, generator=torch.Generator().manual_seed(seed))
        state["model"](batch).square().mean().backward()
        state["optim"].step()
        state["optim"].zero_grad()


def gather_full_state(state):
    def gather(tensor):
        return getattr(tensor, "full_tensor", tensor.clone)().detach()

    return {
        name: {"value": gather(p)}
        | {k: gather(v) for k, v in sorted(state["optim"].state[p].items())}
        for name, p in layouts.get_local_parameters(state).items()
    }


def save_with_dcp(path):
    state = layouts.build_state(layouts.fsdp2, seed=1, lr=0.01)
    train_steps(state, range(3))
    dcp.save(get_dcp_state_dicts(state) | {"step": 3}, checkpoint_id=path)
    saved = gather_full_state(state)
    train_steps(state, [3])
    return saved, gather_full_state(state)


def resume(layout, path):
    state = layouts.build_state(layout, seed=2, lr=0.5) | {"step": 0}
    libckpt.restore(state, path)
    restored = gather_full_state(state)
    train_steps(state, [state["step"]])
    return restored, gather_full_state(state)


def test_restore_fsdp2_from_four_ranks_resumes_on_two(ckpt, ranks, tmp_path, path):
    saved, stepped = ranks.run(save_with_dcp, 4, path)[0]
    assert libckpt.open(path).ranks == 4
    run_command(ckpt, "convert", path, tmp_path / "native")
    for layout, source in (
        (layouts.ddp, path),
        (layouts.fsdp2, path),
        (layouts.ddp, tmp_path / "native"),
    ):
        for restored, then in ranks.run(resume, 2, layout, source):
            assert_same(restored, saved)
            torch.testing.assert_close(then, stepped)


def load_with_dcp(path):
    state = layouts.build_state(layouts.fsdp2, seed=2, lr=0.5)
    dicts = get_dcp_state_dicts(state) | {"step": 0}
    dcp.load(dicts, checkpoint_id=path)
    set_state_dict(
        state["model"],
        state["optim"],
        model_state_dict=dicts["model"],
        optim_state_dict=dicts["optim"],
    )
    return gather_full_state(state), dicts["step"], state["optim"].param_groups[1]["lr"]


@pytest.mark.parametrize("files", [1, 3])
def test_convert_to_dcp_is_loadable_by_dcp(ckpt, ranks, tmp_path, path, files):
    net = layouts.Net(1)
    state = {
        "model": net,
        "optim": torch.optim.Adam(layouts.make_parameter_groups(net.named_parameters(), 0.01)),
    }
    train_steps(state, range(2))
    libckpt.save(state | {"step": 2, "tied": net.shift, "empty": torch.ones(0, 2)}, path)
    run_command(ckpt, "convert", path, tmp_path / "out", "--to", "dcp", "--ranks", str(files))
    assert len(list((tmp_path / "out").glob("*.distcp"))) == files
    assert_same(
        ranks.run(load_with_dcp, 2, tmp_path / "out")[1], (gather_full_state(state), 2, 0.02)
    )
    run_command(ckpt, "diff", path, tmp_path / "out")


@pytest.mark.parametrize("keys", ["names", "flattened", "positions"])
def test_restore_each_optimizer_layout_matches_parameters(path, keys):
    state = make_training_state(steps=2)
    dicts = get_dcp_state_dicts(state, flatten_optimizer_state_dict=keys == "flattened")
    if keys == "positions":
        dicts["optim"] = state["optim"].state_dict()
    dcp.save(dicts, checkpoint_id=path)
    target = make_training_state(seed=1, order="ab" if keys == "positions" else "ba")
    del target["step"]
    libckpt.restore(target, path)
    for each in (state, target):
        train_model(each["model"], each["optim"], [2])
    assert_same(take_state_snapshot(target), take_state_snapshot(state))


def test_restore_types_lost_by_dcp_come_from_target(path):
    def build(milestone):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=milestone)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [milestone])
        return {"optim": optimizer, "schedule": schedule}

    dcp.save(build(2), checkpoint_id=path)
    state = build(9)
    libckpt.restore(state, path)
    assert state["optim"].param_groups[0]["lr"] == 2
    assert state["schedule"].milestones == {2: 1}


def test_convert_dcp_restores_integer_keys_for_pytorch(ckpt, tmp_path, path):
    def build(**options):
        state = make_training_state(**options)
        schedule = torch.optim.lr_scheduler.MultiStepLR(state["optim"], [state["step"] + 1])
        return {"model": state["model"], "optim": state["optim"], "schedule": schedule}

    state, target = build(steps=2), build(seed=1)
    dcp.save(state, checkpoint_id=path)
    run_command(ckpt, "convert", path, tmp_path / "out.pt")
    for key, saved in torch.load(tmp_path / "out.pt", weights_only=True).items():
        target[key].load_state_dict(saved)
    assert_same(take_state_snapshot(target), take_state_snapshot(state))
    assert_same(target["schedule"].milestones, state["schedule"].milestones)


def test_load_lightning_directory_includes_meta_file(path):
    dcp.save({"state_dict": {"w": torch.ones(1)}}, checkpoint_id=path)
    torch.save({"epoch": 3}, path / "meta.pt")
    assert_same(libckpt.load(path), {"state_dict": {"w": torch.ones(1)}, "epoch": 3})


def save_with_zstd(state, path):
    pytest.importorskip("zstandard")
    extension = pytest.importorskip("torch.distributed.checkpoint._extension")
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, _extensions=[extension.ZStandard()]))


def test_load_zstd_items_equals_saved(path):
    state = {"w": torch.arange(100_000), "n": 1}
    save_with_zstd(state, path)
    assert_same(libckpt.load(path), state)


def test_read_zstd_items_uses_bounded_memory(path):
    save_with_zstd(dict.fromkeys(map(str, range(200)), torch.ones(2**20)), path)  # 800 MiB.
    assert measure_peak_rss_kb("verify", path) < 500_000


def test_load_directory_overwritten_by_dcp_ignores_sidecar(path):
    libckpt.save({"w": torch.zeros(1), "n": 1}, path, format="dcp")
    dcp.save({"w": torch.ones(1), "n": 2}, checkpoint_id=path)
    assert_same(libckpt.load(path), {"w": torch.ones(1), "n": 2})


def test_remap_retags_tensors_inside_non_tensor_items(ckpt, monkeypatch, tmp_path, path):
    state = {"w": torch.ones(1), "pair": (torch.arange(4.0), "cuda:0")}
    patch_location_tag(monkeypatch, "cuda:0")
    dcp.save(state, checkpoint_id=path)
    (path / "README").write_text("mine")
    run_command(ckpt, "remap", path, tmp_path / "out", "--map", "cuda:*=cpu")
    loaded = {"w": torch.zeros(1), "pair": None}
    dcp.load(loaded, checkpoint_id=tmp_path / "out")
    assert_same(loaded, state)
    assert (tmp_path / "out" / "README").read_text() == "mine"


@pytest.mark.parametrize("name", ["../elsewhere", "/elsewhere"])
def test_open_index_with_path_outside_directory_is_rejected(path, name):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=path)
    index = pickle.loads((path / ".metadata").read_bytes())
    next(iter(index.storage_data.values())).relative_path = name
    (path / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(libckpt.DamagedError, match="outside its directory"):
        libckpt.open(path)


@pytest.mark.parametrize(
    ("corrupt", "expected_substring"),
    [
        (
            lambda data: flip_bit(data, data.read_bytes().find(get_raw_bytes(torch.arange(9)))),
            "CRC32",
        ),
        (lambda data: os.truncate(data, 100), "truncated"),
        (lambda data: data.unlink(), "missing"),
        (lambda data: data.with_name(".metadata").unlink(), "hidden"),
    ],
)
def test_load_corrupt_directory_names_cause(path, corrupt, expected_substring):
    dcp.save({"w": torch.arange(9)}, checkpoint_id=path)
    corrupt(path / "__0_0.distcp")
    with pytest.raises(libckpt.DamagedError, match=expected_substring):
        libckpt.load(path)


def test_load_per_rank_indexes_is_unsupported_not_corrupt(path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=path)
    (path / ".metadata").rename(path / "__0.metadata")
    with pytest.raises(libckpt.InvalidError, match="use_collectives=False"):
        libckpt.open(path)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="no serialization_format")
def test_load_directory_of_safetensors_items_names_format(path):
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    writer = dcp.FileSystemWriter(path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"w": torch.ones(3)}, storage_writer=writer)
    with pytest.raises(libckpt.InvalidError, match="serialization_format=SAFETENSORS"):
        libckpt.load(path)
    assert libckpt.load(path / "__0_0.distcp")["w"].tolist() == [1, 1, 1]
