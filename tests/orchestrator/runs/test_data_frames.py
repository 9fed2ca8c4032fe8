"""`StoredRun.to_dataframe`."""

import narwhals as nw
import numpy as np
import pandas as pd
import pytest

from evals_core import Binding, Case, EvalError, Execution, Score, Suite
from evals_orchestrator import run


def answer_question(input, trial):
    if input == "fail":
        raise ValueError("no answer")
    return Execution({"answer": (input, np.int64(trial))}, latency_ms=5, cost_usd=0.25)


def compute_overlap(output):
    return {"precision": 0.5, "recall": Score(output["answer"][1], "by trial")}


def accept_output(output):
    return True


def list_values(series):
    pairs = zip(series.to_list(), series.is_null().to_list(), strict=True)
    return [None if is_null else value for value, is_null in pairs]


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    cases = [
        Case("a", "x", 4, {"kind": "sql", "public": True}),
        Case("b", "\ud800", metadata={"kind": "text", "size": 2**70}),
        Case("c", "fail", metadata="note"),
    ]
    bindings = [compute_overlap, Binding(accept_output, where={"kind": "sql"})]
    targets = {"small": answer_question, "large": answer_question}
    suite = Suite("s", cases, bindings, target=targets, trials=2)
    with run(suite, store=tmp_path_factory.mktemp("store")) as stored:
        yield stored


@pytest.mark.parametrize("backend", ["pandas", "polars", "pyarrow"])
def test_frame_has_a_row_for_each_trial_with_nulls_for_absent_values(stored_run, backend):
    frame = nw.from_native(stored_run.to_dataframe("large", backend=backend))
    columns = {name: list_values(frame[name]) for name in frame.columns}
    expected = {
        "case": ["a", "a", "b", "b", "c", "c"],
        "target": ["large"] * 6,
        "trial": [0, 1] * 3,
        "expected": [4, 4, None, None, None, None],
        "latency_ms": [5, 5, 5, 5, None, None],
        "cost_usd": [0.25] * 4 + [None] * 2,
        "metadata.kind": ["sql", "sql", "text", "text", None, None],
        "metadata.public": [True, True, None, None, None, None],
        "metadata": [None, None, None, None, "note", "note"],
        "score.compute_overlap.recall": [0, 1, 0, 1, None, None],
        "reason.compute_overlap.recall": ["by trial"] * 4 + [None] * 2,
        "score.accept_output": [1, 1, None, None, None, None],
        "status.accept_output": ["score", "score", "skipped", "skipped", None, None],
    }
    assert {name: columns[name] for name in expected} == expected
    assert ["no answer" in (error or "") for error in columns["error"]] == [False] * 4 + [True] * 2
    is_pandas = backend == "pandas"
    assert columns["output"][1] == ({"answer": ["x", 1]} if is_pandas else '{"answer":["x",1]}')
    assert columns["metadata.size"][2] == (2**70 if is_pandas else str(2**70))


def test_default_is_a_pandas_frame_of_every_target(stored_run):
    frame = stored_run.to_dataframe()
    assert isinstance(frame, pd.DataFrame)
    means = frame.groupby("target")["score.compute_overlap.recall"].mean()
    assert (len(frame), means.to_dict()) == (12, {"large": 0.5, "small": 0.5})


def test_unknown_backend_is_rejected(stored_run):
    with pytest.raises(EvalError, match=r'backend: .*"polars"'):
        stored_run.to_dataframe(backend="polar")
