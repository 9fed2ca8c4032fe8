"""The dispatcher's batch sizes, leases and retries."""

from dataclasses import replace

import pytest

from evals_core.errors import ScorerProtocolError
from evals_orchestrator.dispatch.dispatcher import LEASE_SECONDS, MAX_LEASE_EXPIRIES, Dispatcher
from evals_orchestrator.dispatch.job_queue import JobQueue, WorkerCapacity, WorkItem
from tests.orchestrator.dispatch.simulation import run_simulations


def make_dispatcher(*queues, row_count=100, slot_count=2):
    for queue in queues:
        queue.capacity = WorkerCapacity(slot_count, 1, "here")
        queue.enqueue(WorkItem(0, range(row_count)))
    return Dispatcher(queues, "run")


def complete_batch(dispatcher, batch, job_seconds):
    positions = sorted(batch.pending_positions)
    assert dispatcher.validate_reply(batch.id, 0, positions) is batch
    durations_seconds = [job_seconds * len(positions)] * len(batch.queues)
    dispatcher.acknowledge_rows(batch, positions, durations_seconds)


def collect_batch_shapes(dispatcher, job_seconds):
    """Complete every batch, and return the (row count, queue count) of each."""
    shapes = []
    while batch := dispatcher.lease_next_batch(0):
        shapes.append((len(batch.work_item.rows), len(batch.queues)))
        complete_batch(dispatcher, batch, job_seconds)
    return shapes


def test_simulated_failures_leave_one_result_per_job():
    run_simulations(range(300))


class LostBatchDroppingDispatcher(Dispatcher):
    def _handle_lost_rows(self, batch, positions, reason):
        self._remove_rows(batch, positions)
        return []


class DuplicatingDispatcher(Dispatcher):
    def _requeue_rows(self, batch, positions):
        super()._requeue_rows(batch, positions and positions | {0})


class NonRetryingDispatcher(Dispatcher):
    def _handle_crash(self, batch, positions, crash):
        return super()._handle_crash(batch, positions, replace(crash, timed_out=True))


class NonExpiringDispatcher(Dispatcher):
    def expire_leases(self, now):
        return []


@pytest.mark.parametrize(
    ("dispatcher_type", "expected_message"),
    [
        (LostBatchDroppingDispatcher, "ended as None"),
        (DuplicatingDispatcher, "two results|max_in_flight_jobs was exceeded"),
        (NonRetryingDispatcher, "ended as abandoned"),
        (NonExpiringDispatcher, "is not idle"),
    ],
)
def test_simulation_detects_injected_bug_and_reports_seed(dispatcher_type, expected_message):
    with pytest.raises(AssertionError, match=rf"seed \d+: .*({expected_message})"):
        run_simulations(range(500), dispatcher_type)


def test_batch_size_adapts_to_job_duration():
    fast_shapes = collect_batch_shapes(make_dispatcher(JobQueue(), row_count=20_000), 1e-6)
    slow_shapes = collect_batch_shapes(make_dispatcher(JobQueue(), row_count=20), 2.0)
    assert max(fast_shapes)[0] > 1000
    assert set(slow_shapes) == {(1, 1)}


def test_large_fleet_gets_larger_batches_and_flushes_less_often():
    small_fleet_queue, large_fleet_queue, max_row_counts = JobQueue(), JobQueue(), []
    for queue, slot_count in (small_fleet_queue, 2), (large_fleet_queue, 64):
        dispatcher = make_dispatcher(queue, row_count=20_000, slot_count=slot_count)
        max_row_counts.append(max(collect_batch_shapes(dispatcher, 0.01))[0])
    assert max_row_counts == pytest.approx([10, 50], abs=1)
    assert (small_fleet_queue.flush_seconds, large_fleet_queue.flush_seconds) == (0.025, 0.5)


def test_duration_estimate_is_stable_with_rare_slow_jobs():
    queue, estimates = JobQueue(capacity=WorkerCapacity(64)), []
    for job_index in range(5000):
        queue.record_duration(1, 0.01 if job_index % 25 else 1.0)
        estimates.append(queue.mean_job_seconds)
    assert 0.045 < min(estimates[1000:]) < max(estimates[1000:]) < 0.055


def test_fast_queues_share_batches():
    dispatcher = make_dispatcher(JobQueue(), JobQueue(), JobQueue(), row_count=20_000)
    assert collect_batch_shapes(dispatcher, 1e-6)[-1][1] == 3


def test_renewed_lease_does_not_expire():
    dispatcher = make_dispatcher(JobQueue(), row_count=1)
    batch = dispatcher.lease_next_batch(0)
    for now in range(600):
        dispatcher.renew_leases([batch.id], now)
        dispatcher.expire_leases(now + LEASE_SECONDS - 1)
    assert list(dispatcher.in_flight) == [batch.id]
    assert dispatcher.lease_next_batch(600) is None


def test_reply_to_expired_batch_is_discarded():
    dispatcher = make_dispatcher(JobQueue(), row_count=1)
    expired_batch = dispatcher.lease_next_batch(0)
    dispatcher.expire_leases(LEASE_SECONDS + 1)
    assert dispatcher.lease_next_batch(LEASE_SECONDS + 1).work_item.rows == [0]
    assert dispatcher.validate_reply(expired_batch.id, 0, [0]) is None


@pytest.mark.parametrize("positions", [[0, 0], [1], [-1]])
def test_reply_with_duplicate_or_unsent_row_is_rejected(positions):
    dispatcher = make_dispatcher(JobQueue(), row_count=1)
    with pytest.raises(ScorerProtocolError):
        dispatcher.validate_reply(dispatcher.lease_next_batch(0).id, 0, positions)


def test_job_is_abandoned_after_max_lease_expiries():
    dispatcher, now, abandoned_jobs = make_dispatcher(JobQueue(), row_count=1), 0, []
    while dispatcher.lease_next_batch(now):
        now += LEASE_SECONDS + 1
        abandoned_jobs += dispatcher.expire_leases(now)
    expected_reason = f"was lost with its worker, {MAX_LEASE_EXPIRIES} times"
    assert [job.reason for job in abandoned_jobs] == [expected_reason]
