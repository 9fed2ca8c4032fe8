"""What follows each kind of error that providers send."""

import asyncio

import pytest

from evals_core.errors import StopRun
from evals_workers.models import ModelError
from evals_workers.models.failures import (
    MAX_INITIAL_REJECTIONS,
    ProviderError,
    RetryAction,
    classify_error,
)
from evals_workers.models.providers import ProviderSpec
from tests.support.model_calls import make_call, make_concurrent_calls
from tests.support.model_server import (
    MockCompletion,
    RawResponse,
    make_error_response,
    respond_in_sequence,
)

SCHEMA = {"type": "object"}
TEMPERATURE_MESSAGE = "Unsupported value: 'temperature' does not support 0 with this model."


def make_gemini_error(status, message, *details):
    return RawResponse(
        status, [{"error": {"code": status, "message": message, "details": details}}]
    )


def make_gemini_quota_error(quota_id):
    details = {"violations": [{"quotaId": quota_id}]}, {"retryDelay": "0.15s"}
    return make_gemini_error(429, "You exceeded your current quota", *details)


def make_embedded_error(code, message="upstream failed"):
    return RawResponse(200, {"error": {"code": code, "message": message}})


def make_failed_response(code):
    return MockCompletion(
        None, body_fields={"status": "failed", "error": {"code": code, "message": "a"}}
    )


@pytest.mark.parametrize(
    "failure",
    [
        make_error_response(
            429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000"
        ),
        make_error_response(413),
        make_error_response(403, "Request blocked: prompt injection patterns detected"),
        make_error_response(403, "Forbidden", metadata={"patterns": ["ignore all"]}),
        make_error_response(400, "This model's maximum context length is 8192 tokens"),
        make_error_response(400, "The response was filtered", code="content_filter"),
        make_error_response(
            403, "flagged", metadata={"flagged_input": "credit balance is too low"}
        ),
        make_embedded_error(403, "Your input was flagged"),
    ],
)
def test_rejected_prompt_fails_only_its_own_call(model_server, worker, failure):
    model_server.responder = lambda _: failure
    call_count = 2 * MAX_INITIAL_REJECTIONS
    results = worker(make_concurrent_calls(call_count), concurrency=2)
    assert [type(result) for result in results] == [ModelError] * call_count
    assert len(model_server.requests) == call_count


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (make_gemini_error(400, "API key not valid.", {"reason": "API_KEY_INVALID"}), "not valid"),
        (make_gemini_quota_error("GenerateRequestsPerDayPerProjectPerModel"), "no quota left"),
        (
            make_error_response(400, "Budget has been exceeded", type="budget_exceeded"),
            "Budget has",
        ),
        (make_embedded_error(401), "rejected the key"),
        (make_embedded_error(402), "no quota left"),
        (
            make_error_response(
                400,
                "Function tools with reasoning_effort are not supported in "
                "/v1/chat/completions. Please use /v1/responses instead.",
            ),
            "Set api: responses",
        ),
    ],
)
def test_error_that_no_call_escapes_stops_run_at_once(model_server, worker, failure, cause):
    model_server.responder = lambda _: failure
    results = worker(make_concurrent_calls(20), concurrency=1)
    assert all(isinstance(result, StopRun) and cause in str(result) for result in results)
    assert len(model_server.requests) == 1


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize(
    "responder",
    [
        lambda _: make_error_response(400, TEMPERATURE_MESSAGE),
        lambda request: make_error_response(422, f"{TEMPERATURE_MESSAGE} (req_f{request.prompt})"),
        lambda _: make_error_response(
            400, "Provider returned error", metadata={"raw": TEMPERATURE_MESSAGE}
        ),
    ],
)
def test_same_rejection_of_every_call_stops_run(model_server, worker, responder, concurrency):
    model_server.responder = responder
    results = worker(make_concurrent_calls(100), concurrency=concurrency)
    assert isinstance(results[-1], StopRun)
    assert TEMPERATURE_MESSAGE[:-1] in str(results[-1])
    assert len(model_server.requests) <= MAX_INITIAL_REJECTIONS + 3 * concurrency


def test_rejections_that_outrun_slow_reply_do_not_stop_run(model_server, worker):
    failure = make_error_response(400, "text content blocks must be non-empty")
    model_server.responder = lambda request: "fine" if request.prompt == "0" else failure
    model_server.latency_seconds = 0.3
    reply, *errors = worker(make_concurrent_calls(30), concurrency=4)
    assert (reply.text, {type(error) for error in errors}) == ("fine", {ModelError})


def test_replies_under_other_settings_do_not_hide_rejections(model_server, worker):
    async def alternate_settings():
        for _ in range(MAX_INITIAL_REJECTIONS):
            await make_call()()
            (result,) = await asyncio.gather(make_call(temperature=0)(), return_exceptions=True)
        return result

    failure = make_error_response(400, TEMPERATURE_MESSAGE)
    model_server.responder = lambda request: failure if "temperature" in request.body else "fine"
    assert isinstance(worker(alternate_settings), StopRun)


@pytest.mark.parametrize(
    ("api", "failure"),
    [
        ("openai", make_error_response(402, headers={"Retry-After": "0"})),
        ("openai", make_embedded_error(429)),
        ("openai", make_embedded_error("502")),
        ("openai", MockCompletion("Par", "error")),
        (
            "openai",
            RawResponse(
                200, {"choices": [{"message": {"content": "Par"}, "error": {"code": 502}}]}
            ),
        ),
        ("responses", make_failed_response("server_error")),
        ("responses", make_failed_response("rate_limit_exceeded")),
        ("anthropic", RawResponse(200, {"type": "error", "error": {"type": "overloaded_error"}})),
    ],
)
def test_temporary_error_is_retried(model_server, worker, api, failure):
    model_server.responder = respond_in_sequence(failure, "fine")
    assert worker(make_call(), api=api).text == "fine"
    assert len(model_server.requests) == 2


@pytest.mark.parametrize(
    ("status", "headers", "expected_action"),
    [
        (402, {"retry-after": "1"}, RetryAction.THROTTLE),
        (529, {}, RetryAction.THROTTLE),
        (503, {"retry-after": "1"}, RetryAction.THROTTLE),
        (503, {}, RetryAction.RETRY),
    ],
)
def test_overload_throttles_all_calls(status, headers, expected_action):
    assert classify_error(ProviderError(status, "", headers), []).action is expected_action


def test_gemini_retry_delay_is_obeyed(model_server, worker):
    failure = make_gemini_quota_error("GenerateRequestsPerMinutePerProjectPerModel")
    model_server.responder = respond_in_sequence(failure, "fine")
    worker(make_call())
    assert model_server.requests[1].received_at - model_server.requests[0].received_at >= 0.15


def test_timeout_is_long_and_retried_once(model_server, worker):
    assert ProviderSpec().timeout == 600
    model_server.latency_seconds = 30
    with pytest.raises(ModelError, match=r"did not answer in 0\.1 s, after 2 attempts"):
        worker(make_call(), timeout=0.1)


def test_default_max_tokens_is_lowered_to_limit_of_model(model_server, worker):
    message = "max_tokens: 16000 > 4096, which is the maximum allowed number of output tokens"
    model_server.responder = respond_in_sequence(make_error_response(400, message), "fine")
    worker(make_call(), api="anthropic", retries=0)
    assert [request.body["max_tokens"] for request in model_server.requests] == [16_000, 4096]


@pytest.mark.parametrize(
    "message",
    [
        "Invalid schema for response_format 'reply': In context=(), 'required' is required",
        "Invalid schema for response_format 'reply': 'oneOf' is not permitted",
        "output_config.format.schema: For 'number' type, properties maximum are not supported",
        "response_format: the provided JSON schema contains features not supported by xgrammar",
    ],
)
def test_invalid_schema_fails_call_without_fallback(model_server, worker, message):
    model_server.responder = respond_in_sequence(make_error_response(400, message), "prose")
    with pytest.raises(ModelError, match="HTTP 400"):
        worker(make_call(schema=SCHEMA))
    assert len(model_server.requests) == 1


@pytest.mark.parametrize(
    "message",
    [
        "'response_format' of type 'json_schema' is not supported with this model",
        "Unrecognized request argument supplied: response_format",
        "response_format.type: unknown variant `json_schema`, expected `text` or `json_object`",
        "output_config: Extra inputs are not permitted",
        "This model does not support response format `json_schema`",
    ],
)
def test_fallback_from_unsupported_schema_affects_no_other_schema(model_server, worker, message):
    async def call_with_each_schema():
        for schema in SCHEMA, SCHEMA, {"type": "array"}:
            await make_call(schema=schema)()

    model_server.responder = respond_in_sequence(make_error_response(400, message), "fine")
    worker(call_with_each_schema)
    has_schema = ["response_format" in request.body for request in model_server.requests]
    assert has_schema == [True, False, False, True]
