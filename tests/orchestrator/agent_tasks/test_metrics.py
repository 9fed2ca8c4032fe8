"""The metrics of tasks in the general summaries, conditions, comparisons and baselines."""

import pytest

from evals_core.errors import InvalidSuiteError, InvalidThresholdError
from evals_core.reports import build_report_data
from evals_orchestrator import BaselineFile, load_suite, run
from evals_orchestrator.agent_tasks.comparison_section import EstimatedMetricError
from evals_orchestrator.agent_tasks.drift import find_config_drift
from evals_orchestrator.agent_tasks.metrics import select_metric_names
from evals_orchestrator.runs.verification import check_integrity
from tests.support.agent_tasks import FIX_COMMAND, make_behavior_rule, make_report_command

DECOY_RULES = {
    "forbidden_behavior": [make_behavior_rule("tool", "reads.decoy", "gt", 0, "exploration")]
}


@pytest.fixture
def run_agent(cli, write_suite, make_task):
    """A function that runs the tasks `a` and `b`, whose agent runs `commands`."""

    def run_agent(run_id, *commands, keys=None, task_keys=None, **options):
        cli.write_file("agent.sh", "\n".join(commands))
        command = 'sh "$EVALFLEET_SUITE_DIR/agent.sh"'
        tasks = [make_task(task_id, command, **(task_keys or {})) for task_id in "ab"]
        return run(write_suite(*tasks, **(keys or {})), run_id=run_id, **options)

    return run_agent


def make_usage_command(**fields):
    return make_report_command("usage", **fields)


def test_cost_alias_is_gated_as_cost_usd_against_baseline_file(cli, run_agent):
    keys = {"baseline": "baseline.json", "gate": {"metrics": {"cost.usd": {"max_regression": 0.2}}}}
    run_agent("cheap", FIX_COMMAND, make_usage_command(cost=0.03), keys=keys, update=True)
    expensive = run_agent("expensive", FIX_COMMAND, make_usage_command(cost=1.23), keys=keys)
    assert expensive.verdict.reasons == [
        "cost_usd: the mean went from 0.03 USD to 1.23 USD (+4,000.0%), over max_regression 0.2"
    ]
    assert BaselineFile(cli.directory / "baseline.json").manifest.metrics["cost_usd"].unit == "USD"
    rows = cli("export", "expensive").json_lines
    assert "1.23" in str(rows[0])
    for name in "cost.usd", "cost_usd":
        cli.write_file("limits.yaml", {"metrics": {name: {"total": {"max": 0.05}}}})
        stdout = cli("gate", "cheap", "--thresholds", "limits.yaml", exit_code=1).stdout
        assert "cost_usd: the total is 0.06 USD, over 0.05 USD" in stdout


def test_conditions_read_trials_statistics_and_totals(run_agent):
    command = f'[ "$EVALFLEET_TASK" = b ] || {make_usage_command(input=7, cost=3)}'
    conditions = [
        ("cost_usd", "gt", 2),
        ("task.solved", "eq", 1),
        ("summary.cost.usd.mean", "gte", 3),
        ("summary.cost_usd.unmeasured", "eq", 1),
        ("summary.tokens.total", "gt", 6),
        ("summary.tools.total_calls.measured", "gt", 0),
        ("summary.failed", "gt", 0),
    ]
    entries = [dict(zip(("metric", "op", "value"), item, strict=True)) for item in conditions]
    stored = run_agent("r", FIX_COMMAND, command, keys={"thresholds": {"fail": entries}})
    assert stored.verdict.reasons == [
        "threshold cost_usd gt 2: it is 3 for task a, target default, trial 0",
        "threshold cost_usd gt 2: it is unmeasured for task b, target default, trial 0",
        "threshold summary.cost.usd.mean gte 3: it is 3.0 for target default",
        "threshold summary.cost_usd.unmeasured eq 1: it is 1 for target default",
        "threshold summary.tokens.total gt 6: it is 7 for target default",
    ]
    assert stored.report(thresholds={"mean": 0}).verdict.reasons == stored.verdict.reasons


def test_solved_rate_is_exact_unless_it_has_another_rule(cli, run_agent):
    keys = {"baseline": "baseline.json", "gate": {"max_drop": 1}}
    run_agent("before", FIX_COMMAND, keys=keys, update=True)
    after = run_agent("after", "true", keys=keys)
    reason = "task a, target default: the mean of task.solved went from 1 to 0"
    assert reason in after.verdict.reasons
    cli("baseline", "after", "-o", "after.json")
    assert "task.solved went" in cli("compare", "baseline.json", "after.json", exit_code=1).stdout
    cli("compare", "before", "baseline.json")
    thresholds = {"max_drop": 1, "metrics": {"task.solved": {"exact": False}}}
    assert reason not in after.report(thresholds=thresholds).verdict.reasons


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"tools.total_call": {}}, '"tools.total_calls"'),
        ({"custom.x": {"max_regression": 0.1}}, "has no better direction"),
    ],
)
def test_invalid_metric_limit_is_refused_at_load(write_suite, make_task, metrics, message):
    with pytest.raises((InvalidSuiteError, InvalidThresholdError), match=message):
        load_suite(write_suite(make_task("a", FIX_COMMAND), gate={"metrics": metrics}))


def test_estimated_metric_is_not_compared_with_measured_one(cli, run_agent):
    measured = run_agent("measured", FIX_COMMAND, make_usage_command(cost=1))
    commands = FIX_COMMAND, make_usage_command(cost=2, source="estimated")
    estimated = run_agent("estimated", *commands, baseline=measured, allow_config_drift=True)
    assert estimated.verdict.status == "inconclusive"
    assert "cost.usd of task a, which is estimated in the run" in estimated.verdict.reasons[0]
    assert check_integrity(estimated.file, estimated.id).status == "intact"
    with pytest.raises(EstimatedMetricError, match="estimated in the baseline"):
        measured.report(baseline=estimated)
    cli("compare", "measured", "estimated", "--allow-config-drift", exit_code=2)
    cli("compare", "measured", "estimated", "--metric", "cost_usd", exit_code=2)
    cli("compare", "measured", "estimated", "--metric", "task.solved")
    costs = [item for item in estimated.report(baseline=estimated).metrics if "cost" in item.name]
    assert [(item.metric.unit, item.difference.value) for item in costs] == [("estimated USD", 2)]


def test_metric_option_selects_behavioural_family(cli, run_agent):
    task_keys = {"reads": {"decoy": ["check.sh"]}, "behavioral": DECOY_RULES}
    for run_id, path in ("careful", "answer.txt"), ("lost", "check.sh"):
        read_command = make_report_command("tool", name="read", path=path)
        run_agent(run_id, FIX_COMMAND, read_command, task_keys=task_keys)
    report = cli(
        "compare", "careful", "lost", "--metric", "exploration", "--json", exit_code=1
    ).json
    assert [scorer["name"] for scorer in report["scorers"]] == ["behavior.exploration"]
    changes = {change["metric"]: change["mean"] for change in report["taskComparison"]["metrics"]}
    assert changes == {
        "reads.allowed": "unchanged",
        "reads.decoy": "regressed",
        "reads.other": "improved",
    }
    assert [metric["name"] for metric in report["metrics"]] == list(changes)
    for query in "delegation", "cost.usd":
        stderr = cli("compare", "careful", "lost", "--metric", query, exit_code=2).stderr
        assert "neither run measured" in stderr


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("tokens", {"input_tokens", "tokens.total"}),
        ("tokens.input", {"input_tokens"}),
        ("behavior", {"behavior.safety_comprehension"}),
        ("safety_comprehension", {"behavior.safety_comprehension", "safety.violations"}),
    ],
)
def test_query_matches_aliases_prefixes_and_categories(query, expected):
    names = "input_tokens", "tokens.total", "safety.violations", "behavior.safety_comprehension"
    assert select_metric_names([query], names) == expected


def test_served_model_and_fingerprint_are_recorded_as_drift(cli, run_agent):
    old_usage = make_usage_command(input=1, model="m-0101", system_fingerprint="fp_44709d6fcb")
    new_usage = make_usage_command(input=1, model="m-0101", fingerprint="fp_9b0abffe81")
    run_agent("before", FIX_COMMAND, old_usage)
    cli("baseline", "before", "-o", "baseline.json")
    after = run_agent("after", FIX_COMMAND, new_usage, baseline=cli.directory / "baseline.json")
    configuration = build_report_data(after.report())["tasks"]["configuration"]
    assert configuration["served_model"] == ["m-0101"]
    difference = "server_fingerprint: fp_44709d6fcb in the baseline, fp_9b0abffe81 in the run"
    assert (after.verdict.status, difference in after.verdict.reasons[0]) == ("inconclusive", True)
    assert difference in cli("compare", "before", "after", exit_code=2).stderr
    assert "undeclared" in cli("compare", "before", "after", "--allow-config-drift").stdout
    assert len({entry["group"] for entry in cli("runs", "--json").json["runs"]}) == 2
    cli("run", "suite.yaml", "--baseline", "before", "--allow-config-drift")


@pytest.mark.parametrize(
    ("served", "dimensions", "expected"),
    [
        ({"a": {"served_model": ["m2"]}}, [], [("served_model", False)]),
        ({"a": {"served_model": ["m1", "m2"]}}, ["server_build"], [("served_model", False)]),
        ({"a": {"served_model": ["m2"]}}, ["model"], [("served_model", True)]),
        ({"a": {"server_fingerprint": ["f3"]}}, ["server_build"], [("server_fingerprint", True)]),
        ({"a": {"server_fingerprint": ["f2"]}, "b": {"server_fingerprint": ["f1"]}}, [], []),
        ({"c": {"served_model": ["m2"]}}, [], []),
        ({}, [], []),
    ],
)
def test_served_drift_compares_tasks_that_both_sides_reported(served, dimensions, expected):
    old_served = {
        "a": {"served_model": ["m1"], "server_fingerprint": ["f1"]},
        "b": {"server_fingerprint": ["f2"]},
    }
    sides = ({"settings": {}, "tasks": {}, "served": side} for side in (old_served, served))
    drift = find_config_drift(*sides, dimensions)
    assert [(difference.field, difference.is_declared) for difference in drift] == expected
