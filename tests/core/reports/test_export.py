import csv
import io
import json
from dataclasses import asdict

import pytest

from evals_core.reports.export import export_csv_lines, export_json_lines
from evals_core.results import iter_observations
from evals_core.serialization import to_camel_case
from tests.support.results import (
    FIXED_TIMESTAMP,
    INCONCLUSIVE_OUTCOME,
    MARKUP_NAMES,
    MARKUP_TEXT,
    InMemoryRun,
    make_runs_with_markup,
)


def test_export_lists_observations_in_declaration_order():
    detailed_outcome = {"score": 0.25, "reason": MARKUP_TEXT, "meta": {"n": [2**70]}}
    run = InMemoryRun(
        {
            "a": [(1, 0), (INCONCLUSIVE_OUTCOME, 0.1), (1, 1)],
            "b": [(None, detailed_outcome), (1, 1), (1, 1)],
        },
        case_names=["z", "a", "m"],
        errors_by_row={2: "boom"},
        page_size=2,
    )
    lines = "".join(export_json_lines(run)).encode().splitlines()
    assert list(map(json.loads, lines)) == [
        {
            to_camel_case(name): value
            for name, value in asdict(observation).items()
            if value is not None
        }
        for observation in iter_observations(run.info, run.iter_pages())
    ]
    assert len(lines) == 7


def test_export_includes_untruncated_data_on_request():
    output = {"text": MARKUP_TEXT * 1000}
    run = InMemoryRun({"a": [1]}, fields={"input": [None], "output": [output]}, variant="big")
    record = json.loads("".join(export_json_lines(run, include_outputs=True)).encode())
    assert (record["input"], record["output"], record["target"]) == (None, output, "big")
    assert "expected" not in record


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "\uff1d1", '=A";=B'])
def test_csv_escapes_formula_prefixes(text):
    run = InMemoryRun(
        {text: [{"score": 0.5, "reason": text}]}, case_names=[text], fields={"output": [text]}
    )
    (row,) = csv.DictReader(io.StringIO("".join(export_csv_lines(run, include_outputs=True))))
    assert {row[name] for name in ("case", "scorerName", "reason", "output")} == {f"'{text}"}
    assert (row["score"], row["meta"], row["at"]) == ("0.5", "", FIXED_TIMESTAMP)


def test_csv_has_one_row_per_observation_with_markup():
    run, _ = make_runs_with_markup()
    text = "".join(export_csv_lines(run, include_outputs=True))
    rows = list(csv.reader(io.StringIO(text.encode().decode())))
    assert (len(rows) - 1, len(set(map(len, rows)))) == (2 * len(MARKUP_NAMES), 1)
