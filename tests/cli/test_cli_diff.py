"""`ckpt diff`, within and across formats."""

import json

import pytest
import torch
from support.formats import FORMATS, assert_exit_status, assert_success
from support.states import make_training_state

import libckpt

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def get_differences(ckpt, tmp_path):
    def compare(a, b, *options):
        libckpt.save(a, tmp_path / "a")
        libckpt.save(b, tmp_path / "b", format="hdf5")
        result = ckpt("diff", tmp_path / "a", tmp_path / "b", "--json", *options)
        result_by_name = {
            item.pop("name"): item for item in json.loads(result.stdout)["differences"]
        }
        assert result.returncode == bool(result_by_name)
        return result_by_name

    return compare


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "libtorch"])
def test_diff_converted_checkpoint_equals_input(ckpt, tmp_path, path, format):
    libckpt.save(
        make_training_state(steps=2) | {"odd": torch.tensor([NAN, INF]), "rng": libckpt.RNG()}, path
    )
    assert_success(ckpt("convert", path, tmp_path / "out", "--to", format))
    assert assert_success(ckpt("diff", path, tmp_path / "out")).startswith("Equal")


def test_diff_reports_each_kind_of_difference(get_differences, ckpt, tmp_path):
    one = torch.ones(2)
    a = {"same": one, "gone": one, "shape": one, "dtype": one, "type": one, "lr": [0.1, 2]}
    b = {"same": one, "new": 1, "shape": one[None], "dtype": one.half(), "type": 1, "lr": [0.2, 2]}
    kinds = {name: difference["kind"] for name, difference in get_differences(a, b).items()}
    kinds_by_name = {kind: kind for kind in ("shape", "dtype", "type")}
    assert kinds == kinds_by_name | {"gone": "only_in_a", "new": "only_in_b", "lr/0": "value"}
    text = ckpt("diff", tmp_path / "a", tmp_path / "b").stdout
    assert "0.1 vs. 0.2" in text
    assert "6 differences" in text


def test_diff_reports_element_count_and_first_index(get_differences):
    a = torch.zeros(1000, 1001)
    b = a.clone()
    b[700, 3], b[999, 1000] = 0.5, -2
    difference = get_differences({"w": a}, {"w": b})["w"]
    assert (difference["count"], difference["first"], difference["max_abs_diff"]) == (
        2,
        [700, 3],
        2,
    )


@pytest.mark.parametrize(
    ("a", "b", "options", "equal"),
    [
        (1.0, 1.25, "--atol=0.25", True),
        (1.0, 1.25, "--atol=0.24", False),
        (1.0, 2.0, "--rtol=0.5", True),
        (2.0, 1.0, "--rtol=0.5", False),
        (0.0, -0.0, "", False),
        (0.0, -0.0, "--atol=0", True),
        (NAN, NAN, "--atol=1", True),
        (NAN, 1.0, "--atol=9", False),
        (1.0, INF, "--rtol=1", False),
        (2**60, 2**60 + 1, "--atol=0.5", False),
        (3 + 4j, 0j, "--atol=4.5", False),
        (3 + 4j, 0j, "--atol=5", True),
    ],
)
def test_diff_applies_tolerances(get_differences, a, b, options, equal):
    assert (not get_differences([torch.tensor(a)], [torch.tensor(b)], *options.split())) == equal


def test_diff_with_tolerance_compares_dtypes_by_value(get_differences):
    weight = torch.linspace(1, 2, 100)
    assert not get_differences([weight], [weight.bfloat16()], "--rtol=0.004")
    assert get_differences([weight], [weight.bfloat16()], "--rtol=0.001")


def test_diff_missing_input_or_negative_tolerance_exits_with_2(ckpt, tmp_path, path):
    libckpt.save({}, path)
    assert_exit_status(ckpt("diff", path, tmp_path / "missing"), 2, "missing")
    assert_exit_status(ckpt("diff", path, path, "--atol=-1"), 2, "--atol")
