import pytest


@pytest.fixture
def make_task(cli):
    """A factory of tasks that run shell `commands` in a copy of a two-file repository."""
    cli.write_file("repo/answer.txt", "wrong\n")
    cli.write_file("repo/check.sh", "grep -q right answer.txt\n")

    def make_task(task_id, *commands, workspace=None, runner=None, verify=None, **other_keys):
        default_verify = {"protected_files": ["check.sh"], "measure": ["sh check.sh"]}
        return {
            "id": task_id,
            "workspace": {"kind": "temp_copy", "path": "repo", **(workspace or {})},
            "runner": {"commands": list(commands), **(runner or {})},
            "verify": default_verify | (verify or {}),
            **other_keys,
        }

    return make_task


@pytest.fixture
def write_suite(cli):
    """A function that writes a task suite file and returns its path."""

    def write_suite(*tasks, file="suite.yaml", **keys):
        return cli.write_file(file, {"name": "fixes", "tasks": list(tasks), **keys})

    return write_suite
