"""Scorers, targets and case file formats that an installed package registers."""

import importlib.metadata
import sys

import pytest

from evals_core import EvalError
from evals_orchestrator import load_suite, read_cases, run

PLUGIN_MODULE = """
def is_upper(output):
    return output.isupper()

def shout(input):
    return input.upper()

def read_words(path):
    row = {}
    for word in path.read_text().split():
        row.update(name=word, input=word, metadata={"inverse": (1 / len(word.strip("!")),)})
        yield row
"""
ENTRY_POINTS = """
[evalfleet.scorers]
loud = tiny_plugin:is_upper
exact = tiny_plugin:is_upper
broken = tiny_plugin_dependency:score
bare = tiny_plugin
[evalfleet.targets]
shout = tiny_plugin:shout
[evalfleet.formats]
words = tiny_plugin:read_words
"""
SUITE_FILE = "{name: s, cases: cases.words, target: shout, scorers: {check: loud}}"


def install_package(directory, name, entry_points):
    (metadata_directory := directory / f"{name}-1.0.dist-info").mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (metadata_directory / "RECORD").write_text(f"{name}.py,,\n")
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    (directory / f"{name}.py").write_text(PLUGIN_MODULE)


@pytest.fixture(autouse=True)
def package_directory(working_directory, monkeypatch):
    install_package(directory := working_directory / "packages", "tiny_plugin", ENTRY_POINTS)
    (working_directory / "cases.words").write_text("hello 123")
    (working_directory / "suite.yaml").write_text(SUITE_FILE)
    monkeypatch.syspath_prepend(directory)
    yield directory
    sys.modules.pop("tiny_plugin", None)


def load_with_scorer(directory, use):
    (path := directory.parent / "other.yaml").write_text(SUITE_FILE.replace("loud", use))
    return load_suite(path)


def test_suite_uses_all_three_kinds_on_a_worker(package_directory, cli, fleet, redis_server):
    cli.env["PYTHONPATH"] = str(package_directory)
    fleet.start_workers(1, "suite.yaml")
    cli("run", "suite.yaml", "--redis", redis_server.url, "--run-id", "r")
    scores = {line["case"]: line["score"] for line in cli("export", "r").json_lines}
    assert scores == {"hello": 1, "123": 0}


def test_suite_of_builtins_never_scans_the_packages(working_directory, monkeypatch):
    groups = []
    monkeypatch.setattr(
        importlib.metadata, "entry_points", lambda group, **_: groups.append(group) or []
    )
    (working_directory / "cases.jsonl").write_text('{"input": 1, "expected": "a", "output": "a"}')
    (path := working_directory / "plain.yaml").write_text(
        "{name: s, cases: {file: cases.jsonl, format: jsonl}, scorers: {same: exact}}"
    )
    assert [observation.score for observation in run(load_suite(path)).observations()] == [1]
    assert set(groups) <= {"pydantic"}


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("luod", r'scorers\.check\.use: "luod" is not .*Did you mean "loud"'),
        ("shout", r'scorers\.check\.use: "shout" is not a built-in scorer'),
        ("broken", r"scorers\.check\.use: there is no module 'tiny_plugin_dependency'"),
        ("bare", r"scorers\.check\.use: .*not as module:function"),
    ],
)
def test_unusable_name_is_reported(package_directory, use, message):
    with pytest.raises(EvalError, match=message):
        load_with_scorer(package_directory, use)


def test_name_that_two_packages_register_is_refused(package_directory):
    install_package(package_directory, "other", "[evalfleet.scorers]\nloud = other:is_upper")
    with pytest.raises(EvalError, match="both other:is_upper and tiny_plugin:is_upper"):
        load_with_scorer(package_directory, "loud")


def test_format_is_selected_by_name_and_its_errors_have_a_location(working_directory):
    (path := working_directory / "cases.txt").write_text("a bb")
    [columns] = read_cases(path, format="words").iter_columns()
    assert columns.values_by_field["metadata"] == [{"inverse": [1]}, {"inverse": [0.5]}]
    path.write_text("a !")
    with pytest.raises(EvalError, match=r"cases\.txt.*row\[2\].*read_words raised ZeroDivision"):
        list(read_cases(path, format="words").iter_columns())
