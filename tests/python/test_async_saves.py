"""`save_async`: the snapshot, overlap, failures, and ranks that save while they train."""

import multiprocessing
import resource
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support.states import assert_same, make_training_state, take_state_snapshot, train_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import libckpt


def make_large_training_state():
    """Returns a state that is large enough to still be copied when the save call returns."""
    model = nn.ParameterDict({name: torch.ones(1 << 22) for name in "abcd"})
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    for parameter in model.parameters():
        parameter.grad = torch.ones(1 << 22)
    optimizer.step()
    return {"model": model, "optim": optimizer, "ema": torch.zeros(1 << 20)}


def read_unique_values(path):
    with libckpt.open(path) as saved:
        return {name: saved[name].unique().tolist() for name in saved.keys()}  # noqa: SIM118


@pytest.mark.parametrize("max_snapshot_bytes", [None, 0], ids=["snapshot", "no snapshot"])
def test_state_changed_after_return_is_saved_unchanged(path, max_snapshot_bytes):
    state = {"t": torch.ones(1 << 22), "a": np.ones(1 << 20), "list": [1]}
    pending = libckpt.save_async(state, path, max_snapshot_bytes=max_snapshot_bytes)
    assert max_snapshot_bytes is None or pending.done()
    state["t"].zero_(), state["a"].fill(0), state["list"].append(2)
    pending.result()
    assert_same(libckpt.load(path), {"t": torch.ones(1 << 22), "a": np.ones(1 << 20), "list": [1]})


@given(st.lists(st.integers(0, 5), max_size=4), st.data())
def test_snapshot_of_any_view_is_exact(path, shape, data):
    tensor = torch.randn(shape, dtype=torch.complex64).conj()
    tensor = tensor.permute(data.draw(st.permutations(range(len(shape)))))
    tensor = tensor[tuple(slice(None, None, data.draw(st.integers(1, 2))) for _ in shape)]
    state = {"view": tensor, "expanded": tensor.expand(3, *tensor.shape)}
    libckpt.save_async(state, path).result()
    assert_same(libckpt.load(path), {k: v.resolve_conj() for k, v in state.items()})


def test_snapshot_of_large_strided_tensors_is_exact(path):
    state = {"t": torch.randn(3000, 1500).t(), "s": torch.randn(3000, 3000)[::2, 1:]}
    libckpt.save_async(state, path, compress=True).result()
    assert_same(libckpt.load(path), state)


def test_snapshot_memory_is_reused(path):
    state = {"t": torch.ones(1 << 25)}
    libckpt.save_async(state, path).result()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(4):
        pending = libckpt.save_async(state, path)
    pending.result()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 64 << 10


def test_save_and_restore_wait_for_previous_save(path):
    state = {"t": torch.zeros(1 << 22)}
    for value in range(1, 4):
        libckpt.save_async({"t": torch.full((1 << 22,), float(value))}, path)
    libckpt.restore(state, path)
    assert state["t"].unique().tolist() == [3]
    libckpt.save_async(state, path)
    libckpt.save({"t": 4}, path)
    assert libckpt.load(path) == {"t": 4}


def test_relative_path_is_resolved_at_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pending = libckpt.save_async(make_large_training_state(), "here", overlap=True)
    monkeypatch.chdir("/")
    pending.result()
    assert read_unique_values(tmp_path / "here")["ema"] == [0]


def test_error_raised_by_result_does_not_fail_next_save(path, tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    pending = libckpt.save_async({"x": 1}, tmp_path)
    for _ in range(2):
        with pytest.raises(libckpt.InvalidError, match=r"notes\.txt"):
            pending.result()
    libckpt.save({"x": 1}, path)


@pytest.mark.parametrize("save", [libckpt.save, libckpt.save_async])
def test_unreported_error_is_raised_by_next_save(path, tmp_path, save, caplog):
    (tmp_path / "notes.txt").write_text("user data")
    libckpt.save_async({"x": 1}, tmp_path)
    with pytest.raises(libckpt.InvalidError, match=r"earlier background save failed.*notes\.txt"):
        save({"x": 1}, path)
    assert "notes.txt" in caplog.text
    assert not path.exists()
    libckpt.save({"x": 1}, path)


def test_unsupported_state_raises_from_call(path):
    with pytest.raises(libckpt.InvalidError, match='"f"'):
        libckpt.save_async({"f": lambda: 0}, path)


def test_overlap_blocks_optimizer_step_and_copies_other_tensors_immediately(path):
    state = make_large_training_state()
    for step in range(3):
        expected = state["model"]["d"][0].item()
        pending = libckpt.save_async(state, path, overlap=True)
        state["ema"] += 1
        state["optim"].step()
        pending.result()
        saved = read_unique_values(path)
        assert (saved["model/d"], saved["ema"]) == ([expected], [step])
        assert saved["optim/state/d/momentum_buffer"] == [2 - 0.5**step]


@pytest.mark.parametrize("name", ["model/d", "optim/state/d/momentum_buffer"])
def test_overlap_with_modified_tensor_fails_and_names_it(path, name):
    state = make_large_training_state()
    libckpt.save(state, path)
    before, parameter = read_unique_values(path), state["model"]["d"]
    tensor = parameter if name == "model/d" else state["optim"].state[parameter]["momentum_buffer"]
    pending = libckpt.save_async(state, path, overlap=True)
    tensor.detach()[-1] = 7
    with pytest.raises(libckpt.InvalidError, match=f'"{name}" changed.*wait_copied'):
        pending.result()
    assert read_unique_values(path) == before


def test_overlap_with_freed_storage_fails_and_names_tensor(path):
    state = make_large_training_state()
    pending = libckpt.save_async(state, path, overlap=True)
    state["model"]["d"].untyped_storage().resize_(0)
    with pytest.raises(libckpt.InvalidError, match='"model/d" changed'):
        pending.result()
    assert not path.exists()


def test_nested_save_is_rejected(path, tmp_path):
    class ReentrantSaver:
        def state_dict(self):
            libckpt.save_async({}, tmp_path / "inner")

        def load_state_dict(self, state):
            pass

    with pytest.raises(libckpt.InvalidError, match="within another"):
        libckpt.save_async({"x": ReentrantSaver()}, path)
    libckpt.save_async({}, path).result()


def test_overlap_allows_changes_after_wait_copied(path):
    state = make_large_training_state()
    pending = libckpt.save_async(state, path, overlap=True)
    state["model"]["c"].data = torch.ones(1)  # The save keeps the old storage alive.
    pending.wait_copied()
    state["model"]["d"].detach().fill_(7)
    pending.result()
    assert read_unique_values(path)["model/c"] == read_unique_values(path)["model/d"] == [0]


def test_overlap_copies_capturable_optimizer_immediately(path):
    state = make_large_training_state()
    state["optim"].param_groups[0]["capturable"] = True
    pending = libckpt.save_async(state, path, overlap=True)
    state["model"]["d"].detach().fill_(7)
    pending.result()
    assert read_unique_values(path)["model/d"] == [0]


def save_in_child(pending, path):
    with pytest.raises(libckpt.InvalidError, match="process that started it"):
        pending.result()
    libckpt.save_async({"child": np.ones(3)}, path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_during_save_affects_neither_process(path, tmp_path):
    pending = libckpt.save_async(make_large_training_state(), path, overlap=True)
    child = multiprocessing.get_context("fork").Process(
        target=save_in_child, args=(pending, tmp_path / "child")
    )
    child.start()
    assert len(list(torch.utils.data.DataLoader(range(8), num_workers=2))) == 8
    child.join(30)
    pending.result()
    assert child.exitcode == 0
    assert read_unique_values(path)["model/a"] == [0]
    assert_same(libckpt.load(tmp_path / "child"), {"child": np.ones(3)})


def save_between_collectives(directory):
    rank = dist.get_rank()
    local_tensor = torch.zeros(1 << 22 if rank else 1)  # Rank 1 is the slow writer.
    pending = []
    for step in range(20):
        state = {"per_rank": libckpt.PerRank(local_tensor.fill_(step)), "step": step}
        pending.append(libckpt.save_async(state, directory / str(step)))
        dist.barrier()
        dist.all_reduce(total := torch.tensor([step + rank]))
        assert total.item() == 2 * step + 1
    for save in pending:
        save.result()


def test_saves_interleaved_with_collectives_all_succeed(ranks, tmp_path):
    ranks.run(save_between_collectives, 2, tmp_path)
    for step in range(20):
        saved = libckpt.load(tmp_path / str(step))
        assert [local_tensor.unique().tolist() for local_tensor in saved["per_rank"]] == [
            [step],
            [step],
        ]


def save_before_other_rank_arrives(path):
    if dist.get_rank() == 1:
        dist.barrier()
    pending = libckpt.save_async({"x": 1}, path)
    if dist.get_rank() == 0:
        with pytest.raises(libckpt.DeadlineError, match="still running"):
            pending.result(0.05)
        dist.barrier()
    pending.result()


def test_save_returns_before_other_ranks_arrive(ranks, path):
    ranks.run(save_before_other_rank_arrives, 2, path)
    assert libckpt.load(path) == {"x": 1}


def call_result_on_rank_0_only(directory):
    failed_save = libckpt.save_async({}, directory / str(dist.get_rank()))
    if dist.get_rank() == 0:
        with pytest.raises(libckpt.MismatchError):
            failed_save.result()
    with pytest.raises(libckpt.MismatchError, match="earlier background save"):
        libckpt.save_async({}, directory / "second").result()
    libckpt.save_async({"x": 1}, directory / "third").result()


def test_error_reported_on_one_rank_keeps_ranks_synchronized(ranks, tmp_path):
    ranks.run(call_result_on_rank_0_only, 2, tmp_path)
    assert [p.name for p in tmp_path.iterdir()] == ["third"]


def skip_save_on_rank_1(path):
    if dist.get_rank() == 0:
        start = time.monotonic()
        with pytest.raises(libckpt.DeadlineError, match="rank 1 never arrived"):
            libckpt.save_async({"x": 1}, path, timeout=0.5).result()
        assert time.monotonic() - start < 10


def test_timeout_reports_missing_rank(ranks, path):
    ranks.run(skip_save_on_rank_1, 2, path)
    assert not path.exists()


def train_sharded_with_overlap(path):
    model = fully_shard(make_training_state()["model"], mesh=init_device_mesh("cpu", (2,)))
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.01)}
    train_model(*state.values(), range(2))
    libckpt.save(state, path / "blocking")
    pending = libckpt.save_async(state, path / "overlapped", overlap=True)
    train_model(*state.values(), range(2, 4))
    pending.result()

    pending = libckpt.save_async(
        state | {"bulk": torch.ones(1 << 24)}, path / "mixed", overlap=True
    )
    with torch.no_grad():
        model.a.weight.add_(1)
    with pytest.raises(libckpt.InvalidError, match=r'"model/a\.weight" changed'):
        pending.result()


def test_overlap_with_fsdp_is_exact_and_detects_changes(ranks, path):
    ranks.run(train_sharded_with_overlap, 2, path)
    restored = {name: make_training_state() for name in ("blocking", "overlapped")}
    for name, state in restored.items():
        libckpt.restore(state, path / name, exclude="step")
    assert_same(*map(take_state_snapshot, restored.values()))
