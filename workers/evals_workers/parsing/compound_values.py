"""Detection of a number that is a part of a value, such as a tuple, a time or an expression."""

import re

# How much text on each side of a number can make it a part of something else.
_CONTEXT_CHARS = 80

_UNIT_LETTERS = "mgshlLVWNJCF"
_ATTACHED_UNITS = "[kcm]m|[km]g|m[lLs]|ft|in|mi|lb|oz|hr|k[JW]|Hz|[KMGT]B|st|nd|rd|th"
_VARIABLE = r"(?<![^\W\d_]|['\u2019<\\/])[a-zA-Z](?![^\W\d_]|['\u2019])"
_OPERAND_END = rf"(?:[\dπ∞]|[\da-z][)}}]++|\\pi|\\infty|{_VARIABLE})"
_OPERAND_START = rf"(?:[\d(π√]|\\(?:sqrt|pi|[dtc]?frac|infty)|(?![{_UNIT_LETTERS}]){_VARIABLE})"
_OPERATOR = r"""(?:
    [-+/^_<>≤≥≠±\N{MULTIPLICATION SIGN}÷\N{MINUS SIGN}] | [<>]= | \*
  | \\(?:[lg]eq?|neq?|pm|cdot|times|div|cup)(?![a-z]) )"""

# How every left context ends. Checking this first avoids most searches, which are slow.
_CONNECTOR_PATTERN = re.compile(r"(?:[^\w*]|_|[^*]\*|\\[a-z]+|\b(?:and|or|to))\Z")
_MAX_CONNECTOR_CHARS = 6
_LEFT_CONTEXT_PATTERN = re.compile(
    rf"""(?:
      {_OPERAND_END} [ ]* {_OPERATOR} [ ]* [({{]? \$?        # 2 + 3, x > 3, 1012_3
    | \d (?: : | [ ]:[ ] | [ ](?:and|or|to)[ ] \$? )           # 4:30, 2 : 3, 2 or 3
    | [(\[{{] (?:\\[a-z]+|[^\W\d_](?![^\W\d_])|[-\d.,/ {{}}∞])* ,[ ]*  # (2, 3), [x, 3)
    | (?:\\pm|±|\\(?:log|ln|sin|cos|tan)) [ _{{(]*
    )\Z""",
    re.VERBOSE,
)
_RIGHT_CONTEXT_PATTERN = re.compile(
    rf"""
      (?![{_UNIT_LETTERS}]) (?:[a-z](?![^\W\d_]) | \\sqrt | √)   # 6x, 3i
    | [ ]* (?: [+/^<>] | -[ ] | \\(?:[lg]eq?|cdot|times) ) [ ]* {_OPERAND_START}
    | [ ]* , [ ]* -? (?:\\infty|∞|[a-z]) [ ]* (?:\\right)? [)\]]
    """,
    re.VERBOSE,
)

_WORD_PATTERN = re.compile(r"(?<![\\\w\0])(?!(?:sqrt|sin|cos|tan|log|ln|mod|pi)\b)[^\W\d_]{2}")
_MARKUP_PATTERN = re.compile(
    r"""\\(?:text\w*|mbox|math(?:rm|bf)) \s* (?: \{ [^{}\d]* \} (?:\^\{?\d\}?)? )?
    | \\(?:left|right|displaystyle|quad|degree|[,;!%$()\[\] ]) | \^ \{? \\circ \}?
    | \\(?:begin|end)\{[a-z]+\*?\}""",
    re.VERBOSE,
)
_EQUALS_PATTERN = re.compile(r"\\approx|[≈~]")
_ASSIGNMENT_PATTERN = re.compile(r"[^a-zA-Z]*|[\s${]*\\?[a-zA-Z]+(?:[ _]?\{?\w\}?|\(\w+\))?[\s$]*")
_UNIT_SUFFIX_PATTERN = re.compile(
    rf"""\s* (?: {_ATTACHED_UNITS} | [a-zA-Z]{{3,}} | [{_UNIT_LETTERS}] | °[CF] )
    (?:/[a-z]{{1,4}})? (?:\^\{{?\d\}}?|[²³])? [\s$.*}}]*""",
    re.VERBOSE,
)
_MATH_RESIDUE_PATTERN = re.compile(r"[\d^_<>≤≥/√π∞±!|]|\\[a-zA-Z]|[a-zA-Z]")


def is_compound_part(text: str, start: int, end: int) -> bool:
    """Return whether the number at `text[start:end]` is only a part of a larger value.

    In prose, only the characters beside it decide. A text without words must be nothing but that
    number, with an optional `x =` before it and a unit after it.
    """
    before, after = text[max(start - _CONTEXT_CHARS, 0) : start], text[end : end + _CONTEXT_CHARS]
    has_connector = _CONNECTOR_PATTERN.search(before.rstrip(" $({")[-_MAX_CONNECTOR_CHARS:])
    if (has_connector and _LEFT_CONTEXT_PATTERN.search(before)) or _RIGHT_CONTEXT_PATTERN.match(
        after
    ):
        return True
    is_prose = "\\" not in text and _WORD_PATTERN.search(before)
    if is_prose or len(text) > 4 * _CONTEXT_CHARS or "\n" in text.strip():
        return False
    before, after = _MARKUP_PATTERN.sub(" ", text[:start]), _MARKUP_PATTERN.sub(" ", text[end:])
    if _WORD_PATTERN.search(f"{before} \0{after}"):  # letters attached to it are a unit
        return False
    left_side, _, before = _EQUALS_PATTERN.sub("=", before).rpartition("=")
    before = before.rpartition(": ")[2]
    after = "" if _UNIT_SUFFIX_PATTERN.fullmatch(after) else after
    is_equation = not _ASSIGNMENT_PATTERN.fullmatch(left_side.rpartition("=")[2])
    return is_equation or bool(
        _MATH_RESIDUE_PATTERN.search(f"{before.lstrip('_')} {after.rstrip('!_')}")
    )
