"""A parser for data as Python prints it, which is how pandas writes list and dict cells to CSV.

`ast.literal_eval` does not suffice: it rejects `nan` and `array(...)`, and it reads the NumPy array
`['a' 'b']` as `['ab']`.
"""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from evals_core.limits import MAX_NESTING_DEPTH
from evals_core.serialization import decode_json

_TOKEN_PATTERN = re.compile(
    r"""
    '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+"
    | dtype=[\w<>'"]++
    | [\w.+-]++\(?
    | [^\s,]
    """,
    re.VERBOSE | re.DOTALL,
)
_WRAPPER_PATTERN = re.compile(r"(?:np\.\w+|array)\(")
_NUMBER_PATTERN = re.compile(r"-?(?:\d+\.?\d*(?:e[-+]?\d+)?|inf)|nan")
_CONSTANTS = {"None": None, "True": True, "False": False, "np.True_": True, "np.False_": False}
_CLOSING_TOKENS = {"[": "]", "(": ")", "{": "}"}


def parse_data_literal(text: str) -> Any:
    """Parse `text` as JSON, or else as a Python or NumPy literal. Tuples and sets become lists.

    Raises ValueError if it is neither.
    """
    try:
        return decode_json(text)
    except ValueError:
        tokens = (match[0] for match in _TOKEN_PATTERN.finditer(text))
        value = _parse_value(next(tokens, ""), tokens, depth=0)
        if (extra_token := next(tokens, None)) is not None:
            raise ValueError(f"unexpected {extra_token[:20]!r} after the value") from None
        return value


def parse_collection(value: Any) -> Any:
    """Parse `value` if it is the text of a list or a mapping, and otherwise return it unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return parse_data_literal(value)
    return value


def _parse_value(token: str, tokens: Iterator[str], depth: int) -> Any:
    if depth > MAX_NESTING_DEPTH:
        raise ValueError(f"nested deeper than the limit of {MAX_NESTING_DEPTH} levels")
    if token in _CLOSING_TOKENS:
        keys, values = _parse_members(tokens, _CLOSING_TOKENS[token], depth + 1)
        is_mapping = keys or (token == "{" and not values)
        return dict(zip(keys, values, strict=True)) if is_mapping else values
    if _WRAPPER_PATTERN.fullmatch(token):
        _, [value] = _parse_members(tokens, ")", depth + 1)
        return value
    if len(token) > 1 and token[0] in "'\"":
        return _parse_string(token)
    if _NUMBER_PATTERN.fullmatch(token):
        return int(token) if token.lstrip("-").isdecimal() else float(token)
    if token in _CONSTANTS:
        return _CONSTANTS[token]
    raise ValueError(f"unexpected {token[:20]!r}" if token else "unexpected end of text")


def _parse_members(
    tokens: Iterator[str], closing_token: str, depth: int
) -> tuple[list[str], list[Any]]:
    """Return the keys, if any, and the values up to `closing_token`."""
    keys: list[str] = []
    values: list[Any] = []
    while (token := next(tokens, "")) != closing_token:
        if token == ":" and closing_token == "}" and len(values) == len(keys) + 1:
            keys.append(str(values.pop()))
        elif not token.startswith("dtype="):
            values.append(_parse_value(token, tokens, depth))
    return keys, values


def _parse_string(token: str) -> str:
    if "\\" not in token:
        return token[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escape sequences
            return str(ast.literal_eval(token))
    except SyntaxError as error:
        raise ValueError(error.msg) from None
