"""A binding's `where`, which limits its scorer to the cases with some metadata."""

import pytest

from evals_core import Binding, Case, EvalError, StopRun, Suite
from evals_orchestrator import load_suite, resume, run
from evals_orchestrator.pipeline.plan import SuiteChangedError

CASES = [
    Case("sql", 1, metadata={"kind": "sql", "level": 7, "tags": "smoke; slow"}, output=1),
    Case("list", 2, metadata={"kind": ["sql", "text"], "level": "7"}, output=2),
    Case("text", 3, metadata={"kind": "text", "source": {"public": "TRUE"}}, output=3),
    Case("scalar", 4, metadata="sql", output=4),
    Case("absent", 5, output=5),
]


def accept_output(output):
    return True


@pytest.mark.parametrize(
    ("where", "expected_names"),
    [
        ({"kind": "sql"}, {"sql", "list"}),
        ({"metadata.kind": ("sql", "text")}, {"sql", "list", "text"}),
        ({"kind": "text", "level": 7}, {"list"}),
        ({"source.public": True}, {"text"}),
        ({"tag": "slow"}, {"sql"}),
        ({"kind": "none"}, set()),
    ],
)
def test_other_cases_are_skipped_without_a_call(where, expected_names):
    def check_case(input):
        assert CASES[input - 1].name in expected_names
        return True

    stored = run(Suite("s", CASES, [Binding(check_case, where=where)]))
    assert {item.case: item.kind for item in stored.observations()} == {
        case.name: "score" if case.name in expected_names else "skipped" for case in CASES
    }
    assert stored.state.completed_job_count == len(CASES)
    assert stored.verdict.status == ("passed" if expected_names else "inconclusive")


def test_resume_stores_each_skip_once_and_refuses_another_filter(tmp_path):
    def echo_input(input):
        if input == 3 and not (tmp_path / "restored").exists():
            raise StopRun("outage")
        return input

    def make_suite(kind):
        binding = Binding(accept_output, where={"kind": kind})
        return Suite("s", CASES, [binding], target=echo_input, trials=2)

    stopped = run(make_suite("sql"))
    (tmp_path / "restored").touch()
    with pytest.raises(SuiteChangedError, match="target or where"):
        resume(stopped, make_suite("text"))
    resumed = resume(stopped, make_suite("sql"))
    assert [item.kind for item in resumed.observations()] == ["score"] * 4 + ["skipped"] * 6
    assert resumed.state.completed_job_count == 20


def test_suite_file_filter_leaves_the_key_and_explains_a_skip(tmp_path):
    (path := tmp_path / "suite.yaml").write_text(
        """
name: s
cases: [{input: q, expected: a, output: a, metadata: {kind: text}}]
scorers: {same: {use: exact, where: {kind: [sql, 7]}}}
"""
    )
    suite = load_suite(path)
    [observation] = run(suite).observations()
    assert observation.reason == "the scorer applies only where metadata.kind is sql or 7"
    path.write_text(path.read_text().replace(", where: {kind: [sql, 7]}", ""))
    assert load_suite(path).bindings[0].scorer.key == observation.scorer


@pytest.mark.parametrize("where", ["kind=sql", {"kind": []}, {"kind": {"a": 1}}, {1: 2}])
def test_invalid_filter_is_rejected(where):
    with pytest.raises(EvalError, match=r"bindings\[0\]\.where"):
        Suite("s", CASES, [Binding(accept_output, where=where)])
