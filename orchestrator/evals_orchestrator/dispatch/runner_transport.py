"""The transport that scores in this process, through the user's `BatchRunner`."""

import asyncio
import inspect
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Any

from evals_core.errors import StopRun
from evals_core.identity import JobIdentity
from evals_core.metrics import Outcome, make_inconclusive_outcome
from evals_core.protocol import BatchRunner, ScoreJob, check_jobs_unambiguous
from evals_core.serialization import ABSENT, encode_json
from evals_core.text import describe_error
from evals_orchestrator.dispatch.job_queue import WorkerCapacity
from evals_orchestrator.dispatch.transport import (
    OutgoingBatch,
    PollResult,
    ReplyDelivery,
    Transport,
)
from evals_workers.catalog import CallableCatalog
from evals_workers.context import CallContext
from evals_workers.images.arguments import load_images
from evals_workers.jobs import build_jobs
from evals_workers.jobs.batch import DecodedBatch
from evals_workers.jobs.scoring import ScorerJobs
from evals_workers.messages import BatchResult, CallableReference
from evals_workers.processes.fork import raise_open_file_limit
from evals_workers.redaction import redact_secrets
from evals_workers.redaction.scoring import discard_redacted_scores

RUNNER_WORKER_ID = "runner"


class RunnerTransport(Transport):
    """Passes one batch to `runner` in each `poll`, which blocks until the runner returns."""

    def __init__(self, runner: BatchRunner, catalog: CallableCatalog) -> None:
        self._runner, self._catalog = runner, catalog
        # An async runner gets its own thread, since this one may be running a loop, as in Jupyter.
        self._loop, self._executor = asyncio.new_event_loop(), ThreadPoolExecutor(1)
        self._pending_batches: deque[tuple[str, bytes]] = deque()
        self._positional_jobs: dict[tuple[str, ...], JobIdentity] = {}
        raise_open_file_limit()  # the runner may call concurrent scorers in this process

    def get_capacity(self, reference: CallableReference) -> WorkerCapacity:
        return WorkerCapacity(1, 1, "runner")

    def send_batch(self, batch: OutgoingBatch) -> None:
        self._pending_batches.append((batch.envelope.batch_id, batch.message))

    def poll(self, in_flight_ids: list[str], timeout_seconds: float) -> PollResult:
        if not self._pending_batches:
            return PollResult()
        batch_id, message = self._pending_batches.popleft()
        batch = DecodedBatch(message)
        outcomes = self._run_jobs(self._build_score_jobs(batch))
        results = [list(column) for column in batched(outcomes, batch.row_count, strict=False)]
        rows = list(range(batch.row_count))
        reply = BatchResult(batch_id, 0, rows, batch.header.identities, results, is_final=True)
        return PollResult(
            [ReplyDelivery(batch_id, RUNNER_WORKER_ID, encode_json(reply))], in_flight_ids
        )

    def cancel_pending_batches(self) -> list[str]:
        cancelled_batches, self._pending_batches = self._pending_batches, deque()
        return [batch_id for batch_id, _ in cancelled_batches]

    def close(self) -> None:
        self._pending_batches.clear()
        self._executor.shutdown()
        self._loop.close()

    def _build_score_jobs(self, batch: DecodedBatch) -> list[ScoreJob]:
        identities = iter(batch.header.identities)
        score_jobs, context = [], CallContext(run_context=batch.header.run_context)
        for jobs in build_jobs(batch, self._catalog):
            assert isinstance(jobs, ScorerJobs)
            names = jobs.scorer.prepared.parameter_names
            columns = list(zip(names, jobs.field_columns, strict=True))
            for row in range(batch.row_count):
                fields = {name: data[row] for name, data in columns if data[row] is not ABSENT}
                if context.run_context.image_socket_path:
                    fields = load_images(fields, context)
                score_jobs.append(ScoreJob(next(identities), jobs.scorer, fields))
        return score_jobs

    def _run_jobs(self, jobs: list[ScoreJob]) -> list[Outcome]:
        if self._runner.protocol == "positional":
            check_jobs_unambiguous([job.identity for job in jobs], self._positional_jobs)
        try:
            results: Any = self._runner.function(list(jobs))
            if inspect.isawaitable(results):
                results = self._executor.submit(self._loop.run_until_complete, results).result()
            results = list(results)
        except StopRun:
            raise
        except Exception as error:
            cause = describe_error(error, redact_secrets)
            return [make_inconclusive_outcome(f"the batch runner raised {cause}") for _ in jobs]
        outcomes = self._runner.parse_results(jobs, results, redact_secrets)
        return discard_redacted_scores(jobs, outcomes)
