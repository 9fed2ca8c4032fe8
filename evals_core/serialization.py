"""JSON serialization: explicit dataclass keys, a lossless encoding and a canonical encoding.

A dataclass that is stored, sent or printed as JSON inherits `Serializable` and annotates every
field with a `Key`, so that no external format depends on a Python name:

    @dataclass(frozen=True)
    class Crash(Serializable):
        is_timeout: Annotated[bool, Key("timed_out")]

`encode_json` is lossless, and is used for storage and messages. It and pydantic validation use the
key as written. `canonical_json` is deterministic and never fails, and is used for reports. It uses
the key in camelCase. Renaming a field changes no format; changing a key does.
"""

import json
import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import Field, fields, is_dataclass
from datetime import date
from enum import Enum
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Final, NamedTuple, cast

import pydantic_core
from pydantic_core import CoreSchema, SchemaSerializer, core_schema

from evals_core.limits import MAX_NESTING_DEPTH, MAX_REPORT_STRING_CHARS
from evals_core.text import describe_error, escape_surrogates, truncate_text

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler


class Absent(Enum):
    """The type of ABSENT."""

    ABSENT = "absent"

    def __repr__(self) -> str:
        return "ABSENT"


ABSENT: Final = Absent.ABSENT
"""Marks a missing value, as distinct from None."""

JSON_SCALAR_TYPES: Final = frozenset({type(None), bool, int, float, str})
SCALAR_TYPES: Final = JSON_SCALAR_TYPES | {Absent}
_NESTING_MESSAGE = f"nested deeper than the limit of {MAX_NESTING_DEPTH} levels"

to_sorted_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode
"""Returns compact ASCII JSON with sorted keys. Digests are computed from this text."""


class Key(NamedTuple):
    """`Annotated` metadata: the key under which a field is serialized."""

    value: str


class Serializable:
    """The base of a dataclass that pydantic reads and writes by the `Key` of each field."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # pydantic_core.to_json delegates to this attribute, at any depth of the value.
        cls.__pydantic_serializer__ = _LazySerializer()  # type: ignore[attr-defined]

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema, keys = handler(source), get_keys(cast(type, cls))
        dataclass_schema: Any = handler.resolve_ref_schema(schema)
        for field in dataclass_schema["schema"]["fields"]:
            field["validation_alias"] = field["serialization_alias"] = keys[field["name"]]
        return schema


class _LazySerializer:
    """A descriptor that replaces itself with the class's serializer on first access."""

    def __get__(self, instance: object, owner: Any) -> SchemaSerializer:
        keys = get_keys(owner)
        field_schemas = [
            core_schema.dataclass_field(name, core_schema.any_schema(), serialization_alias=key)
            for name, key in keys.items()
        ]
        arguments_schema = core_schema.dataclass_args_schema(owner.__name__, field_schemas)
        serializer = SchemaSerializer(
            core_schema.dataclass_schema(owner, arguments_schema, list(keys)),
            {"ser_json_inf_nan": "constants", "serialize_by_alias": True},
        )
        owner.__pydantic_serializer__ = serializer
        return serializer


def get_declared_key(field: Field[Any]) -> str | None:
    """Return the value of the `Key` in the annotation of `field`, or None if it has none."""
    metadata = getattr(field.type, "__metadata__", ())
    return next((item.value for item in metadata if isinstance(item, Key)), None)


# Bounded, because user code can pass any number of dynamically created dataclasses.
@lru_cache(maxsize=1024)
def get_keys(dataclass_type: type) -> Mapping[str, str]:
    """Return the key for each field name, in field order. Without a `Key`, it is the name."""
    return {field.name: get_declared_key(field) or field.name for field in fields(dataclass_type)}


@cache
def _get_field_names(dataclass_type: type) -> dict[str, str]:
    return {key: name for name, key in get_keys(dataclass_type).items()}


def to_dict(instance: object) -> dict[str, Any]:
    """Return the field values of the dataclass `instance` by key, without converting them."""
    keys = get_keys(cast(type, type(instance)))
    return {key: getattr(instance, name) for name, key in keys.items()}


def from_dict[T: Serializable](dataclass_type: type[T], values: Mapping[str, Any]) -> T:
    """Construct `dataclass_type` from `values` by key, without validating or converting them.

    Raises TypeError if `values` is not a mapping, has an unknown key or lacks a required one.
    """
    names = _get_field_names(cast(type, dataclass_type))
    try:
        arguments = {names[key]: value for key, value in {**values}.items()}
    except KeyError as error:
        raise TypeError(f"{dataclass_type.__name__} has no field with the key {error}") from None
    return dataclass_type(**arguments)


def _get_members(value: object) -> dict[str, Any]:
    return to_dict(value) if isinstance(value, Serializable) else vars(value)


_encode_compact_json = json.JSONEncoder(separators=(",", ":"), default=_get_members).encode


def encode_json(value: Any) -> bytes:
    """Return one line of JSON that preserves big integers, NaN and -0.0, which orjson does not.

    A dataclass is written as its fields, each under its `Key` if the class is `Serializable`.
    """
    try:
        return pydantic_core.to_json(value)
    except pydantic_core.PydanticSerializationError:
        # Truncated model replies contain lone surrogates, which only the slower `json` accepts.
        return _encode_compact_json(value).encode()


def decode_json(data: bytes | str) -> Any:
    """Parse the output of `encode_json`. Raises ValueError if `data` is not JSON."""
    try:
        return pydantic_core.from_json(data, cache_strings="keys")
    except ValueError, TypeError:
        try:
            return json.loads(data)
        except RecursionError:
            raise ValueError(_NESTING_MESSAGE) from None


def encode_column(values: Sequence[Any]) -> bytes:
    """Encode one field of many cases as the JSON array `[values, rows that are ABSENT]`."""
    if Absent not in set(map(type, values)):
        return encode_json([values, []])
    absent_rows = [row for row, value in enumerate(values) if value is ABSENT]
    return encode_json([[None if value is ABSENT else value for value in values], absent_rows])


def decode_column(data: bytes) -> list[Any]:
    """Return the values that `encode_column` encoded as `data`."""
    column: tuple[list[Any], list[int]] = decode_json(data)
    values, absent_rows = column
    for row in absent_rows:
        values[row] = ABSENT
    return values


def has_only_scalars(values: Sequence[Any]) -> bool:
    """Return whether every value is a JSON scalar or ABSENT, and so needs no validation or copy."""
    return SCALAR_TYPES.issuperset(map(type, values))


def canonical_json(value: object, indent: int | None = None) -> str:
    """Serialize any value so that equal values give equal text. It never raises.

    Args:
        value: The value. A dataclass becomes an object with camelCase keys.
        indent: The number of spaces for each level, or None for one line.

    Returns:
        JSON with sorted keys, whole numbers without a decimal point, and a marker such as "[NaN]"
        or "[circular]" for each value that JSON cannot represent.
    """
    separators = (",", ": " if indent else ":")
    options: dict[str, Any] = {"sort_keys": True, "ensure_ascii": False, "separators": separators}
    return escape_surrogates(json.dumps(to_json_value(value), indent=indent, **options))


def to_camel_case(name: str) -> str:
    first_word, *other_words = name.split("_")
    return first_word + "".join(word.title() for word in other_words)


def to_json_value(value: object, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Return the JSON value that `canonical_json` writes. `ancestor_ids` detects cycles."""
    try:
        return _convert_value(value, ancestor_ids)
    except Exception as error:
        return f"[unreadable: {describe_error(error)}]"


def _convert_value(value: object, ancestor_ids: tuple[int, ...]) -> Any:
    # A subclass of a scalar is reduced to its base, so that none of its methods runs later.
    if isinstance(value, str):
        return truncate_text(str.__str__(value), MAX_REPORT_STRING_CHARS)
    if isinstance(value, float):
        return _convert_float(float.__float__(value))
    if value is None or isinstance(value, bool):
        return value if value is None else bool(value)
    if isinstance(value, int):
        return _convert_int(int.__int__(value))
    if id(value) in ancestor_ids:
        return "[circular]"
    if len(ancestor_ids) >= MAX_NESTING_DEPTH:
        return "[depth exceeded]"
    return _convert_composite(value, (*ancestor_ids, id(value)))


def _convert_int(value: int) -> int | str:
    if value.bit_length() > 64:
        try:
            repr(value)
        except ValueError:  # it has more digits than `sys.get_int_max_str_digits()`
            return f"[unreadable: an integer of {value.bit_length():,} bits]"
    return value


def _convert_float(value: float) -> float | int | str:
    if math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    return "[NaN]" if math.isnan(value) else "[Infinity]" if value > 0 else "[-Infinity]"


def _convert_composite(value: object, ancestor_ids: tuple[int, ...]) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        keys = get_keys(cast(type, type(value)))
        # A field whose default is None is optional, and is omitted while it has that value.
        return {
            to_camel_case(keys[field.name]): to_json_value(member, ancestor_ids)
            for field in fields(value)
            if (member := getattr(value, field.name)) is not None or field.default is not None
        }
    if isinstance(value, list | tuple):
        return [to_json_value(member, ancestor_ids) for member in value]
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            items = value.items()
            return {str.__str__(key): to_json_value(member, ancestor_ids) for key, member in items}
        pairs = (_convert_composite(pair, ancestor_ids) for pair in value.items())
        return sorted(pairs, key=_get_sort_key)
    if isinstance(value, Set):
        return sorted((to_json_value(member, ancestor_ids) for member in value), key=_get_sort_key)
    if isinstance(value, BaseException):
        members = {"message": str(value), **vars(value), "name": type(value).__name__}
        return _convert_composite(members, ancestor_ids)
    if isinstance(value, date):
        return str(value.isoformat())
    return "[function]" if callable(value) else f"[unreadable: {type(value).__name__}]"


def _get_sort_key(member: Any) -> tuple[int, float, str]:
    """Order numbers by value, and then all other members by their JSON text."""
    if isinstance(member, int | float):
        return 0, member, str(member)
    return 1, 0, json.dumps(member, sort_keys=True)
