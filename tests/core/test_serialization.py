"""JSON encoding is lossless, and takes its keys from `Key` annotations, never from field names."""

import ast
import json
import math
import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field, ValidationError

from evals_core.serialization import (
    ABSENT,
    Key,
    Serializable,
    canonical_json,
    decode_column,
    decode_json,
    encode_column,
    encode_json,
    from_dict,
    get_declared_key,
    get_keys,
    to_dict,
)
from evals_core.validation import get_type_adapter

PACKAGES = ("evals_core", "evals_workers", "evals_orchestrator")
JSON_ENCODER_PATTERN = re.compile(r"(json\.)?(dumps?|JSONEncoder)")
KEYED_CONVERTERS = {"to_dict", "_get_members"}

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3)
    ),
    max_leaves=8,
)


@dataclass(frozen=True, slots=True)
class Leaf(Serializable):
    label: Annotated[str, Key("display_name")]
    weight: Annotated[float, Field(ge=0), Key("share")] = 1.0


@dataclass(frozen=True)
class Tree(Serializable):
    root: Annotated[Leaf, Key("first_leaf")]
    subtrees: Annotated[list[Tree], Key("children")] = field(default_factory=list)
    payload: Annotated[Any, Key("extra_data")] = None


@dataclass(frozen=True, slots=True)
class ColoredLeaf(Leaf):
    color: Annotated[str, Key("fill")] = "green"


@dataclass
class UserRecord:
    row_count: int


@given(json_values)
def test_json_value_round_trips_exactly(value):
    assert b"\n" not in encode_json(value)
    assert repr(decode_json(encode_json(value))) == repr(value)


@given(st.lists(st.just(ABSENT) | json_values, max_size=4))
def test_column_distinguishes_absent_from_none(values):
    assert repr(decode_column(encode_column(values))) == repr(values)


@pytest.mark.parametrize("label", ["text", "half a pair \ud83d"], ids=["fast", "fallback"])
def test_encode_round_trips_by_key(label: str) -> None:
    tree = Tree(Leaf(label), [Tree(Leaf("child", 0.5))])
    child = {"first_leaf": {"display_name": "child", "share": 0.5}}
    expected = {
        "first_leaf": {"display_name": label, "share": 1.0},
        "children": [child | {"children": [], "extra_data": None}],
        "extra_data": None,
    }
    assert encode_json(tree) == json.dumps(expected, separators=(",", ":")).encode()
    assert get_type_adapter(Tree).validate_python(decode_json(encode_json(tree))) == tree


def test_encode_uses_keys_inside_untyped_containers() -> None:
    tree = Tree(Leaf("root"), payload={"items": [Leaf("nested"), UserRecord(2)]})
    assert decode_json(encode_json([tree]))[0]["extra_data"] == {
        "items": [{"display_name": "nested", "share": 1.0}, {"row_count": 2}]
    }


def test_encode_preserves_special_numbers() -> None:
    tree = Tree(Leaf("root", math.inf), payload=[math.nan, -0.0, 2**70])
    assert b'"share":Infinity' in encode_json(tree)
    assert f'"extra_data":[NaN,-0.0,{2**70}]'.encode() in encode_json(tree)


def test_encode_includes_subclass_fields() -> None:
    assert encode_json([Leaf("a"), ColoredLeaf("b")]) == (
        b'[{"display_name":"a","share":1.0},{"display_name":"b","share":1.0,"fill":"green"}]'
    )


def test_validate_rejects_field_names_and_reports_keys() -> None:
    with pytest.raises(ValidationError) as raised:
        get_type_adapter(Leaf).validate_python({"label": "a", "share": -1})
    assert [error["loc"] for error in raised.value.errors()] == [("display_name",), ("share",)]


def test_canonical_json_uses_camel_case_keys() -> None:
    assert canonical_json(Tree(Leaf("a"))) == (
        '{"children":[],"firstLeaf":{"displayName":"a","share":1}}'
    )


def test_canonical_json_uses_field_names_of_user_dataclasses() -> None:
    assert canonical_json(UserRecord(2)) == '{"rowCount":2}'


def test_convert_dict_by_key() -> None:
    assert to_dict(Leaf("a")) == {"display_name": "a", "share": 1.0}
    assert from_dict(Leaf, {"display_name": "a"}) == Leaf("a")


@pytest.mark.parametrize("values", [{"label": "a"}, {}, None, ["display_name"]])
def test_from_dict_rejects_malformed_values(values: Any) -> None:
    with pytest.raises(TypeError):
        from_dict(Leaf, values)


def test_pickle_round_trips_after_encoding() -> None:
    tree = Tree(Leaf("a"))
    encode_json(tree)
    assert pickle.loads(pickle.dumps(tree)) == tree


def iter_module_sources() -> Iterator[tuple[str, str]]:
    """Yield the name and the source of every module of the project."""
    for package in PACKAGES:
        directory = Path(import_module(package).__path__[0])
        for path in directory.rglob("*.py"):
            parts = path.relative_to(directory.parent).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__"), path.read_text(encoding="utf-8")


def import_serializable_modules() -> None:
    """Import only the modules that declare keys, since some others run code on import."""
    for module_name, source in iter_module_sources():
        if "Serializable" in source:
            import_module(module_name)


def find_project_dataclasses(annotation: Any) -> Iterator[type]:
    is_dataclass_type = isinstance(annotation, type) and is_dataclass(annotation)
    if is_dataclass_type and annotation.__module__.startswith(PACKAGES):
        yield annotation
    for argument in get_args(getattr(annotation, "__value__", annotation)):
        yield from find_project_dataclasses(argument)


def test_require_unique_key_on_every_reachable_field() -> None:
    import_serializable_modules()
    pending = [
        dataclass_type
        for subclass in Serializable.__subclasses__()
        for dataclass_type in find_project_dataclasses(subclass)
    ]
    visited: set[type] = set()
    while pending:
        if (dataclass_type := pending.pop()) in visited:
            continue
        visited.add(dataclass_type)
        assert issubclass(dataclass_type, Serializable), dataclass_type
        unkeyed = [item.name for item in fields(dataclass_type) if not get_declared_key(item)]  # type: ignore[arg-type]
        assert not unkeyed, dataclass_type
        keys = get_keys(dataclass_type).values()
        assert len(set(keys)) == len(keys), dataclass_type
        for annotation in (
            *get_type_hints(dataclass_type).values(),
            *dataclass_type.__subclasses__(),
        ):
            pending.extend(find_project_dataclasses(annotation))
    assert len(visited) > 100


def find_unkeyed_encoders(source: str) -> list[str]:
    """Return the code in `source` that could write a dataclass under its field names.

    `orjson.dumps` and `asdict` always do. `json` rejects a dataclass, unless it is passed `vars`
    of one, or a `default` or `cls` that converts it.
    """
    matches = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case (
                ast.Attribute(ast.Name("orjson"), "dumps")
                | ast.ImportFrom("orjson")
                | ast.Attribute(attr="asdict")
                | ast.alias("asdict")
            ):
                matches.append(ast.unparse(node))
            case ast.Call() if JSON_ENCODER_PATTERN.fullmatch(ast.unparse(node.func)):
                options = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
                converter = options.get("cls") or options.get("default", "to_dict")
                code = ast.unparse(node)
                if converter not in KEYED_CONVERTERS or re.search(r"\bvars\(|\.__dict__", code):
                    matches.append(code)
    return matches


@pytest.mark.parametrize(
    ("source", "is_unkeyed"),
    [
        ("orjson.dumps(record)", True),
        ("from orjson import dumps", True),
        ("from dataclasses import asdict", True),
        ("json.dumps(dataclasses.asdict(record))", True),
        ("json.dumps(vars(record))", True),
        ("json.dump(record.__dict__, file)", True),
        ("json.dumps(record, default=vars)", True),
        ("json.dumps(record, cls=RecordEncoder)", True),
        ("json.JSONEncoder(default=str)", True),
        ("json.dumps(record, default=to_dict)", False),
        ("json.dumps(orjson.loads(text))", False),
    ],
)
def test_find_unkeyed_encoders(source: str, is_unkeyed: bool) -> None:
    assert bool(find_unkeyed_encoders(source)) is is_unkeyed


def test_json_encoders_cannot_bypass_keys() -> None:
    matches = {name: find_unkeyed_encoders(source) for name, source in iter_module_sources()}
    assert {name: code for name, code in matches.items() if code} == {}


def test_canonical_json_is_total() -> None:
    def fail(*_: object) -> Any:
        raise RuntimeError("no")

    broken_str = type("BrokenStr", (str,), {"__len__": fail, "__lt__": fail})
    broken_float = type("BrokenFloat", (float,), {"is_integer": fail})
    disguised = type("Disguised", (), {"__class__": property(fail)})
    huge, marker = 10**5000, "[unreadable: an integer of 16,610 bits]"
    values = [huge, {-huge}, {huge: 1}, 10**30, broken_float(1), disguised()]
    values.append({broken_str("b"): broken_str("x"), broken_str("a"): True})
    assert json.loads(canonical_json(values)) == [
        *(marker, [marker], [[marker, 1]], 10**30, 1, "[unreadable: RuntimeError: no]"),
        {"a": True, "b": "x"},
    ]
