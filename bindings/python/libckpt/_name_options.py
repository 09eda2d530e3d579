"""The validation of the options `select`, `include`, `exclude` and `rename`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from libckpt import _core
from libckpt._errors import InvalidError

Globs = str | Iterable[str]
Replacement = str | Callable[[re.Match[str]], str]
Renames = Mapping[str, str] | Mapping[re.Pattern[str], Replacement] | Mapping[Any, Replacement]


def parse_names(option: str, given: Any) -> list[str]:
    names: list[Any] = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not all(isinstance(name, str) for name in names):
        raise InvalidError(
            f'{option}= holds {given!r}. Pass names as strings, such as "model/head.bias".'
        )
    return names


def parse_include(include: Globs | None) -> list[str]:
    """Rejects an empty list, which the core would interpret as every name."""
    if include is None:
        return []
    if not (globs := parse_names("include", include)):
        raise InvalidError("include= is empty, so it selects nothing. Pass None for all names.")
    return globs


def make_name_filter(include: Globs | None, exclude: Globs) -> _core.NameFilter:
    return _core.NameFilter(parse_include(include), parse_names("exclude", exclude or ()))


def set_renames(options: _core.RestoreOptions, rename: object) -> None:
    """Adds the prefix rules and the regular expressions of `rename` to `options`."""
    if not isinstance(rename, Mapping):
        raise InvalidError(
            "rename= is not a dict. Pass a dict from saved to target prefixes, or from compiled "
            "regular expressions to replacements."
        )
    prefixes = {}
    for key, value in rename.items():
        if isinstance(key, re.Pattern):
            substitute = _make_substitute(key, value)
            options.add_regex_rename(key.pattern, substitute)
        else:
            prefixes[key] = value
    options.rename = list(
        zip(parse_names("rename", prefixes), parse_names("rename", prefixes.values()), strict=True)
    )


def _make_substitute(
    pattern: re.Pattern[str], replacement: Replacement
) -> Callable[[str], str | None]:
    def substitute(name: str) -> str | None:
        try:
            new_name, match_count = pattern.subn(replacement, name)
        except (re.error, IndexError, TypeError) as error:
            raise InvalidError(
                f"rename= cannot replace {pattern.pattern!r} with {replacement!r}: {error}."
            ) from error
        return new_name if match_count else None

    if not callable(replacement) or not isinstance(pattern.pattern, str):
        substitute("")  # Validates the replacement even if no name matches.
    return substitute
