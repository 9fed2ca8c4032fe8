"""Equivalence of mathematical answers, by the optional dependency math-verify."""

import logging
import re
import threading
from functools import lru_cache
from typing import Any

from math_verify import parse, verify
from math_verify.errors import TimeoutException

_CACHE_SIZE = 4096
_PROSE_PATTERN = re.compile(r"\$(?<!\\\$)|\\[(\[]|(?<![\\{\w])[A-Za-z]{2,}[ :]+[^\s{]")

# Its only warning is that a call outside the main thread has no timeout of its own.
logging.getLogger("math_verify").setLevel(logging.ERROR)


@lru_cache(maxsize=_CACHE_SIZE)
def is_math_equivalent(expected: str, answer: str, timeout_seconds: int) -> bool:
    """Return whether `answer` equals `expected`, which `parse_math` must be able to parse.

    Raises TimeoutError if a step takes longer than `timeout_seconds`.
    """
    values = parse_math(expected, timeout_seconds), parse_math(answer, timeout_seconds)
    try:
        return bool(
            verify(*values, timeout_seconds=_get_alarm(timeout_seconds), raise_on_error=True)
        )
    except TimeoutException:
        raise TimeoutError from None
    except Exception:  # SymPy raises for operands of different kinds, such as a set and a matrix
        return False


@lru_cache(maxsize=_CACHE_SIZE)
def parse_math(text: str, timeout_seconds: int) -> list[Any]:
    """Return the readings of `text`, which is bare LaTeX or else prose that contains an answer."""
    is_prose = _PROSE_PATTERN.search(re.sub(r"\\(?:text\w*|mbox)\{[^{}]*\}", "", text))
    source = text if is_prose else f"\\boxed{{{text}}}"
    try:
        return list(parse(source, parsing_timeout=_get_alarm(timeout_seconds), raise_on_error=True))
    except TimeoutException:
        raise TimeoutError from None
    except Exception:  # the parser has no exception class of its own
        return []


def _get_alarm(timeout_seconds: int) -> int | None:
    """Return None outside the main thread, where signals fail and the job's timeout applies."""
    return timeout_seconds if threading.current_thread() is threading.main_thread() else None
