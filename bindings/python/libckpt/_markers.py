"""Marker types that describe how a value is saved or was loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, TypeVar

import torch

from libckpt._errors import InvalidError

T = TypeVar("T")


@dataclass
class PerRank(Generic[T]):
    """Declares a rank-local value, which is never deduplicated with another rank's.

    `restore` fills or replaces `value`. `load` returns a `ByRank`.
    """

    value: T


@dataclass(eq=False)
class Shard:
    """Declares `tensor` to be the box at `offset` of a tensor of `global_shape`.

    The shards of all ranks must cover that tensor, and agree where they overlap. `restore` fills
    `tensor` from any layout. Optimizer state for `tensor` has the same sharding.
    """

    tensor: torch.Tensor
    global_shape: Sequence[int]
    offset: Sequence[int]


@dataclass(eq=False)
class BoundMethod:
    """A saved reference to a method of a module, an optimizer or another stateful object.

    `restore` binds it to the target object. `load` has no such object, and returns this.
    """

    owner_type: str
    name: str

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise InvalidError(
            f"the method {self.name!r} was loaded without its {self.owner_type!r}. Use restore(), "
            "which binds it to the target object."
        )


class ByRank(list[Any]):
    """A loaded value that differs by rank: item `r` is rank `r`'s, or None if it had none."""

    def __repr__(self) -> str:
        return f"ByRank({super().__repr__()})"


@dataclass(eq=False)
class Opaque:
    """A pickled object whose classes were not allowed. None of its code has run.

    Saving it stores the same object again.
    """

    type_name: str
    """The object's class, with its module."""
    needs: str
    """The first class or function that was not allowed. Pass it in `allow=` to get the object."""
    data: bytes = field(repr=False)
    """The pickle."""
    values: list[Any] | dict[str, Any] = field(repr=False)
    """The tensors, arrays and other values that are stored outside the pickle. For an object from
    a PyTorch file, a dict by attribute path."""
