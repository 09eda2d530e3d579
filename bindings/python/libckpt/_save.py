"""`save` and `save_async`."""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist

from libckpt import _core
from libckpt._background import (
    PendingSave,
    SaveInput,
    SnapshotLocation,
    validate_snapshot_limit,
    validate_snapshot_location,
)
from libckpt._core import background
from libckpt._name_options import Globs, make_name_filter
from libckpt._rng import get_current_gpus
from libckpt._save_encoder import SaveEncoder
from libckpt._session import (
    PathLike,
    make_group,
    open_session,
    propagate_errors,
    resolve_group,
    validate_path,
)
from libckpt._transport import make_transport


def save(
    state: object,
    path: PathLike,
    *,
    format: str = "ckpt",
    include: Globs | None = None,
    exclude: Globs = (),
    compress: bool = False,
    max_shard_size: int | str | None = None,
    drop_tied: bool = False,
    group: dist.ProcessGroup | None = None,
    local: bool = False,
    timeout: float | timedelta | None = None,
) -> None:
    """Writes `state` to `path`, and returns when it is durable on every rank.

    After any failure, `path` contains either the previous checkpoint or the new one. If a process
    group is initialized, every rank must call this with the same path, and one rank's error is
    raised on all. Values that are equal on all ranks are written once.

    Args:
        state: A tree of containers, scalars, tensors, modules, optimizers and objects with
            `state_dict` and `load_state_dict`. Anything else is pickled.
        path: A new path, an empty directory or a checkpoint of any format. Parents are created.
        format: "ckpt", which is a directory in the native format regardless of the suffix; or
            "torch", "safetensors", "hdf5", "dcp" or "libtorch". Safetensors is a Hugging Face
            directory, whose shards all ranks write in parallel, if `path` is a directory or ends
            with "/". Rank 0 writes any other external output.
        include: Globs of the only names to save.
        exclude: Globs of names to omit. Excluding a parameter also excludes its optimizer state.
        compress: Compress the tensors losslessly.
        max_shard_size: For safetensors: write a directory of shards of at most this many bytes, or
            of a size such as "5GB".
        drop_tied: For an external format: keep only the first name of a tied tensor, as
            `save_pretrained` does.
        group: The participating ranks; by default, all.
        local: Save only this rank's state, even if a process group is initialized.
        timeout: Seconds to wait for a rank that has not arrived or makes no progress. The default
            is `LIBCKPT_TIMEOUT`, or 1800.
    """
    group = resolve_group(group, local)
    with open_session("save", path, group, timeout) as session:
        encoder = SaveEncoder(state, 1 if group is None else group.size())
        if group is not None and format == "safetensors":
            gpus = encoder.table.gpus or get_current_gpus()
            if transport := make_transport(group, True, gpus, session.timeout):
                session.set_transport(transport)
        _core.save(
            encoder.table.core,
            validate_path(path),
            session,
            str(format),
            bool(compress),
            make_name_filter(include, exclude),
            _parse_shard_size(max_shard_size),
            bool(drop_tied),
        )


def _parse_shard_size(max_shard_size: object) -> int:
    """Returns the size in bytes, or 0 for None."""
    return 0 if max_shard_size is None else _core.parse_byte_size(str(max_shard_size))


def save_async(
    state: object,
    path: PathLike,
    *,
    include: Globs | None = None,
    exclude: Globs = (),
    snapshot: SnapshotLocation = "host",
    overlap: bool = False,
    compress: bool = False,
    max_snapshot_bytes: int | None = None,
    group: dist.ProcessGroup | None = None,
    local: bool = False,
    timeout: float | timedelta | None = None,
) -> PendingSave:
    """Like `save`, but returns once it has a snapshot of `state`, which may then change.

    A process has one snapshot buffer, so this first waits for its previous save. A failure is
    raised by `result()` or by the next save, or else printed at exit, with status 1. If a snapshot
    does not fit in host memory, this writes from the source tensors and returns when it is done.

    Args:
        snapshot: Where GPU tensors are copied before the call returns. "device" copies them within
            their GPU, which is much faster, and moves that copy to the host in the background. It
            uses only memory above the process's peak use; what does not fit goes to the host.
        overlap: Also copy the optimizers' parameters and state in the background. The next `step`
            of any optimizer waits for that copy. Call `wait_copied()` before anything else modifies
            them: a write that changes a tensor's version fails the save, but one through `.data` is
            not detected.
        max_snapshot_bytes: The maximum size of the snapshot.
        state, path, include, exclude, compress, group, local, timeout: As for `save`.
    """
    group = resolve_group(group, local)
    with propagate_errors("save", group, timeout):
        path, limit = validate_path(path), validate_snapshot_limit(max_snapshot_bytes)
        validate_snapshot_location(snapshot)
        name_filter = make_name_filter(include, exclude)
    world_size = 1 if group is None else group.size()
    core_group = make_group(group, timeout, dedicated_client=True)
    return PendingSave(
        background.save_async(
            lambda: SaveInput(state, world_size, overlap, snapshot, name_filter),
            path,
            core_group,
            bool(compress),
            limit,
        )
    )
