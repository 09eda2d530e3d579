"""Checkpoints for PyTorch training that resume on each rank's own device, at any rank count.

state = {"model": model, "optim": optimizer, "rng": libckpt.RNG(), "step": 0}
libckpt.save(state, "runs/last")
libckpt.restore(state, "runs/last")
"""

from libckpt._background import PendingSave
from libckpt._checkpoint import Checkpoint, TensorInfo, open
from libckpt._errors import (
    BusyError,
    ChangedError,
    DamagedError,
    DeadlineError,
    DeviceError,
    Error,
    FileSystemError,
    InvalidError,
    LaunchError,
    MismatchError,
    NotFoundError,
    RankLostError,
    UnknownNameError,
    VersionError,
)
from libckpt._load import load
from libckpt._manager import Manager, shield_worker
from libckpt._markers import ByRank, Opaque, PerRank, Shard
from libckpt._preflight import preflight
from libckpt._restore import Report, restore
from libckpt._rng import RNG
from libckpt._save import save, save_async

__version__ = "0.3.0"

__all__ = [
    "RNG",
    "BusyError",
    "ByRank",
    "ChangedError",
    "Checkpoint",
    "DamagedError",
    "DeadlineError",
    "DeviceError",
    "Error",
    "FileSystemError",
    "InvalidError",
    "LaunchError",
    "Manager",
    "MismatchError",
    "NotFoundError",
    "Opaque",
    "PendingSave",
    "PerRank",
    "RankLostError",
    "Report",
    "Shard",
    "TensorInfo",
    "UnknownNameError",
    "VersionError",
    "load",
    "open",
    "preflight",
    "restore",
    "save",
    "save_async",
    "shield_worker",
]
