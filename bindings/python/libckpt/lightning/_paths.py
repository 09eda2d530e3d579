"""Lightning's checkpoint paths, which may be URLs."""

import os
import tempfile
from functools import cache
from typing import Any

import torch

from libckpt import _core
from libckpt._errors import InvalidError
from libckpt._session import PathLike, validate_path

_MANIFEST = "/manifest.libckpt"


def get_storage_path(path: PathLike) -> str | None:
    """Returns the absolute local path or the s3:// URI, or None for any other URL."""
    text = validate_path(path).removeprefix("file://")
    if text.startswith("s3:/"):  # pathlib removes the second slash.
        return "s3://" + text.removeprefix("s3:").lstrip("/").removesuffix(_MANIFEST)
    return None if "://" in text else os.path.abspath(os.path.expanduser(text))


def validate_save_path(path: PathLike) -> str:
    if (storage_path := get_storage_path(path)) is None:
        raise InvalidError(
            f"cannot save to {os.fspath(path)!r}: libckpt writes to mounted file systems and "
            "s3:// only. Pass a directory that all ranks share."
        )
    return storage_path


@cache
def patch_last_checkpoint_search(callback_class: Any) -> None:
    """Makes `ckpt_path="last"` work for a ModelCheckpoint with an s3:// directory.

    Lightning lists the paths without their scheme and then looks for them on the local disk, so it
    would start from step 0. It does so before it calls any hook of the strategy.
    """
    find_paths = callback_class._find_last_checkpoints

    def find_last_checkpoints(callback: Any, trainer: Any) -> Any:
        if not str(callback.dirpath).startswith("s3://"):
            return find_paths(callback, trainer)
        callback._fs.invalidate_cache()  # s3fs caches listings, and does not see libckpt's writes.
        uris = {f"s3://{path}" for path in find_paths(callback, trainer)}
        # Lightning compares modification times, which only objects have.
        return {uri + _MANIFEST if callback._fs.isdir(uri) else uri for uri in uris}

    callback_class._find_last_checkpoints = find_last_checkpoints


def is_upstream_directory(path: str) -> bool:
    """Whether the path holds a distributed checkpoint that Lightning wrote."""
    return all(os.path.isfile(os.path.join(path, name)) for name in ("meta.pt", ".metadata"))


def open_url(url: str) -> _core.Source:
    """Downloads `url` to a temporary file and opens it. The file is unlinked on return."""
    import fsspec  # type: ignore[import-untyped]  # Lightning depends on it.

    with tempfile.TemporaryDirectory(prefix="libckpt-download-") as directory:
        copy = os.path.join(directory, "checkpoint")
        if url.startswith(("http://", "https://")):
            torch.hub.download_url_to_file(url, copy, progress=False)
        else:
            file_system, path = fsspec.core.url_to_fs(url)
            if file_system.isdir(path):
                raise InvalidError(
                    f"{url!r} is a directory, and only a file can be resumed from a URL. Copy it "
                    "to a file system that all ranks share."
                )
            file_system.get_file(path, copy)
        return _core.open(copy)
