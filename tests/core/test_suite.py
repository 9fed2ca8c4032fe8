"""Validation and copying of a suite's cases, targets and bindings on construction."""

import math

import pytest

from evals_core import Binding, Case, EvalError, Suite, scorer
from evals_core.cases import decode_case_chunk


def get_suite_error(*args, **kwargs):
    with pytest.raises(EvalError) as raised:
        Suite(*args, **kwargs)
    return raised.value


def make_cases():
    return [Case("a", "in", output="out")]


@pytest.mark.parametrize("name", ["", "  ", "a\nb", "a\x00", 7])
def test_invalid_names_are_rejected(name):
    assert get_suite_error(name, make_cases()).path == "name"
    assert get_suite_error("s", [Case(name, 1)]).path == "cases[0].name"


def test_duplicate_case_names_and_empty_suite_are_rejected():
    assert get_suite_error("s", [Case("a", 1), Case("b", 1), Case("a", 2)]).path == "cases[2].name"
    assert get_suite_error("s", []).code == "invalid_suite"


@pytest.mark.parametrize("value", [print, object(), {1}, 1j, b"x"])
def test_non_json_value_is_rejected_with_its_path(value):
    cases = [*(Case(f"c{index}", index) for index in range(3)), Case("bad", {"tools": [value]})]
    error = get_suite_error("s", cases)
    assert (error.code, error.path) == ("invalid_suite", "cases[3].input.tools[0]")


def test_cycles_and_deep_nesting_are_rejected():
    cycle, nested = [], 0
    cycle.append(cycle)
    for _ in range(64):
        nested = [nested]
    Suite("s", [Case("a", nested)])
    for value in cycle, [nested]:
        assert "limit of 64" in get_suite_error("s", [Case("a", value)]).message


def test_oversized_case_is_rejected():
    error = get_suite_error("s", [Case("a", "x"), Case("b", "x" * 17 * 2**20)])
    assert (error.path, "16 MiB" in error.message) == ("cases[1]", True)


@pytest.mark.parametrize("concurrency", [0, 1025, 1.5, True])
def test_invalid_concurrency_is_rejected(concurrency):
    assert get_suite_error("s", make_cases(), concurrency=concurrency).path == "concurrency"


def test_suite_is_immutable_and_copies_its_arguments(prefix_scorer):
    data, context = {"items": [1]}, ["kept"]
    cases = [Case("a", data)]
    suite = Suite("s", cases, [Binding(prefix_scorer, context=context)])
    data["items"].append(2)
    context.clear()
    cases.clear()
    assert decode_case_chunk(next(suite.iter_chunks())).inputs == [{"items": [1]}]
    assert suite.bindings[0].context == ["kept"]
    with pytest.raises(AttributeError):
        suite.name = "other"


def test_scorer_key_may_repeat_only_for_same_function(prefix_scorer):
    Suite("s", make_cases(), [prefix_scorer, prefix_scorer])
    error = get_suite_error(
        "s", make_cases(), [prefix_scorer, scorer(lambda output: 1, id="polite")]
    )
    assert (error.path, "Set id" in error.message) == ("bindings[1]", True)


def test_target_functions_with_same_key_are_rejected():
    variants = {"small": lambda input: "S", "large": lambda input: "L"}
    assert get_suite_error("s", make_cases(), target=variants).path == "target.large"


@pytest.mark.parametrize("policy", ["some", {"ratio": 2}, {"ratio": math.nan}, {"seed": 1}, 0.5])
def test_invalid_sampling_policy_is_rejected(prefix_scorer, policy):
    error = get_suite_error("s", make_cases(), [Binding(prefix_scorer, sampling=policy)])
    assert error.path == "bindings[0].sampling"


def test_error_lists_all_validation_failures(prefix_scorer):
    error = get_suite_error(" ", [], [prefix_scorer.using(wrod="Hi")], concurrency=0)
    paths = [entry.path for entry in (error, *error.others)]
    assert paths == ["name", "concurrency", "cases", "bindings[0].config.wrod"]
    assert 'Did you mean "word"?' in str(error)
