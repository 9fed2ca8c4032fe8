import subprocess
import sys

import pytest

from evals_orchestrator.suite_kinds import FileKind, detect_file_kind

ORDINARY_RUN_SCRIPT = """
import sys
from evals_orchestrator import rescore, resume, run

first = run("suite.yaml")
resume(first, retry_errors=True)
rescore(first, baseline=first).render("html")
print([name for name in sys.modules if "agent_tasks" in name])
"""


@pytest.mark.parametrize(
    ("document", "expected_kind"),
    [
        ({"name": "a", "cases": [], "scorers": {}}, FileKind.SUITE),
        ({"cases": [], "suites": []}, FileKind.SUITE),
        ({"tasks": [], "cases": [], "suites": []}, FileKind.TASK_SUITE),
        ({"name": "a", "suites": []}, FileKind.CAMPAIGN),
        ({"scorers": {}}, FileKind.WORKER),
        ({"scorers": {}, "providers": {}}, FileKind.WORKER),
        ({"name": "a", "scorers": {}}, FileKind.UNKNOWN),
        (["tasks"], FileKind.UNKNOWN),
        (None, FileKind.UNKNOWN),
    ],
)
def test_detect_file_kind(document, expected_kind):
    assert detect_file_kind(document) is expected_kind


def test_ordinary_run_does_not_import_agent_tasks(cli):
    cases = [{"name": "a", "input": "x", "expected": "y", "output": "y"}]
    cli.write_file("suite.yaml", {"name": "plain", "cases": cases, "scorers": {"same": "exact"}})
    command = [sys.executable, "-c", ORDINARY_RUN_SCRIPT]
    assert subprocess.check_output(command, cwd=cli.directory, text=True) == "[]\n"
