"""The references that replace images in stored cases, and the formats and limits of images.

A reference is a string that contains the SHA-256 of the image, such as `evalfleet-image:9f…08.png`.
Whatever is derived from a case's values, such as its step key, therefore depends on the content of
the image and not on its path.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256

from evals_core.limits import MIB

MAX_IMAGE_BYTES = 20 * MIB
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGES_PER_CASE = 100
MAX_IMAGE_BYTES_PER_CASE = 32 * MIB
TYPICAL_IMAGE_TOKENS = 1500

SUPPORTED_FORMATS_TEXT = "PNG, JPEG, GIF or WebP"
REFERENCE_PREFIX = "evalfleet-image:"
REFERENCE_PATTERN = re.compile(rf"({REFERENCE_PREFIX}[0-9a-f]{{64}}\.(?:png|jpeg|gif|webp))")

_SIGNATURE_PATTERN = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)",
    re.DOTALL,
)

ImageLoaders = Mapping[str, Callable[[], bytes]]
"""A function that returns the content of each image, by reference. It keeps files out of memory."""


def detect_image_format(data: bytes) -> str | None:
    """Return the subtype of the media type whose signature `data` has, if it is supported."""
    match = _SIGNATURE_PATTERN.match(data)
    return match.lastgroup if match else None


def compute_image_reference(data: bytes) -> str | None:
    """Return the reference of the image `data`, or None if its format is not supported."""
    image_format = detect_image_format(data)
    return image_format and f"{REFERENCE_PREFIX}{sha256(data).hexdigest()}.{image_format}"


def encode_data_url(data: bytes) -> str:
    """Return the data URL of the image `data`, whose format must be supported."""
    return f"data:image/{detect_image_format(data)};base64,{b64encode(data).decode()}"


def find_image_references(encoded_json: bytes) -> list[str]:
    """Return each occurrence of a reference in `encoded_json`."""
    if REFERENCE_PREFIX.encode() not in encoded_json:
        return []
    return REFERENCE_PATTERN.findall(encoded_json.decode(errors="replace"))


def select_loaders(loaders: ImageLoaders, encoded_columns: Iterable[bytes]) -> ImageLoaders:
    """Return those of `loaders` whose reference occurs in `encoded_columns`."""
    return {
        reference: loaders[reference]
        for column in (encoded_columns if loaders else ())
        for reference in find_image_references(column)
        if reference in loaders
    }
