"""The number and size of batches on a fleet, and a run's share of its slots."""

from collections import deque

import pytest

from evals_orchestrator.dispatch.dispatcher import Dispatcher
from evals_orchestrator.dispatch.job_queue import JobQueue, WorkerCapacity, WorkItem
from evals_orchestrator.dispatch.load_balancer import LoadBalancer
from evals_workers.broker.heartbeats import WorkerHeartbeat
from evals_workers.messages import BatchEnvelope


def make_dispatcher(queues, capacity, row_count):
    for queue in queues:
        queue.update_capacity(capacity)
        for source_id, start in enumerate(range(0, row_count, 2000)):
            queue.enqueue(WorkItem(source_id, range(min(2000, row_count - start))))
    return Dispatcher(queues, "run")


def lease_all_batches(dispatcher):
    return list(iter(lambda: dispatcher.lease_next_batch(0), None))


def count_batches(dispatcher, job_seconds):
    """Complete the batches one row at a time, in order, and return their number."""
    in_flight, batch_count = deque(), 0
    while not dispatcher.is_idle:
        in_flight += lease_all_batches(dispatcher)
        batch = in_flight[0]
        durations_seconds = [job_seconds] * len(batch.queues)
        dispatcher.acknowledge_rows(batch, [next(iter(batch.pending_positions))], durations_seconds)
        if not batch.pending_positions:
            in_flight.popleft()
            batch_count += 1
    return batch_count


def make_balancer(*slice_counts_by_run, slot_count=16):
    balancer, heartbeats = LoadBalancer("own"), {}
    for index, slice_counts in enumerate(slice_counts_by_run):
        fields = slot_count, [], 0, False, True, 0, 0, slice_counts
        heartbeats[f"w{index}"] = WorkerHeartbeat(f"w{index}", 1, "", *fields)
    balancer.update_workers(heartbeats, 0)
    return balancer, tuple(heartbeats)


@pytest.mark.parametrize("slots_per_worker", [16, 64, 256])
def test_batch_count_follows_workers_not_slots(slots_per_worker):
    capacity = WorkerCapacity(4 * slots_per_worker, 4, "fleet", slots_per_worker)
    dispatcher = make_dispatcher([JobQueue()], capacity, row_count=10 * capacity.slot_count)
    assert 20 <= count_batches(dispatcher, job_seconds=0.5) <= 50


@pytest.mark.parametrize(("latency_seconds", "expected_row_count"), [(0, 96), (2, 160)])
def test_window_covers_latency(latency_seconds, expected_row_count):
    queue = JobQueue(mean_job_seconds=2, measured_job_count=100)
    capacity = WorkerCapacity(64, 1, "fleet", 64, latency_seconds)
    batches = lease_all_batches(make_dispatcher([queue], capacity, row_count=1000))
    assert sum(len(batch.work_item.rows) for batch in batches) == expected_row_count


@pytest.mark.parametrize("max_in_flight_jobs", [None, 1024])
@pytest.mark.parametrize("capacity", [WorkerCapacity(2, 1), WorkerCapacity(4, 2, "fleet", 2)])
def test_async_queue_fills_its_concurrency_at_once(capacity, max_in_flight_jobs):
    dispatcher = make_dispatcher([JobQueue(1024, max_in_flight_jobs)], capacity, row_count=1024)
    assert sum(len(batch.work_item.rows) for batch in lease_all_batches(dispatcher)) == 1024


def test_scheduling_cost_is_linear_in_queue_count(monkeypatch):
    calls, compute_slice_size = [], JobQueue.compute_slice_size
    monkeypatch.setattr(
        JobQueue,
        "compute_slice_size",
        lambda *arguments: calls.append(1) or compute_slice_size(*arguments),
    )
    call_counts = []
    for queue_count in 100, 400:
        queues = [JobQueue() for _ in range(queue_count)]
        count_batches(make_dispatcher(queues, WorkerCapacity(2, 1), row_count=8), 0.01)
        call_counts.append(len(calls) - sum(call_counts))
    assert call_counts[1] < 4.5 * call_counts[0]


@pytest.mark.parametrize(
    ("other_runs", "expected_slot_count"),
    [
        ({}, 32),
        ({"own": 50}, 32),
        ({"small": 1}, 30),
        ({"large": 100}, 16),
        ({f"run{index}": 9 for index in range(15)}, 2),
    ],
)
def test_run_gets_equal_share_or_all_free_slots(other_runs, expected_slot_count):
    balancer, worker_ids = make_balancer(other_runs, other_runs)
    assert balancer.get_capacity(worker_ids).slot_count == expected_slot_count


def test_batch_goes_to_least_loaded_worker_and_is_released_only_for_free_slot():
    balancer, worker_ids = make_balancer({"other": 16}, {})
    envelopes = [BatchEnvelope(f"own:{n}", "own", "serial", ["k"], [1], 16, 1) for n in (1, 2)]
    first = balancer.assign_batch(envelopes[0], lambda: worker_ids)
    second = balancer.assign_batch(envelopes[1], lambda: worker_ids[:1])
    first.published_at = second.published_at = 0
    second.find_workers = lambda: worker_ids
    assert (first.worker_id, list(balancer.iter_batches_to_release(1))) == ("w1", [])
    balancer.update_load(first, 15)
    assert list(balancer.iter_batches_to_release(1)) == [second]
