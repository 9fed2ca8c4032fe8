"""The replacement of references with data URLs in the arguments of a scorer or target."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from evals_core.cases import Case
from evals_core.images import REFERENCE_PATTERN
from evals_workers.context import CallContext, get_call_context
from evals_workers.images.fetcher import DataUrls, fetch_data_urls, fetch_data_urls_async


def add_image_loading(function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """Wrap `function`, so that the images in its arguments are in memory only during a call."""

    def call_with_images(*arguments: Any) -> Any:
        return function(*load_images(list(arguments), get_call_context()))

    async def call_with_images_async(*arguments: Any) -> Any:
        return await function(*await load_images_async(list(arguments), get_call_context()))

    return call_with_images_async if is_async else call_with_images


def load_images(value: Any, call: CallContext) -> Any:
    """Return a copy of `value` in which each reference to an image of the run is a data URL."""
    return _insert_data_urls(value, fetch_data_urls(_list_references(value), call))


async def load_images_async(value: Any, call: CallContext) -> Any:
    """Like `load_images`, without blocking the event loop."""
    return _insert_data_urls(value, await fetch_data_urls_async(_list_references(value), call))


def _list_references(value: Any) -> list[str]:
    strings: list[str] = []
    _map_strings(value, strings.append)
    return list(filter(REFERENCE_PATTERN.fullmatch, strings))


def _insert_data_urls(value: Any, data_urls: DataUrls) -> Any:
    return _map_strings(value, lambda text: data_urls.get(text, text)) if data_urls else value


def _map_strings(value: Any, convert: Callable[[str], Any]) -> Any:
    match value:
        case str():
            return convert(value)
        case list():
            return [_map_strings(item, convert) for item in value]
        case dict():
            return {key: _map_strings(member, convert) for key, member in value.items()}
        case Case():
            members = {field.name: getattr(value, field.name) for field in fields(value)}
            return replace(value, **_map_strings(members, convert))
    return value
