"""Conversion of a scorer's return value or exception to an outcome."""

import math

import pytest

from evals_core import Inconclusive, Score
from evals_core.metrics import OutcomeParser, make_exception_outcome, parse_scorer_result


@pytest.mark.parametrize(
    ("result", "expected"), [(True, 1), (False, 0), (0.25, 0.25), (Score(1), 1)]
)
def test_bools_and_proportions_are_scores(result, expected):
    assert repr(parse_scorer_result(result, "s")) == repr(float(expected))


@pytest.mark.parametrize("result", [math.nan, math.inf, -0.1, 2, None, "1", [1], Score(None)])
def test_invalid_result_is_inconclusive_and_quoted_in_reason(result):
    label, value = "tone (ab)", getattr(result, "value", result)
    for outcome in (
        parse_scorer_result(result, label),
        *OutcomeParser(label).validate_outcomes([result]),
    ):
        assert outcome["score"] is None
        assert outcome["reason"].startswith(f"tone (ab) returned {value!r}")


def test_reason_and_exception_text_are_truncated():
    assert len(parse_scorer_result(Inconclusive("x" * 5000), "s")["reason"]) == 2048
    reason = make_exception_outcome("s", ValueError("é" * 5000))["reason"]
    assert len(reason.encode()) <= len("s raised ") + 1024


def test_unprintable_exception_is_reported_by_type_name():
    class UnprintableError(Exception):
        def __str__(self):
            raise RuntimeError

    assert "UnprintableError" in make_exception_outcome("s", UnprintableError())["reason"]
