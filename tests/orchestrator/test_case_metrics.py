"""Distributions, changes of a metric in single cases, and conditions, in suites without tasks."""

import statistics
from random import Random

import pytest

from evals_core import Baseline, BaselineRecord, Case, Metric, Suite, Thresholds, compare, scorer
from evals_core.gating.manifest import Manifest
from evals_core.statistics.distribution import Distribution
from evals_orchestrator import run


def test_distribution_matches_statistics_module():
    random = Random(0)
    for count in range(1, 31):
        values = [round(random.uniform(-5, 5), count % 3) for _ in range(count)]
        distribution = Distribution.from_values(values, 30)
        assert distribution.mean == pytest.approx(statistics.fmean(values), abs=1e-12)
        assert distribution.variance == pytest.approx(statistics.pvariance(values), abs=1e-12)
        ranks = {value: sum(element <= value for element in values) for value in values}
        expected_p90 = min(value for value, rank in ranks.items() if 10 * rank >= 9 * count)
        assert (distribution.p90, distribution.unmeasured_count) == (expected_p90, 30 - count)


@pytest.mark.parametrize(
    ("higher_is_better", "before", "after", "expected"),
    [
        (True, [1, 1], [1, 0], [("regressed", "regressed")]),
        (True, [1, 0], [1, 1], []),
        (True, [1, 0], [0, 1], []),
        (True, [1], [], [("incomparable", "incomparable")]),
        (True, [], [0], []),
        (False, [0], [7], [("regressed", "unchanged")]),
        (None, [1], [9], []),
    ],
)
def test_exact_metric_fails_if_worse_or_lost(higher_is_better, before, after, expected):
    manifest = Manifest(metrics={"m": Metric(higher_is_better=higher_is_better)})
    sides = (
        Baseline("s", [BaselineRecord("s", "a", "m", "step", value) for value in side], manifest)
        for side in (before, after)
    )
    comparison = compare(
        *sides, thresholds=Thresholds.from_value({"metrics": {"m": {"exact": True}}})
    )
    changes = comparison.case_changes
    assert [(change.mean_direction, change.variance_direction) for change in changes] == expected
    assert comparison.failed_change_count == len(expected)


@scorer(metrics={"count": Metric("words", higher_is_better=False)})
def words(output):
    return len(output.split())


def run_outputs(run_id, *outputs, **options):
    cases = [Case(f"c{index}", "", output=output) for index, output in enumerate(outputs)]
    gate = Thresholds.from_value({"metrics": {"words.count": {"exact": True}}})
    return run(Suite("s", cases, [words], gate=gate), run_id=run_id, **options)


def test_exact_rule_and_threshold_lists_apply_to_ordinary_suite(cli):
    before = run_outputs("before", "a b", "a b c d")
    after = run_outputs("after", "a b c", "a", baseline=before)
    reason = "case c0, target default: the mean of words.count went from 2 to 3"
    assert after.verdict.reasons == [reason]
    lists = {
        "fail": [{"metric": "words.count", "op": "gt", "value": 3}],
        "informational": [
            {"metric": "summary.words.count.max", "op": "gt", "value": 3},
            {"metric": "summary.words.count.total", "op": "neq", "value": 6},
            {"metric": "summary.cost.usd.mean", "op": "gt", "value": 1},
        ],
    }
    cli.write_file("limits.yaml", lists)
    report = cli("gate", "before", "--thresholds", "limits.yaml", "--json", exit_code=1).json
    assert [breach["value"] for breach in report["thresholds"]] == [4, 4, None]
    reason = "threshold words.count gt 3: it is 4.0 for case c1, target default, trial 0"
    assert report["verdict"]["reasons"] == [reason]
