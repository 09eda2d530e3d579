"""Usage: seeds.py CORPUS. Writes valid seed inputs into one subdirectory per fuzzer."""

import io
import pickle
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import libckpt

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.torch_files import Config, make_extended_values, make_weights_only_values


def generate_values():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
    yield {"model": model, "optim": optimizer, "own": libckpt.PerRank(np.float32(1))}
    yield {"model": model.state_dict(), "optim": optimizer.state_dict()}
    yield Config(torch.ones(2), np.arange(3)), torch.eye(2).to_sparse()
    yield from (
        {k: v}
        for k, v in [*make_weights_only_values().items(), *make_extended_values().items()]
        if k != "large"
    )


def generate_seeds(value, scratch):
    """Yields (fuzzer name, input) pairs."""
    for protocol in (0, 2, 5):
        yield "pickles", pickle.dumps(value, protocol)
    for protocol, zipped in ((2, True), (5, True), (1, False)):
        file = io.BytesIO()
        torch.save(value, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
        yield from (
            extract_pickle_seeds(file.getvalue()) if zipped else [("torch_file", file.getvalue())]
        )
    with suppress(libckpt.InvalidError):  # Not every format can store every value.
        for format in ("torch", "libtorch"):
            libckpt.save(value, scratch / format, format=format)
            yield from extract_pickle_seeds((scratch / format).read_bytes())
        libckpt.save(value, scratch / "flat", format="safetensors")
        yield "safetensors_header", (scratch / "flat").read_bytes()
        with safetensors.safe_open(scratch / "flat", "pt") as file:
            yield "tree_metadata", file.metadata().get("libckpt", "").encode()
    if isinstance(value, dict) and "optim" in value:
        dcp.save({"value": value}, checkpoint_id=scratch / "dcp")
        yield "dcp_index", (scratch / "dcp" / ".metadata").read_bytes()


def extract_pickle_seeds(content):
    yield "torch_file", content
    archive = torch._C.PyTorchFileReader(io.BytesIO(content))  # zipfile requires CRCs.
    for name in archive.get_all_records():
        if name.endswith(".pkl"):
            yield "torch_values", archive.get_record(name)


def main(corpus):
    warnings.simplefilter("ignore")
    torch.serialization.set_crc32_options(False)  # CRC checks would reject most mutations.
    with tempfile.TemporaryDirectory() as scratch:
        found = [
            seed for value in generate_values() for seed in generate_seeds(value, Path(scratch))
        ]
    for number, (fuzzer, content) in enumerate(found):
        (corpus / fuzzer).mkdir(parents=True, exist_ok=True)
        (corpus / fuzzer / f"seed-{number}").write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
