"""The interface that carries batches to workers, and its implementation for a local pool."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from evals_orchestrator.dispatch.job_queue import WorkerCapacity
from evals_workers.messages import BatchEnvelope, CallableReference
from evals_workers.pool.pool import ProcessPool


@dataclass
class OutgoingBatch:
    """The encoded batch `message`, and the callables that its worker must serve."""

    envelope: BatchEnvelope
    references: list[CallableReference]
    message: bytes


class ReplyDelivery(NamedTuple):
    """An encoded `BatchResult`, and the worker that sent it."""

    batch_id: str
    worker_id: str
    encoded_reply: bytes


@dataclass
class PollResult:
    """New replies, and the batches that are known to be queued or running on a live worker."""

    deliveries: list[ReplyDelivery] = field(default_factory=list)
    live_batch_ids: list[str] = field(default_factory=list)


class RunProgress(NamedTuple):
    """The fields of a `RunHeartbeat` that the run supplies.

    `scalable_job_count` counts the jobs, queued or in flight, that more workers would finish
    sooner. It omits async jobs, which wait for a provider and not for a slot.
    """

    run_id: str
    suite_name: str
    completed_job_count: int
    pending_job_count: int
    wait_reasons: list[str]
    scalable_job_count: int = 0


class Transport(ABC):
    """Sends batches and receives replies. It may lose, delay or duplicate any message."""

    is_remote = False

    @property
    def last_error(self) -> str | None:
        """The cause of the current outage, or None if there is no outage."""
        return None

    @abstractmethod
    def get_capacity(self, reference: CallableReference) -> WorkerCapacity:
        """Return the capacity of the workers that serve `reference`."""

    @abstractmethod
    def send_batch(self, batch: OutgoingBatch) -> None:
        """Send `batch`, now or during the next `poll`."""

    @abstractmethod
    def poll(self, in_flight_ids: list[str], timeout_seconds: float) -> PollResult:
        """Wait up to `timeout_seconds` for replies to the batches `in_flight_ids`."""

    @abstractmethod
    def cancel_pending_batches(self) -> list[str]:
        """Cancel unstarted jobs, and return the ids of the batches that will send no reply."""

    @abstractmethod
    def close(self) -> None:
        """Abort the batches in flight, and release every resource."""

    def describe_excluded_workers(self, reference: CallableReference) -> str:
        """Describe the workers that have `reference` with other code or config, if any."""
        return ""


class LocalTransport(Transport):
    """Runs batches in a pool of forked processes on this machine."""

    def __init__(self, pool: ProcessPool) -> None:
        self._pool = pool

    def get_capacity(self, reference: CallableReference) -> WorkerCapacity:
        return WorkerCapacity(self._pool.slot_count, 1, "local")

    def send_batch(self, batch: OutgoingBatch) -> None:
        self._pool.submit_batch(batch.envelope, lambda: batch.message)

    def poll(self, in_flight_ids: list[str], timeout_seconds: float) -> PollResult:
        results = self._pool.poll(timeout_seconds)
        replies = [ReplyDelivery(item.envelope.batch_id, "local", item.payload) for item in results]
        return PollResult(replies, in_flight_ids)

    def cancel_pending_batches(self) -> list[str]:
        queued_ids = [envelope.batch_id for envelope in self._pool.queued_batches]
        self._pool.cancel_jobs()
        return queued_ids

    def close(self) -> None:
        self._pool.close()
