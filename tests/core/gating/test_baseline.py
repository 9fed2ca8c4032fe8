"""The baseline file format, which runs may become a baseline, and partial acceptance."""

import math
from functools import partial

import numpy as np
import pytest

from evals_core import Baseline, EvalError, Thresholds
from evals_core.gating.baseline import BaselineRecord, MergedBaseline
from evals_core.gating.baseline_update import validate_baseline_run
from tests.support.results import INCONCLUSIVE_OUTCOME, InMemoryRun, make_scorer_key


def test_dumps_writes_one_sorted_record_per_line():
    text = Baseline.from_run(InMemoryRun({"a": [0.5, 1]}, case_names=["z", 'é"'])).dumps()
    shared_fields = (
        f'"scorer":"{make_scorer_key("a")}","scorerName":"a","stepKey":"s","suite":"demo"}}'
    )
    assert text.split("\n") == [
        '{"records":[',
        f'{{"case":"z","score":0.5,{shared_fields},',
        f'{{"case":"é\\"","score":1,{shared_fields}',
        '],"suite":"demo","version":2}',
        "",
    ]
    assert Baseline.loads(text).dumps() == text


@pytest.mark.parametrize(
    "run_options", [{"errors_by_row": {0: "boom"}}, {"unfinished_reason": "cancelled"}]
)
def test_failed_or_unfinished_run_cannot_become_baseline(run_options):
    run = InMemoryRun({"a": [1, 1]}, **run_options)
    validate_leniently = partial(validate_baseline_run, thresholds=Thresholds(min_coverage=0))
    for validate in Baseline.from_run, validate_leniently:
        with pytest.raises(EvalError) as raised:
            validate(run)
        assert raised.value.code == "baseline_refused"


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (InMemoryRun({"a": [1]}, selection="--limit 1"), "--limit 1"),
        (InMemoryRun({"a": [1, INCONCLUSIVE_OUTCOME]}), "1 inconclusive observation"),
        (InMemoryRun({"a": [None]}), "no score"),
    ],
)
def test_validate_baseline_run_rejects_partial_run(run, message):
    with pytest.raises(EvalError, match=message):
        validate_baseline_run(run, Thresholds())


def merge_scores(*names, baseline=None, run=None):
    baseline = baseline or InMemoryRun({"a": [1, 1], "b": [1, 1]}, case_names=["one", "gone"])
    run = run or InMemoryRun({"a": [0, 0], "b": [0, 0]}, case_names=["one", "new"])
    merged = MergedBaseline(baseline, run, names)
    return {
        (case, merged.scorer_names[scorer]): score
        for case, records in merged.iter_case_scores()
        for scorer, _, score in records
    }


def test_accept_case_replaces_only_its_scores():
    unchanged_scores = {("gone", "a"): 1, ("gone", "b"): 1}
    assert merge_scores("one") == {("one", "a"): 0, ("one", "b"): 0} | unchanged_scores


def test_accept_cases_adds_new_and_drops_removed_cases():
    added_scores = {("new", "a"): 0, ("new", "b"): 0}
    assert merge_scores("gone", "new") == {("one", "a"): 1, ("one", "b"): 1} | added_scores


def test_accept_scorer_replaces_only_its_scores():
    assert merge_scores("a") == {
        ("one", "a"): 0,
        ("new", "a"): 0,
        ("one", "b"): 1,
        ("gone", "b"): 1,
    }


def test_accept_scorer_replaces_its_earlier_version():
    baseline = Baseline.from_run(InMemoryRun({"a": [1]}))
    baseline = Baseline("demo", (baseline.records[0]._replace(scorer="earlier"),))
    merged = MergedBaseline(baseline, InMemoryRun({"a": [0]}), ["a"])
    assert list(merged.iter_case_scores()) == [("case-0", [(make_scorer_key("a"), "s", 0)])]


def test_accept_rejects_unknown_and_ambiguous_names():
    with pytest.raises(EvalError, match="Did you mean 'gone'"):
        merge_scores("gon")
    sides = {
        "baseline": InMemoryRun({"a": [1, 1]}, case_names=["a", "b"]),
        "run": InMemoryRun({"a": [0, 0]}, case_names=["a", "b"]),
    }
    with pytest.raises(EvalError, match="Write case:a or scorer:a"):
        merge_scores("a", **sides)
    assert merge_scores("case:a", **sides) == {("a", "a"): 0, ("b", "a"): 1}
    assert merge_scores("scorer:a", **sides) == {("a", "a"): 0, ("b", "a"): 0}


@pytest.mark.parametrize(
    ("record", "expected_path"),
    [
        *(
            (("demo", "c", "k", "s", score), "records[0].score")
            for score in (7.0, math.nan, True, "1")
        ),
        (("demo", "a\nb", "k", "s", 1), "records[0].case"),
        (("demo", "c", "k", None, 1), "records[0].stepKey"),
    ],
)
def test_baseline_in_memory_is_validated(record, expected_path):
    with pytest.raises(EvalError) as raised:
        Baseline("demo", (BaselineRecord(*record),))
    assert (raised.value.code, raised.value.path) == ("invalid_baseline", expected_path)


@pytest.mark.parametrize(
    ("arguments", "expected_path"),
    [((3, ()), "suite"), (("s", None), "records"), (("s", [1]), "records[0]")],
)
def test_baseline_arguments_are_validated(arguments, expected_path):
    with pytest.raises(EvalError) as raised:
        Baseline(*arguments)
    assert raised.value.path == expected_path


def test_baseline_in_memory_normalizes_scores():
    records = [BaselineRecord("s", "c", "k", "s", score) for score in (-0.0, 1, np.float64(0.5))]
    assert [repr(record.score) for record in Baseline("s", records).records] == [
        "0.0",
        "1.0",
        "0.5",
    ]
