"""Tool calls that a model wrote as text, in the syntax of its chat template or as code."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from evals_workers.parsing.code_blocks import iter_code_blocks

CALL_MARKER_PATTERN = re.compile(
    r"""<(?:\w+:)?(?:tool_call|tool_use|function_call)(?!s?>\s*<(?:\w+:)?(?:function=|invoke))
    | <function= | <(?:\w+:)?invoke\b | \[TOOL_CALLS\]
    | <\|python_tag\|> | <\|tool_call(?:_begin|_start)?\|?> | tool▁call▁begin | to=functions\.
    | ```tool_(?:call|code) | ^Action(?=:[ ]*[\w.-]+[ ]*(?:$|[\[(]))""",
    re.VERBOSE | re.MULTILINE,
)
"""Matches once or less for each call. More matches than parsed calls mean an unknown syntax."""

_MAX_INVALID_JSON_STARTS = 100
_MAX_CODE_CHARS = 100_000

# A name that precedes its arguments, which are a JSON object.
_NAME_PREFIX_PATTERN = re.compile(
    r"""(?: <function=(?P<llama>[\w.-]+)>
    | \[TOOL_CALLS\] (?P<mistral>[\w.-]+) (?:\[ARGS\])?
    | to=functions\.(?P<harmony>[\w.-]+) [^{]{0,60}
    | tool▁sep.> (?P<deepseek>[\w.-]+) (?:\s*```json)?
    | Action:[ ]* (?P<react>[\w.-]+) \s* Action[ ]Input:
    ) \s* \Z""",
    re.VERBOSE,
)
_JSON_START_PATTERN = re.compile(r'\{\s*["}]')
_XML_CALL_PATTERN = re.compile(
    r"""<(?:function=|(?:\w+:)?invoke[ ]name=") (?P<name>[\w.-]+) "?> \s*
    (?P<parameters>
      (?: <(?:\w+:)?parameter (?:[^<]++|<(?!/?(?:\w+:)?parameter))*+ </[^>]++> \s* )*+ )
    </(?:function|(?:\w+:)?invoke)>""",
    re.VERBOSE,
)
_XML_PARAMETER_PATTERN = re.compile(
    r'<(?:\w+:)?parameter(?:=| name=")([\w.-]+)"?>(.*?)</(?:\w+:)?parameter>', re.DOTALL
)
_CODE_CALL_PATTERN = re.compile(r"\[?\s*[A-Za-z_][\w.]*\(")
_decode_json_value = json.JSONDecoder().raw_decode


def iter_text_values(text: str) -> Iterator[Any]:
    """Yield each call in `text` as `{name, arguments}`, and every other JSON object in it."""
    if "<" in text and (
        xml_calls := list(map(_convert_xml_call, _XML_CALL_PATTERN.finditer(text)))
    ):
        yield from xml_calls
        return
    sources = list(iter_code_blocks(text, ("tool_code", "python"))) if "```" in text else []
    for source in sources or [text.removeprefix("<|python_tag|>")]:
        if code_calls := _parse_code_calls(source.strip()):
            yield from code_calls
            return
    yield from _iter_json_objects(text)


def _iter_json_objects(text: str) -> Iterator[Any]:
    position = error_count = 0
    while error_count < _MAX_INVALID_JSON_STARTS and (
        start := _JSON_START_PATTERN.search(text, position)
    ):
        try:
            value, end = _decode_json_value(text, start.start())
        except RecursionError:
            return
        except ValueError:
            position, error_count = start.start() + 1, error_count + 1
            continue
        prefix = _NAME_PREFIX_PATTERN.search(
            text, max(position, start.start() - 200), start.start()
        )
        yield {"name": prefix[prefix.lastindex or 0], "arguments": value} if prefix else value
        position = end


def _convert_xml_call(match: re.Match[str]) -> dict[str, Any]:
    arguments = {}
    for name, text in _XML_PARAMETER_PATTERN.findall(match["parameters"]):
        arguments[name] = text.strip()
        with suppress(ValueError, RecursionError):
            arguments[name] = json.loads(text)
    return {"name": match["name"], "arguments": arguments}


def _parse_code_calls(source: str) -> list[dict[str, Any]]:
    """Return the calls in `source` if it is only calls with literal arguments, as in `[f(a=1)]`."""
    if len(source) > _MAX_CODE_CHARS or not _CODE_CALL_PATTERN.match(source):
        return []
    try:
        nodes = [getattr(statement, "value", None) for statement in ast.parse(source).body]
        return [
            _convert_code_call(call) for node in nodes for call in getattr(node, "elts", [node])
        ]
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        return []


def _convert_code_call(node: ast.AST | None) -> dict[str, Any]:
    if not isinstance(node, ast.Call):
        raise TypeError("not a call")
    # A positional argument is keyed by its index, so it never equals a named one.
    pairs = [*enumerate(node.args), *((keyword.arg, keyword.value) for keyword in node.keywords)]
    arguments = {str(name): ast.literal_eval(value) for name, value in pairs}
    return {"name": ast.unparse(node.func), "arguments": json.loads(json.dumps(arguments))}
