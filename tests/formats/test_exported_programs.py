"""The .pt2 archives of torch.export.save."""

import io
import zipfile

import pytest
import torch
from support.formats import assert_exit_status, assert_success, parse_json_output
from support.states import assert_same, flip_bit, get_raw_bytes
from torch import nn

import libckpt

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(4).eval().requires_grad_(False)
        self.register_buffer("transposed", torch.randn(3, 4).bfloat16().t())
        self.register_buffer("empty", torch.zeros(0, 2))
        self.register_buffer("not_persistent", torch.ones(4), persistent=False)

    def forward(self, x):
        return self.norm(self.second(self.first(x))) * self.not_persistent + self.transposed[:, 0]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.pt2"
    torch.export.save(torch.export.export(Net(0), (torch.ones(2, 4),)), path)
    return path


def test_load_archive_equals_export_load(ckpt, archive):
    expected, loaded = torch.export.load(archive).state_dict, libckpt.load(archive)

    assert_same(dict(loaded), dict(expected))
    assert loaded["first.weight"] is loaded["second.weight"]
    assert parse_json_output(ckpt("inspect", archive, "--json"))["format"] == "pt2"
    assert_success(ckpt("verify", archive))


def test_restore_archive_fills_model(archive):
    model = Net(1)
    libckpt.restore(model, archive)
    assert_same(model.state_dict(), Net(0).state_dict())


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    ("marker", "record"),
    [("version", "serialized_state_dict.pt"), ("m/archive_format", "m/data/weights/model.pt")],
    ids=["up to 2.7", "2.8"],
)
def test_load_older_archive_layout_gives_state_dict(path, marker, record, compression):
    state_dict = io.BytesIO()
    torch.save(Net(0).state_dict(), state_dict)
    with zipfile.ZipFile(path, "w", compression) as file:
        file.writestr(marker, "pt2")
        file.writestr(record, state_dict.getvalue())
    assert_same(libckpt.load(path), Net(0).state_dict())


def test_load_archive_with_flipped_bit_is_corrupt(archive, path):
    path.write_bytes(archive.read_bytes())
    flip_bit(path, path.read_bytes().index(get_raw_bytes(Net(0).first.bias)))
    with pytest.raises(libckpt.DamagedError, match=r"first\.bias"):
        libckpt.load(path)


def test_load_archive_without_program_names_format(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("m/archive_format", "pt2")
        file.writestr("m/data/aotinductor/model/model.so", "")
    with pytest.raises(libckpt.InvalidError, match="PT2 archive without"):
        libckpt.load(path)


def test_remap_archive_is_rejected(ckpt, archive, path):
    assert_exit_status(ckpt("remap", archive, path, "--map", "cpu=cuda:0"), 2, "torch.export")
    assert not path.exists()
