"""The reading and validation of one image, from a path or a data URL."""

import re
import warnings
from base64 import b64decode
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from evals_core.errors import InvalidSuiteError
from evals_core.images import (
    MAX_IMAGE_BYTES,
    MAX_IMAGE_PIXELS,
    SUPPORTED_FORMATS_TEXT,
    compute_image_reference,
)
from evals_core.limits import MIB
from evals_core.text import format_repr
from evals_orchestrator.files.text_io import format_path

_URL_PATTERN = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URL_PATTERN = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_MAX_CACHED_IMAGES = 4096


class UnusableImageError(Exception):
    """A value is not an image that may be loaded. The message follows the name of its field."""


class MissingImageError(UnusableImageError):
    """No file exists at an image's path."""


class ValidatedImage(NamedTuple):
    """An image that is valid and within the limits. `load_content` reads it again."""

    reference: str
    byte_count: int
    load_content: Callable[[], bytes]


class ImageReader:
    """Validates images. An image that recent cases also had is not decoded again.

    Args:
        allowed_directories: Where images may be, besides the directory of their case file.

    Raises:
        InvalidSuiteError: If Pillow is not installed.
    """

    def __init__(self, allowed_directories: Sequence[Path]) -> None:
        if not find_spec("PIL"):
            message = "needs Pillow. Install it with: pip install 'evalfleet[images]'"
            raise InvalidSuiteError(message, path="cases.images")
        self._allowed_directories = [directory.resolve() for directory in allowed_directories]
        self._valid_references: set[str] = set()
        self._read_cached_file = lru_cache(_MAX_CACHED_IMAGES)(self._read_file)

    def read_image(self, location: str, directory: Path) -> ValidatedImage:
        """Validate the data URL or the path `location`, which is relative to `directory`.

        Raises:
            UnusableImageError: If it is anything but a valid image that the suite may read.
        """
        if location[:5].lower() == "data:":
            data = _decode_data_url(location)
            reference = self._validate_content(data, "is a data URL that")
            return ValidatedImage(reference, len(data), partial(_decode_data_url, location))
        if _URL_PATTERN.match(location):
            raise UnusableImageError(
                "is a URL, which is never fetched. Download the image, and give its path."
            )
        return self._read_cached_file(location, directory)

    def _read_file(self, location: str, directory: Path) -> ValidatedImage:
        subject = f"is {format_repr(location)}, which"
        try:
            path = (directory / location).resolve()
            if not any(map(path.is_relative_to, [directory, *self._allowed_directories])):
                raise UnusableImageError(
                    f"{subject} leads outside {format_path(directory)}/, the directory of the "
                    "cases. Move the image, or list its directory in `cases.image_directories`."
                )
            if not path.is_file():
                message = f"{subject} is not a file. Paths start at {format_path(directory)}/."
                raise MissingImageError(message)
            data = _read_bounded(path)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not a valid path"
            raise UnusableImageError(f"{subject} cannot be read: {cause}.") from None
        reference = self._validate_content(data, subject)
        return ValidatedImage(reference, len(data), partial(_reread_file, path, reference))

    def _validate_content(self, data: bytes, subject: str) -> str:
        """Return the reference of `data`. `subject` is the start of any error message."""
        if len(data) > MAX_IMAGE_BYTES:
            limit = f"{MAX_IMAGE_BYTES // MIB} MiB"
            raise UnusableImageError(f"{subject} exceeds the limit of {limit}. Scale it down.")
        if not (reference := compute_image_reference(data)):
            raise UnusableImageError(f"{subject} is not a {SUPPORTED_FORMATS_TEXT} image.")
        if reference not in self._valid_references:
            if problem := _find_decoding_problem(data, reference.rpartition(".")[2]):
                raise UnusableImageError(f"{subject} {problem}")
            if len(self._valid_references) >= _MAX_CACHED_IMAGES:
                self._valid_references.clear()
            self._valid_references.add(reference)
        return reference


def _decode_data_url(url: str) -> bytes:
    if header := _DATA_URL_PATTERN.match(url):
        try:
            return b64decode("".join(unquote(url[header.end() :]).split()), validate=True)
        except ValueError:
            pass
    raise UnusableImageError("is a malformed data URL. Its form is data:image/png;base64,…")


def _read_bounded(path: Path) -> bytes:
    """Return the content of `path`, or enough of it to show that it exceeds MAX_IMAGE_BYTES."""
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, MAX_IMAGE_BYTES) + 1)


def _reread_file(path: Path, reference: str) -> bytes:
    try:
        data = _read_bounded(path)
    except OSError:
        data = b""
    if compute_image_reference(data) != reference:
        message = "changed while the cases were being read. Run again."
        raise InvalidSuiteError(message, file=format_path(path))
    return data


def _find_decoding_problem(data: bytes, image_format: str) -> str | None:
    """Check all of `data` in the cheapest way that its format allows."""
    from PIL import Image  # optional dependency

    pixel_problem = f"exceeds the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(BytesIO(data), formats=[image_format]) as image,
        ):
            if image.width * image.height > MAX_IMAGE_PIXELS:
                return pixel_problem
            if image_format == "png":
                image.verify()  # each chunk has a checksum
            else:
                image.draft("L", (1, 1))  # a JPEG is then decoded at an eighth of its size
                image.load()
    except Image.DecompressionBombError:
        return pixel_problem
    except Exception:  # Pillow's decoders raise many types
        return f"is a damaged or truncated {image_format.upper()} image. Replace it."
    return None
