"""The conversations in a case, as the labelled turns that a judge reads."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from evals_core.transcripts import (
    Image,
    Message,
    Part,
    Text,
    ToolResult,
    Transcript,
    TranscriptError,
    is_message_list,
    read_transcript,
    render_transcript,
)
from evals_workers.parsing.reasoning import remove_reasoning

_CONTENT_KEYS = ("content", "parts", "tool_calls")


def find_conversation(value: Any) -> Transcript | None:
    """Return `value` as a transcript if it is one and nothing else, so that no data is lost."""
    if isinstance(value, Transcript):
        return value
    is_wrapped = isinstance(value, dict) and value.keys() <= {"messages", "stop_reason"}
    messages = value.get("messages") if is_wrapped else value
    if is_message_list(messages) and all(map(_has_content, messages)):
        with suppress(TranscriptError):
            return read_transcript(value)
    return None


def render_turns(transcript: Transcript, with_reasoning: bool) -> str:
    """Render `transcript`, with the URL of each image as its content, for the prompt to convert."""

    def convert_parts(parts: Sequence[Part], removes_blocks: bool) -> list[Part]:
        converted: list[Part] = []
        for part in parts:
            if isinstance(part, Image):
                part = Text(part.url)
            elif isinstance(part, ToolResult):
                part = replace(part, parts=tuple(convert_parts(part.parts, False)))
            elif isinstance(part, Text) and removes_blocks:
                part = Text(remove_reasoning(part.text))
            converted.append(part)
        return converted

    def convert_message(message: Message) -> Message:
        removes_blocks = message.role == "assistant" and not with_reasoning
        return replace(message, parts=tuple(convert_parts(message.parts, removes_blocks)))

    converted = replace(transcript, messages=tuple(map(convert_message, transcript)))
    return render_transcript(converted, with_reasoning=with_reasoning)


def _has_content(item: dict[str, Any]) -> bool:
    """Tell a message from other data that has a `role`, such as a user's account."""
    return "role" not in item or any(key in item for key in _CONTENT_KEYS)
