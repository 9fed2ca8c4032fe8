"""A mock model provider on loopback that implements the APIs of OpenAI and Anthropic."""

import asyncio
import json
import socket
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class RecordedRequest:
    """A received request. `in_flight_count` is the number open on its arrival, including it."""

    path: str
    headers: dict
    body: dict
    received_at: float
    in_flight_count: int
    ended_at: float | None = None
    query: dict = field(default_factory=dict)

    @property
    def prompt(self):
        """The text of the last message."""
        content = (self.body.get("messages") or self.body["input"])[-1]["content"]
        return content if isinstance(content, str) else "".join(part["text"] for part in content)


@dataclass
class MockCompletion:
    """A model reply, in the format of the API that was called.

    Attributes:
        token_counts: (input, output), or None to omit the usage.
        message_fields: More fields of the message of Chat Completions.
        tool_calls: An (id, name, arguments) tuple for each call of a function.
        usage_fields: More fields of the usage.
        body_fields: More fields of the response.
    """

    text: str | None
    finish_reason: str | None = None
    token_counts: tuple[int, int] | None = (200, 10)
    message_fields: dict = field(default_factory=dict)
    reasoning: str | None = None
    tool_calls: tuple = ()
    usage_fields: dict = field(default_factory=dict)
    body_fields: dict = field(default_factory=dict)


@dataclass
class RawResponse:
    """An arbitrary HTTP response. A `body` that is not a string is sent as JSON."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


ABORT_CONNECTION = object()


def make_verdict_json(score, reason="as the rubric says"):
    return json.dumps({"reason": reason, "score": score})


def make_error_response(status, message="something broke", headers=None, **fields):
    return RawResponse(status, {"error": {"message": message, **fields}}, headers or {})


def respond_in_sequence(*responses):
    """Return a responder that returns `responses` in order, and then repeats the last."""
    remaining = list(responses)
    return lambda _: remaining.pop(0) if len(remaining) > 1 else remaining[0]


class MockModelServer:
    """A context manager that serves in a thread, and records its `requests`.

    `responder` takes a `RecordedRequest`, and returns a string, a `MockCompletion`, a `RawResponse`
    or `ABORT_CONNECTION`. By default it returns a verdict with a score of 1. `responder` and
    `latency_seconds` may be changed at any time.
    """

    def __init__(
        self, responder=lambda _: make_verdict_json(1), latency_seconds=0.0, ssl_context=None
    ):
        self.responder, self.latency_seconds = responder, latency_seconds
        self.requests = []
        self.in_flight_count = 0
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self._ssl_context = ssl_context
        self.url = (
            f"{'https' if ssl_context else 'http'}://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        )

    def build_provider_config(self, **settings):
        """Return the `providers` entry of a suite file for this server."""
        return {"base_url": self.url, **settings}

    @property
    def peak_concurrency(self):
        return max(request.in_flight_count for request in self.requests)

    def __enter__(self):
        self._loop, self._stop_event = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join()
        self._loop.close()

    def add_routes(self, router):
        path = "/{base:.+}/{api:chat/completions|responses|messages}"
        router.add_post(path, self._handle_request)

    async def _serve(self):
        app = web.Application(client_max_size=2**26)
        self.add_routes(app.router)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(
            runner, self._socket, backlog=2048, ssl_context=self._ssl_context
        ).start()
        await self._stop_event.wait()
        await runner.cleanup()

    async def _handle_request(self, request):
        body = json.loads(await request.read())
        self.in_flight_count += 1
        recorded = RecordedRequest(
            request.path,
            dict(request.headers),
            body,
            time.monotonic(),
            self.in_flight_count,
            query=dict(request.query),
        )
        self.requests.append(recorded)
        try:
            response = self.responder(recorded)
            if not isinstance(response, RawResponse):
                await asyncio.sleep(self.latency_seconds)
        finally:
            self.in_flight_count -= 1
            recorded.ended_at = time.monotonic()
        if response is ABORT_CONNECTION:
            request.transport.abort()
            return web.Response()
        if not isinstance(response, RawResponse):
            is_completion = isinstance(response, MockCompletion)
            completion = response if is_completion else MockCompletion(response)
            response = RawResponse(
                200, build_reply_body(request.match_info["api"], completion, body["model"])
            )
        text = response.body if isinstance(response.body, str) else json.dumps(response.body)
        return web.Response(status=response.status, text=text, headers=response.headers)


def build_reply_body(api_path, completion, model):
    """Return the body with which the API at `api_path`, such as "messages", sends `completion`."""
    build_body, build_usage = _BUILDERS_BY_API_PATH[api_path]
    counts = completion.token_counts
    usage = counts and build_usage(*counts) | completion.usage_fields
    body = {"id": "reply_1", "model": model, **build_body(completion), "usage": usage}
    return body | completion.body_fields


def _build_chat_body(completion):
    message = {"role": "assistant", "content": completion.text, **completion.message_fields}
    if completion.reasoning:
        message["reasoning"] = completion.reasoning
    for call_id, name, arguments in completion.tool_calls:
        function = {"name": name, "arguments": json.dumps(arguments)}
        message.setdefault("tool_calls", []).append(
            {"id": call_id, "type": "function", "function": function}
        )
    finish_reason = completion.finish_reason or ("tool_calls" if completion.tool_calls else "stop")
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return {"object": "chat.completion", "created": 0, "choices": [choice]}


def _build_chat_usage(input_tokens, output_tokens):
    return {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": _sum_token_counts(input_tokens, output_tokens),
    }


def _build_responses_body(completion):
    summary = (
        [{"type": "summary_text", "text": completion.reasoning}] if completion.reasoning else []
    )
    items = [{"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "opaque"}]
    if completion.text is not None:
        part = {"type": "output_text", "text": completion.text, "annotations": []}
        message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        items.append(message | {"content": [part]})
    items += [
        {
            "type": "function_call",
            "call_id": call_id,
            "name": name,
            "arguments": json.dumps(arguments),
        }
        for call_id, name, arguments in completion.tool_calls
    ]
    return {
        "object": "response",
        "created_at": 0,
        "status": "incomplete" if completion.finish_reason else "completed",
        "incomplete_details": completion.finish_reason and {"reason": completion.finish_reason},
        "error": None,
        "output": items,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def _build_responses_usage(input_tokens, output_tokens):
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": _sum_token_counts(input_tokens, output_tokens),
    }


def _build_anthropic_body(completion):
    blocks = [{"type": "thinking", "thinking": completion.reasoning or "", "signature": "opaque"}]
    if completion.text is not None:
        blocks.append({"type": "text", "text": completion.text})
    blocks += [
        {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        for call_id, name, arguments in completion.tool_calls
    ]
    stop_reason = completion.finish_reason or ("tool_use" if completion.tool_calls else "end_turn")
    return {"type": "message", "role": "assistant", "content": blocks, "stop_reason": stop_reason}


def _build_anthropic_usage(input_tokens, output_tokens):
    return {"input_tokens": input_tokens, "output_tokens": output_tokens}


def _sum_token_counts(*counts):
    """Return None if a test has made one of `counts` invalid."""
    return sum(counts) if all(type(count) is int for count in counts) else None


_BUILDERS_BY_API_PATH = {
    "chat/completions": (_build_chat_body, _build_chat_usage),
    "responses": (_build_responses_body, _build_responses_usage),
    "messages": (_build_anthropic_body, _build_anthropic_usage),
}
