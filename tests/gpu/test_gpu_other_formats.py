"""Saving and loading safetensors and HDF5 files on a GPU creates no context on any other."""

import h5py
import pytest
from support.gpus import (
    CPU,
    assert_opened,
    assert_tensor_equal,
    make_trained_state,
    make_values,
    use_last_gpu,
)

import libckpt


def save_and_load(path, format):
    device = use_last_gpu()
    table = make_values(1500, 1100)
    libckpt.save(make_trained_state(device) | {"table": table.to(device).t()}, path, format=format)
    loaded = libckpt.load(path, device_map="saved")
    assert_tensor_equal(loaded["table"], table.t(), device)
    expected = make_trained_state(CPU)
    moments = expected["optim"].state[expected["model"]["head"].weight]
    for name, expected_device in (("exp_avg", device), ("step", CPU)):
        assert_tensor_equal(
            loaded["optim"]["state"]["head.weight"][name], moments[name], expected_device
        )
    assert_opened(device)


@pytest.mark.parametrize("format", ["safetensors", "hdf5"])
def test_gpu_state_round_trips_to_saved_device(run_job, path, format):
    run_job(save_and_load, path, format)


def load_slices(path):
    device = use_last_gpu()
    with libckpt.open(path, device_map="local") as checkpoint:
        for name in checkpoint:
            assert_tensor_equal(checkpoint[name], make_values(1500, 1100), device, name)
            assert_tensor_equal(
                checkpoint.slice(name)[3:900, 5:9],
                make_values(1500, 1100)[3:900, 5:9],
                device,
                name,
            )
    assert_opened(device)


def test_load_byte_swapped_and_compressed_datasets_to_gpu_is_exact(run_job, path):
    with h5py.File(path, "w") as file:
        file.create_dataset("swapped", data=make_values(1500, 1100), dtype=">f4")
        file.create_dataset("compressed", data=make_values(1500, 1100), compression="gzip")
    run_job(load_slices, path)
