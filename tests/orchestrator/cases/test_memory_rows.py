"""Cases from data frames and lists of dicts."""

from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from evals_core import EvalError, Suite
from evals_core.cases import decode_case_chunk, read_chunks
from evals_core.limits import CASES_PER_CHUNK
from evals_core.serialization import ABSENT
from evals_orchestrator import read_cases

ROWS = [
    {"id": 1, "question": "a", "answer": 4, "day": date(2024, 3, 1), "ok": True, "reply": "4"},
    {"id": 2, "question": "b", "answer": None, "day": None, "ok": None, "reply": None},
]
FIELDS = {"name": "id", "input": "question", "expected": "answer", "metadata": ["day", "ok"]}
CONSTRUCTORS = {
    "dicts": list,
    "generator": iter,
    "pandas": pd.DataFrame,
    "pandas-nullable": lambda rows: pd.DataFrame(rows).convert_dtypes(),
    "pandas-index": lambda rows: pd.DataFrame(rows).set_index("id"),
    "polars": pl.DataFrame,
    "polars-lazy": pl.LazyFrame,
    "pyarrow": pa.Table.from_pylist,
}
parametrize_by_source = pytest.mark.parametrize("build", CONSTRUCTORS.values(), ids=CONSTRUCTORS)


def read_columns(source):
    [columns] = map(decode_case_chunk, read_chunks(source, None))
    outputs = columns.outputs_by_variant.get("default", [None])[0]
    return {**columns.values_by_field, "output": outputs}


@parametrize_by_source
def test_every_source_gives_the_same_cases_and_blank_cells_are_absent(build):
    source = read_cases(build(ROWS), fields=FIELDS, recorded="reply")
    expected = {
        "name": ["1", "2"],
        "input": ["a", "b"],
        "expected": [4, ABSENT],
        "metadata": [{"day": "2024-03-01", "ok": True}, {}],
        "output": ["4", ABSENT],
    }
    assert repr(read_columns(source)) == repr(expected)
    assert read_columns(source) == expected  # it can be read again


@parametrize_by_source
def test_filters_apply_and_a_misspelt_column_is_reported(build):
    source = read_cases(build(ROWS), fields=FIELDS, where={"day": "2024-03-01"})
    assert read_columns(source)["name"] == ["1"]
    with pytest.raises(EvalError, match=r'rows\[0\].*no field "questoin".*"question"'):
        read_columns(read_cases(build(ROWS), fields={"input": "questoin"}))


@pytest.mark.parametrize("build", [pd.DataFrame, pl.DataFrame, pa.table])
def test_float32_keeps_its_shortest_decimal_and_nan_is_absent(build):
    frame = build({"input": np.array([1.0, 2.0]), "expected": np.array([0.1, np.nan], "float32")})
    columns = read_columns(read_cases(frame))
    assert repr((columns["input"], columns["expected"])) == "([1.0, 2.0], [0.1, ABSENT])"


def test_blank_cells_in_lists_and_json_columns():
    frame = pd.DataFrame({"A": ["x", None], "B": [None, "y"], "expected": ["[1]", None]})
    fields = {"input": {"choices": ["A", "B"]}}
    columns = read_columns(read_cases(frame, fields=fields, json_columns="expected"))
    assert columns["input"] == [{"choices": ["x"]}, {"choices": [None, "y"]}]
    assert columns["expected"] == [[1], ABSENT]


def test_cells_are_converted_and_unread_columns_are_not():
    @dataclass
    class Row:
        input: object
        image: bytes

    rows = [Row((np.int64(1), np.array([2])), b"\xff")]
    for source in rows, pd.DataFrame(rows):
        assert read_columns(read_cases(source))["input"] == [[1, [2]]]


def test_later_changes_to_a_frame_do_not_reach_the_cases():
    source = read_cases(frame := pd.DataFrame({0: ["before"]}), fields={"input": "0"})
    frame.loc[0, 0] = "after"
    assert read_columns(source)["input"] == ["before"]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (pd.DataFrame({"input": ["a", None]}), {}, r"rows\[1\]: has no input"),
        ([*[{"input": 1}] * CASES_PER_CHUNK, {"input": {2}}], {}, r"rows\[2000\]\.input: a set"),
        (pd.DataFrame([[1, 2]], columns=["input", "input"]), {}, "Rename or drop one"),
        (pl.DataFrame({"input": []}), {}, "rows: is empty"),
        (["a.csv"], {}, r"rows\[0\]: should be a case"),
        ({"input": [1]}, {}, "rows: must be a path, a data frame or a list of dicts"),
        (ROWS, {"sheet": "a"}, "sheet: applies only to a file"),
    ],
)
def test_invalid_rows_are_reported_with_their_location(rows, settings, message):
    with pytest.raises(EvalError, match=message):
        list(read_chunks(read_cases(rows, **settings), None))


@pytest.mark.parametrize("build", [list, pd.DataFrame, pl.DataFrame])
def test_rows_passed_directly_to_a_suite_name_the_fix(build):
    with pytest.raises(EvalError, match="read_cases"):
        Suite("s", build(ROWS))
