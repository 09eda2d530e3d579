"""Training text, in an order that does not depend on the number of ranks."""

from pathlib import Path
from pydoc_data.topics import topics

import torch


def read_text(file: Path | None) -> str:
    """Returns the text of `file`, or the half megabyte of help pages that ships with Python."""
    return file.read_text(encoding="utf-8") if file else "\n".join(topics.values())


class Batches:
    """An infinite sequence of batches of token sequences, reshuffled for each epoch.

    Its only state is the number of sequences the job has used. It is the same on every rank,
    so a job continues with the next unused sequence at any rank count and any batch size.
    """

    def __init__(self, tokens: list[int], length: int, batch_size: int) -> None:
        if len(tokens) <= length:
            raise ValueError(f"the text has {len(tokens)} tokens, but needs more than {length}.")
        self._sequences = torch.tensor(tokens).unfold(0, length + 1, length)
        self._batch_size = batch_size
        self._position = 0
        self._epoch = -1
        self._order = torch.empty(0)

    def get_next_batch(self, rank: int, world_size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Advances by one batch, and returns this rank's share of its inputs and targets."""
        if world_size > self._batch_size:
            raise ValueError(f"{world_size} ranks cannot share a batch of {self._batch_size}.")
        share = range(self._position + rank, self._position + self._batch_size, world_size)
        self._position += self._batch_size
        sequences = torch.stack([self._get_sequence(position) for position in share])
        return sequences[:, :-1], sequences[:, 1:]

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = state["position"]

    def _get_sequence(self, position: int) -> torch.Tensor:
        epoch, index = divmod(position, len(self._sequences))
        if epoch != self._epoch:
            # The global generator would differ by rank, and a resume would draw from it again.
            generator = torch.Generator().manual_seed(epoch)
            self._order = torch.randperm(len(self._sequences), generator=generator)
            self._epoch = epoch
        return self._sequences[self._order[index]]
