"""Third-party safetensors and HDF5 files give the expected tensors, also after conversion."""

import hashlib
import json
from pathlib import Path

import h5py
import pytest
from support.formats import assert_success
from support.states import assert_same, get_raw_bytes

import libckpt

PUBLIC_FILES = Path(__file__).parents[3] / "shared" / "public-files"
EXPECTED_FILE = PUBLIC_FILES / "expected.json"
EXPECTED = json.loads(EXPECTED_FILE.read_text()) if EXPECTED_FILE.exists() else {}
NAMES = [name for name in EXPECTED if name.endswith((".safetensors", ".json", ".h5", ".hdf5"))]


def compute_digests(path):
    with libckpt.open(path) as c:
        return sorted(hashlib.sha256(get_raw_bytes(c[name])).hexdigest()[:16] for name in c)


@pytest.mark.parametrize("name", NAMES)
def test_convert_public_file_gives_expected_tensors(ckpt, tmp_path, name):
    source = PUBLIC_FILES / name
    assert compute_digests(source) == EXPECTED[name]["digests"]
    assert_success(ckpt("verify", source))
    for output in (tmp_path / "native", tmp_path / "out.h5"):
        assert_success(ckpt("convert", source, output))
        assert compute_digests(output) == EXPECTED[name]["digests"]
        assert_same(libckpt.load(output), libckpt.load(source))


@pytest.mark.parametrize("name", [name for name in NAMES if "5" in Path(name).suffix])
def test_convert_public_hdf5_keeps_names_and_attributes(ckpt, tmp_path, name):
    def list_names_and_attributes(path):
        found = {}

        def note(name, item):
            attributes = {k: repr(v) for k, v in item.attrs.items() if k != "libckpt"}
            found[name] = (getattr(item, "shape", None), attributes)

        with h5py.File(path) as file:
            note("/", file)
            file.visititems(note)
        return found

    assert_success(ckpt("convert", PUBLIC_FILES / name, tmp_path / "native"))
    assert_success(ckpt("convert", tmp_path / "native", tmp_path / "back.h5"))
    assert list_names_and_attributes(tmp_path / "back.h5") == list_names_and_attributes(
        PUBLIC_FILES / name
    )
