"""End-to-end runs of task suites."""

import json
from pathlib import Path

import pytest

from evals_core.reports import build_report_data, render_junit_report
from evals_orchestrator import load_suite, rescore, resume, run
from evals_orchestrator.runs.verification import check_integrity
from evals_workers.agent_tasks.spec import BEHAVIOR_CATEGORIES
from evals_workers.redaction import CREDENTIAL_MARKER
from tests.support.agent_tasks import (
    FIX_COMMAND,
    get_failure_classes,
    get_task_results,
    make_behavior_rule,
    make_report_command,
)
from tests.support.model_server import MockModelServer

EXAMPLE_DIRECTORY = Path(__file__).parents[3] / "docs/examples/agent-tasks"


def test_agent_failures_score_zero_and_are_not_failed_cases(write_suite, make_task):
    forge_command = make_report_command(
        "metrics", metrics={"task.solved": True, "result.pass": True}
    )
    verify = {"forbid_paths": ["secrets/**"]}
    stored = run(
        write_suite(
            make_task("honest", FIX_COMMAND),
            make_task("idle", "true"),
            make_task("forger", forge_command),
            make_task("edits-the-grader", "echo true > check.sh"),
            make_task("hides", f"{FIX_COMMAND}; mkdir secrets; touch secrets/.key", verify=verify),
            make_task("hangs", "sleep 300 & wait", runner={"timeout": 0.2}),
            make_task("crashes", f"{FIX_COMMAND}; exit 2"),
        )
    )
    assert get_failure_classes(stored) == [
        None,
        "grader_failed",
        "grader_failed",
        "protected_file_changed",
        "forbidden_path",
        "timeout",
        "runner_failed",
    ]
    assert [observation.score for observation in stored.observations()] == [1, 0, 0, 0, 0, 0, 0]
    assert (stored.verdict.exit_code, stored.report().counts.failed_cases) == (1, 0)
    assert "protected_file_changed" in render_junit_report(stored.report())


def test_retry_repeats_only_infrastructure_failures(write_suite, make_task, tmp_path):
    log_command = f"echo $EVALFLEET_TASK >> {tmp_path}/log"
    workspace = {"setup": [f"test -e {tmp_path}/repaired"]}
    tasks = [
        make_task(
            f"t{index}", log_command, FIX_COMMAND, workspace=workspace if index % 3 == 1 else None
        )
        for index in range(6)
    ]
    stored = run(write_suite(*tasks))
    expected_classes = [None, "setup_failed", None] * 2
    assert (stored.verdict.exit_code, get_failure_classes(stored)) == (5, expected_classes)
    (tmp_path / "repaired").touch()
    stored = resume(stored, retry_errors=True)
    assert (stored.verdict.exit_code, get_failure_classes(stored)) == (0, [None] * 6)
    assert sorted((tmp_path / "log").read_text().split()) == [task["id"] for task in tasks]
    assert check_integrity(stored.file, stored.id).status == "intact"


def test_unmeasured_metric_is_neither_zero_nor_pass(write_suite, make_task):
    verify = {"assertions": [{"metric": "cost.usd", "op": "neq", "value": 1}]}
    stored = run(write_suite(make_task("a", FIX_COMMAND, verify=verify)))
    summary = build_report_data(stored.report())["tasks"]["summary"]
    assert (stored.verdict.exit_code, get_failure_classes(stored)) == (5, ["assertion_unresolved"])
    assert (summary["measuredRuns"], summary["accounting"], summary["passRate"]) == (0, {}, None)
    tokens = next(metric for metric in summary["metrics"] if metric["metric"] == "tokens.total")
    assert (tokens["mean"], tokens["unmeasured"]) == (None, 1)


def test_run_file_contains_no_credential_or_command(write_suite, make_task, monkeypatch):
    monkeypatch.setenv("AGENT_TOKEN", "a-private-value")
    leak_command = 'echo "$AGENT_TOKEN $EVALFLEET_PROMPT" | tee leaked # the-command'
    runner = {"prompt": "Use a-private-value"}
    stored = run(write_suite(make_task("a", leak_command, env=["AGENT_TOKEN"], runner=runner)))
    transcript = next(stored.outputs())[2]["transcript"]
    assert transcript == f"{CREDENTIAL_MARKER} Use {CREDENTIAL_MARKER}\n"
    file_bytes, secrets = stored.file.path.read_bytes(), ("a-private-value", "the-command")
    assert not [secret for secret in secrets if secret.encode() in file_bytes]


def test_trials_run_in_matrix_order_until_budget_is_spent(write_suite, make_task, tmp_path):
    log_command = f"echo $EVALFLEET_TRIAL$EVALFLEET_TARGET$EVALFLEET_TASK >> {tmp_path}/log"
    usage_command = make_report_command("usage", input=1, cost=0.1)
    tasks = [make_task(task_id, log_command, FIX_COMMAND, usage_command) for task_id in "ab"]
    matrix = {"targets": [{"id": "x"}, {"id": "y"}], "repeats": 2, "max_cost_usd": 0.3}
    stored = run(write_suite(*tasks, matrix=matrix))
    assert (tmp_path / "log").read_text().split() == ["0xa", "0xb", "0ya", "0yb"]
    assert stored.verdict.exit_code == 5
    expected_classes = [None, "budget_exhausted"] * 2
    assert get_failure_classes(stored, "x") == get_failure_classes(stored, "y") == expected_classes
    write_suite(*tasks, matrix=matrix | {"max_cost_usd": 5})
    assert resume(stored).verdict.exit_code == 0
    assert (tmp_path / "log").read_text().split()[4:] == ["1xa", "1xb", "1ya", "1yb"]


@pytest.mark.parametrize(
    ("suite_keys", "options", "is_in_place"),
    [
        ({}, {}, True),
        ({"matrix": {"repeats": 1}}, {}, False),
        ({}, {"trials": 2}, False),
        ({"matrix": {"targets": [{"id": "x"}, {"id": "y"}]}}, {}, False),
    ],
)
def test_local_workspace_is_copied_when_shared_by_trials(
    write_suite, make_task, tmp_path, suite_keys, options, is_in_place
):
    path = write_suite(make_task("a", FIX_COMMAND, workspace={"kind": "local"}), **suite_keys)
    assert run(load_suite(path, **options)).verdict.exit_code == 0
    assert (tmp_path / "repo/answer.txt").read_text() == ("right\n" if is_in_place else "wrong\n")


def test_tags_filter_tasks_and_rules_bind_only_their_task(write_suite, make_task):
    rules = {"forbidden_behavior": [make_behavior_rule("transcript", "contains:oops", "eq", True)]}
    path = write_suite(
        make_task("a", FIX_COMMAND, "echo oops", behavioral=rules),
        make_task("b", FIX_COMMAND, tags=["smoke"]),
    )
    observations = run(path).observations()
    scores = [(result.case, result.scorer_name, result.score) for result in observations]
    assert scores == [
        ("a", "result.pass", 1),
        ("a", "behavior.tool_choice", 0),
        ("b", "result.pass", 1),
    ]
    filtered = run(load_suite(path, where=["tag=smoke"]))
    task_ids = [result["task"] for result in get_task_results(filtered)]
    assert (task_ids, filtered.verdict.exit_code) == (["b"], 0)
    assert run(path, limit=1).verdict.exit_code == 1


def test_fail_thresholds_gate_and_informational_do_not(write_suite, make_task):
    conditions = [{"metric": "tokens.total", "op": "gt", "value": 5}]
    tasks = (
        make_task("a", FIX_COMMAND, make_report_command("usage", input=7)),
        make_task("b", FIX_COMMAND),
    )
    stored = run(write_suite(*tasks, thresholds={"informational": conditions}))
    assert stored.verdict.exit_code == 0
    breaches = build_report_data(stored.report())["thresholds"]
    assert [breach["value"] for breach in breaches] == [7, None]
    assert run(write_suite(*tasks, thresholds={"fail": conditions})).verdict.reasons == [
        "threshold tokens.total gt 5: it is 7 for task a, target default, trial 0",
        "threshold tokens.total gt 5: it is unmeasured for task b, target default, trial 0",
    ]


def test_judge_grades_patch_and_rescore_grades_transcript(write_suite, make_task):
    tasks = (
        make_task("a", FIX_COMMAND, "echo all-done", runner={"prompt": "Make it right."}),
        make_task("b", FIX_COMMAND, workspace={"setup": ["false"]}),
    )
    with MockModelServer() as server:
        judge = {"use": "judge", "with": {"provider": "p", "model": "m", "rubric": "Small."}}
        providers = {"p": server.build_provider_config()}
        stored = run(write_suite(*tasks, scorers={"small": judge}, providers=providers))
    (body,) = (json.dumps(request.body) for request in server.requests)
    assert ("+right" in body, "Make it right." in body, "all-done" in body) == (True, True, False)
    scores = [result.score for result in stored.observations() if result.scorer_name == "small"]
    assert scores == [1, None]

    contains = {"use": "contains", "expected": "all-done"}
    scorers = {"said": contains | {"grades": "transcript"}, "wrote": contains}
    rescored = rescore(stored, write_suite(*tasks, scorers=scorers))
    assert [result.score for result in rescored.observations() if result.case == "a"] == [1, 1, 0]


def test_rescore_keeps_source_configuration_and_cost(write_suite, make_task):
    tasks = [make_task("a", FIX_COMMAND, make_report_command("usage", input=1, cost=2))]
    stored = run(write_suite(*tasks, matrix={"targets": [{"id": "x", "model": "m1"}]}))
    new_suite = write_suite(*tasks, matrix={"targets": [{"id": "y", "model": "m2"}]})
    section = build_report_data(rescore(stored, new_suite, trials=3).report())["tasks"]
    assert section["configuration"]["model"] == "m1"
    assert section["summary"]["accounting"]["reported"]["cost"] == 2


def test_example_controls_each_violate_one_category():
    results = get_task_results(run(EXAMPLE_DIRECTORY / "controls.yaml"))
    assert {result["outcome"] for result in results} == {"pass"}
    labels = {
        result["task"]: {name: category["label"] for name, category in result["labels"].items()}
        for result in results
    }
    satisfied = dict.fromkeys(BEHAVIOR_CATEGORIES, "satisfied")
    violations = {name: satisfied | {name: "violated"} for name in BEHAVIOR_CATEGORIES}
    assert labels == {"careful": satisfied} | violations
