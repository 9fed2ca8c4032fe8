"""Installation from a wheel and from a Git URL into a new virtual environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import REPOSITORY_ROOT

UV_EXECUTABLE = Path(sys.executable).with_name("uv")
PACKAGE_SOURCE_PATHS = ("pyproject.toml", "README.md", "evals_core", "workers", "orchestrator")


def check_output(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(source_directory):
    check_output(
        UV_EXECUTABLE, "build", "--wheel", "--python", sys.executable, cwd=source_directory
    )
    return next(source_directory.glob("dist/*.whl"))


def create_git_url(source_directory):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]:
        check_output("git", *command, cwd=source_directory)
    return f"git+{source_directory.as_uri()}"


@pytest.mark.parametrize("make_requirement", [build_wheel, create_git_url])
def test_installed_package_runs_beside_user_workers_module(make_requirement, tmp_path, cli):
    (source_directory := tmp_path / "source").mkdir()
    for name in PACKAGE_SOURCE_PATHS:
        copy_path = shutil.copytree if (REPOSITORY_ROOT / name).is_dir() else shutil.copy
        copy_path(REPOSITORY_ROOT / name, source_directory / name)
    venv_directory = tmp_path / "environment"
    check_output(UV_EXECUTABLE, "venv", "--python", sys.executable, venv_directory)
    requirement = make_requirement(source_directory)
    check_output(
        UV_EXECUTABLE, "pip", "install", "--python", venv_directory / "bin/python", requirement
    )
    shutil.rmtree(source_directory)
    assert sum(path.lstat().st_size for path in venv_directory.rglob("*")) < 100 * 2**20
    cli.write_file("workers.py", "def is_upper(output):\n    return output.isupper()\n")
    cases = [{"input": "hi", "output": "HI"}]
    suite = {"name": "s", "cases": cases, "scorers": {"l": "workers:is_upper"}, "gate": {"min": 1}}
    cli.write_file("suite.yaml", suite)
    evalfleet = venv_directory / "bin/evalfleet"
    run_output = check_output(evalfleet, "run", "suite.yaml", "--workers", "2", cwd=tmp_path)
    assert "PASSED" in run_output
    html_report = check_output(evalfleet, "report", "latest", "--format", "html", cwd=tmp_path)
    assert "<style" in html_report
