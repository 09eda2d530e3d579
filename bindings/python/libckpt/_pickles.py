"""Pickling of objects that have no node type, and unpickling restricted to an allow list."""

import enum
import io
import pickle
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import _weights_only_unpickler as torch_globals
from torch.utils.data import DataLoader

from libckpt._errors import InvalidError
from libckpt._layouts import is_dtensor
from libckpt._markers import BoundMethod
from libckpt._references import is_method_of_in_place_object
from libckpt._tensors import is_dense
from libckpt._values import FACTORIES, NAMESPACES, get_record_tag, is_tensor_like
from libckpt._wrappers import reject_unsupported_class

# Types that the tree stores natively, and that are therefore always allowed.
_CONTAINERS = (*FACTORIES[1:], *NAMESPACES, OrderedDict, Counter, defaultdict, deque)
_PICKLED_AS_DATA = (int, set, frozenset)
# Runs torch.load, without restrictions, on bytes from the file.
_FORBIDDEN_GLOBAL = "torch.storage._load_from_bytes"

PersistentValues = list[Any] | dict[str, Any]


def get_qualified_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


class _Pickler(pickle.Pickler):
    """Stores tensors and other values that have a node type as persistent ids."""

    def __init__(self, file: io.BytesIO, used: list[Any]) -> None:
        super().__init__(file, protocol=4)
        self.persistent_values: list[Any] = []
        self._indices: dict[int, int] = {}
        self._used = used

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if isinstance(value, torch.TypedStorage):
            return "typed_storage", self._add_persistent_value(
                value, lambda: (_view_bytes(value._untyped_storage), value.dtype)
            )
        if isinstance(value, torch.UntypedStorage):
            return "storage", self._add_persistent_value(value, lambda: _view_bytes(value))
        if (
            (type(value) in (torch.Tensor, torch.nn.Parameter) and is_dense(value))
            or is_dtensor(value)
            or is_tensor_like(value)
            or (type(value) not in _PICKLED_AS_DATA and get_record_tag(value))
        ):
            return "value", self._add_persistent_value(value, lambda: value)
        return None

    def _add_persistent_value(self, value: object, encode: Callable[[], object]) -> int:
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.persistent_values)
            self._used.append(value)  # Keeps its id from being reused.
            self.persistent_values.append(encode())
        return self._indices[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):  # Some Python versions would pickle a getattr call.
            return type(value), (value.value,)
        if is_method_of_in_place_object(value):
            return BoundMethod, (get_qualified_name(type(value.__self__)), value.__name__)
        if type(value) is BoundMethod:
            return BoundMethod, (value.owner_type, value.name)
        if isinstance(value, DataLoader):
            reject_unsupported_class(type(value))
        if callable(value):
            self._used.append(value)
        return NotImplemented


def _view_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def dump(value: object, used: list[Any]) -> list[Any]:
    """Returns [class name, pickle, persistent values]. Appends the pickled callables to `used`."""
    file = io.BytesIO()
    pickler = _Pickler(file, used)
    try:
        pickler.dump(value)
    except InvalidError:
        raise
    except Exception as error:
        raise InvalidError(
            f"this {get_qualified_name(type(value))} cannot be pickled ({error}). Leave it out, or "
            "give its class state_dict() and load_state_dict()."
        ) from error
    return [get_qualified_name(type(value)), file.getvalue(), pickler.persistent_values]


class NotAllowedError(Exception):
    """Its argument is the name of the class or function."""


def list_allowed_classes(allow: Any) -> list[Any]:
    """Returns `allow=` as a list. It may be one class or function, or an iterable of them."""
    is_iterable = isinstance(allow, Iterable) and not isinstance(allow, type | str)
    items = list(allow) if is_iterable else [allow]
    for item in items:
        if not hasattr(item, "__qualname__"):
            raise InvalidError(f"allow= holds {item!r}. List classes or functions themselves.")
    return items


class AllowList:
    """The classes and functions that a pickle may name."""

    def __init__(
        self, allow: Iterable[Any], list_target_classes: Callable[[], Iterable[Any]] = list
    ) -> None:
        self._given = {get_qualified_name(item): item for item in list_allowed_classes(allow)}
        self._list_target_classes = list_target_classes
        self.bound_methods: list[BoundMethod] = []
        """The `BoundMethod`s that have been unpickled so far."""

    def _create_bound_method(self, owner_type: str, name: str) -> BoundMethod:
        self.bound_methods.append(BoundMethod(owner_type, name))
        return self.bound_methods[-1]

    @cached_property
    def _static_classes(self) -> dict[str, Any]:
        return {
            **torch_globals._get_allowed_globals(),
            **torch_globals._get_user_allowed_globals(),
            **{get_qualified_name(cls): cls for cls in _CONTAINERS},
            **self._given,
        }

    @cached_property
    def _target_classes(self) -> dict[str, Any]:
        # Built-ins are excluded: a pickled bound method names getattr, which can reach any object.
        return {
            get_qualified_name(item): item
            for item in self._list_target_classes()
            if isinstance(item, type)
            or (
                callable(item)
                and getattr(item, "__module__", None) not in (None, "builtins")
                and hasattr(item, "__qualname__")
            )
        }

    def find(self, name: str) -> Any:
        if name == _FORBIDDEN_GLOBAL:
            raise NotAllowedError(name)
        if name == get_qualified_name(BoundMethod):
            return self._create_bound_method
        if name in self._static_classes:
            return self._static_classes[name]
        return (
            self._target_classes[name]
            if name in self._target_classes
            else self._find_unlisted(name)
        )

    def _find_unlisted(self, name: str) -> Any:
        raise NotAllowedError(name)


class _Unpickler(pickle._Unpickler):
    """The pure-Python unpickler, because its BUILD step can be restricted."""

    stack: list[Any]

    def __init__(
        self, data: bytes, persistent_values: PersistentValues, allowed: AllowList
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._persistent_values = persistent_values
        self._allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return self._get_attribute
        return self._allowed.find(f"{module}.{name}")

    def _get_attribute(self, owner: Any, name: str) -> Any:
        """Implements getattr, with which some Python versions pickle enum members."""
        if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
            return owner[name]
        return self._allowed.find("builtins.getattr")(owner, name)

    def get_extension(self, code: int) -> None:
        raise NotAllowedError(f"copyreg extension {code}")

    def persistent_load(self, reference: tuple[str, Any]) -> Any:
        kind, value = reference[0], self._persistent_values[reference[1]]
        if kind == "typed_storage":
            storage = value[0].untyped_storage()
            return torch.TypedStorage(wrap_storage=storage, dtype=value[1], _internal=True)
        return value.untyped_storage() if kind == "storage" else value

    def _load_build(self) -> None:
        if isinstance(
            self.stack[-2], type | types.FunctionType | types.MethodType | types.ModuleType
        ):
            raise pickle.UnpicklingError("the pickle tries to change a class or function")
        super().load_build()  # type: ignore[misc]

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {pickle.BUILD[0]: _load_build}


def load(data: bytes, persistent_values: PersistentValues, allowed: AllowList) -> Any:
    """Raises NotAllowedError before anything that is not allowed is imported or run."""
    try:
        return _Unpickler(data, persistent_values, allowed).load()
    finally:
        # PyTorch builds sparse tensors unchecked, and invalid indices would be out of bounds.
        with torch.sparse.check_sparse_tensor_invariants():
            torch._utils._validate_loaded_sparse_tensors()
