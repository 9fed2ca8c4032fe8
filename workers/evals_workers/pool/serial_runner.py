"""The runner that makes one call at a time. Its inner loop is the overhead of every fast score."""

from collections.abc import Awaitable
from functools import cache
from time import perf_counter
from typing import TYPE_CHECKING, Any

from evals_workers.context import current_call_context
from evals_workers.jobs.batch import RUN_STOPPING_EXCEPTIONS
from evals_workers.jobs.scoring import ScorerJobs
from evals_workers.pool.ipc import ResultBuffer, SharedProgress

if TYPE_CHECKING:
    import asyncio

# A batch that runs for longer ends early, so that idle workers can share its remaining rows.
REQUEUE_AFTER_SECONDS = 1.0
_NUMERIC_SCORE_TYPES = frozenset({bool, int, float})


def run_batch_serially(buffer: ResultBuffer, progress: SharedProgress) -> None:
    """Run the jobs of `buffer` row by row, and send their results, ending with a final reply."""
    try:
        _run_jobs(buffer, progress.cells)
    except RUN_STOPPING_EXCEPTIONS as error:
        buffer.record_stop(error)
    progress.cells[SharedProgress.PROGRESS_INDEX] = 0
    buffer.flush(is_final=True)


def _run_jobs(buffer: ResultBuffer, cells: memoryview[int]) -> None:
    # Everything that the inner loop uses is bound to a local first, for speed.
    callables = []
    for index, (jobs, results) in enumerate(zip(buffer.jobs, buffer.results, strict=True)):
        calls, is_scorer = jobs.iter_return_values(_run_until_complete), type(jobs) is ScorerJobs
        callables.append((index, calls, results, buffer.create_call_context(index), is_scorer))
    durations_seconds, completed_rows = buffer.durations_seconds, buffer.row_indexes
    set_context, progress_index = current_call_context.set, SharedProgress.PROGRESS_INDEX
    row_count, group_size = buffer.jobs[0].row_count, buffer.jobs[0].group_size
    batch_start = job_start = perf_counter()
    flush_time, job_number = batch_start + buffer.header.flush_seconds, 0
    for row in range(row_count):
        for index, calls, results, context, is_scorer in callables:
            cells[progress_index] = job_number = job_number + 1
            set_context(context)
            try:
                value = next(calls)
                if is_scorer and type(value) in _NUMERIC_SCORE_TYPES and 0 <= value <= 1:
                    result = value + 0.0
                else:
                    duration = perf_counter() - job_start
                    result, size_bytes = buffer.jobs[index].make_result(row, value, duration)
                    buffer.size_bytes += size_bytes
                    if buffer.is_full:
                        flush_time = 0
            except RUN_STOPPING_EXCEPTIONS:
                raise
            except BaseException as error:
                result = buffer.jobs[index].make_error_result(row, error)
            results.append(result)
            now = perf_counter()
            durations_seconds[index] += now - job_start
            job_start = now
        completed_rows.append(row)
        # Ending inside a batch scorer's group would discard results that are already computed.
        if job_start > flush_time and row + 1 < row_count and not (row + 1) % group_size:
            is_cancelled = cells[SharedProgress.CANCELLED_BATCH_INDEX] == buffer.batch_number
            if is_cancelled or job_start - batch_start > REQUEUE_AFTER_SECONDS:
                return
            cells[progress_index] = 0
            buffer.flush()
            job_start = perf_counter()
            flush_time = job_start + buffer.header.flush_seconds


def _run_until_complete(awaitable: Awaitable[Any]) -> Any:
    return _get_event_loop().run_until_complete(awaitable)


@cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    import asyncio  # start-up time

    return asyncio.new_event_loop()
