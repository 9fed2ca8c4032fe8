"""A decoded batch, and the base class of the jobs of one scorer or target in it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from evals_core.declaration import AnyDeclaration
from evals_core.errors import ExecutorError, StopRun
from evals_core.metrics import make_inconclusive_outcome
from evals_core.scorers import Scorer
from evals_core.serialization import decode_column, has_only_scalars, to_dict
from evals_core.targets import CaseFailure
from evals_workers.messages import CallableReference, MalformedMessageError, decode_batch
from evals_workers.redaction import redact_secrets

# A call that raises one of these stops the run. Any other exception fails only its job.
RUN_STOPPING_EXCEPTIONS = (StopRun, KeyboardInterrupt)


class DecodedBatch:
    """The header and columns of the batch in `message`. Raises MalformedMessageError."""

    def __init__(self, message: bytes) -> None:
        self.header, self._encoded_columns = decode_batch(message)
        self.row_count = len(self.header.identities.case_names)
        self._immutable_columns: dict[str, list[Any]] = {}

    def column_contains(self, field: str, text: bytes) -> bool:
        """Return whether `text` occurs in the JSON of the column `field`, without decoding it."""
        return text in self._encoded_columns.get(field, b"")

    def get_column(self, field: str) -> list[Any]:
        """Return `field` of every case. Mutable values are decoded again for each caller."""
        if field in self._immutable_columns:
            return self._immutable_columns[field]
        try:
            values = decode_column(self._encoded_columns[field])
        except LookupError, TypeError, ValueError:
            values = []
        if len(values) != self.row_count:
            counts = f"{len(values)} values for {self.row_count} cases"
            raise MalformedMessageError(f"the {field} column of a batch has {counts}.")
        if has_only_scalars(values):
            self._immutable_columns[field] = values
        return values


class CallableJobs(ABC):
    """The jobs of one callable in a batch: a call of `function` for each row.

    A subclass sets `argument_columns`, which has one column for each parameter of `function`.
    """

    argument_columns: list[list[Any]]
    group_size = 1
    """The number of consecutive rows that share one call of a batch scorer."""

    def __init__(
        self, batch: DecodedBatch, reference: CallableReference, declaration: AnyDeclaration
    ) -> None:
        self.header = batch.header
        self.row_count = batch.row_count
        self.reference, self.declaration = reference, declaration
        self.concurrency = reference.concurrency
        self.function = declaration.prepared.function
        self.is_async = declaration.prepared.is_async
        prepared = declaration.prepared
        is_conversation = prepared.children and not isinstance(declaration, Scorer)
        self._resolves_images = bool(prepared.planned_calls or is_conversation)

    def add_image_loading(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, wrapped so that it receives the run's images as data URLs.

        A built-in that writes messages receives references, and makes them content parts.
        """
        if self._resolves_images or not self.header.run_context.image_socket_path:
            return function
        from evals_workers.images.arguments import add_image_loading  # start-up time

        return add_image_loading(function, self.is_async)

    def iter_return_values(self, run_awaitable: Callable[[Awaitable[Any]], Any]) -> Iterator[Any]:
        """Return an iterator that makes one call for each `next`, even after a call has raised.

        `run_awaitable` runs what an async function returns, and returns its result.
        """
        if self.argument_columns:
            calls = map(self.function, *self.argument_columns, strict=True)
        else:
            calls = map(self.call_row, range(self.row_count))
        return map(run_awaitable, calls) if self.is_async else calls

    def call_row(self, row: int) -> Any:
        """Call `function` for `row`. If it is async, the caller must await the result."""
        return self.function(*[column[row] for column in self.argument_columns])

    @abstractmethod
    def make_result(self, row: int, return_value: Any, duration_seconds: float) -> tuple[Any, int]:
        """Return the result of a call that returned, and its approximate size in bytes."""

    @abstractmethod
    def make_error_result(self, row: int, error: BaseException) -> Any:
        """Return the result of a call that raised `error`."""

    def make_timeout_result(self, row: int) -> Any:
        reason = describe_timeout(self.reference.timeout_seconds)
        return make_failed_result(self.reference, self.header.identities.case_names[row], reason)


def describe_timeout(timeout_seconds: float) -> str:
    return f"timed out after {timeout_seconds:g} s"


def make_failed_result(reference: CallableReference, case_name: str, reason: str) -> Any:
    """Return the result of a job that never returned. `reason` follows the callable's name."""
    if reference.kind == Scorer.KIND:
        return make_inconclusive_outcome(f"{reference.label} {reason}")
    return make_case_failure(case_name, ExecutorError(f"the target {reason}"))


def make_case_failure(case_name: str, error: BaseException) -> dict[str, Any]:
    """Return the `CaseFailure` for `error` as a dictionary, with secrets redacted."""
    return to_dict(CaseFailure.from_exception(case_name, error, redact_secrets))
