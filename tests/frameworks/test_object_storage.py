"""Trainer and Accelerator with s3:// paths, on a local MinIO server."""

import os
from pathlib import Path

import pytest
from support.framework_training import (
    assert_ranks_killed,
    kill_during_save,
    reset_accelerate,
    run_trainer,
)
from support.s3 import make_aws_environment, make_boto_client, start_minio
from support.states import assert_same

import libckpt.accelerate

BUCKET = "frameworks"


@pytest.fixture(scope="module")
def minio_url(tmp_path_factory):
    with start_minio(tmp_path_factory.mktemp("minio")) as url:
        make_boto_client(url).create_bucket(Bucket=BUCKET)
        yield url


def list_keys(minio_url, prefix):
    listing = make_boto_client(minio_url).list_objects_v2(Bucket=BUCKET, Prefix=prefix)
    return [entry["Key"].removeprefix(prefix) for entry in listing.get("Contents", [])]


def train_on_s3(minio_url, working_directory, **options):
    os.environ.update(make_aws_environment(minio_url))
    original_directory = os.getcwd()
    os.chdir(working_directory)
    try:
        return run_trainer(f"s3://{BUCKET}/trainer", save_total_limit=2, **options)
    finally:
        os.chdir(original_directory)


def test_trainer_killed_during_s3_save_resumes_exactly(ranks, tmp_path, minio_url):
    _, *expected = ranks.run(run_trainer, 2, tmp_path / "reference")[0]
    assert_ranks_killed(ranks.try_run(train_on_s3, 2, minio_url, tmp_path, kill_at="checkpoint-6"))
    keys = list_keys(minio_url, "trainer/checkpoint-6/")
    assert "model.safetensors" in keys and "checksums.libckpt.json" not in keys

    first_step, *actual = ranks.run(train_on_s3, 2, minio_url, tmp_path, resume=True, seed=1)[0]
    assert first_step == 4
    assert_same(actual, expected)
    names = {key.partition("/")[0] for key in list_keys(minio_url, "trainer/")}
    assert names == {"checkpoint-6", "checkpoint-8"}
    assert sorted(os.listdir(tmp_path)) == ["reference", "trainer_output"]


def save_twice_and_load(minio_url):
    os.environ.update(make_aws_environment(minio_url))
    reset_accelerate()
    accelerator = libckpt.accelerate.Accelerator(cpu=True)
    for accelerator.step in (1, 2):
        accelerator.save_state(f"s3://{BUCKET}/accelerator")
    accelerator.step = 0
    accelerator.load_state(f"s3://{BUCKET}/accelerator")
    return accelerator.step


def test_accelerator_overwrites_and_loads_s3_state(ranks, minio_url):
    assert ranks.run(save_twice_and_load, 2, minio_url) == [2, 2]


def load_and_save_with_hook(minio_url, step, is_killed=False):
    """Returns the step and the hook's file from the state that was saved before."""
    os.environ.update(make_aws_environment(minio_url))
    reset_accelerate()
    uri, texts = f"s3://{BUCKET}/hooks", []
    accelerator = libckpt.accelerate.Accelerator(cpu=True)
    accelerator.register_save_state_pre_hook(
        lambda models, weights, path: Path(path, "step.txt").write_text(str(step))
    )
    accelerator.register_load_state_pre_hook(
        lambda models, path: texts.append(Path(path, "step.txt").read_text())
    )
    if step > 1:
        accelerator.load_state(uri)
    loaded_step, accelerator.step = accelerator.step, step
    if is_killed:
        kill_during_save("hooks")
    accelerator.save_state(uri)
    accelerator.wait_for_checkpoint()
    return loaded_step, texts


def test_kill_during_s3_overwrite_with_files_keeps_old_state(ranks, minio_url):
    ranks.run(load_and_save_with_hook, 1, minio_url, 1)
    assert_ranks_killed(ranks.try_run(load_and_save_with_hook, 1, minio_url, 2, True))
    assert ranks.run(load_and_save_with_hook, 1, minio_url, 3) == [(1, ["1"])]
    assert ranks.run(load_and_save_with_hook, 1, minio_url, 4) == [(3, ["3"])]
    assert [key for key in list_keys(minio_url, "hooks/") if ".libckpt-" in key] == []
