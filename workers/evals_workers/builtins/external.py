"""The `command` and `http` built-ins, which call a program or a service in any language."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from evals_core.declaration import PreparedCallable
from evals_core.scorers import Scorer, scorer
from evals_core.targets import Execution, Target, target
from evals_core.text import to_text
from evals_workers.external import contract
from evals_workers.invocation import require_option
from evals_workers.parsing.values import ScorerResult

_UNKEYED_HTTP_OPTIONS = ("key_env", "key_header", "retries")


@scorer(id="command", factory=True, sealed=True, batch=1, unkeyed=("batch", "folder"))
def score_with_command(
    *,
    run: str | list[str | int],
    send: list[str] | None = None,
    config: Any = None,
    env: list[str] | None = None,
    batch: int = 1,
    folder: str = ".",
) -> PreparedCallable:
    """A program scores the output: it reads a line of JSON, and prints `{"score": …}`.

    It starts in the suite file's directory, with no shell and no sandbox.

    - `run`: the program and its arguments, as a list or a line.
    - `send`: the fields that it needs. By default it gets all, as null where a case has none.
    - `config`: any data, sent with each request.
    - `env`: the environment variables that it receives, besides basics such as `PATH`.
    - `batch`: the maximum number of lines that one process answers. Raise it if the program reads
      to the end.
    """
    from evals_workers.external.program import ExternalProgram  # start-up time

    program = ExternalProgram(run, env or (), folder)
    builder = contract.ExternalRequestBuilder(Scorer.ALLOWED_FIELDS, send, config)

    def score_batch(*columns: list[Any]) -> list[ScorerResult]:
        requests = list(map(builder.build_request, zip(*columns, strict=True)))
        return list(map(contract.parse_score_response, program.send_requests(requests)))

    return program.prepare_callable(builder.apply_signature(score_batch))


@target(id="command", factory=True, sealed=True, unkeyed=("folder",))
def execute_with_command(
    *,
    run: str | list[str | int],
    send: list[str] | None = None,
    config: Any = None,
    env: list[str] | None = None,
    text: bool = False,
    folder: str = ".",
) -> PreparedCallable:
    """A program answers each case: it reads a line of JSON, and prints `{"output": …}`.

    It starts in the suite file's directory, with no shell and no sandbox.

    - `run`: the program and its arguments, as a list or a line.
    - `send`: the fields that it gets. By default, all.
    - `config`: any data, sent with each request.
    - `env`: the environment variables that it receives, besides basics such as `PATH`.
    - `text`: it reads the bare input instead, and what it prints is the output, without a final
      line break.
    """
    from evals_workers.external.program import ExternalProgram  # start-up time

    program = ExternalProgram(run, env or (), folder)
    builder = contract.ExternalRequestBuilder(Target.ALLOWED_FIELDS, send, config)
    has_json_options = send is not None or config is not None
    require_option(not (text and has_json_options), "text", "sends no `send` or `config`.")

    def execute_json_request(*values: Any) -> Execution:
        return contract.parse_execution_response(
            *program.send_requests([builder.build_request(values)])
        )

    def execute_text_request(input: Any) -> str:
        stdout = program.run_with_stdin(to_text(input).encode(errors="replace"))
        return stdout.removesuffix("\n").removesuffix("\r")

    function = execute_text_request if text else builder.apply_signature(execute_json_request)
    return program.prepare_callable(function)


@scorer(id="http", factory=True, sealed=True, concurrency=16, unkeyed=_UNKEYED_HTTP_OPTIONS)
def score_with_http(
    *,
    url: str | None = None,
    url_env: str | None = None,
    key_env: str | None = None,
    key_header: str | None = None,
    headers: dict[str, str] | None = None,
    send: list[str] | None = None,
    config: Any = None,
    body: Any = None,
    pick: str | None = None,
    retries: int = 3,
) -> Callable[..., Awaitable[ScorerResult]]:
    """A service scores the output: it is posted the case as JSON, and answers `{"score": …}`.

    - `url`: its URL. Redirects are not followed.
    - `url_env`: the variable that contains the URL, so that the URL can change without
      invalidating the baseline.
    - `key_env`: the variable that contains a key, which is sent as a bearer token.
    - `key_header`: send the bare key in this header instead.
    - `headers`: other headers. They are stored with the run.
    - `send`: the fields that it needs. By default it gets all, as null where a case has none.
    - `config`: any data, sent with each request.
    - `body`: a custom request body, whose strings are templates: `"{{ input.question }}"`.
    - `pick`: the dotted path of the score, in a custom response.
    - `retries`: the retry limit for a lost connection, or HTTP 408, 429, 502, 503 or 504.
    """
    from evals_workers.external.service import ExternalService  # start-up time: imports aiohttp

    service = ExternalService(url, url_env, key_env, key_header, headers or {}, retries)
    builder = _create_request_builder(Scorer.ALLOWED_FIELDS, send, config, body)

    async def score_case(*values: Any) -> ScorerResult:
        response, _ = await service.send_request(builder.build_request(values))
        if pick:
            response = {"score": contract.get_required_value(response, pick, "the reply")}
        return contract.parse_score_response(response)

    return builder.apply_signature(score_case)


@target(id="http", factory=True, sealed=True, unkeyed=_UNKEYED_HTTP_OPTIONS)
def execute_with_http(
    *,
    url: str | None = None,
    url_env: str | None = None,
    key_env: str | None = None,
    key_header: str | None = None,
    headers: dict[str, str] | None = None,
    send: list[str] | None = None,
    config: Any = None,
    body: Any = None,
    pick: str | None = None,
    retries: int = 3,
) -> Callable[..., Awaitable[Execution]]:
    """A service answers each case: it is posted the case as JSON, and answers `{"output": …}`.

    The latency is that of the successful attempt.

    - `url`: its URL. Redirects are not followed.
    - `url_env`: the variable that contains the URL, so that the URL can change without
      changing the step keys.
    - `key_env`: the variable that contains a key, which is sent as a bearer token.
    - `key_header`: send the bare key in this header instead.
    - `headers`: other headers. They are stored with the run.
    - `send`: the fields that it gets. By default, all.
    - `config`: any data, sent with each request.
    - `body`: a custom request body, whose strings are templates: `"{{ input.question }}"`.
    - `pick`: the dotted path of the output, in a custom response. `.` is the whole response.
    - `retries`: the retry limit for a lost connection, or HTTP 408, 429, 502, 503 or 504.
      Set 0 if a case must never be sent twice.
    """
    from evals_workers.external.service import ExternalService  # start-up time: imports aiohttp

    service = ExternalService(url, url_env, key_env, key_header, headers or {}, retries)
    builder = _create_request_builder(Target.ALLOWED_FIELDS, send, config, body)

    async def execute_case(*values: Any) -> Execution:
        response, latency_ms = await service.send_request(builder.build_request(values))
        if pick:
            response = {"output": contract.get_required_value(response, pick, "the reply")}
        execution = contract.parse_execution_response(response)
        has_latency = execution.latency_ms is not None
        return execution if has_latency else replace(execution, latency_ms=latency_ms)

    return builder.apply_signature(execute_case)


def _create_request_builder(
    allowed_fields: Sequence[str], send: list[str] | None, config: Any, body: Any
) -> contract.ExternalRequestBuilder:
    if body is None:
        return contract.ExternalRequestBuilder(allowed_fields, send, config)
    require_option(send is None and config is None, "body", "replaces send and config.")
    return contract.TemplatedRequestBuilder(allowed_fields, body)
