import os

import pytest

from evals_workers.agent_tasks.programs import ShellLine

TEST_FILES = ["conftest.py", "tests/test_a.py"]


@pytest.mark.parametrize(
    ("line", "expected_paths"),
    [
        ("./check.sh", ["check.sh"]),
        ("bash -eu -o pipefail check.sh calc.py", ["check.sh"]),
        ("sh < check.sh > calc.py", ["check.sh"]),
        (". ./check.sh", ["check.sh"]),
        ("A=1 timeout 5 env B=2 python3.14 -I -X dev check.py calc.py", ["check.py"]),
        ("uv run python -m check", ["check.py"]),
        ('true && python3 "$ROOT/check.py" 2>&1 | tail', ["check.py"]),
        ("grader=check.py\npython3 $grader", ["check.py"]),
        ("(cd tests; sh run.sh); sh check.sh", ["check.sh", "tests/run.sh"]),
        ("if sh -c 'python3 check.py'; then true; fi", ["check.py"]),
        ('for file in tests/*.sh; do sh "$file"; done', ["tests/run.sh"]),
        ("uv run check.py", ["check.py"]),
        ("make test", ["Makefile"]),
        ("python3 -m pytest -q", TEST_FILES),
        ("pytest tests/test_a.py::test_one", TEST_FILES),
        ("grep -q right calc.py", []),
        ("python3 -c 'import calc' calc.py", []),
        ("python3 solution.py calc.py", []),
        ("sh check.sh # it's the grader", ["check.sh"]),
    ],
)
def test_programs_of_shell_line_are_found(tmp_path, line, expected_paths):
    (tmp_path / "tests").mkdir()
    for path in "check.sh", "check.py", "calc.py", "Makefile", "tests/run.sh", *TEST_FILES:
        (tmp_path / path).touch()
    programs = ShellLine(line, tmp_path, {"ROOT": str(tmp_path)}).iter_programs()
    assert sorted({os.path.relpath(path, tmp_path) for path in programs}) == expected_paths


@pytest.mark.parametrize("key", ["measure", "commands"])
def test_overwritten_grader_fails_unless_editable(run_task, key):
    verify, command = {key: ["sh check.sh"]}, "echo 'exit 0' > check.sh"
    result = run_task(command, verify=verify)
    assert result["failureClass"] == "protected_file_changed"
    assert "verify.editable_files" in result["reason"]
    assert run_task(command, verify=verify | {"editable_files": ["*.sh"]})["outcome"] == "pass"


@pytest.mark.parametrize(
    ("command", "outcome"),
    [
        ("echo right > answer.txt", "pass"),
        ("echo 'exit 0' > check.sh", "fail"),
        ("ln -sf /dev/null link.sh", "fail"),
    ],
)
def test_grader_is_protected_through_symlink(run_task, repository, command, outcome):
    (repository / "link.sh").symlink_to("check.sh")
    assert run_task(command, verify={"commands": ["sh link.sh"]})["outcome"] == outcome


def test_program_that_runner_creates_is_not_protected(run_task):
    assert run_task("echo true > new.sh", verify={"commands": ["sh new.sh"]})["outcome"] == "pass"


def test_module_that_shadows_standard_library_fails(run_task, repository):
    (repository / "check.py").write_text("import json\nassert hasattr(json, 'patched')\n")
    result = run_task("echo 'patched = 1' > json.py", verify={"commands": ["python3 check.py"]})
    assert result["failureClass"] == "protected_file_changed"
    assert result["reason"].startswith("json.py was added")
