"""Resuming from URLs, on the loopback interface, and from Lightning's sharded directories."""

import functools
import os
import pickle
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from support.lightning_training import ShardedNet, fit_model, make_trainer

NO_PROXY = {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}


@pytest.fixture
def base_url(directory):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("kind", ["ddp", "model_parallel"])
def test_resume_from_http_url_is_exact(run_job, directory, base_url, kind):
    [(_, expected)] = run_job(fit_model, 1, directory, 1, "upstream")
    results = run_job(fit_model, 2, None, 2, kind, f"{base_url}/last.ckpt", env=NO_PROXY)
    assert [start for start, _ in results] == [expected] * 2


def resume_from_memory(file):
    fsspec.filesystem("memory").put_file(str(file), "/run/last.ckpt")
    return fit_model(None, 2, resume="memory://run/last.ckpt")


def test_resume_from_fsspec_url_is_exact(run_job, directory):
    [(_, expected)] = run_job(fit_model, 1, directory, 1, "upstream")
    assert run_job(resume_from_memory, 1, directory / "last.ckpt")[0][0] == expected


class CreatesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_resume_from_http_url_runs_no_pickled_code(
    run_job, try_run_job, tmp_path, directory, base_url
):
    run_job(fit_model, 1, directory, 1, "upstream")
    marker = tmp_path / "marker"
    checkpoint = torch.load(directory / "last.ckpt", weights_only=False)
    torch.save(checkpoint | {"extra": CreatesDirectory(marker)}, directory / "other.ckpt")

    [outcome] = try_run_job(fit_model, 1, None, 2, "ddp", f"{base_url}/other.ckpt", env=NO_PROXY)

    assert "MismatchError" in outcome.error and "allow=" in outcome.error
    assert not marker.exists()


def fit_upstream_sharded(directory):
    checkpoint_callback = ModelCheckpoint(directory, filename="sharded")
    make_trainer(ModelParallelStrategy(2, 1), checkpoint_callback, max_epochs=1).fit(ShardedNet())


@pytest.mark.parametrize("location", ["index", "value"])
def test_resume_from_upstream_sharded_directory_runs_no_pickled_code(
    run_job, try_run_job, tmp_path, directory, location
):
    marker, path = tmp_path / "marker", directory / "sharded.ckpt"
    run_job(fit_upstream_sharded, 2, directory)
    index = pickle.loads((path / ".metadata").read_bytes())
    if location == "index":
        index.planner_data["extra"] = CreatesDirectory(marker)
    else:
        torch.save(CreatesDirectory(marker), path / "extra.distcp")
        item = next(v for k, v in index.storage_data.items() if k.fqn.endswith(".lr"))
        item.relative_path, item.offset = "extra.distcp", 0
        item.length = (path / "extra.distcp").stat().st_size
    (path / ".metadata").write_bytes(pickle.dumps(index))

    for outcome in try_run_job(fit_model, 2, None, 2, "model_parallel", path):
        assert "MismatchError" in outcome.error and "mkdir" in outcome.error
    assert not marker.exists()
