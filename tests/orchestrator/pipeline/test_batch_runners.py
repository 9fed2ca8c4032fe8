"""Scoring through a user's `BatchRunner`."""

import math
from dataclasses import replace

import pytest

from evals_core import BatchRunner, Case, EvalError, Suite, scorer
from evals_orchestrator import run


@scorer
def halve_output(output):
    return output / 2


def make_suite(**options):
    cases = [Case(f"c{index}", index, output=index) for index in range(3)]
    return Suite("s", cases, [halve_output], **options)


def score_jobs(jobs):
    return [job.result(job.scorer(**job.fields)) for job in jobs]


def list_scores(stored):
    return [observation.score for observation in stored.observations()]


def list_reasons(stored):
    return [observation.reason for observation in stored.observations()]


def test_correlated_runner_accepts_results_in_any_order():
    async def score_jobs_reversed(jobs):
        return score_jobs(jobs)[::-1]

    for function in score_jobs, score_jobs_reversed:
        assert list_scores(run(make_suite(), runner=BatchRunner(function))) == [0, 0.5, 1]


def test_runner_receives_complete_job_identities():
    received_jobs = []
    runner = BatchRunner(lambda jobs: received_jobs.extend(jobs) or score_jobs(jobs))
    stored = run(make_suite(trials=2), run_id="r", runner=runner)
    step_key = next(stored.observations()).step_key
    assert received_jobs[0].identity == ("s", "r", "default/0", "c0", step_key, halve_output.key, 0)
    assert sorted(job.identity.job_index for job in received_jobs) == list(range(6))


def test_runner_option_overrides_suite_runner():
    suite = make_suite(runner=BatchRunner.noop())
    assert {reason[:18] for reason in list_reasons(run(suite))} == {"scorer_unavailable"}
    assert list_scores(run(suite, runner=BatchRunner(score_jobs))) == [0, 0.5, 1]


def test_runner_exception_makes_jobs_inconclusive():
    stored = run(make_suite(), runner=BatchRunner(lambda jobs: 1 / 0))
    expected_reason = "the batch runner raised ZeroDivisionError: division by zero"
    assert set(list_reasons(stored)) == {expected_reason}


def test_invalid_score_fails_only_its_observation():
    values = [1, math.nan, 1]
    runner = BatchRunner(lambda jobs: [job.result(values[job.fields["output"]]) for job in jobs])
    assert list_scores(run(make_suite(), runner=runner)) == [1, None, 1]


@pytest.mark.parametrize(
    ("protocol", "corrupt_results"),
    [
        ("correlated", lambda results: [*results, results[0]]),
        ("correlated", lambda results: results[1:]),
        ("correlated", lambda results: [replace(result, step_key="x") for result in results]),
        ("correlated", lambda results: [replace(result, identity=None) for result in results]),
        ("positional", lambda results: results[::-1]),
        ("positional", lambda results: results[1:]),
        ("positional", lambda results: [replace(result, scorer_key="x") for result in results]),
    ],
)
def test_protocol_violation_discards_whole_reply(protocol, corrupt_results):
    runner = BatchRunner(lambda jobs: corrupt_results(score_jobs(jobs)), protocol)
    with pytest.raises(EvalError) as error_info:
        run(make_suite(), runner=runner)
    assert error_info.value.code == "scorer_protocol"
    assert (list_scores(error_info.value.run), error_info.value.run.verdict.exit_code) == ([], 5)


def test_ambiguous_positional_jobs_are_rejected_before_call():
    suite = Suite("s", [Case(name, 1, output=1) for name in "ab"], [halve_output])
    received_jobs = []
    with pytest.raises(EvalError) as error_info:
        run(suite, runner=BatchRunner(received_jobs.extend, "positional"))
    assert (error_info.value.code, received_jobs) == ("ambiguous_score_job", [])
