"""A scorer's `fields`, from the declaration to the stored scores."""

import pytest

from evals_core import Binding, Case, EvalError, Suite, scorer
from evals_core.declaration import compute_declaration_key
from evals_orchestrator import load_suite, run
from evals_workers.registry import BUILTIN_SCORERS

CASES = [
    Case("right", "q", "Paris", output={"answer": "Paris", "contexts": ["Rome"]}),
    Case("wrong", "q", "Paris", output={"answer": "Rome", "contexts": ["Paris"]}),
    Case("missing", "q", "Paris", output={"answers": "Paris", "contexts": []}),
    Case("text", "q", "Paris", output="Paris"),
]
ANSWER_SCORES = {"right": 1, "wrong": 0, "missing": None, "text": None}


def compute_scores(binding, cases=CASES):
    return {item.case: item.score for item in run(Suite("s", cases, [binding])).observations()}


def compare_answer(answer, expected):
    return answer == expected


async def compare_answer_async(answer, expected):
    return answer == expected


def compare_answers(answer, expected):
    return [left == right for left, right in zip(answer, expected, strict=True)]


async def compare_answers_async(answer, expected):
    return compare_answers(answer, expected)


def compare_optional_answer(expected, answer="Rome"):
    return answer == expected


@pytest.mark.parametrize(
    "declaration",
    [
        compare_answer,
        compare_answer_async,
        compare_optional_answer,
        scorer(compare_answers, batch=4),
        scorer(compare_answers_async, batch=4),
    ],
)
def test_any_parameter_is_read_from_its_path_and_a_missing_path_is_inconclusive(declaration):
    assert compute_scores(Binding(declaration, fields={"answer": "output.answer"})) == ANSWER_SCORES


def test_reason_names_the_missing_path_without_quoting_the_output():
    contains = BUILTIN_SCORERS["contains"].replace(fields={"output": "output.answer"})
    assert contains({"answers": 1}, "x").reason == (
        'this case has no output.answer. Did you mean "output.answers"?'
    )
    assert contains(output="private", expected="x").reason == (
        'this case has no output.answer. "output" is not a mapping or a list.'
    )


def test_paths_apply_before_reasoning_removal_and_extract():
    exact = BUILTIN_SCORERS["exact"].using(extract=r"is (\w+)")
    exact = exact.replace(fields={"output": "output.steps[-1]", "expected": "metadata.gold"})
    output = {"steps": ["It is Rome", "It is Paris<think>It is Oslo</think>"]}
    assert exact(output=output, metadata={"gold": "Paris"}) == 1


def test_missing_context_is_not_replaced_by_none():
    binding = Binding(compare_answer, fields={"answer": "context"})
    cases = [Case("absent", "q", None, output=1), Case("present", "q", 2, output=1, context=2)]
    assert compute_scores(binding, cases) == {"absent": None, "present": 1}


def test_key_covers_fields_only_when_they_are_set():
    exact = BUILTIN_SCORERS["exact"]
    assert exact.replace(fields={}).key == compute_declaration_key("exact", exact.version, None)
    paths = [{}, {"output": "output.a"}, {"output": "output.b"}, {"expected": "output.a"}]
    assert len({exact.replace(fields=fields).key for fields in paths}) == len(paths)
    first, second = {"output": "input", "expected": "context"}, {"expected": "context"}
    assert exact.replace(fields=first).key == exact.replace(fields=second | first).key


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"outptu": "output.a"}, r'fields\.outptu: is not a positional parameter.*"output"'),
        ({"output": "answer"}, r"fields\.output: must start with a field of the case"),
        ({"output": 3}, r"fields\.output: must be a path"),
        (["output"], "fields: must map parameters to paths"),
    ],
)
def test_invalid_fields_are_rejected_with_their_location(fields, message):
    with pytest.raises(EvalError, match=message):
        Suite("s", CASES, [Binding(BUILTIN_SCORERS["exact"], fields=fields)])


def test_suite_file_sets_fields_on_entries_composites_and_children(tmp_path):
    (path := tmp_path / "suite.yaml").write_text(
        """
name: s
cases:
  - {name: wrong, input: q, expected: Paris, output: {answer: Rome, contexts: [Paris]}}
  - {name: missing, input: q, expected: Paris, output: {contexts: [Paris]}}
scorers:
  correct: {use: contains, fields: {output: output.answer}}
  parent: {use: not, with: {of: contains}, fields: {output: output.answer}}
  children:
    use: weighted
    with:
      of:
        - {use: contains, fields: {output: output.answer}}
        - {use: contains, fields: {output: output.contexts.0}, weight: 3}
"""
    )
    scores = {"wrong": [], "missing": []}
    for observation in run(load_suite(path)).observations():
        scores[observation.case].append(observation.score)
    assert scores == {"wrong": [0, 1, 0.75], "missing": [None, None, None]}
