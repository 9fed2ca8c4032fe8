"""Scores use the labels and the context that the case file has now."""

import json
import random
from pathlib import Path

import pytest

from evals_core import Binding, Case, Suite
from evals_core.cases import CASE_FIELDS, copy_cases, read_chunks
from evals_core.serialization import ABSENT, decode_column, encode_column
from evals_orchestrator import run
from evals_orchestrator.cases.relabelling import CaseRelabeller
from tests.support.commands import invoke_cli

pytestmark = pytest.mark.usefixtures("working_directory")

ROW = {"name": "a", "input": "Peru", "expected": "Cusco", "output": "Cusco"}


def write_cases(*rows):
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def passed_run():
    Path("suite.yaml").write_text(
        "{name: s, cases: cases.jsonl, scorers: {s: exact}, gate: {mean: 1}}"
    )
    write_cases(ROW, ROW | {"name": "b"})
    invoke_cli("run")


def test_rescore_uses_corrected_label(passed_run):
    write_cases(ROW | {"name": "b", "expected": "Lima", "output": "Lima"}, ROW)
    assert "`expected` changed in 1 case" in invoke_cli("rescore", "latest", exit_code=1).output
    invoke_cli("verify", "latest")


def test_rescore_keeps_label_of_case_whose_input_changed(passed_run):
    write_cases(ROW | {"input": "Chile", "expected": "Santiago"})
    assert "name and input of 2 stored cases" in invoke_cli("rescore", "latest").output


def test_rescore_without_case_file_says_so(passed_run):
    Path("cases.jsonl").unlink()
    assert "cases.jsonl does not exist; using the stored" in invoke_cli("rescore", "latest").output


@pytest.mark.parametrize("seed", range(6))
def test_relabelling_matches_a_lookup_by_name(monkeypatch, seed):
    monkeypatch.setattr("evals_core.cases.CASES_PER_CHUNK", 7)
    generator = random.Random(seed)
    stored = [Case(f"c{index}", index, expected=1) for index in range(40)]
    current = [
        Case(
            case.name,
            generator.choice([case.input] * 5 + [-1]),
            generator.choice([1, True, ABSENT]),
        )
        for case in stored
        if seed < 2 or generator.random() > 0.05
    ]
    if seed > 3:
        generator.shuffle(current)
    relabeller, labels = CaseRelabeller(copy_cases(current), lambda _: None), []
    for chunk in read_chunks(copy_cases(stored), None):
        columns = dict.fromkeys(CASE_FIELDS, encode_column([ABSENT] * chunk.case_count))
        columns |= chunk.encoded_columns
        labels += decode_column((columns | relabeller.update_columns(columns))["expected"])
    relabeller.close()
    by_identity = {(case.name, case.input): case.expected for case in current}
    assert repr(labels) == repr([by_identity.get((case.name, case.input), 1) for case in stored])


def test_case_context_is_used_where_binding_sets_none():
    def is_supported(output, context):
        return output in (context or "")

    cases = [Case("a", "q", output="Bern", context="Bern"), Case("b", "q", output="Oslo")]
    for context, mean in (None, 0.5), ("Bern, Oslo", 1):
        stored = run(Suite("s", cases, [Binding(is_supported, context=context)]))
        assert stored.report().scorers[0].mean == mean


def test_validate_lists_unused_fields(passed_run):
    write_cases(ROW | {"context": "c", "passage": "p"})
    assert "fields that the suite does not read: 'passage'" in invoke_cli("validate").output
