"""Several ranks upload one Hugging Face directory."""

import json
import os

import safetensors.torch
import torch
from support import layouts
from support.formats import assert_success

import libckpt


def export_fsdp2(environment, uri, seed):
    os.environ.update(environment)
    model = layouts.build_state(layouts.fsdp2, seed, lr=0.1)["model"]
    libckpt.save(model, uri, format="safetensors")


def test_export_replaces_shards_and_convert_copies_config(ranks, bucket, ckpt):
    bucket.write_object("model/config.json", b"{}")
    for seed, world_size in enumerate((3, 3, 2)):
        ranks.run(export_fsdp2, world_size, dict(os.environ), bucket.make_uri("model"), seed)
        index = json.loads(bucket.read_object("model/model.safetensors.index.json"))
        shard_keys = {f"model/{name}" for name in index["weight_map"].values()}
        assert len(shard_keys) == world_size
        assert len(bucket.list_keys()) == world_size + 2
        actual = {}
        for key in shard_keys:
            actual |= safetensors.torch.load(bucket.read_object(key))
        torch.testing.assert_close(actual, dict(layouts.Net(seed).state_dict()), rtol=0, atol=0)

    arguments = ["convert", bucket.make_uri("model"), bucket.make_uri("copy/"), "--to=safetensors"]
    assert_success(ckpt(*arguments))
    bucket.write_object("model/config.json", b"[]")
    assert_success(ckpt(*arguments, "--force"))
    assert bucket.list_keys("copy") == ["copy/config.json", "copy/model.safetensors"]
    assert bucket.read_object("copy/config.json") == b"[]"
