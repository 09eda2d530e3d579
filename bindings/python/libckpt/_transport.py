"""Transfer of checkpoint bytes between ranks over the job's process group."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist

from libckpt import _core
from libckpt._tensors import get_device


class Transport:
    """Sends from host memory, or through `device` if the group can only send from a GPU."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: float) -> None:
        self._group = group
        self._device = device
        self._timeout = timedelta(seconds=timeout)

    def open(self) -> None:
        # NCCL needs all ranks in a group's first operation, but only some may send afterwards.
        if self._device.type == "cuda":
            dist.all_reduce(torch.zeros(1, device=self._device), group=self._group)

    def send_receive(
        self, destination: int, outgoing: memoryview, source: int, incoming: memoryview, tag: int
    ) -> None:
        destination, source = (dist.get_global_rank(self._group, r) for r in (destination, source))
        sent = torch.frombuffer(outgoing, dtype=torch.uint8).to(self._device)
        target = received = torch.frombuffer(incoming, dtype=torch.uint8)
        if self._device.type == "cuda":
            received = torch.empty_like(target, device=self._device)
        try:
            operations = [
                dist.P2POp(dist.irecv, received, source, self._group, tag),
                dist.P2POp(dist.isend, sent, destination, self._group, tag),
            ]
            for work in dist.batch_isend_irecv(operations):
                work.wait(self._timeout)
        except RuntimeError as error:
            raise ConnectionError(str(error)) from error
        target.copy_(received)


def make_transport(
    group: dist.ProcessGroup, share_reads: bool | None, gpus: list[int], timeout: float
) -> Transport | None:
    """Returns None if ranks do not share reads."""
    share_reads = None if share_reads is None else bool(share_reads)
    from_host = torch.device("cpu") in group._device_types
    device = _core.choose_sending_device(share_reads, from_host, gpus[0] if gpus else None)
    return None if device is None else Transport(group, get_device(device), timeout)
