"""The load of each worker: a run's share of the slots, and the worker for each of its batches."""

import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from evals_orchestrator.dispatch.job_queue import WorkerCapacity
from evals_workers.broker.heartbeats import WorkerHeartbeat
from evals_workers.messages import BatchEnvelope

# A batch is uploaded, announced and claimed, and its reply is written and read. Each step may first
# wait for a round trip in progress.
_ROUND_TRIPS_PER_BATCH = 4

WorkerFinder = Callable[[], Collection[str]]


@dataclass(eq=False)
class Assignment:
    """A batch in flight, and the one worker that may run it.

    Attributes:
        find_workers: Returns the workers that could run it now.
        load: Its unfinished slices if it is serial, and otherwise its unfinished rows.
        published_at: When its task reached Redis, on the monotonic clock.
        is_settled: Its worker has acknowledged it, or the run has tried to revoke it.
        is_released: Its worker has been asked to give back the slices that have not started.
    """

    envelope: BatchEnvelope
    worker_id: str
    find_workers: WorkerFinder
    load: int = 0
    published_at: float = math.inf
    is_settled: bool = False
    is_released: bool = False

    @property
    def is_serial(self) -> bool:
        return self.envelope.mode == "serial"


class LoadBalancer:
    """Assigns the batches of one run. It learns of other runs from the workers' heartbeats."""

    def __init__(self, run_token: str) -> None:
        self.assignments: dict[str, Assignment] = {}
        self._run_token = run_token
        self._heartbeats: dict[str, WorkerHeartbeat] = {}
        self._round_trip_seconds = 0.0
        self._serial_loads = Counter[str]()
        self._concurrent_loads = Counter[str]()
        self._other_runs_loads: dict[str, list[int]] = {}
        self._capacities: dict[tuple[str, ...], WorkerCapacity] = {}
        # Runs that see equal loads must not all choose the same worker.
        self._rng = random.Random(run_token)

    def update_workers(
        self, heartbeats: dict[str, WorkerHeartbeat], round_trip_seconds: float
    ) -> None:
        """Record the live workers, and the round trip between the run and Redis."""
        self._heartbeats, self._round_trip_seconds = heartbeats, round_trip_seconds
        self._capacities.clear()
        self._other_runs_loads = {
            worker_id: [
                slice_count
                for token, slice_count in heartbeat.slice_count_by_run.items()
                if token != self._run_token and slice_count > 0
            ]
            for worker_id, heartbeat in heartbeats.items()
        }

    def get_capacity(self, worker_ids: tuple[str, ...]) -> WorkerCapacity:
        """Return the run's share of these workers."""
        if worker_ids not in self._capacities:
            self._capacities[worker_ids] = self._compute_capacity(worker_ids)
        return self._capacities[worker_ids]

    def get_latency_seconds(self, worker_id: str) -> float:
        """Return the time for a batch to reach the worker, and for its reply to return."""
        heartbeat = self._heartbeats.get(worker_id)
        worker_seconds = heartbeat.round_trip_seconds if heartbeat else 0.0
        return _ROUND_TRIPS_PER_BATCH * (self._round_trip_seconds + worker_seconds)

    def assign_batch(
        self, envelope: BatchEnvelope, find_workers: WorkerFinder
    ) -> Assignment | None:
        """Assign a batch to the least loaded of `find_workers()`. Return None if there is none."""

        def compute_load(worker_id: str) -> float:
            if envelope.mode != "serial":
                return self._concurrent_loads[worker_id]
            slot_count = self._heartbeats[worker_id].slot_count
            # Capping the other runs' load keeps a stale heartbeat from outweighing this run's own.
            load = min(sum(self._other_runs_loads[worker_id]), slot_count)
            return (load + self._serial_loads[worker_id] + envelope.slice_count / 2) / slot_count

        if not (worker_ids := find_workers()):
            return None
        worker_id = min(worker_ids, key=lambda id: (compute_load(id), self._rng.random()))
        assignment = Assignment(envelope, worker_id, find_workers)
        self.assignments[envelope.batch_id] = assignment
        self.update_load(assignment, envelope.row_count)
        return assignment

    def update_load(self, assignment: Assignment, pending_row_count: int) -> None:
        rows_per_unit = assignment.envelope.rows_per_slice if assignment.is_serial else 1
        load = math.ceil(pending_row_count / rows_per_unit)
        loads = self._serial_loads if assignment.is_serial else self._concurrent_loads
        loads[assignment.worker_id] += load - assignment.load
        assignment.load = load

    def remove_assignment(self, batch_id: str) -> None:
        self.update_load(self.assignments.pop(batch_id), 0)

    def count_waiting_slices(self) -> int:
        """Return the number of this run's slices that exceed the slots of their workers."""
        return sum(
            max(self._serial_loads[worker_id] - heartbeat.slot_count, 0)
            for worker_id, heartbeat in self._heartbeats.items()
        )

    def iter_batches_to_release(self, published_before: float) -> Iterator[Assignment]:
        """Yield the newest batches that wait for a slot while a worker that serves them has one."""
        free_counts = {
            id: heartbeat.slot_count - self._serial_loads[id] - sum(self._other_runs_loads[id])
            for id, heartbeat in self._heartbeats.items()
            if heartbeat.is_accepting_jobs
        }
        if max(free_counts.values(), default=0) <= 0:
            return
        for assignment in reversed(self.assignments.values()):
            waiting_count = min(assignment.load, -free_counts.get(assignment.worker_id, 0))
            is_movable = assignment.is_serial and assignment.published_at < published_before
            if is_movable and waiting_count > 0 and not assignment.is_released:
                idle_ids = [id for id in assignment.find_workers() if free_counts.get(id, 0) > 0]
                if idle_id := max(idle_ids, key=free_counts.__getitem__, default=None):
                    free_counts[idle_id] -= waiting_count
                    free_counts[assignment.worker_id] += waiting_count
                    yield assignment

    def _compute_capacity(self, worker_ids: tuple[str, ...]) -> WorkerCapacity:
        if not worker_ids:
            return WorkerCapacity(routing_key=worker_ids)
        total_count, share = 0, 0.0
        for worker_id in worker_ids:
            slot_count, loads = (
                self._heartbeats[worker_id].slot_count,
                self._other_runs_loads[worker_id],
            )
            total_count += slot_count
            # A run gets an equal part, or all that the other runs leave.
            share += max(slot_count / (1 + len(loads)), slot_count - sum(loads))
        return WorkerCapacity(
            slot_count=math.ceil(share),
            worker_count=len(worker_ids),
            routing_key=worker_ids,
            slots_per_worker=math.ceil(total_count / len(worker_ids)),
            latency_seconds=round(max(map(self.get_latency_seconds, worker_ids)), 2),
        )
