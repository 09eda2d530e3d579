"""The public strategy classes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from libckpt._background import SnapshotLocation
from libckpt._errors import InvalidError
from libckpt.lightning import _launch
from libckpt.lightning._checkpointing import CheckpointStrategy
from libckpt.lightning._layouts import ReplicatedStrategy, ShardedStrategy

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _DDP
    from lightning.pytorch.strategies import FSDPStrategy as _FSDP
    from lightning.pytorch.strategies import ModelParallelStrategy as _ModelParallel
    from lightning.pytorch.strategies import SingleDeviceStrategy as _SingleDevice
else:
    _DDP = _FSDP = _ModelParallel = _SingleDevice = object


class _Parallel(CheckpointStrategy):
    """Checks the launch, and closes the process group that it starts."""

    _owns_group = False

    def _configure_launcher(self) -> None:
        if not dist.is_initialized():
            _launch.check_variables(self, self._package)
        super()._configure_launcher()

    def setup_environment(self) -> None:
        self._owns_group |= not dist.is_initialized()
        _launch.connect(self, super().setup_environment, self._package)

    def teardown(self) -> None:
        failed = getattr(self._trainer, "interrupted", False)
        if self._owns_group or failed:
            _launch.close_group_at_exit(not failed)
        super().teardown()


class SingleDeviceStrategy(ReplicatedStrategy, _SingleDevice):
    """Lightning's `SingleDeviceStrategy`. Without `device`, it takes the Trainer's first.

    Args:
        background: Let `ModelCheckpoint`'s saves return once they have a snapshot.
        snapshot: Where those saves copy GPU tensors before they return, as for `save_async`.
        compress: Compress the tensors losslessly.
        allow: Classes and functions that pickled objects in a checkpoint may use.
        args, kwargs: Passed to Lightning's strategy.
    """

    _parent = "SingleDeviceStrategy"

    # LightningCLI reads the options from this signature, and cannot follow them to the parent's.
    def __init__(
        self,
        device: Any = None,
        *args: Any,
        background: bool = False,
        snapshot: SnapshotLocation = "host",
        compress: bool = False,
        allow: Iterable[Any] = (),
        **kwargs: Any,
    ) -> None:
        self._takes_device = device is None
        super().__init__(
            "cpu" if device is None else device,
            *args,
            background=background,
            snapshot=snapshot,
            compress=compress,
            allow=allow,
            **kwargs,
        )

    @property
    def parallel_devices(self) -> None:
        """A Trainer assigns its `devices` to this attribute if the strategy has it."""

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device]) -> None:
        if self._takes_device:
            self._root_device = torch.device(devices[0])


class DDPStrategy(_Parallel, ReplicatedStrategy, _DDP):
    """Lightning's `DDPStrategy`, with the added arguments of `SingleDeviceStrategy`."""

    _parent = "DDPStrategy"


class FSDPStrategy(_Parallel, ShardedStrategy, _FSDP):
    """Lightning's `FSDPStrategy`, with the added arguments of `SingleDeviceStrategy`.

    Saves are sharded whatever `state_dict_type` is.
    """

    _parent = "FSDPStrategy"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_orig_params", True):
            raise InvalidError("use_orig_params=False hides the parameters' names. Leave it out.")
        super().__init__(*args, **kwargs)


class ModelParallelStrategy(_Parallel, ShardedStrategy, _ModelParallel):
    """Lightning's `ModelParallelStrategy`, with the added arguments of `SingleDeviceStrategy`.

    Saves are sharded whatever `save_distributed_checkpoint` is.
    """

    _parent = "ModelParallelStrategy"
