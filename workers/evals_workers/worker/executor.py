"""The thread that runs a worker's batches in its process pool. It never waits for Redis."""

import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from evals_core.limits import MIB
from evals_workers.broker.client import RedisClient
from evals_workers.broker.result_stream import ResultWriter
from evals_workers.broker.threads import ErrorHandler
from evals_workers.messages import MAX_MESSAGE_BYTES, BatchEnvelope, MalformedMessageError
from evals_workers.pool.pool import MONITOR_INTERVAL_SECONDS, EncodedResult, ProcessPool
from evals_workers.worker.claims import BatchDownloader
from evals_workers.worker.slicing import BatchSlice, SlicedBatch

logger = logging.getLogger("evalfleet.worker")

# At shutdown, running jobs have this long to finish before they are requeued too.
SHUTDOWN_GRACE_SECONDS = 5.0
_IDLE_POLL_SECONDS = 0.25
# After the grace period, the last replies have this long to reach Redis.
_FINAL_REPLY_TIMEOUT_SECONDS = 3.0


class BatchObserver(Protocol):
    """Follows one batch. Its methods are called in the executor's thread."""

    def mark_started(self) -> None:
        """Called before each slice starts."""

    def mark_finished(self, summary: str, failure_reason: str | None = None) -> None:
        """Called once, whether or not a slice has started."""


class ExecutorStatus(NamedTuple):
    """What a heartbeat reports.

    Attributes:
        run_token_by_batch: The batches whose leases the worker holds.
        slice_count_by_run: Each run's serial slices, running or waiting for a slot.
    """

    run_token_by_batch: dict[str, str]
    slice_count_by_run: dict[str, int]
    busy_slot_count: int


class BatchExecutor:
    """Claims batches, runs their slices in `pool`, and sends the replies.

    The public methods are thread-safe. `on_exit` is called when the executor has drained, and
    `on_error` before it if that is due to a bug.
    """

    def __init__(
        self,
        client: RedisClient,
        worker_id: str,
        pool: ProcessPool,
        on_exit: Callable[[], None],
        on_error: ErrorHandler,
    ) -> None:
        self.slot_count = pool.slot_count
        self.completed_job_count = 0
        self.is_draining = False
        self._pool, self._on_exit, self._on_error = pool, on_exit, on_error
        self._writer = ResultWriter(client, worker_id, on_error)
        self._downloader = BatchDownloader(client, self._handle_claim, on_error)
        self._batches: dict[str, SlicedBatch] = {}
        self._observers: dict[str, BatchObserver] = {}
        self._commands: deque[Callable[[], None]] = deque()
        self._shutdown_deadline = math.inf
        self._pool_started = threading.Event()
        self._thread = threading.Thread(target=self._run, name="BatchExecutor", daemon=True)

    def start(self) -> None:
        """Fork the pool's processes, and then start the threads that use Redis."""
        self._thread.start()
        self._pool_started.wait()
        self._writer.start()
        self._downloader.start()

    def submit_batch(self, envelope: BatchEnvelope, observer: BatchObserver) -> None:
        self._call_soon(partial(self._add_batch, envelope, observer))

    def release_batch(self, batch_id: str) -> None:
        """Give back the slices of a batch that have not started."""
        self._call_soon(partial(self._release_batch, batch_id))

    def recall_run(self, run_token: str) -> None:
        """Give back the jobs of a run that have not started."""
        self._call_soon(partial(self._recall_jobs, run_token))

    def drop_run(self, run_token: str) -> None:
        """Abort the jobs of a run, and discard their results."""
        self._call_soon(partial(self._drop_run, run_token))

    def drain(self, grace_seconds: float = math.inf) -> None:
        """Give back the unstarted jobs now, and the others after `grace_seconds`. Then exit."""
        self.is_draining = True
        self._shutdown_deadline = min(self._shutdown_deadline, time.monotonic() + grace_seconds)
        self._call_soon(partial(self._recall_jobs, None))

    def join(self) -> None:
        """Wait until the executor has drained."""
        if self._thread.is_alive():
            self._thread.join()

    def get_status(self) -> ExecutorStatus:
        batches, slice_counts, busy_count = list(self._batches.values()), Counter[str](), 0
        for batch in batches:
            if batch.envelope.mode == "serial":
                slices = list(batch.slices.values())
                slice_counts[batch.envelope.run_token] += len(slices)
                busy_count += sum(part.is_started for part in slices)
        # A batch moves to the writer before it is removed, so this order cannot miss it.
        run_tokens = {batch.envelope.batch_id: batch.envelope.run_token for batch in batches}
        run_tokens |= self._writer.list_unsent_batches()
        return ExecutorStatus(run_tokens, dict(slice_counts), busy_count)

    def _call_soon(self, command: Callable[[], None]) -> None:
        self._commands.append(command)
        with suppress(OSError):  # the pool is closed
            self._pool.interrupt_poll()

    def _run(self) -> None:
        try:
            self._pool.start_processes()
            self._pool_started.set()
            while not self._is_drained() and time.monotonic() < self._shutdown_deadline:
                self._run_iteration()
            self._release_running_slices()
        except Exception as error:
            self._on_error(error)
        finally:
            self._pool_started.set()
            self._pool.close()
            self._downloader.stop()
            self._writer.stop()
            self._on_exit()

    def _is_drained(self) -> bool:
        return self.is_draining and not self._commands and not self.get_status().run_token_by_batch

    def _run_iteration(self) -> None:
        while self._commands:
            self._commands.popleft()()
        now = time.monotonic()
        is_busy = self._batches or self.is_draining
        wake_time = now + (MONITOR_INTERVAL_SECONDS if is_busy else _IDLE_POLL_SECONDS)
        for batch in list(self._batches.values()):
            if batch.flush_time <= now:
                self._flush_replies(batch)
            wake_time = min(wake_time, batch.flush_time)
        for result in self._pool.poll(wake_time - now):
            self._add_result(result)

    def _add_batch(self, envelope: BatchEnvelope, observer: BatchObserver) -> None:
        if envelope.batch_id in self._batches:
            observer.mark_finished("a repeated task")
            return
        self._batches[envelope.batch_id] = SlicedBatch(envelope)
        self._observers[envelope.batch_id] = observer
        if self.is_draining:
            self._release_batch(envelope.batch_id)
        else:
            self._downloader.request_batch(envelope.batch_id)

    def _handle_claim(self, batch_id: str, message: bytes | None) -> None:
        self._call_soon(partial(self._queue_slices, batch_id, message))

    def _queue_slices(self, batch_id: str, message: bytes | None) -> None:
        if not (batch := self._batches.get(batch_id)) or message is None:
            self._release_batch(batch_id)
            return
        try:
            if len(message) > MAX_MESSAGE_BYTES:
                raise MalformedMessageError(f"it exceeds {MAX_MESSAGE_BYTES // MIB} MiB.")
            batch.load_message(message)
        except MalformedMessageError as error:
            logger.warning("batch %s was refused: %s", batch_id, error)
            batch.release_unstarted_slices(time.monotonic(), rejection=str(error))
        for part in list(batch.slices.values()):
            self._pool.submit_batch(part.envelope, partial(self._start_slice, batch, part))

    def _start_slice(self, batch: SlicedBatch, part: BatchSlice) -> bytes | None:
        """Return the message of `part` for a free slot, unless the slice has been released."""
        if self._writer.is_congested(batch.envelope.run_token):
            batch.release_unstarted_slices(time.monotonic())
        if part.envelope.batch_id not in batch.slices:
            return None
        self._observers[batch.envelope.batch_id].mark_started()
        return batch.start_slice(part)

    def _add_result(self, result: EncodedResult) -> None:
        slice_id = result.envelope.batch_id
        batch = self._batches.get(slice_id) or self._batches.get(slice_id.rpartition("/")[0])
        if batch and (part := batch.slices.get(slice_id)):
            self.completed_job_count += result.job_count
            batch.add_result(part, result, time.monotonic())

    def _flush_replies(self, batch: SlicedBatch) -> None:
        envelope = batch.envelope
        self._writer.send_replies(envelope.run_token, batch.take_replies())
        if not batch.slices:
            self._remove_batch(batch)
        if self._writer.is_congested(envelope.run_token):
            self.recall_run(envelope.run_token)

    def _remove_batch(self, batch: SlicedBatch) -> None:
        envelope = batch.envelope
        del self._batches[envelope.batch_id]
        job_count = envelope.row_count * len(envelope.timeouts_seconds)
        summary = f"{batch.completed_job_count} of {job_count} jobs"
        self._observers.pop(envelope.batch_id).mark_finished(summary, batch.failure_reason)

    def _release_batch(self, batch_id: str) -> None:
        if batch := self._batches.get(batch_id):
            batch.release_unstarted_slices(time.monotonic())

    def _recall_jobs(self, run_token: str | None) -> None:
        for batch_id, batch in self._batches.items():
            if run_token in (None, batch.envelope.run_token):
                self._release_batch(batch_id)
        self._pool.cancel_jobs(run_token)

    def _drop_run(self, run_token: str) -> None:
        self._pool.cancel_jobs(run_token, abort_running=True)
        self._writer.discard_replies(run_token)
        for batch in list(self._batches.values()):
            if batch.envelope.run_token == run_token:
                self._remove_batch(batch)

    def _release_running_slices(self) -> None:
        """Give back the jobs that have outlasted the grace period, and wait for the writer."""
        for batch in list(self._batches.values()):
            for part in list(batch.slices.values()):
                batch.release_slice(part, time.monotonic())
            self._flush_replies(batch)
        deadline = time.monotonic() + _FINAL_REPLY_TIMEOUT_SECONDS
        while self._writer.list_unsent_batches() and time.monotonic() < deadline:
            time.sleep(0.01)
