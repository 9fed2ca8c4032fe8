"""Parsing of URL query parameters, and construction of dashboard URLs."""

from collections.abc import Collection, Mapping
from urllib.parse import urlencode

from evals_core.errors import InputError, format_suggestion
from evals_core.text import format_repr

_DEFAULT_HISTORY_LENGTH = 90


class NotFoundError(InputError):
    """The URL names a page, case or campaign run that does not exist."""

    code = "not_found"


class QueryParameters(dict[str, str]):
    """A request's parameters. Indexing with a missing name raises InputError.

    Empty values are dropped, because forms submit them for unset fields.
    """

    def __init__(self, parameters: Mapping[str, str]) -> None:
        super().__init__((name, value) for name, value in parameters.items() if value)

    def __missing__(self, name: str) -> str:
        raise InputError("is missing from the URL.", path=name)

    def get_integer(self, name: str, default: int = 0) -> int:
        """Return the parameter `name` as a non-negative integer."""
        text = self.get(name, str(default))
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise InputError(f"must be a non-negative integer, not {format_repr(text)}.", path=name)
        return int(text)

    def get_history_length(self) -> int:
        """Return the `span` parameter: the number of runs in a trend chart, or 0 for all."""
        return self.get_integer("span", _DEFAULT_HISTORY_LENGTH)

    def get_choice(self, name: str, choices: Collection[str]) -> str | None:
        """Return the parameter `name`, which must be one of `choices`, or None if it is absent."""
        if (value := self.get(name)) is not None and value not in choices:
            message = f"cannot be {format_repr(value)}. {format_suggestion(value, choices)}"
            raise InputError(message, path=name)
        return value


def build_url(page: str, base: Mapping[str, object] | None = None, /, **overrides: object) -> str:
    """Return the URL of `page` with the parameters `base` and `overrides`, except empty ones.

    Names belong in the query string, because a path segment cannot be `..` or contain a slash.
    """
    items = {**(base or {}), **overrides}.items()
    parameters = {name: value for name, value in items if value not in (None, "")}
    return f"/{page}?{urlencode(parameters, errors='replace')}" if parameters else f"/{page}"
