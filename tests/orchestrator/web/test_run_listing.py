from dataclasses import replace

from evals_orchestrator.store.records import RunState
from evals_orchestrator.web.run_listing import ThroughputTracker

STATE = RunState(suite="s", run_id="r", at="", case_count=1, started_at=0, updated_at=0)


def measure_rates(*samples):
    """Return the throughput after each (elapsed seconds, completed job count) sample."""
    states = [
        replace(STATE, elapsed_seconds=elapsed_seconds, completed_job_count=job_count)
        for elapsed_seconds, job_count in samples
    ]
    return list(map(ThroughputTracker().measure_throughput, states))


def test_throughput_excludes_samples_outside_window():
    assert measure_rates((1, 0), (2, 6000), (12, 6100), (32, 6300)) == [None, 6000, 6100 / 11, 10]


def test_throughput_window_extends_for_slow_jobs():
    assert measure_rates((0, 0), (100, 1), (150, 1), (200, 2)) == [None, 0.01, 1 / 150, 0.01]


def test_throughput_resets_when_completed_count_decreases():
    assert measure_rates((0, 50), (10, 100), (11, 40), (12, 45)) == [None, 5, None, 5]
