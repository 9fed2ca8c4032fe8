"""Other frameworks' case files load unmodified, with the values that standard parsers return."""

import csv
import gzip
import json

import pytest


def read_json_lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def test_sample_rows_match_standard_library_parsers(shared_data_directory, load_cases):
    paths = [
        path
        for framework in ("inspect", "promptfoo")
        for path in (shared_data_directory / framework).rglob("*")
        if path.suffix in (".csv", ".jsonl")
    ]
    assert len(paths) == 10
    for path in paths:
        with path.open(encoding="utf-8", newline="") as stream:
            rows = list(csv.DictReader(stream)) if path.suffix == ".csv" else read_json_lines(path)
        assert [case["input"] for case in load_cases(path, fields={"input": "."})] == rows


def test_inspect_metadata_and_messages_are_loaded(shared_data_directory, load_cases):
    directory, fields = shared_data_directory / "inspect", {"expected": "target"}
    [case] = load_cases(directory / "samples-md.csv", fields=fields, json_columns="metadata")
    assert (case["expected"], case["metadata"]["age"]) == ("Hello, World", 42)
    cases = load_cases(directory / "theory_of_mind.jsonl", fields=fields)
    assert (len(cases), cases[0]["input"][0]["role"]) == (100, "user")


def test_promptfoo_tests_are_found_in_config(shared_data_directory, load_cases):
    path = shared_data_directory / "promptfoo/simple-test/promptfooconfig.yaml"
    fields = {"name": "description", "input": "vars.body", "expected": "assert"}
    cases = load_cases(path, fields=fields)
    assert len(cases) == 5
    assert cases[0]["input"] == "Yes"
    assert cases[0]["expected"] == [{"type": "equals", "value": "Yarr"}]


def test_promptfoo_column_is_read_as_tags(shared_data_directory, load_cases):
    path = shared_data_directory / "promptfoo/csv-metadata/tests.csv"
    fields = {"input": "topic", "tags": "__metadata:tags[]"}
    [case] = load_cases(path, fields=fields, where={"tag": "data science"})
    assert case["input"] == "machine learning"


@pytest.mark.parametrize("prompt_style", ["cot", "direct"])
def test_bbh_nested_row_list_is_detected(shared_data_directory, load_cases, prompt_style):
    pattern = shared_data_directory / f"bbh/{prompt_style}/*000.json*"
    cases = load_cases(pattern, "prediction", fields={"expected": "target"})
    assert len(cases) == 750


def test_humaneval_completions_are_joined_as_trials(shared_data_directory, load_cases):
    directory = shared_data_directory / "humaneval"
    cases = load_cases(
        directory / "HumanEval.jsonl.gz",
        "passed",
        fields={"name": "task_id", "input": "prompt"},
        join={"file": f"{directory}/completions/*.jsonl", "key": "task_id"},
        trials_from="rows",
    )
    trials = zip(*(case["output"] for case in cases), strict=True)
    assert list(map(sum, trials)) == [41, 34, 85]
