"""Extraction of tool calls from the responses, messages and trajectories of APIs and frameworks.

To support another shape, add its keys or its type to the tables below. Whatever resembles a call
but matches none of them is reported, so that it is never taken for the absence of a call.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evals_core import transcripts
from evals_core.serialization import to_sorted_json
from evals_workers.parsing.literals import parse_collection
from evals_workers.parsing.tool_call_text import CALL_MARKER_PATTERN, iter_text_values
from evals_workers.parsing.values import MISSING

_NAME_KEYS = ("name", "tool_name", "toolName", "function_name", "tool", "function", "action")
_ARGUMENT_KEYS = (
    *("arguments", "input", "args", "parameters", "input_parameters", "params"),
    *("tool_input", "toolInput", "tool_args", "tool_kwargs", "kwargs", "action_input"),
)
_ID_KEYS = ("call_id", "tool_call_id", "toolCallId", "toolUseId", "id")
_TYPE_KEYS = ("type", "part_kind")
_CALL_TYPE_PATTERN = re.compile(r"function|(?:\w+[_-])?(?:call|tool_use)")
_MODEL_ROLES = (None, "assistant", "model", "ai")

# Under these keys, a mapping with only a name is a call too.
_CALL_CONTAINER_KEYS = frozenset(
    {"tool_calls", "toolCalls", "tools_called", "function_call", "functionCall"}
    | {"toolUse", "messages", "message", "choices", "candidates", "output", "content", "parts"}
)
# Requests, results, reasoning and statistics, which contain no call of the model's.
_IGNORED_KEY_PATTERN = re.compile(
    r"input|instructions|system|prompt|reasoning\w*|thinking|\w*usage\w*|tool_choice|\w*_id"
    r"|\w*[rR]esults?|functionResponse|function_response|observation|logprobs|tool_config"
)
_IGNORED_TYPE_PATTERN = re.compile(
    r"human|user|system|tool|reasoning|thinking|mcp_list_tools|(?:system|user|retry)-prompt"
    r"|\w+[_-](?:result|output|return|response)"
)
_DEFINITION_KEYS = ("input_schema", "inputSchema", "functionDeclarations", "function_declarations")
_RESULT_KEYS = frozenset({"output", "result", "response", "error", "metadata", "content"})
_CALL_LIKE_KEY_PATTERN = re.compile(
    r"(?i).*(?:tool|function|invocation).*|(?:.*_)?(?:call|action)s?"
)


class ToolCall(NamedTuple):
    """A call. `arguments` is MISSING if it states none."""

    name: str
    arguments: Any = MISSING


@dataclass
class ToolCallReading:
    """The `calls` in a value, in order, and a description of its first unrecognized part."""

    calls: list[ToolCall] = field(default_factory=list)
    unrecognized_part: str = ""


def read_tool_calls(value: Any) -> ToolCallReading:
    """Return the calls that the model made in `value`, which is JSON data or text."""
    reader = _ToolCallReader()
    reader.visit_value(value, is_call_position=True)
    return reader.reading


def read_transcript_calls(transcript: transcripts.Transcript) -> ToolCallReading:
    """Return the assistant's calls. Its text is searched only if it has no `ToolCall` part."""
    reader, has_calls = _ToolCallReader(), bool(transcript.tool_calls)
    for message in transcript:
        for part in message.parts if message.role == "assistant" else ():
            match part:
                case transcripts.ToolCall(name, arguments):
                    reader.reading.calls.append(ToolCall(name, parse_collection(arguments or {})))
                case transcripts.OtherPart(data):
                    reader.visit_value(data, is_call_position=True)
                case transcripts.Text(text) if not has_calls:
                    reader.visit_value(text, is_call_position=False)
    return reader.reading


class _ToolCallReader:
    """Walks a value. Each `visit_` method returns whether it recognized any part of it."""

    def __init__(self) -> None:
        self.reading = ToolCallReading()
        self._identities: set[str] = set()

    def visit_value(self, value: Any, is_call_position: bool) -> bool:
        if isinstance(value, list):
            return any([self.visit_value(member, is_call_position) for member in value])  # noqa: C419
        if isinstance(value, dict):
            return self._visit_mapping(value, is_call_position)
        return isinstance(value, str) and self._visit_text(value, is_call_position)

    def _visit_text(self, text: str, is_call_position: bool) -> bool:
        if (collection := parse_collection(text)) is not text:
            return self.visit_value(collection, is_call_position)
        initial_count = len(self.reading.calls)
        for value in iter_text_values(text):
            self.visit_value(value, is_call_position=False)
        call_count = len(self.reading.calls) - initial_count
        if len(markers := CALL_MARKER_PATTERN.findall(text)) > call_count:
            self._report_unrecognized(f"text with {markers[-1]!r}")
        return call_count > 0

    def _visit_mapping(self, mapping: dict[str, Any], is_call_position: bool) -> bool:
        kind = next((mapping[key] for key in _TYPE_KEYS if isinstance(mapping.get(key), str)), "")
        is_ignored = mapping.get("role") not in _MODEL_ROLES or _IGNORED_TYPE_PATTERN.fullmatch(
            kind
        )
        if is_ignored or _is_tool_definition(mapping):
            return True
        if isinstance(function := mapping.get("function"), dict):  # its id is in the outer mapping
            return self._visit_mapping({"id": mapping.get("id"), **function}, is_call_position=True)
        if self._add_call(mapping, kind, is_call_position):
            return True
        is_recognized = False
        for key, member in mapping.items():
            if not member or _IGNORED_KEY_PATTERN.fullmatch(key):
                continue
            if self.visit_value(member, key in _CALL_CONTAINER_KEYS):
                is_recognized = True
            elif isinstance(member, str | list | dict) and _CALL_LIKE_KEY_PATTERN.fullmatch(key):
                self._report_unrecognized(f"the field {key!r}")
        if not is_recognized and _CALL_TYPE_PATTERN.fullmatch(kind):
            self._report_unrecognized(f"an item of type {kind!r}")
        return is_recognized

    def _add_call(self, mapping: dict[str, Any], kind: str, is_call_position: bool) -> bool:
        """Add `mapping` to the reading if it is a call, and return whether it is."""
        name_key = next((key for key in _NAME_KEYS if isinstance(mapping.get(key), str)), None)
        arguments = next((mapping[key] for key in _ARGUMENT_KEYS if key in mapping), MISSING)
        has_call_type = _CALL_TYPE_PATTERN.fullmatch(kind)
        if "role" in mapping or kind in _MODEL_ROLES:
            return False
        if name_key is None:
            if not (has_call_type and kind.endswith("_call") and "tool" not in kind):
                return False
            name = kind.removesuffix("_call")  # a tool that the provider hosts, such as web search
            arguments = mapping.get("action", arguments)
        elif (
            has_call_type
            or arguments is not MISSING
            or (is_call_position and name_key == "name" and not kind)
        ):
            name = mapping[name_key]
        else:
            return False
        if arguments is MISSING:
            for key in mapping.keys() - _RESULT_KEYS:
                if isinstance(parse_collection(mapping[key]), dict):
                    self._report_unrecognized(f"the field {key!r} of the call to {name}")
        call = ToolCall(
            name, arguments if arguments is MISSING else parse_collection(arguments or {})
        )
        self._append_unless_repeated(call, next(filter(None, map(mapping.get, _ID_KEYS)), None))
        return True

    def _append_unless_repeated(self, call: ToolCall, call_id: Any) -> None:
        """Frameworks keep the provider's form of a call beside their own, under the same id."""
        if call_id is not None and call.arguments is not MISSING:
            if (identity := to_sorted_json([call_id, *call])) in self._identities:
                return
            self._identities.add(identity)
        self.reading.calls.append(call)

    def _report_unrecognized(self, description: str) -> None:
        self.reading.unrecognized_part = self.reading.unrecognized_part or description


def _is_tool_definition(mapping: dict[str, Any]) -> bool:
    match mapping:
        case {"parameters": {"type": "object" | "OBJECT" | "dict", "properties": dict()}}:
            return True
    return any(key in mapping for key in _DEFINITION_KEYS)
