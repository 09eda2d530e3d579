"""Lightning's own sharded checkpoints, which its strategies load through DCP.

DCP unpickles the index and the non-tensor values without restriction, so they are checked first.
"""

import io
import os
import pathlib
import pickle
from collections.abc import Iterable
from typing import Any

import torch

from libckpt import _pickles
from libckpt._errors import MismatchError


def check_pickles(directory: str, allow: Iterable[Any]) -> None:
    """Raises if loading `directory` would use a class or function that is not allowed."""
    from torch.distributed.checkpoint import filesystem, metadata

    index_classes = [
        value
        for value in vars(metadata).values()
        if isinstance(value, type) and value.__module__ == metadata.__name__
    ]
    index_classes += [filesystem._StorageInfo, type(pathlib.Path())]
    name = ".metadata"
    try:
        data = pathlib.Path(directory, name).read_bytes()
        index = _pickles.load(data, [], _pickles.AllowList([*index_classes, *allow]))
        with torch.serialization.safe_globals(list(allow)):
            for item, location in index.storage_data.items():
                name = item.fqn
                if isinstance(index.state_dict_metadata.get(name), metadata.TensorStorageMetadata):
                    continue
                with open(os.path.join(directory, location.relative_path), "rb") as file:
                    file.seek(location.offset)
                    stream = io.BytesIO(file.read(location.length))
                torch.load(stream, map_location="cpu", weights_only=True)
    except (_pickles.NotAllowedError, pickle.UnpicklingError) as error:
        raise MismatchError(
            f"{name!r} in {directory!r} is a pickle that needs a class or function that is not "
            f"allowed. If you trust it, pass that in the strategy's allow=[...]. Cause: {error}"
        ) from None
