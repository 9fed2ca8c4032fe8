"""A transcript as plain text, for people and for models."""

from collections.abc import Iterator

from evals_core.text import escape_control_characters, to_text, truncate_text
from evals_core.transcripts.model import (
    Image,
    OtherPart,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Transcript,
)

_MAX_LABEL_CHARS = 200


def render_transcript(transcript: Transcript, *, with_reasoning: bool = True) -> str:
    """Render a transcript as labelled turns.

    Only labels start in the first column, and every line of content is indented, so no content can
    imitate a turn, a tool call or a tool result. The data of an image is never included.

    Args:
        transcript: The transcript.
        with_reasoning: Whether to include the model's reasoning.

    Returns:
        The text, without a final line break.
    """
    lines, tool_names = list[str](), dict[str | None, str]()
    for message in transcript:
        speaker = f"{message.role} ({message.name})" if message.name else message.role
        for part in message.parts or [Text("")]:
            if isinstance(part, ToolCall):
                tool_names[part.id] = part.name
            if with_reasoning or not isinstance(part, Reasoning):
                lines += _render_part(part, speaker, tool_names)
    if transcript.stop_reason:
        lines.append(_format_label(f"end: {transcript.stop_reason}"))
    return "\n".join(lines)


def _render_part(part: Part, speaker: str, tool_names: dict[str | None, str]) -> Iterator[str]:
    match part:
        case Text(text):
            yield from _render_block(speaker, text)
        case Reasoning(text):
            yield from _render_block(f"{speaker} reasons", text)
        case ToolCall(name, arguments):
            yield from _render_block(f"{speaker} calls {name}", to_text(arguments or {}))
        case ToolResult(parts, call_id, is_error):
            tool = f"tool {tool_names.get(call_id, '')}".strip()
            for member in parts or [Text("")]:
                label = f"{tool} {'fails' if is_error else 'returns'}"
                yield from _render_part(member, label, tool_names)
        case Image(url):
            description = part.inline_data[0] if part.inline_data else url.partition(",")[0]
            yield _format_label(f"{speaker}: image, {description}")
        case OtherPart(data):
            yield _format_label(f"{speaker}: a part of type {data.get('type', 'unknown')}")


def _render_block(label: str, content: str) -> Iterator[str]:
    yield _format_label(label)
    # Unlike a split at "\n", this covers every character that a reader may take for a line break.
    yield from (f"  {line}" for line in content.splitlines())


def _format_label(label: str) -> str:
    single_line = " ".join(truncate_text(label, _MAX_LABEL_CHARS).split())
    return f"[{escape_control_characters(single_line).replace(']', ')').replace('[', '(')}]"
