"""`preflight`: checks of the job's launch configuration."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from libckpt._core import doctor
from libckpt._errors import InvalidError, LaunchError
from libckpt._session import logger, validate_timeout

T = TypeVar("T")
Timeout = float | timedelta | None


def preflight(
    world_size: int | None = None,
    *,
    nodes: int | None = None,
    devices_per_node: int | None = None,
    device: str | torch.device = "auto",
    timeout: Timeout = None,
    rank: int | None = None,
    address: str | None = None,
    port: int | None = None,
) -> None:
    """Raises LaunchError, with the cause and the fix, if this launch would hang.

    Call it on every rank, before `init_process_group`. It compares the launcher's variables with
    each other and with what the job expects, then runs a rendezvous on a separate port. It does
    not start CUDA. LIBCKPT_PREFLIGHT=0 turns it off.

    Args:
        world_size: The expected number of ranks.
        nodes: The expected number of nodes.
        devices_per_node: The expected number of ranks on each node.
        device: This rank's device: "cpu", "cuda" (the GPU of its local rank) or "cuda:N".
            "auto" is "cuda" if a GPU is visible. Pass "cpu" if ranks may share a GPU, as on Gloo.
        timeout: Seconds to wait for the other ranks; LIBCKPT_PREFLIGHT_TIMEOUT or 60 by default.
        rank: This process's rank, in a program that spawns its own. It needs `world_size`.
        address: Rank 0's host, in place of MASTER_ADDR.
        port: The job's port, in place of MASTER_PORT. It distinguishes the jobs on one host.
    """
    options = _make_options(
        timeout,
        world_size=world_size,
        nodes=nodes,
        devices_per_node=devices_per_node,
        device=str(device),
        rank=rank,
        address=address,
        port=port,
    )
    if not doctor.is_enabled():
        return
    has_group = dist.is_available() and dist.is_initialized()
    if device == "auto" and (
        not torch.backends.cuda.is_built() or (has_group and dist.get_backend() == "gloo")
    ):
        options.device = "cpu"
    if has_group:
        size = dist.get_world_size()
        if world_size not in (None, size):
            raise LaunchError(
                f"the job expects {world_size} ranks, but its process group has {size}. Change "
                "what it expects, or the number of processes that it starts."
            )
        if rank is None and doctor.check_variables(doctor.Options()).world_size != size:
            return  # The group exists, and the variables do not describe it.
    _check_report(doctor.check_launch(options, logger.warning))


def check_launcher(*, devices: int, num_nodes: int) -> None:
    """Runs the non-blocking checks, for a trainer whose processes an external launcher starts."""
    if doctor.is_enabled():
        _check_report(
            doctor.check_variables(_make_options(None, devices_per_node=devices, nodes=num_nodes))
        )


def run_rendezvous(
    *,
    rank: int,
    world_size: int,
    local_rank: int,
    address: str,
    port: int,
    device: str | torch.device,
    timeout: Timeout = None,
) -> doctor.Report:
    """Runs the rendezvous for a trainer that knows its ranks. Returns the report."""
    options = _make_options(
        timeout,
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        address=address,
        port=port,
        device=str(device),
    )
    if not doctor.is_enabled():
        return doctor.check_variables(options)
    return _check_report(doctor.check_launch(options, logger.warning))


def run_with_timeout(
    report: doctor.Report, function: Callable[[], T], timeout: Timeout = None
) -> T:
    """Runs the job's first collective, and raises LaunchError with a diagnosis if it stalls.

    A stalled collective cannot be interrupted, so it runs on a daemon thread.
    """
    if not doctor.is_enabled():
        return function()
    seconds = _make_options(timeout).timeout
    future: Future[T] = Future()

    def run() -> None:
        try:
            if report.gpu is not None:
                torch.cuda.set_device(report.gpu)
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="libckpt first collective", daemon=True).start()
    if not wait([future], seconds).done:
        raise LaunchError(report.diagnose_stall(seconds))
    return future.result()


def _make_options(timeout: Timeout, **values: object) -> doctor.Options:
    options = doctor.Options()
    if (seconds := validate_timeout(timeout)) is not None:
        options.timeout = seconds
    for name, value in values.items():
        try:
            setattr(options, name, value)
        except TypeError:
            expected = "a str" if name == "address" else "an integer"
            raise InvalidError(f"{name} is {value!r}. Pass {expected}.") from None
    return options


def _check_report(report: doctor.Report) -> doctor.Report:
    for warning in report.warnings:
        logger.warning(warning)
    report.require_ok()
    return report
