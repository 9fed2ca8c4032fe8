"""The `conversation` target: its participants, tools and limits."""

import json

import pytest

from evals_core.errors import ExecutorError, InvalidSuiteError
from evals_core.transcripts import Message, ToolCall, ToolResult
from evals_workers.conversations.users import SimulatedUserError
from evals_workers.models import ModelError
from evals_workers.models.apis import MODEL_APIS
from tests.support.model_server import MockCompletion, make_error_response, respond_in_sequence

SIMULATED_USER = {"provider": "main", "model": "user", "prompt": "You want {{ input.goal }}."}
GOAL = {"goal": "tea"}


def make_tool_reply(name, arguments, text=None):
    return MockCompletion(text, tool_calls=[("c1", name, arguments)])


def respond_by_model(**responses_by_model):
    responders = {name: respond_in_sequence(*items) for name, items in responses_by_model.items()}
    return lambda request: responders[request.body["model"]](request)


@pytest.mark.parametrize("api", list(MODEL_APIS))
def test_simulated_user_talks_with_assistant_that_calls_tools(model_server, converse, api):
    model_server.responder = respond_by_model(
        user=["Tea, please.", "[END]"],
        m=[make_tool_reply("add_item", {"name": "tea"}, "One moment."), "Added."],
    )
    execution = converse(GOAL, {"api": api}, user=SIMULATED_USER, tools=["shop:add_item"])
    transcript = execution.transcript
    assert (execution.output, transcript.stop_reason) == ("Added.", "user_finished")
    assert [message.role for message in transcript] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert transcript.tool_calls == [ToolCall("add_item", {"name": "tea"}, "c1")]
    assert transcript.tool_results == [ToolResult('{"tea": 1}', "c1")]
    assert transcript.state == {"tea": 1}
    _, first, second, last = (json.dumps(request.body) for request in model_server.requests)
    assert ("You want tea" in first, "Add an item to the cart." in first) == (False, True)
    assert ("opaque" in second) == (api != "openai")
    assert ("One moment.\\n\\nAdded." in last, "add_item" in last) == (True, False)


def test_tool_is_described_from_its_signature(model_server, converse):
    converse(tools=["shop:add_item"])
    assert model_server.requests[0].body["tools"][0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "name": {"type": "string", "description": "Its name."},
            "count": {"type": "integer", "default": 1},
        },
        "required": ["name"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("name", "arguments", "expected_text"),
    [
        ("pay", {"method": "card", "schema": True}, "Error: ValueError: card was declined"),
        ("pay", {"method": "gold"}, "method: Input should be 'card' or 'cash'"),
        ("add_item", {"name": "a", "state": {}}, "state: Extra inputs"),
        ("add_iten", {}, 'Did you mean "add_item"'),
    ],
)
def test_tool_failure_goes_back_to_model(model_server, converse, name, arguments, expected_text):
    model_server.responder = respond_in_sequence(make_tool_reply(name, arguments), "Sorry.")
    execution = converse(settings={"api": "anthropic"}, tools=["shop:add_item", "shop:pay"])
    (block,) = model_server.requests[1].body["messages"][-1]["content"]
    assert (execution.output, block["is_error"]) == ("Sorry.", True)
    assert expected_text in block["content"]


def test_call_without_id_or_valid_arguments_is_answered(model_server, converse):
    call = {"function": {"name": "add_item", "arguments": '{"name": '}}
    completion = MockCompletion(None, message_fields={"tool_calls": [call]})
    model_server.responder = respond_in_sequence(completion, "Sorry.")
    converse(tools=["shop:add_item"])
    *_, request, result = model_server.requests[1].body["messages"]
    assert request["tool_calls"][0]["id"] == result["tool_call_id"]
    assert "not a JSON object" in result["content"]


def test_state_is_typed_and_private_to_trial(model_server, converse):
    case_input = {"turns": ["Hi"], "cart": {"items": ["jam"]}}
    for options, expected_items in 2 * [({"state": "input.cart"}, ["jam", "tea"]), ({}, ["tea"])]:
        reply = make_tool_reply("append_item", {"name": "tea"})
        model_server.responder = respond_in_sequence(reply, "Done.")
        execution = converse(case_input, tools=["shop:append_item"], **options)
        assert execution.transcript.state == {"items": expected_items}


def test_tool_timeout_fails_case(model_server, converse):
    model_server.responder = lambda _: make_tool_reply("wait", {"seconds": 0.2})
    with pytest.raises(ExecutorError, match="wait exceeded the tool_timeout"):
        converse(tools=["shop:wait"], tool_timeout=0.01)


@pytest.mark.parametrize(
    ("limit", "value", "calls_tools", "expected_call_count"),
    [
        ("max_turns", 3, False, 3),
        ("max_tool_calls", 2, True, 3),
        ("max_total_tokens", 400, True, 2),
        ("max_total_tokens", 400, False, 2),
    ],
)
def test_limit_ends_runaway_conversation(
    model_server, converse, limit, value, calls_tools, expected_call_count
):
    reply = make_tool_reply("add_item", {"name": "a"}) if calls_tools else "Yes?"
    model_server.responder = respond_by_model(user=["More."], m=[reply])
    execution = converse(GOAL, user=SIMULATED_USER, tools=["shop:add_item"], **{limit: value})
    assert execution.transcript.stop_reason == limit
    models = [request.body["model"] for request in model_server.requests]
    assert models.count("m") == expected_call_count


def test_text_beside_end_marker_reaches_assistant(model_server, converse):
    model_server.responder = respond_by_model(user=["Yes, do it. **[END]**"], m=["Sure?", "Done."])
    execution = converse(GOAL, user=SIMULATED_USER | {"first_message": "I want {{ input.goal }}"})
    texts = [message.text for message in execution.transcript][1:]
    assert texts == ["I want tea", "Sure?", "Yes, do it.", "Done."]


@pytest.mark.parametrize(
    "user_replies",
    [
        ["[END]"],
        ["Hi", " "],
        ["Hi", make_error_response(400)],
        [MockCompletion("I", "length")],
        [MockCompletion(None, message_fields={"refusal": "No."})],
    ],
)
def test_failure_of_simulated_user_is_not_assistants(model_server, converse, user_replies):
    model_server.responder = respond_by_model(user=user_replies, m=["Hello."])
    with pytest.raises(SimulatedUserError, match="the simulated user"):
        converse(GOAL, user=SIMULATED_USER)


def test_failure_of_assistant_is_its_own(model_server, converse):
    model_server.responder = respond_by_model(user=["Hi"], m=[make_error_response(400)])
    with pytest.raises(ModelError):
        converse(GOAL, user=SIMULATED_USER)


@pytest.mark.parametrize("case_input", [{}, {"turns": "Hi"}, {"turns": [{"role": "assistant"}]}])
def test_unusable_script_fails_before_any_call(model_server, converse, case_input):
    with pytest.raises(SimulatedUserError, match=r"input\.turns"):
        converse(case_input)
    assert not model_server.requests


def test_function_assistant_receives_messages_of_whole_script(converse):
    execution = converse({"turns": list("abcdefghijkl")}, assistant="shop:echo")
    assert (execution.output, execution.transcript.stop_reason) == ("23: l", "user_finished")
    assert execution.cost_usd == 6


def test_function_assistant_may_call_tools_and_repeat_history(converse):
    execution = converse(assistant="shop:call_then_answer", tools=["shop:add_item"])
    assert [message.role for message in execution.transcript][:3] == ["user", "assistant", "tool"]
    assert execution.transcript.messages[3:] == (Message("assistant", 'case1 {"tea": 1}'),)


def test_http_assistant_is_sent_messages(model_server, converse):
    model_server.responder = lambda request: request.prompt.upper()
    options = {"url": f"{model_server.url}/chat/completions", "pick": "choices.0.message"}
    options["body"] = {"model": "m", "messages": "{{ input }}"}
    execution = converse({"turns": ["a", "b"]}, assistant={"use": "http", "with": options})
    assert [message.text for message in execution.transcript] == ["a", "A", "b", "B"]


def test_cached_conversation_makes_no_call_and_keeps_latency(model_server, converse, tmp_path):
    model_server.latency_seconds = 0.02
    settings = {"cache": True, "cache_directory": tmp_path}
    first, second = (converse(GOAL, settings, user=SIMULATED_USER, max_turns=2) for _ in range(2))
    assert (first.transcript, len(model_server.requests)) == (second.transcript, 4)
    assert second.latency_ms >= 40


def test_key_covers_prompts_and_tools_but_not_providers(make_conversation, tmp_path):
    def compute_key(provider="main", prompt="Be calm.", **options):
        (tmp_path / "user.md").write_text(prompt)
        user = {"provider": provider, "model": "u", "prompt_file": "user.md"}
        assistant = {"use": "chat", "with": {"provider": provider, "model": "m"}}
        return make_conversation(user=user, assistant=assistant, **options).key

    assert compute_key() == compute_key(provider="other")
    changes = {}, {"prompt": "Be rude."}, {"tools": ["shop:pay"]}, {"max_turns": 3}
    assert len({compute_key(**options) for options in changes}) == len(changes)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"tools": ["shop:add_iten"]}, r'tools\[0\]: .*Did you mean "add_item"'),
        ({"tools": ["add_item"]}, "module:function"),
        ({"tools": ["shop:pay", "shop:pay"]}, r"tools\[1\]: another tool"),
        ({"tools": ["shop:take_anything"]}, r"\*values cannot be passed by name"),
        ({"tools": ["shop:add_item", "shop:append_item"]}, "different types"),
        ({"state": "input.cart"}, "state: is unused"),
        ({"user": {"turns": "expected"}}, r"user\.turns: should be a path"),
        ({"user": {"provider": "main", "model": "m"}}, r'user: .*needs "prompt"'),
        ({"user": SIMULATED_USER | {"prompt": "{{ expected }}"}}, r"user\.prompt: .*not a field"),
        ({"assistant": {"use": "chat", "with": {"modle": "m"}}}, r"assistant\.with\.modle"),
        ({"max_turns": 0}, "from 1 to 1000"),
    ],
)
def test_invalid_option_is_located(make_conversation, options, expected_message):
    with pytest.raises(InvalidSuiteError, match=expected_message):
        make_conversation(**options)
