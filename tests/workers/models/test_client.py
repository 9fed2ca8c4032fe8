import asyncio
import socket
import time
from email.utils import formatdate

import pytest

from evals_core.errors import InvalidSuiteError, StopRun
from evals_core.usage import compute_budgeted_cost, describe_usage
from evals_core.validation import validate_as
from evals_workers.http_client import parse_retry_after
from evals_workers.models import ModelError
from evals_workers.models.endpoint import MAX_CONSECUTIVE_FAILURES
from evals_workers.models.providers import ProviderSpec, check_api_keys
from evals_workers.redaction import CREDENTIAL_MARKER
from tests.support.model_calls import PRICE, make_call, make_concurrent_calls
from tests.support.model_server import (
    ABORT_CONNECTION,
    MockCompletion,
    MockModelServer,
    RawResponse,
    make_error_response,
    respond_in_sequence,
)

API_KEY = "sk-dummy/0123456789+abcdef"
SCHEMA = {"type": "object"}


@pytest.fixture
def api_key_settings(monkeypatch):
    monkeypatch.setenv("JUDGE", f"{API_KEY}\n")
    return {"key_env": "JUDGE"}


def test_openai_request_has_expected_headers_and_body(model_server, worker, api_key_settings):
    worker(make_call(), **api_key_settings)
    call_model = make_call(schema=SCHEMA, temperature=0, max_tokens=9, seed=5, extra={"top_p": 1})
    worker(call_model, trial=2)
    minimal_request, full_request = model_server.requests
    assert minimal_request.headers["Authorization"] == f"Bearer {API_KEY}"
    assert minimal_request.body == {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
    assert full_request.body == minimal_request.body | {
        "temperature": 0,
        "max_tokens": 9,
        "seed": 7,
        "top_p": 1,
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "reply", "strict": True, "schema": SCHEMA},
        },
    }


def test_anthropic_request_has_expected_headers_and_body(model_server, worker, api_key_settings):
    model_server.responder = lambda _: "hello"
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]
    call_model = make_call(messages, schema=SCHEMA, extra={"output_config": {"effort": "low"}})
    assert worker(call_model, api="anthropic", **api_key_settings).text == "hello"
    (request,) = model_server.requests
    assert request.path == "/v1/messages"
    headers = request.headers
    assert (headers["x-api-key"], headers["anthropic-version"]) == (API_KEY, "2023-06-01")
    assert request.body == {
        "model": "m",
        "system": "be brief",
        "messages": messages[1:],
        "max_tokens": 16_000,
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "low"},
    }


def test_vendor_api_key_is_sent_only_to_vendor_url(model_server, worker, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    worker(make_call())
    assert "Authorization" not in model_server.requests[0].headers
    assert ProviderSpec().api_key_variable == "OPENAI_API_KEY"
    assert ProviderSpec(base_url="http://api.openai.com/v1").api_key_variable is None


@pytest.mark.parametrize(
    ("api", "completion", "message"),
    [
        ("openai", MockCompletion("{", "length"), "cut off"),
        ("openai", MockCompletion("", "content_filter"), "content filter"),
        ("openai", MockCompletion(None, message_fields={"refusal": "No."}), "refused"),
        ("openai", MockCompletion(None), "no content"),
        ("anthropic", MockCompletion("{", "max_tokens"), "cut off"),
        ("anthropic", MockCompletion("", "refusal"), "refused"),
        ("anthropic", MockCompletion("", "pause_turn"), "paused"),
        ("anthropic", MockCompletion("", "model_context_window_exceeded"), "cut off"),
    ],
)
def test_incomplete_reply_raises_and_records_cost(model_server, worker, api, completion, message):
    model_server.responder = lambda _: completion
    with pytest.raises(ModelError, match=message):
        worker(make_call(), api=api, price=PRICE)
    truncation_text = ", 1 reply cut off at the token limit" if message == "cut off" else ""
    expected_summary = f"1 model call, 200 tokens in, 10 out, $0.0030{truncation_text}"
    assert describe_usage(worker.usage) == expected_summary


@pytest.mark.parametrize(
    "failure",
    [
        *map(make_error_response, (408, 409, 429, 500, 503, 529)),
        make_error_response(400, headers={"x-should-retry": "true"}),
        RawResponse(502, "<html>Bad gateway</html>"),
        RawResponse(200, "<html>"),
        RawResponse(200, {"choices": []}),
        ABORT_CONNECTION,
    ],
)
def test_transient_failures_are_retried_up_to_limit(model_server, worker, failure):
    model_server.responder = respond_in_sequence(failure, failure, "fine", failure)
    assert worker(make_call(), retries=2).text == "fine"
    with pytest.raises(ModelError, match="after 3 attempts"):
        worker(make_call(), retries=2)
    assert (len(model_server.requests), worker.usage["calls"], worker.usage["retries"]) == (6, 6, 4)


@pytest.mark.parametrize(
    "failure",
    [
        make_error_response(400, "the prompt is too long"),
        make_error_response(403, "your input was flagged by moderation"),
        make_error_response(500, headers={"x-should-retry": "false"}),
    ],
)
def test_permanent_request_failure_is_not_retried(model_server, worker, failure):
    model_server.responder = lambda _: failure
    with pytest.raises(ModelError, match=failure.body["error"]["message"]):
        worker(make_call())
    assert len(model_server.requests) == 1


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (make_error_response(401), "rejected the key"),
        (make_error_response(403), "rejected the key"),
        (make_error_response(402), "no quota"),
        (make_error_response(429, type="insufficient_quota"), "no quota"),
        (make_error_response(429, code="project_spend_limit_exceeded"), "no quota"),
        (
            make_error_response(429, details={"error_code": "enforced_spend_limit_reached"}),
            "no quota",
        ),
        (make_error_response(400, "Your credit balance is too low to access the API."), "no quota"),
        (make_error_response(400, "You have reached your specified API usage limits."), "no quota"),
        (make_error_response(429, headers={"Retry-After": "3600"}), "a wait of 3,600 s"),
        (make_error_response(404, "no such model"), "no such model"),
    ],
)
def test_fatal_failure_stops_all_queued_calls(model_server, worker, failure, cause):
    model_server.responder = lambda _: failure
    results = worker(make_concurrent_calls(30), concurrency=2)
    assert all(isinstance(result, StopRun) and cause in str(result) for result in results)
    assert len(model_server.requests) <= 2


def test_unreachable_provider_stops_run_at_zero_cost(model_server, worker):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        model_server.url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}/v1"
        results = worker(make_concurrent_calls(80), retries=0, price=PRICE)
    assert sum(isinstance(result, ModelError) for result in results) == MAX_CONSECUTIVE_FAILURES
    assert all("cannot be reached" in str(result) for result in results)
    assert describe_usage(worker.usage).endswith(", $0.00")


@pytest.mark.parametrize("header", [{"Retry-After": "0.15"}, {"retry-after-ms": "150"}])
@pytest.mark.parametrize("status", [429, 503])
def test_retry_waits_for_retry_after(model_server, worker, status, header):
    failure = make_error_response(status, headers=header)
    model_server.responder = respond_in_sequence(failure, "fine")
    worker(make_call())
    assert model_server.requests[1].received_at - model_server.requests[0].received_at >= 0.15


def test_retry_after_parses_dates_and_ignores_invalid_values():
    assert 50 < parse_retry_after({"retry-after": formatdate(time.time() + 60, usegmt=True)}) <= 60
    delays = [parse_retry_after({"retry-after": value}) for value in ("soon", "nan", "-1", "")]
    assert delays == [None] * 4


def test_undeclared_concurrency_limit_fails_no_call(model_server, worker):
    failure = make_error_response(429, headers={"retry-after-ms": "5"})
    model_server.latency_seconds = 0.02
    model_server.responder = lambda request: failure if request.in_flight_count > 5 else "fine"
    replies = worker(make_concurrent_calls(100), concurrency=64)
    assert [reply.text for reply in replies] == ["fine"] * 100


def test_unsupported_features_are_omitted_from_later_requests(model_server, worker):
    def reject_unsupported_fields(request):
        if "response_format" in request.body:
            return make_error_response(400, "This response_format type is unavailable now")
        if "max_tokens" in request.body:
            return make_error_response(400, param="max_tokens", code="unsupported_parameter")
        return "fine"

    async def call_twice():
        return [(await make_call(schema=SCHEMA, max_tokens=9)()).text for _ in range(2)]

    model_server.responder = reject_unsupported_fields
    assert worker(call_twice, retries=0) == ["fine", "fine"]
    assert len(model_server.requests) == 4
    assert model_server.requests[-1].body["max_completion_tokens"] == 9


def test_single_request_error_keeps_structured_output_enabled(model_server, worker):
    async def call_after_rejected_request():
        await asyncio.gather(make_call("long", schema=SCHEMA)(), return_exceptions=True)
        await make_call(schema=SCHEMA)()

    model_server.responder = lambda request: (
        make_error_response(422, str(request.body)) if request.prompt == "long" else "fine"
    )
    worker(call_after_rejected_request)
    assert "response_format" in model_server.requests[-1].body


def test_redirect_is_not_followed(model_server, worker, api_key_settings):
    with MockModelServer() as redirect_server:
        headers = {"Location": f"{redirect_server.url}/chat/completions"}
        model_server.responder = lambda _: RawResponse(307, headers=headers)
        with pytest.raises(StopRun, match="redirect"):
            worker(make_call(), **api_key_settings)
    assert not redirect_server.requests


@pytest.mark.parametrize("status", [200, 400, 401, 404, 500])
def test_echoed_api_key_is_redacted(model_server, worker, api_key_settings, status):
    body_template = '{"error": {"message": "bad key %s"}}'
    url_encoded_key = API_KEY.replace("/", "%2F").replace("+", "%2B")
    for encoded_key in API_KEY, API_KEY.replace("/", "\\/"), url_encoded_key:
        response = RawResponse(status, body_template % encoded_key)
        model_server.responder = respond_in_sequence(response)
        with pytest.raises((ModelError, StopRun)) as raised:
            worker(make_call(), retries=0, **api_key_settings)
        assert "0123456789" not in str(raised.value)
    model_server.responder = lambda _: f"your key is {API_KEY}"
    assert worker(make_call(), **api_key_settings).text == f"your key is {CREDENTIAL_MARKER}"


def test_error_identifies_missing_api_key_or_provider(model_server, worker):
    with pytest.raises(StopRun, match="needs a key in NO_SUCH_KEY, which is not set"):
        worker(make_call(), key_env="NO_SUCH_KEY")
    with pytest.raises(StopRun, match='Did you mean "main"'):
        worker(make_call(provider="mian"))
    with pytest.raises(InvalidSuiteError, match=r"providers\.p\.key_env: .*NO_SUCH_KEY"):
        check_api_keys({"p": ProviderSpec(key_env="NO_SUCH_KEY")})
    assert not model_server.requests


@pytest.mark.parametrize(
    "config",
    [
        {"key_env": API_KEY},
        {"base_url": f"http://u:{API_KEY}@h/v1"},
        {"base_url": f"http://h/?key={API_KEY}"},
    ],
)
def test_api_key_in_provider_config_is_rejected_and_not_quoted(config):
    with pytest.raises(InvalidSuiteError) as raised:
        validate_as(ProviderSpec, config)
    assert API_KEY not in str(raised.value)


def test_cached_and_reasoning_tokens_are_priced(model_server, worker):
    price = PRICE | {"cached_input": 1}
    usage = {"prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 1100}
    usage["prompt_tokens_details"] = {"cached_tokens": 900}
    model_server.responder = respond_in_sequence(
        RawResponse(200, {"choices": [{"message": {"content": ""}}], "usage": usage})
    )
    worker(make_call(), price=price)
    usage = {"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 100}
    usage["cache_creation_input_tokens"] = None
    model_server.responder = respond_in_sequence(RawResponse(200, {"content": [], "usage": usage}))
    worker(make_call(), api="anthropic", prices={"m": price})
    assert describe_usage(worker.usage) == "2 model calls, 2,000 tokens in, 200 out, $0.0238"


@pytest.mark.parametrize("token_counts", [None, (0, 0), (5, None), (-1, 5), ("5", 5)])
def test_cost_of_reply_with_invalid_usage_is_estimated(model_server, worker, token_counts):
    completion = MockCompletion("a", token_counts=token_counts)
    model_server.responder = respond_in_sequence(completion, "b")
    worker(make_call(), price=PRICE)
    assert (
        describe_usage(worker.usage)
        == "1 model call, about $0.0201 ($0.0201 estimated: no usage for 1 call)"
    )
    worker(make_call(), price=PRICE)
    assert "about $0.0231 ($0.0201 estimated" in describe_usage(worker.usage)
    assert compute_budgeted_cost(worker.usage) > 0.003


def test_cost_of_timed_out_call_is_estimated(model_server, worker):
    model_server.latency_seconds = 30
    with pytest.raises(ModelError, match=r"did not answer in 0\.05 s"):
        worker(make_call(), price=PRICE, timeout=0.05, retries=0)
    with pytest.raises(TimeoutError):
        worker(lambda: asyncio.wait_for(make_call()(), 0.3), price=PRICE)
    assert describe_usage(worker.usage).endswith("estimated: no usage for 2 calls)")


def test_exhausted_budget_stops_calls(model_server, worker):
    results = worker(make_concurrent_calls(30), price=PRICE, budget=0.03, concurrency=1)
    assert len(model_server.requests) == 10
    assert {str(result) for result in results[10:]} == {"max_cost_usd is spent"}


def test_budget_requires_price_and_applies_without_usage(model_server, worker):
    with pytest.raises(StopRun, match="has no price for m"):
        worker(make_call(), budget=1)
    model_server.responder = lambda _: MockCompletion("a", token_counts=None)
    worker(make_concurrent_calls(30), price=PRICE, budget=0.03, concurrency=1)
    assert 0 < len(model_server.requests) < 5


def test_cache_key_covers_options_that_affect_reply(model_server, worker, tmp_path):
    cache_options = {"cache": True, "cache_directory": tmp_path}
    first_reply = worker(make_call(), **cache_options)
    assert worker(make_call(), concurrency=3, price=PRICE, **cache_options) == first_reply
    assert (len(model_server.requests), worker.usage["cacheHits"]) == (1, 1)
    changes = {"prompt": "ho", "model": "n", "temperature": 0, "max_tokens": 5, "seed": 1}
    for option, value in (changes | {"schema": SCHEMA, "extra": {"top_p": 1}}).items():
        worker(make_call(**{option: value}), **cache_options)
    worker(make_call(), trial=1, **cache_options)
    worker(make_call(), api="anthropic", **cache_options)
    worker(make_call(), cache_directory=tmp_path)
    with MockModelServer() as other_server:
        worker(make_call(), base_url=other_server.url, **cache_options)
    assert worker.usage["cacheHits"] == 1


def test_errors_are_not_cached_and_corrupt_entry_is_miss(model_server, worker, tmp_path):
    model_server.responder = respond_in_sequence(
        make_error_response(400), MockCompletion("{", "length"), "fine", "again"
    )
    for _ in range(2):
        with pytest.raises(ModelError):
            worker(make_call(), cache=True, cache_directory=tmp_path)
    assert worker(make_call(), cache=True, cache_directory=tmp_path).text == "fine"
    (entry,) = tmp_path.glob("*/*")
    entry.write_text('{"te')
    assert worker(make_call(), cache=True, cache_directory=tmp_path).text == "again"
