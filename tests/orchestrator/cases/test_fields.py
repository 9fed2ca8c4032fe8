import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_core.field_paths import resolve_field_path
from evals_core.serialization import ABSENT
from evals_orchestrator.cases import read_cases
from evals_orchestrator.cases.rows import RowBatch

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ROW = {"id": 7, "chat": CHAT, "gpt-4.1": {"text": "x"}, "Ground Truth": None}


@pytest.mark.parametrize(
    ("selection", "expected_input"),
    [
        ("chat", CHAT),
        ("chat.0.content", "Hi"),
        ("chat[-1].content", "Hello"),
        ("chat[:-1]", CHAT[:1]),
        ("chat.*.role", ["user", "assistant"]),
        ("gpt-4.1.text", "x"),
        ("ground_truth", None),
        (".", ROW),
        (["id", "chat.0.role"], {"id": 7, "chat.0.role": "user"}),
        ({"text": "gpt-4.1.text"}, {"text": "x"}),
    ],
)
def test_field_selection_resolves_paths(write_file, load_cases, selection, expected_input):
    cases = load_cases(write_file("a.jsonl", [ROW]), fields={"name": "id", "input": selection})
    assert cases == [{"name": "7", "input": expected_input}]


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("chat.0.contnet", 'Did you mean "chat.0.content"?'),
        ("chat.2", '"chat" is a list of 2'),
        ("id.x", '"id" is 7'),
    ],
)
def test_missing_configured_field_is_reported_with_hint(write_file, get_input_error, path, hint):
    error = get_input_error(write_file("a.jsonl", [ROW]), fields={"input": "id", "expected": path})
    assert error.startswith(f'a.jsonl: line[1]: has no field "{path}". {hint}')
    assert error.endswith("change `cases.fields.expected`.")


KEYS = st.sampled_from(["a", "A", "b", "a.b", "0"])
VALUES = st.recursive(
    st.integers(0, 9),
    lambda children: st.dictionaries(KEYS, children, max_size=3) | st.lists(children, max_size=2),
    max_leaves=5,
)


@given(st.lists(st.dictionaries(KEYS, VALUES), max_size=4), st.lists(KEYS, min_size=1, max_size=3))
def test_extract_column_matches_per_row_resolution(rows, segments):
    path = ".".join(segments)
    expected = [resolve_field_path(row, path) for row in rows]
    assert RowBatch(rows, range(len(rows))).extract_column(path) == expected


def test_extract_column_distinguishes_absent_from_null():
    assert RowBatch([{"a": None}, {}], [1, 2]).extract_column("a") == [None, ABSENT]


def test_null_name_field_ignores_name_column(write_file, load_cases, get_input_error):
    path = write_file("a.csv", "name,input\nAda,x\nAda,y\n")
    assert "line[3].name: an earlier case is also named 'Ada'" in get_input_error(path)
    assert {case["name"][:5] for case in load_cases(path, fields={"name": None})} == {"case-"}


def test_misspelled_inline_case_key_is_rejected(get_input_error):
    error = get_input_error([{"input": 1}, {"input": 2, "expcted": 2}])
    assert error == 'cases[1]: unknown key "expcted". Did you mean "expected"?'


def test_latency_column_is_parsed_as_milliseconds(write_file, get_input_error):
    path = write_file("a.csv", "input,output,ms\na,b,12.5\nc,d,\n")
    [columns] = read_cases(path, recorded="output", fields={"latency_ms": "ms"}).iter_columns()
    assert columns.usage_columns == {"latency_ms": [12.5, None]}
    error = get_input_error(path, "output", fields={"latency_ms": "time"})
    assert 'line[2]: has no field "time"' in error


@pytest.mark.parametrize(
    ("cell", "latency_ms"),
    [
        ("1,340.25", 1340.25),
        ("1.340,25", 1340.25),
        ("1\u202f340,25", 1340.25),
        ("1'340.25", 1340.25),
        ("1,200,000", 1_200_000),
        ("12,5", 12.5),
        ("0,125", 0.125),
        ("120 ms", 120),
        ("1.25s", 1250),
        ("1.250 s", 1250),
        ("1,340", None),
        ("1,34,0", None),
        ("n/a", None),
        ("-5", None),
        ("nan", None),
    ],
)
def test_unreadable_latency_costs_only_that_value(write_file, cell, latency_ms):
    path = write_file("a.csv", f'input,output,ms\na,b,"{cell}"\nc,d,7\n')
    [columns] = read_cases(path, recorded="output", fields={"latency_ms": "ms"}).iter_columns()
    assert columns.usage_columns == {"latency_ms": [latency_ms, 7]}


@pytest.mark.parametrize(
    ("name", "cell", "expected"),
    [
        ("cost_usd", "$0.03", 0.03),
        ("cost_usd", "0,003 USD", 0.003),
        ("cost_usd", "$1,340", None),
        ("cost_usd", "3 EUR", None),
        ("latency_ms", "$3", None),
        ("input_tokens", "1,340", 1340),
        ("input_tokens", "1.340.000", 1340000),
        ("input_tokens", "12.0", 12),
        ("output_tokens", "1.000", None),
        ("output_tokens", "2.5", None),
    ],
)
def test_usage_cell_is_parsed_in_the_unit_of_its_metric(write_file, name, cell, expected):
    path = write_file("a.csv", f'input,output,{name}\na,b,"{cell}"\nc,d,7\n')
    [columns] = read_cases(path, recorded="output").iter_columns()
    assert columns.usage_columns == {name: [expected, 7]}
    [columns] = read_cases(path, recorded="output", fields={name: None}).iter_columns()
    assert columns.usage_columns == {}


def test_usage_is_read_from_joined_files_and_data_frames(write_file):
    import pandas as pd

    frame = pd.DataFrame({"id": [2, 1], "output": "x", "usd": [None, 0.5], "input_tokens": [8, 9]})
    options = {"recorded": "output", "fields": {"input": "id", "cost_usd": "usd"}}
    [columns] = read_cases(frame, **options).iter_columns()
    assert columns.usage_columns == {"cost_usd": [None, 0.5], "input_tokens": [8, 9]}
    join = {"file": str(write_file("outputs.csv", frame.to_csv(index=False))), "key": "id"}
    [columns] = read_cases(write_file("a.csv", "id\n1\n2\n"), join=join, **options).iter_columns()
    assert columns.usage_columns == {"cost_usd": [0.5, None], "input_tokens": [9, 8]}
