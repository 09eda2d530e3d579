"""Every call, format and command on a real S3 server."""

import io
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import layouts
from support.formats import assert_exit_status, assert_success, parse_json_output
from support.states import assert_same, make_training_state, take_state_snapshot

import libckpt

TENSORS = {"small": torch.arange(12.0).reshape(3, 4), "large": torch.rand(5000, 1000)}


def count_response_bytes(proxy, action):
    sizes = []

    def respond(request):
        response = proxy.forward(request)
        sizes.append(len(response.body))
        return response

    proxy.respond = respond
    return action(), sum(sizes)


@pytest.mark.parametrize("key", ["a b/epoch=1+2", "100%25/é/ü", "a?b#c&d", "x//y/"])
def test_key_with_special_characters_round_trips(key, bucket):
    state, target = make_training_state(seed=1, steps=2), make_training_state(seed=2)
    for _ in range(2):
        libckpt.save_async(state, bucket.make_uri(key)).result()
    libckpt.restore(target, Path(bucket.make_uri(key)))
    assert_same(take_state_snapshot(target), take_state_snapshot(state))
    assert [Path(name).parent for name in bucket.list_keys()] == [Path(key)] * 2


@pytest.mark.parametrize("format_name", ["ckpt", "torch", "safetensors", "hdf5", "dcp"])
def test_each_format_is_saved_replaced_and_converted(format_name, http_or_tls_bucket, ckpt, path):
    bucket = http_or_tls_bucket
    uri = bucket.make_uri("model")
    libckpt.save({"small": torch.zeros(1)}, uri, format=format_name)
    libckpt.save(TENSORS, uri, format=format_name)
    torch.testing.assert_close(dict(libckpt.load(uri)), TENSORS, rtol=0, atol=0)
    assert_success(ckpt("verify", uri))
    assert_success(ckpt("convert", uri, path))
    assert_success(ckpt("convert", path, bucket.make_uri("copy"), "--to", format_name))
    assert_success(ckpt("diff", uri, bucket.make_uri("copy")))
    assert not [key for key in bucket.list_keys() if ".libckpt-" in key]


def test_objects_open_with_their_own_libraries(bucket, tmp_path):
    libckpt.save(TENSORS, bucket.make_uri("a.safetensors"), format="safetensors")
    libckpt.save(TENSORS, bucket.make_uri("a.pt"), format="torch")
    (tmp_path / "a.pt").write_bytes(bucket.read_object("a.pt"))
    for loaded in (
        safetensors.torch.load(bucket.read_object("a.safetensors")),
        torch.load(tmp_path / "a.pt"),
    ):
        torch.testing.assert_close(dict(loaded), TENSORS, rtol=0, atol=0)


def test_downloaded_objects_are_a_local_checkpoint(bucket, tmp_path):
    libckpt.save(TENSORS, bucket.make_uri("last"), compress=True)
    for key in bucket.list_keys():
        (tmp_path / Path(key).name).write_bytes(bucket.read_object(key))
    assert_same(libckpt.load(tmp_path), TENSORS)


def test_cli_inspects_and_remaps(bucket, ckpt):
    uri, output = bucket.make_uri("last"), bucket.make_uri("remapped")
    libckpt.save(TENSORS, uri)
    assert_success(ckpt("remap", uri, output, "--map", "cpu=cuda:1"))
    assert "cuda:1" in str(parse_json_output(ckpt("inspect", output, "--json")))
    assert_exit_status(ckpt("convert", uri, output), 2, "--force")
    assert_success(ckpt("doctor", "--device", "cpu", "--path", bucket.make_uri("new")))


def test_missing_checkpoint_raises_not_found(bucket):
    with pytest.raises(libckpt.NotFoundError):
        libckpt.load(bucket.make_uri("absent"))
    assert libckpt.Manager(bucket.make_uri("absent")).restore_latest({"step": 0}) is None


def test_save_keeps_other_objects(bucket):
    bucket.write_object("data/notes.txt", b"notes")
    bucket.write_object("last-backup/notes.txt", b"notes")
    for key in ("data", "data/notes.txt"):
        with pytest.raises(libckpt.InvalidError):
            libckpt.save(TENSORS, bucket.make_uri(key))
    libckpt.save({"step": 1}, bucket.make_uri("last"))
    libckpt.save({"step": 2}, bucket.make_uri("last"))
    assert bucket.read_object("data/notes.txt") == bucket.read_object("last-backup/notes.txt")


def test_slice_fetches_only_its_range(proxy, bucket):
    libckpt.save(TENSORS, bucket.make_uri("last"))
    with libckpt.open(bucket.make_uri("last")) as checkpoint:
        rows, byte_count = count_response_bytes(proxy, lambda: checkpoint.slice("large")[100:110])
    assert torch.equal(rows, TENSORS["large"][100:110])
    assert byte_count < 1_100_000


def test_request_count_does_not_depend_on_tensor_count(proxy, bucket):
    request_counts = []
    for tensor_count in (4, 4096):
        proxy.requests.clear()
        state = {str(index): torch.rand(2**20 // tensor_count) for index in range(tensor_count)}
        libckpt.save(state, bucket.make_uri(str(tensor_count)))
        libckpt.restore(state, bucket.make_uri(str(tensor_count)))
        # The number of lease renewals depends on the duration.
        request_counts.append(sum("/save-" not in request.path for request in proxy.requests))
    assert request_counts[1] <= request_counts[0] + 2


def test_deflated_entry_is_read_in_large_requests(proxy, bucket):
    stored, deflated = io.BytesIO(), io.BytesIO()
    state = {"weight": torch.rand(2 << 20)}
    torch.save(state, stored)
    with (
        zipfile.ZipFile(stored) as source,
        zipfile.ZipFile(deflated, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as destination,
    ):
        for name in source.namelist():
            destination.writestr(name, source.read(name))
    bucket.write_object("deflated.pt", deflated.getvalue())
    assert_same(libckpt.load(bucket.make_uri("deflated.pt")), state)
    assert len(proxy.requests) < 50  # Requests of 64 KiB would be more than 110.


def test_manager_retains_falls_back_and_rolls_back(http_or_tls_bucket):
    bucket = http_or_tls_bucket
    uri = bucket.make_uri("run")
    with libckpt.Manager(uri, keep=3, best="loss") as manager:
        for step, loss in enumerate([0.1, 0.5, 0.4, 0.3, 0.2], 1):
            manager.save(step, {"step": step, "weight": torch.ones(9)}, metrics={"loss": loss})
        assert manager.steps() == [1, 3, 4, 5]
        assert manager.path(5) == f"{uri}/step-5"
    (part_key,) = bucket.list_keys("run/step-5/part-")
    bucket.write_object(part_key, bytes(len(bucket.read_object(part_key))))

    state = {"step": 0, "weight": torch.zeros(9)}
    with libckpt.Manager(uri, keep=3, best="loss") as manager:
        assert (manager.restore_latest(state), state["step"]) == (4, 4)
        manager.restore(state, step=3)
        manager.save(4, state)
        assert (manager.steps(), manager.best_step()) == ([1, 3, 4], 1)
    assert libckpt.load(uri)["step"] == 3
    assert bucket.list_keys("run/step-5.damaged/")
    assert libckpt.load(f"{uri}/step-4.rolled-back")["step"] == 4


def test_manager_reuse_copies_on_the_server(proxy, bucket):
    state = {"frozen": TENSORS["large"], "step": 0}
    with libckpt.Manager(bucket.make_uri("run"), keep=1, reuse=True) as manager:
        for state["step"] in (1, 2, 3):
            proxy.requests.clear()
            manager.save(state["step"], state).result()
    assert sum(len(request.body) for request in proxy.requests) < 1_000_000
    assert_same(libckpt.load(bucket.make_uri("run")), state)


def test_listing_continues_past_1000_objects(bucket, tmp_path):
    libckpt.save({"step": 1}, tmp_path / "step")
    manifest = (tmp_path / "step/manifest.libckpt").read_bytes()
    for step in range(1000, 2010):
        bucket.write_object(f"run/step-{step}/manifest.libckpt", manifest)
    libckpt.save({"step": 3000}, bucket.make_uri("run/step-3000"))
    assert libckpt.load(bucket.make_uri("run")) == {"step": 3000}
    assert len(libckpt.Manager(bucket.make_uri("run")).steps()) == 1011


def save_or_restore_fsdp2(environment, uri, is_save):
    os.environ.update(environment)
    expected = layouts.build_state(layouts.fsdp2, seed=1, lr=0.25)
    layouts.set_moments(expected)
    if is_save:
        return libckpt.save(expected, uri)
    state = layouts.build_state(layouts.fsdp2, seed=2, lr=0.1)
    libckpt.restore(state, uri)
    for actual, reference in zip(
        state["model"].parameters(), expected["model"].parameters(), strict=True
    ):
        assert torch.equal(actual.to_local(), reference.to_local())
        moment = state["optim"].state[actual]["exp_avg"].to_local()
        assert torch.equal(moment, expected["optim"].state[reference]["exp_avg"].to_local())


def test_fsdp2_saved_on_4_ranks_resumes_on_3(ranks, bucket):
    ranks.run(save_or_restore_fsdp2, 4, dict(os.environ), bucket.make_uri("last"), True)
    ranks.run(save_or_restore_fsdp2, 3, dict(os.environ), bucket.make_uri("last"), False)


def resume_lightning(environment, directory):
    os.environ.update(environment)
    from support.lightning_training import Net, fit_model

    from libckpt.lightning import load_from_checkpoint

    _, expected = fit_model(None, 3)
    _, saved = fit_model(directory, 2, strategy={"background": True})
    assert fit_model(directory, 3, resume="last") == (saved, expected)
    assert isinstance(load_from_checkpoint(Net, f"{directory}/last.ckpt"), Net)


def test_lightning_resumes_from_last(ranks, bucket):
    ranks.run(resume_lightning, 1, dict(os.environ), bucket.make_uri("run"), timeout_seconds=120)
    assert {key.split("/")[1] for key in bucket.list_keys()} == {
        "epoch=2-step=18.ckpt",
        "last.ckpt",
    }


def test_demo_accepts_s3_output(bucket, tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "samples/demo.py", "--steps=3"]
    command += ["--ranks=1", "--output", bucket.make_uri("demo")]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert_success(result)
    assert "bit-identical" in result.stdout


def test_documented_examples_run(bucket, ckpt):
    page = (Path(__file__).parents[2] / "docs/s3.md").read_text().replace("my-bucket", bucket.name)
    state = make_training_state(steps=1)
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], {"libckpt": libckpt, "state": state})
    assert_success(ckpt(*re.findall(r"```sh\nckpt (.*?)```", page, re.S)[0].split()))
    exported = safetensors.torch.load(bucket.read_object("model.safetensors"))
    assert torch.equal(exported["a.weight"], state["model"].a.weight)
