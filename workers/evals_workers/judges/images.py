"""The detection of base64 image data in a prompt, which a judge must receive as images."""

import re
from base64 import b64decode

from evals_core.images import (
    MAX_IMAGES_PER_CASE,
    SUPPORTED_FORMATS_TEXT,
    detect_image_format,
    encode_data_url,
)
from evals_workers.judges.verdicts import NoVerdictError

# No image is shorter, whereas code and prose often mention the start of a data URL.
_MIN_BASE64_CHARS = 40
_SIGNATURES = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")
_MARKERS = (";base64,", *_SIGNATURES)
_LINE_BREAK = r"(?:\r|\\r)?(?:\n *|\\n)"
_IMAGE_PATTERN = re.compile(
    r"(?:(?P<header>(?i:data:image/)[\w.+;=-]{1,100};base64,)"
    rf"|(?:(?<![A-Za-z0-9+/])|(?<=\\n))(?={'|'.join(_SIGNATURES)}))"
    # The data may be wrapped in lines, URL-safe, or escaped for JSON or for a URL.
    rf"(?P<data>(?:(?:[\w+/]{{76}}|[\w+/]{{64}}){_LINE_BREAK}(?=[\w+/]))*+"
    r"(?:[A-Za-z0-9_+/-]++|\\+/|%2[BFbf])*+)(?:=|%3[Dd]){0,2}+(?P<ellipsis>\.\.\.|…)?",
    re.ASCII,
)
_IGNORED_PATTERN = re.compile(r"\\[rn]|[\\\s]")
_CHARACTERS_BY_ESCAPE = {"%2B": "+", "%2b": "+", "%2F": "/", "%2f": "/", "-": "+", "_": "/"}


def split_image_data(text: str) -> list[str]:
    """Split `text` into pieces that alternate between text and the data URL of an image.

    An image is a base64 data URL, or bare base64 that starts with the signature of its format.

    Raises:
        NoVerdictError: If a data URL has an unsupported image, or there are too many images.
    """
    pieces, text_start = list[str](), 0
    has_marker = any(marker in text for marker in _MARKERS)  # much faster than the pattern
    for match in _IMAGE_PATTERN.finditer(text) if has_marker else ():
        if len(match["data"]) < _MIN_BASE64_CHARS or match["ellipsis"]:
            continue
        if detect_image_format(data := _decode_base64(match["data"])):
            pieces += text[text_start : match.start()], encode_data_url(data)
            text_start = match.end()
        elif match["header"]:
            problem = f"the case has image data that is not {SUPPORTED_FORMATS_TEXT}"
            raise NoVerdictError(f"{problem} ({match['header']}…), which a judge cannot see")
        if len(pieces) > 2 * MAX_IMAGES_PER_CASE:
            raise NoVerdictError(f"the case exceeds the limit of {MAX_IMAGES_PER_CASE} images")
    return [*pieces, text[text_start:]]


def _decode_base64(text: str) -> bytes:
    """Decode `text`, which lacks its padding. Return nothing if it is not base64."""
    if not text.replace("+", "").replace("/", "").isalnum():
        text = _IGNORED_PATTERN.sub("", text)
        for escape, character in _CHARACTERS_BY_ESCAPE.items():
            text = text.replace(escape, character)
    try:
        return b64decode(text + "=" * (-len(text) % 4))
    except ValueError:
        return b""
