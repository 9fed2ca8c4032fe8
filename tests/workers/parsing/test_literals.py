import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evals_workers.parsing.literals import parse_collection, parse_data_literal

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@settings(max_examples=150, derandomize=True)
@given(VALUES)
def test_python_repr_round_trips(value):
    assert parse_data_literal(repr([value, None])) == [value, None]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[1.  2.5]", [1.0, 2.5]),
        ("{'text': array(['x', 'y'], dtype=object)}", {"text": ["x", "y"]}),
        ("[np.float64(0.5), np.str_('a'), np.True_]", [0.5, "a", True]),
        ("[('d1', 0.9), {'a'}, {1: 2}]", [["d1", 0.9], ["a"], {"1": 2}]),
    ],
)
def test_numpy_values_tuples_and_sets_are_parsed(text, value):
    assert parse_collection(text) == value


@pytest.mark.parametrize(
    "text",
    ["[1 2 ... 9]", "[a, b]", "['a'] and more", "['a'", "{'a': 1, 'b'}", "[open('x')]", "[" * 9999],
)
def test_other_text_is_unchanged(text):
    assert parse_collection(text) is text
