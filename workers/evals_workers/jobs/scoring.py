"""The jobs of a scorer: their arguments and outcomes, and the grouped calls of a batch scorer."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from evals_core.errors import StopRun
from evals_core.metrics import Inconclusive, OutcomeParser, make_exception_outcome
from evals_core.scorers import AnyScorer
from evals_core.serialization import ABSENT, decode_json, encode_json
from evals_workers.context import get_call_context
from evals_workers.invocation import ArgumentBinder
from evals_workers.jobs.batch import CallableJobs, DecodedBatch
from evals_workers.messages import CallableReference
from evals_workers.redaction import CREDENTIAL_MARKER, redact_secrets
from evals_workers.redaction.scoring import REDACTED_FIELDS, guard_scorer_function

_ReturnValuesByRow = dict[int, Any]


class ScorerJobs(CallableJobs):
    """The jobs of `scorer`. `field_columns` has a column for each of its parameters."""

    def __init__(
        self, batch: DecodedBatch, reference: CallableReference, scorer: AnyScorer
    ) -> None:
        super().__init__(batch, reference, scorer)
        self.scorer, self._label = scorer, reference.label
        self._parser = OutcomeParser(self._label, redact_secrets, scorer.metrics)
        self.binder = ArgumentBinder(scorer.prepared, self._label)
        field_names = scorer.prepared.parameter_names
        self.field_columns = [self._build_field_column(batch, field) for field in field_names]
        if scorer.sealed:
            self.concurrency = scorer.process_concurrency
        # One search of the encoded column, so that unredacted outputs cost nothing for each row.
        self._has_redacted_output = any(
            batch.column_contains(field, CREDENTIAL_MARKER.encode()) for field in REDACTED_FIELDS
        )
        if scorer.batch:
            self.group_size = scorer.batch
            self.concurrency *= scorer.batch
            calls = _GroupedScorerCalls(self)
            self.function = calls.score_row_async if self.is_async else calls.score_row
            self.argument_columns = [list(range(batch.row_count))]
        else:
            self.function = self.guard_function(
                self.binder.get_checked_function(self.field_columns)
            )
            self.argument_columns = self.field_columns

    def guard_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the scorer's `function`, given images and inconclusive for a redacted output."""
        function = self.add_image_loading(function)
        if self._has_redacted_output:
            return guard_scorer_function(self.scorer, function)
        return function

    def make_result(self, row: int, return_value: Any, duration_seconds: float) -> tuple[Any, int]:
        outcome = self._parser.parse_result(return_value)
        return outcome, len(encode_json(outcome)) if isinstance(outcome, dict) else 0

    def make_error_result(self, row: int, error: BaseException) -> Any:
        return make_exception_outcome(self._label, error, redact_secrets)

    def _build_field_column(self, batch: DecodedBatch, field: str) -> list[Any]:
        if field == "context" and (context := self.reference.context) is not None:
            return self.binder.bind_column(field, [ABSENT] * batch.row_count, context)
        has_fallback = field == "expected" and self.reference.expected
        fallback = self.reference.expected[0] if has_fallback else ABSENT
        return self.binder.bind_column(field, batch.get_column(field), fallback)


class _GroupedScorerCalls:
    """Scores single rows with a batch scorer, which is called once for each group of rows.

    If a group's call fails, its rows are retried singly, so that one case cannot fail the others.
    """

    def __init__(self, jobs: ScorerJobs) -> None:
        # No reference to `jobs` is kept, since the cycle would delay freeing the columns.
        self._function = jobs.guard_function(jobs.scorer.prepared.function)
        self._binder = jobs.binder
        self._columns, self._group_size = jobs.field_columns, jobs.group_size
        self._timeout_seconds = jobs.reference.timeout_seconds
        self._values_by_group: dict[int, _ReturnValuesByRow] = {}
        self._futures_by_group: dict[int, Awaitable[_ReturnValuesByRow]] = {}

    def score_row(self, row: int) -> Any:
        if outcome := self._get_missing_field_outcome(row):
            return outcome
        if (group := row // self._group_size) not in self._values_by_group:
            self._values_by_group = {group: {}}
            with _suppress_group_error(rows := self._get_scorable_rows(group)):
                self._values_by_group[group] = _index_by_row(rows, self._call_scorer(rows))
        return (self._values_by_group[group] or _index_by_row([row], self._call_scorer([row])))[row]

    async def score_row_async(self, row: int) -> Any:
        import asyncio  # start-up time

        if outcome := self._get_missing_field_outcome(row):
            return outcome
        if (group := row // self._group_size) not in self._futures_by_group:
            self._futures_by_group[group] = asyncio.ensure_future(self._score_group_async(group))
        # The group has its own timeout. Only a call for a single row shows which row hangs.
        with get_call_context().suspend_timeout():
            return_values = await asyncio.shield(self._futures_by_group[group])
        return (return_values or _index_by_row([row], await self._call_scorer([row])))[row]

    async def _score_group_async(self, group: int) -> _ReturnValuesByRow:
        import asyncio  # start-up time

        if len(rows := self._get_scorable_rows(group)) > 1:
            with _suppress_group_error(rows):
                values = await asyncio.wait_for(self._call_scorer(rows), self._timeout_seconds)
                return _index_by_row(rows, values)
        return {}

    def _get_missing_field_outcome(self, row: int) -> Inconclusive | None:
        return self._binder.get_missing_field_outcome([column[row] for column in self._columns])

    def _get_scorable_rows(self, group: int) -> list[int]:
        start = group * self._group_size
        rows = range(start, min(start + self._group_size, len(self._columns[0])))
        return [row for row in rows if not self._get_missing_field_outcome(row)]

    def _call_scorer(self, rows: list[int]) -> Any:
        """Call the scorer with a copy of `rows`, so that a retry sees the original values."""
        columns = ([column[row] for row in rows] for column in self._columns)
        return self._function(*[decode_json(encode_json(column)) for column in columns])


@contextmanager
def _suppress_group_error(rows: list[int]) -> Iterator[None]:
    """Suppress the error of a call for several `rows`, unless it stops the run."""
    try:
        yield
    except Exception as error:
        if isinstance(error, StopRun) or len(rows) == 1:
            raise


def _index_by_row(rows: list[int], return_value: Any) -> _ReturnValuesByRow:
    if len(values := list(return_value)) != len(rows):
        raise ValueError(f"{len(values)} answers for {len(rows)} cases")
    return dict(zip(rows, values, strict=True))
