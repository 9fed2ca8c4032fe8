import pytest

from evals_core.errors import InvalidSuiteError
from evals_orchestrator import run
from evals_orchestrator.agent_tasks.drift import ConfigDriftError
from tests.support.agent_tasks import FIX_COMMAND, make_report_command


def test_task_without_check_is_refused_unless_graded(write_suite, make_task):
    task = make_task("a", FIX_COMMAND) | {"verify": {}}
    scorers = {"fixed": {"use": "contains", "expected": "right"}}
    for keys in {}, {"scorers": scorers}:
        with pytest.raises(InvalidSuiteError, match=r"tasks\[0\].verify: has no check"):
            run(write_suite(task, **keys))
    gate = {"scorers": {"fixed": {"min": 1}}}
    assert run(write_suite(task, scorers=scorers, gate=gate)).verdict.exit_code == 0


@pytest.mark.parametrize(
    ("gate", "exit_code"),
    [
        ({"scorers": {"result.pass": {"min_coverage": 0.5}}}, 1),
        ({"scorers": {"result.pass": {}}, "slices": ["tags"], "min_coverage": 0.5}, 1),
        ({"mean": None}, 1),
        ({"scorers": {"result.pass": {"per_case": {"a": 0}}}}, 0),
        ({"scorers": {"result.pass": {"mean": 0}}}, 0),
    ],
)
def test_only_score_threshold_replaces_default_minimum(write_suite, make_task, gate, exit_code):
    assert run(write_suite(make_task("a", "true"), gate=gate)).verdict.exit_code == exit_code


def test_only_scorer_of_redacted_part_is_inconclusive(write_suite, make_task):
    task = make_task("a", FIX_COMMAND, "echo right $AGENT_TOKEN", env={"AGENT_TOKEN": "t0ken-4567"})
    scorers = {
        part: {"use": "contains", "expected": "right", "grades": part}
        for part in ("patch", "transcript", "both")
    }
    observations = run(write_suite(task, scorers=scorers)).observations()
    scores = {observation.scorer_name: observation.score for observation in observations}
    assert scores == {"result.pass": 1, "patch": 1, "transcript": None, "both": None}


def test_weakened_check_is_not_compared_with_baseline_file(cli, write_suite, make_task):
    path = write_suite(make_task("a", FIX_COMMAND), baseline="baseline.json")
    run(path, update=True)
    assert run(path).verdict.exit_code == 0
    write_suite(make_task("a", FIX_COMMAND, verify={"measure": ["true"]}), baseline="baseline.json")
    with pytest.raises(ConfigDriftError, match="policy: "):
        run(path)
    assert "undeclared" in run(path, allow_config_drift=True).render()
    assert "policy: " in cli("gate", "latest", "--baseline", "baseline.json", exit_code=2).stderr


@pytest.mark.parametrize("changed_file", ["agent.sh", "prompt.txt"])
def test_resume_refuses_changed_agent(cli, write_suite, make_task, changed_file):
    usage_command = make_report_command("usage", cost=1)
    cli.write_file("agent.sh", f"{usage_command}\n")
    cli.write_file("prompt.txt", "Fix it.\n")
    agent = {"id": "a", "commands": ['sh "$EVALFLEET_SUITE_DIR/agent.sh"'], "files": ["prompt.txt"]}
    tasks = [make_task(name, verify={"measure": ["true"]}) for name in "ab"]
    cli("run", write_suite(*tasks, matrix={"targets": [agent], "max_cost_usd": 0.5}), exit_code=5)
    cli.write_file(changed_file, "echo changed\n")
    assert changed_file in cli("resume", "latest", "--max-cost-usd", "9", exit_code=2).stderr


def test_builtin_grader_receives_reasoning_tags_as_text(write_suite, make_task):
    task = make_task("a", FIX_COMMAND, "echo '<think>needle</think>'")
    grader = {"use": "contains", "expected": "needle", "grades": "transcript"}
    scorers = {"whole": grader, "answer": grader | {"with": {"reasoning": "remove"}}}
    observations = run(write_suite(task, scorers=scorers)).observations()
    assert [observation.score for observation in observations] == [1, 1, 0]


def test_weakened_grader_file_is_not_compared_with_baseline(cli, write_suite, make_task):
    task = make_task("a", FIX_COMMAND, verify={"commands": ["sh grade.sh"]})
    grader_path = cli.directory / task["workspace"]["path"] / "grade.sh"
    grader_path.write_text("test -d .\n")
    path = write_suite(task, baseline="baseline.json")
    run(path, update=True)
    assert run(path).verdict.status == "passed"
    grader_path.write_text("exit 0\n")
    verdict = run(path).verdict
    assert (verdict.status, "verify_files: " in verdict.reasons[0]) == ("inconclusive", True)
