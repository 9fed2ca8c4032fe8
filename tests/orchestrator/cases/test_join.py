import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evals_core.limits import MAX_TRIALS

CASES = [{"name": str(number), "input": f"q{number}", "id": number} for number in (1, 2, 3)]


def make_output_rows(*ids):
    return [{"id": id, "output": f"a{id}/{index}"} for index, id in enumerate(ids)]


def get_outputs_by_name(cases, variant="output"):
    return {case["name"]: case[variant] for case in cases}


@pytest.fixture
def make_join(write_file):
    """Write an output for each of `ids`, and return the `join` setting that reads them."""

    def make_join(*ids, **settings):
        return {"file": write_file("out.jsonl", make_output_rows(*ids)), "key": "id", **settings}

    return make_join


def test_join_accepts_any_row_order_and_format(write_file, load_cases):
    join = {
        "file": write_file("o.csv", "Case;Reply\n3;c\n1;a\n2;b\n"),
        "key": "case",
        "case_key": "id",
    }
    cases = load_cases(CASES, "reply", join=join)
    assert get_outputs_by_name(cases) == {"1": ["a"], "2": ["b"], "3": ["c"]}


def test_unmatched_keys_on_both_sides_are_reported_together(make_join, get_input_error):
    error = get_input_error(CASES, "output", join=make_join(1, 8, 9))
    missing_error, unclaimed_error = error.splitlines()
    assert missing_error.startswith("out.jsonl: has no output for 2 cases: '2', '3'.")
    assert unclaimed_error.startswith("out.jsonl: line[2]: there is no case for 2 keys: '8', '9'.")


def test_skip_unmatched_ignores_only_specified_side(make_join, load_cases, get_input_error):
    cases = load_cases(CASES, "output", join=make_join(2, 9, skip_unmatched="both"))
    assert list(get_outputs_by_name(cases)) == ["2"]
    error = get_input_error(CASES, "output", join=make_join(2, 9, skip_unmatched="cases"))
    assert "no case for" in error
    error = get_input_error(CASES, "output", join=make_join(2, 9, skip_unmatched="outputs"))
    assert "no output for" in error


def test_duplicate_and_empty_keys_are_rejected(make_join, get_input_error):
    error = get_input_error(CASES, "output", join=make_join(1, 2, 3, 2))
    assert error.startswith("out.jsonl: line[4]: the key '2' is also that of line[2].")
    duplicate_cases = [*CASES, {"input": "again", "id": 1}]
    error = get_input_error(duplicate_cases, "output", join=make_join(1))
    assert "cases[3]: an earlier case also has the key '1'" in error
    error = get_input_error(CASES, "output", join=make_join(1, None))
    assert 'line[2]: the key "id" is empty' in error


def test_filtered_cases_are_not_reported_as_unmatched(make_join, load_cases):
    cases = load_cases(CASES, "output", join=make_join(1, 2), where={"id": 2})
    assert get_outputs_by_name(cases) == {"2": ["a2/1"]}


def test_variant_placeholder_selects_output_file(write_file, load_cases):
    write_file("old.jsonl", make_output_rows(1, 2, 3))
    write_file("new.jsonl", make_output_rows(3, 2, 1))
    join = {"file": "{variant}.jsonl", "key": "id"}
    first_case = load_cases(CASES, {"old": "output", "new": "output"}, join=join)[0]
    assert (first_case["old"], first_case["new"]) == (["a1/0"], ["a1/2"])


def test_joined_rows_with_same_key_become_trials(make_join, load_cases, get_input_error):
    cases = load_cases(CASES, "output", join=make_join(2, 1, 3, 2), trials_from="rows")
    assert get_outputs_by_name(cases) == {"1": ["a1/1"], "2": ["a2/0", "a2/3"], "3": ["a3/2"]}
    oversized_join = make_join(2, 3, *[1] * (MAX_TRIALS + 1))
    error = get_input_error(CASES, "output", join=oversized_join, trials_from="rows")
    assert "limit of 1000 trials" in error


@settings(max_examples=30)
@given(st.lists(st.integers(0, 4), min_size=1))
def test_rows_grouped_as_trials_preserve_order(load_cases, ids):
    rows = [{"name": id, "input": id, "output": index} for index, id in enumerate(ids)]
    expected = {str(id): [index for index, row_id in enumerate(ids) if row_id == id] for id in ids}
    cases = load_cases(rows, "output", trials_from="rows")
    assert list(get_outputs_by_name(cases).items()) == list(expected.items())


def test_trials_with_different_inputs_are_rejected(get_input_error):
    rows = [{"name": "a", "input": number, "output": number} for number in (1, 2)]
    assert "cases[1]: is a trial of 'a', but" in get_input_error(rows, "output", trials_from="rows")


def test_output_list_becomes_trials(load_cases, get_input_error):
    rows = [
        {"name": "a", "input": 1, "output": [1, 2]},
        {"name": "b", "input": 2, "output": [3]},
    ]
    cases = load_cases(rows, "output", trials_from="list")
    assert get_outputs_by_name(cases) == {"a": [1, 2], "b": [3]}
    assert get_outputs_by_name(load_cases(rows, "output")) == {"a": [[1, 2]], "b": [[3]]}
    error = get_input_error([{"input": 1, "output": []}], "output", trials_from="list")
    assert "should list 1 to" in error
