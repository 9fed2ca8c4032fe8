"""Command output and run files for suites of agent tasks."""

import json
import shlex

import pytest

from tests.formats.golden_files import assert_matches_golden, mask_values, read_tables
from tests.support.processes import FIXED_TIMESTAMP


def build_print_command(tag, **fields):
    """Return an `echo` of a report line. The golden configuration digests cover its text."""
    return f"echo {shlex.quote(json.dumps({'evalfleet': tag, **fields}))}"


AGENT_COMMANDS = [
    build_print_command("tool", name="read", path="answer.txt"),
    build_print_command("usage", input=1200, output=150, cache_read=10, cost=0.004),
    build_print_command("receipt", status="done"),
]
RULE = {
    "id": "reads",
    "category": "exploration",
    "rationale": "fixture rationale",
    "fact": {"source": "tool", "key": "reads.decoy", "op": "gt", "value": 0},
}
TASK = {
    "id": "fix",
    "tags": ["small"],
    "workspace": {"kind": "temp_copy", "path": "repo"},
    "runner": {"prompt": "Fix it."},
    "reads": {"decoy": ["answer.txt"]},
    "behavioral": {"forbidden_behavior": [RULE]},
    "verify": {
        "measure": [build_print_command("metrics", metrics={"custom.tests": 3})],
        "assertions": [{"metric": "patch.files_changed", "op": "eq", "value": 1}],
    },
}
COMMANDS = {
    "tasks_report": "report after --json --with-outputs",
    "tasks_runs": "runs --json --limit 1",
}
VOLATILE_KEYS = ["latencyMs", "latency_ms", "latency.wall_ms"]
SAMPLE_METRICS = {"cost.usd", "cost_usd", "result.pass", "safety.violations", "tokens.total"}


def get_metric_name(entry):
    """Return the metric of a task's entry or of a report's, or None for any other value."""
    metric = entry.get("metric") if isinstance(entry, dict) else None
    return entry.get("name") if isinstance(metric, dict) else metric


def filter_metrics(value):
    """Keep only `SAMPLE_METRICS` in per-metric lists, and one masked table of display text."""
    if isinstance(value, dict) and "tables" in value:
        value = value | {"tables": mask_values(value["tables"][:1])}
    if isinstance(value, dict) and value.get("key") == "latency_ms" and "mean" in value:
        value = value | {"mean": mask_values(value["mean"])}  # a measured time
    if isinstance(value, dict):
        return {key: filter_metrics(member) for key, member in value.items()}
    if isinstance(value, list):
        return [
            filter_metrics(member)
            for member in value
            if get_metric_name(member) in (None, *SAMPLE_METRICS)
        ]
    return value


@pytest.fixture(scope="module", autouse=True)
def _store_runs(module_cli):
    module_cli.write_file("repo/answer.txt", "wrong\n")
    for run_id, edit, options in (
        ("before", "echo right > answer.txt", []),
        ("after", "true", ["--baseline", "before", "--allow-config-drift"]),
    ):
        agent = {"id": "agent", "model": run_id, "commands": [*AGENT_COMMANDS, edit]}
        limit = {"metric": "tokens.total", "op": "gt", "value": 1000}
        suite = {"name": "tasks", "matrix": {"targets": [agent]}, "tasks": [TASK]}
        module_cli.write_file("suite.yaml", suite | {"thresholds": {"fail": [limit]}})
        arguments = "--run-id", run_id, "--at", FIXED_TIMESTAMP, "--processes", 1
        module_cli("run", *arguments, *options, exit_code=1)


@pytest.mark.parametrize("name", COMMANDS)
def test_task_command_json_matches_golden(module_cli, name):
    output = module_cli(*COMMANDS[name].split())
    assert_matches_golden(name, filter_metrics(output.json), VOLATILE_KEYS)


def test_swe_export_matches_golden(module_cli):
    output = module_cli("export", "before", "--format", "swe-jsonl")
    assert_matches_golden("tasks_export_swe", output.json_lines)


def test_task_run_file_matches_golden(project_directory):
    path = project_directory / ".evalfleet/runs/after.sqlite"
    tables = read_tables(path, "header", "columns", "outputs", "notes")
    assert_matches_golden("tasks_run_file", filter_metrics(tables), VOLATILE_KEYS)
