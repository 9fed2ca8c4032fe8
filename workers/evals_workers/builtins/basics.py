"""The basic built-in scorers: equality, substrings, patterns, length and latency."""

import math
from collections.abc import Callable, Sized
from itertools import takewhile
from operator import eq
from typing import Any, Literal

from evals_core.extraction import TimeLimitedPattern
from evals_core.metrics import Inconclusive, Score
from evals_core.scorers import scorer
from evals_core.text import format_count, get_output_text, to_text
from evals_workers.builtins.answers import answer_scorer
from evals_workers.invocation import require_option
from evals_workers.parsing.values import (
    EMPTY_EXPECTED_OUTCOME,
    MAX_EXCERPT_CHARS,
    ScorerResult,
    ScoringFunction,
    format_excerpt,
    is_json_equal,
    is_null,
    to_text_list,
)
from evals_workers.parsing.words import split_at_word_boundaries

_SPLITTERS_BY_UNIT: dict[str, Callable[[str], Sized]] = {
    "characters": str,
    "words": split_at_word_boundaries,
    "lines": str.splitlines,
}

_NO_LATENCY_OUTCOME = Inconclusive(
    "this output has no latency. For recorded outputs, map a column to `fields.latency_ms`"
)


@answer_scorer(id="exact")
def score_exact(*, ignore_case: bool = False, strip: bool = False) -> ScoringFunction:
    """The output equals `expected`.

    Nothing is normalised by default, and types count: `"4"` is not `4`, nor `true` `1`.

    - `ignore_case`: compare text without regard to letter case.
    - `strip`: ignore white space at both ends of text.
    """

    def score_case(output: Any, expected: Any) -> ScorerResult:
        if type(output) is str and type(expected) is str:
            if strip:
                output, expected = output.strip(), expected.strip()
            if output == expected or (ignore_case and output.casefold() == expected.casefold()):
                return 1.0
        elif is_null(expected):
            return EMPTY_EXPECTED_OUTCOME
        elif is_json_equal(output, expected):
            return 1.0
        return Score(0.0, _describe_mismatch(output, expected))

    return score_case


def _describe_mismatch(output: Any, expected: Any) -> str:
    """Quote both values, starting shortly before their first difference if that is far in."""
    output_text, expected_text = to_text(output), to_text(expected)
    start, context_chars = 0, MAX_EXCERPT_CHARS // 3
    if output_text == expected_text:
        excerpts = f"expected {format_excerpt(expected)}, got {format_excerpt(output)}"
        return f"{excerpts}: only one of them is text"
    if output_text[: 2 * context_chars] == expected_text[: 2 * context_chars]:
        prefix_length = sum(takewhile(bool, map(eq, output_text, expected_text, strict=False)))
        start = max(prefix_length - context_chars, 0)
    return f"expected {format_excerpt(expected, start)}, got {format_excerpt(output, start)}"


@answer_scorer(id="contains")
def score_contains(
    *, value: Any = None, need: Literal["all", "any"] = "all", ignore_case: bool = False
) -> ScoringFunction:
    """The output contains a text, or each of a list of texts.

    - `value`: the text or texts to find. By default, the case's `expected`.
    - `need`: whether the output must contain all members of a list, or any one.
    - `ignore_case`: match without regard to letter case.
    """
    normalize = str.casefold if ignore_case else str

    def score_substrings(output: Any, substrings: list[str]) -> ScorerResult:
        if not substrings:
            return EMPTY_EXPECTED_OUTCOME
        text = normalize(get_output_text(output))
        missing = [substring for substring in substrings if normalize(substring) not in text]
        if not missing or (need == "any" and len(missing) < len(substrings)):
            return 1.0
        return Score(0.0, f"does not contain {', '.join(map(format_excerpt, missing[:10]))}")

    if value is None:
        return lambda output, expected: score_substrings(output, to_text_list(expected))
    values = [value] if value and isinstance(value, str) else to_text_list(value)
    require_option(values, "value", "is empty, and every output contains that. Give some text.")
    return lambda output: score_substrings(output, values)


@answer_scorer(id="regex", reasoning="keep")
def score_regex(*, pattern: str, full: bool = False, ignore_case: bool = False) -> ScoringFunction:
    """A regular expression matches somewhere in the output.

    - `pattern`: in Python's syntax. Flags go inside it, as in `(?s)`.
    - `full`: the pattern must match the whole output.
    - `ignore_case`: match without regard to letter case.
    """
    compiled = TimeLimitedPattern(pattern, path="config.pattern", ignore_case=ignore_case)
    is_match = compiled.has_full_match if full else compiled.has_match
    mismatch_score = Score(0.0, f"does not match /{pattern}/{' in full' if full else ''}")

    def score_case(output: Any) -> ScorerResult:
        try:
            return 1.0 if is_match(get_output_text(output)) else mismatch_score
        except TimeoutError:
            return compiled.make_timeout_outcome()

    return score_case


@answer_scorer(id="length", reasoning="keep")
def score_length(
    *,
    min: int = 0,
    max: int | None = None,
    unit: Literal["characters", "words", "lines"] = "characters",
) -> ScoringFunction:
    """The output's length is within bounds, which are inclusive.

    - `min`: the minimum length.
    - `max`: the maximum length.
    - `unit`: what to count. Words are separated by white space. In a script without spaces,
      each character counts as a word.
    """
    max_length = math.inf if max is None else max
    require_option(min or max is not None, "", 'length needs "min" or "max". Set one.')
    require_option(0 <= min <= max_length, "min", f"must be from 0 to max, not {min}.")
    split_units = _SPLITTERS_BY_UNIT[unit]

    def score_case(output: Any) -> ScorerResult:
        length = len(split_units(get_output_text(output)))
        if min <= length <= max_length:
            return 1.0
        bound = f"under the minimum of {min:,}" if length < min else f"over the maximum of {max:,}"
        return Score(0.0, f"{format_count(length, unit[:-1])}, {bound}")

    return score_case


@scorer(id="latency", factory=True)
def score_latency(*, max_ms: float) -> ScoringFunction:
    """The target's latency is within a budget.

    - `max_ms`: the budget, in milliseconds. It is inclusive.
    """
    require_option(max_ms > 0, "max_ms", f"must be above 0, not {max_ms:g}.")

    def score_case(latency_ms: float | None = None) -> ScorerResult:
        if latency_ms is None or not latency_ms >= 0:
            return _NO_LATENCY_OUTCOME
        if latency_ms <= max_ms:
            return 1.0
        return Score(0.0, f"took {latency_ms:,.6g} ms, over the budget of {max_ms:,.6g} ms")

    return score_case
