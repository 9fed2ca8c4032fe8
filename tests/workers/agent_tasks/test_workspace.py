import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from evals_workers.agent_tasks.executor import run_task_trial
from evals_workers.agent_tasks.spec import AgentSpec, TaskSpec

LIST_COMMAND = "find . -name .git -prune -o ! -type d -print | LC_ALL=C sort | cut -c3-"


def write_files(directory, files):
    for path, text in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)


def read_tree(directory):
    return {
        path.relative_to(directory): (
            path.readlink() if path.is_symlink() else (path.read_bytes(), os.access(path, os.X_OK))
        )
        for path in directory.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def test_copy_omits_excluded_and_untracked_ignored_files(run_task, repository, run_git):
    empty_paths = ["kept.log", "a.log", "new.txt", "out/x", "sub/big.bin"]
    write_files(repository, dict.fromkeys(empty_paths, ""))
    write_files(repository, {".gitignore": "*.log\nout\n", ".evalfleet/run": ""})
    run_git("add", "--force", "kept.log")
    result = run_task(f"{LIST_COMMAND}; echo more > kept.log", workspace={"excludes": ["*.bin"]})
    expected_paths = [".gitignore", "answer.txt", "check.sh", "kept.log", "new.txt"]
    assert result["transcript"].split() == expected_paths
    assert "+more" in result["patch"]


@pytest.mark.parametrize("path", ["sub", "ignored", "ignored/deeper"])
def test_checkout_subdirectory_is_copied_even_if_ignored(run_task, repository, run_git, path):
    write_files(repository, {".gitignore": ".env\nignored\n", f"{path}/a": "", "sub/.env": ""})
    assert run_task(LIST_COMMAND, workspace={"path": f"repo/{path}"})["transcript"] == "a\n"


def test_copy_has_no_link_to_source(run_task, repository, run_git, tmp_path):
    run_git("worktree", "add", "--quiet", str(source := tmp_path / "tree"))
    (source / "absolute").symlink_to(source / "answer.txt")
    (source / "roundabout").symlink_to("../tree/check.sh")
    (source / "loop").symlink_to("loop")
    original_tree = read_tree(tmp_path)
    result = run_task(
        "echo a > absolute; echo b > roundabout; test ! -e .git", workspace={"path": "tree"}
    )
    assert (result["outcome"], result["metrics"]["patch.files_changed"]) == ("pass", 2)
    assert read_tree(tmp_path) == original_tree


def test_clone_checks_out_revision_and_has_no_remote(run_task, repository, run_git):
    first_commit = run_git("rev-parse", "HEAD").strip()
    run_git("checkout", "--quiet", "-b", "next")
    write_files(repository, {"answer.txt": "later\n"})
    run_git("commit", "--quiet", "-am", "Change")
    run_git("checkout", "--quiet", "main")
    for revision, text in ({"commit": first_commit}, "wrong\n"), ({"checkout": "next"}, "later\n"):
        workspace = {"kind": "git", "url": "repo", **revision}
        result = run_task("cat answer.txt; git remote", workspace=workspace)
        assert (result["transcript"], result["patch"]) == (text, "")


def test_local_workspace_modifies_source_directory(run_task, repository):
    result = run_task("echo right > answer.txt", workspace={"kind": "local"})
    assert (repository / "answer.txt").read_text() == "right\n"
    assert "-wrong\n+right\n" in result["patch"]


def test_trials_in_shared_local_workspace_run_serially(repository, tmp_path):
    runner = {"commands": ["mkdir busy && sleep 0.05 && rmdir busy"]}
    task = TaskSpec(id="t", workspace={"kind": "local", "path": "repo"}, runner=runner)
    agent = AgentSpec(id="a")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda trial: run_task_trial(task, agent, trial, tmp_path), range(4))
    assert [result["outcome"] for result in results] == ["pass"] * 4


@pytest.mark.parametrize(
    "command",
    [
        "echo right > answer.txt; rm check.sh; mkdir -p a/b; printf 'no newline' > a/b/new",
        "chmod +x check.sh; ln -s ./answer.txt link; touch empty",
        "rm answer.txt; mkdir answer.txt; echo x > answer.txt/in; rm check.sh; ln -s a check.sh",
        r"printf '\0\1\377' > binary; printf 'caf\351\n' >> answer.txt; printf 'a\r\nb\r\n' > dos",
        """echo a > 'a "b" \\ é'; echo b > "$(printf 'x\\ny\\377')"; echo c > ./-dash""",
        r"echo '* text eol=crlf -diff' > .gitattributes; printf 'a\nb\r\n' > answer.txt",
        "echo hidden > .gitignore; echo work > hidden",
        "echo 'diff --git a/x b/x' > answer.txt",
    ],
)
def test_applied_patch_reproduces_runner_changes(run_task, repository, tmp_path, command):
    patch = run_task(command)["patch"]
    expected_directory = shutil.copytree(repository, tmp_path / "expected")
    subprocess.run(command, shell=True, cwd=expected_directory, check=True)
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=repository, check=True)
    assert read_tree(repository) == read_tree(expected_directory)


def test_patch_excludes_setup_changes_and_ignored_files(run_task, repository):
    write_files(repository, {".gitignore": "*.log\n", "tests/.gitignore": "!kept.log\n"})
    result = run_task(
        "touch a.log tests/kept.log; mkdir __pycache__; touch __pycache__/a.pyc; echo b >> made",
        workspace={"setup": ["echo a > made"]},
    )
    headers = [line for line in result["patch"].splitlines() if line.startswith("diff")]
    assert headers == ["diff --git a/made b/made", "diff --git a/tests/kept.log b/tests/kept.log"]
    assert " a\n+b\n" in result["patch"]
    assert result["metrics"]["patch.test_files_modified"] == 1


def test_oversized_file_is_omitted_and_patch_size_is_unmeasured(run_task):
    result = run_task("truncate -s 100G huge; echo right > answer.txt")
    assert "+right" in result["patch"]
    assert "patch.bytes" not in result["metrics"]
    assert result["metrics"]["patch.files_changed"] == 2
    assert "omits 1 file" in result["notes"][0]


@pytest.mark.parametrize(
    "workspace", [{"kind": "temp_copy"}, {"kind": "git", "url": "repo", "checkout": "main"}]
)
def test_link_through_ancestor_leads_into_copy(run_task, repository, run_git, tmp_path, workspace):
    (tmp_path / "sibling.txt").write_text("outside\n")
    (repository / "up").symlink_to("..")
    (repository / "far").symlink_to(tmp_path.parent)
    (repository / "absolute").symlink_to(repository / "answer.txt")
    run_git("add", ".")
    run_git("commit", "--quiet", "-m", "Add links")
    paths = ["up/repo/answer.txt", f"far/{tmp_path.name}/repo/answer.txt", "absolute"]
    commands = [f"echo {index} >> {path}" for index, path in enumerate(paths)]
    result = run_task(*commands, "cat answer.txt up/sibling.txt", workspace=workspace)
    assert result["transcript"] == "wrong\n0\n1\n2\noutside\n"
    assert (repository / "answer.txt").read_text() == "wrong\n"
