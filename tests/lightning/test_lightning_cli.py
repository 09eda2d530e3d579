"""Configuring the strategies through a LightningCLI config file."""

import json
import sys

import pytest
from support.lightning_training import QUIET_OPTIONS, Net


def build_strategy(config_path):
    from lightning.pytorch.cli import LightningCLI

    sys.argv[1:] = []
    cli = LightningCLI(Net, args=["--config", str(config_path)], run=False)
    strategy = cli.trainer.strategy
    writer = strategy._writer
    return type(strategy).__name__, strategy._in_background, writer._compress, writer._snapshot


@pytest.mark.parametrize("name", ["SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"])
def test_cli_init_args_reach_strategy(run_job, tmp_path, name):
    options = {"background": True, "compress": True, "snapshot": "device", "allow": []}
    strategy = {"class_path": f"libckpt.lightning.{name}", "init_args": options}
    trainer = QUIET_OPTIONS | {"accelerator": "cpu", "devices": 1, "strategy": strategy}
    config_path = tmp_path / "config.yaml"
    config_path.write_text(json.dumps({"trainer": trainer}))
    assert run_job(build_strategy, 1, config_path) == [(name, True, True, "device")]
