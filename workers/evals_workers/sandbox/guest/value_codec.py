"""Encoding of Python values as JSON, for a receiver that does not trust the sender.

Unlike unpickling, decoding constructs only the types listed here and mutates no existing object.
"""

import builtins
from collections import namedtuple
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

_SEQUENCE_TYPE_NAMES = {"list", "tuple", "set", "frozenset", "bytes", "bytearray", "deque"}
_MAPPING_TYPE_NAMES = {"dict", "OrderedDict", "Counter", "defaultdict"}
_STRING_ENCODED_TYPE_NAMES = {"complex", "Decimal", "Fraction", "date", "time", "datetime"}
_FIELDS_BY_TYPE_NAME = {
    "range": ("start", "stop", "step"),
    "timedelta": ("days", "seconds", "microseconds"),
}
_MODULES_BY_TYPE_NAME = {
    **dict.fromkeys([*_SEQUENCE_TYPE_NAMES, "dict", "complex", "range"], "builtins"),
    **dict.fromkeys(["int", "float", "str", "bool"], "builtins"),
    **dict.fromkeys(["deque", "OrderedDict", "Counter", "defaultdict"], "collections"),
    **dict.fromkeys(["date", "time", "datetime", "timedelta"], "datetime"),
    "Decimal": "decimal",
    "Fraction": "fractions",
}


def encode_value(value: Any, encode_reference: Callable[[Any], Any]) -> Any:
    """Return a JSON scalar or `[tag, *components]`.

    An object that cannot be copied is encoded by `encode_reference`.
    """
    type_name = type(value).__name__ if _is_allowlisted_type(type(value)) else ""
    if value is None or type_name in ("bool", "float", "str"):
        return value
    if type_name == "int":  # conversion to decimal is slow, and limited in length
        return value if value.bit_length() < 64 else [type_name, hex(value)]
    if type_name in _STRING_ENCODED_TYPE_NAMES:
        return [type_name, str(value)]
    tag, components = _split_value(type_name, value)
    if not tag:
        return encode_reference(value)
    return [tag, *(encode_value(component, encode_reference) for component in components)]


def decode_value(encoded: Any, resolve_reference: Callable[[str, Any], Any]) -> Any:
    """Invert `encode_value`. `resolve_reference` receives the tags of `encode_reference`."""
    if type(encoded) is not list:
        return encoded
    tag = encoded[0]
    components = [decode_value(component, resolve_reference) for component in encoded[1:]]
    if tag in _MODULES_BY_TYPE_NAME:
        return _build_allowlisted_value(tag, components)
    if tag == "scalar":
        return components[0]
    if tag == "type":
        return _resolve_type(components[0])
    if tag == "error type":
        return _get_exception_type(*components)
    if tag == "namedtuple":
        return namedtuple("Result", components[0], rename=True)(*components[1:])
    if tag == "ndarray":
        elements, dtype, shape = components
        return import_module("numpy").array(elements, dtype=dtype).reshape(shape)
    return resolve_reference(tag, components[0])


def _is_allowlisted_type(value_type: type) -> bool:
    return _MODULES_BY_TYPE_NAME.get(value_type.__name__) == value_type.__module__


def _resolve_type(type_name: str) -> Any:
    return getattr(import_module(_MODULES_BY_TYPE_NAME[type_name]), type_name)


def _split_value(type_name: str, value: Any) -> tuple[str, Any]:
    """Return the tag and the components of `value`, or an empty tag if it cannot be copied.

    `type_name` is empty unless the type of `value` is allowlisted.
    """
    if type_name in _MAPPING_TYPE_NAMES:
        return type_name, [component for pair in value.items() for component in pair]
    if type_name in _FIELDS_BY_TYPE_NAME:
        return type_name, [getattr(value, field) for field in _FIELDS_BY_TYPE_NAME[type_name]]
    if type_name:
        return type_name, value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", [value._fields, *value]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        if value.ndim:
            return "ndarray", [value.tolist(), value.dtype.str, value.shape]
        return "scalar", [value.tolist()]
    if isinstance(value, type) and issubclass(value, Exception):
        return "error type", [value.__module__ == "builtins", value.__name__, value.__base__]
    if isinstance(value, type) and _is_allowlisted_type(value):
        return "type", [value.__name__]
    return "", []


def _build_allowlisted_value(type_name: str, components: list[Any]) -> Any:
    value_type = _resolve_type(type_name)
    if type_name in _MAPPING_TYPE_NAMES:
        mapping = dict(zip(components[::2], components[1::2], strict=True))
        return mapping if type_name == "defaultdict" else value_type(mapping)
    if type_name in _SEQUENCE_TYPE_NAMES:
        return value_type(components)
    if type_name == "int":
        return int(components[0], 16)
    return getattr(value_type, "fromisoformat", value_type)(*components)


@cache
def _get_exception_type(is_builtin: bool, name: str, base: Any) -> type[Exception]:
    """Return the built-in exception `name`, or a substitute that is the same class every time."""
    builtin_type = getattr(builtins, name, None) if is_builtin else None
    if isinstance(builtin_type, type) and issubclass(builtin_type, Exception):
        return builtin_type
    if not (isinstance(base, type) and issubclass(base, Exception)):
        base = Exception
    return type(name, (base,), {})
