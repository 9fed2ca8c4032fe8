"""The betting confidence sequence, and the error rates of early stopping."""

import math
from random import Random

import pytest

from evals_core.statistics.confidence_sequences import BET_FRACTIONS, ClusterSample
from tests.benchmarks.early_stop_simulation import MAX_DROP, SCENARIOS, simulate_runs


def estimate_mean(rows, lower_bound=0.0, max_cluster_size=1, cluster_ids=None):
    sample = ClusterSample(lower_bound, max_cluster_size)
    sample.extend(rows, cluster_ids)
    return sample.compute_estimate()


@pytest.mark.parametrize("seed", range(5))
def test_p_value_is_close_to_that_of_the_exact_wealth_and_never_lower(seed):
    random = Random(seed)
    values = [random.random() for _ in range(200)]
    wealths = [
        math.prod(1 + fraction * (0.7 - value) / 0.3 for value in values)
        for fraction in BET_FRACTIONS
    ]
    expected = 2 * len(wealths) / sum(wealths)
    p_value = estimate_mean([[value] for value in values]).compute_one_sided_p_value(0.7)
    assert expected <= p_value < 1.25 * expected < 1


def test_equal_values_in_clusters_count_as_one_value_each():
    values = [1.0, 0.0, 1.0] * 40
    clustered = estimate_mean([[value] for value in values * 3], 0.0, 3, list(range(120)) * 3)
    assert clustered.interval == estimate_mean([[value] for value in values]).interval


def test_unseen_large_cluster_widens_the_interval():
    rows = [[0.0]] * 300
    assert estimate_mean(rows, -1.0).is_above(-0.03)
    assert not estimate_mean(rows, -1.0, max_cluster_size=10).is_above(-0.03)


def test_means_at_the_end_of_the_range():
    assert estimate_mean([]) is None
    assert estimate_mean([[1.0]] * 50).interval.high == 1
    assert estimate_mean([[1.0]] * 50).compute_one_sided_p_value(1.0) == 1
    assert estimate_mean([[1.0], [0.5]]).compute_one_sided_p_value(1.0) == 0


@pytest.mark.parametrize("scenario", SCENARIOS[1::2], ids=lambda scenario: scenario.name)
def test_wrong_verdicts_at_the_boundary_are_rare(scenario):
    rates, _ = simulate_runs(scenario, 600, MAX_DROP, run_count=150)
    assert max(rates["failed"], rates["passed"]) <= 0.05
