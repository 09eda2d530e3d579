"""Lightning strategies that save and resume through libckpt.

    trainer = Trainer(strategy=libckpt.lightning.DDPStrategy())

They work with a Trainer of `lightning.pytorch` or of `pytorch_lightning`. Importing this module
imports neither.
"""

from libckpt.lightning._load import load_from_checkpoint
from libckpt.lightning._strategies import (
    DDPStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)

__all__ = [
    "DDPStrategy",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "SingleDeviceStrategy",
    "load_from_checkpoint",
]
