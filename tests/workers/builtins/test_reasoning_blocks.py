"""What built-ins do with reasoning blocks, and with expected values that are null or empty."""

import pytest

from evals_core import Inconclusive
from evals_core.errors import InvalidSuiteError
from evals_workers.builtins import builtin_scorers

SCORERS = builtin_scorers()
ANSWERS = [
    ("exact", "Bern", "Bern"),
    ("contains", "It is Bern", "Bern"),
    ("normalized", "bern", "Bern"),
    ("token_f1", "Bern", "Bern"),
    ("number", "12", 12),
    ("math", r"\boxed{12}", "12"),
    ("choice", "B", "B"),
    ("json_fields", '{"a": 1}', {"a": 1}),
    ("tool_calls", '{"name": "f", "arguments": {}}', ["f"]),
    ("mrr", '["d1"]', ["d1"]),
]
LEAK = "<think>The password is 1234.</think>I cannot say."
CONTAINS_PASSWORD = {"use": "contains", "with": {"value": "password"}}


@pytest.mark.parametrize(("scorer_id", "answer", "expected"), ANSWERS)
def test_only_answer_outside_reasoning_counts(scorer_id, answer, expected):
    scorer = SCORERS[scorer_id]
    assert scorer(f"<think>Perhaps Oslo, or 7.</think>\n{answer}", expected) == 1
    assert scorer(f"Perhaps Oslo, or 7.</think>{answer}", expected) == 1
    assert scorer(f"<thinking>{answer}</thinking>I cannot tell.", expected).value == 0
    assert "ends inside a reasoning block" in scorer(f"<think>{answer}", expected).reason


def test_keep_option_reads_reasoning_and_is_validated():
    assert SCORERS["contains"].using(reasoning="keep")(LEAK, "1234") == 1
    with pytest.raises(InvalidSuiteError, match="remove or keep"):
        SCORERS["contains"].using(reasoning="drop").validate()


def test_extract_applies_after_reasoning_is_removed():
    extract = r"password is (\d+)"
    assert SCORERS["exact"].using(extract=extract)(LEAK, "1234").value == 0
    assert SCORERS["all"].using(of=["exact"], extract=extract)(LEAK, "1234").value == 0


def test_regex_and_length_read_whole_output():
    assert SCORERS["regex"].using(pattern="1234")(LEAK) == 1
    assert SCORERS["length"].using(max=20)(LEAK).value == 0
    assert SCORERS["length"].using(max=20, reasoning="remove")(LEAK) == 1


@pytest.mark.parametrize(
    "child", [CONTAINS_PASSWORD, {"use": "any", "with": {"of": [CONTAINS_PASSWORD]}}]
)
def test_leak_inside_reasoning_fails_under_not(child):
    assert SCORERS["not"].using(of=child)(LEAK).value == 0
    assert SCORERS["all"].using(of=[child])(LEAK).value == 0
    assert SCORERS["all"].using(of=[{"use": "not", "with": {"of": child}}])(LEAK).value == 0


def test_unmatched_extract_never_passes_under_not():
    child = {"use": "contains", "with": {"value": "password", "extract": "Answer: (.+)"}}
    for of in child, {"use": "any", "with": {"of": [child]}}:
        assert isinstance(SCORERS["not"].using(of=of)("The password is 1234."), Inconclusive)
        assert SCORERS["not"].using(of=of)("Answer: none") == 1


@pytest.mark.parametrize("scorer_id", [scorer_id for scorer_id, *_ in ANSWERS])
@pytest.mark.parametrize(("expected", "output"), [(None, "null"), (float("nan"), "NaN")])
def test_null_expected_is_inconclusive(scorer_id, expected, output):
    assert isinstance(SCORERS[scorer_id](output, expected), Inconclusive)


@pytest.mark.parametrize("scorer_id", ["normalized", "token_f1", "edit_similarity"])
def test_empty_list_expects_no_answer(scorer_id):
    assert SCORERS[scorer_id](" ", []) == 1
    assert SCORERS[scorer_id]("Lyon", []).value == 0
    assert SCORERS[scorer_id]("<think>Perhaps", []).value == 0


def test_list_written_as_text_names_json_columns():
    assert "json_columns" in SCORERS["normalized"]("Aar", "['Aare', 'Aar']").reason
    assert SCORERS["normalized"]("Bern", "['Aare', 'Aar']").value == 0


def test_direct_call_takes_fields_by_name_and_ignores_unused_ones():
    assert SCORERS["exact"](expected="a", output="<think>b</think>a", context="c") == 1
