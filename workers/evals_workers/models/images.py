"""The conversion of the image references in a request to content parts.

A request keeps its references while it waits for a provider's limits, and in its cache key. The
images are fetched only when it is about to be sent.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evals_core.images import REFERENCE_PATTERN, find_image_references
from evals_core.serialization import encode_json
from evals_workers.context import CallContext
from evals_workers.models.messages import ChatMessage, JsonObject, ModelError


def build_content_parts(pieces: Iterable[str]) -> list[JsonObject]:
    """Return the parts for `pieces`, which alternate between text and the URL of an image."""
    return [
        _make_image_part(piece) if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece.strip()  # Anthropic rejects a blank text block
    ]


async def insert_images(messages: list[ChatMessage], call: CallContext) -> list[ChatMessage]:
    """Return `messages` with an image part for each reference in a user message.

    Raises:
        ModelError: If the run of `call` lacks an image, or one is in a system message.
        StopRun: If the run cannot supply its images.
    """
    if not (references := find_image_references(encode_json(messages))):
        return messages
    from evals_workers.images.fetcher import fetch_data_urls_async  # start-up time

    data_urls = await fetch_data_urls_async(references, call)
    return [_convert_message(message, data_urls) for message in messages]


def _convert_message(message: ChatMessage, data_urls: Mapping[str, str]) -> ChatMessage:
    role, content = message.get("role"), message.get("content")
    if not REFERENCE_PATTERN.search(str(content)):
        return message
    if role in ("system", "developer"):
        raise ModelError("a system message cannot contain an image. Move it to the user's prompt")
    if role != "user":
        return message
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return message | {"content": [new for part in parts for new in _convert_part(part, data_urls)]}


def _convert_part(part: Any, data_urls: Mapping[str, str]) -> Iterator[Any]:
    def get_data_url(reference: str) -> str:
        if reference not in data_urls:
            raise ModelError(f"{reference} is not an image of this run's cases")
        return data_urls[reference]

    match part:
        case {"type": "text" | "input_text", "text": str(text)} if REFERENCE_PATTERN.search(text):
            pieces = REFERENCE_PATTERN.split(text)
            pieces[1::2] = map(get_data_url, pieces[1::2])
            yield from build_content_parts(pieces)
        case (
            {"image_url": {"url": str(url)} as options}
            | ({"image_url": str(url)} as options)
            | {"source": {"url": str(url)} | {"data": str(url)} as options}
        ) if REFERENCE_PATTERN.fullmatch(url):
            yield _make_image_part(get_data_url(url), options.get("detail"))
        case _:
            yield part


def _make_image_part(url: str, detail: str | None = None) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}
