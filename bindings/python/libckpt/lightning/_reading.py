"""Reading a Lightning checkpoint in the stages in which a Trainer asks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any
from urllib.parse import unquote

import torch
import torch.distributed as dist
from torch import nn

from libckpt import _core
from libckpt._core import background
from libckpt._decode import allocate_and_read, build_value
from libckpt._errors import InvalidError, MismatchError
from libckpt._pickles import AllowList
from libckpt._restore import Report, restore_with_check
from libckpt._restore_encoder import RestoreEncoder
from libckpt._rng import RNG
from libckpt._session import open_session
from libckpt._tensors import parse_dtype
from libckpt.lightning._paths import get_storage_path, open_url
from libckpt.lightning._wrapped_keys import find_prefix_renames, match_wrapper_levels

WEIGHTS, OPTIMIZERS, SCHEDULERS = "state_dict", "optimizer_states", "lr_schedulers"
GENERATORS, POSITION = "libckpt_rng", "libckpt_position"
WRAPPED_KEYS = "libckpt_wrapped_keys"
_VERSION = "pytorch-lightning_version"
_HYPER_PARAMETERS = {
    f"{owner}{key}" for owner in ("", "datamodule_") for key in ("hyper_parameters", "hparams_type")
}
# Resuming needs no hyper-parameters, and restores schedulers in place, so the classes of their
# pickled objects need not be allowed.
_MAY_BE_OPAQUE = _HYPER_PARAMETERS | {SCHEDULERS}


class LazyCheckpoint(dict[str, Any]):
    """The checkpoint dict that Lightning's hooks receive. `lazy_keys` are read on first access."""

    def __init__(self, entries: dict[str, Any], lazy_keys: list[str], read: Callable[[str], Any]):
        self._unread = object()
        self._read = read
        super().__init__(entries | dict.fromkeys(lazy_keys, self._unread))

    def is_unread(self, key: str) -> bool:
        return super().get(key) is self._unread

    def __getitem__(self, key: str) -> Any:
        if self.is_unread(key):
            self[key] = self._read(key)
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:  # With this, dict(x) and x.copy() use __getitem__.
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    get: Any = Mapping.get
    items: Any = Mapping.items
    values: Any = Mapping.values
    setdefault: Any = MutableMapping.setdefault
    popitem: Any = MutableMapping.popitem

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)


class Reader:
    """One open checkpoint. With a group, only `read` and `restore` are collective."""

    def __init__(self, path: str, group: dist.ProcessGroup | None, allowed: AllowList) -> None:
        """`path` is an absolute path or a URL."""
        self._path, self._group, self._allowed = path, group, allowed
        with open_session("restore", path, group, None) as session:
            background.wait()
            self.source = (
                _core.open_in_session(path, session) if get_storage_path(path) else open_url(path)
            )
            self.keys = self._find_keys()
            session.barrier()
            session.finish()

    def record_read(self) -> None:
        """Lets a Manager overwrite and delete this step. Call it once the load has succeeded."""
        if get_storage_path(self._path):
            _core.record_read(self._path, self.source)

    def read(self, keys: Iterable[str]) -> dict[str, Any]:
        """Reads `keys` to the host. A rank gets its per-rank values, or rank 0's if it has none."""
        keys = list(keys)
        tensors: dict[int, torch.Tensor] = {}
        local_entries = self._read_entries(keys, self._group, tensors)
        if self._group is None or self._group.rank() == 0:
            return local_entries
        rank0_entries = self._read_entries(
            [key for key in keys if key != GENERATORS], None, tensors
        )
        if all(
            isinstance(entries.get("callbacks"), dict) for entries in (local_entries, rank0_entries)
        ):
            local_entries["callbacks"] = rank0_entries["callbacks"] | local_entries["callbacks"]
        return rank0_entries | {
            k: v for k, v in local_entries.items() if v is not None or k not in rank0_entries
        }

    def read_local(self, key: str) -> Any:
        """Reads one entry to the host, in the form of Lightning's own files. Not collective."""
        value = self._read_entries([key], None, {})[key]
        return list(map(_key_by_index, value)) if key == OPTIMIZERS else value

    def read_for_module(self, module: nn.Module | None, key: str) -> Any:
        """Like `read_local`, but renames the weights to the keys that `module` has."""
        value = self.read_local(key)
        if key != WEIGHTS or module is None:
            return value
        return match_wrapper_levels(module, value)

    def restore(self, state: dict[str, Any], strict: bool = True) -> Report:
        """Restores the target objects of `state` in place."""
        opened = self.source, self._allowed
        options: dict[str, Any] = {"strict": strict, "cast": True, "per_rank": "rank0"}
        if isinstance(module := state.get(WEIGHTS), nn.Module):
            renames = find_prefix_renames(module, self.list_weight_keys())
            options["rename"] = {f"{WEIGHTS}/{k}": f"{WEIGHTS}/{v}" for k, v in renames.items()}
        return restore_with_check(state, self._path, self._group, None, None, opened, **options)

    def list_weight_keys(self) -> list[str]:
        """Returns the keys of the saved state dict's tensors."""
        prefix = f"{WEIGHTS}/"
        names = (
            tensor.name for tensor in self.source.list_tensors() if tensor.name.startswith(prefix)
        )
        return [unquote(name.removeprefix(prefix)) for name in names]

    def get_weight_dtypes(self) -> set[torch.dtype]:
        saved = (t.id for t in self.source.list_tensors() if t.name.startswith(f"{WEIGHTS}/"))
        return {parse_dtype(self.source.get_dtype_and_shape(tensor)[0]) for tensor in saved}

    def _plan_restore(self, keys: list[str], session: _core.Session) -> _core.Restore:
        state = {key: RNG() if key == GENERATORS else None for key in keys}
        self._table = RestoreEncoder(state, 1).table  # The plan refers to it.
        options = _core.RestoreOptions()
        options.strict, options.per_rank = False, [("*", _core.PerRankPolicy.RANK0)]
        return _core.plan_restore(self.source, self._table.core, session, options)

    def _find_keys(self) -> list[str]:
        try:
            with open_session("restore", self._path, None, None) as session:
                restored, _, _, skipped = self._plan_restore(
                    [_VERSION, WEIGHTS], session
                ).get_report()
        except MismatchError:
            raise InvalidError(
                f"{self._path!r} is not a Lightning checkpoint: it has neither {WEIGHTS!r} nor "
                f"{_VERSION!r}. To take weights from it, use libckpt.restore(module, path)."
            ) from None
        keys = dict.fromkeys(unquote(name.split("/")[0]) for name in restored + skipped)
        return [key for key in keys if key != WRAPPED_KEYS]

    def _read_entries(
        self, keys: list[str], group: dist.ProcessGroup | None, tensors: dict[int, torch.Tensor]
    ) -> dict[str, Any]:
        """Reads `keys`. `tensors` caches tensors by saved id across calls."""
        values: dict[str, Any] = {}
        for keep_opaque in (False, True):
            if not (
                selected_keys := [key for key in keys if (key in _MAY_BE_OPAQUE) == keep_opaque]
            ):
                continue
            with open_session("restore", self._path, group, None) as session:
                plan = self._plan_restore(selected_keys, session)
                loaded_tensors = allocate_and_read(
                    self.source, plan.changes, plan.read, cache=tensors
                )
                values |= build_value(
                    plan.changes, loaded_tensors, self._allowed, keep_opaque=keep_opaque
                )
                session.barrier()
                session.finish()
        return values


def _key_by_index(saved: Any) -> Any:
    """Returns an optimizer's state dict with PyTorch's integer keys instead of parameter names."""
    if not (isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys()):
        return saved
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    indices = {key: index for index, key in enumerate(keys)}
    return saved | {
        "state": {indices.get(key, key): value for key, value in saved["state"].items()},
        "param_groups": [
            group | {"params": [indices[key] for key in group["params"]]}
            for group in saved["param_groups"]
        ],
    }
