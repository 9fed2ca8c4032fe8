"""A mock provider on loopback, with the batch and live APIs of OpenAI and Anthropic."""

import asyncio
import json
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from tests.support.model_server import (
    ABORT_CONNECTION,
    MockCompletion,
    MockModelServer,
    RawResponse,
    RecordedRequest,
    build_reply_body,
)

EXPIRE_REQUEST, OMIT_RESULT = object(), object()
_ANTHROPIC_ERROR_TYPES = {400: "invalid_request_error", 402: "billing_error", 500: "api_error"}


@dataclass
class MockBatch:
    """A batch. `status` is one of OpenAI's, and `responses` has an entry for each answered id."""

    id: str
    api_path: str
    requests: dict
    fields: dict
    created_at: float = field(default_factory=time.time)
    status: str = "in_progress"
    responses: dict = field(default_factory=dict)

    @property
    def has_ended(self):
        return self.status not in ("in_progress", "cancelling")


class MockBatchServer(MockModelServer):
    """Answers the requests of a batch with `batch_responder`, which defaults to `responder`.

    That may also return `EXPIRE_REQUEST` or `OMIT_RESULT`.

    Attributes:
        is_paused: While true, batches stay in progress.
        answered_count_on_cancel: How many requests of a batch finish before it is cancelled.
        max_queued_requests: The limit above which a batch is refused.
        faults: By phase, the responses or `ABORT_CONNECTION` for its next requests. The phases are
            upload, create, created (the batch exists), list, poll, cancel and results.
        blocked_phase: Its first request sets `has_arrived`, and waits for `release_request`.
        billed_prompts: The number of times that each prompt has been answered in a batch.
        exchanges: The phase and the headers of each request to a batch API.
    """

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.batch_responder = lambda request: self.responder(request)
        self.batches, self.files, self.faults, self.exchanges = {}, {}, {}, []
        self.is_paused, self.answered_count_on_cancel, self.max_queued_requests = False, 0, 10**9
        self.blocked_phase, self.has_arrived = None, threading.Event()
        self.billed_prompts = Counter()

    @property
    def all_billed_prompts(self):
        return self.billed_prompts + Counter(request.prompt for request in self.requests)

    @property
    def batch_sizes(self):
        return [len(batch.requests) for batch in self.batches.values()]

    def release_request(self):
        self.blocked_phase = None

    def add_batch(self, api_path, requests, fields=None):
        batch = MockBatch(f"batch_{len(self.batches) + 1}", api_path, requests, fields or {})
        self.batches[batch.id] = batch
        return batch

    def finish_batches(self):
        """End the open batches, as the provider would whether or not anyone polls them."""
        for batch in self.batches.values():
            if batch.status == "cancelling":
                self._answer_requests(batch, self.answered_count_on_cancel, "cancelled")
            elif batch.status == "in_progress" and not self.is_paused:
                self._answer_requests(batch, len(batch.requests), "completed")

    def describe_batch(self, batch):
        if batch.api_path == "messages":
            return _describe_anthropic_batch(batch, self.url)
        return _describe_openai_batch(batch)

    def list_result_lines(self, batch):
        """Return the lines of a batch's results, in another order than its requests."""
        build_line = _build_anthropic_line if batch.api_path == "messages" else _build_openai_line
        return [
            build_line(batch, custom_id, batch.responses.get(custom_id))
            for custom_id in reversed(batch.requests)
            if batch.responses.get(custom_id) is not OMIT_RESULT
        ]

    def add_routes(self, router):
        batches = "/v1/{prefix:(?:messages/)?}batches"
        router.add_post("/v1/files", self._upload_file)
        router.add_get("/v1/files/{id}-{kind}/content", self._send_results)
        router.add_post(batches, self._create_batch)
        router.add_get(batches, self._list_batches)
        router.add_get(batches + "/{id}", self._send_batch)
        router.add_post(batches + "/{id}/cancel", self._cancel_batch)
        router.add_get("/v1/messages/batches/{id}/results", self._send_results)
        super().add_routes(router)

    async def _enter_phase(self, phase, request):
        self.exchanges.append((phase, dict(request.headers)))
        if phase == self.blocked_phase and not self.has_arrived.is_set():
            self.has_arrived.set()
            while self.blocked_phase:
                await asyncio.sleep(0.01)
        if self.faults.get(phase):
            if (fault := self.faults[phase].pop(0)) is ABORT_CONNECTION:
                request.transport.abort()
                raise web.HTTPInternalServerError
            raise _make_http_error(fault.status, fault.body)

    async def _upload_file(self, request):
        form = await request.post()
        await self._enter_phase("upload", request)
        assert (form["purpose"], form["expires_after[anchor]"]) == ("batch", "created_at")
        assert form["file"].filename.endswith(".jsonl")
        with form["file"].file as file:
            self.files[file_id := f"file{len(self.files)}"] = list(map(json.loads, file))
        fields = {"id": file_id, "object": "file", "bytes": 0, "created_at": 0, "purpose": "batch"}
        return web.json_response(fields | {"filename": "a.jsonl", "status": "processed"})

    async def _create_batch(self, request):
        fields = await request.json()
        await self._enter_phase("create", request)
        if request.match_info["prefix"]:
            api_path, lines, body_key = "messages", fields["requests"], "params"
        else:
            api_path = fields["endpoint"].removeprefix("/v1/")
            lines, body_key = self.files[fields["input_file_id"]], "body"
            assert {(line["method"], line["url"]) for line in lines} == {
                ("POST", fields["endpoint"])
            }
            assert len({line["body"]["model"] for line in lines}) == 1
        requests = {line["custom_id"]: line[body_key] for line in lines}
        assert len(requests) == len(lines)
        open_batches = (batch for batch in self.batches.values() if not batch.has_ended)
        queued_count = len(requests) + sum(len(batch.requests) for batch in open_batches)
        is_oversized = queued_count > self.max_queued_requests
        if is_oversized and api_path == "messages":
            raise _make_http_error(413, {"error": {"type": "request_too_large", "message": "big"}})
        batch = self.add_batch(api_path, requests, fields)
        description = self.describe_batch(batch)
        batch.status = "failed" if is_oversized else batch.status
        await self._enter_phase("created", request)
        return web.json_response(description)

    async def _list_batches(self, request):
        await self._enter_phase("list", request)
        self.finish_batches()
        ids = list(reversed(self.batches))
        cursor = request.query.get("after_id" if request.match_info["prefix"] else "after")
        ids = ids[ids.index(cursor) + 1 :] if cursor else ids
        # A page has one batch, so that every search needs the cursor.
        page = [self.describe_batch(self.batches[batch_id]) for batch_id in ids[:1]]
        return web.json_response({"data": page, "has_more": len(ids) > 1})

    async def _send_batch(self, request):
        await self._enter_phase("poll", request)
        self.finish_batches()
        return web.json_response(self.describe_batch(self.batches[request.match_info["id"]]))

    async def _cancel_batch(self, request):
        await self._enter_phase("cancel", request)
        batch = self.batches[request.match_info["id"]]
        batch.status = batch.status if batch.has_ended else "cancelling"
        return web.json_response(self.describe_batch(batch))

    async def _send_results(self, request):
        await self._enter_phase("results", request)
        lines = self.list_result_lines(self.batches[request.match_info["id"]])
        if kind := request.match_info.get("kind"):
            lines = [line for line in lines if _get_file_kind(line) == kind]
        return web.Response(text="\n".join(map(json.dumps, lines)))

    def _answer_requests(self, batch, request_count, status):
        for custom_id, body in list(batch.requests.items())[:request_count]:
            request = RecordedRequest(batch.api_path, {}, body, time.monotonic(), 0)
            response = self.batch_responder(request)
            if response is EXPIRE_REQUEST:
                status = "expired"
                continue
            if isinstance(response, str):
                response = MockCompletion(response)
            if isinstance(response, MockCompletion):
                self.billed_prompts[request.prompt] += 1
                reply = build_reply_body(batch.api_path, response, body["model"])
                response = RawResponse(200, reply)
            batch.responses[custom_id] = response
        batch.status = status


def _make_http_error(status, body):
    error = web.HTTPBadRequest(text=json.dumps(body))
    error.set_status(status)
    return error


def _describe_openai_batch(batch):
    fields = {"id": batch.id, "object": "batch", "created_at": int(batch.created_at)}
    fields |= {**batch.fields, "status": batch.status}
    if batch.status == "failed":
        error = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached"}
        fields["errors"] = {"object": "list", "data": [error]}
    elif batch.has_ended:
        statuses = [getattr(batch.responses.get(id), "status", None) for id in batch.requests]
        fields["output_file_id"] = f"{batch.id}-output" if 200 in statuses else None
        fields["error_file_id"] = f"{batch.id}-error" if set(statuses) != {200} else None
    return fields


def _build_openai_line(batch, custom_id, response):
    line = {"id": "request_1", "custom_id": custom_id, "response": None, "error": None}
    if response:
        return line | {"response": {"status_code": response.status, "body": response.body}}
    return line | {"error": {"code": f"batch_{batch.status}", "message": "It was not run."}}


def _get_file_kind(line):
    return "output" if line["response"] and line["response"]["status_code"] == 200 else "error"


def _describe_anthropic_batch(batch, url):
    counts = dict.fromkeys(["processing", "succeeded", "errored", "canceled", "expired"], 0)
    for custom_id in batch.requests:
        response = batch.responses.get(custom_id)
        result = _build_anthropic_result(batch, None if response is OMIT_RESULT else response)
        counts[result["type"] if batch.has_ended else "processing"] += 1
    open_status = "canceling" if batch.status == "cancelling" else "in_progress"
    return {
        "id": batch.id,
        "type": "message_batch",
        "created_at": datetime.fromtimestamp(batch.created_at, UTC).isoformat(),
        "expires_at": datetime.fromtimestamp(batch.created_at + 86400, UTC).isoformat(),
        "processing_status": "ended" if batch.has_ended else open_status,
        "request_counts": counts,
        "results_url": f"{url}/messages/batches/{batch.id}/results" if batch.has_ended else None,
    }


def _build_anthropic_line(batch, custom_id, response):
    return {"custom_id": custom_id, "result": _build_anthropic_result(batch, response)}


def _build_anthropic_result(batch, response):
    if not response:
        return {"type": "canceled" if batch.status == "cancelled" else "expired"}
    if response.status == 200:
        return {"type": "succeeded", "message": response.body}
    error = response.body["error"] | {"type": _ANTHROPIC_ERROR_TYPES[response.status]}
    return {"type": "errored", "error": {"type": "error", "error": error}}
