"""Support for `lightning.pytorch` and `pytorch_lightning`, which have separate base classes."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from typing import Any, ClassVar

# Maps each package to the Fabric package that defines its plugins.
FABRIC = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def get_package(cls: type) -> str | None:
    """Returns the Lightning package that `cls` derives from, or None."""
    for base in cls.__mro__:
        for package, fabric in FABRIC.items():
            if base.__module__.startswith((f"{package}.", f"{fabric}.")):
                return package
    return None


def import_from(package: str, name: str) -> Any:
    """Imports and returns `name`, such as "callbacks.ModelCheckpoint", from `package`."""
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"{package}.{module}".rstrip(".")), attribute)


def _list_imported_packages() -> list[str]:
    return [package for package in FABRIC if hasattr(sys.modules.get(package), "Trainer")]


def _list_candidate_packages() -> list[str]:
    packages = _list_imported_packages() or [
        p for p in FABRIC if importlib.util.find_spec(p.split(".")[0])
    ]
    if not packages:
        raise ImportError("Lightning is not installed. Run: pip install 'libckpt[lightning]'")
    return packages


class LightningPackageMixin:
    """Selects a strategy's Lightning base class at run time, to match the Trainer's package.

    An instance has a generated class that derives from the declared class and from the base class
    in one package. It is registered as a virtual subclass in the other package too, and its class
    is replaced if a Trainer of that package uses it.
    """

    _parent: ClassVar[str] = ""
    _package: ClassVar[str] = ""
    _declared: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls._parent and not cls._package:
            cls._declared = cls
            for (
                package
            ) in _list_imported_packages():  # LightningCLI checks the class, before any instance.
                cls._get_parent_class(package).register(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        packages = _list_candidate_packages()
        for package in packages:
            cls._get_parent_class(package).register(cls._declared)
        hints = (get_package(type(value)) for value in (*args, *kwargs.values()))
        return _create_instance(cls._declared, next(filter(None, hints), packages[0]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_instance, (self._declared, self._package), self.__getstate__()

    @classmethod
    def _get_parent_class(cls, package: str) -> Any:
        return import_from(package, f"strategies.{cls._parent}")

    def _import_lightning(self, name: str) -> Any:
        return import_from(self._package, name)

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """Selects the package. A Trainer sets this attribute before it uses the strategy."""
        self.__class__ = _get_derived_class(
            self._declared, get_package(type(accelerator)) or self._package
        )
        self._accelerator = accelerator


@functools.cache
def _get_derived_class(declared: Any, package: str) -> Any:
    parent = declared._get_parent_class(package)
    namespace = {
        "_package": package,
        "__module__": declared.__module__,
        "__doc__": declared.__doc__,
    }
    return type(parent)(declared.__name__, (declared, parent), namespace)


def _create_instance(declared: Any, package: str) -> Any:
    return object.__new__(_get_derived_class(declared, package))
