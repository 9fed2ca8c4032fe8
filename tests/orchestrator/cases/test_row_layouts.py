"""Rows that are nested, keyed, spread over columns, or lack their output."""

import json

import pytest

from evals_core.cases import encode_case_chunks
from evals_orchestrator import read_cases

ARTICLES = [
    {
        "title": "Rivers",
        "paragraphs": [
            {"qas": [{"id": "a", "question": "Which?"}], "context": "The Aare."},
            {"context": "None.", "qas": []},
            {"context": "The Rhine.", "qas": [{"id": "b", "question": "And?", "title": "Own"}]},
        ],
    }
]
FIELDS = {"name": "id", "input": "question", "metadata": ["title"]}


@pytest.mark.parametrize(
    ("file_name", "content", "under"),
    [
        ("a.json", json.dumps({"data": ARTICLES}), "data.*.paragraphs.*.qas"),
        ("a.json", json.dumps({"data": ARTICLES}), "data[*].paragraphs[*].qas"),
        ("a.yaml", json.dumps({"data": ARTICLES}), "*.paragraphs.*.qas"),
        ("a.jsonl", ARTICLES, "*.paragraphs.*.qas"),
    ],
)
def test_nested_rows_inherit_enclosing_fields(write_file, load_cases, file_name, content, under):
    assert load_cases(write_file(file_name, content), under=under, fields=FIELDS) == [
        {"name": "a", "input": "Which?", "metadata": {"title": "Rivers"}, "context": "The Aare."},
        {"name": "b", "input": "And?", "metadata": {"title": "Own"}, "context": "The Rhine."},
    ]


def test_nested_row_errors_give_path_and_fix(write_file, get_input_error):
    path = write_file("a.json", json.dumps({"data": ARTICLES}))
    assert 'set `under: "*.paragraphs.*.qas"`' in get_input_error(path, fields=FIELDS)
    error = get_input_error(path, under="data.*.paragraph.*.qas", fields=FIELDS)
    assert 'data[0]: has no list "paragraph" for `under`. Did you mean "paragraphs"?' in error
    error = get_input_error(path, under="data.*.paragraphs.*.qas")
    assert 'data[0].paragraphs[0].qas[0]: has no field "input"' in error


def test_trailing_wildcard_reads_every_list(write_file, load_cases):
    lists = {"train": [{"input": 1}], "test": [{"input": 2}, {"input": 3}]}
    cases = load_cases(write_file("a.json", json.dumps({"sets": lists})), under="sets.*")
    assert [case["input"] for case in cases] == [1, 2, 3]


@pytest.mark.parametrize("file_name", ["a.json", "a.yaml"])
def test_keys_of_keyed_rows_become_names(write_file, load_cases, file_name):
    rows = {"q1": {"input": [{"role": "user"}]}, "q2": {"input": "b", "name": "own"}}
    cases = load_cases(write_file(file_name, json.dumps(rows)))
    assert [case["name"] for case in cases] == ["q1", "own"]
    path = write_file(file_name, json.dumps({"version": 1, "data": {"17": {"input": "a"}}}))
    assert load_cases(path, under="data", fields={"name": "id"}) == [{"name": "17", "input": "a"}]


def test_option_columns_become_a_list(write_file, load_cases):
    path = write_file("a.csv", "question,A,B,C\nq1,x,y,z\nq2,x,y,\n")
    cases = load_cases(path, fields={"input": {"question": "question", "choices": list("ABC")}})
    assert [case["input"]["choices"] for case in cases] == [["x", "y", "z"], ["x", "y"]]


@pytest.mark.parametrize("missing", [{}, {"output": None}, {"output": float("nan")}])
def test_row_without_output_is_failed_in_its_own_trial(write_file, missing):
    rows = [{"input": "a", "output": "x"}, {"input": "a", **missing}, {"input": "b", "output": ""}]
    source = read_cases(write_file("a.jsonl", rows), recorded="output", trials_from="rows")
    [chunk] = encode_case_chunks(source.iter_columns())
    trials = chunk.recordings_by_variant["default"]
    assert [(trial.rows, trial.failed_rows) for trial in trials] == [([0, 1], []), ([], [0])]


def test_file_without_any_output_is_rejected(write_file, get_input_error):
    write_file("a.jsonl", [{"input": 1}, {"input": 2, "output": "x"}])
    write_file("b.jsonl", [{"input": 3, "outptu": "x"}])
    error = get_input_error("*.jsonl", "output")
    assert error.startswith('b.jsonl: line[1]: has no field "output". Did you mean "outptu"?')


def test_unused_fields_are_listed(write_file):
    path = write_file("a.csv", "input,Context,output,notes,latency_ms\nq,c,o,n,1\n")
    notes = read_cases(path, recorded="output").describe_unused_fields()
    assert notes == ["fields that the suite does not read: 'notes'"]
