"""Alignment of a scheduler's per-group values with the target optimizer's groups."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from libckpt._assign import are_equal
from libckpt._changes import join_name
from libckpt._errors import MismatchError
from libckpt._references import iterate_members

_RATE_KEY = re.compile(r"(^|_)(lrs?|rates?|momentums)($|_)|^base_values$")
_RATE_OPTIONS = ("lr", "initial_lr")


@dataclass
class GroupMapping:
    """How the groups of a target optimizer correspond to the saved ones."""

    groups: list[dict[str, Any]]
    saved_indices: list[int | None]
    """None for a group that keeps its own options."""
    saved_count: int

    def is_identity(self) -> bool:
        return self.saved_indices == list(range(self.saved_count))

    def _is_reordered(self) -> bool:
        return any(index not in (None, i) for i, index in enumerate(self.saved_indices))

    def check_functions(self, scheduler: object, name: str) -> None:
        """Raises MismatchError if groups have moved, and `scheduler` has a function for each.

        Functions are not saved, so nothing shows whether they have moved with their groups.
        """
        for member in iterate_members(scheduler) if self._is_reordered() else ():
            for key, value in getattr(member, "__dict__", {}).items():
                if (
                    isinstance(value, list | tuple)
                    and len(value) == len(self.groups)
                    and all(callable(item) and not isinstance(item, nn.Module) for item in value)
                    and any(function != value[0] for function in value)
                ):
                    raise self._make_order_error(join_name(name, key))

    def _make_order_error(self, name: str) -> MismatchError:
        return MismatchError(
            f'"{name}" may hold one value for each optimizer group, and the target has its groups '
            f"in the order {self.saved_indices} of the saved ones. Build the groups as they were."
        )

    def align_state(self, target: Any, saved: Any, name: str, key: object = "") -> Any:
        """Returns a scheduler's `saved` state with its per-group values in the target's order.

        `target` is its current state, which supplies the values of groups that keep their options.
        """
        is_rate = bool(_RATE_KEY.search(str(key)))
        if isinstance(target, dict) and isinstance(saved, dict):
            for child in saved.keys() & target.keys():
                child_name = join_name(name, child)
                saved[child] = self.align_state(target[child], saved[child], child_name, child)
        elif isinstance(target, list | tuple) and type(saved) in (list, tuple):
            if not is_rate and any(isinstance(item, dict) for item in saved):
                for index, pair in enumerate(zip(target, saved, strict=False)):
                    self.align_state(*pair, join_name(name, index))
            elif len(target) == len(self.groups):
                return type(saved)(self._align_list(list(target), list(saved), name, is_rate))
        elif is_rate and self._keeps_all_options() and self._are_rates([target] * len(self.groups)):
            return target
        return saved

    def _keeps_all_options(self) -> bool:
        return all(index is None for index in self.saved_indices)

    def _are_rates(self, values: list[Any]) -> bool:
        return any(
            all(are_equal(g.get(option), v) for g, v in zip(self.groups, values, strict=True))
            for option in _RATE_OPTIONS
            if option in self.groups[0]
        )

    def _align_list(
        self, target: list[Any], saved: list[Any], name: str, is_rate: bool
    ) -> list[Any]:
        is_per_group = is_rate or self._are_rates(target)
        # Dicts are the state of callables, such as LambdaLR's, and contain no learning rates.
        if self._keeps_all_options():
            return target if is_per_group and not _has_dicts(saved) else saved
        if len(saved) != self.saved_count:
            return saved
        aligned = [
            value if index is None else saved[index]
            for value, index in zip(target, self.saved_indices, strict=True)
        ]
        if is_per_group or are_equal(aligned, target):
            return aligned
        if self._is_reordered() and not are_equal(saved, target) and not are_equal(saved, aligned):
            raise self._make_order_error(name)
        return saved


def _has_dicts(values: list[Any]) -> bool:
    return any(isinstance(value, dict) for value in values)
