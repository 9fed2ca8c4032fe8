"""The jobs of a run that uses batch APIs: those that may be deferred, and batch operations."""

from dataclasses import replace
from typing import Any, NamedTuple

from evals_core.declaration import AnyDeclaration
from evals_core.scorers import Scorer
from evals_core.serialization import encode_json
from evals_core.text import describe_error
from evals_workers.context import get_call_context
from evals_workers.jobs.batch import CallableJobs, DecodedBatch
from evals_workers.messages import (
    JOURNAL_FIELD,
    OPERATION_FIELD,
    CallableReference,
    validate_message,
)
from evals_workers.models.batch_api.messages import (
    DEFERRAL_KEY,
    OPERATION_RESULT_KEY,
    BatchOperation,
    BatchStatus,
    Deferral,
    JobJournal,
    OperationResult,
)
from evals_workers.models.batch_api.operations import run_operation
from evals_workers.models.journal import CallDeferredError, JournalReplay, current_replay
from evals_workers.redaction import redact_secrets

_MAX_CONCURRENT_OPERATIONS = 8


class _CompletedJob(NamedTuple):
    return_value: Any
    has_latency: bool


class DeferrableJobs(CallableJobs):
    """Runs each of the async `jobs` with its journal. A deferred job's result is its `Deferral`."""

    def __init__(self, batch: DecodedBatch, jobs: CallableJobs) -> None:
        super().__init__(batch, jobs.reference, jobs.declaration)
        self._jobs, self.concurrency = jobs, jobs.concurrency
        journals = validate_message(list[JobJournal], batch.get_column(JOURNAL_FIELD))
        self.function = self._replay_job
        self.argument_columns = [list(range(batch.row_count)), journals]

    def make_result(self, row: int, return_value: Any, duration_seconds: float) -> tuple[Any, int]:
        if isinstance(return_value, Deferral):
            return _wrap_message(DEFERRAL_KEY, return_value)
        value, has_latency = return_value
        result, size_bytes = self._jobs.make_result(row, value, duration_seconds)
        if not has_latency and self.reference.kind != Scorer.KIND and "latency_ms" in result:
            result["latency_ms"] = None
        return result, size_bytes

    def make_error_result(self, row: int, error: BaseException) -> Any:
        return self._jobs.make_error_result(row, error)

    async def _replay_job(self, row: int, journal: JobJournal) -> _CompletedJob | Deferral:
        replay = JournalReplay(journal)
        with current_replay.set(replay):
            try:
                return _CompletedJob(await self._jobs.call_row(row), replay.has_latency)
            except CallDeferredError:
                return replay.deferral


class OperationJobs(CallableJobs):
    """Runs a `BatchOperation` for each row, in place of the callable whose calls it concerns."""

    def __init__(
        self, batch: DecodedBatch, reference: CallableReference, declaration: AnyDeclaration
    ) -> None:
        # With their own key, they never queue behind calls that wait for a batch's reservation.
        reference = replace(reference, kind=Scorer.KIND, key=OPERATION_FIELD)
        super().__init__(batch, reference, declaration)
        operations = validate_message(list[BatchOperation], batch.get_column(OPERATION_FIELD))
        self.function, self.argument_columns = _run_operation, [operations]
        self.concurrency = _MAX_CONCURRENT_OPERATIONS

    def make_result(self, row: int, return_value: Any, duration_seconds: float) -> tuple[Any, int]:
        return _wrap_message(OPERATION_RESULT_KEY, return_value)

    def make_error_result(self, row: int, error: BaseException) -> Any:
        reason = f"could not be used ({describe_error(error, redact_secrets)})"
        return self.make_result(row, OperationResult(BatchStatus.UNKNOWN, None, [], reason), 0)[0]


async def _run_operation(operation: BatchOperation) -> OperationResult:
    call = get_call_context()
    call.billable_call_count += 1  # a run that is stopping waits for the id of a new batch
    with call.suspend_timeout():  # each request has the provider's timeout
        return await run_operation(operation, call.worker_context.providers)


def _wrap_message(key: str, message: Deferral | OperationResult) -> tuple[Any, int]:
    """Return a result that no scorer or target can produce, and its size in bytes."""
    return {key: message}, len(encode_json(message))
