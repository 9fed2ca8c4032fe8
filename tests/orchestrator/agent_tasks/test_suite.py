import pytest

from evals_core.errors import InputError
from evals_orchestrator import load_suite
from tests.support.agent_tasks import FIX_COMMAND, make_behavior_rule

TOKEN_THRESHOLD = {"metric": "tokens.total", "op": "gt", "value": 9}


def get_errors_by_path(path):
    with pytest.raises(InputError) as raised:
        load_suite(path)
    return {error.path: error.message for error in (raised.value, *raised.value.others)}


def test_schema_errors_are_all_reported_with_paths(write_suite, make_task):
    verify = {"protected_files": ["../x"], "asertions": []}
    tasks = make_task("a", FIX_COMMAND, verify=verify, timeout=0), make_task("a", FIX_COMMAND)
    errors = get_errors_by_path(write_suite(*tasks, thresholds={"fail": [{"op": "gt"}]}))
    assert set(errors) == {
        "tasks[0].timeout",
        "tasks[0].verify.protected_files[0]",
        "tasks[0].verify.asertions",
        "tasks[1].id",
        "thresholds.fail[0].metric",
        "thresholds.fail[0].value",
    }
    assert '"assertions"' in errors["tasks[0].verify.asertions"]


def test_conflicting_and_unresolved_settings_are_all_reported(write_suite, make_task):
    path = write_suite(
        make_task("a", workspace={"path": "gone"}),
        trials=2,
        max_cost_usd=1,
        matrix={"repeats": 3, "max_cost_usd": 2, "targets": [{"id": "x"}]},
        scorers={"result.pass": "exact", "other": "exat"},
        gate={"scorers": {"behavior.delegation": {"min": 1}}},
    )
    assert set(get_errors_by_path(path)) == {
        "matrix.repeats",
        "matrix.max_cost_usd",
        "tasks[0].runner.commands",
        "tasks[0].workspace.path",
        "scorers.result.pass",
        "scorers.other.use",
        "gate.scorers.behavior.delegation",
    }


def test_loading_executes_no_command(write_suite, make_task, tmp_path):
    touch_command = f"touch {tmp_path}/ran"
    load_suite(write_suite(make_task("a", touch_command, workspace={"setup": [touch_command]})))
    assert not (tmp_path / "ran").exists()


def test_thresholds_load_from_separate_file(cli, write_suite, make_task):
    path = write_suite(make_task("a", FIX_COMMAND), thresholds="limits.yaml")
    for content in {"fail": [TOKEN_THRESHOLD]}, {"thresholds": {"fail": [TOKEN_THRESHOLD]}}:
        cli.write_file("limits.yaml", content)
        task_metadata = load_suite(path).settings.suite_metadata["tasks"]
        assert task_metadata["thresholds"]["fail"] == [TOKEN_THRESHOLD]
    cli.write_file("limits.yaml", {"fial": [TOKEN_THRESHOLD]})
    with pytest.raises(InputError, match=r"limits\.yaml: must contain only the lists"):
        load_suite(path)


@pytest.mark.parametrize(
    ("gate", "expected_minimums"),
    [
        ({}, {"result.pass": 1, "behavior.tool_choice": 1}),
        ({"slices": ["tags"]}, {"result.pass": 1, "behavior.tool_choice": 1}),
        (
            {"scorers": {"result.pass": {"mean": 0.5}}},
            {"result.pass": None, "behavior.tool_choice": 1},
        ),
        ({"mean": 0.5}, {}),
    ],
)
def test_default_gate_applies_unless_overridden(write_suite, make_task, gate, expected_minimums):
    rules = {"expected_behavior": [make_behavior_rule("tool", "tools.failed", "eq", 0)]}
    suite = load_suite(write_suite(make_task("a", FIX_COMMAND, behavioral=rules), gate=gate))
    minimums = {name: thresholds.min for name, thresholds in suite.gate.scorers.items()}
    assert minimums == expected_minimums
