"""Encoding and decoding of the Python and NumPy values that have a node type.

The tags are part of the format.
"""

import argparse
import builtins
import copy
import os
import pathlib
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from libckpt._core import Kind, TaggedNode
from libckpt._errors import VersionError
from libckpt._tensors import parse_dtype

NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
FACTORIES = (None, bool, int, float, str, bytes, list, tuple, dict, set)
_LIGHTNING_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")


class Update(dict[Any, Any]):
    """The changes to a target container, by key or index."""

    attributes: Mapping[str, Any] = types.MappingProxyType({})
    """For a module: the `module_key` attributes that the core has added."""


def _array_from_bytes(descr: Any, shape: tuple[int, ...], data: bytes) -> Any:
    dtype = descr_to_dtype(descr)
    return np.frombuffer(data, dtype).reshape(shape).copy() if data else np.zeros(shape, dtype)


def _array_from_objects(shape: tuple[int, ...], items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _get_array_fields(array: Any) -> list[Any]:
    return [dtype_to_descr(array.dtype), array.shape, array.tobytes()]


# Maps each tag to (exact type, function that returns a value's fields, constructor).
_RECORDS: dict[str, tuple[type | None, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "int": (int, lambda v: [hex(v)], lambda text: int(text, 16)),
    "complex": (complex, lambda v: [v.real, v.imag], complex),
    "bytearray": (bytearray, lambda v: [bytes(v)], lambda data: bytearray(memoryview(data))),
    "set": (set, list, lambda *items: set(items)),
    "frozenset": (frozenset, list, lambda *items: frozenset(items)),
    "range": (range, lambda v: [v.start, v.stop, v.step], range),
    "slice": (slice, lambda v: [v.start, v.stop, v.step], slice),
    "path": (type(pathlib.Path()), lambda v: [os.fspath(v)], pathlib.Path),
    "posix_path": (pathlib.PurePosixPath, lambda v: [str(v)], pathlib.PurePosixPath),
    "windows_path": (pathlib.PureWindowsPath, lambda v: [str(v)], pathlib.PureWindowsPath),
    "torch.dtype": (torch.dtype, lambda v: [str(v).removeprefix("torch.")], parse_dtype),
    "torch.device": (torch.device, lambda v: [str(v)], torch.device),
    "torch.Size": (torch.Size, list, lambda *extents: torch.Size(extents)),
    "numpy.dtype": (None, lambda v: ["T" if v.kind == "T" else dtype_to_descr(v)], descr_to_dtype),
    "numpy.strings": (
        None,
        lambda v: [v.shape, list(v.flat)],
        lambda shape, items: np.array(items, "T").reshape(shape),
    ),
    "numpy.array": (None, _get_array_fields, _array_from_bytes),
    "numpy.objects": (None, lambda v: [v.shape, list(v.flat)], _array_from_objects),
    "numpy.scalar": (
        None,
        lambda v: _get_array_fields(np.asarray(v)),
        lambda *p: _array_from_bytes(*p)[()],
    ),
}
_RECORD_TAGS = {cls: tag for tag, (cls, _, _) in _RECORDS.items() if cls}

_DICTS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "Namespace": lambda entries: argparse.Namespace(**entries),
    "SimpleNamespace": lambda entries: types.SimpleNamespace(**entries),
    "update": Update,
}


def make_attribute_key(name: str) -> TaggedNode:
    """Returns a dict key under which an attribute of the dict itself is stored."""
    return TaggedNode(Kind.ATTRIBUTE, name)


def map_items(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to the items of a built-in container. Returns other values as is."""
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    if type(value) in (dict, OrderedDict, defaultdict):
        result = copy.copy(value)
        result.update((key, function(item)) for key, item in value.items())
        return result
    return value


def is_tensor_like(value: Any) -> bool:
    """Whether `value` is a NumPy array that can be stored as a tensor."""
    return (
        type(value) in (np.ndarray, np.memmap)
        and value.dtype.char in "?bBhHiIlLqQefdFD"
        and value.dtype.isnative
    )


def get_record_tag(value: Any) -> str | None:
    if type(value) is np.ndarray and value.dtype == object:
        return "numpy.objects"
    if type(value) is np.ndarray and value.dtype.kind == "T" and value.dtype == np.dtype("T"):
        return "numpy.strings"
    if type(value) is np.ndarray or isinstance(value, np.generic):
        tag = "numpy.array" if type(value) is np.ndarray else "numpy.scalar"
        return None if value.dtype.hasobject else tag
    if isinstance(value, np.dtype):
        return "numpy.dtype" if value.kind != "T" or value == np.dtype("T") else None
    return _RECORD_TAGS.get(type(value))


def encode_container(value: Any) -> TaggedNode | None:
    cls = type(value)
    if cls in (OrderedDict, Counter):
        entries = dict(value)
        if (metadata := getattr(value, "_metadata", None)) is not None:
            entries[make_attribute_key("_metadata")] = metadata
        return TaggedNode(Kind.DICT, cls.__name__, entries)
    if cls in NAMESPACES:
        return TaggedNode(Kind.DICT, cls.__name__, vars(value))
    if cls is defaultdict and value.default_factory in FACTORIES:
        factory = getattr(value.default_factory, "__name__", "None")
        return TaggedNode(Kind.DICT, f"defaultdict:{factory}", dict(value))
    if cls is deque:
        return TaggedNode(Kind.LIST, f"deque:{value.maxlen}", list(value))
    return None


def encode_record(value: Any) -> TaggedNode | None:
    tag = get_record_tag(value)
    return None if tag is None else TaggedNode(Kind.RECORD, tag, _RECORDS[tag][1](value))


def _get_attribute_dict_class(module: str) -> Any:
    """Returns Lightning's `AttributeDict` if `module` has been imported, or else `dict`."""
    is_lightning_module = module.partition(".")[0] in _LIGHTNING_PACKAGES
    return getattr(sys.modules.get(module), "AttributeDict", dict) if is_lightning_module else dict


def decode_value(kind: Kind, tag: str, children: Any) -> Any:
    name, _, detail = tag.partition(":")
    if kind is Kind.RECORD and tag in _RECORDS:
        return _RECORDS[tag][2](*children)
    if kind is Kind.LIST and name == "deque":
        return deque(children, None if detail == "None" else int(detail))
    if kind is Kind.DICT and tag in _DICTS:
        entries, attributes = children
        result = _DICTS[tag](entries)
        if tag == "update":
            result.attributes = attributes
        elif "_metadata" in attributes:
            result._metadata = attributes["_metadata"]
        return result
    if kind is Kind.DICT and name == "defaultdict" and vars(builtins).get(detail, "") in FACTORIES:
        return defaultdict(vars(builtins)[detail], children[0])
    if kind is Kind.DICT and name == "AttributeDict":
        return _get_attribute_dict_class(detail)(children[0])
    raise VersionError(
        f"the checkpoint holds a value of the unknown type {tag!r}. Upgrade libckpt."
    )
