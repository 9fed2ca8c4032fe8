import resource
import sys

import pytest

from evals_workers.timing import (
    BenchmarkEnvironment,
    Function,
    InvalidBenchmarkError,
    ObservationRecord,
    timing_report,
)
from evals_workers.timing.records import encode_record, parse_records
from evals_workers.timing.stopwatch import Stopwatch
from tests.support.timing import FAST_PROTOCOL, FakeBenchmarkClock


@pytest.fixture
def clock():
    return FakeBenchmarkClock()


def select_observations(records):
    return [record for record in records if isinstance(record, ObservationRecord)]


def test_synchronize_is_charged_only_to_its_implementation(clock):
    queue = []

    def enqueue(values):
        queue.append(values)
        return sorted(values)

    def synchronize():
        clock.now_ns += 100_000 + 2_000_000 * len(queue)
        queue.clear()

    report = clock.build_report({"device": Function(enqueue, synchronize=synchronize)})
    medians = {timing.implementation: timing.statistics_us.median for timing in report.timings}
    assert medians["base"] == 1000
    assert 2000 < medians["device"] <= 2100


def test_warmup_and_calibration_are_observations_outside_statistics(clock):
    protocol = FAST_PROTOCOL.replace(holdout_blocks=1)
    records = clock.run_benchmark({}, protocol=protocol)
    batches = [
        (record.dataset, record.phase, record.block, record.iterations, record.elapsed_us)
        for record in select_observations(records)
    ]
    expected_batches = [
        ("warmup", 0, 3),
        ("warmup", 1, 3),
        ("calibration", 0, 1),
        ("calibration", 1, 5),
    ]
    assert batches[:4] == [("main", *batch, 1000) for batch in expected_batches]
    assert batches[-5:-1] == [("holdout", *batch, 1000) for batch in expected_batches]
    phases = [timing.phase for timing in timing_report(records).timings]
    assert phases == ["exploratory", "confirmatory", "holdout"]
    assert list(parse_records(map(encode_record, records))) == records


def test_sink_receives_each_observation_during_run_and_untimed(clock):
    clock.run_benchmark({})
    received, times_ns = [], []

    def sink(record):
        received.append(record)
        times_ns.append(clock())
        clock.now_ns += 7

    records = clock.benchmark.run(clock=clock, sink=sink)
    assert received == select_observations(records)
    assert {record.elapsed_us for record in received} == {1000}
    assert times_ns[1] - times_ns[0] > 1_000_000


def test_environment_extends_detected_values_and_decides_comparability(clock):
    environment = BenchmarkEnvironment(performance={"cpu": "emulated", "driver": "1.2"})
    summary = clock.run_benchmark({}, environment=environment)[-1]
    assert summary.environment.performance["cpu"] == "emulated"
    assert summary.environment.semantic["interpreter"] == "CPython"
    assert "driver: '1.2' and None" in summary.describe_differences(clock.run_benchmark({})[-1])


def test_fingerprint_function_identifies_inputs_and_replays(clock):
    records = clock.run_benchmark({"wrong": list}, fingerprint=lambda values: f"{values}")
    (failure,) = timing_report(records).failures
    assert failure.minimal_fingerprint == failure.minimal_input == "[1, 0]"
    assert clock.benchmark.replay(failure).status == "invalid"
    (problem,) = clock.build_report({}, fingerprint=len).problems
    assert problem.reason == "fingerprint returned 8, not a string"


def test_invalid_extension_points_are_reported_together(clock):
    environment = BenchmarkEnvironment(semantic={"driver": object()})
    with pytest.raises(InvalidBenchmarkError) as caught:
        clock.run_benchmark(
            {"a": Function(sorted, synchronize=1)}, environment=environment, fingerprint=None
        )
    paths = {error.path for error in (caught.value, *caught.value.others)}
    assert paths == {"implementations.a.synchronize", "fingerprint", "environment.semantic.driver"}


def test_stopwatch_runs_without_thread_usage(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(resource, "RUSAGE_THREAD", raising=False)
    assert Stopwatch().measure_calls(abs, [-1]) == 1
