"""The modules that a run imports as it starts, and the processes that import them."""

import subprocess
import sys

IMPORT_LOGGING_SCRIPT = """
import os, sys

class ImportLogger:
    run_pid = os.getpid()

    def find_spec(self, name, path, target=None):
        with open("run.log" if os.getpid() == self.run_pid else "children.log", "a") as log:
            log.write(name + "\\n")

sys.meta_path.insert(0, ImportLogger())
from evals_orchestrator.cli import main
main()
"""


def list_run_imports(directory, *arguments):
    """Run one case, and return the modules that the run and that its descendants import."""
    (directory / "scoring.py").write_text("def is_short(output):\n    return len(output) < 9\n")
    (directory / "cases.jsonl").write_text('{"input": "q", "output": "a"}\n')
    (directory / "suite.yaml").write_text(
        "name: one\ncases: cases.jsonl\nscorers:\n  short: scoring:is_short\n"
    )
    (directory / "children.log").touch()
    command = [sys.executable, "-c", IMPORT_LOGGING_SCRIPT, "run", *arguments]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return [set((directory / name).read_text().split()) for name in ("run.log", "children.log")]


def test_local_run_imports_neither_fleet_nor_model_client(tmp_path):
    run_modules, _ = list_run_imports(tmp_path)
    assert "evals_workers.pool.pool" in run_modules
    assert not run_modules & {"asyncio", "celery", "redis", "evals_workers.models.client"}


def test_embedded_workers_inherit_celery_modules(tmp_path):
    run_modules, child_modules = list_run_imports(tmp_path, "--workers", "2")
    assert "celery.worker.strategy" in run_modules
    assert not {name for name in child_modules if name.startswith(("celery", "kombu", "billiard"))}
