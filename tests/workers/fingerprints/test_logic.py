"""The logic digest changes with what a scorer references, and with nothing else."""

import ast
import random
import re
from functools import partial
from textwrap import dedent

import pytest

from evals_core import scorer
from evals_orchestrator import run
from evals_workers.fingerprints import take_snapshot
from tests.workers.fingerprints.conftest import replace_text

PROJECT = {
    "checks.py": '''
        """The module's docstring."""
        import functools
        import importlib
        import logging
        import os
        import re
        from dataclasses import dataclass
        from pathlib import Path

        import cleaning
        from evals_core import scorer
        from rulebook import *
        from rulebook.sizes import get_size as measure

        logging.getLogger("unrelated")
        LIMIT = 10
        UNUSED = "first"
        HOST = os.environ.get("CHECKS_HOST", "")
        PATTERN = re.compile("[a-z]+")
        WEIGHTS = {"a": 1}
        WEIGHTS["b"] = 2
        RULES = []
        if LIMIT > 5:
            MARGIN = 0.25
        with open(Path(__file__).with_name("words.txt")) as file:
            WORDS = file.read()
        with open(Path(__file__).with_name("prompt.txt")) as file:
            PROMPT = file.read()

        def rule(function):
            RULES.append(function)
            return function

        @rule
        def is_short(output):
            return len(output) < 77

        def clamp(function):
            @functools.wraps(function)
            def call(*arguments):
                return min(function(*arguments), 1.0)
            return call

        def make_check(threshold):
            return lambda value: value > threshold

        is_large = make_check(0.75)

        @dataclass
        class Matcher:
            is_strict: bool = True

            def match(self, output, expected):
                return output == expected

        def text():
            return "shadowed"

        @functools.cache
        def answer(input):
            return PROMPT + "target"

        @scorer(timeout=30)
        @clamp
        def grade(output, expected="none"):
            """The function's docstring."""
            from late import adjust  # a comment
            text = cleaning.strip(output)
            values = [LIMIT, HOST, PATTERN, WEIGHTS, MARGIN, WORDS, RULES, STARRED, is_large]
            plugin = importlib.import_module("plugin")
            return adjust(Matcher().match(text, expected), values, measure, plugin)

        if __name__ == "__main__":
            LIMIT = 99
    ''',
    "cleaning.py": """
        def strip(text):
            return text.strip()

        def shout(text):
            return text.upper()
    """,
    "late.py": "def adjust(score, *rest): return score * 1\ndef other(): return 'late'",
    "plugin.py": "BONUS = 3",
    "rulebook/__init__.py": "from .sizes import STARRED",
    "rulebook/sizes.py": "STARRED = 'star'\ndef get_size(value): return len(value) + 0",
    "words.txt": "apple",
    "prompt.txt": "Be brief.",
}


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("output == expected", "expected in output"),
        ("LIMIT = 10", "LIMIT = 11"),
        ("[a-z]+", "[a-z]*"),
        ('WEIGHTS["b"] = 2', 'WEIGHTS["b"] = 3'),
        ("0.25", "0.5"),
        ("LIMIT > 5", "LIMIT > 6"),
        ("< 77", "< 78"),
        ("min(function", "max(function"),
        ("make_check(0.75)", "make_check(0.8)"),
        ("value > threshold", "value >= threshold"),
        ("bool = True", "bool = False"),
        ('expected="none"', 'expected=""'),
        ("text.strip()", "text.lstrip()"),
        ("score * 1", "score * 2"),
        ("BONUS = 3", "BONUS = 4"),
        ("'star'", "'moon'"),
        ("+ 0", "+ 1"),
        ("apple", "pear"),
        ("import re\n", "import regex as re\n"),
    ],
)
def test_change_of_referenced_code_changes_digest(load_snapshot, old_text, new_text):
    before = load_snapshot(PROJECT)
    after = load_snapshot(replace_text(PROJECT, old_text, new_text))
    assert before.description.logic_digest != after.description.logic_digest
    assert before.fingerprint != after.fingerprint


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("a comment", "another comment"),
        ("'s docstring", " has a new docstring"),
        ('"""The function\'s docstring."""', ""),
        ("cleaning.strip(output)", "(cleaning.strip(\n                output,\n            ))"),
        ('"[a-z]+"', "'[a-z]' '+'"),
        ("grade(output, ", "grade(output: str, "),
        ("LIMIT = 10", "LIMIT: int = 10"),
        ("timeout=30", "timeout=60"),
        ("import os\n", "import json, os\n"),
        ('"first"', '"second"'),
        ('"unrelated"', '"other"'),
        ('"shadowed"', '"a global that a local variable hides"'),
        ('"target"', '"broken target"'),
        ("Be brief.", "Be long."),
        ("text.upper()", "text.title()"),
        ("'late'", "'later'"),
        ("LIMIT = 99", "LIMIT = 98"),
    ],
)
def test_other_change_changes_only_fingerprint(load_snapshot, old_text, new_text):
    before = load_snapshot(PROJECT)
    after = load_snapshot(replace_text(PROJECT, old_text, new_text))
    assert before.description.logic_digest == after.description.logic_digest
    assert before.fingerprint != after.fingerprint


def test_digest_is_independent_of_environment_and_python_version(load_snapshot, monkeypatch):
    # Baselines store the digest, so this value may never change.
    assert load_snapshot(PROJECT).description.logic_digest == "a8d9cacf772c4717"
    monkeypatch.setenv("CHECKS_HOST", "staging.example")
    assert load_snapshot(PROJECT).description.logic_digest == "a8d9cacf772c4717"


@pytest.mark.parametrize("seed", range(5))
def test_random_reformatting_keeps_digest(load_snapshot, seed):
    generator, lines = random.Random(seed), []
    for line in ast.unparse(ast.parse(dedent(PROJECT["checks.py"]))).splitlines():
        lines += [line, *generator.choice([[], [""], [f"# {generator.random()}"]])]
    source = "\n".join([*lines, f"def added_{seed}(): return {generator.random()}"])
    reformatted = load_snapshot({**PROJECT, "checks.py": source})
    assert reformatted.description.logic_digest == load_snapshot(PROJECT).description.logic_digest


@pytest.mark.parametrize(
    "definition",
    [
        "grade = lib.make(0.5)",
        "grade = scorer(lib.make(0.5), id='grade')",
        "grade = functools.partial(lib.compare, limit=0.5)",
        "grade = lib.Grader(0.5)",
        "grade = lib.Grader(0.5).score",
        "@lib.hide\ndef grade(output): return 0.5",
        "def grade(output): return lib.TABLE['a'](output)\nlib.TABLE['a'] = lambda output: 0.5",
    ],
)
def test_scorer_that_another_module_builds_includes_its_arguments(load_snapshot, definition):
    library = """
        TABLE = {}
        def make(limit): return lambda output: output > limit
        def compare(output, *, limit): return output > limit
        def hide(function): return lambda output: function(output)
        class Grader:
            def __init__(self, limit): self.limit = limit
            def score(self, output): return output > self.limit
            def __call__(self, output): return self.score(output)
    """
    source = f"import functools, lib\nfrom evals_core import scorer\n{definition}"
    files = {"lib.py": library, "checks.py": source}
    before, after = load_snapshot(files), load_snapshot(replace_text(files, "0.5", "0.6"))
    assert before.description.logic_digest != after.description.logic_digest
    assert before.fingerprint != after.fingerprint


class CountingGrader:
    def __init__(self, limit):
        self.limit, self.call_count = limit, 0

    def __call__(self, output):
        self.call_count += 1
        return output > self.limit


def make_closure(limit):
    calls = []

    def grade(output):
        calls.append(output)
        return output > limit

    return grade


def make_default(limit):
    return lambda output, *, limit=limit: output > limit


def make_partial(limit):
    return partial(make_default(0), limit=limit)


def make_without_file(limit):
    namespace = {"LIMIT": limit}
    exec("def grade(output): return output > LIMIT", namespace)
    return namespace["grade"]


def compute_logic_digest(function):
    return take_snapshot(scorer(function, id="grade")).description.logic_digest


@pytest.mark.parametrize(
    "make_function", [CountingGrader, make_closure, make_default, make_partial, make_without_file]
)
def test_digest_covers_captured_value_but_not_mutable_state(make_function):
    function = make_function(1)
    digest = compute_logic_digest(function)
    function(5)
    assert compute_logic_digest(function) == digest == compute_logic_digest(make_function(1))
    assert compute_logic_digest(make_function(2)) != digest


def test_captured_values_are_compared_by_content(monkeypatch, tmp_path):
    cyclic_list = [object()]
    cyclic_list.append(cyclic_list)
    values = [{"a", "b"}, {"a"}, re.compile("a"), re.compile("b"), 10**5000, cyclic_list, None]
    values += [bytearray(b"a"), bytearray(b"b"), len, max, make_closure(1), make_closure(2)]
    assert len({compute_logic_digest(make_closure(value)) for value in values}) == len(values)
    digests = set()
    for host in "staging.example", "production.example":
        monkeypatch.setenv("CHECKS_HOST", host)
        digests.add(compute_logic_digest(make_closure([host, tmp_path / host])))
    assert len(digests) == 1


def test_combination_has_logic_of_its_parts_and_builtin_has_none(load_snapshot):
    files = {"checks.py": "def grade(output): return output == 1"}
    options = {"use": "all", "of": {"own": "checks:grade", "same": "exact"}}
    before = load_snapshot(files, **options).description
    after = load_snapshot(replace_text(files, "==", ">="), **options).description
    builtin = load_snapshot(files, "exact").description
    assert before.logic_digest != after.logic_digest
    assert (builtin.logic_digest, load_snapshot(files).description.builtin_digest) == (None, None)
    assert before.builtin_digest == after.builtin_digest
    assert None not in (before.builtin_digest, builtin.builtin_digest)


@pytest.mark.parametrize(
    ("command", "name", "comment"),
    [
        ("python3 grade.py", "grade.py", "#"),
        ("sh grade.sh", "grade.sh", "#"),
        ("node g.js", "g.js", "//"),
    ],
)
def test_script_logic_ignores_comments(load_snapshot, command, name, comment):
    scripts = "x=1", f"{comment} note\n\nx=1\n", "x=2"
    snapshots = [load_snapshot({name: script}, "command", run=command) for script in scripts]
    original, commented, changed = (entry.description.logic_digest for entry in snapshots)
    assert original == commented != changed


def test_baseline_of_other_logic_cannot_be_passed(write_project):
    source = """
        def answer(input): return input
        def grade(output, expected): return output == expected  # strict
    """
    suite = """
        name: s
        cases: [{input: a, expected: a}]
        target: checks:answer
        scorers: {g: "checks:grade"}
    """
    files = {"checks.py": source, "suite.yaml": suite}
    baseline = run(write_project(files) / "suite.yaml")
    commented = write_project(replace_text(files, "strict", "exact"))
    assert run(commented / "suite.yaml", baseline=baseline).verdict.status == "passed"
    broken = replace_text(files, "return input", "return input + '?'")
    weakened = write_project(replace_text(broken, "output == expected", "expected in output"))
    assert run(weakened / "suite.yaml", baseline=baseline).verdict.status == "inconclusive"
