"""The table of module and optimizer wrappers, and the removal of their levels from names."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from libckpt._errors import InvalidError
from libckpt._layouts import get_class_if_imported

Result = TypeVar("Result")


def _cache_by_class(function: Callable[[type], Result]) -> Callable[[type], Result]:
    """Like `functools.cache`, with weak keys, because a parametrized class refers to its module."""
    results: WeakKeyDictionary[type, Result] = WeakKeyDictionary()

    @wraps(function)
    def get_result(cls: type) -> Result:
        try:
            return results[cls]
        except KeyError:
            return results.setdefault(cls, function(cls))

    return get_result


class Wrapper(NamedTuple):
    attribute: str
    """The attribute that contains the wrapped module or optimizer."""
    in_keys: bool = True
    """Whether `attribute` is a level of the keys in the wrapper's state dict."""


# By top-level package and class name, so that no package has to be imported.
_WRAPPERS = {
    ("torch", "DistributedDataParallel"): Wrapper("module"),
    ("torch", "DataParallel"): Wrapper("module"),
    ("torch", "OptimizedModule"): Wrapper("_orig_mod"),
    ("torch", "FullyShardedDataParallel"): Wrapper("_fsdp_wrapped_module"),
    ("torch", "ActivationWrapper"): Wrapper("_checkpoint_wrapped_module", in_keys=False),
    ("lightning", "_FabricModule"): Wrapper("_original_module", in_keys=False),
    ("lightning", "_FabricOptimizer"): Wrapper("_optimizer"),
    ("lightning", "LightningOptimizer"): Wrapper("_optimizer"),
    ("accelerate", "AcceleratedOptimizer"): Wrapper("optimizer"),
}
_PACKAGE_ALIASES = {"lightning_fabric": "lightning", "pytorch_lightning": "lightning"}
_CONTAINER_ATTRIBUTES = ("optimizers", "chained_optimizers")
_DEEPSPEED_MODULES = tuple(
    f"deepspeed.runtime.{name}" for name in ("engine", "zero.", "fp16.", "bf16_optimizer")
)


@_cache_by_class
def find_wrapper(cls: type) -> Wrapper | None:
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if wrapper := _WRAPPERS.get((_PACKAGE_ALIASES.get(package, package), base.__name__)):
            return wrapper
    return None


def is_optimizer(value: object) -> bool:
    """Returns false also for wrappers that derive from `Optimizer` but skip its constructor."""
    return isinstance(value, Optimizer) and "_optimizer_load_state_dict_pre_hooks" in vars(value)


def unwrap_optimizers(value: Any) -> list[Optimizer]:
    """Returns the optimizers that hold all of `value`'s state, or [] if it has state of its own."""
    if not isinstance(value, Optimizer):
        return []
    if wrapper := find_wrapper(type(value)):
        return unwrap_optimizers(getattr(value, wrapper.attribute))
    members = _list_contained_optimizers(value)
    if not members:
        return [value] if is_optimizer(value) and not _may_delegate(value) else []
    # torchtitan's state_dict() is not called, because it steps optimizers that have no state yet.
    if "model_parts" in vars(value) or is_flat_optimizer_state(value.state_dict()):
        return members
    return []


def is_zero_optimizer(optimizer: Optimizer) -> bool:
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    return isinstance(optimizer, get_class_if_imported(module, "ZeroRedundancyOptimizer"))


def _may_delegate(optimizer: Optimizer) -> bool:
    """Whether the state dict of `optimizer` may be that of another one which it holds."""
    if type(optimizer).state_dict is Optimizer.state_dict or is_zero_optimizer(optimizer):
        return False
    return any(isinstance(value, Optimizer) for value in vars(optimizer).values())


def _list_contained_optimizers(container: object) -> list[Optimizer]:
    for attribute in _CONTAINER_ATTRIBUTES:
        members = vars(container).get(attribute)
        members = list(members.values()) if isinstance(members, dict) else members
        if isinstance(members, list | tuple):
            return [optimizer for member in members for optimizer in unwrap_optimizers(member)]
    return []


def is_flat_optimizer_state(state: object) -> bool:
    """Whether `state` has the keys that DCP's `flatten_optimizer_state_dict` option gives."""
    return isinstance(state, dict) and all(
        isinstance(key, str) and key.startswith(("state.", "param_groups.")) for key in state
    )


@_cache_by_class
def reject_unsupported_class(cls: type) -> None:
    """Raises InvalidError for a class whose state cannot be resumed through its state dict."""
    if any(base.__module__.startswith(_DEEPSPEED_MODULES) for base in cls.__mro__):
        raise InvalidError(
            f"a {cls.__name__} keeps master weights and optimizer partitions outside its state "
            "dict. Use the DeepSpeed engine's save_checkpoint() and load_checkpoint(), or restore "
            "the model before deepspeed.initialize()."
        )
    if issubclass(cls, DataLoader) and not hasattr(cls, "load_state_dict"):
        raise InvalidError(
            f"a {cls.__name__} has no position to save, and pickling it would store its data set. "
            "Use torchdata's StatefulDataLoader, or save the number of batches consumed."
        )


class Submodule(NamedTuple):
    prefix: str
    """The prefix of its entries' names: "" or "a.b."."""
    key_prefix: str
    """The prefix of its keys in the root's state dict."""
    module: nn.Module


class WrapperNames:
    """Translates the keys of a module's state dict to names without wrapper levels.

    With `keep_key_levels`, the names keep the levels that the state dict's keys have.
    """

    def __init__(
        self, root: nn.Module, classes: set[type] | None = None, keep_key_levels: bool = False
    ) -> None:
        self._root = root
        self._keep_key_levels = keep_key_levels
        classes = set(map(type, root.modules())) if classes is None else classes
        self.wrappers = {cls: wrapper for cls in classes if (wrapper := find_wrapper(cls))}

    def _is_kept(self, wrapper: Wrapper | None) -> bool:
        return wrapper is None or (self._keep_key_levels and wrapper.in_keys)

    def unwrap_key(self, key: str) -> str:
        """Removes wrapper levels from `key`, which may be a submodule's path and may lack some."""
        if not self.wrappers:
            return key
        levels: list[str] = []
        module: nn.Module | None = self._root
        for level in key.split("."):
            wrapper = self.wrappers.get(type(module))
            while module is not None and wrapper is not None and wrapper.attribute != level:
                module = module._modules.get(wrapper.attribute)
                wrapper = self.wrappers.get(type(module))
            if self._is_kept(wrapper):
                levels.append(level)
            module = None if module is None else module._modules.get(level)
        return ".".join(levels)

    def list_submodules(self) -> list[Submodule]:
        """Lists submodules breadth-first, once per name. A wrapper precedes its wrapped module."""
        submodules = [Submodule("", "", self._root)]
        for prefix, key_prefix, parent in submodules:  # Grows as it is traversed.
            if not (children := parent._modules):
                continue
            wrapper = self.wrappers.get(type(parent))
            is_named, is_in_keys = self._is_kept(wrapper), wrapper is None or wrapper.in_keys
            submodules += [
                Submodule(
                    f"{prefix}{name}." if is_named else prefix,
                    f"{key_prefix}{name}." if is_in_keys else key_prefix,
                    child,
                )
                for name, child in children.items()
                if child is not None and (wrapper is None or name == wrapper.attribute)
            ]
        return submodules
