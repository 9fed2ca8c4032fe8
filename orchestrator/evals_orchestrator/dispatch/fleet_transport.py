"""The transport to Celery workers.

Three threads talk to Redis: one publishes batches, one reads replies and one sends heartbeats. They
pass their results to the run's own thread, which therefore never waits for a round trip.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from evals_core.serialization import encode_json
from evals_core.text import format_count, truncate_text
from evals_orchestrator.dispatch.batch_publisher import BatchPublisher
from evals_orchestrator.dispatch.job_queue import WorkerCapacity
from evals_orchestrator.dispatch.load_balancer import Assignment, LoadBalancer
from evals_orchestrator.dispatch.routing import BatchRouter
from evals_orchestrator.dispatch.run_heartbeat import FleetSnapshot, RunHeartbeatSender
from evals_orchestrator.dispatch.transport import (
    OutgoingBatch,
    PollResult,
    ReplyDelivery,
    RunProgress,
    Transport,
)
from evals_workers.broker.celery_app import TaskRequest, TaskType
from evals_workers.broker.client import RedisClient
from evals_workers.broker.heartbeats import RunHeartbeat, describe_incompatible_workers
from evals_workers.broker.keys import HEARTBEAT_INTERVAL_SECONDS
from evals_workers.broker.result_stream import ResultReader
from evals_workers.messages import BatchResult, CallableDescriptor, CallableReference
from evals_workers.redis_address import RedisAddress, check_redis_server

# A task is presumed lost if its worker has not acknowledged it within this time, plus the latency.
_ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 3 * HEARTBEAT_INTERVAL_SECONDS
# While older replies than this are unread, any of them may answer a batch whose lease would expire.
_MAX_READER_LAG_SECONDS = 3.0
_REBALANCE_INTERVAL_SECONDS = 0.05
# While the workers have this many slices in reserve, replies are read and stored in larger groups.
_MIN_WAITING_SLICES_TO_PAUSE = 64
_READ_PAUSE_SECONDS = 0.15
_CLOSE_TIMEOUT_SECONDS = 2.0
_MAX_SUMMARY_CHARS = 200


class FleetTransport(Transport):
    """Sends one run's batches through the Redis at `address`, and continues after an outage.

    Once `get_run_status` is set, the run's heartbeats publish its value for the fleet's status.

    Args:
        starting_worker_count: The number of workers that are starting together with the run.

    Raises:
        RedisUnreachableError: Redis cannot be reached, or is too old.
    """

    is_remote = True

    def __init__(
        self,
        address: RedisAddress,
        run_token: str,
        log_message: Callable[[str], None],
        starting_worker_count: int = 0,
    ) -> None:
        self._events: deque[Callable[[], None]] = deque()
        self._wakeup_event = threading.Event()
        self.client = client = RedisClient(address, self._defer(log_message))
        with client.translate_errors():
            check_redis_server(client.redis, address)
        self.get_run_status: Callable[[], RunProgress] | None = None
        self.router, self._balancer = BatchRouter(), LoadBalancer(run_token)
        self._run_token = run_token
        self._snapshot: FleetSnapshot | None = None
        self._poll_result = PollResult()
        self._next_rebalance_time = 0.0
        on_error, on_snapshot = self._defer(_raise_error), self._defer(self._apply_snapshot)
        self._publisher = BatchPublisher(client, self._defer(self._end_batch), on_error)
        self._reader = ResultReader(client, run_token, self._wakeup_event.set, on_error)
        self._heartbeat_sender = RunHeartbeatSender(
            client, self._reader, starting_worker_count, on_snapshot, on_error
        )
        for thread in self._heartbeat_sender, self._publisher, self._reader:
            thread.start()

    @property
    def last_error(self) -> str | None:
        return self.client.last_error

    def get_capacity(self, reference: CallableReference) -> WorkerCapacity:
        return self._balancer.get_capacity(self.router.find_serving_workers(reference))

    def describe_excluded_workers(self, reference: CallableReference) -> str:
        incompatible_workers = self._snapshot.incompatible_workers if self._snapshot else {}
        reasons = [
            self.router.describe_excluded_workers(reference),
            describe_incompatible_workers(incompatible_workers),
        ]
        return "; ".join(filter(None, reasons))

    def fetch_descriptors(self) -> list[CallableDescriptor]:
        """Return what the workers that accept jobs advertise. Raise RedisUnreachableError."""
        with self.client.translate_errors():
            self.router.update_workers(self._heartbeat_sender.registry.fetch_workers())
        return self.router.descriptors

    def send_batch(self, batch: OutgoingBatch) -> None:
        find_workers = partial(self._find_common_workers, batch.references)
        if assignment := self._balancer.assign_batch(batch.envelope, find_workers):
            self._publisher.publish_batch(assignment, batch.message, _summarize_batch(batch))
        else:
            self._end_batch(batch.envelope.batch_id)

    def poll(self, in_flight_ids: list[str], timeout_seconds: float) -> PollResult:
        for batch_id in self._balancer.assignments.keys() - set(in_flight_ids):
            self._balancer.remove_assignment(batch_id)
        if (now := time.monotonic()) >= self._next_rebalance_time:
            self._next_rebalance_time = now + _REBALANCE_INTERVAL_SECONDS
            self._rebalance_batches(now)
            has_reserve = self._balancer.count_waiting_slices() >= _MIN_WAITING_SLICES_TO_PAUSE
            self._reader.pause_seconds = _READ_PAUSE_SECONDS if has_reserve else 0
        self._wakeup_event.wait(timeout_seconds)
        self._handle_events()
        while not self._snapshot and not self.last_error:  # the workers are not known yet
            self._wakeup_event.wait()
            self._handle_events()
        self._collect_replies()
        result, self._poll_result = self._poll_result, PollResult()
        is_reader_behind = time.monotonic() - self._reader.caught_up_at > _MAX_READER_LAG_SECONDS
        if self.last_error or is_reader_behind:
            result.live_batch_ids = in_flight_ids
        return result

    def cancel_pending_batches(self) -> list[str]:
        self._revoke_all_batches("recall")
        return []

    def close(self) -> None:
        self._heartbeat_sender.stop()
        self._reader.stop()
        self._revoke_all_batches("drop")
        self._heartbeat_sender.join(_CLOSE_TIMEOUT_SECONDS)  # it would create the stream again
        with self.client.suppress_errors():
            pipeline = self.client.create_pipeline()
            self._reader.delete_stream(pipeline)
            self._heartbeat_sender.registry.runs.remove_member(pipeline, self._run_token)
            pipeline.execute()
        self._publisher.close(_CLOSE_TIMEOUT_SECONDS)
        self._reader.join(_CLOSE_TIMEOUT_SECONDS)
        self.client.redis.close()

    def _defer[T](self, function: Callable[[T], None]) -> Callable[[T], None]:
        """Return a thread-safe function that makes the next `poll` call `function`."""

        def enqueue_call(argument: T) -> None:
            self._events.append(partial(function, argument))
            self._wakeup_event.set()

        return enqueue_call

    def _find_common_workers(self, references: list[CallableReference]) -> set[str]:
        first_ids, *other_ids = set(map(self.router.find_serving_workers, references))
        return set(first_ids).intersection(*other_ids)

    def _handle_events(self) -> None:
        self._wakeup_event.clear()
        while self._events:
            self._events.popleft()()

    def _collect_replies(self) -> None:
        for worker_id, replies in self._reader.take_entries():
            for batch_id, pending_row_count, payload in replies:
                self._poll_result.deliveries.append(ReplyDelivery(batch_id, worker_id, payload))
                if assignment := self._balancer.assignments.get(batch_id):
                    assignment.is_settled = True
                    self._balancer.update_load(assignment, pending_row_count)
                    self._poll_result.live_batch_ids.append(batch_id)

    def _end_batch(self, batch_id: str) -> None:
        """Requeue a batch that no worker will run, by giving it an empty final reply."""
        reply = encode_json(BatchResult(batch_id, -1, is_final=True))
        self._poll_result.deliveries.append(ReplyDelivery(batch_id, "", reply))

    def _apply_snapshot(self, snapshot: FleetSnapshot) -> None:
        """Update the workers, renew the leases that they hold, and revoke their lost batches."""
        previous_workers = self._snapshot.workers if self._snapshot else {}
        self._snapshot, assignments = snapshot, self._balancer.assignments
        heartbeats = {id: worker.heartbeat for id, worker in snapshot.workers.items()}
        self.router.update_workers(snapshot.workers)
        self._balancer.update_workers(heartbeats, self.client.round_trip_seconds)
        for worker_id, heartbeat in heartbeats.items():
            previous = previous_workers.get(worker_id)
            if not previous or previous.heartbeat.sequence_number != heartbeat.sequence_number:
                for batch_id in filter(assignments.__contains__, heartbeat.leased_batch_ids):
                    assignments[batch_id].is_settled = True
                    self._poll_result.live_batch_ids.append(batch_id)
        now = time.monotonic()
        for batch_id, assignment in assignments.items():
            if assignment.published_at == math.inf:
                self._poll_result.live_batch_ids.append(batch_id)
            elif not assignment.is_settled and self._is_task_lost(assignment, now):
                assignment.is_settled = True
                self._publisher.revoke_batches([batch_id])
        self._update_heartbeat()

    def _is_task_lost(self, assignment: Assignment, now: float) -> bool:
        worker = self._snapshot and self._snapshot.workers.get(assignment.worker_id)
        if not worker or not worker.heartbeat.is_accepting_jobs:
            return True
        latency_seconds = self._balancer.get_latency_seconds(assignment.worker_id)
        return now - assignment.published_at > _ACKNOWLEDGEMENT_TIMEOUT_SECONDS + latency_seconds

    def _update_heartbeat(self) -> None:
        if self.get_run_status:
            assignments = self._balancer.assignments.values()
            is_first = not self._heartbeat_sender.heartbeat
            self._heartbeat_sender.heartbeat = RunHeartbeat(
                run_token=self._run_token,
                in_flight_batch_count=len(assignments),
                queued_batch_count=sum(not assignment.is_settled for assignment in assignments),
                **self.get_run_status()._asdict(),
            )
            if is_first:
                self._heartbeat_sender.wake()

    def _rebalance_batches(self, now: float) -> None:
        """Ask workers for the slices that wait there while another worker has a free slot."""
        for assignment in self._balancer.iter_batches_to_release(now - _REBALANCE_INTERVAL_SECONDS):
            assignment.is_released = True
            batch_id = assignment.envelope.batch_id
            self._publisher.publish_task(TaskRequest(assignment.worker_id, "release", batch_id))

    def _revoke_all_batches(self, task_type: TaskType) -> None:
        """Revoke the unclaimed batches, and send `task_type` to the workers of the others."""
        assignments = self._balancer.assignments
        self._publisher.revoke_batches(assignments)
        for worker_id in {assignment.worker_id for assignment in assignments.values()}:
            self._publisher.publish_task(TaskRequest(worker_id, task_type, self._run_token))


def _raise_error(error: Exception) -> None:
    raise error


def _summarize_batch(batch: OutgoingBatch) -> str:
    """Return the text that Celery's monitors display as the arguments of a batch's task."""
    names = ", ".join(reference.name for reference in batch.references)
    return truncate_text(
        f"{format_count(batch.envelope.row_count, 'case')}: {names}", _MAX_SUMMARY_CHARS
    )
