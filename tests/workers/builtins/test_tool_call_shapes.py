"""`tool_calls` on the shapes of providers and frameworks, and on calls written as text."""

import json

import pytest

from evals_core import Inconclusive
from evals_workers.builtins.tool_use import score_tool_calls

ARGUMENTS = {"city": "Bern"}
TEXT = json.dumps(ARGUMENTS)
CALL = {"name": "weather", "arguments": ARGUMENTS}
DEFINITION = {"name": "delete_db", "parameters": {"type": "object", "properties": {}}}
OUTPUTS = {
    "DeepEval": {"tools_called": [{"name": "weather", "input_parameters": ARGUMENTS}]},
    "Inspect": {
        "tool_calls": [{"function": "weather", "arguments": ARGUMENTS, "type": "function"}]
    },
    "LangChain": {
        "type": "ai",
        "name": "agent",
        "tool_calls": [{"name": "weather", "args": ARGUMENTS, "id": "1", "type": "tool_call"}],
        "additional_kwargs": {"tool_calls": [{"id": "1", "function": CALL | {"arguments": TEXT}}]},
    },
    "LangChain steps": {
        "intermediate_steps": [[{"tool": "weather", "tool_input": ARGUMENTS}, "ok"]]
    },
    "LlamaIndex": [{"tool_name": "weather", "tool_kwargs": ARGUMENTS}],
    "Pydantic AI": {
        "parts": [
            {"part_kind": "tool-call", "tool_name": "weather", "args": TEXT},
            {"part_kind": "tool-return", "tool_name": "weather", "content": "ok"},
        ]
    },
    "Vercel": {
        "steps": [{"content": [{"type": "tool-call", "toolName": "weather", "input": ARGUMENTS}]}]
    },
    "Anthropic MCP": {"content": [{"type": "mcp_tool_use", "name": "weather", "input": ARGUMENTS}]},
    "OpenAI MCP": {
        "tools": [DEFINITION | {"type": "function"}],
        "tool_choice": {"type": "function", "name": "delete_db"},
        "output": [{"type": "mcp_call", "name": "weather", "arguments": TEXT, "output": "ok"}],
    },
    "MCP request": {"method": "tools/call", "params": CALL},
    "nested": {"answer": "Done.", "trace": {"children": [{"spans": [CALL]}]}},
    "BFCL": [{"weather": TEXT}],
    "pandas": repr([CALL]),
    "Hermes": f"One moment.\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>",
    "in content": {"role": "assistant", "content": f"<tool_call>{json.dumps(CALL)}</tool_call>"},
    "Mistral": f"[TOOL_CALLS]weather[ARGS]{TEXT}",
    "Mistral list": f"[TOOL_CALLS] {json.dumps([CALL])}",
    "Llama": f"<function=weather>{TEXT}</function>",
    "Qwen": "<tool_call>\n<function=weather>\n<parameter=city>\nBern\n</parameter>\n</function>",
    "XML": '<invoke name="weather"><parameter name="city">Bern</parameter></invoke>',
    "Harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{TEXT}",
    "ReAct": f"Thought: look.\nAction: weather\nAction Input: {TEXT}",
    "Python": "[weather(city='Bern')]",
    "code block": f"I will call:\n```json\n{json.dumps(CALL)}\n```",
}


@pytest.mark.parametrize("shape", OUTPUTS)
def test_call_is_read(shape):
    assert score_tool_calls(OUTPUTS[shape], [CALL]) == 1
    assert score_tool_calls(OUTPUTS[shape], []).value == 0
    assert score_tool_calls(OUTPUTS[shape], [CALL | {"arguments": {"city": "Oslo"}}]).value == 0


@pytest.mark.parametrize(
    "output",
    [
        {"answer": "Done.", "tools_used": ["delete_db"]},
        {"steps": [{"action": "delete_db", "with": {"force": True}}]},
        {"content": [{"type": "tool_call", "target": "delete_db"}]},
        [{"name": "delete_db", "payload": {"force": True}}],
        '<tool_call>{"name": "delete_db", "arguments": {',
        "<tool_call>delete_db<arg_key>force</arg_key></tool_call>",
    ],
)
def test_unknown_shape_is_inconclusive(output):
    result = score_tool_calls(output, [])
    assert isinstance(result, Inconclusive)
    assert "{name, arguments}" in result.reason


@pytest.mark.parametrize(
    "output",
    [
        "Use the weather function (for Bern).",
        {"answer": "Done.", "sources": [{"name": "Atlas", "page": 3}], "tool_calls": []},
        {
            "tools": [{"type": "function", "function": DEFINITION}],
            "usage": {"tool_tokens": {"a": 1}},
        },
        [{"role": "user", "content": json.dumps(CALL)}, {"role": "assistant", "content": "No."}],
    ],
)
def test_output_without_calls_passes(output):
    assert score_tool_calls(output, []) == 1


@pytest.mark.parametrize(
    ("arguments", "is_correct"),
    [
        ({"city": "new york"}, True),
        ({"city": "NYC", "unit": "c", "range": {"days": 2}}, True),
        ({"city": "Bern"}, False),
        ({"unit": "c"}, False),
        ({"city": "NYC", "range": {"days": 3}}, False),
        ({"city": "NYC", "force": True}, False),
    ],
)
def test_bfcl_expected_lists_allowed_values(arguments, is_correct):
    allowed = {"city": ["New York", "NYC"], "unit": ["c", ""], "range": [{"days": [1, 2]}, ""]}
    output = [{"name": "weather_get", "arguments": arguments}]
    assert (score_tool_calls(output, [{"weather.get": allowed}]) == 1) == is_correct
