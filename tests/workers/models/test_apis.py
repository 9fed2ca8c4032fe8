"""The encoding of requests and the reading of replies, in each API."""

import json
from functools import partial

import pytest

from evals_core.usage import describe_usage
from evals_workers.builtins.model_based import execute_chat, score_with_judge
from evals_workers.models import ModelError
from evals_workers.models.apis import MODEL_APIS, ApiDialect
from evals_workers.models.connection import ProviderConnection
from evals_workers.models.messages import ModelConfig, ModelRequest
from evals_workers.models.providers import ProviderSpec
from tests.support.commands import invoke_cli
from tests.support.model_calls import WEATHER_TOOL, call_tools_and_continue, make_call
from tests.support.model_server import (
    MockCompletion,
    make_error_response,
    make_verdict_json,
    respond_in_sequence,
)

CHAT = execute_chat.using(provider="main", model="m")
JUDGE = score_with_judge.using(provider="main", model="m", rubric="It is right.")
LONG_RUBRIC = "It is right in every respect. " * 150 + "The end."
parametrize_by_api = pytest.mark.parametrize("api", list(MODEL_APIS))


@pytest.mark.parametrize(
    ("api", "finish_reason"),
    [
        ("anthropic", "schema_enforcement_failed"),
        ("openai", "content_filter: RECITATION"),
        ("openai", "insufficient_system_resource"),
        ("openai", "a reason of next year"),
        ("responses", "steered"),
        ("responses", "reasoning_deadline_exceeded"),
    ],
)
def test_unknown_finish_reason_is_never_scored(model_server, worker, api, finish_reason):
    model_server.responder = lambda _: MockCompletion(make_verdict_json(1), finish_reason)
    assert finish_reason in worker(partial(JUDGE, input="q", output="a"), api=api).reason
    with pytest.raises(ModelError, match=finish_reason):
        worker(partial(CHAT.using(on_truncation="score"), "q"), api=api)


@pytest.mark.parametrize(
    "finish_reason", ["stop", "STOP", "function_call", "eos", "eos_token", None]
)
def test_known_finish_reason_is_complete(finish_reason):
    body = {"choices": [{"message": {"content": "a"}, "finish_reason": finish_reason}]}
    assert MODEL_APIS["openai"].parse_reply(body).problem is None


@pytest.mark.parametrize("status", ["queued", "in_progress", "cancelled", "incomplete", None])
def test_only_completed_response_is_complete(model_server, worker, status):
    model_server.responder = lambda _: MockCompletion("a", body_fields={"status": status})
    with pytest.raises(ModelError):
        worker(make_call(), api="responses")


def test_fragment_before_classifier_refusal_is_not_output(model_server, worker):
    body_fields = {"stop_details": {"type": "refusal", "category": "cyber"}}
    model_server.responder = lambda _: MockCompletion("Paris", "refusal", body_fields=body_fields)
    with pytest.raises(ModelError, match=r"refused .*\(category: cyber\)"):
        worker(partial(CHAT, "q"), api="anthropic")


def test_responses_commentary_is_reasoning_and_refusal_is_output(model_server, worker):
    def make_message(phase=None, **part):
        return {"type": "message", "phase": phase, "content": [part]}

    outputs = [
        [
            make_message("commentary", type="output_text", text="Paris?"),
            make_message("final_answer", type="output_text", text="Lyon"),
        ],
        [make_message(type="refusal", refusal="No.")],
    ]
    completions = (MockCompletion(None, body_fields={"output": items}) for items in outputs)
    model_server.responder = respond_in_sequence(*completions)
    execution = worker(partial(CHAT, "q"), api="responses")
    assert (execution.output, execution.reasoning) == ("Lyon", "Paris?")
    assert worker(partial(CHAT, "q"), api="responses").output == "No."


@parametrize_by_api
def test_reasoning_is_kept_beside_output(model_server, worker, api):
    text = "<think>Maybe Paris? No.</think>Lyon"
    model_server.responder = lambda _: MockCompletion(text, reasoning="Hm.")
    execution = worker(partial(CHAT, "q"), api=api)
    assert (execution.output, execution.reasoning) == ("Lyon", "Hm.\n\nMaybe Paris? No.")
    assert worker(make_call(), api=api).text == "Lyon"
    assert worker(partial(CHAT.using(reasoning="keep"), "q"), api=api).output == text


@pytest.mark.parametrize(
    ("output", "input_tokens", "is_scored"),
    [
        pytest.param("word " * 40_000, 100, False, id="100 tokens"),
        pytest.param("word " * 8000, 4096, False, id="default context"),
        pytest.param("x" * 200_000, 2048, False, id="no spaces"),
        pytest.param("日本語の文章" * 10_000, 4096, False, id="Japanese"),
        pytest.param("word " * 8000, 8100, True, id="whole"),
        pytest.param("-" * 50_000 + " " * 50_000, 1300, True, id="compressible"),
    ],
)
def test_reply_to_partial_prompt_is_inconclusive(
    model_server, worker, output, input_tokens, is_scored
):
    completion = MockCompletion(make_verdict_json(1), token_counts=(input_tokens, 10))
    model_server.responder = lambda _: completion
    result = worker(partial(JUDGE, input="q", output=output))
    assert result.reason.startswith("as the rubric" if is_scored else "the server read only")


def test_attachment_is_not_counted_as_text(worker):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "Ab+/" * 100_000}}
    messages = [{"role": "user", "content": [image]}]

    async def estimate_input_tokens():
        connection = ProviderConnection("main", ProviderSpec(base_url=worker.model_server.url))
        await connection.close()
        return connection.encode_request(
            ModelRequest(ModelConfig("m"), messages), 0
        ).estimated_input_tokens

    assert 1500 < worker(estimate_input_tokens) < 1600
    assert worker(make_call(messages)).problem is None


def test_anthropic_lifts_only_leading_system_messages(model_server, worker):
    blocks = [{"type": "text", "text": "b", "cache_control": {"type": "ephemeral"}}]
    leading = [{"role": "system", "content": "a"}, {"role": "system", "content": blocks}]
    later = [{"role": role, "content": "c"} for role in ("user", "assistant", "system", "user")]
    worker(make_call(leading + later), api="anthropic")
    body = model_server.requests[0].body
    assert body["system"] == [{"type": "text", "text": "a"}, *blocks]
    assert body["messages"] == later


@pytest.mark.parametrize(
    ("is_vendor_endpoint", "body", "expected_version"),
    [(True, {}, "2026-10-21"), (True, {"temperature": 0}, "2023-06-01"), (False, {}, "2023-06-01")],
)
def test_anthropic_version_accepts_request(is_vendor_endpoint, body, expected_version):
    dialect = ApiDialect(is_vendor_endpoint=is_vendor_endpoint)
    headers = MODEL_APIS["anthropic"].build_headers(None, body, dialect)
    assert headers == {"anthropic-version": expected_version}


@pytest.mark.parametrize(
    ("api", "finish_reason"),
    [("openai", "length"), ("responses", "max_output_tokens"), ("anthropic", "max_tokens")],
)
def test_truncated_reply_is_scored_only_on_request(
    model_server, worker, tmp_path, api, finish_reason
):
    model_server.responder = lambda _: MockCompletion("B", finish_reason)
    settings = {"api": api, "cache": True, "cache_directory": tmp_path}
    for _ in range(2):
        execution = worker(partial(CHAT.using(on_truncation="score"), "q"), **settings)
        assert (execution.output, execution.is_truncated) == ("B", True)
    assert len(model_server.requests) == 1
    with pytest.raises(ModelError, match="on_truncation: score") as raised:
        worker(partial(CHAT, "q"), **settings)
    assert raised.value.code == "truncated_reply"
    assert "3 replies cut off" in describe_usage(worker.usage)


def test_responses_request_stores_nothing_and_accepts_chat_options(model_server, worker):
    extra = {"reasoning_effort": "low", "text": {"verbosity": "low"}}
    options = {"tools": [WEATHER_TOOL], "schema": {"type": "object"}, "max_tokens": 99, "seed": 1}
    worker(make_call(extra=extra, **options), api="responses")
    (request,) = model_server.requests
    text_format = {
        "type": "json_schema",
        "name": "reply",
        "strict": True,
        "schema": {"type": "object"},
    }
    assert request.path == "/v1/responses"
    assert request.body == {
        "model": "m",
        "input": [{"role": "user", "content": "hi"}],
        "max_output_tokens": 99,
        "store": False,
        "reasoning": {"effort": "low"},
        "text": {"format": text_format, "verbosity": "low"},
        "tools": [{"type": "function", "strict": False, **WEATHER_TOOL["function"]}],
        "include": ["reasoning.encrypted_content"],
    }


@parametrize_by_api
def test_tool_results_are_sent_back_by_call_id(model_server, worker, api):
    first_reply, last_reply = call_tools_and_continue(worker, api)
    assert [(call["id"], call["name"]) for call in first_reply.tool_calls] == [
        ("call_1", "get_weather"),
        ("call_2", "get_weather"),
    ]
    assert last_reply.text == "Sunny."
    sent_text = json.dumps(model_server.requests[1].body)
    assert (sent_text.count("call_1"), sent_text.count("call_2")) == (2, 2)
    assert ("opaque" in sent_text) == (api != "openai")


def test_custom_tool_call_is_parsed_at_first_attempt(model_server, worker):
    call = {"id": "call_1", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
    item = {"type": "custom_tool_call", "call_id": "call_1", **call["custom"]}
    model_server.responder = respond_in_sequence(
        MockCompletion(None, "tool_calls", message_fields={"tool_calls": [call]}),
        MockCompletion(None, body_fields={"output": [item]}),
    )
    expected_call = {"id": "call_1", "name": "sql", "arguments": "SELECT 1", "type": "custom"}
    for api in "openai", "responses":
        output = worker(partial(CHAT, "q"), api=api).output
        assert output == {"content": "", "tool_calls": [expected_call]}
    assert len(model_server.requests) == 2


@pytest.mark.parametrize("api", ["responses", "anthropic"])
def test_malformed_message_fails_without_request(model_server, worker, api):
    with pytest.raises(ModelError, match=f"do not fit the {api} API .*tool_call_id"):
        worker(make_call([{"role": "tool", "content": "a"}]), api=api)
    assert not model_server.requests


@parametrize_by_api
def test_long_rubric_is_marked_for_prompt_cache_and_text_is_unchanged(model_server, worker, api):
    model_server.responder = lambda _: MockCompletion(make_verdict_json(1), token_counts=(1300, 9))
    judge = JUDGE.using(rubric=LONG_RUBRIC + " {{ input }}")
    worker(partial(judge, input="q", output="a"))
    for case_input in "q", "r":
        worker(partial(judge.using(model="gpt-5.6"), input=case_input, output="a"), api=api)
    unmarked, *marked = model_server.requests
    assert unmarked.body.keys() == {"model", "messages", "response_format"}
    assert unmarked.body["messages"][0]["content"] == marked[0].prompt
    first, second = (request.body.get("messages") or request.body["input"] for request in marked)
    prefix = first[0]["content"][0]
    assert prefix == second[0]["content"][0]
    assert prefix["text"].endswith(LONG_RUBRIC)
    assert ("cache_control" if api == "anthropic" else "prompt_cache_breakpoint") in prefix


def test_prompt_without_long_shared_prefix_is_not_written_to_cache(model_server, worker):
    for rubric, output in ("It is right.", LONG_RUBRIC), (LONG_RUBRIC, "</output>"):
        judge = JUDGE.using(model="gpt-6-sol", rubric=rubric)
        for api in "anthropic", "openai":
            worker(partial(judge, input="q", output=output), api=api)
            assert isinstance(model_server.requests[-1].body["messages"][0]["content"], str)
        assert model_server.requests[-1].body["prompt_cache_options"] == {"mode": "explicit"}


def test_cache_marker_is_dropped_for_server_that_rejects_it(model_server, worker):
    rejection = make_error_response(400, "Unknown parameter: 'prompt_cache_options'")
    model_server.responder = respond_in_sequence(rejection, make_verdict_json(1))
    judge = JUDGE.using(model="gpt-5.6", rubric=LONG_RUBRIC)
    assert worker(partial(judge, input="q", output="a"), retries=0).value == 1
    assert "prompt_cache" not in json.dumps(model_server.requests[1].body)


def test_run_stores_reasoning_and_reports_truncation(model_server, working_directory):
    options = {"provider": "main", "model": "m", "on_truncation": "score"}
    suite = {
        "name": "capitals",
        "cases": [{"input": "France", "expected": "Paris"}],
        "target": {"use": "chat", "with": options},
        "scorers": {"right": "contains"},
        "providers": {"main": model_server.build_provider_config()},
    }
    (working_directory / "suite.yaml").write_text(json.dumps(suite))
    model_server.responder = lambda _: MockCompletion("<think>Paris? No.</think>Lyon", "length")
    assert "1 reply of the target reached the token limit" in invoke_cli("run").output
    observation = json.loads(invoke_cli("export", "latest", "--with-outputs").stdout)
    assert (observation["score"], observation["reasoning"]) == (0, "Paris? No.")
