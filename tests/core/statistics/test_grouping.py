"""Slices and clusters, as reports and gates use them."""

import random

import pytest

from evals_core import Thresholds, build_report
from evals_core.statistics.grouping import MAX_CLUSTERS, MAX_SLICE_VALUES
from tests.support.results import INCONCLUSIVE_OUTCOME, InMemoryRun


def make_run(scores, metadata, **options):
    return InMemoryRun({"a": scores}, fields={"metadata": metadata}, **options)


def test_slices_support_lists_paths_and_absent_values():
    metadata = [{"m": {"tag": ["x", "y"]}}, {"m": {"tag": "x"}}, {}, {"m": {"tag": 3}}, None]
    run = make_run([1, 0, 1, INCONCLUSIVE_OUTCOME, 0], metadata, page_size=2)
    (scorer,) = build_report(run, thresholds=Thresholds(slices=["m.tag"])).scorers
    assert [
        (entry.value, entry.mean, entry.cases, entry.inconclusive) for entry in scorer.slices
    ] == [
        ("(none)", 0.5, 2, 0),
        ("3", None, 0, 1),
        ("x", 0.5, 2, 0),
        ("y", 1, 1, 0),
    ]


def test_slice_count_is_bounded_and_noted_in_report():
    run = make_run([1] * 200, [{"id": row} for row in range(200)])
    report = build_report(run, thresholds=Thresholds(slices=["id", "typo"]))
    id_slices = [entry for entry in report.scorers[0].slices if entry.field == "id"]
    assert (len(id_slices), sum(entry.cases for entry in id_slices)) == (MAX_SLICE_VALUES + 1, 200)
    assert "(other)" in report.notes[0]
    assert "'typo'" in report.notes[1]


def test_holm_corrects_across_scorers_and_slices():
    metadata = [{"half": row < 20} for row in range(40)]
    after = make_run([0] * 6 + [1] * 34, metadata, step_key="new")
    unsliced = build_report(after, make_run([1] * 40, metadata)).scorers[0].difference
    sliced = build_report(after, make_run([1] * 40, metadata), Thresholds(slices=["half"]))
    assert (unsliced.adjusted_p_value, unsliced.direction) == (pytest.approx(2 / 64), "worse")
    difference = sliced.scorers[0].difference
    assert (difference.adjusted_p_value, difference.direction) == (pytest.approx(6 / 64), None)


def test_cluster_counts_as_one_unit_in_drop_test():
    metadata = [{"doc": row // 30} for row in range(300)]
    before, after = make_run([1] * 300, metadata), make_run([0] * 30 + [1] * 270, metadata)
    verdicts = [
        build_report(after, before, Thresholds(max_drop=0.03, cluster=cluster)).verdict.status
        for cluster in (None, "doc")
    ]
    assert verdicts == ["failed", "inconclusive"]


def test_cluster_field_absent_from_all_cases_is_inconclusive():
    verdict = build_report(make_run([1], [{}]), thresholds=Thresholds(cluster="doc")).verdict
    assert (verdict.exit_code, "'doc'" in verdict.reasons[0]) == (5, True)


def test_merging_excess_clusters_preserves_interval_width():
    rng = random.Random(3)
    scores = [float(rng.random() < 0.5) for _ in range(3 * MAX_CLUSTERS)]
    duplicated_run = make_run(scores * 2, [{"doc": row} for row in range(len(scores))] * 2)
    actual = build_report(duplicated_run, thresholds=Thresholds(cluster="doc")).scorers[0].interval
    expected = build_report(InMemoryRun({"a": scores})).scorers[0].interval
    assert actual.high - actual.low == pytest.approx(expected.high - expected.low, rel=0.05)
