"""The HTTP client of a provider's batch API, and the interface of each vendor's protocol."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple
from urllib.parse import urlencode

from aiohttp import MultipartWriter

from evals_workers.http_client import JsonHttpClient, TransportFailure, merge_headers
from evals_workers.models.apis import MODEL_APIS, ApiDialect
from evals_workers.models.batch_api.messages import BatchOperation
from evals_workers.models.failures import (
    ProviderError,
    ProviderFailure,
    classify_error,
    classify_transport_failure,
)
from evals_workers.models.messages import JsonObject
from evals_workers.models.providers import ProviderSpec, load_provider_access

_LIST_PAGE_SIZE = 100
# A search covers the submission window, and any likely difference from the provider's clock.
_SEARCH_MARGIN_SECONDS = 900


class RequestFailedError(Exception):
    """A request to a batch API has failed.

    Attributes:
        status: The HTTP status, or None without a response.
        was_rejected: Whether the request is known to have had no effect.
    """

    def __init__(self, failure: ProviderFailure, status: int | None, was_rejected: bool) -> None:
        super().__init__(failure.reason)
        self.failure, self.status, self.was_rejected = failure, status, was_rejected


class RemoteBatch(NamedTuple):
    """A batch as its provider describes it.

    Attributes:
        token: The token in its metadata, or None if the API has no metadata.
        call_count: Its number of requests, where there is no metadata.
        result_paths: The paths of its result files, or None until it has ended.
        rejection: The error for which the provider refused to run it.
    """

    id: str
    created_at: float
    token: str | None
    call_count: int | None
    is_cancellable: bool
    result_paths: list[str] | None
    rejection: ProviderError | None = None


class ResultLine(NamedTuple):
    """A line of a result file. `status` is None if the request expired or was cancelled."""

    custom_id: str
    status: int | None
    body: Any


class BatchClient(ABC):
    """Requests about the batch of `operation`. Each raises RequestFailedError if it fails.

    Every URL is built from the provider's `base_url`, so no response can redirect the key.
    """

    BATCHES_PATH: str
    CURSOR_PARAMETER: str

    def __init__(self, spec: ProviderSpec, operation: BatchOperation) -> None:
        self.spec, self.operation, self.api = spec, operation, MODEL_APIS[spec.api]
        self._access = access = load_provider_access(operation.group.provider, spec)
        headers = self.api.build_headers(access.api_key, {}, ApiDialect())
        if version := operation.group.api_version:
            headers["anthropic-version"] = version
        headers = merge_headers(headers, spec.headers, access.secret_headers)
        self._http = JsonHttpClient(access.base_url, headers, spec.timeout, access.ssl_context)

    @abstractmethod
    async def prepare_submission(self, bodies_by_custom_id: dict[str, str]) -> bytes:
        """Return the body of the request that creates the batch. Nothing is billed yet."""

    @abstractmethod
    def parse_batch(self, fields: JsonObject) -> RemoteBatch: ...

    @abstractmethod
    def parse_result_line(self, fields: JsonObject) -> ResultLine: ...

    async def aclose(self) -> None:
        await self._http.close()

    async def create_batch(self, body: bytes) -> RemoteBatch:
        return self.parse_batch(await self.fetch_json("POST", self.BATCHES_PATH, body))

    async def fetch_batch(self, batch_id: str) -> RemoteBatch:
        return self.parse_batch(await self.fetch_json("GET", f"{self.BATCHES_PATH}/{batch_id}"))

    async def cancel_batch(self, batch_id: str) -> None:
        await self._send_request("POST", f"{self.BATCHES_PATH}/{batch_id}/cancel")

    async def iter_recent_batches(self) -> AsyncIterator[RemoteBatch]:
        """Yield the account's batches, newest first, back to before the submission."""
        query = {"limit": str(_LIST_PAGE_SIZE)}
        while True:
            page = await self.fetch_json("GET", self.BATCHES_PATH, query=query)
            for batch in map(self.parse_batch, page["data"]):
                if batch.created_at < self.operation.expires_at - _SEARCH_MARGIN_SECONDS:
                    return
                yield batch
            if not page["has_more"]:
                return
            query[self.CURSOR_PARAMETER] = page["data"][-1]["id"]

    async def read_results(self, path: str, handle_line: Callable[[ResultLine], bool]) -> bool:
        """Stream a result file while `handle_line` returns True. Return whether it always did."""
        is_reading = True

        def consume_lines(buffer: bytearray) -> bool:
            nonlocal is_reading
            *lines, buffer[:] = buffer.split(b"\n")
            decoded_lines = (self._decode_body(line) for line in lines if line.strip())
            is_reading = all(map(handle_line, map(self.parse_result_line, decoded_lines)))
            return is_reading

        remainder = await self._send_request("GET", path, consume_body=consume_lines)
        return is_reading and consume_lines(bytearray(remainder + b"\n"))

    async def fetch_json(
        self,
        method: str,
        path: str,
        body: bytes | MultipartWriter | None = None,
        query: dict[str, str] | None = None,
    ) -> Any:
        return self._decode_body(await self._send_request(method, path, body, query))

    async def _send_request(
        self,
        method: str,
        path: str,
        body: bytes | MultipartWriter | None = None,
        query: dict[str, str] | None = None,
        consume_body: Callable[[bytearray], bool] | None = None,
    ) -> bytes:
        parameters = urlencode(self.spec.query | (query or {}))
        url = f"{self._access.base_url}{path}?{parameters}".removesuffix("?")
        result = await self._http.send(method, url, body, consume_body=consume_body)
        if isinstance(result, TransportFailure):
            failure = classify_transport_failure(result)
            raise RequestFailedError(failure, None, was_rejected=not result.was_connected)
        if (status := result.status) != 200:
            content = self._decode_body(result.body)
            error = ProviderError.from_error_response(status, content, result.headers)
            failure = classify_error(error, self.spec.credential_variables)
            was_rejected = status == 529 or (300 <= status < 500 and status != 408)
            raise RequestFailedError(failure, status, was_rejected)
        return result.body

    def _decode_body(self, data: bytes | bytearray) -> Any:
        return self._access.decode_body(bytes(data))
