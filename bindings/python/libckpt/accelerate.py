"""An `accelerate.Accelerator` whose `save_state` is atomic and runs in the background.

accelerator = libckpt.accelerate.Accelerator()
"""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import accelerate  # type: ignore[import-untyped]
import safetensors.torch

from libckpt._background import SnapshotLocation
from libckpt._core import storage
from libckpt._errors import InvalidError, VersionError
from libckpt._integration import directory, files, resume
from libckpt._integration.upstream_checkpoints import (
    check_accelerator_directory,
    select_accelerator_files,
)
from libckpt._restore import restore
from libckpt._rng import RNG
from libckpt._session import PathLike, logger, resolve_group

__all__ = ["Accelerator"]

_PREFIX = "checkpoint_"
_MIN_VERSION, _END_VERSION = (1, 16), (2, 0)
_PRIVATE_ATTRIBUTES = (
    "_models",
    "_optimizers",
    "_schedulers",
    "_dataloaders",
    "_custom_objects",
    "_save_model_state_pre_hook",
    "_load_model_state_pre_hook",
)

_UpstreamAccelerator: Any = accelerate.Accelerator


class Accelerator(_UpstreamAccelerator):  # type: ignore[misc]
    """A replacement for `accelerate.Accelerator`.

    Args:
        background: Whether `save_state` returns before the checkpoint is written.
        snapshot, compress: As for `libckpt.save_async`.
    """

    def __init__(
        self,
        *args: Any,
        background: bool = True,
        snapshot: SnapshotLocation = "host",
        compress: bool = False,
        **kwargs: Any,
    ) -> None:
        self._in_background = background
        self._last_intact_iteration = math.inf  # `load_state` has found any later ones corrupt.
        self._writer = directory.DirectoryWriter(compress, snapshot)
        super().__init__(*args, **kwargs)
        version = tuple(map(int, accelerate.__version__.split(".")[:2]))
        if not _MIN_VERSION <= version < _END_VERSION or not all(
            hasattr(self, name) for name in _PRIVATE_ATTRIBUTES
        ):
            raise VersionError(
                f"libckpt does not support accelerate {accelerate.__version__}. Install accelerate "
                f"{_MIN_VERSION[0]}.{_MIN_VERSION[1]}, or upgrade libckpt."
            )
        if (feature := self._find_unsupported_feature()) and self.is_main_process:
            logger.warning("with %s, checkpoints are saved and loaded without libckpt.", feature)

    def wait_for_checkpoint(self) -> None:
        """Returns when the last checkpoint is complete and durable, or raises its error."""
        directory.wait_for_directories()

    def end_training(self) -> None:
        """Waits for the last checkpoint before the process group is destroyed."""
        self.wait_for_checkpoint()
        super().end_training()

    def save_state(
        self, output_dir: PathLike | None = None, safe_serialization: bool = True, **options: Any
    ) -> Any:
        """As upstream, but returns once it has a snapshot. `output_dir` may be a URI."""
        if self._uses_upstream_checkpoints(output_dir):
            return super().save_state(output_dir, safe_serialization, **options)
        self.wait_for_checkpoint()
        configuration = self.project_configuration
        root = None
        if configuration.automatic_checkpoint_naming:
            root = os.path.join(self.project_dir, "checkpoints")
            output_dir = os.path.join(root, f"{_PREFIX}{self.save_iteration}")
        elif output_dir is None:
            raise InvalidError("save_state needs output_dir, or automatic_checkpoint_naming=True.")
        path = os.fspath(output_dir)
        # A hook decides which weights are saved, so they are written to files as upstream does.
        has_weight_files = bool(self._save_model_state_pre_hook) and not self.is_fsdp2

        def collect_files() -> directory.FileContents:
            is_protected = root and self.save_iteration <= self._last_intact_iteration
            if (
                is_protected
                and self.is_main_process
                and directory.is_complete(path, check_accelerator_directory)
            ):
                raise InvalidError(
                    f"the checkpoint {path!r} already exists. Call load_state() first, or set "
                    "project_configuration.iteration to an unused number."
                )
            return self._run_save_hooks(has_weight_files) if self._save_model_state_pre_hook else {}

        def remove_old_checkpoints() -> None:
            if root and configuration.total_limit is not None:
                paths = directory.list_numbered_directories(root, _PREFIX)
                directory.remove_oldest_directories(
                    paths, configuration.total_limit, [path], check_accelerator_directory
                )

        state = self._collect_state({} if has_weight_files else _name_items("model", self._models))
        group = resolve_group(None, local=False)
        self._writer.save_directory(
            path, group, state, collect_files, select_accelerator_files, remove_old_checkpoints
        )
        configuration.iteration += 1
        if not self._in_background:
            self.wait_for_checkpoint()
        return path if files.is_uri(path) else Path(path)

    def load_state(
        self,
        input_dir: PathLike | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """As upstream, but automatic naming skips incomplete and corrupt checkpoints.

        `options` are passed to `libckpt.restore`, for example `strict=False` or `per_rank="skip"`.
        """
        if self._uses_upstream_checkpoints(input_dir):
            super().load_state(input_dir, load_kwargs, **options)
            return
        self.wait_for_checkpoint()
        group = resolve_group(None, local=False)
        if input_dir is not None:
            path = storage.resolve_path(os.fspath(input_dir))
            checksums = directory.verify_directory(path, group, check_accelerator_directory)
            self._load_directory(path, checksums, load_kwargs, options)
            return
        if not self.project_configuration.automatic_checkpoint_naming:
            raise InvalidError("load_state needs input_dir, or automatic_checkpoint_naming=True.")

        def load_numbered_directory(path: str, checksums: dict[str, Any] | None) -> int:
            with resume.allow_fallback():
                self._load_directory(path, checksums, load_kwargs, dict(options))
            return int(path.rpartition(_PREFIX)[2])

        root = os.path.join(self.project_dir, "checkpoints")
        error = FileNotFoundError(f"{root!r} contains no complete checkpoint.")
        self._last_intact_iteration = iteration = resume.resume_latest(
            root, _PREFIX, group, check_accelerator_directory, load_numbered_directory, error
        )
        self.project_configuration.iteration = max(self.save_iteration, iteration + 1)

    def _load_directory(
        self,
        path: str,
        checksums: dict[str, Any] | None,
        load_kwargs: dict[str, Any] | None,
        options: dict[str, Any],
    ) -> None:
        """`checksums` is None for a directory that upstream wrote."""
        file_names = list(checksums["files"]) if checksums else files.list_files(path)
        with files.make_local(path, file_names) as local_path:
            if checksums is None:
                super().load_state(local_path, load_kwargs, **options)
                return
            models = [] if self.is_fsdp2 else list(self._models)
            for hook in self._load_model_state_pre_hook.values():
                hook(models, local_path)
            options.pop("map_location", None)  # Each tensor is restored on its current device.
            named_models = _name_items("model", self._models if self.is_fsdp2 else models)
            for name in list(named_models):
                if f"{name}.safetensors" in file_names:
                    safetensors.torch.load_model(
                        named_models.pop(name),
                        os.path.join(local_path, f"{name}.safetensors"),
                        strict=options.get("strict", True),
                    )
        state = self._collect_state(named_models)
        restore(state, f"{path}/{directory.STATE_NAME}", **options)
        self.step = state["step"]

    def _find_unsupported_feature(self) -> str | None:
        distributed_type = accelerate.DistributedType
        features = {
            "DeepSpeed": self.distributed_type == distributed_type.DEEPSPEED,
            "Megatron-LM": self.distributed_type == distributed_type.MEGATRON_LM,
            "XLA": self.distributed_type == distributed_type.XLA,
            "FSDP version 1": self.distributed_type == distributed_type.FSDP and not self.is_fsdp2,
            "save_on_each_node": self.project_configuration.save_on_each_node,
        }
        return next((feature for feature, is_used in features.items() if is_used), None)

    def _uses_upstream_checkpoints(self, path: PathLike | None) -> bool:
        feature = self._find_unsupported_feature()
        if feature and files.is_uri(path or self.project_dir):
            raise InvalidError(f"a checkpoint cannot be a URI with {feature}. Pass a local path.")
        return feature is not None

    def _collect_state(self, models: dict[str, Any]) -> dict[str, Any]:
        schedulers = [getattr(wrapper, "scheduler", wrapper) for wrapper in self._schedulers]
        loaders = [d for d in self._dataloaders if getattr(d, "use_stateful_dataloader", False)]
        return {
            **models,
            **_name_items("optim", self._optimizers),
            **_name_items("sched", schedulers),
            **_name_items("scaler", [] if self.scaler is None else [self.scaler]),
            **_name_items("dataloader", loaders),
            "custom": list(self._custom_objects),
            "rng": RNG(),
            "step": self.step,
        }

    def _run_save_hooks(self, has_weight_files: bool) -> dict[str, bytes]:
        """Returns the files that the hooks write, and the weights that they leave in their list."""
        models = self._models if has_weight_files else []
        weights = [self.get_state_dict(model, unwrap=False) for model in models]
        with tempfile.TemporaryDirectory(prefix="libckpt-") as local_path:
            for hook in self._save_model_state_pre_hook.values():
                hook(self._models, weights, local_path)
            for name, state_dict in _name_items("model", weights).items():
                file = os.path.join(local_path, f"{name}.safetensors")
                accelerate.utils.save(state_dict, file, safe_serialization=True)
            return files.read_files(local_path)


def _name_items(name: str, items: Iterable[Any]) -> dict[str, Any]:
    """Numbers the items as upstream numbers its files: "model", "model_1", "model_2"."""
    return {f"{name}_{index}" if index else name: item for index, item in enumerate(items)}
