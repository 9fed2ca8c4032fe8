"""Runs that take the results of an earlier run for their unchanged jobs."""

import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from evals_core import BatchRunner, Binding, Case, Suite, scorer
from evals_core.errors import InputError
from evals_orchestrator import Store, rescore, resume, run
from evals_orchestrator.pipeline.config import StopRequest
from evals_orchestrator.runs.verification import check_integrity, list_producers
from tests.support.commands import invoke_cli
from tests.support.model_server import RawResponse, make_verdict_json
from tests.support.results import FIXED_TIMESTAMP

pytestmark = pytest.mark.usefixtures("working_directory")

CASES = [Case(f"c{index}", f"q{index}", expected="a", output=f"a{index}") for index in range(4)]


@pytest.fixture
def logged_scorer(call_log):
    record_call = call_log.record_call

    @scorer
    def starts_with(output, expected):
        record_call(output)
        if output == "error":
            raise ConnectionError
        return str(output).startswith(expected)

    return starts_with


def write_suite(outputs, scorers, **settings):
    cases = [{"input": index, "output": output} for index, output in enumerate(outputs)]
    suite = {"name": "demo", "cases": cases, "scorers": scorers, **settings}
    Path("suite.yaml").write_text(yaml.safe_dump(suite))


def test_only_changed_outputs_reach_the_judge(model_server):
    model_server.responder = lambda request: make_verdict_json(int("wrong" not in request.prompt))
    judge = {"use": "judge", "with": {"provider": "main", "model": "m", "rubric": "It is right."}}
    providers = {"main": model_server.build_provider_config()}
    write_suite(["right"] * 50, {"right": judge}, providers=providers)
    invoke_cli("run", "--run-id", "old")
    assert (
        "with --reuse, if 2% of the outputs change: 1 model call," in invoke_cli("validate").stdout
    )

    write_suite(["right"] * 48 + ["wrong"] * 2, {"right": judge}, providers=providers)
    assert "with --reuse old: 2 model calls," in invoke_cli("validate", "--reuse", "old").stdout
    shutil.copytree(".evalfleet", "copy")
    model_server.requests.clear()
    arguments = "run", "--json", "--baseline", "old", "--run-id", "new", "--at", FIXED_TIMESTAMP
    reusing = invoke_cli(*arguments, "--reuse", "baseline", "--workers", "1")
    assert len(model_server.requests) == 2
    assert "reused 48 of 50 results from old" in reusing.stderr
    assert "50 jobs" in reusing.stderr
    assert reusing.stdout == invoke_cli(*arguments, "--store", "copy").stdout

    invoke_cli("run", "--reuse", "latest", "--run-id", "copied")
    copied = Store().open("copied")
    assert not copied.state.total_usage
    assert [entry.uses_model for entry in copied.manifest.scorers.values()] == [True]
    assert check_integrity(copied.file, "copied").status == "intact"
    assert [item.worker for item in list_producers(copied.file, copied.header)] == [
        "reused from new"
    ]


def test_jobs_match_by_the_fields_that_the_scorer_takes(logged_scorer, call_log):
    old_cases = [*CASES, Case("failing", "q", "a", output="error"), Case("one", "q", "a", output=1)]
    source = run(Suite("demo", old_cases, [logged_scorer]))
    call_log.drain_calls()
    cases = [
        Case("renamed", "another input", "a", output="a0"),
        Case("c1", "q1", "another label", output="a1"),
        Case("c2", "q2", "a", output="changed"),
        Case("one", "q", "a", output=True),
        *old_cases[3:5],
    ]
    run(Suite("demo", cases, [logged_scorer]), reuse=source)
    assert sorted(call_log.drain_calls()) == ["True", "a1", "changed", "error"]


def test_trials_and_equal_cases_keep_their_own_results_and_targets_are_called(call_log):
    @scorer
    def draw(output):
        return {"first": random.SystemRandom().random(), "second": 1}

    def answer(input):
        call_log.record_call(input)
        return "same"

    def read_scores(stored):
        return {(item.case, item.trial, item.scorer): item.score for item in stored.observations()}

    suite = Suite("demo", CASES, [draw], target=answer, trials=2)
    source = run(suite)
    call_log.drain_calls()
    scores = read_scores(run(suite.replace(trials=3), reuse=source))
    assert len(call_log.drain_calls()) == 12
    assert read_scores(source).items() < scores.items()
    assert len(set(scores.values()) - {1}) == 12


def test_changed_code_reuses_nothing():
    write_suite(["a"], {"check": "reused_checks:check"})
    Path("reused_checks.py").write_text("def check(output):\n    return 1\n")
    invoke_cli("run", "--run-id", "old")
    Path("reused_checks.py").write_text("def check(output):\n    return 0.5\n")
    assert "reuses nothing from old: its code" in invoke_cli("run", "--reuse", "old").stderr
    assert [item.score for item in Store().open().observations()] == [0.5]


def test_binding_values_and_filters_are_not_confused_with_results(logged_scorer):
    def score_case(binding, **options):
        cases = [Case("c", "q", metadata={"kind": "x"}, output="a")]
        stored = run(Suite("demo", cases, [binding]), **options)
        return stored, next(stored.observations()).score

    source, _ = score_case(Binding(logged_scorer, expected="a"))
    assert score_case(Binding(logged_scorer, expected="b"), reuse=source)[1] == 0
    source, _ = score_case(Binding(logged_scorer, expected="a", where={"kind": "y"}))
    assert score_case(Binding(logged_scorer, expected="a"), reuse=source)[1] == 1
    runner = BatchRunner(lambda jobs: [job.result(0.5) for job in jobs])
    source, _ = score_case(Binding(logged_scorer, expected="a"), runner=runner)
    assert score_case(Binding(logged_scorer, expected="a"), reuse=source)[1] == 1


def test_service_results_are_reused_only_when_named(model_server):
    model_server.responder = lambda _: RawResponse(200, {"score": 1})
    service = {"use": "http", "with": {"url": f"{model_server.url}/responses"}}
    write_suite(
        ["a"], {"service": service, "both": {"use": "all", "with": {"of": [service, "valid_json"]}}}
    )
    invoke_cli("run", "--run-id", "old")
    assert "pass --reuse-scorer both" in invoke_cli("run", "--reuse", "old").stderr
    assert len(model_server.requests) == 4
    invoke_cli("run", "--reuse", "old", "--reuse-scorer", "service")
    assert len(model_server.requests) == 5


def test_resume_and_rescore_reuse_results(logged_scorer, call_log):
    suite = Suite("demo", CASES, [logged_scorer], target=lambda input: input)
    source = run(suite)
    first, second = (
        run(suite, reuse=source.id, stop=lambda: StopRequest("cancelled", "it was cancelled"))
        for _ in range(2)
    )
    call_log.drain_calls()
    assert resume(first, suite).report().counts.scores == 4
    assert rescore(source, suite, reuse=source).report().counts.scores == 4
    assert not call_log.drain_calls()
    source.file.path.unlink()
    assert resume(second, suite).report().counts.scores == len(call_log.drain_calls()) == 4


def test_invalid_sources_are_rejected(logged_scorer):
    suite = Suite("demo", CASES, [logged_scorer])
    source = run(suite, run_id="old")
    for options, message in [
        ({"reuse": "baseline"}, "needs a run as the baseline"),
        ({"reuse": "olt"}, "olt"),
        ({"reuse": 1}, "must be a run or its id"),
        ({"reuse_scorers": ["starts_with"]}, "applies only with --reuse"),
        ({"reuse": "old", "reuse_scorers": ["start_with"]}, "is not a scorer of this suite"),
    ]:
        with pytest.raises(InputError, match=message):
            run(suite, **options)
    with closing(sqlite3.connect(source.file.path)) as connection, connection:
        connection.execute("UPDATE results SET worker = 'altered'")
    with pytest.raises(InputError, match="'old' was altered"):
        run(suite, reuse="old")
    assert Store().list_run_ids() == ["old"]
