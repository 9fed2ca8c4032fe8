"""The runner that makes many calls at once in one process, on an event loop or in threads.

Each callable has a queue that outlives its batches, and up to `concurrency` execution slots that
take jobs from it, so calls stay in flight from one batch to the next.
"""

import asyncio
import ctypes
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from evals_core.targets import Target
from evals_workers.context import CallContext, current_call_context
from evals_workers.jobs.batch import RUN_STOPPING_EXCEPTIONS, CallableJobs
from evals_workers.messages import DEFAULT_FLUSH_SECONDS
from evals_workers.pool.ipc import Frame, FramedSocket, FrameKind, ResultBuffer, SharedProgress

# After this time, a batch's pending rows are requeued if they exceed its concurrency.
REQUEUE_AFTER_SECONDS = 2.0
# A call that is still running this long after it was aborted is blocked, and holds its resources.
_ABORT_GRACE_SECONDS = 0.5
# Caps each advance of the timeout clock, so that a pause or a blocked loop does not time out calls.
_MAX_CLOCK_STEP_SECONDS = 0.25

BatchOpener = Callable[[Frame], ResultBuffer | None]
"""Decodes the batch in a frame. Returns None if it has rejected the batch."""


@dataclass(eq=False)
class _ActiveBatch:
    """An unfinished batch. `elapsed_seconds` counts from the start of its first job."""

    buffer: ResultBuffer
    jobs: CallableJobs
    pending_rows: deque[int]
    running_job_count: int = 0
    elapsed_seconds: float = 0.0


@dataclass(eq=False)
class _BatchQueue:
    """The batches that share a concurrency limit, and the number of slots that serve them."""

    batches: deque[_ActiveBatch] = field(default_factory=deque)
    slot_count: int = 0


@dataclass(eq=False)
class _ExecutionSlot:
    """A task or thread that runs the jobs of `queue`. `batch` is None between jobs."""

    queue: _BatchQueue
    cell_index: int
    task_or_thread: Any = None
    batch: _ActiveBatch | None = None
    call_context: CallContext = field(init=False)
    row: int = 0
    started_at: float = 0.0
    elapsed_seconds: float = 0.0
    is_aborted: bool = False


class ConcurrentRunner:
    """Runs the batches that arrive on `framed_socket`, each of which has one callable.

    If `is_replaceable`, the process retires when an aborted call does not end: it finishes its
    running jobs, and starts no more. The jobs of the retiring `predecessors` of this process count
    towards its concurrency.
    """

    def __init__(
        self,
        framed_socket: FramedSocket,
        progress: SharedProgress,
        open_batch: BatchOpener,
        is_replaceable: bool,
        predecessors: Sequence[SharedProgress],
    ) -> None:
        self._socket, self._progress_cells = framed_socket, progress.cells
        self._open_batch = open_batch
        self._is_replaceable, self._predecessors = is_replaceable, predecessors
        self._loop = asyncio.new_event_loop()
        self._lock = threading.RLock()
        self._queues_by_key: dict[Hashable, _BatchQueue] = defaultdict(_BatchQueue)
        self._batches_by_number: dict[int, _ActiveBatch] = {}
        self._slots: set[_ExecutionSlot] = set()
        self._free_cell_indexes = list(SharedProgress.JOB_CELL_INDEXES)
        self._is_retiring = False

    def run(self) -> None:
        """Run batches until the pool closes the socket, which raises EOFError."""
        monitor = self._loop.create_task(self._run_monitor_loop())
        monitor.add_done_callback(lambda _: self._loop.stop())
        # Frames are handled outside the loop, since a module may call `asyncio.run` on import.
        self._loop.add_reader(self._socket.socket, self._loop.stop)
        while True:
            self._loop.run_forever()
            if monitor.done():
                monitor.result()
            for frame in self._socket.receive_frames():
                if frame.kind == FrameKind.BATCH:
                    self._enqueue_batch(frame)
                else:
                    self._cancel_jobs(frame)

    async def _run_monitor_loop(self) -> None:
        previous_time = perf_counter()
        while True:
            is_busy = bool(self._batches_by_number)
            await asyncio.sleep(DEFAULT_FLUSH_SECONDS if is_busy else _MAX_CLOCK_STEP_SECONDS)
            now = perf_counter()
            with self._lock:
                self._advance_clock(min(now - previous_time, _MAX_CLOCK_STEP_SECONDS))
            previous_time = now

    def _advance_clock(self, step_seconds: float) -> None:
        """Time out jobs, end slow batches, flush results and replace aborted slots."""
        self._progress_cells[SharedProgress.PROGRESS_INDEX] += 1
        for slot in list(self._slots):
            if slot.batch and not slot.call_context.timeout_suspension_count:
                jobs = slot.batch.jobs
                slot.elapsed_seconds += step_seconds
                # The job started during its first step, so that step does not count.
                if slot.elapsed_seconds > jobs.reference.timeout_seconds + step_seconds:
                    self._abort_job(slot, slot.batch, jobs.make_timeout_result(slot.row))
        for batch in list(self._batches_by_number.values()):
            if len(batch.pending_rows) < batch.jobs.row_count:
                batch.elapsed_seconds += step_seconds
            has_backlog = len(batch.pending_rows) > batch.jobs.concurrency
            if has_backlog and batch.elapsed_seconds > REQUEUE_AFTER_SECONDS:
                batch.pending_rows.clear()
            self._flush_results(batch, flush_partial=True)
        for key, queue in list(self._queues_by_key.items()):
            self._start_slots(queue)
            if not queue.slot_count and not queue.batches:
                del self._queues_by_key[key]

    def _enqueue_batch(self, frame: Frame) -> None:
        if not (buffer := self._open_batch(frame)):
            return
        jobs = buffer.jobs[0]
        # A run's targets share the suite's concurrency. A scorer has its own, across runs.
        is_target = jobs.reference.kind == Target.KIND
        key = (jobs.header.run_context.token, jobs.concurrency) if is_target else jobs.reference.key
        with self._lock:
            if self._is_retiring:
                buffer.flush(is_final=True)
                return
            batch = _ActiveBatch(buffer, jobs, deque(range(jobs.row_count)))
            self._batches_by_number[frame.batch_number] = batch
            self._queues_by_key[key].batches.append(batch)
            self._start_slots(self._queues_by_key[key])

    def _cancel_jobs(self, frame: Frame) -> None:
        with self._lock:
            if not (batch := self._batches_by_number.get(frame.batch_number)):
                return
            batch.pending_rows.clear()
            for slot in [slot for slot in self._slots if slot.batch is batch]:
                # A job that waits for a rate limit and has made no billable call counts as pending.
                context = slot.call_context
                is_pending = context.timeout_suspension_count and not context.billable_call_count
                if is_pending or frame.kind == FrameKind.ABORT:
                    self._abort_job(slot, batch, None)
            self._flush_results(batch)

    def _start_slots(self, queue: _BatchQueue) -> None:
        """Start a slot for each pending job of `queue`, up to its concurrency."""
        while queue.batches and not queue.batches[0].pending_rows:
            queue.batches.popleft()
        if not queue.batches:
            return
        jobs = queue.batches[0].jobs
        busy_count = queue.slot_count + sum(
            progress.cells[SharedProgress.RETIRING_JOBS_INDEX] for progress in self._predecessors
        )
        free_count = min(jobs.concurrency - busy_count, len(self._free_cell_indexes))
        for _ in range(min(free_count, sum(len(batch.pending_rows) for batch in queue.batches))):
            slot = _ExecutionSlot(queue, self._free_cell_indexes.pop())
            self._slots.add(slot)
            queue.slot_count += 1
            if jobs.is_async:
                slot.task_or_thread = self._loop.create_task(self._run_async_slot(slot))
            else:
                slot.task_or_thread = threading.Thread(target=self._run_thread_slot, args=[slot])
                slot.task_or_thread.start()

    async def _run_async_slot(self, slot: _ExecutionSlot) -> None:
        yielded_at = perf_counter()
        while jobs := self._claim_next_job(slot):
            try:
                self._finish_job(slot, jobs, await jobs.call_row(slot.row), None)
            except BaseException as error:
                self._finish_job(slot, jobs, None, error)
            if slot.is_aborted:
                return
            # Calls that never suspend would otherwise starve the event loop.
            if slot.started_at - yielded_at > DEFAULT_FLUSH_SECONDS / slot.queue.slot_count:
                await asyncio.sleep(0)
                yielded_at = perf_counter()

    def _run_thread_slot(self, slot: _ExecutionSlot) -> None:
        with suppress(SystemExit):  # raised by `_abort_job`
            while jobs := self._claim_next_job(slot):
                try:
                    self._finish_job(slot, jobs, jobs.call_row(slot.row), None)
                except BaseException as error:
                    self._finish_job(slot, jobs, None, error)

    def _claim_next_job(self, slot: _ExecutionSlot) -> CallableJobs | None:
        """Assign the next pending row to `slot`. If there is none, release it and return None."""
        with self._lock:
            if slot.is_aborted:
                return None
            for batch in slot.queue.batches:
                if batch.pending_rows:
                    slot.batch, slot.row = batch, batch.pending_rows.popleft()
                    batch.running_job_count += 1
                    encoded_job = SharedProgress.encode_job(batch.buffer.batch_number, slot.row)
                    self._progress_cells[slot.cell_index] = encoded_job
                    slot.call_context = batch.buffer.create_call_context(0)
                    current_call_context.set(slot.call_context)
                    slot.started_at, slot.elapsed_seconds = perf_counter(), 0.0
                    return batch.jobs
            self._release_slot(slot)
            return None

    def _finish_job(
        self, slot: _ExecutionSlot, jobs: CallableJobs, value: Any, error: BaseException | None
    ) -> None:
        """Record that the slot's call returned `value` or raised `error`, unless it was aborted."""
        duration_seconds = perf_counter() - slot.started_at
        if isinstance(error, RUN_STOPPING_EXCEPTIONS):
            result, size_bytes = None, 0
        elif error is not None:
            result, size_bytes = jobs.make_error_result(slot.row, error), 0
        else:
            result, size_bytes = jobs.make_result(slot.row, value, duration_seconds)
        with self._lock:
            if batch := slot.batch:
                if isinstance(error, RUN_STOPPING_EXCEPTIONS):
                    batch.buffer.record_stop(error)
                    batch.pending_rows.clear()
                batch.buffer.size_bytes += size_bytes
                batch.buffer.durations_seconds[0] += duration_seconds
                self._record_result(slot, batch, result)

    def _record_result(self, slot: _ExecutionSlot, batch: _ActiveBatch, result: Any) -> None:
        """End the slot's job. If `result` is None, the run requeues the job."""
        if result is not None:
            batch.buffer.row_indexes.append(slot.row)
            batch.buffer.results[0].append(result)
        slot.batch, self._progress_cells[slot.cell_index] = None, 0
        batch.running_job_count -= 1
        self._flush_results(batch)

    def _flush_results(self, batch: _ActiveBatch, flush_partial: bool = False) -> None:
        buffer = batch.buffer
        if not batch.pending_rows and not batch.running_job_count:
            if self._batches_by_number.pop(buffer.batch_number, None):
                buffer.flush(is_final=True)
        elif buffer.is_full or (flush_partial and buffer.has_unsent_data):
            buffer.flush()

    def _abort_job(self, slot: _ExecutionSlot, batch: _ActiveBatch, result: Any) -> None:
        """Record `result` and cancel the call without waiting, since it may ignore cancellation."""
        batch.buffer.durations_seconds[0] += slot.elapsed_seconds
        self._record_result(slot, batch, result)
        slot.is_aborted = True
        self._release_slot(slot)
        if isinstance(slot.task_or_thread, threading.Thread):
            thread_id = ctypes.c_ulong(slot.task_or_thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
        else:
            slot.task_or_thread.cancel()
        if self._is_replaceable:
            self._loop.call_later(_ABORT_GRACE_SECONDS, self._retire_if_blocked, slot)

    def _retire_if_blocked(self, slot: _ExecutionSlot) -> None:
        """Retire if the aborted `slot` may still be running, which only a new process can end."""
        if isinstance(slot.task_or_thread, threading.Thread):
            is_blocked = slot.task_or_thread.is_alive()
        else:  # a cancelled task leaves the thread of its `asyncio.to_thread` running
            is_blocked = not slot.task_or_thread.done() or threading.active_count() > 1
        if is_blocked and not self._is_retiring:
            with self._lock:
                self._is_retiring = True
                self._progress_cells[SharedProgress.RETIRING_JOBS_INDEX] = len(self._slots)
                self._socket.send_frame(Frame(FrameKind.RETIREMENT, 0))
                for batch in list(self._batches_by_number.values()):
                    batch.pending_rows.clear()
                    self._flush_results(batch)

    def _release_slot(self, slot: _ExecutionSlot) -> None:
        self._slots.remove(slot)
        self._free_cell_indexes.append(slot.cell_index)
        slot.queue.slot_count -= 1
        if self._is_retiring:
            self._progress_cells[SharedProgress.RETIRING_JOBS_INDEX] = len(self._slots)
