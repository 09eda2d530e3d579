"""Third-party PyTorch files give the expected tensors, also after conversion."""

import hashlib
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from support.states import get_raw_bytes
from support.torch_files import run_command

import libckpt

PUBLIC_FILES = Path(__file__).parents[3] / "shared" / "public-files"
EXPECTED_FILE = PUBLIC_FILES / "expected.json"
EXPECTED = json.loads(EXPECTED_FILE.read_text()) if EXPECTED_FILE.exists() else {}
NAMES = [name for name in EXPECTED if not name.endswith((".safetensors", ".json", ".h5", ".hdf5"))]


def compute_digests(value):
    """Omits arrays, pickled objects and DCP's pickled items, as expected.json does."""
    if isinstance(value, torch.Tensor):
        return Counter([hashlib.sha256(get_raw_bytes(value)).hexdigest()[:16]])
    if isinstance(value, dict):
        value = [item for key, item in value.items() if "_extra_state/" not in str(key)]
    return (
        sum(map(compute_digests, value), Counter())
        if isinstance(value, list | tuple)
        else Counter()
    )


@pytest.mark.parametrize("name", NAMES)
def test_load_public_file_gives_expected_tensors(ckpt, tmp_path, name):
    source, expected = PUBLIC_FILES / name, EXPECTED[name]
    run_command(ckpt, "verify", source)
    run_command(ckpt, "convert", source, tmp_path / "native")
    run_command(ckpt, "convert", tmp_path / "native", tmp_path / "back.pt")
    run_command(ckpt, "remap", source, tmp_path / "remapped", "--map", "cuda:*=cpu")
    for path in (source, tmp_path / "native", tmp_path / "back.pt", tmp_path / "remapped"):
        assert compute_digests(libckpt.load(path)) == Counter(expected["digests"])
        with libckpt.open(path) as c:
            devices = {str(c.info(name).device) for name in c}
        assert devices - {"cpu"} == set(expected["devices"] if path.name != "remapped" else ()) - {
            "cpu"
        }
    run_command(ckpt, "diff", source, tmp_path / "back.pt")
