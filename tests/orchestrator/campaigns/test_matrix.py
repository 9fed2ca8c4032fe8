from math import comb
from random import Random

import pytest

from evals_core import compare
from evals_core.reports.leaderboards import build_leaderboards
from tests.support.campaigns import get_scheduled_time

APP_SOURCE = """
    def answer(input, *, model, floor):
        return float(input[model] >= floor)
"""
GAPS_SOURCE = """
    def sparse(input):
        return [1.0, 1.0, 1.0, 1.0][input]

    def steady(input):
        return float(input < 18)
"""
ACCURACY_BY_MODEL = {"small": 0.5, "large": 0.8, "twin": 0.79}


@pytest.fixture
def case_inputs(project):
    random = Random(1)
    offsets = [random.random() for _ in range(200)]
    rows = [
        {model: offset + accuracy for model, accuracy in ACCURACY_BY_MODEL.items()}
        for offset in offsets
    ]
    project.cli.write_file("app.py", APP_SOURCE)
    cases = [{"input": row, "metadata": {"topic": index % 20}} for index, row in enumerate(rows)]
    target = {"use": "app:answer", "with": {"model": "small", "floor": 1}}
    project.write_suite({}, cases=cases, target=target)
    return rows


def build_matrix(*models):
    return {model: {"with": {"model": model}} for model in models}


def test_variants_are_ranked_with_paired_differences(project, case_inputs):
    project.write_campaign(
        matrix=build_matrix(*ACCURACY_BY_MODEL), suites=["a.yaml", "recorded.yaml"]
    )
    project.write_suite({"x": 1}, "recorded")
    assert project.run_campaign(1).verdict == "passed"
    targets = project.history.targets(get_scheduled_time(1))
    assert [target.variant for target in targets] == [*ACCURACY_BY_MODEL, "default"]

    differences = {
        (comparison.other_variant, target.variant): comparison.difference
        for target in targets
        for comparison in target.variant_comparisons
    }
    exact_p_values = []
    for (higher, lower), difference in differences.items():
        deltas = [(row[lower] >= 1) - (row[higher] >= 1) for row in case_inputs]
        assert difference.delta == pytest.approx(sum(deltas) / len(case_inputs))
        discordant_count = len(deltas) - deltas.count(0)
        tail_count = sum(comb(discordant_count, k) for k in range(deltas.count(1) + 1))
        exact_p_values.append(2 * tail_count / 2**discordant_count)
    assert len(differences) == 3
    assert [difference.p_value for difference in differences.values()] == pytest.approx(
        exact_p_values
    )
    min_adjusted_p_value = min(difference.adjusted_p_value for difference in differences.values())
    assert min_adjusted_p_value == pytest.approx(3 * min(exact_p_values))
    (leaderboard,) = build_leaderboards(targets)
    assert [row[-1] for row in leaderboard.rows] == ["leads", "too close to call", "worse"]
    assert leaderboard.rows[-1][0] == "small"


def test_variant_differences_use_clusters_like_compare(project, case_inputs):
    project.write_campaign(matrix=build_matrix("large", "small"))
    with (project.cli.directory / "a.yaml").open("a") as file:
        file.write("gate: {cluster: topic}\ntrials: 2\n")
    run = project.store.open(project.run_campaign(1).suites[0].run_id)
    comparison = compare(run.variant("large"), run.variant("small"), thresholds=run.thresholds)
    (accumulator,) = comparison.paired_accumulators.values()
    (variant_comparison,) = project.history.targets(get_scheduled_time(1))[1].variant_comparisons
    expected_low = accumulator.compute_difference().interval.low
    assert variant_comparison.difference.interval.low == pytest.approx(expected_low)
    assert variant_comparison.difference.test == "score"


def test_references_are_per_variant_and_new_variant_needs_none(project, case_inputs):
    with (project.cli.directory / "a.yaml").open("a") as file:
        file.write("gate: {max_drop: 0.1}\n")
    project.write_campaign(matrix=build_matrix("large"))
    project.run_campaign(1)
    project.write_campaign(matrix=build_matrix("twin") | {"large": {"with": {"model": "small"}}})
    (suite,) = project.run_campaign(2).suites
    assert [reason.split(":")[0] for reason in suite.reasons] == ["large"]
    assert project.get_reference_time("a", "large") == get_scheduled_time(1)
    assert project.get_reference_time("a", "twin") == get_scheduled_time(2)


def test_target_with_gaps_does_not_lead(project):
    project.cli.write_file("gaps.py", GAPS_SOURCE)
    cases = [{"input": index} for index in range(20)]
    targets = {name: f"gaps:{name}" for name in ("sparse", "steady")}
    scorers = {"s": "scorers:given", "t": {"use": "scorers:given", "id": "other"}}
    project.run_campaign(1, {}, cases=cases, targets=targets, scorers=scorers)
    overall, leaderboard, _ = build_leaderboards(project.history.targets(get_scheduled_time(1)))
    assert [(row[0], row[3], row[-1]) for row in leaderboard.rows] == [
        ("steady", "100%", ""),
        ("sparse", "20.0%", "unranked: its gaps allow 0.200 to 1.000"),
    ]
    assert [row[:4] for row in overall.rows] == [
        ("steady", "0.900", "100%", "0"),
        ("sparse", "1.000", "20.0%", "0"),
    ]
