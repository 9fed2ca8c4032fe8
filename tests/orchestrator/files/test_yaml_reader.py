import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_core.errors import InvalidSuiteError
from evals_orchestrator.files.yaml_reader import load_yaml


@pytest.fixture(scope="module")
def parse_yaml(tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "suite.yaml"

    def parse_yaml(text):
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return load_yaml(path)

    return parse_yaml


@pytest.mark.parametrize(
    "text", ["no", "Yes", "off", "007", "1:30", "0x1F", "1_000", "2024-01-01", "12e45678", "+44"]
)
def test_ambiguous_scalars_remain_strings(parse_yaml, text):
    assert parse_yaml(f"a: {text}") == {"a": text}


def test_values_have_json_types_and_keys_are_strings(parse_yaml):
    text = f"[1, -2.5, 1e-3, .5, true, ~, '1', !!str 2, {2**70}, {{1: a, null: b}}]"
    assert parse_yaml(text) == [
        1,
        -2.5,
        0.001,
        0.5,
        True,
        None,
        "1",
        "2",
        2**70,
        {"1": "a", "null": "b"},
    ]
    assert parse_yaml("# nothing\n") is None


def test_aliases_and_merge_keys_are_resolved(parse_yaml):
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}")["b"] == {"x": 1, "y": 3}


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text("a1 :#\n'"),
        lambda children: st.lists(children) | st.dictionaries(st.text("a1 :"), children),
        max_leaves=8,
    )
)
def test_json_documents_round_trip(parse_yaml, value):
    assert repr(parse_yaml(json.dumps(value))) == repr(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "line[3]: duplicate key 'a'"),
        ("a:\n\tb: 1", "Indent with spaces"),
        ("a:\xa01\nb: 2", "no-break spaces"),
        ('a: "\\d+"', "Use single quotes"),
        (json.dumps({"a": "🙂"}), "Write an emoji as itself"),
        pytest.param("- 1\n" * 4_200_000, "limit of 16 MiB", id="large"),
        ("a: b: c", "line[1]: is not valid YAML"),
        ("a: {{ input }}", "Quote any value that starts with {{"),
        ("a: !!python/name:os.system", "is not supported"),
        ("a: &a [*a]", "*a has no earlier &a"),
        ("a: 1\n---\nb: 2", "second document"),
        ("a: \x1b[0m", "control character"),
        ("a: é".encode("cp1252"), "line[1]: is not UTF-8"),
    ],
)
def test_invalid_yaml_error_names_file_and_cause(parse_yaml, text, message):
    with pytest.raises(InvalidSuiteError, match=r"suite\.yaml") as exc_info:
        parse_yaml(text)
    assert message in str(exc_info.value)
