"""The answer that a scorer reads from an output with reasoning blocks."""

from typing import Any

from evals_core.metrics import Score
from evals_workers.parsing.reasoning import split_reasoning

UNFINISHED_REASONING_SCORE = Score(0.0, "no answer: the output ends inside a reasoning block")


def extract_answer(output: Any) -> Any:
    """Return `output` without reasoning blocks, or a score of 0 if it never leaves the first."""
    if type(output) is not str:
        return output
    answer, _, is_unclosed = split_reasoning(output)
    return UNFINISHED_REASONING_SCORE if is_unclosed and not answer else answer
