"""Extraction of the final number in a text, and exact comparison of numbers.

Values are decimals, which represent any number of digits and any exponent at no extra cost. Every
repetition in the patterns is bounded or consumes what it scans, so matching takes linear time.
"""

import re
import unicodedata
from collections import deque
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any, NamedTuple

from evals_core.text import to_text
from evals_workers.parsing.compound_values import is_compound_part
from evals_workers.parsing.final_answers import extract_boxed_answer

_EXACT_CONTEXT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])
_ROUNDED_CONTEXT = Context(prec=60, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])
_ONE, _NAN = Decimal(1), Decimal("NaN")
_MAX_POWER_DIGITS = 100_000
# How far a number can extend beyond its last digit, as with "}" or " million".
_MAX_SUFFIX_CHARS = 60
_MAX_EXCERPT_MARGIN = 12
_EXPONENTS_BY_WORD = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_EXPONENTS_BY_SUFFIX = {"k": 3, "K": 3, "M": 6, "B": 9, "bn": 9}

# Fragments for the verbose `_TOKEN_PATTERN`.
_MINUS_SIGNS = "\\-\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}"
_SUPERSCRIPT_DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_VULGAR_FRACTIONS = "¼-¾⅐-⅞"
_THOUSANDS_SEPARATOR = r"(?:,(?:\\!)?|\{,\}|\\,|[ '_\u2019\u00a0\u2009\u202f])"
_UNSIGNED = rf"""(?:
    (?: (?!0)\d{{1,3}} (?:,\d\d){{0,8}} (?:{_THOUSANDS_SEPARATOR}\d{{3}}(?!\d))+ | \d+ ) (?:\.\d+)?
  | (?<![\w.])\.\d+ )"""
_SIGNED = rf"[{_MINUS_SIGNS}+]?{_UNSIGNED}"
_EXPONENT = rf"""(?:
    (?:\^|\*\*) (?: \{{[ ]?{_SIGNED}[ ]?\}} | \({_SIGNED}\) | {_SIGNED} )
  | ⁻?[{_SUPERSCRIPT_DIGITS}]+ )"""
_NEGATION = rf"""(?:
    (?: (?<=[={{($]) | (?<==[ ]) ) [{_MINUS_SIGNS}][ ]  # spaced, where it is not a dash or bullet
  | (?<![0-9A-Za-z)\]%{_MINUS_SIGNS}]) [{_MINUS_SIGNS}]
  | [Nn]egative[ ] | (?<!\d[ ]) [Mm]inus[ ] )"""
_CURRENCY = r"(?:\\?[$€£¥₹₩₽]|USD|EUR|GBP|Rs\.?)"

# The first three alternatives have no group: they consume digits that are not a number.
_TOKEN_PATTERN = re.compile(
    rf"""
    (?=[\d.\\{_MINUS_SIGNS}$€£¥₹₩₽√{_VULGAR_FRACTIONS}^_mMnNUEGR])
    (?:
      (?<=[^\W\d_]|[}})]) [\^_] (?:\{{[^{{}}]{{0,20}}\}}|[{_MINUS_SIGNS}]?\d+)     # m^2, x_1
    | (?<=[A-Za-z]) \d+ (?:\.\d+)*                                          # CO2, v1.5
    | \d+ (?:\.\d+){{2,}}                                                   # 1.2.3
    | (?P<number>
        (?P<minus> {_NEGATION} [*_`]{{0,3}} )?
        (?: {_CURRENCY} | (?P<command>\\(?!sqrt|[dtc]?frac)[a-z]{{2,12}})
            (?P<inner_minus>[{_MINUS_SIGNS}])? )?
        (?P<root> (?:\\sqrt(?:\[\d\])?|√) [ ]? [{{(]? )?
        (?:
          (?: (?P<integer_part>\d{{1,9}}) [ ]? )?
          (?: \\[dtc]?frac
              [ ]? (?: \{{ [ ]?(?P<numerator>{_SIGNED})[ ]? \}} | (?P<numerator_digit>\d) )
              [ ]? (?: \{{ [ ]?(?P<denominator>{_SIGNED})[ ]? \}} | (?P<denominator_digit>\d) )
            | (?P<vulgar>[{_VULGAR_FRACTIONS}])
            | (?<=\d[ ]) (?P<mixed_numerator>\d{{1,2}}) / (?P<mixed_denominator>\d{{1,3}})
              (?![\d/]|[.,]\d) )
        | \d{{1,4}}/\d{{1,2}}/ (?P<year>\d+)
        | (?P<decimal>{_UNSIGNED})
          (?: [eE] (?P<exponent>[{_MINUS_SIGNS}+]?\d+)
            | [ ]? (?:[x\N{{MULTIPLICATION SIGN}}*·]|\\times|\\cdot) [ ]?
              10 (?P<power_of_ten>{_EXPONENT})
            | (?P<power>{_EXPONENT})
            | [ ]? [/\N{{FRACTION SLASH}}] [ ]? (?P<divisor>{_SIGNED}) )?
        | \\[dtc]?frac (?P<symbolic> (?: \{{ (?:[^{{}}]|\{{[^{{}}]{{0,40}}\}}){{0,40}} \}} ){{2}} )
        )
        (?: [ ]? (?P<pi>\\pi\b|π)
          | (?:[ \u00a0\u202f]|\\,)? (?P<percent>\\?[%\uff05]|per[ ]?cent\b)
          | [ ] (?P<scale>(?i:{"|".join(_EXPONENTS_BY_WORD)}))\b
          | (?P<short_scale>{"|".join(_EXPONENTS_BY_SUFFIX)})\b )?
      )
    )""",
    re.VERBOSE,
)
_LAST_DIGIT_PATTERN = re.compile(rf"(?s:.*)[\d{_VULGAR_FRACTIONS}]")
_LAST_DELIMITER_PATTERN = re.compile(r"(?s:.*)(?:[\n=:]|[.,] | is )")
_NON_NUMERIC_PATTERN = re.compile(rf"[^\d.{_MINUS_SIGNS}]")
_MINUS_PATTERN = re.compile(f"[{_MINUS_SIGNS}]")
_DIGIT_SEPARATOR_PATTERN = re.compile(r"(?<=\d)[.,](?=\d)")


class ParsedNumber(NamedTuple):
    """The value `numerator / denominator`, as parsed from `text`.

    `scale_exponent` is the power of ten that a suffix such as "%" or "million" adds. A number that
    cannot be evaluated, such as a square root, has a NaN numerator. So does one that `is_compound`:
    a part of a tuple, a time or an expression.
    """

    text: str
    numerator: Decimal
    denominator: Decimal = _ONE
    scale_exponent: int = 0
    is_compound: bool = False

    @property
    def is_finite(self) -> bool:
        return self.numerator.is_finite() and self.denominator.is_finite() and self.denominator != 0


def extract_final_number(value: Any, decimal_comma: bool = False) -> ParsedNumber | None:
    """Return the boxed or else the last number in `value`. With `decimal_comma`, "1,5" is 1.5."""
    if type(value) is int or type(value) is float:
        number = Decimal(value if type(value) is int else repr(value))
        return ParsedNumber(str(number), number)
    text = to_text(value)
    if "\\" in text and (boxed_answer := extract_boxed_answer(text)) is not None:
        text = boxed_answer if boxed_answer.isdecimal() else f"{{{boxed_answer}}}"
    if decimal_comma:
        text = _DIGIT_SEPARATOR_PATTERN.sub(lambda match: "." if match[0] == "," else ",", text)
    prefix, _, last_word = text.rpartition(" ")
    if last_word.isdecimal() and (not prefix or prefix.endswith((":", "#", " is"))):  # fast path
        return ParsedNumber(last_word, Decimal(last_word))
    if not (last_digit := _LAST_DIGIT_PATTERN.match(text)):
        return None
    # No number spans a delimiter, so the text before the last one rarely needs to be searched.
    delimiter = _LAST_DELIMITER_PATTERN.match(text, 0, last_digit.end())
    start, end = delimiter.end() if delimiter else 0, last_digit.end() + _MAX_SUFFIX_CHARS
    token = _find_last_token(text, start, end) or _find_last_token(text, 0, start)
    if token and is_compound_part(text, max(token.start(), token.end("command")), token.end()):
        excerpt = text[
            max(token.start() - _MAX_EXCERPT_MARGIN, 0) : token.end() + _MAX_EXCERPT_MARGIN
        ]
        return ParsedNumber(excerpt.strip(), _NAN, is_compound=True)
    return token and _parse_token(token)


def is_number_close(
    actual: ParsedNumber, expected: ParsedNumber, abs_tol: Decimal, rel_tol: Decimal
) -> bool:
    """Return whether `actual` is within the absolute or the relative tolerance of `expected`.

    `rel_tol` is relative to `expected`. A scale that only one side has is optional, so 50% equals
    both 50 and 0.5.
    """
    if not actual.is_finite:
        return False
    shift = actual.scale_exponent - expected.scale_exponent
    scales_conflict = shift and actual.scale_exponent and expected.scale_exponent
    if not scales_conflict and _is_within_tolerance(actual, expected, abs_tol, rel_tol):
        return True
    if not shift:
        return False
    numerator = _EXACT_CONTEXT.scaleb(actual.numerator, shift)
    rescaled = ParsedNumber(actual.text, numerator, actual.denominator)
    return _is_within_tolerance(rescaled, expected, abs_tol, rel_tol)


def _is_within_tolerance(
    actual: ParsedNumber, expected: ParsedNumber, abs_tol: Decimal, rel_tol: Decimal
) -> bool:
    """Compare the two fractions by cross-multiplication, ignoring their scales."""
    multiply = _EXACT_CONTEXT.multiply
    left = multiply(actual.numerator, expected.denominator)
    right = multiply(expected.numerator, actual.denominator)
    if left == right or not (abs_tol or rel_tol):
        return left == right
    common_denominator = multiply(actual.denominator, expected.denominator)
    margins = multiply(abs_tol, common_denominator), multiply(rel_tol, right)
    return _ROUNDED_CONTEXT.subtract(left, right).copy_abs() <= max(map(Decimal.copy_abs, margins))


def _find_last_token(text: str, start: int, end: int) -> re.Match[str] | None:
    tokens = (token for token in _TOKEN_PATTERN.finditer(text, start, end) if token.lastgroup)
    return next(iter(deque(tokens, maxlen=1)), None)


def _parse_token(token: re.Match[str]) -> ParsedNumber:
    if token["year"]:
        return ParsedNumber(token["year"], Decimal(token["year"]))
    if token["root"] or token["pi"] or token["symbolic"]:
        return ParsedNumber(token[0], _NAN, is_compound=True)
    parse_magnitude = _parse_decimal_token if token["decimal"] else _parse_fraction_token
    numerator, denominator = parse_magnitude(token)
    if token["minus"] or token["inner_minus"]:
        numerator = numerator.copy_negate()
    scale = -2 if token["percent"] else _EXPONENTS_BY_WORD.get((token["scale"] or "").lower(), 0)
    scale = _EXPONENTS_BY_SUFFIX.get(token["short_scale"], scale)
    return ParsedNumber(token[0], numerator, denominator, scale)


def _parse_decimal_token(token: re.Match[str]) -> tuple[Decimal, Decimal]:
    """Return the numerator and denominator of a decimal with an optional exponent or divisor."""
    value = _parse_decimal(token["decimal"])
    if exponent_text := token["exponent"] or token["power_of_ten"]:
        return _EXACT_CONTEXT.scaleb(value, _parse_decimal(exponent_text)), _ONE
    if token["power"]:
        exponent = _parse_decimal(token["power"])
        is_too_large = exponent.copy_abs() > _MAX_POWER_DIGITS // len(token["decimal"])
        if is_too_large or exponent != exponent.to_integral_value():
            return _NAN, _ONE
        power = _EXACT_CONTEXT.power(value, exponent.copy_abs())
        return (_ONE, power) if exponent < 0 else (power, _ONE)
    return value, _parse_decimal(token["divisor"]) if token["divisor"] else _ONE


def _parse_fraction_token(token: re.Match[str]) -> tuple[Decimal, Decimal]:
    """Return the numerator and denominator of a LaTeX, Unicode or mixed fraction."""
    if token["vulgar"]:
        terms = unicodedata.normalize("NFKC", token["vulgar"]).split("\N{FRACTION SLASH}")
    else:
        terms = [
            token["numerator"] or token["numerator_digit"] or token["mixed_numerator"],
            token["denominator"] or token["denominator_digit"] or token["mixed_denominator"],
        ]
    numerator, denominator = map(_parse_decimal, terms)
    integer_part = Decimal(token["integer_part"] or 0)
    return _EXACT_CONTEXT.fma(integer_part, denominator, numerator), denominator


def _parse_decimal(text: str) -> Decimal:
    if not text.isdecimal():
        text = _NON_NUMERIC_PATTERN.sub("", unicodedata.normalize("NFKC", text))
        text = _MINUS_PATTERN.sub("-", text)
    return Decimal(text)
