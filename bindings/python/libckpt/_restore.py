"""`restore`, and the validation of its options."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from libckpt import _core
from libckpt._adapter import RestoreAdapter
from libckpt._core import background
from libckpt._errors import Error, InvalidError
from libckpt._markers import PerRank, Shard
from libckpt._name_options import Globs, Renames, parse_include, parse_names, set_renames
from libckpt._pickles import AllowList
from libckpt._pretrained import convert_weights
from libckpt._references import is_stateful
from libckpt._restore_encoder import RestoreEncoder
from libckpt._rng import get_current_gpus
from libckpt._save_encoder import ClassCollector
from libckpt._session import PathLike, open_session, resolve_group, validate_path
from libckpt._tensors import HOST
from libckpt._transport import make_transport
from libckpt._values import NAMESPACES

Policy = Literal["rank0", "skip"]

_POLICIES = {"rank0": _core.PerRankPolicy.RANK0, "skip": _core.PerRankPolicy.SKIP}


@dataclass(frozen=True)
class Report:
    """The names that a restore handled on this rank, by outcome."""

    restored: list[str]
    missing: list[str]
    """In the state, but not in the checkpoint."""
    unexpected: list[str]
    """In the checkpoint, but in no rank's state."""
    skipped: list[str]
    """Unchanged: filtered out, not requested, or a per-rank value that has none for this rank."""

    def __repr__(self) -> str:
        return (
            f"Report({len(self.restored)} restored, missing={self.missing}, "
            f"unexpected={self.unexpected}, skipped={self.skipped})"
        )


def restore(
    state: object,
    path: PathLike,
    *,
    strict: bool = True,
    cast: bool = False,
    select: str | None = None,
    include: Globs | None = None,
    exclude: Globs = (),
    rename: Renames | None = None,
    per_rank: Policy | Mapping[str, Policy] | None = None,
    allow: Iterable[Any] = (),
    share_reads: bool | None = None,
    group: dist.ProcessGroup | None = None,
    local: bool = False,
    timeout: float | timedelta | None = None,
) -> Report:
    """Makes `state` equal to the checkpoint at `path`, on the devices where it already is.

    Tensors are filled in place, and non-tensor values are replaced in their containers. All ranks
    validate the checkpoint before any target value changes. Top-level entries that `state` lacks
    are skipped. If a process group is initialized, every rank must call this with the same path.

    A transformers or PEFT model gets from a Hugging Face directory what `from_pretrained` would
    load, unless `select` or `rename` is given. See docs/frameworks.md.

    Args:
        state: The same kind of tree as for `save`.
        path: The checkpoint, in any format that libckpt reads.
        strict: If false, missing and extra names are reported instead of rejected.
        cast: Convert saved tensors to the target dtypes. Optimizer state is not converted.
        select: The saved subtree, such as "model", that corresponds to the root of `state`.
        include: Globs of the only names to restore. The others are reported as skipped.
        exclude: Globs of names to skip. Excluding a parameter also excludes its optimizer state.
        rename: Maps prefixes of saved names to target prefixes. A key that is a compiled
            regular expression is applied afterwards, with `re.sub` on each full name.
        per_rank: For values that differed by rank, when the number of ranks has changed: "rank0"
            gives every rank the first, and "skip" keeps the target's. Or a dict of those by glob.
        allow: Classes and functions that pickled objects may use, beyond those in `state`.
        share_reads: Whether ranks that need the same bytes read them once and send them over the
            process group. By default they do so between hosts, while it is faster.
        group: The participating ranks; by default, all.
        local: Restore on this rank only, even if a process group is initialized.
        timeout: As for `save`.
    """
    return restore_with_check(
        state,
        path,
        resolve_group(group, local),
        timeout,
        strict=strict,
        cast=cast,
        select=select,
        include=include,
        exclude=exclude,
        rename=rename,
        per_rank=per_rank,
        allow=allow,
        share_reads=share_reads,
    )


def check_options(options: Mapping[str, object]) -> None:
    """Raises InvalidError for a key that is not a keyword option of `restore_with_check`."""
    valid_names = inspect.getfullargspec(restore_with_check).kwonlyargs
    for name in options:
        if name not in valid_names:
            raise InvalidError(f"{name}= is not a valid option. Use: {', '.join(valid_names)}.")


def restore_with_check(
    state: object,
    path: PathLike,
    group: dist.ProcessGroup | None,
    timeout: float | timedelta | None,
    check: Callable[[list[str], list[str]], None] | None = None,
    opened: tuple[_core.Source, AllowList] | None = None,
    *,
    strict: bool = True,
    cast: bool = False,
    select: str | None = None,
    include: Globs | None = None,
    exclude: Globs = (),
    rename: Renames | None = None,
    per_rank: Policy | Mapping[str, Policy] | None = None,
    allow: Iterable[Any] = (),
    share_reads: bool | None = None,
) -> Report:
    """Like `restore`, but calls `check(restored, missing)` with the names before any change.

    `opened` is the source and allow list of a checkpoint that is restored in several calls. The
    caller then records the read, after the last of them.
    """
    world_size = 1 if group is None else group.size()
    with open_session("restore", path, group, timeout) as session, torch.no_grad():
        background.wait()
        _check_root(state)
        allowed = AllowList(allow, lambda: ClassCollector(state, world_size).pickled)
        source, allowed = opened or (_core.open_in_session(validate_path(path), session), allowed)
        encoder = RestoreEncoder(state, world_size)
        table = encoder.table
        gpus = table.gpus or get_current_gpus()
        if group and (transport := make_transport(group, share_reads, gpus, session.timeout)):
            session.set_transport(transport)
        options = _core.RestoreOptions()
        options.strict, options.cast = bool(strict), bool(cast)
        options.select = parse_names("select", select or "")[0]
        options.include = parse_include(include)
        options.exclude = parse_names("exclude", exclude or ())
        set_renames(options, rename or {})
        options.per_rank = _parse_policies(per_rank)
        options.local_device = gpus[0] if gpus else HOST
        weights = None
        if isinstance(state, torch.nn.Module) and not (select or rename or opened):
            entries = encoder.modules[id(state)].entries
            weights = convert_weights(state, entries, source, validate_path(path))
        if weights:
            options.strict, options.cast = False, True
            if strict:
                check = weights.make_strict_check(table.core, session, options, check)
        read_source = weights.source if weights else source
        adapter = RestoreAdapter(state, encoder, read_source, allowed, options)
        try:
            names = _core.run_restore(
                read_source, table.core, session, options, bool(share_reads), adapter, check
            )
        except Error as error:
            raise error from error.__cause__ or adapter.failure
        if weights:
            names = weights.finish_restore(names, should_warn=group is None or group.rank() == 0)
        session.finish()
    if opened is None:
        _core.record_read(validate_path(path), source)
    return Report(*names)


def _check_root(state: object) -> None:
    if isinstance(state, tuple):
        for item in state:
            _check_root(item)
    elif not is_stateful(state) and not isinstance(
        state, (MutableMapping, list, torch.Tensor, PerRank, Shard, *NAMESPACES)
    ):
        raise InvalidError(
            f"a {type(state).__name__} cannot be changed in place. Put it in a dict, or use load()."
        )


def _parse_policies(per_rank: Any) -> list[tuple[str, _core.PerRankPolicy]]:
    rules: Any = per_rank if isinstance(per_rank, Mapping) else {"*": per_rank} if per_rank else {}
    for policy in rules.values():
        if policy not in list(_POLICIES):
            raise InvalidError(f'{policy!r} is not a per_rank policy. Use "rank0" or "skip".')
    return [(glob, _POLICIES[policy]) for glob, policy in rules.items()]
