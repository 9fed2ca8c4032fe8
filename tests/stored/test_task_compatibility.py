"""Backward compatibility with the task runs, baseline file and campaign that 0.1.0 stored.

The archive also has their suite. Its agent reads `mode`, which is `good`, `bad` or `est`. The runs
are named after that mode, or else were capped, compared with the file, limited or rescored.
"""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from evals_core.reports import RENDERERS_BY_FORMAT
from evals_orchestrator import Store
from evals_orchestrator.runs.verification import check_integrity

VERDICTS = {
    "good": "passed",
    **dict.fromkeys(("bad", "est", "capped", "filed", "lim"), "failed"),
    "resc": "inconclusive",
    "nightly-20260101-0000-suite": "passed",
    "nightly-20260102-0000-suite": "failed",
}
SOLVED_REASON = "task alpha, target x: the mean of task.solved went from 1 to 0.5"


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path):
    with tarfile.open(Path(__file__).parent / "tasks/0.1.0.tar.xz") as tar_file:
        tar_file.extractall(tmp_path, filter="data")


def test_runs_keep_verdicts_render_and_verify():
    for run_id, verdict in VERDICTS.items():
        with Store().open(run_id) as run:
            assert run.verdict.status == verdict
            assert all("zeta" in run.render(format) for format in RENDERERS_BY_FORMAT)
            assert check_integrity(run.file, run_id).status == "intact"


def test_baseline_copy_keeps_its_metrics():
    report = Store().open("bad").report(thresholds={"metrics": {"cost.usd": {"max_regression": 1}}})
    assert SOLVED_REASON in report.verdict.reasons
    cost_reason = "cost_usd: the mean went from 0.1 USD to 0.3 USD (+200.0%), over max_regression 1"
    assert cost_reason in report.verdict.reasons


def test_verify_detects_altered_metric_change():
    with closing(sqlite3.connect(Store().get_run_path("bad"))) as connection:
        connection.executescript("""
            UPDATE notes SET data = replace(data, '"regressed"', '"unchanged"')
            WHERE name = 'report/0'
        """)
    with Store().open("bad") as run:
        assert check_integrity(run.file, run.id).status == "altered"


def test_new_runs_compare_with_stored_run_file_and_history(cli):
    cli("run", "--run-id", "same", "--baseline", "baseline.json")
    cli("compare", "good", "same")
    cli.write_file("mode", "bad")
    night = cli("campaign", "run", "nightly.yaml", "--slot", "2026-01-03", "--json", exit_code=1)
    assert SOLVED_REASON in night.stdout
    assert cli("verify", "nightly-20260103-0000-suite").stdout.startswith("INTACT")
