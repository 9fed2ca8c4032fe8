"""Runs the dispatcher under seeded schedules of lost, late and duplicate replies, and crashes.

python -m tests.orchestrator.dispatch.simulation [SCHEDULES]
"""

import heapq
import math
import random
import sys
from dataclasses import dataclass, field
from itertools import batched, count

from evals_core.limits import MIB
from evals_orchestrator.dispatch.dispatcher import LEASE_SECONDS, Dispatcher
from evals_orchestrator.dispatch.flow_control import MAX_IN_FLIGHT_BYTES
from evals_orchestrator.dispatch.job_queue import JobQueue, WorkerCapacity, WorkItem
from evals_workers.messages import ProcessCrash

MAX_STEPS = 100_000
MAX_SOURCE_BYTES = 16 * MIB
QUEUE_OPTIONS = [
    {},
    {},
    {"concurrency": 8},
    {"max_in_flight_jobs": 3},
    {"concurrency": 3, "max_in_flight_jobs": 3},
    {"min_batch_size": 4},
    {"is_adaptive": False},
]


@dataclass
class SimulatedReply:
    """A reply whose `jobs` are those that the worker ran, with one list for each row index."""

    batch_id: str
    sequence_number: int
    row_indexes: list[int] = field(default_factory=list)
    jobs: list[list[tuple]] = field(default_factory=list)
    is_final: bool = False
    crash: ProcessCrash | None = None
    released_rows: list[int] = field(default_factory=list)


class DispatchSimulation:
    """One schedule. A job is a tuple (queue index, source id, row)."""

    def __init__(self, seed, dispatcher_type=Dispatcher):
        self.rng = rng = random.Random(seed)
        self.slot_count = rng.randint(1, 8)
        self.slots_per_worker = rng.choice([0, math.ceil(self.slot_count / 2)])
        self.latency_seconds = rng.choice([0, 0.4])
        self.queues = [JobQueue(**rng.choice(QUEUE_OPTIONS)) for _ in range(rng.randint(1, 4))]
        self.job_seconds = [rng.choice([1e-5, 1e-5, 0.01, 3]) for _ in self.queues]
        self.dispatcher = dispatcher_type(self.queues, "run")
        self.jobs = set()
        for source_id in range(rng.randint(1, 4)):
            row_count = rng.choice([1, 3, 20, 60])
            row_bytes = rng.choice([100, 100, MAX_SOURCE_BYTES // row_count])
            for queue_index, queue in enumerate(self.queues):
                rows = range(0 if rng.random() < 0.7 else rng.randint(0, row_count), row_count)
                queue.enqueue(WorkItem(source_id, rows, row_bytes))
                self.jobs |= {(queue_index, source_id, row) for row in rows}
        self.poison_jobs = {job for job in sorted(self.jobs) if rng.random() < 0.01}
        self.loss_probability, self.duplicate_probability, self.crash_probability = (
            rng.choice([0, 0.05, 0.2]) for _ in range(3)
        )
        self.failure_injection_seconds = rng.uniform(0, 60)
        self.results = {}
        self.now, self._events, self._event_counter = 0.0, [], count()

    def run(self):
        """Run until the dispatcher is idle. Raise AssertionError if an invariant is violated."""
        for _ in range(MAX_STEPS):
            if self.dispatcher.is_idle:
                return self._check_final_results()
            is_outage = self._should_inject_failure(self.crash_probability / 4)
            slot_count, worker_count = (0, 0) if is_outage else (self.slot_count, 2)
            fleet_shape = self.slots_per_worker, self.latency_seconds
            for queue in self.queues:
                queue.update_capacity(WorkerCapacity(slot_count, worker_count, "a", *fleet_shape))
            while batch := self.dispatcher.lease_next_batch(self.now):
                self._simulate_worker(batch)
            self._check_bounds()
            self._process_next_event()
        raise AssertionError(f"the dispatcher is not idle after {MAX_STEPS} steps")

    def _should_inject_failure(self, probability):
        return self.now < self.failure_injection_seconds and self.rng.random() < probability

    def _schedule_event(self, time, event):
        """Schedule a `SimulatedReply`, or a batch id for the renewal of that batch's lease."""
        heapq.heappush(self._events, (time, next(self._event_counter), event))

    def _send_reply(self, time, reply):
        if self._should_inject_failure(self.loss_probability):
            return
        for _ in range(1 + self._should_inject_failure(self.duplicate_probability)):
            is_late = self._should_inject_failure(self.loss_probability)
            delay_seconds = is_late * self.rng.uniform(0, 3 * LEASE_SECONDS)
            self._schedule_event(time + self.rng.uniform(0, 0.01) + delay_seconds, reply)

    def _simulate_worker(self, batch):
        """Schedule a worker's events for each slice of `batch`."""
        if self._should_inject_failure(self.loss_probability):
            return
        sequence_numbers, all_positions = count(), range(len(batch.work_item.rows))
        for positions in batched(all_positions, batch.rows_per_slice, strict=False):
            self._simulate_slice(batch, positions, sequence_numbers)

    def _simulate_slice(self, batch, positions, sequence_numbers):
        """Schedule the events of one slot, until its slice ends or its worker dies."""
        queue_indexes, item = list(map(self.queues.index, batch.queues)), batch.work_item
        row_crash_probability = self.crash_probability / len(item.rows)
        time, unsent_positions = self.now, list(positions)
        reply = SimulatedReply(batch.id, next(sequence_numbers))
        for position in positions:
            row = item.rows[position]
            jobs = [(queue_index, item.source_id, row) for queue_index in queue_indexes]
            if self._should_inject_failure(row_crash_probability):
                return
            poisoned = [(position, jobs.index(job)) for job in jobs if job in self.poison_jobs]
            if poisoned or (
                not batch.is_isolated and self._should_inject_failure(row_crash_probability)
            ):
                crash = ProcessCrash("crashed", poisoned[:1] or [(position, 0)])
                reply = SimulatedReply(batch.id, next(sequence_numbers), crash=crash)
                break
            for queue_index in queue_indexes:
                time += self.job_seconds[queue_index]
                self._schedule_event(time, batch.id)
            reply.row_indexes.append(position)
            reply.jobs.append(jobs)
            if self.rng.random() < 0.02:
                break
            if self.rng.random() < 0.2 and position != positions[-1]:
                self._send_reply(time, reply)
                del unsent_positions[: len(reply.row_indexes)]
                reply = SimulatedReply(batch.id, next(sequence_numbers))
        reply.is_final = len(positions) == len(item.rows)
        reply.released_rows = unsent_positions[len(reply.row_indexes) :]
        self._send_reply(time, reply)

    def _process_next_event(self):
        if self._events and self._events[0][0] <= self.now + 1:
            time, _, event = heapq.heappop(self._events)
            self.now = max(self.now, time)
            if isinstance(event, str):
                self.dispatcher.renew_leases([event], self.now)
            else:
                self._handle_reply(event)
        else:
            self.now += 1
        self._record_abandoned_jobs(self.dispatcher.expire_leases(self.now))

    def _handle_reply(self, reply):
        positions = reply.row_indexes
        batch = self.dispatcher.validate_reply(reply.batch_id, reply.sequence_number, positions)
        if not batch:
            return
        for position, jobs in zip(positions, reply.jobs, strict=True):
            for queue, job in zip(batch.queues, jobs, strict=True):
                assert job == self._get_job(batch, queue, position), "a result went to another job"
                self._record_result(job, "scored")
        if positions:
            queue_indexes = map(self.queues.index, batch.queues)
            durations = [self.job_seconds[index] * len(positions) for index in queue_indexes]
            self.dispatcher.acknowledge_rows(batch, positions, durations)
        self._record_abandoned_jobs(self.dispatcher.release_rows(batch, reply))

    def _get_job(self, batch, queue, position):
        return self.queues.index(queue), batch.work_item.source_id, batch.work_item.rows[position]

    def _record_abandoned_jobs(self, abandoned_jobs):
        for job in abandoned_jobs:
            self._record_result(self._get_job(job.batch, job.queue, job.position), "abandoned")

    def _record_result(self, job, result):
        assert job in self.jobs, f"{job} was never queued"
        assert job not in self.results, f"{job} has two results"
        self.results[job] = result

    def _check_bounds(self):
        batches = self.dispatcher.in_flight.values()
        assert self.dispatcher.in_flight_bytes == sum(batch.byte_count for batch in batches)
        assert self.dispatcher.in_flight_bytes < 2 * MAX_IN_FLIGHT_BYTES + MAX_SOURCE_BYTES
        assert len(batches) <= (len(self.queues) + 1) * 128, "too many batches are in flight"
        limited = [batch for batch in batches if batch.queues[0].max_in_flight_jobs]
        serial = [
            batch for batch in limited if batch.is_isolated or not batch.queues[0].concurrency
        ]
        assert sum(batch.window_usage.slice_count for batch in serial) <= 3, (
            "max_in_flight_jobs was exceeded"
        )
        assert sum(len(batch.pending_positions) for batch in limited if batch not in serial) <= 3

    def _check_final_results(self):
        for job in sorted(self.jobs):
            expected = "abandoned" if job in self.poison_jobs else "scored"
            assert self.results.get(job) == expected, f"{job} ended as {self.results.get(job)}"


def run_simulations(seeds, dispatcher_type=Dispatcher):
    """Run one schedule for each seed. The AssertionError of a failure names its seed."""
    for seed in seeds:
        try:
            DispatchSimulation(seed, dispatcher_type).run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error


if __name__ == "__main__":
    schedule_count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    run_simulations(range(schedule_count))
    print(f"{schedule_count:,} schedules ended within bounds, with exactly one result for each job")
