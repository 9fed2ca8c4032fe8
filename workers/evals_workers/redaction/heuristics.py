"""Heuristics that tell a secret from an ordinary value, by its name and by its characters.

Patterns are compiled on first use, since most runs never redact anything.
"""

import re
from collections.abc import Iterator
from urllib.parse import unquote

# Masking shorter values, such as "1" or "true", would corrupt ordinary text.
_MIN_MASKED_CHARS = 6
_MIN_DISTINCTIVE_CHARS = 8
_MIN_RANDOM_CHARS = 16
_MIN_RANDOM_RUN_CHARS = 12
_MAX_WORD_CHARS = 20

_SEGMENT = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+"
_PASSWORD_NAME = r"(?:^|_)(?:PASS|\w*PASS(?:WORD|WD|PHRASE)|\w*SECRET)(?:_|$)|_PWD?(?:_|$)"
_KEY_NAME = (
    r"(?:^|_)(?:KEY|TOKEN|CREDENTIALS?|AUTH|AUTHORIZATION|PAT|WEBHOOK|COOKIE|SIG|SIGNATURE)(?:_|$)"
    r"|(?:AI|API|ACCESS|AUTH|PRIVATE|SECRET)(?:KEY|TOKEN)(?:_|$)"
)
# A name that describes a secret, or a key of a data structure.
_DESCRIPTIVE_NAME = (
    r"_(?:DIR|ENV|ERROR|FILE|HEADER|HOST|METHOD|MODE|NAME|PATH|REGION|SOCK|TYPE|USER|VERSION)$"
    r"|(?:^|_)(?:CACHE|FOREIGN|GROUP|OBJECT|PARTITION|PRIMARY|PUBLIC|ROUTING|SHARD|SORT)_KEY$"
)
_DIGEST_NAME = r"(?:^|_)(?:CHECKSUM|COMMIT|DIGEST|HASH|ID|MD|REF|REV|REVISION|SHA|UUID)(?:_|$)"
_DIGEST = r"(?:sha\d+:)?[0-9a-fA-F-]+"
_COMMIT_HASH = r"(?<![0-9A-Za-z])[0-9a-f]{40}(?![0-9A-Za-z])"
_URL = r"[A-Za-z][A-Za-z0-9+.-]*://(?:([^/?#]*)@)?[^/?#]*([^?#]*)\??([^#]*)"
# Local model servers accept any key, and their manuals suggest combinations of these words.
_PLACEHOLDER_WORD = (
    r"a|any|api|dummy|empty|example|fake|here|is|key|lm|local|needed|no|none|not|placeholder"
    r"|required|set|sk|studio|test|token|unused|used|x+|your"
)


def is_maskable(value: str, *, is_password: bool) -> bool:
    """Return whether messages should lose `value`, which is a password or else a key."""
    if len(value) < _MIN_MASKED_CHARS or _is_path(value):
        return False
    return is_password or not _is_ordinary(value)


def is_distinctive(value: str) -> bool:
    """Return whether a text that contains `value` can only have copied it."""
    return len(value) >= _MIN_DISTINCTIVE_CHARS and is_maskable(value, is_password=False)


def is_named_secret(name: str, value: str) -> bool:
    """Return whether `name`, such as DB_PASS or apiKey, declares that `value` is a secret."""
    name = _normalize_name(name)
    if re.search(_DESCRIPTIVE_NAME, name):
        return False
    is_password = bool(re.search(_PASSWORD_NAME, name))
    has_secret_name = is_password or bool(re.search(_KEY_NAME, name))
    return has_secret_name and is_maskable(value, is_password=is_password)


def is_random(value: str) -> bool:
    """Return whether `value` has a part with the entropy of a generated key.

    Paths and commit hashes do not count.
    """
    if len(value) < _MIN_RANDOM_CHARS or not value.isascii() or _is_path(value):
        return False
    if re.fullmatch(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", value):
        return True
    runs = re.split(r"[\s_./:,;=-]+", re.sub(_COMMIT_HASH, "", value))
    return any(len(run) >= _MIN_RANDOM_RUN_CHARS and _is_random_run(run) for run in runs)


def is_opaque(value: str) -> bool:
    """Return whether `value`, which is part of a URL, is more than words, a number or a date."""
    has_digit = any(map(str.isdigit, value)) and not re.fullmatch(
        rf"[\d.:-]+|{_COMMIT_HASH}", value
    )
    return (has_digit and is_distinctive(value)) or is_random(value)


def find_variable_secrets(name: str, value: str) -> Iterator[str]:
    """Yield the secrets in the `value` of the environment variable `name`."""
    value, name = value.strip(), _normalize_name(name)
    if url := re.match(_URL, value):
        yield from _find_url_secrets(url, is_webhook="HOOK" in name)
    elif is_named_secret(name, value):
        yield value
        yield from filter(is_random, value.split())
    elif not (re.search(_DIGEST_NAME, name) and re.fullmatch(_DIGEST, value)):
        yield from filter(is_random, re.split(r"""[\s"']+""", value))


def _find_url_secrets(url: re.Match[str], *, is_webhook: bool) -> Iterator[str]:
    """Yield the password of `url`, and the secrets in its path and query, but never its host."""
    user_info, path, query = url.groups("")
    user, has_password, password = user_info.partition(":")
    if is_maskable(secret := password if has_password else user, is_password=bool(has_password)):
        yield from (secret, unquote(secret))
    segments = path.split("/")
    yield from filter(is_random, segments)
    if is_webhook and is_distinctive(segments[-1]):
        yield segments[-1]
    for name, _, value in (parameter.partition("=") for parameter in query.split("&")):
        if is_random(value) or is_named_secret(name, value):
            yield from (value, unquote(value))


def _normalize_name(name: str) -> str:
    return "_".join(re.findall(_SEGMENT, name)).upper()


def _is_random_run(run: str) -> bool:
    """Words make long segments of one character class, and random characters make short ones."""
    lengths = [len(segment) for segment in re.findall(_SEGMENT, run)]
    if not lengths or run.isdigit():
        return False
    if len(run) >= _MIN_RANDOM_CHARS and re.fullmatch("[0-9a-fA-F]+", run):
        return True
    max_mean_length = 4 if any(map(str.isdigit, run)) else 2.75
    if len(run) > _MAX_WORD_CHARS:
        max_mean_length += 1
    return sum(lengths) < max_mean_length * len(lengths) or max(lengths) > _MAX_WORD_CHARS


def _is_ordinary(value: str) -> bool:
    """Return whether `value` is a word, an identifier, a small number or a placeholder."""
    if re.fullmatch(r"[A-Za-z]++(?:[_.][A-Za-z]++)*+", value):
        return not is_random(value)
    words = re.split(r"[ _-]", value.lower())
    is_placeholder = all(re.fullmatch(_PLACEHOLDER_WORD, word) for word in words)
    return is_placeholder or bool(re.fullmatch(r"\d{1,7}(?:\.\d+)?", value))


def _is_path(value: str) -> bool:
    # One Base64 key in 64 starts with a slash too.
    is_base64 = re.fullmatch(r"(?=.*[A-Z])(?=.*\d)[A-Za-z0-9+/]{32,}=*", value)
    is_key = is_base64 and value.count("/") * 8 < len(value) and not re.match("/[a-z]{3,}/", value)
    return value.startswith(("/", "~/", "./", "../")) and not is_key
