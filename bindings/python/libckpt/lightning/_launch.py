"""Starting and ending a strategy's process group."""

from __future__ import annotations

import atexit
import gc
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from libckpt._errors import LaunchError
from libckpt._preflight import check_launcher, run_rendezvous, run_with_timeout
from libckpt.lightning._packages import FABRIC, import_from


def check_variables(strategy: Any, package: str) -> None:
    """Compares what the launcher started with `devices` and `num_nodes`."""
    environment = strategy.cluster_environment
    started_by_lightning = getattr(strategy, "_start_method", "popen") != "popen" or isinstance(
        environment, import_from(package, "plugins.environments.LightningEnvironment")
    )
    if environment.creates_processes_externally and not started_by_lightning:
        check_launcher(devices=strategy.num_processes, num_nodes=strategy.num_nodes)


def connect(strategy: Any, start_group: Callable[[], None], package: str) -> None:
    """Calls `start_group` between a rendezvous and a first collective, both with timeouts."""
    strategy.set_world_ranks()
    if dist.is_initialized() or strategy.world_size == 1:
        return start_group()
    environment = strategy.cluster_environment
    device = strategy.root_device if "nccl" in strategy._get_process_group_backend() else "cpu"
    report = run_rendezvous(
        rank=strategy.global_rank,
        world_size=strategy.world_size,
        local_rank=strategy.local_rank,
        address=environment.main_address,
        port=environment.main_port,
        device=device,
        timeout=_get_rendezvous_timeout(strategy._timeout),
    )
    start_group()
    try:
        run_with_timeout(report, lambda: _run_first_collective(device))
    except LaunchError:  # Closing a stalled group would stall too.
        atexit.unregister(
            import_from(FABRIC[package], "utilities.distributed._destroy_dist_connection")
        )
        raise


def _get_rendezvous_timeout(timeout: timedelta | None) -> timedelta | None:
    """Returns the group's timeout, because ranks of a healthy job can reach fit() minutes apart."""
    if timeout is None or os.environ.get("LIBCKPT_PREFLIGHT_TIMEOUT"):
        return None
    return min(timeout, timedelta(weeks=1))  # The rendezvous's maximum timeout.


def _run_first_collective(device: torch.device | str) -> None:
    dist.all_reduce(value := torch.ones(1, device=device))
    value.item()


def close_group_at_exit(is_enabled: bool) -> None:
    """Registers or unregisters an exit handler that destroys the process group.

    Gloo's threads abort the process if the interpreter exits while they reference a tensor. After
    a failure they may be blocked on another rank and cannot be joined, so pass false then.
    """
    atexit.unregister(_close_group)
    if is_enabled:
        atexit.register(_close_group)


def _close_group() -> None:
    if dist.is_initialized():
        gc.collect()  # A DDP wrapper in a cycle keeps the group, and its threads, alive.
        dist.destroy_process_group()
