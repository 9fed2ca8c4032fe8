"""The choice of a built-in scorer by the form of the values, never by the score it would give."""

import re
from statistics import median
from typing import Any, NamedTuple

from evals_core.errors import InvalidSuiteError
from evals_orchestrator.cases.spec import to_key_text
from evals_workers.parsing.literals import parse_collection

_MAX_SHORT_ANSWER_WORDS = 6
_CHOICE_LETTER_PATTERN = re.compile(r"\(?[A-J]\)?")
_NUMBER_PATTERN = re.compile(r"(?:(?:A:|####) *)?[-+]?[$€£]?(?:0|[1-9][\d,]*)(?:\.\d+)?%?")
_LATEX_PATTERN = re.compile(r"\\(?:d?frac|sqrt|boxed|pi|left|begin|circ|infty)\b")
_STATED_ANSWER_PATTERN = r"(?i)answer(?: is:?|:) *(.+)"
_TOOL_CALL_KEYS = {"arguments", "function", "args", "tool_calls"}


class InferredScorer(NamedTuple):
    """A built-in scorer for a new suite, and the `reason` for choosing it, which `init` prints."""

    name: str
    builtin_id: str
    options: dict[str, Any]
    reason: str


def infer_scorer(expected: list[Any], outputs: list[Any], has_entry_point: bool) -> InferredScorer:
    """Return a scorer for these values. Raises InvalidSuiteError if they could mean several."""
    if any(isinstance(value, list) for value in expected):
        if scorer := _infer_list_scorer(expected, list(map(parse_collection, outputs))):
            return scorer
        expected = [item for value in expected for item in _to_list(value)]  # accepted answers
    references = [to_key_text(value).strip() for value in expected if value not in (None, "")]
    responses = list(map(to_key_text, outputs))
    if not references:
        return InferredScorer("answered", "length", {"min": 1}, "there is nothing to compare with")
    if has_entry_point and all("assert" in text for text in references):
        indented_count = sum(text.lstrip("\n").startswith((" ", "\t")) for text in responses)
        options = {"continues_input": True} if indented_count > len(responses) / 2 else {}
        return InferredScorer("passes", "python_tests", options, "the expected values are tests")
    if all(isinstance(value, dict) for value in expected):
        return InferredScorer("correct", "json_fields", {}, "the expected values are mappings")
    if all(map(_CHOICE_LETTER_PATTERN.fullmatch, references)):
        return InferredScorer("correct", "choice", {}, "the expected values are options' letters")
    if all(_NUMBER_PATTERN.fullmatch(text.rpartition("\n")[2]) for text in references):
        return InferredScorer("correct", "number", {}, "the expected values end in a number")
    if any(map(_LATEX_PATTERN.search, references)):
        return InferredScorer("correct", "math", {}, "the expected values contain LaTeX")
    return _infer_text_scorer(references, responses)


def infer_choice_scorer(expected: list[Any], options: list[Any]) -> InferredScorer:
    """Return `choice` for cases that have `options`, checking where numeric answers start."""
    scorer = InferredScorer("correct", "choice", {}, "the cases have options")
    texts = list(map(to_key_text, expected))
    are_lists = all(isinstance(item, list) and not isinstance(item[0], dict) for item in options)
    if not (are_lists and all(map(str.isdecimal, texts))):
        return scorer
    pairs = zip(expected, options, strict=False)
    if all(isinstance(value, str) and value in map(to_key_text, item) for value, item in pairs):
        return scorer  # the answers are the options' own texts
    indexes, option_count = set(map(int, texts)), max(map(len, options))
    first_indexes = [
        first for first in (0, 1) if indexes <= set(range(first, first + option_count))
    ]
    # In data sets, an integer is an index from 0 unless the rows show otherwise.
    if len(first_indexes) == 1 or (first_indexes and type(expected[0]) is int):
        return scorer._replace(options={"first_index": first_indexes[0]})
    raise InvalidSuiteError(
        "has numbers as answers, and they do not show whether the first option is 0 or 1. Pass "
        "--scorer choice, and set its option `first_index` in the suite file."
    )


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _infer_list_scorer(expected: list[Any], outputs: list[Any]) -> InferredScorer | None:
    """Return a scorer for lists that are not accepted answers, or None if they are."""
    items = [item for value in [*expected, *outputs] for item in _to_list(value)]
    if any(isinstance(item, dict) and _TOOL_CALL_KEYS & item.keys() for item in items):
        return InferredScorer("correct", "tool_calls", {}, "the values are tool calls")
    if any(isinstance(value, list) for value in outputs):
        raise InvalidSuiteError(
            "has lists as both expected values and outputs, which could be rankings or answers. "
            "Pass --scorer with a built-in, such as recall_at_k or json_fields."
        )
    return None


def _infer_text_scorer(references: list[str], responses: list[str]) -> InferredScorer:
    reference_word_count = median(len(text.split()) for text in references)
    if reference_word_count <= _MAX_SHORT_ANSWER_WORDS:
        stated_count = sum(bool(re.search(_STATED_ANSWER_PATTERN, text)) for text in responses)
        if stated_count > len(responses) / 2:
            options = {"extract": _STATED_ANSWER_PATTERN}
            reason = "the outputs state a short answer"
            return InferredScorer("correct", "normalized", options, reason)
        response_word_count = median(len(text.split()) for text in responses or [""])
        if response_word_count <= reference_word_count + 1:
            return InferredScorer("correct", "normalized", {}, "the answers are a few words")
        if min(map(len, references)) > len("yes"):  # shorter texts occur inside other words
            reason = "the outputs are longer than the expected values"
            return InferredScorer("correct", "contains", {"ignore_case": True}, reason)
    return InferredScorer("overlap", "token_f1", {}, "the answers are free text")
