"""Resuming a stopped run, and rescoring a finished one."""

import pytest

from evals_core import (
    Binding,
    Case,
    EvalError,
    StopRun,
    Suite,
    json_report,
    scorer,
    target,
)
from evals_orchestrator import rescore, resume, run
from tests.support.processes import FIXED_TIMESTAMP


@pytest.fixture
def outage_marker(tmp_path):
    path = tmp_path / "outage"
    path.touch()
    return path


def make_suite(call_log, inject_failure=lambda caller, input: None, case_count=20, **options):
    @target(id="double", name="double")
    def double_input(input):
        inject_failure("target", input)
        call_log.record_call(f"target:{input}")
        return 2 * input

    @scorer(id="even", name="even")
    def is_multiple_of_four(input, output):
        inject_failure("scorer", input)
        call_log.record_call(f"scorer:{input}")
        return output % 4 == 0

    cases = [Case(f"c{index}", index) for index in range(case_count)]
    return Suite("s", cases, [is_multiple_of_four], target=double_input, **options)


def test_resume_skips_stored_results_and_gives_same_report(call_log, outage_marker, tmp_path):
    def inject_failure(caller, input):
        if (caller, input) == ("scorer", 11) and outage_marker.exists():
            raise StopRun("the quota is spent")

    suite = make_suite(call_log, inject_failure)
    stopped = run(suite, run_id="r", at=FIXED_TIMESTAMP)
    assert (stopped.stopped_by, stopped.state.stop_reason) == ("run_stopped", "the quota is spent")
    assert stopped.verdict.exit_code == 5
    outage_marker.unlink()
    resumed = resume("r", suite)
    calls = call_log.drain_calls()
    assert len(calls) == len(set(calls)) == 40
    uninterrupted = run(suite, run_id="r", at=FIXED_TIMESTAMP, store=tmp_path / "clean")
    assert json_report(resumed.report()) == json_report(uninterrupted.report())
    call_log.drain_calls()
    assert resume(resumed, suite).state.status == "finished"
    assert call_log.drain_calls() == []


def test_retry_errors_repeats_only_failed_jobs(call_log, outage_marker):
    def inject_failure(caller, input):
        if outage_marker.exists() and (caller, input) in {
            ("target", 2),
            ("scorer", 5),
            ("scorer", 6),
        }:
            raise OSError("down")

    suite = make_suite(call_log, inject_failure)
    original = run(suite)
    outage_marker.unlink()
    call_log.drain_calls()
    assert resume(original, suite).verdict.exit_code == 5
    assert resume(original, suite, retry_errors=True).report().counts.scores == 20
    assert sorted(call_log.drain_calls()) == ["scorer:2", "scorer:5", "scorer:6", "target:2"]


@pytest.mark.parametrize(
    ("change_suite", "expected_message"),
    [
        (
            lambda suite, scorer: suite.replace(bindings=[scorer.replace(version="2")]),
            "version 1 to 2",
        ),
        (
            lambda suite, scorer: suite.replace(bindings=[Binding(scorer, context=1)]),
            "another expected, context",
        ),
        (lambda suite, scorer: suite.replace(bindings=[scorer, scorer]), "are now even, even"),
        (
            lambda suite, scorer: suite.replace(target=suite.target["default"].replace(id="x")),
            "double .* another id",
        ),
    ],
)
def test_resume_rejects_changed_suite_and_names_change(call_log, change_suite, expected_message):
    suite = make_suite(call_log, case_count=1)
    with pytest.raises(EvalError, match=expected_message):
        resume(run(suite), change_suite(suite, suite.bindings[0].scorer))


def test_rescore_calls_no_target_and_repeats_outputs_for_trials(call_log):
    suite = make_suite(call_log, case_count=3, trials=2)
    original = run(suite)
    call_log.drain_calls()
    rescored = rescore(original, suite, trials=4)
    expected_calls = [f"scorer:{index}" for index in range(3) for _ in range(4)]
    assert sorted(call_log.drain_calls()) == expected_calls
    assert (rescored.info.trial_count, rescored.info.outputs_per_case) == (4, 2)
    assert rescored.header.rescored_from == original.id != rescored.id
    assert rescore(rescored, suite, trials=1).report().counts.scores == 3


def test_rescore_rejects_run_with_unexecuted_cases(call_log):
    def inject_failure(caller, input):
        raise StopRun("no key")

    suite = make_suite(call_log, inject_failure)
    with pytest.raises(EvalError, match="cases left to execute"):
        rescore(run(suite), suite)
