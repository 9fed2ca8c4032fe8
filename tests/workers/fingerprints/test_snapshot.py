"""What a fingerprint covers, and that the code which runs is the code which was hashed."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import evals_workers
from evals_core import Case, EvalError, StopRun, Suite, scorer
from evals_orchestrator import load_suite, resume, run
from evals_workers.builtins import builtin_scorers
from evals_workers.fingerprints import take_snapshot
from evals_workers.fingerprints.installation import get_builtin_code
from evals_workers.fingerprints.scripts import find_command_scripts
from evals_workers.module_loader.sources import find_module_path
from evals_workers.registry import resolve_scorer
from tests.support.distributions import build_distribution_files
from tests.workers.fingerprints.conftest import replace_text

HEADER = "import json, os, pathlib\nHERE = pathlib.Path(__file__).parent\n"
GRADE = "\ndef grade(output): return True"
SUITE = "{name: s, cases: [{input: 1, output: a}], scorers: {g: %s}}"


@pytest.mark.parametrize(
    ("statement", "is_literal"),
    [
        ("(HERE / 'data' / 'a.json').read_text()", True),
        ("json.load(open(os.path.join(os.path.dirname(__file__), 'data/a.json')))", True),
        ("def load(name): return (HERE / 'data' / name).read_bytes()\nload('a.json')", True),
        ("[path.read_text() for path in HERE.glob('data/*')]", False),
        ("import io; io.FileIO(str(HERE) + '/data/a.json').close()", False),
    ],
)
def test_fingerprint_covers_file_read_at_import(load_snapshot, statement, is_literal):
    files = {"checks.py": HEADER + statement + GRADE, "data/a.json": "[1]"}
    before, after = load_snapshot(files), load_snapshot(replace_text(files, "[1]", "[2]"))
    assert before.fingerprint == load_snapshot(files).fingerprint != after.fingerprint
    assert list(before.source_digests) == ["checks", "data/a.json"]
    assert (before.description.static_fingerprint == before.fingerprint) is is_literal


def test_fingerprint_omits_outputs_secrets_and_libraries(load_snapshot):
    statements = """
        import mimetypes, yaml
        mimetypes.init()
        (HERE / ".env").read_text()
        (HERE / "log.txt").open("a").close()
        (HERE / "count.txt").write_text((HERE / "count.txt").read_text() + "1")
    """.replace("        ", "")
    files = dict.fromkeys([".env", "log.txt", "count.txt"], "1")
    snapshot = load_snapshot({**files, "checks.py": HEADER + statements + GRADE})
    assert list(snapshot.source_digests) == ["checks"]
    assert snapshot.description.package_versions == {"pyyaml": importlib.metadata.version("pyyaml")}


def test_program_that_imports_scorer_itself_agrees_with_worker(write_project, monkeypatch):
    reads = "(HERE / 'a.txt').read_text(), [path.read_text() for path in HERE.glob('*.md')]"
    directory = write_project({"own_import.py": HEADER + reads + GRADE, "a.txt": "", "b.md": ""})
    sys.path.insert(0, str(directory))
    direct = take_snapshot(scorer(importlib.import_module("own_import").grade))
    del sys.modules["own_import"]
    loaded = take_snapshot(resolve_scorer("own_import:grade", {}, directory))
    assert (direct.is_observed, loaded.is_observed) == (False, True)
    assert direct.fingerprint == loaded.description.static_fingerprint != loaded.fingerprint


@pytest.mark.parametrize(
    ("use", "is_direct", "is_user_code"),
    [("checks:grade", True, True), ("acme.api:grade", False, True), ("checks:grade", False, False)],
)
def test_installed_package_is_own_code_or_has_version(load_snapshot, use, is_direct, is_user_code):
    modules = {
        "acme/__init__.py": "",
        "acme/api.py": "from acme import rules" + GRADE,
        "acme/rules.py": HEADER + "LIMIT = 1, (HERE / 'words.txt').read_text()",
        "acme/words.txt": "apple",
    }
    files = build_distribution_files("acme", "1.2", modules, is_direct=is_direct)
    files["checks.py"] = "def grade(output):\n    import acme.api"
    before = load_snapshot(files, use)
    assert "acme/words.txt" not in before.source_digests  # it belongs to `acme.rules` alone
    for edit in ("LIMIT = 1", "LIMIT = 2"), ("apple", "pear"):
        after = load_snapshot(replace_text(files, *edit), use)
        assert (after.fingerprint != before.fingerprint) is is_user_code
    assert before.description.package_versions == ({} if is_user_code else {"acme": "1.2"})


def test_command_scripts_are_found_with_imports(write_project):
    scripts = {
        "run.sh": '. "$(dirname "$0")/lib/env.sh"\n# old.sh\nnode lib/main.js > made.py',
        "lib/env.sh": "",
        "lib/main.js": "require('./util')",
        "lib/util.js": "",
        "tools/agent.py": "import json\ndef f():\n    from steps import plan",
        "tools/steps/plan.py": "from . import act",
        "tools/steps/act.py": "",
        "app/__main__.py": "import shared",
        "shared.py": "",
        "grader": "#!/bin/sh",
    }
    directory = write_project(scripts | dict.fromkeys(["old.sh", "made.py", "calls.log"], ""))
    commands = ["sh run.sh calls.log && ./grader", [sys.executable, "tools/agent.py"], "py -m app"]
    expected_paths = tuple(sorted(str(directory / name) for name in scripts))
    assert find_command_scripts(commands, directory) == expected_paths


def test_builtin_fingerprint_covers_modules_that_it_uses(tmp_path):
    copy = shutil.copytree(Path(evals_workers.__file__).parent, tmp_path / "evals_workers")
    for module in "parsing/numbers.py", "judges/prompts.py", "sandbox/guest/run_tests.py":
        (copy / module).write_text((copy / module).read_text() + "CHANGED = True\n")
    ids = ["number", "judge", "python_tests", "mrr"]
    program = f"""if True:
        from evals_workers.builtins import builtin_scorers
        from evals_workers.fingerprints import get_snapshot
        for id in {ids}:
            print(get_snapshot(builtin_scorers()[id].replace(sealed=False)).fingerprint)
    """
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    snapshots = [take_snapshot(builtin_scorers()[id].replace(sealed=False)) for id in ids]
    fingerprints = zip(snapshots, printed.split(), strict=True)
    assert [old.fingerprint == new for old, new in fingerprints] == [False, False, False, True]
    assert "pydantic" in snapshots[0].description.package_versions


def test_import_scan_of_builtins_agrees_with_parser():
    code = get_builtin_code(
        frozenset({"evals_workers.registry", "evals_workers.agent_tasks.executor"})
    )
    imported_names = {name for source in code.sources.values() for name in source.imports}
    for name in imported_names - code.sources.keys():
        path = find_module_path(name) if name.startswith("evals_") else None
        assert path is None or path.name == "__init__.py", name


def test_builtin_module_that_is_replaced_on_disk_is_imported_as_hashed(tmp_path):
    copy = shutil.copytree(Path(evals_workers.__file__).parent, tmp_path / "evals_workers")
    program = f"""if True:
        from evals_workers.builtins import builtin_scorers
        from evals_workers.fingerprints import get_snapshot
        get_snapshot(builtin_scorers()["judge"].replace(sealed=False)).activate()
        open("{copy}/judges/judge.py", "w").write("raise SystemExit('upgraded')")
        from evals_workers.judges.judge import ModelJudge
    """
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.call([sys.executable, "-c", program], env=environment) == 0


@pytest.mark.parametrize("entry", ["prompts/a.txt", "prompts", "prompts/*.txt", "**/a.txt"])
def test_resume_refuses_change_of_listed_file(write_project, entry):
    suite = SUITE % f"{{use: 'checks:grade', files: ['{entry}']}}"
    directory = write_project({"suite.yaml": suite, "checks.py": GRADE, "prompts/a.txt": "old"})
    stored = run(directory / "suite.yaml")
    (directory / "prompts/a.txt").write_text("new")
    with pytest.raises(EvalError, match=r"code of the scorer g .* changed in \S*a\.txt"):
        resume(stored)
    (directory / "prompts/a.txt").unlink()
    with pytest.raises(EvalError, match=r"scorers\.g\.files.* matches no file"):
        load_suite(directory / "suite.yaml")


def test_resume_refuses_change_of_data_file_or_package_version(write_project):
    source = HEADER + "import tokens\nWORDS = (HERE / 'words.txt').read_text()" + GRADE
    files = {"suite.yaml": SUITE % "'checks:grade'", "checks.py": source, "words.txt": "old"}
    files |= build_distribution_files("tokens", "1.0", {"tokens.py": ""})
    stored = run(write_project(files) / "suite.yaml")
    assert list(stored.state.package_versions.values()) == [{"tokens": "1.0"}]
    assert resume(stored, write_project(files) / "suite.yaml").state.status == "finished"
    with pytest.raises(EvalError, match=r"changed in words\.txt"):
        resume(stored, write_project({**files, "words.txt": "new"}) / "suite.yaml")
    upgraded = {name.replace("1.0", "2.0"): text for name, text in files.items()}
    del sys.modules["tokens"]
    with pytest.raises(EvalError, match=r"now has tokens 2\.0, not 1\.0"):
        resume(stored, write_project(upgraded) / "suite.yaml")


def test_upgrade_of_package_that_is_not_imported_yet_stops_calls(write_project):
    files = build_distribution_files("lazy_library", "1.0", {"lazy_library.py": ""})
    directory = write_project({**files, "checks.py": "def grade(output): import lazy_library"})
    snapshot = take_snapshot(resolve_scorer("checks:grade", {}, directory))
    shutil.rmtree(directory / "lazy_library-1.0.dist-info")
    with pytest.raises(StopRun, match=r"lazy_library-1\.0.* has changed"):
        snapshot.activate()


def test_script_edited_during_run_stops_it(write_project):
    directory = write_project({"grade.sh": "echo 1; echo '# edited' >> grade.sh"})
    command = resolve_scorer("command", {"run": "sh grade.sh"}, directory)
    cases = [Case(f"c{index}", index, output="a") for index in range(50)]
    stopped = run(Suite("s", cases, [command]))
    assert stopped.verdict.exit_code == 5
    assert "grade.sh is part of the code, and has changed" in stopped.state.stop_reason
