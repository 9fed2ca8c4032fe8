import gc
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from evals_workers.timing import (
    Benchmark,
    Function,
    InvalidBenchmarkError,
    Stateful,
    Subprocess,
    Unsupported,
    timing_report,
)
from evals_workers.timing.measurement import BatchTiming, measure_blocks
from evals_workers.timing.records import (
    CalibrationRecord,
    InvalidRecordsError,
    MeasurementKey,
    ObservationRecord,
    ValidationRecord,
)
from evals_workers.timing.stopwatch import Stopwatch
from tests.support.timing import FAST_PROTOCOL, FakeBenchmarkClock

ONE_CALL_PROTOCOL = FAST_PROTOCOL.replace(
    warmup_calls=0, warmup_ms=0, max_iterations=1, exploratory_blocks=0, confirmatory_blocks=1
)


@pytest.fixture
def clock():
    return FakeBenchmarkClock()


def filter_records(record_type, records, name=None):
    return [
        record
        for record in records
        if isinstance(record, record_type) and name in (None, record.implementation)
    ]


def get_median_times(report):
    return {
        timing.implementation: timing.statistics_us.median
        for timing in report.timings
        if timing.phase == "confirmatory"
    }


def test_plan_reports_all_errors():
    with pytest.raises(InvalidBenchmarkError) as raised:
        Benchmark(
            " ",
            scales=[1, 1, -2],
            implementations=[("a", sorted), ("a", sorted), ("b", 3), ("c", Subprocess("ls"))],
            baseline="z",
            setup={"bach": print},
            compare=lambda expected: True,
            protocol="quik",
        )
    assert {error.path for error in (raised.value, *raised.value.others)} == {
        *("id", "scales[1]", "scales[2]", "make_input", "baseline", "setup.bach", "protocol"),
        *("compare", "implementations", "implementations.b", "implementations.c.command"),
    }


def test_verdicts_match_measured_times(clock):
    durations_us = {"half": 500, "double": 2000, "same": 1002}
    report = clock.build_report(
        {name: clock.make_timed_function(duration_us) for name, duration_us in durations_us.items()}
    )
    results = {
        comparison.implementation: (comparison.verdict, round(comparison.speedup, 2))
        for comparison in report.comparisons
    }
    assert results == {"half": ("faster", 2), "double": ("slower", 0.5), "same": ("equivalent", 1)}
    assert report.exit_code == 1


@pytest.mark.parametrize(("mode", "sizes"), [("per_implementation", [5, 20]), ("shared", [5, 5])])
def test_warmup_and_calibration_choose_batch_sizes(clock, mode, sizes):
    protocol = FAST_PROTOCOL.replace(batch_sizes=mode)
    records = clock.run_benchmark({"quick": clock.make_timed_function(250)}, protocol=protocol)
    calibrations = filter_records(CalibrationRecord, records)
    assert [record.iterations for record in calibrations] == sizes
    assert [record.warmup_calls for record in calibrations] == [6, 24]


def test_stopped_clock_terminates_with_unknown_verdict(clock):
    records = clock.run_benchmark({"base": sorted, "other": sorted}, protocol="quick")
    assert filter_records(CalibrationRecord, records)[0].sizes_tried == [1, 10, 100, 1000]
    assert timing_report(records).comparisons[0].verdict == "unknown"


def test_blocks_rotate_order_and_record_phase(clock):
    records = clock.run_benchmark(
        {"a": clock.make_timed_function(900), "b": clock.make_timed_function(800)}
    )
    observations = [
        record
        for record in filter_records(ObservationRecord, records)
        if record.phase not in ("warmup", "calibration")
    ]
    orders = [
        [record.implementation for record in observations if record.block == block]
        for block in range(13)
    ]
    assert all(orders[block + 1] == orders[block][1:] + orders[block][:1] for block in range(12))
    assert Counter(record.phase for record in observations) == {
        "exploratory": 9,
        "confirmatory": 30,
    }


def test_holdout_detects_tuning_to_one_input(clock):
    inputs = []

    def get_duration_us(input):
        inputs.append(input)
        return 500 if input == inputs[0] else 1000

    protocol = FAST_PROTOCOL.replace(holdout_blocks=4)
    report = clock.build_report(
        {"tuned": clock.make_timed_function(get_duration_us)}, protocol=protocol
    )
    assert [comparison.verdict for comparison in (*report.comparisons, *report.holdout)] == [
        "faster",
        "equivalent",
    ]


def test_incorrect_output_is_invalid_and_replays(clock):
    sort_as_strings = clock.make_timed_function(1, lambda values: sorted(values, key=str))
    records = clock.run_benchmark({"wrong": sort_as_strings}, scales=[20])
    report = timing_report(records)
    assert (report.comparisons[0].verdict, report.comparisons[0].speedup) == ("invalid", None)
    assert not filter_records(ObservationRecord, records, "wrong")
    (failure,) = report.failures
    assert len(eval(failure.minimal_input)) == 2
    assert eval(failure.expected) == eval(failure.actual)[::-1]
    replay_record = clock.benchmark.replay(failure)
    assert (replay_record.status, replay_record.input_fingerprint) == (
        "invalid",
        failure.minimal_fingerprint,
    )

    clock.run_benchmark({"wrong": clock.make_timed_function(1000)}, scales=[20])
    assert clock.benchmark.replay(failure).status == "valid"
    clock.run_benchmark({"wrong": sort_as_strings}, make_input=lambda *_: [1])
    with pytest.raises(InvalidRecordsError, match="no longer"):
        clock.benchmark.replay(failure)


def test_replay_of_removed_implementation_raises(clock):
    (failure,) = clock.build_report({"wrong": list}).failures
    clock.run_benchmark({})
    with pytest.raises(InvalidBenchmarkError, match="no longer has the implementation 'wrong'"):
        clock.benchmark.replay(failure)


@pytest.mark.parametrize(
    ("later_function", "status"), [(list, "invalid"), (lambda: 1 / 0, "infrastructure_failure")]
)
def test_failure_in_block_discards_earlier_timings(clock, later_function, status):
    call_counter = count()
    flaky_function = clock.make_timed_function(
        1000, lambda values: sorted(values) if next(call_counter) < 40 else later_function()
    )
    records = clock.run_benchmark({"flaky": flaky_function})
    report = timing_report(records)
    assert [record.valid for record in filter_records(ObservationRecord, records, "flaky")][
        -2:
    ] == [True, False]
    assert (report.comparisons[0].verdict, report.comparisons[0].status) == ("invalid", status)
    assert list(get_median_times(report)) == ["base"]


def test_validation_status_determines_verdict(clock):
    def raise_unsupported(_):
        raise Unsupported("no lists")

    def hang(_):
        while True:
            pass

    report = clock.build_report(
        {
            "unsupported": raise_unsupported,
            "skipped": Function(hang, skip=lambda scale: scale > 5 and "too slow"),
            "differs": Function(clock.make_timed_function(500, list), differs="unordered"),
            "hangs": Function(hang, timeout=0.02),
            "exits": sys.exit,
        }
    )
    assert [(comparison.status, comparison.verdict) for comparison in report.comparisons] == [
        ("unsupported", "unknown"),
        ("skipped", "unknown"),
        ("expected_difference", "faster"),
        ("infrastructure_failure", "invalid"),
        ("infrastructure_failure", "invalid"),
    ]
    assert report.comparisons[3].reason == "timed out after 0.02 s"
    assert gc.isenabled()


@pytest.mark.parametrize("callback_name", ["make_input", "reference", "compare", "synchronize"])
def test_failing_plan_callback_gives_no_timings(clock, callback_name):
    report = clock.build_report(
        {"other": clock.make_timed_function(500)}, **{callback_name: lambda *_: 1 / 0}
    )
    assert (report.exit_code, report.timings) == (5, [])
    assert "ZeroDivisionError" in report.problems[0].reason


def test_make_input_failure_does_not_fail_candidate(clock):
    options = {"scales": [0, 1], "make_input": lambda scale, _: [1 / scale]}
    assert clock.build_report({"other": clock.make_timed_function(500)}, **options).exit_code == 5


def test_implementations_must_agree_without_reference(clock):
    report = clock.build_report(
        {"right": clock.make_timed_function(500), "wrong": list}, reference=None
    )
    assert [comparison.verdict for comparison in report.comparisons] == ["faster", "invalid"]


def test_pairwise_agreement_is_stricter_than_tolerance(clock):
    implementations = {
        "base": clock.make_timed_function(1000, lambda _: 9),
        "high": clock.make_timed_function(500, lambda _: 11),
    }
    options = {
        "reference": lambda _: 10,
        "compare": lambda expected, actual: abs(expected - actual) <= 1,
    }
    assert clock.build_report(implementations, **options).comparisons[0].verdict == "faster"
    assert (
        clock.build_report(implementations, **options, pairwise=True).comparisons[0].verdict
        == "invalid"
    )


def test_in_place_implementation_gets_fresh_input_copies(clock):
    def sort_in_place(values):
        values.sort()
        return values

    candidate = clock.make_timed_function(
        lambda values: 1 if values == sorted(values) else 1000, sort_in_place
    )
    records = clock.run_benchmark({"in place": candidate})
    assert filter_records(ValidationRecord, records, "in place")[0].mutates_input
    assert get_median_times(timing_report(records)) == {"base": 1000, "in place": 1000}


def test_lazy_work_is_timed(clock):
    def sort_lazily(values):
        yield from clock.make_timed_function(1000)(values)

    assert get_median_times(clock.build_report({"lazy": sort_lazily}))["lazy"] == 1000
    report = clock.build_report({}, fold=clock.make_timed_function(30, len))
    assert get_median_times(report)["base"] == 1030


def test_synchronize_is_included_in_time(clock):
    queue = []

    def enqueue(values):
        queue.append(1_000_000)
        return sorted(values)

    def synchronize():
        clock.now_ns += sum(queue)
        queue.clear()

    setup = {"batch": lambda *_: queue.append(10**9)}
    report = clock.build_report({"device": enqueue}, synchronize=synchronize, setup=setup)
    assert get_median_times(report)["device"] == 1000


@pytest.mark.parametrize(("include_setup", "expected_us"), [(False, 1000), (True, 1400)])
def test_setup_is_timed_only_on_request(clock, include_setup, expected_us):
    hooks = {
        scope: clock.make_timed_function(100, lambda *_: None) for scope in ("batch", "iteration")
    }
    protocol = ONE_CALL_PROTOCOL.replace(include_setup=include_setup)
    report = clock.build_report({}, setup=hooks, reset=hooks, protocol=protocol)
    assert get_median_times(report)["base"] == expected_us


def test_hook_scopes_nest(clock):
    events, scopes = [], ("run", "dataset", "implementation", "batch", "iteration")
    setup, reset = (
        {scope: lambda *_, entry=sign + scope: events.append(entry) for scope in scopes}
        for sign in "+-"
    )
    clock.run_benchmark({}, setup=setup, reset=reset, protocol=ONE_CALL_PROTOCOL)
    call_events = ["+batch", "+iteration", "-iteration", "-batch"]
    implementation_events = ["+implementation", *call_events * 3, "-implementation"]
    assert events == ["+run", "+dataset", *call_events, *implementation_events, "-dataset", "-run"]


def test_stateful_steps_are_validated_individually(clock):
    def add_value(members, value):
        is_new = value not in members
        members.add(value)
        return is_new

    def add_with_eviction(members, value):
        if len(members) == 2:
            members.clear()
        return add_value(members, value)

    records = clock.run_benchmark(
        {
            "base": Stateful(set, clock.make_timed_function(200, add_value)),
            "forgetful": Stateful(set, add_with_eviction),
        },
        make_input=lambda *_: [5, 6, 7, 5, 8],
        reference=Stateful(set, add_value),
    )
    statuses = [record.status for record in filter_records(ValidationRecord, records, "forgetful")]
    assert statuses == ["valid", "valid", "valid", "invalid", "valid"]
    report = timing_report(records)
    assert get_median_times(report) == {"base": 1000}
    assert report.failures[0].step == 2


def test_subprocess_outputs_and_failures_are_recorded(clock, tmp_path):
    def parse_integers(text):
        return list(map(int, text.split()))

    def make_shell_program(script, **options):
        return Subprocess(["sh", "-c", script, "sh"], encode=list, decode=parse_integers, **options)

    (tmp_path / "sort.sh").write_text('printf "%s\\n" "$@" | sort -n; echo done >&2')
    programs = {
        "good": make_shell_program('sh sort.sh "$@"', directory=tmp_path),
        "fails": make_shell_program("echo out; echo err >&2; exit 3"),
        "hangs": make_shell_program("sleep 60", timeout=0.05),
        "babbles": make_shell_program("echo hello"),
        "absent": Subprocess(["no-such-program"]),
    }
    records = clock.run_benchmark(programs, protocol=ONE_CALL_PROTOCOL)
    validations = {
        record.implementation: record for record in filter_records(ValidationRecord, records)
    }
    assert (validations["good"].status, validations["good"].process.stderr) == ("valid", "done\n")
    assert vars(validations["fails"].process) == {
        "exit_code": 3,
        "stdout": "out\n",
        "stderr": "err\n",
    }
    assert validations["hangs"].reason == "timed out after 0.05 s"
    assert "cannot be decoded" in validations["babbles"].reason
    assert "not on the PATH" in validations["absent"].reason
    assert list(get_median_times(timing_report(records))) == ["base", "good"]


def test_wait_time_is_unknown_for_blocking_or_threaded_calls():
    def sum_in_thread(count):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(sum, range(count)).result()

    for call, input in ((time.sleep, 0.005), (sum_in_thread, 10**6)):
        stopwatch = Stopwatch()
        stopwatch.measure_calls(call, [input])
        assert stopwatch.waited_ns is None


def test_wait_time_is_discounted_for_all_batches_or_none():
    def measure_elapsed_us(*wait_times_ns):
        samplers = {
            MeasurementKey(case="c", implementation=str(index), version="1", scale=1): (
                lambda *_, waited_ns=waited_ns: BatchTiming(9000, 9000, waited_ns)
            )
            for index, waited_ns in enumerate(wait_times_ns)
        }
        return sorted(
            record.elapsed_us
            for record in filter_records(
                ObservationRecord, measure_blocks(samplers, ONE_CALL_PROTOCOL, 0)
            )
            if record.phase == "confirmatory"
        )

    assert measure_elapsed_us(4000, 0) == [5, 9]
    assert measure_elapsed_us(4000, None) == [9, 9]
