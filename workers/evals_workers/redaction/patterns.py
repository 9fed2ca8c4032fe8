"""Masking of secrets by their format or their context, whatever their value.

Every pattern runs in linear time: a repetition is bounded, or a match that has scanned it cannot
fail. A pattern is compiled and run only if the text contains one of its keywords.
"""

import re

from evals_workers.redaction import heuristics

MASK = "***"

_MAX_JUDGED_CHARS = 48
# Every format has a run of this many word characters or hyphens.
_MIN_TOKEN_CHARS = 15
_TOKEN_SUFFIXES_BY_PREFIX = {
    "sk-": r"[\w-]{16,}",
    "sk_": r"(?:live|test)_\w{16,}",
    "rk_": r"(?:live|test)_\w{16,}",
    "gsk_": r"[A-Za-z0-9]{20,}",
    "xai-": r"[A-Za-z0-9]{20,}",
    "gh": r"[pousr]_[A-Za-z0-9]{20,}",
    "github_pat_": r"\w{20,}",
    "glpat-": r"[\w-]{20,}",
    "xox": r"[abeprs]-[\w-]{10,}",
    "AKIA": r"[A-Z0-9]{16}",
    "ASIA": r"[A-Z0-9]{16}",
    "AIza": r"[\w-]{35}",
    "ya29.": r"[\w-]{20,}",
    "hf_": r"[A-Za-z0-9]{30,}",
    "npm_": r"[A-Za-z0-9]{30,}",
    "pypi-": r"AgE[\w-]{30,}",
    "eyJ": r"[\w-]{8,2048}+\.eyJ[\w-]{8,8192}+\.[\w-]+",
}
# The prefix precedes the lookbehind, because `re` searches fastest for a leading literal.
_TOKEN_PATTERNS_BY_PREFIX = {
    prefix: rf"{re.escape(prefix)}(?<![A-Za-z0-9]{re.escape(prefix)}){suffix}"
    for prefix, suffix in _TOKEN_SUFFIXES_BY_PREFIX.items()
}
_PRIVATE_KEY = (
    r"(?s)(-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----)(.*?)(?=-----END |\ndiff --git |\n@@ |\Z)"
)
_PRIVATE_KEY_LINE = r"(?<![^\s])([+-]?)[^\s]{2,}"
_URL_PASSWORD = r"(://[^/\s:@]{0,256}+:)[^/\s]{1,1024}(?=@)"
_URL_PATH = r"""(://[^/\s]{0,1024}+)(/[^\s?#"'<>\\)]*)"""
_URL_QUERY = r"""\?[\w.%-]{1,64}+=[^\s#"'<>\\)]*"""
_AUTHORIZATION = (
    r"""(?i)(bearer |authorization\\?["']?: ?\\?["']?(?:basic|token) )([\w.~+/=-]{8,})"""
)
_ASSIGNMENT = r"""(?x)
    (?<![\w-]) (?P<name>[\w-]{1,64}+)
    (?P<operator>\\?["']?[ ]?[:=][ ]?(?P<quote>\\?["'])? | (?<=\w)(?=[ ][^\s-])[ ])
    (?=(?P<value>(?(quote)[^"'\\\n]{1,512}+|[^\s"'\\,;&{}\[\]]{1,512}+)))
"""
_KEYWORDS = ("key", "token", "secret", "pass", "credential", "auth", "bearer")
_KEYWORD_PATTERN = "|".join(_KEYWORDS)

_CHARACTER_CLASSES = bytes(
    ord("w" if chr(code).isalnum() or chr(code) in "_-" else " ") for code in range(256)
)
_TOKEN_RUN = b"w" * _MIN_TOKEN_CHARS


def mask_matches(text: str) -> str:
    """Mask tokens, private keys, the secrets of URLs, and values that are labelled as secrets."""
    if "PRIVATE KEY-" in text:
        text = re.sub(_PRIVATE_KEY, _mask_private_key, text)
    if _TOKEN_RUN in text.encode("ascii", "replace").translate(_CHARACTER_CLASSES):
        for prefix, pattern in _TOKEN_PATTERNS_BY_PREFIX.items():
            if prefix in text:
                text = re.sub(pattern, MASK, text)
    if "://" in text:
        text = re.sub(_URL_PATH, _mask_url_path, re.sub(_URL_PASSWORD, rf"\1{MASK}", text))
    if "=" in text and "?" in text:
        text = re.sub(_URL_QUERY, _mask_url_query, text)
    lowercase_text = text.lower()
    for keyword in _KEYWORDS:
        if keyword in lowercase_text:
            return "\n".join(map(_mask_labelled_values, text.split("\n")))
    return text


def _mask_private_key(match: re.Match[str]) -> str:
    return match[1] + re.sub(_PRIVATE_KEY_LINE, rf"\1{MASK}", match[2])


def _mask_url_path(match: re.Match[str]) -> str:
    segments = match[2].split("/")
    return match[1] + "/".join(MASK if heuristics.is_random(part) else part for part in segments)


def _mask_url_query(match: re.Match[str]) -> str:
    parameters = []
    for parameter in match[0].split("&"):
        name, _, value = parameter.partition("=")
        is_secret = heuristics.is_opaque(value) or heuristics.is_named_secret(name[:64], value)
        parameters.append(f"{name}={MASK}" if is_secret else parameter)
    return "&".join(parameters)


def _mask_labelled_values(line: str) -> str:
    if not re.search(_KEYWORD_PATTERN, line.lower()):
        return line
    line = re.sub(_AUTHORIZATION, _mask_authorization, line)
    parts: list[str] = []
    end = 0
    # The value is in a lookahead, since one that is not secret may contain another assignment.
    for match in re.finditer(_ASSIGNMENT, line):
        if match.start("value") >= end and _is_secret_assignment(match):
            parts += line[end : match.start("value")], MASK
            end = match.end("value")
    return "".join(parts) + line[end:]


def _mask_authorization(match: re.Match[str]) -> str:
    is_prose = match[1].lower() == "bearer " and not heuristics.is_distinctive(match[2].strip("."))
    return match[0] if is_prose else match[1] + MASK


def _is_secret_assignment(match: re.Match[str]) -> bool:
    name, operator, value = match["name"], match["operator"], match["value"][:_MAX_JUDGED_CHARS]
    if operator == " " and not name.startswith("--"):
        return False
    if not re.search(_KEYWORD_PATTERN, name.lower()):
        return False
    # Code and prose look like assignments too: `token = next(tokens)`, "pass: 0.875".
    is_code = not match["quote"] and re.match(r"[\w.]+[(<]|[$<]|\d+\.\d+\W*$", value)
    is_literal = match["quote"] or operator in ("=", " ")
    # A bare "key" usually names the key of a mapping.
    is_guess = not is_literal or name.lower() == "key"
    has_digit = any(map(str.isdigit, value))
    if is_code or (is_guess and not (has_digit or heuristics.is_random(value))):
        return False
    return heuristics.is_named_secret(name, value)
