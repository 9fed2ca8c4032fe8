"""Conversion of Python values to JSON data."""

import json
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from types import MappingProxyType
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, SecretStr

from evals_core import Case, EvalError, Score, Suite
from evals_core.conversion import to_json_data
from evals_orchestrator import run


@dataclass
class Answer:
    text: Any
    sources: tuple = ()


class Reply(BaseModel):
    value: Any
    key: SecretStr = SecretStr("hunter2")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((1, ("a",)), [1, ["a"]]),
        (MappingProxyType({"a": (1,)}), {"a": [1]}),
        ([np.int64(3), np.bool_(True), np.float64(0.5), np.str_("a")], [3, True, 0.5, "a"]),
        ([np.float32(0.1), np.longdouble(0.5), np.array(2)], [0.1, 0.5, 2]),
        (np.array([[0.1, 0.2]], dtype="float32"), [[0.1, 0.2]]),
        (np.array([(1,), None], dtype=object), [[1], None]),
        (np.array(["2024-03-01T12:00", "NaT"], "M8[ns]"), ["2024-03-01T12:00:00", None]),
        ([np.datetime64("2024-03-01"), np.timedelta64(10**9, "ns")], ["2024-03-01", "PT1S"]),
        ([pd.NA, pd.NaT, pd.Timestamp("2024-03-01")], [None, None, "2024-03-01T00:00:00"]),
        ([date(2024, 3, 1), datetime(2024, 3, 1, 9)], ["2024-03-01", "2024-03-01T09:00:00"]),
        ([timedelta(seconds=90), pd.Timedelta(seconds=1)], ["PT1M30S", "PT1S"]),
        ([Decimal("1.10"), UUID(int=0)], ["1.10", "00000000-0000-0000-0000-000000000000"]),
        ([Enum("Color", {"RED": "red"}).RED, IntEnum("Level", ["LOW"]).LOW], ["red", 1]),
        (
            Answer("a", (Answer(np.int8(1)),)),
            {"text": "a", "sources": [{"text": 1, "sources": []}]},
        ),
        (Reply(value=np.array([1])), {"value": [1], "key": "**********"}),
    ],
)
def test_value_is_converted_to_exactly_the_json_types(value, expected):
    assert repr(to_json_data(value)) == repr(json.loads(json.dumps(expected)))


def test_original_is_not_modified():
    value = {"a": [(1,)], "b": {"c": (2,)}}
    assert to_json_data(value) == {"a": [[1]], "b": {"c": [2]}}
    assert value == {"a": [(1,)], "b": {"c": (2,)}}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Answer([{1}]), r"input\.text\[0\]: a set is not plain data"),
        ((b"",), r"input\[0\]: a bytes is not plain data"),
        (np.array([1j]), "input: a NumPy complex128 is not plain data"),
        ({1: 2}, "input: the key 1 is not a string"),
        (Answer, "input: a type is not plain data"),
        (Reply(value=object()), "input: .*object is not plain data"),
    ],
)
def test_other_values_are_rejected_with_their_path(value, message):
    with pytest.raises(EvalError, match=message):
        to_json_data(value, "input")


def test_cycle_is_rejected():
    answer = Answer(None)
    answer.text = (answer,)
    with pytest.raises(EvalError, match="contains itself"):
        to_json_data(answer)


def test_cases_outputs_and_results_are_converted_in_a_run():
    @dataclass
    class Overlap:
        precision: Any
        recall: Any

    def answer_question(input):
        return Answer(input, (np.int64(2),))

    def compute_overlap(output):
        return Overlap(np.float32(0.7), Score(np.bool_(True), meta=(output, np.array([1]))))

    suite = Suite("s", [Case("a", date(2024, 3, 1))], [compute_overlap], target=answer_question)
    assert [(item.scorer_name, item.score, item.meta) for item in run(suite).observations()] == [
        ("compute_overlap.precision", 0.7, None),
        ("compute_overlap.recall", 1, [{"text": "2024-03-01", "sources": [2]}, [1]]),
    ]
