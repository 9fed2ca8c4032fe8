"""`run` and `run_async`: arguments, failures, bindings, concurrency and determinism."""

import asyncio
import math
import threading
import time
from operator import attrgetter

import pytest

from evals_core import (
    Baseline,
    Binding,
    Case,
    EvalError,
    Execution,
    Executor,
    Inconclusive,
    Sample,
    Score,
    Suite,
    json_report,
    scorer,
    target,
)
from evals_core.errors import InvalidSuiteError, StopCode, StopRun
from evals_orchestrator import Store, resume, run, run_async
from tests.support.processes import FIXED_TIMESTAMP

EDGE_CASE_VALUES = [
    2**70,
    -(2**64),
    math.nan,
    math.inf,
    -math.inf,
    -0.0,
    "\x00\u2028",
    "half \ud83d",
    None,
]


@target
def echo_input(input):
    return input


@scorer(id="same", name="same")
def matches_expected(output, expected):
    return output == expected


def make_cases(case_count):
    return [Case(f"c{index}", index, expected=index) for index in range(case_count)]


def list_reasons(stored):
    return [observation.reason for observation in stored.observations()]


@pytest.mark.parametrize("options", [{}, {"workers": 1}])
def test_scorer_receives_edge_case_values_unchanged(options):
    @scorer
    def format_arguments(input, output, expected, metadata, context):
        return Score(1, ascii([input, output, expected, metadata, context]))

    values = EDGE_CASE_VALUES
    cases = [Case(f"c{index}", value, [value], {"k": value}) for index, value in enumerate(values)]
    stored = run(
        Suite("s", cases, [Binding(format_arguments, context=values)], target=echo_input), **options
    )
    expected_arguments = [[value, value, [value], {"k": value}, values] for value in values]
    assert list_reasons(stored) == list(map(ascii, expected_arguments))
    assert ascii([output for _, _, output in stored.outputs()]) == ascii(values)


def test_argument_mutation_does_not_affect_other_calls():
    def mutate_input(input):
        input.append("target")
        return ["out"]

    def mutate_arguments(input, output, expected, context):
        received_arguments = repr([input, output, expected, context])
        for argument in input, output, expected, context:
            argument.append("scorer")
        return Score(1, received_arguments)

    scorers = [scorer(mutate_arguments, id=scorer_id) for scorer_id in "ab"]
    bindings = [Binding(declaration, expected=["e"], context=["c"]) for declaration in scorers]
    cases = [Case(f"c{index}", ["in"]) for index in range(200)]
    stored = run(Suite("s", cases, bindings, target=mutate_input))
    assert set(list_reasons(stored)) == {"[['in'], ['out'], ['e'], ['c']]"}


def test_binding_expected_applies_only_if_case_has_none():
    format_expected = scorer(lambda expected: Score(1, repr(expected)), id="shown")
    falsy_values = [None, False, 0, ""]
    cases = [Case(f"c{index}", index, value) for index, value in enumerate(falsy_values)]
    cases.append(Case("absent", 9))
    binding = Binding(format_expected, expected="bound")
    stored = run(Suite("s", cases, [binding], target=echo_input))
    assert list_reasons(stored) == [*map(repr, falsy_values), "'bound'"]


def test_missing_expected_is_inconclusive():
    stored = run(Suite("s", [Case("a", 1, output=1)], [matches_expected]))
    expected_reason = f"{matches_expected.label} needs expected, and this case has none"
    assert list_reasons(stored) == [expected_reason]
    assert stored.verdict.exit_code == 5


def test_scorer_failures_are_inconclusive():
    behaviors = [lambda: 1 / 0, lambda: math.nan, lambda: Inconclusive("unsure"), exit, bool]

    def call_behavior(input):
        return behaviors[input]()

    stored = run(Suite("s", make_cases(5), [call_behavior], target=echo_input))
    scores = [observation.score for observation in stored.observations()]
    assert scores == [None, None, None, None, 0]
    expected_causes = ["ZeroDivisionError", "nan", "unsure", "SystemExit"]
    for reason, cause in zip(list_reasons(stored), expected_causes, strict=False):
        assert cause in reason


def test_target_exception_fails_only_its_case():
    def fail_on_some_inputs(input):
        if input == 1:
            raise ValueError("no luck")
        if input == 2:
            raise InvalidSuiteError("ours", path="own.path")
        return {1} if input == 3 else input

    report = run(Suite("s", make_cases(5), [matches_expected], target=fail_on_some_inputs)).report()
    assert [(failure.code, failure.path) for failure in report.failed_cases] == [
        ("executor", "cases['c1']"),
        ("invalid_suite", "own.path"),
        ("executor", "cases['c3']"),
    ]
    line = fail_on_some_inputs.__code__.co_firstlineno + 2
    assert report.failed_cases[0].message == f"ValueError: no luck (at test_api.py:{line})"
    assert (report.counts.scores, report.verdict.exit_code) == (2, 5)


def test_keyboard_interrupt_in_target_stops_run():
    def raise_interrupt(input):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as error_info:
        run(Suite("s", make_cases(3), [matches_expected], target=raise_interrupt))
    assert error_info.value.run.stopped_by == "interrupted"
    assert error_info.value.run.report().counts.failed_cases == 0


def test_executor_sets_step_key_latency_and_target():
    targets = [target(lambda input: input, id="twin") for _ in range(2)]
    executor = Executor(
        lambda case: Execution(case.expected, f"step-{case.name}", 12.5, targets[case.input])
    )
    format_latency = scorer(lambda latency_ms: Score(1, str(latency_ms)), id="slow")
    bindings = [Binding(matches_expected, targets[0]), Binding(format_latency, targets[1])]
    stored = run(Suite("s", make_cases(2), bindings, target=executor))
    get_fields = attrgetter("case", "scorer_name", "step_key", "reason")
    assert list(map(get_fields, stored.observations())) == [
        ("c0", "same", "step-c0", None),
        ("c1", "slow", "step-c1", "12.5"),
    ]


def test_execution_by_target_outside_suite_matches_no_binding():
    outside_target = echo_input.replace()
    executor = Executor(lambda case: Execution(case.expected, target=outside_target))
    bindings = [
        Binding(matches_expected, executor),
        Binding(matches_expected, echo_input),
        matches_expected.replace(id="any", name="any"),
    ]
    stored = run(Suite("s", make_cases(2), bindings, target=executor))
    assert [observation.scorer_name for observation in stored.observations()] == ["any", "any"]


@pytest.mark.parametrize(
    ("error", "expected_code"),
    [
        (StopRun("max_cost_usd is spent"), "run_stopped"),
        (StopRun("it was interrupted"), "run_stopped"),
        (StopRun("no credit", stop_code=StopCode.BUDGET_EXHAUSTED), "budget_exhausted"),
    ],
)
def test_stop_code_is_independent_of_message(error, expected_code):
    def stop_run(output):
        raise error

    stored = run(Suite("s", make_cases(2), [stop_run], target=echo_input))
    assert (stored.stopped_by, stored.state.stop_reason) == (expected_code, error.message)


def test_resume_rejects_options_of_new_run():
    suite = Suite("s", make_cases(1), [matches_expected], target=echo_input)
    with pytest.raises(TypeError, match="unknown option 'baseline'"):
        resume(run(suite), suite, baseline=None)


def test_noop_executor_fails_every_case():
    suite = Suite("s", make_cases(3), [matches_expected], target=Executor.noop())
    assert run(suite).report().counts.failed_cases == 3


def test_binding_matches_target_by_identity_and_is_reported_idle():
    binding = Binding(matches_expected, echo_input.replace())
    report = run(Suite("s", make_cases(2), [binding], target=echo_input)).report()
    assert (report.counts.scores, len(report.idle_bindings), report.verdict.exit_code) == (0, 1, 5)


def test_variants_have_separate_results():
    variants = {"good": echo_input, "bad": target(lambda input: -1, id="bad")}
    stored = run(Suite("s", make_cases(3), [matches_expected], target=variants))
    means = {variant: stored.report(variant).scorers[0].mean for variant in stored.variants}
    assert means == {"good": 1, "bad": 0}
    with pytest.raises(EvalError, match="Name one"):
        stored.report()


def test_sampling_selects_jobs():
    sample = Sample(0.3, seed=7, by="case")
    bindings = [
        Binding(matches_expected, sampling=sample),
        Binding(matches_expected.replace(id="off"), sampling="none"),
    ]
    stored = run(Suite("s", make_cases(300), bindings, target=echo_input))
    names = [f"c{index}" for index in range(300)]
    sampled_names = [name for name in names if sample.includes_job(matches_expected.key, name, "")]
    assert [observation.case for observation in stored.observations()] == sampled_names
    assert stored.verdict.status == "passed"


@pytest.mark.parametrize("is_async", [False, True])
def test_target_concurrency_reaches_and_never_exceeds_limit(is_async):
    running_inputs, limit_reached = [], threading.Event()

    def iter_call_steps(input):
        """Yield None while the call must wait, and then the peak concurrency that it observed."""
        running_inputs.append(input)
        peak_count, deadline = len(running_inputs), time.monotonic() + 20
        while input < 5 and len(running_inputs) < 5 and time.monotonic() < deadline:
            if limit_reached.is_set():
                break
            yield
        limit_reached.set()
        yield
        peak_count = max(peak_count, len(running_inputs))
        running_inputs.remove(input)
        yield peak_count

    def measure_concurrency(input):
        for peak_count in iter_call_steps(input):
            time.sleep(0 if peak_count else 0.002)
        return peak_count

    async def measure_concurrency_async(input):
        for peak_count in iter_call_steps(input):
            await asyncio.sleep(0 if peak_count else 0.002)
        return peak_count

    function = measure_concurrency_async if is_async else measure_concurrency
    suite = Suite("s", make_cases(40), [matches_expected], target=function, concurrency=5)
    assert max(output for _, _, output in run(suite).outputs()) == 5


@pytest.mark.parametrize("is_async", [False, True])
def test_batch_scorer_receives_lists_and_error_fails_one_case(is_async):
    def report_group_size(input):
        if 7 in input:
            raise ValueError("seven")
        return [Score(1, str(len(input)))] * len(input)

    async def report_group_size_async(input):
        return report_group_size(input)

    cases = [Case(f"c{index}", index, output="") for index in range(64)]
    batch_scorer = scorer(report_group_size_async if is_async else report_group_size, batch=8)
    observations = list(run(Suite("s", cases, [batch_scorer])).observations())
    inconclusive = [observation for observation in observations if observation.score is None]
    assert [observation.case for observation in inconclusive] == ["c7"]
    assert {observation.reason for observation in observations[8:]} == {"8"}


def test_results_are_identical_across_concurrency_and_transports(tmp_path):
    async def grade_output(output):
        await asyncio.sleep(output % 3 / 1000)
        return Score(output % 7 / 7, f"about {output}")

    def collect_results(store_name, concurrency, **options):
        cases, scorers = make_cases(2500), [matches_expected, grade_output]
        suite = Suite("s", cases, scorers, target=echo_input, concurrency=concurrency, trials=2)
        stored = run(suite, run_id="r", at=FIXED_TIMESTAMP, store=tmp_path / store_name, **options)
        return (
            json_report(stored.report()),
            list(stored.observations()),
            Baseline.from_run(stored).dumps(),
        )

    single_process = collect_results("a", 1, processes=1)
    assert single_process == collect_results("b", 64) == collect_results("c", 7, workers=2)


def test_run_and_run_async_work_inside_event_loop():
    async def echo_input_async(input):
        return input

    async def run_both_forms():
        suite = Suite("s", make_cases(3), [matches_expected], target=echo_input_async)
        return run(suite), await run_async(suite)

    runs = asyncio.run(run_both_forms())
    assert [stored.report().counts.scores for stored in runs] == [3, 3]


def test_cancelled_run_async_stores_stopped_run(call_log):
    def block_call(input):
        call_log.record_call(input)
        time.sleep(60)

    async def start_and_cancel_run():
        suite = Suite("s", make_cases(3), [matches_expected], target=block_call)
        task = asyncio.create_task(run_async(suite))
        while not call_log.drain_calls():
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(start_and_cancel_run())
    assert Store().open().stopped_by == "cancelled"


def test_duplicate_run_id_is_rejected_and_original_is_unchanged():
    run(Suite("first", make_cases(1), [matches_expected], target=echo_input), run_id="../r 1")
    with pytest.raises(EvalError, match="already exists"):
        run(Suite("second", make_cases(2), [matches_expected], target=echo_input), run_id="../r 1")
    assert (Store().list_run_ids(), Store().open("../r 1").suite) == (["../r 1"], "first")


def test_suite_without_target_or_outputs_stores_no_run():
    with pytest.raises(InvalidSuiteError, match="no case has a recorded output"):
        run(Suite("s", make_cases(2), [matches_expected]))
    assert list(Store().runs_directory.iterdir()) == []


def test_missing_recorded_output_is_failed_case():
    cases = [Case("a", 1, 1, output=1), Case("b", 1, 1)]
    report = run(Suite("s", cases, [matches_expected], trials=2)).report()
    failures = [(failure.case, failure.trial) for failure in report.failed_cases]
    assert failures == [("b", 0), ("b", 1)]
    assert report.counts.scores == 2


def test_sync_scorer_reaches_declared_concurrency():
    barrier = threading.Barrier(12, timeout=30)
    barrier_scorer = scorer(lambda input: barrier.wait() >= 0, id="meeting", concurrency=12)
    cases = [Case(f"c{index}", index, output="") for index in range(12)]
    assert run(Suite("s", cases, [barrier_scorer]), processes=1).report().counts.scores == 12
