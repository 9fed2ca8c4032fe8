import pytest

from evals_core import Inconclusive, extraction, scorer
from evals_core.errors import InvalidSuiteError
from evals_workers.builtins.basics import (
    score_contains,
    score_exact,
    score_latency,
    score_length,
    score_regex,
)
from evals_workers.redaction import register_secret


@pytest.mark.parametrize(
    ("output", "expected"),
    [("4", 4), (True, 1), ([True], [1]), ("a ", "a"), ("A", "a"), ([None], [""])],
)
def test_exact_does_not_normalize_by_default(output, expected):
    assert score_exact(output, expected).value == 0
    assert score_exact(output, output) == 1


def test_exact_applies_strip_and_ignore_case():
    assert score_exact.using(strip=True, ignore_case=True)(" STRASSE\n", "straße") == 1


def test_exact_reason_quotes_first_difference_of_long_texts():
    reason = score_exact("x" * 500 + "cat", "x" * 500 + "dog").reason
    assert "xdog'" in reason
    assert "xcat'" in reason


def test_exact_reason_redacts_secret_before_truncation():
    register_secret("sk-" + "q" * 40)
    assert "sk-q" not in score_exact("x" * 40 + "sk-" + "q" * 40, "other").reason


def test_contains_matches_all_or_any_substrings():
    assert score_contains("Paris, France", ["Paris", "France"]) == 1
    assert score_contains("Paris", ["Paris", "France"]).reason == "does not contain 'France'"
    assert score_contains.using(need="any", ignore_case=True)("PARIS", ["paris", "x"]) == 1
    assert score_contains.using(value=0)("10") == 1
    assert isinstance(score_contains("anything", ""), Inconclusive)


def test_regex_matches_partially_or_fully():
    assert score_regex.using(pattern=r"\d+")("a1") == 1
    assert score_regex.using(pattern=r"\d+", full=True)("a1").value == 0


def test_regex_timeout_is_inconclusive(monkeypatch):
    monkeypatch.setattr(extraction, "MAX_SEARCH_SECONDS", 0.05)
    assert isinstance(score_regex.using(pattern=r"^(a|aa)+$")("a" * 80 + "!"), Inconclusive)
    assert isinstance(score_exact.using(extract=r"^(a|aa)+$")("a" * 80 + "!", "a"), Inconclusive)


def test_length_bounds_are_inclusive():
    score_two_words = score_length.using(min=2, max=2, unit="words")
    assert score_two_words("a  b") == 1
    assert score_two_words("a b c").reason == "3 words, over the maximum of 2"


@pytest.mark.parametrize(
    "declaration",
    [score_length.using(min=1), score_contains.using(value="null"), score_regex.using(pattern=".")],
)
def test_null_output_is_scored_as_empty_text(declaration):
    assert declaration(None).value == 0


def test_latency_budget_is_inclusive():
    score_within_budget = score_latency.using(max_ms=200)
    assert score_within_budget(200) == 1
    assert score_within_budget(250.5).reason == "took 250.5 ms, over the budget of 200 ms"
    assert isinstance(score_within_budget(None), Inconclusive)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (score_regex.using(pattern="("), "config.pattern: is not a regular expression"),
        (score_regex, 'needs "pattern"'),
        (score_length, 'needs "min" or "max"'),
        (score_length.using(min=5, max=2), "config.min"),
        (score_contains.using(value=""), "config.value: is empty"),
        (score_exact.using(ignorecase=True), 'Did you mean "ignore_case"'),
        (score_exact.using(extract=5), "config.extract"),
        (score_latency.using(max_ms=1, extract="x"), "does not read the output"),
    ],
)
def test_invalid_options_are_rejected(declaration, message):
    with pytest.raises(InvalidSuiteError, match=message):
        declaration.validate()


def test_extraction_uses_last_match():
    score_answer = score_exact.using(extract=r"answer is (\w+)")
    assert score_answer("The answer is no. No, the answer is yes.", "yes") == 1
    assert score_answer("yes", "yes").reason == r"no answer: nothing matches /answer is (\w+)/"


def test_extraction_preserves_batch_order():
    @scorer(batch=8, config={"extract": r"\d"})
    def score_tenths(output):
        return [int(digit) / 10 for digit in output]

    first, unmatched, last = score_tenths(["a1", "b", "c3"])
    assert (first, unmatched.value, last) == (0.1, 0, 0.3)
