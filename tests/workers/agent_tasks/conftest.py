import subprocess
import tempfile

import pytest

from evals_core.validation import validate_as
from evals_workers.agent_tasks.executor import run_task_trial
from evals_workers.agent_tasks.spec import AgentSpec, TaskSpec


@pytest.fixture
def repository(tmp_path):
    directory = tmp_path / "repo"
    directory.mkdir()
    (directory / "answer.txt").write_text("wrong\n")
    (directory / "check.sh").write_text("grep -q right answer.txt\n")
    return directory


@pytest.fixture
def run_task(tmp_path, repository, monkeypatch):
    """A function that runs `commands` as a task's runner, and asserts that no file leaks."""
    (temporary_directory := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))

    def run_task(*commands, runner=None, workspace=None, agent=None, **fields):
        workspace = {"kind": "temp_copy", **(workspace or {})}
        if workspace["kind"] != "git":
            workspace.setdefault("path", "repo")
        runner = {"commands": list(commands), **(runner or {})}
        fields |= {"id": "t", "workspace": workspace, "runner": runner}
        task = validate_as(TaskSpec, fields)
        result = run_task_trial(task, AgentSpec(**{"id": "a", **(agent or {})}), 2, tmp_path)
        assert list(temporary_directory.iterdir()) == []
        return result

    return run_task


@pytest.fixture
def run_git(repository):
    """A function that runs Git in `repository`, whose files this fixture commits first."""

    def run_git(*arguments, cwd=repository):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        command = ["git", *identity, *arguments]
        return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout

    run_git("init", "--quiet", "--initial-branch=main")
    run_git("add", ".")
    run_git("commit", "--quiet", "-m", "Start")
    return run_git
