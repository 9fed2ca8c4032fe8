import asyncio
import json
import resource
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from evals_core import Execution, Inconclusive, Score
from evals_core.errors import InvalidSuiteError, StopRun
from evals_workers.builtins.external import execute_with_http, score_with_http
from evals_workers.external.contract import ExternalResponseError
from evals_workers.redaction import CREDENTIAL_MARKER, redact_credentials
from tests.support.model_server import RawResponse

API_KEY = "service-key-0123456789"


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((body, self.headers))
        status, response = self.server.responses.pop(0)
        if status:
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            data = response if isinstance(response, bytes) else json.dumps(response).encode()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def call_service(server):
    def call_builtin(*responses, declaration=score_with_http, fields=("q", "a"), **options):
        server.responses = list(responses)
        return asyncio.run(declaration.using(**{"url": server.url, **options})(*fields))

    return call_builtin


def test_scorer_request_contains_case_fields(call_service, server):
    assert call_service((200, {"score": 0.5, "reason": "half"}), config=[1]) == Score(0.5, "half")
    absent = dict.fromkeys(["expected", "context", "metadata", "latencyMs"])
    assert server.requests[0][0] == {"input": "q", "output": "a", **absent, "config": [1]}


def test_target_latency_is_measured_unless_reported(call_service):
    assert call_service((200, {"output": "x"}), declaration=execute_with_http).latency_ms > 0
    execution = call_service((200, {"output": "x", "latencyMs": 0}), declaration=execute_with_http)
    assert execution == Execution("x", None, 0)


def test_body_and_pick_adapt_to_custom_api(call_service, server):
    case = {"q": "{{ case }}", "docs": [1, 2]}
    body = {"text": "Q: {{ input.q }}", "docs": "{{input.docs}}", "n": ["{{ input.docs[1] }}", 0]}
    response = 200, {"choices": [{"text": "x"}]}
    options = {"declaration": execute_with_http, "fields": [case], "body": body}
    assert call_service(response, pick="choices.0.text", **options).output == "x"
    assert server.requests[0][0] == {"text": "Q: {{ case }}", "docs": [1, 2], "n": [2, 0]}
    with pytest.raises(ExternalResponseError, match=r"the reply has no choices\.1\.text"):
        call_service(response, pick="choices.1.text", **options)
    assert isinstance(call_service((200, {"p": None}), pick="p"), Inconclusive)


def test_transient_failures_are_retried(call_service):
    assert call_service((None, None), (429, ""), (503, ""), (200, True)) == Score(True)


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        ([(500, {"score": 1})], "HTTP 500"),
        ([(503, "busy")] * 4, "after 4 attempts"),
        ([(200, b"<html>")], "not JSON: '<html>'"),
        ([(200, b" " * (17 << 20))], "limit of 16 MiB"),
    ],
    ids=["error", "busy", "html", "huge"],
)
def test_service_failure_raises_response_error(call_service, server, responses, message):
    with pytest.raises(ExternalResponseError, match=message):
        call_service(*responses)
    assert len(server.requests) == len(responses)


@pytest.mark.parametrize("status", [307, 401, 405])
def test_fatal_status_stops_run(call_service, server, status):
    with pytest.raises(StopRun, match=str(status)):
        call_service((status, ""))
    assert len(server.requests) == 1


def test_unreachable_service_stops_run(call_service):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(StopRun, match="cannot be reached"):
            call_service(url=f"http://127.0.0.1:{unused_socket.getsockname()[1]}/", retries=0)


def test_api_key_is_sent_and_redacted_from_responses(call_service, server, monkeypatch):
    monkeypatch.setenv("PASS", API_KEY)
    with pytest.raises(ExternalResponseError, match=r"bad \*\*\*"):
        call_service((400, f"bad {API_KEY}"), key_env="PASS")
    response = 200, {"output": f"I got {API_KEY}"}
    execution = call_service(
        response, declaration=execute_with_http, key_env="PASS", key_header="X-Key"
    )
    assert redact_credentials(execution.output) == f"I got {CREDENTIAL_MARKER}"
    assert server.requests[0][1]["Authorization"] == f"Bearer {API_KEY}"
    assert server.requests[1][1]["X-Key"] == API_KEY


def test_url_is_read_from_environment(call_service, server, monkeypatch):
    with pytest.raises(StopRun, match="needs the variable SCORER_URL"):
        call_service(url=None, url_env="SCORER_URL")
    monkeypatch.setenv("SCORER_URL", server.url)
    assert call_service((200, 1), url=None, url_env="SCORER_URL") == Score(1)


def test_direct_concurrent_calls_can_exceed_initial_open_file_limit(model_server):
    model_server.responder = lambda _: RawResponse(200, {"score": 1})
    score_case = score_with_http.using(url=f"{model_server.url}/messages", retries=0)

    async def score_cases():
        return await asyncio.gather(*(score_case("q", "a") for _ in range(200)))

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, hard_limit))
    try:
        assert asyncio.run(score_cases()) == [Score(1)] * 200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def test_scorer_key_excludes_retries(server):
    default_scorer = score_with_http.using(url=server.url)
    assert (
        default_scorer.using(retries=0).key
        == default_scorer.key
        != default_scorer.using(config=1).key
    )


@pytest.mark.parametrize(
    "options",
    [
        {"url": None},
        {"url": "localhost/score"},
        {"url": f"http://me:{API_KEY}@localhost/"},
        {"url": f"http://localhost/?api_key={API_KEY}"},
        {"key_env": API_KEY},
        {"headers": {"Authorization": API_KEY}},
        {"body": {"q": "{{ inptu }}"}},
        {"body": {"q": "{{ input"}},
        {"body": {"q": "fixed"}},
    ],
)
def test_invalid_options_error_omits_api_key(server, options):
    with pytest.raises(InvalidSuiteError, match=next(iter(options))) as raised:
        score_with_http.using(**{"url": server.url, **options}).validate()
    assert API_KEY not in str(raised.value)
