"""Extraction of the answer that a response marks as final, with LaTeX's `\\boxed`."""

import re

_BOX_PATTERN = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+(?P<unbraced>[^\s$]+))")
_TRAILING_SPACE_PATTERN = re.compile(r"\\[,;!]\Z")
_BRACE_PATTERN = re.compile(r"\\.|[{}]", re.DOTALL)


def extract_boxed_answer(text: str) -> str | None:
    """Return the content of the last box in `text`, if any. An unclosed box gives ""."""
    if "\\" not in text or (start := max(text.rfind("\\boxed"), text.rfind("\\fbox"))) < 0:
        return None
    if not (box := _BOX_PATTERN.match(text, start)):
        return None
    if box["unbraced"]:
        return box["unbraced"]
    depth = 1
    for brace in _BRACE_PATTERN.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return _TRAILING_SPACE_PATTERN.sub("", text[box.end() : brace.start()].strip())
    return ""
