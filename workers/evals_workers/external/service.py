"""`ExternalService`: a user's HTTP service, which receives one POST for each case."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from evals_core.declaration import require_range
from evals_core.errors import StopRun
from evals_core.serialization import encode_json
from evals_core.validation import is_http_url
from evals_workers import http_client
from evals_workers.context import get_call_context
from evals_workers.external.contract import ExternalResponseError, decode_response
from evals_workers.invocation import require_option
from evals_workers.processes.fork import raise_open_file_limit
from evals_workers.redaction import register_secret, register_url

_VARIABLE_NAME_PATTERN = re.compile(r"[A-Z_][A-Z0-9_]*")
_HEADER_NAME_PATTERN = re.compile(r"[A-Za-z0-9_-]+")
_CREDENTIAL_PATTERN = re.compile(
    r"(?i)auth|cookie|secret|password|(?:key|token|sig|signature|^code)$"
)
_URL_HINT = "an address such as http://127.0.0.1:8000/score"


@dataclass(frozen=True, eq=False)
class ExternalService:
    """A service, as the options of the `http` built-ins describe it.

    Config is stored with the run, so it may contain neither a password nor a key. No validation
    error quotes a URL, a variable name or a header value, which may be a key entered by mistake.
    """

    url: str | None
    url_env: str | None
    key_env: str | None
    key_header: str | None
    headers: Mapping[str, str]
    max_retries: int

    def __post_init__(self) -> None:
        has_one_url = bool(self.url) != bool(self.url_env)
        require_option(has_one_url, "", 'http needs "url" or "url_env". Set one.')
        if url := self.url:
            require_option(is_http_url(url), "url", f"should be {_URL_HINT}.")
            require_option(not _find_secrets(url), "url", "contains a key. Use key_env or url_env.")
        for option, name in ("url_env", self.url_env), ("key_env", self.key_env):
            message = "should be the name of an environment variable, in capitals, not its value."
            require_option(name is None or _VARIABLE_NAME_PATTERN.fullmatch(name), option, message)
        if self.key_header is not None:
            require_option(self.key_env, "key_header", "needs key_env. Set it.")
            is_valid = bool(_HEADER_NAME_PATTERN.fullmatch(self.key_header))
            require_option(is_valid, "key_header", "is not a valid header name.")
        for name, value in self.headers.items():
            is_valid = bool(_HEADER_NAME_PATTERN.fullmatch(name)) and value.isprintable()
            require_option(is_valid, "headers", "has an invalid header name or value.")
            message = "would be stored with the run. Use key_env and key_header."
            require_option(not _CREDENTIAL_PATTERN.search(name), f"headers.{name}", message)
        require_range("retries", self.max_retries, 0, 20)

    def __str__(self) -> str:
        """Name the service by its host, since the rest of a URL may be secret."""
        return f"the service at {urlsplit(self.url).netloc if self.url else f'${self.url_env}'}"

    async def send_request(self, request: Any) -> tuple[Any, float]:
        """Post `request`, and return the decoded response and its latency in milliseconds.

        Raises:
            ExternalResponseError: If this request fails.
            StopRun: If no later request can succeed either.
        """
        client = get_call_context().worker_context.client_pool.get_client(self, self._create_client)
        result, attempt_count = await client.post_with_retries(
            encode_json(request), http_client.SERVICE_RETRY_POLICY, self.max_retries
        )
        if isinstance(result, http_client.HttpResponse) and 200 <= result.status < 300:
            return decode_response(result.body), result.latency_ms
        reason, is_fatal = _classify_failure(result)
        message = f"{self} {reason}{http_client.format_attempt_suffix(attempt_count)}"
        raise StopRun(message) if is_fatal else ExternalResponseError(message)

    def _create_client(self) -> http_client.JsonHttpClient:
        """Read the URL and the key from the environment, and register their secrets."""
        url, headers = self.url or self._read_variable(self.url_env or ""), dict(self.headers)
        if not is_http_url(url):
            raise StopRun(f"{self.url_env} should contain {_URL_HINT}.")
        register_url(url)
        for secret in _find_secrets(url):
            register_secret(secret, is_password=True)
        if self.key_env:
            register_secret(key := self._read_variable(self.key_env))
            value = key if self.key_header else f"Bearer {key}"
            headers[self.key_header or "Authorization"] = value
        # Direct calls from Python have no worker process to do this, and no concurrency limit.
        raise_open_file_limit()
        return http_client.JsonHttpClient(url, headers, timeout_seconds=None)

    def _read_variable(self, name: str) -> str:
        value = os.environ.get(name, "").strip()
        if not (value and value.isprintable()):
            raise StopRun(f"{self} needs the variable {name}, set to one line of text.")
        return value


def _find_secrets(url: str) -> list[str]:
    url_parts = urlsplit(url)
    query = parse_qsl(url_parts.query)
    query_secrets = [value for name, value in query if _CREDENTIAL_PATTERN.search(name)]
    return list(filter(None, [url_parts.password or url_parts.username, *query_secrets]))


def _classify_failure(result: http_client.HttpResult) -> tuple[str, bool]:
    """Return the reason for a failure, and whether every other request would fail too."""
    if not isinstance(result, http_client.HttpResponse):
        return result.reason, not result.was_connected
    if result.status == 401:  # the body may quote a part of the key, which redaction would miss
        return "rejected the key (HTTP 401). Check key_env", True
    if 300 <= result.status < 400:
        return f"redirects (HTTP {result.status}), which is never followed. Correct its URL", True
    excerpt = http_client.format_response_excerpt(result.body.decode(errors="replace"))
    return f"answered HTTP {result.status}: {excerpt}".removesuffix(": "), result.status == 405
