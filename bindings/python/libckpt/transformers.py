"""A `transformers.Trainer` that saves in the background and resumes only complete checkpoints.

trainer = libckpt.transformers.Trainer(model=model, args=args, train_dataset=dataset)

class SFTTrainer(libckpt.transformers.CheckpointMixin, trl.SFTTrainer): ...
"""

from __future__ import annotations

import copy
import inspect
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
import transformers
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from libckpt._background import SnapshotLocation
from libckpt._core import storage
from libckpt._errors import InvalidError, MismatchError, VersionError
from libckpt._integration import directory, files, resume, weights
from libckpt._integration.upstream_checkpoints import (
    TRAINER_STATE_NAME,
    check_trainer_directory,
    select_trainer_files,
)
from libckpt._layouts import get_class_if_imported, is_dtensor
from libckpt._load import load
from libckpt._restore import restore
from libckpt._rng import RNG
from libckpt._session import logger, open_session, resolve_group

__all__ = ["CheckpointMixin", "Trainer"]

_PREFIX = "checkpoint-"
_ADAPTER_NAME = "adapter_model.safetensors"
_MIN_VERSION, _END_VERSION = (5, 27), (6, 0)

# The private methods of transformers.Trainer that are overridden or called, and their parameters.
_HOOKS = {
    "_save_checkpoint": ["model", "trial"],
    "_get_output_dir": ["trial"],
    "_save": ["output_dir", "state_dict"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_scaler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_load_best_model": [],
    "_finalize_training": ["trial", "num_train_samples", "start_time"],
}

# Upstream callbacks whose `on_save` reads the checkpoint only if this attribute enables uploads.
_UPLOAD_ATTRIBUTES = {
    "WandbCallback": "_log_model",
    "MLflowCallback": "_log_artifacts",
    "ClearMLCallback": "_log_model",
    "DVCLiveCallback": "_log_model",
    "SwanLabCallback": "_log_model",
    "TrackioCallback": "_log_model",
}

_UpstreamTrainer: Any = transformers.Trainer
_MixinBase: Any = object


class CheckpointMixin(_MixinBase):  # type: ignore[misc]
    """Replaces the checkpointing of a `transformers.Trainer` subclass. List it first in the bases.

    Args:
        background: Whether training continues while a checkpoint is written.
        snapshot, compress: As for `libckpt.save_async`. They apply to the optimizer state.
        allow: As for `libckpt.restore`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _UpstreamTrainer in cls.__mro__[: cls.__mro__.index(CheckpointMixin)]:
            raise InvalidError(
                f"{cls.__name__} must list CheckpointMixin before a subclass of Trainer."
            )

    def __init__(
        self,
        *args: Any,
        background: bool = True,
        snapshot: SnapshotLocation = "host",
        compress: bool = False,
        allow: Any = (),
        **kwargs: Any,
    ) -> None:
        _check_upstream_release()
        self._in_background = background
        self._allow = list(allow)
        self._writer = directory.DirectoryWriter(compress, snapshot)
        self._weight_snapshot = weights.WeightSnapshot()
        self._output_uri: str | None = None
        self._capture_directory: str | None = None  # Set while upstream's save code runs.
        self._resumed: tuple[str, dict[str, Any]] | None = None  # The path and its checksums.
        self._saved_paths: list[str] = []
        super().__init__(
            *map(self._replace_output_uri, args),
            **{name: self._replace_output_uri(value) for name, value in kwargs.items()},
        )
        self._is_enabled = (feature := self._find_unsupported_feature()) is None
        if self._output_uri and (feature or self.args.push_to_hub):
            raise InvalidError(
                f"output_dir cannot be a URI with {feature or 'push_to_hub'}. Pass a local path."
            )
        if feature and self.is_world_process_zero():
            logger.warning("with %s, checkpoints are saved and loaded without libckpt.", feature)

    def wait_for_checkpoint(self) -> None:
        """Returns when the last checkpoint is complete and durable, or raises its error."""
        directory.wait_for_directories()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As upstream. `resume_from_checkpoint=True` skips incomplete and corrupt checkpoints."""
        if not self._is_enabled:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        self.wait_for_checkpoint()
        train_upstream = super().train
        try:
            return self._resume_training(
                resume_from_checkpoint, lambda path: train_upstream(path, *args, **kwargs)
            )
        except Exception:
            with suppress(Exception):  # A failed save has been logged.
                self.wait_for_checkpoint()
            raise
        finally:
            self._resumed, self._weight_snapshot = None, weights.WeightSnapshot()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As upstream, but `output_dir` may be a URI."""
        if self._capture_directory and _internal_call:
            return self._capture_model_files(str(output_dir))
        self.wait_for_checkpoint()
        uri = self._output_uri if output_dir is None else output_dir
        if uri is None or not files.is_uri(uri):
            super().save_model(output_dir, _internal_call)
            return
        with tempfile.TemporaryDirectory(prefix="libckpt-") as local_path:
            super().save_model(local_path, _internal_call)
            with open_session("upload", uri, None, None) as session:
                for name in files.list_files(local_path):
                    contents = {name: storage.read_file(f"{local_path}/{name}")}
                    directory.write_files(uri, contents, session)
                session.finish()

    # Configuration.

    def _replace_output_uri(self, argument: Any) -> Any:
        """Gives upstream a local `output_dir`, for the logs and model cards that it writes."""
        if isinstance(argument, transformers.TrainingArguments) and files.is_uri(
            argument.output_dir
        ):
            self._output_uri = storage.resolve_path(str(argument.output_dir))
            argument = copy.copy(argument)
            argument.output_dir = os.path.join("trainer_output", self._output_uri.split("://")[1])
        return argument

    def _find_unsupported_feature(self) -> str | None:
        is_fsdp1 = self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2
        features = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP version 1": is_fsdp1,
            "FSDP and a custom weight format": self.is_fsdp_enabled and self._has_custom_format(),
            "a model sharded by DistributedConfig": self.is_distributed_loading_by_transformers,
            "save_on_each_node": self.args.save_on_each_node,
            "XLA": is_torch_xla_available(),
            "SageMaker model parallelism": is_sagemaker_mp_enabled(),
        }
        return next((feature for feature, is_used in features.items() if is_used), None)

    def _get_unwrapped_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _has_custom_format(self) -> bool:
        """Whether only the model's or a subclass's own code can write and read the weights."""
        model, base_class = self._get_unwrapped_model(), transformers.PreTrainedModel
        subclasses = set(type(self).__mro__) - {CheckpointMixin, *_UpstreamTrainer.__mro__}
        if any({"_save", "save_model"} & vars(cls).keys() for cls in subclasses):
            return True
        return isinstance(model, base_class) and bool(
            type(model).save_pretrained is not base_class.save_pretrained
            or getattr(model, "hf_quantizer", None)
            or getattr(model, "_hf_peft_config_loaded", False)
            or "disk" in getattr(model, "hf_device_map", {}).values()
        )

    def _get_checkpoint_root(self, trial: Any) -> str:
        local_path = str(super()._get_output_dir(trial))
        if self._output_uri is None:
            return local_path
        return self._output_uri + local_path.removeprefix(self.args.output_dir)

    # The saved state.

    def _list_weights(self) -> dict[str, torch.Tensor]:
        """Returns the contents of model.safetensors, without the duplicates of tied tensors."""
        model = self._get_unwrapped_model()
        ignored_names = getattr(model, "_keys_to_ignore_on_save", None) or ()
        tensors = {
            weights.remove_wrapper_names(name): tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
            if name not in ignored_names
        }
        for name, source in (getattr(model, "all_tied_weights_keys", None) or {}).items():
            if name != source and name in tensors and tensors[name] is tensors.get(source):
                del tensors[name]
        return tensors

    def _list_extra_parameters(self) -> dict[str, torch.Tensor]:
        """Returns the trainable parameters that the weight files do not contain."""
        model = self._get_unwrapped_model()
        ignored_names = getattr(model, "_keys_to_ignore_on_save", None) or ()

        def is_extra(name: str) -> bool:
            if not _is_peft_model(model):
                return name in ignored_names
            is_adapter = any(f".{adapter}." in f"{name}." for adapter in model.peft_config)
            return not is_adapter or name.startswith("prompt_encoder.")

        return {
            weights.remove_wrapper_names(name): parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and is_extra(name)
        }

    def _collect_training_state(self) -> dict[str, Any]:
        state = {"optim": self.optimizer, "sched": self.lr_scheduler}
        if self.accelerator.scaler is not None:
            state["scaler"] = self.accelerator.scaler
        if parameters := self._list_extra_parameters():
            state["extra_parameters"] = parameters
        for callback in self.callback_handler.callbacks:
            if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict"):
                callbacks = state.setdefault("callbacks", {})
                callbacks.setdefault(type(callback).__name__, []).append(callback)
        return state

    # Saving.

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not self._is_enabled:
            super()._save_checkpoint(model, trial)
            return
        group = resolve_group(None, local=False)
        root = self._get_checkpoint_root(trial)
        path = os.path.join(root, f"{_PREFIX}{self.state.global_step}")
        state = (
            None if self.args.save_only_model else self._collect_training_state() | {"rng": RNG()}
        )
        self._saved_paths = [saved for saved in self._saved_paths if saved != path] + [path]
        protected_paths = [path]

        def collect_files() -> directory.FileContents:
            contents = self._capture_upstream_files(model, trial, path)
            protected_paths.append(self.state.best_model_checkpoint)
            if self._has_custom_format() or _is_peft_model(self._get_unwrapped_model()):
                return contents
            return {**contents, **self._weight_snapshot.copy_weights(self._list_weights(), group)}

        with weights.name_optimizer_parameters(self.optimizer, self._get_unwrapped_model()):
            self._writer.save_directory(
                path,
                group,
                state,
                collect_files,
                select_trainer_files,
                lambda: self._remove_old_checkpoints(root, protected_paths),
                overlap=True,
            )
        if self._must_wait_for_checkpoint():
            self.wait_for_checkpoint()
        if self.args.push_to_hub:
            self._push_from_checkpoint(path)

    def _capture_upstream_files(self, model: Any, trial: Any, path: str) -> dict[str, bytes]:
        """Runs the `_save_checkpoint` of the other bases in a temporary directory."""
        with tempfile.TemporaryDirectory(prefix="libckpt-") as capture_directory:
            self._capture_directory = capture_directory
            try:
                local_path = os.path.join(capture_directory, os.path.basename(path))
                os.mkdir(local_path)
                super()._save_checkpoint(model, trial)
            finally:
                self._capture_directory = None
            best_path = os.path.join(
                os.path.dirname(path), f"{_PREFIX}{self.state.best_global_step}"
            )
            if self.state.best_global_step and (
                best_path == path or storage.is_directory(best_path)
            ):
                self.state.best_model_checkpoint = best_path
                if self.args.should_save:
                    self.state.save_to_json(os.path.join(local_path, TRAINER_STATE_NAME))
            contents = files.read_files(local_path)
            shutil.rmtree(local_path)
            other_names = files.list_files(capture_directory)
            files.copy_files(capture_directory, other_names, self._get_output_dir(trial))
        return contents

    def _capture_model_files(self, output_directory: str) -> None:
        model = self._get_unwrapped_model()
        if self._has_custom_format():
            super().save_model(output_directory, True)
        elif not _is_peft_model(model):
            self._save(output_directory, state_dict={})  # The configuration and the tokenizer.
            files.remove_files(output_directory, _list_weight_files(output_directory))
        elif self.args.should_save:
            self._save(output_directory)
        elif any(map(is_dtensor, model.parameters())):  # PEFT gathers the adapter on all ranks.
            with tempfile.TemporaryDirectory(prefix="libckpt-") as unused_directory:
                model.save_pretrained(unused_directory, is_main_process=False)

    def _get_output_dir(self, trial: Any) -> str:
        return self._capture_directory or str(super()._get_output_dir(trial))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._capture_directory:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._capture_directory:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._capture_directory:
            super()._save_rng_state(output_dir)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._capture_directory:
            super()._push_from_checkpoint(checkpoint_folder)

    def _must_wait_for_checkpoint(self) -> bool:
        """Whether code may read the checkpoint, or the process may exit, right after the save."""
        return bool(
            not self._in_background
            or not self.is_in_train
            or self.control.should_training_stop
            or self.args.push_to_hub
            or type(self)._save_checkpoint is not CheckpointMixin._save_checkpoint
            or any(map(_reads_checkpoint, self.callback_handler.callbacks))
        )

    def _remove_old_checkpoints(self, root: str, protected_paths: list[str]) -> None:
        if (limit := self.args.save_total_limit or 0) <= 0:
            return
        # Upstream deletes by modification time, so an earlier run's higher steps are deleted first.
        save_order = {path: index for index, path in enumerate(self._saved_paths)}
        paths = directory.list_numbered_directories(root, _PREFIX)
        paths.sort(key=lambda path: save_order.get(path, -1))
        protected = {storage.resolve_path(path) for path in protected_paths if path}
        directory.remove_oldest_directories(
            paths,
            limit,
            [path for path in paths if storage.resolve_path(path) in protected],
            check_trainer_directory,
        )

    def _finalize_training(self, trial: Any, num_train_samples: Any, start_time: Any) -> Any:
        self.wait_for_checkpoint()
        best_path = self.state.best_model_checkpoint
        # As upstream, which cannot do it atomically or in object storage.
        is_limited = self._is_enabled and self.args.save_total_limit == 1
        if is_limited and self.args.should_save and best_path:
            self._remove_old_checkpoints(self._get_checkpoint_root(trial), [best_path])
        return super()._finalize_training(trial, num_train_samples, start_time)

    # Loading.

    def _resume_training(self, checkpoint: Any, train: Callable[[str | None], Any]) -> Any:
        """Verifies the checkpoint, sets `_resumed`, and calls `train` with a local path."""
        if checkpoint is None or checkpoint is False:
            return train(None)

        def train_from(path: str, checksums: dict[str, Any] | None) -> Any:
            self._resumed = (path, checksums) if checksums else None
            with self._make_files_local(path, checksums) as local_path:
                return train(local_path)

        group = resolve_group(None, local=False)
        if checkpoint is not True:
            path = os.fspath(checkpoint)
            checksums = directory.verify_directory(path, group, check_trainer_directory)
            return train_from(path, checksums)
        root = self._output_uri or self.args.output_dir
        error = ValueError(f"No valid checkpoint found in output directory ({root})")
        return resume.resume_latest(
            root, _PREFIX, group, check_trainer_directory, train_from, error
        )

    def _make_files_local(
        self, path: str, checksums: dict[str, Any] | None
    ) -> AbstractContextManager[str]:
        """Provides a local directory with the files of `path` that upstream's code reads."""
        names = list(checksums["files"]) if checksums else files.list_files(path)
        if checksums and not self._has_custom_format():
            names = [name for name in names if not name.endswith(".safetensors")]
        return files.make_local(path, names)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self._resumed is None or self._has_custom_format():
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._restore_weights(*self._resumed)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._resumed:
            path, checksums = self._resumed
            # Upstream forgets a best checkpoint that is not a local directory.
            trainer_state = json.loads(storage.read_file(f"{path}/{TRAINER_STATE_NAME}"))
            best_path = trainer_state.get("best_model_checkpoint")
            if files.is_uri(best_path) and storage.is_directory(best_path):
                self.state.best_model_checkpoint = best_path
            if checksums["has_training_state"]:
                model = self._get_unwrapped_model()
                with (
                    resume.allow_fallback(),
                    weights.name_optimizer_parameters(self.optimizer, model),
                ):
                    self._restore_state(self._collect_training_state(), path)
            elif self.is_world_process_zero():
                logger.warning("%r has no optimizer state, because of save_only_model.", path)
        super()._load_optimizer_and_scheduler(checkpoint)  # Other bases may read their own files.

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resumed is None:
            super()._load_rng_state(checkpoint)
        elif self._resumed[1]["has_training_state"]:
            with resume.allow_fallback():
                self._restore_state({"rng": RNG()}, self._resumed[0])

    def _load_best_model(self) -> None:
        path, checksums = self.state.best_model_checkpoint, None
        if self._is_enabled:
            self.wait_for_checkpoint()
            group = resolve_group(None, local=False)
            checksums = directory.verify_directory(path, group, check_trainer_directory)
        if checksums is None:
            super()._load_best_model()
            return
        if self._has_custom_format():
            with self._make_files_local(path, checksums) as local_path:
                self.state.best_model_checkpoint = local_path
                try:
                    super()._load_best_model()
                finally:
                    self.state.best_model_checkpoint = path
        else:
            self._restore_weights(path, checksums)
        if checksums["has_training_state"] and (parameters := self._list_extra_parameters()):
            self._restore_state({"extra_parameters": parameters}, path)

    def _restore_state(self, state: dict[str, Any], path: str) -> None:
        restore(state, f"{path}/{directory.STATE_NAME}", allow=self._allow)

    def _restore_weights(self, path: str, checksums: dict[str, Any]) -> None:
        model = self._get_unwrapped_model()
        if _is_peft_model(model):
            return self._restore_adapters(model, path)
        name = weights.INDEX_NAME
        tensors = self._list_weights()
        restore(tensors, f"{path}/{name if name in checksums['files'] else weights.WEIGHTS_NAME}")
        # A state dict hook may have returned a copy, which only the model can load.
        model_tensors = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        if copies := {k: v for k, v in tensors.items() if id(v) not in model_tensors}:
            model.load_state_dict(copies, strict=False)

    def _restore_adapters(self, model: Any, path: str) -> None:
        from peft import set_peft_model_state_dict  # type: ignore[import-not-found,unused-ignore]

        extra_names = self._list_extra_parameters().keys()
        for adapter in model.peft_config:
            file = os.path.join(path, "" if adapter == "default" else adapter, _ADAPTER_NAME)
            result: Any = set_peft_model_state_dict(model, load(file, device_map="cpu"), adapter)
            expected_names = {
                name
                for name, parameter in model.named_parameters()
                if parameter.requires_grad and f".{adapter}." in f"{name}."
            } - extra_names
            missing_names = sorted(expected_names.intersection(result.missing_keys))
            if missing_names or result.unexpected_keys:
                raise MismatchError(
                    f"{file!r} does not match the adapter {adapter!r}: missing "
                    f"{missing_names[:3]}, unexpected {result.unexpected_keys[:3]}. Use the PEFT "
                    "configuration that it was saved with."
                )


class Trainer(CheckpointMixin, _UpstreamTrainer):  # type: ignore[misc]
    """A replacement for `transformers.Trainer`. See `CheckpointMixin` for the added arguments."""


def _is_peft_model(model: Any) -> bool:
    """Accelerate's `is_peft_model` parses package metadata, which takes milliseconds per call."""
    return isinstance(model, get_class_if_imported("peft.peft_model", "PeftModel"))


def _list_weight_files(path: str) -> list[str]:
    return [name for name in files.list_names(path) if name.endswith(".safetensors")]


def _reads_checkpoint(callback: Any) -> bool:
    if hasattr(callback, "reads_checkpoint"):
        return bool(callback.reads_checkpoint)
    on_save = getattr(callback.on_save, "__func__", callback.on_save)
    class_name = getattr(on_save, "__qualname__", "").partition(".")[0]
    if class_name in _UPLOAD_ATTRIBUTES:
        setting = getattr(callback, _UPLOAD_ATTRIBUTES[class_name], None)
        return bool(getattr(setting, "is_enabled", setting))
    return on_save is not transformers.TrainerCallback.on_save


def _check_upstream_release() -> None:
    """Raises an error unless upstream still calls each of `_HOOKS`, with the same parameters."""
    methods = {
        name: inspect.unwrap(method)
        for name, method in inspect.getmembers(_UpstreamTrainer, inspect.isfunction)
    }
    called_names = {name for method in methods.values() for name in method.__code__.co_names}
    changed_hooks = [
        name
        for name, parameters in _HOOKS.items()
        if name not in methods.keys() & called_names
        or list(inspect.signature(methods[name]).parameters)[1:] != parameters
    ]
    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    if changed_hooks or not _MIN_VERSION <= version < _END_VERSION:
        reason = f", in which Trainer.{changed_hooks[0]} has changed" if changed_hooks else ""
        raise VersionError(
            f"libckpt does not support transformers {transformers.__version__}{reason}. Install "
            f"transformers {_MIN_VERSION[0]}.{_MIN_VERSION[1]}, or upgrade libckpt."
        )
