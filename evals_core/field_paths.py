"""Evaluation of dotted paths into JSON values, such as `metadata.sources.0`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from evals_core.errors import format_suggestion
from evals_core.serialization import ABSENT
from evals_core.text import escape_control_characters, truncate_text

_BRACKET_INDEX_PATTERN = re.compile(r"\[([-\d:]+|\*)\](?=$|[.\[])")
_LIST_INDEX_PATTERN = re.compile(r"-?[0-9]{1,9}")
_SLICE_PATTERN = re.compile(f"({_LIST_INDEX_PATTERN.pattern})?:({_LIST_INDEX_PATTERN.pattern})?")


def resolve_field_path(value: Any, path: str, *, exact: bool = False) -> Any:
    """Return the member of `value` at `path`, or ABSENT if there is none.

    In a mapping, keys may contain dots and are tried in the order of `iter_matching_keys`. In a
    list, a step is an index (`0`, `-1`), a slice (`1:-1`) or `*` for all items. `a[0]` means `a.0`.

    With `exact`, and as a fallback without it, each step is a literal key or a non-negative
    decimal index, and only the last key may contain dots.
    """
    if not exact and (member := _search_path(value, path)) is not ABSENT:
        return member
    while path:
        if isinstance(value, dict) and path in value:
            return value[path]
        step, _, path = path.partition(".")
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step, ABSENT) if isinstance(value, dict) else ABSENT
    return value


def iter_matching_keys(mapping: Mapping[str, Any], path: str) -> Iterator[tuple[str, str]]:
    """Yield each key of `mapping` at which `path` can start, with the remainder of `path`.

    Exact matches come first, longest first. A key that matches only after `normalize_key` follows,
    provided that no other key has the same normal form.
    """
    splits = list_path_splits(path)
    for prefix, remainder in splits:
        if prefix in mapping:
            yield prefix, remainder
    for prefix, remainder in splits:
        if prefix not in mapping:
            normalized_prefix = normalize_key(prefix)
            matches = [key for key in mapping if normalize_key(key) == normalized_prefix]
            if len(matches) == 1:
                yield matches[0], remainder


def describe_missing_path(
    value: Any, path: str, prefix: str = "", describe_scalar: Callable[[Any], str] | None = None
) -> str:
    """Explain why `path` is absent from `value`. `prefix` is the resolved part, ending in a dot.

    `describe_scalar` completes the sentence about a scalar at which `path` cannot continue. By
    default, the value is not quoted.
    """
    segment, subpath = list_path_splits(path)[-1]
    if isinstance(value, dict):
        for key, subpath in iter_matching_keys(value, path):
            return describe_missing_path(value[key], subpath, f"{prefix}{key}.", describe_scalar)
        suggestion = format_suggestion(prefix + segment, [f"{prefix}{key}" for key in value])
        return truncate_text(escape_control_characters(suggestion), 300)
    parent = f'"{prefix[:-1]}"'
    if isinstance(value, list):
        for item in value if segment == "*" else [resolve_field_path(value, segment)]:
            if item is not ABSENT and resolve_field_path(item, subpath) is ABSENT:
                return describe_missing_path(item, subpath, f"{prefix}{segment}.", describe_scalar)
        return f"{parent} is a list of {len(value)}, whose first item is {prefix}0."
    description = describe_scalar(value) if describe_scalar else "not a mapping or a list"
    return f"{parent} is {description}."


def get_root_keys(paths: Iterable[str]) -> set[str]:
    """Return the normalized top-level keys at which `paths` can start."""
    return {normalize_key(key) for path in paths for key, _ in list_path_splits(path)}


@lru_cache(maxsize=4096)
def list_path_splits(path: str) -> tuple[tuple[str, str], ...]:
    """Return every split of `path` into a key and a remainder, longest key first."""
    dotted = _BRACKET_INDEX_PATTERN.sub(r".\1", path)
    dot_indexes = [index for index, character in enumerate(dotted) if character == "."]
    return (path, ""), *((dotted[:index], dotted[index + 1 :]) for index in reversed(dot_indexes))


@lru_cache(maxsize=4096)
def normalize_key(key: str) -> str:
    """Return `key` case-folded, without a byte order mark, and with underscores for whitespace."""
    return "_".join(key.replace("\ufeff", "").casefold().split())


def _search_path(value: Any, path: str) -> Any:
    """Return the first member that any reading of `path` reaches, by depth-first search."""
    if not path:
        return value
    if isinstance(value, dict):
        if path in value:
            return value[path]
        for key, remainder in iter_matching_keys(value, path):
            if (member := _search_path(value[key], remainder)) is not ABSENT:
                return member
    elif isinstance(value, list):
        step, remainder = list_path_splits(path)[-1]
        if _LIST_INDEX_PATTERN.fullmatch(step):
            if -len(value) <= int(step) < len(value):
                return _search_path(value[int(step)], remainder)
        elif match := _SLICE_PATTERN.fullmatch(":" if step == "*" else step):
            start, stop = (int(bound) if bound else None for bound in match.groups())
            members = [_search_path(item, remainder) for item in value[start:stop]]
            return ABSENT if ABSENT in members else members
    return ABSENT
