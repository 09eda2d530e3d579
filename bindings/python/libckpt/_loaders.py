"""Isolation of the global random number generators from torchdata's `StatefulDataLoader`.

Each new iterator draws its seeds from them, unless the loader has `generator=`.
"""

from typing import Any

from torch.utils.data import DataLoader

from libckpt._references import iterate_members
from libckpt._rng import RNG


def find_stateful_loaders(owner: object) -> list[Any]:
    """Returns the `StatefulDataLoader`s among `owner` and its members."""
    loaders = (item for item in iterate_members(owner) if issubclass(type(item), DataLoader))
    return [loader for loader in loaders if hasattr(loader, "next_iter_state")]


def has_unstarted_loader(owner: object) -> bool:
    """Whether `owner.state_dict()` may create an iterator."""
    return any(loader._iterator is None for loader in find_stateful_loaders(owner))


def isolate_resumed_iterator(loader: Any) -> None:
    """Makes the next iterator leave the generators unchanged: the saved run already drew its seeds.

    The iterator is not created now, because the caller may still set the sampler's epoch.
    """
    if loader.next_iter_state is None:
        return

    def create_iterator() -> Any:
        del loader._get_iterator
        states = RNG().state_dict()
        del states["cuda"]
        try:
            return loader._get_iterator()
        finally:
            RNG().load_state_dict(states)

    loader._get_iterator = create_iterator
