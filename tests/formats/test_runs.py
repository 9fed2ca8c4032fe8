"""Command output, baseline files and run files for suites of cases."""

import csv
import json
from operator import itemgetter

import pytest

from tests.formats.golden_files import assert_matches_golden, read_schema, read_tables
from tests.support.processes import FIXED_TIMESTAMP

APPLICATION = """
    from evals_core import Execution, Inconclusive, Score, StopRun

    def answer(input, trial, *, drop=0):
        if input is None:
            if drop and trial:
                raise ValueError("fixture failure")
            input = 0.5
        return Execution(abs(input - drop * input - trial / 8), latency_ms=10.0 + trial)

    def grade(output, metadata):
        if output == 0:
            return Inconclusive("fixture inconclusive", meta={"attempts": 2})
        return Score(output, reason="fixture reason", meta={"topic": metadata["topic"]})

    def threshold(output):
        return output > 0.3

    def stop(output):
        raise StopRun("fixture stop")
"""
INPUTS = {"a": 1, "b": 0.75, "c": 0.25, "d": None}
CASES = [
    {
        "name": name,
        "input": value,
        "expected": "é",
        "metadata": {"topic": "xy"[index % 2], "group": index % 3, "label": index in (0, 3)},
    }
    for index, (name, value) in enumerate(INPUTS.items())
]
SUITE = {
    "name": "demo",
    "title": "Title",
    "description": "Description",
    "version": "2",
    "visibility": "private",
    "cases": CASES,
    "trials": 2,
    "target": "app:answer",
    "scorers": {
        "grade": "app:grade",
        "sampled": {
            "use": "app:threshold",
            "sample": {"ratio": 0.75, "seed": "s", "by": "case"},
            "expected": 1,
            "context": {"k": "v"},
        },
    },
    "tolerance": {"absolute": 0.01, "relative": 0.02},
    "gate": {
        "mean": 0.4,
        "slices": ["topic"],
        "scorers": {
            "grade": {"min": 0.1, "per_case": {"a": 0.5}, "max_drop": 0.1, "min_coverage": 0.5}
        },
    },
}
DEGRADED_TARGET = {"use": "app:answer", "with": {"drop": 0.5}}
COMMANDS = {
    "report_clustered": ("report after --json --with-outputs --cluster group", 0),
    "compare": ("compare before changed --baseline-target default --target old --json", None),
    "report_variants": ("report changed --json", 0),
    "gate": ("gate before --thresholds limits.yaml --json", 1),
    "report_stopped": ("report stopped --json", 0),
    "runs": ("runs --json", 0),
    "calibrate": ("calibrate before --scorer grade --apply-to after --json", 0),
}


@pytest.fixture(scope="module", autouse=True)
def run_report(module_cli):
    """Store four runs, and return the JSON report of the one that has a baseline."""

    def run_suite(run_id, suite, *arguments, exit_code):
        module_cli.write_file(f"{run_id}.yaml", suite)
        options = "--run-id", run_id, "--at", FIXED_TIMESTAMP, "--processes", 1, "--json"
        return module_cli("run", f"{run_id}.yaml", *options, *arguments, exit_code=exit_code).json

    module_cli.write_file("app.py", APPLICATION)
    module_cli.write_file("limits.yaml", {"mean": 0.9, "min": 0.5})
    run_suite("before", SUITE, "--baseline", "baseline.json", "--update", exit_code=0)
    untargeted = {key: value for key, value in SUITE.items() if key not in ("target", "gate")}
    changes = {
        "cases": [*CASES[1:], CASES[0] | {"name": "e"}],
        "trials": 1,
        "targets": {"old": "app:answer", "new": DEGRADED_TARGET},
        "scorers": {"grade": "app:grade", "added": {"use": "exact", "target": "old"}},
    }
    run_suite("changed", untargeted | changes, exit_code=0)
    stopping = {"name": "stopping", "cases": [case | {"output": 1} for case in CASES]}
    run_suite("stopped", stopping | {"scorers": {"stop": "app:stop"}}, "--limit", 1, exit_code=5)
    degraded = SUITE | {"target": DEGRADED_TARGET}
    return run_suite("after", degraded, "--baseline", "baseline.json", exit_code=1)


def test_run_json_matches_golden(run_report):
    assert_matches_golden("run", run_report)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_json_matches_golden(module_cli, name):
    command, exit_code = COMMANDS[name]
    assert_matches_golden(name, module_cli(*command.split(), exit_code=exit_code).json)


def test_verify_json_matches_golden(module_cli):
    assert_matches_golden("verify", module_cli("verify", "after", "--json").json, ["rows"])
    results = module_cli("verify", "after", "--each").json_lines
    assert_matches_golden("verify_each", [min(results, key=itemgetter("case", "trial", "scorer"))])


def test_verify_json_of_wrong_digest_matches_golden(module_cli):
    output = module_cli("verify", "stopped", "--digest", "0" * 64, "--json", exit_code=1)
    assert_matches_golden("verify_altered", output.json, ["altered"])


def test_export_jsonl_matches_golden(module_cli):
    output = module_cli("export", "after", "--with-outputs")
    assert_matches_golden("export_jsonl", output.json_lines)


def test_export_csv_matches_golden(module_cli):
    output = module_cli("export", "after", "--with-outputs", "--format", "csv")
    assert_matches_golden("export_csv", list(csv.DictReader(output.stdout.splitlines())))


def test_prune_json_matches_golden(module_cli):
    output = module_cli("prune", "--keep", 1, "--dry-run", "--json")
    assert_matches_golden("prune", output.json, ["size"])


def test_nondeterminism_json_matches_golden(module_cli, project_directory):
    baseline = json.loads((project_directory / "baseline.json").read_text())
    baseline["records"][0]["score"] = 0
    module_cli.write_file("edited.json", json.dumps(baseline))
    report = module_cli("report", "before", "--baseline", "edited.json", "--json").json
    assert_matches_golden("nondeterminism", report["nondeterminism"])


def test_baseline_file_matches_golden(project_directory):
    assert_matches_golden("baseline", json.loads((project_directory / "baseline.json").read_text()))


def test_run_file_metadata_matches_golden(project_directory):
    path = project_directory / ".evalfleet/runs/after.sqlite"
    assert_matches_golden("run_file_schema", read_schema(path))
    tables = read_tables(path, "header", "notes", "chunks", "columns", "baselines", "failures")
    assert_matches_golden("run_file_metadata", tables)


def test_run_file_results_match_golden(cli, tmp_path):
    """With one case and one scorer, the division into rows does not depend on timing."""
    cli.write_file("app.py", APPLICATION)
    for run_id, value, exit_code in ("scored", 1, 0), ("inconclusive", 0, 5):
        suite = {"name": "demo", "cases": [CASES[0] | {"input": value}], "target": "app:answer"}
        cli.write_file("suite.yaml", suite | {"scorers": {"grade": "app:grade"}})
        cli("run", "--run-id", run_id, "--processes", 1, exit_code=exit_code)
        path = tmp_path / f".evalfleet/runs/{run_id}.sqlite"
        tables = read_tables(path, "outputs", "blocks", "results")
        assert_matches_golden(f"run_file_{run_id}", tables)


def test_binding_digests_match_golden(cli, tmp_path):
    """A run cannot be resumed if the digest of one of its bindings changes."""
    samples = {"all": "all", "none": "none", "ratio": 0.5, "step": {"ratio": 0.5, "by": "step"}}
    scorers = {name: {"use": "exact", "version": name, "sample": samples[name]} for name in samples}
    suite = {"name": "s", "cases": [CASES[0] | {"output": "é"}], "scorers": scorers}
    cli.write_file("suite.yaml", suite)
    cli("run", "--run-id", "r1", "--processes", 1, exit_code=None)
    (header,) = read_tables(tmp_path / ".evalfleet/runs/r1.sqlite", "header")["header"]
    assert_matches_golden("bindings", header["data"]["bindings"])
