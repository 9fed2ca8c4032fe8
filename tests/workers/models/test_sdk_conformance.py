"""Our requests and the mock server's replies, validated against the types of the official SDKs."""

import pkgutil
from collections.abc import Iterator
from functools import cache, partial

import pytest
from pydantic import BaseModel, TypeAdapter

from evals_workers.builtins.model_based import score_with_judge
from tests.support.model_calls import WEATHER_TOOL, call_tools_and_continue, make_call
from tests.support.model_server import MockCompletion, build_reply_body

# The types are named, not imported, since the SDKs take seconds to import.
REQUEST_TYPES = {
    "openai": "openai.types.chat.completion_create_params:CompletionCreateParamsNonStreaming",
    "responses": "openai.types.responses.response_create_params:ResponseCreateParamsNonStreaming",
    "anthropic": "anthropic.types.message_create_params:MessageCreateParamsNonStreaming",
}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "How is the weather?"}]},
    {
        "role": "assistant",
        "content": "Let me look.",
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
        ],
    },
    {"role": "tool", "tool_call_id": "a", "content": "sunny"},
    {"role": "system", "content": "Answer in French."},
    {"role": "user", "content": "And tomorrow?"},
]


@cache
def get_adapter(type_name):
    return TypeAdapter(pkgutil.resolve_name(type_name))


def to_declared_data(value):
    """Return a validated value as JSON data, without the fields that its type does not declare."""
    if isinstance(value, BaseModel):
        names = value.model_fields_set & type(value).model_fields.keys()
        value = {name: getattr(value, name) for name in names}
    if isinstance(value, dict):
        return {name: to_declared_data(member) for name, member in value.items()}
    # pydantic validates the members of an `Iterable` only when they are read.
    return list(map(to_declared_data, value)) if isinstance(value, list | Iterator) else value


def assert_conforms(body, type_name):
    assert to_declared_data(get_adapter(type_name).validate_python(body)) == body


@pytest.mark.parametrize("api", list(REQUEST_TYPES))
def test_requests_conform_to_sdk(model_server, worker, api):
    call_tools_and_continue(worker, api)
    for tool_choice in (
        "auto",
        "required",
        {"type": "function", "function": {"name": "get_weather"}},
    ):
        options = {"tools": [WEATHER_TOOL], "extra": {"tool_choice": tool_choice}}
        worker(make_call(CONVERSATION, max_tokens=99, seed=1, **options), api=api)
    judge = score_with_judge.using(provider="main", model="gpt-5.6", rubric="Be right. " * 500)
    worker(partial(judge, input="q", output="a"), api=api)
    assert len(model_server.requests) == 6
    for request in model_server.requests:
        assert_conforms(request.body, REQUEST_TYPES[api])
    with pytest.raises(AssertionError):
        assert_conforms(request.body | {"undeclared": 1}, REQUEST_TYPES[api])


@pytest.mark.parametrize(
    ("api_path", "type_name", "api_completions"),
    [
        (
            "chat/completions",
            "openai.types.chat:ChatCompletion",
            [
                MockCompletion("a", "length"),
                MockCompletion(None, message_fields={"refusal": "No."}),
                MockCompletion(
                    "a",
                    usage_fields={
                        "prompt_tokens_details": {"cached_tokens": 1, "cache_write_tokens": 2}
                    },
                ),
                MockCompletion(
                    None,
                    "tool_calls",
                    message_fields={
                        "tool_calls": [
                            {"id": "a", "type": "custom", "custom": {"name": "f", "input": "x"}}
                        ]
                    },
                ),
            ],
        ),
        (
            "responses",
            "openai.types.responses:Response",
            [
                MockCompletion("a", "max_output_tokens", reasoning="b"),
                MockCompletion("a", "steered"),
                MockCompletion(
                    None,
                    body_fields={
                        "status": "failed",
                        "error": {"code": "server_error", "message": "b"},
                    },
                ),
            ],
        ),
        (
            "messages",
            "anthropic.types:Message",
            [
                MockCompletion("a", "max_tokens", reasoning="b"),
                MockCompletion("a", "schema_enforcement_failed"),
                MockCompletion(
                    "a",
                    "refusal",
                    body_fields={"stop_details": {"type": "refusal", "category": "cyber"}},
                ),
                MockCompletion(
                    "a",
                    usage_fields={
                        "cache_creation_input_tokens": 3,
                        "cache_creation": {
                            "ephemeral_1h_input_tokens": 1,
                            "ephemeral_5m_input_tokens": 2,
                        },
                    },
                ),
            ],
        ),
    ],
)
def test_mock_replies_conform_to_sdk(api_path, type_name, api_completions):
    tool_completion = MockCompletion(None, tool_calls=[("a", "f", {"x": 1})])
    for completion in MockCompletion("a"), tool_completion, *api_completions:
        assert_conforms(build_reply_body(api_path, completion, "m"), type_name)
