"""Confidence intervals of a mean, checked against SciPy."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evals_core.statistics.accumulators import RunningStatistics

score_lists = st.lists(st.sampled_from([0.0, 1.0]) | st.floats(0, 1), min_size=1, max_size=40)


def accumulate_values(values, cluster_ids=None):
    statistics = RunningStatistics()
    statistics.extend(values, cluster_ids)
    return statistics


@pytest.mark.parametrize(
    ("pass_count", "case_count"), [(0, 1), (1, 1), (0, 30), (29, 30), (574, 10_000)]
)
def test_pass_rate_interval_matches_wilson(pass_count, case_count):
    values = [1.0] * pass_count + [0.0] * (case_count - pass_count)
    interval = accumulate_values(values).compute_estimate().interval
    wilson = stats.binomtest(pass_count, case_count).proportion_ci(method="wilson")
    assert (interval.low, interval.high) == pytest.approx((wilson.low, wilson.high), abs=1e-9)


def test_large_graded_sample_approaches_t_interval():
    rng = random.Random(1)
    values = [rng.random() for _ in range(50_000)]
    interval = accumulate_values(values).compute_estimate().interval
    t_interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert (interval.low, interval.high) == pytest.approx(tuple(t_interval), abs=3e-5)


@given(score_lists)
def test_interval_contains_mean_and_has_positive_width(values):
    estimate = accumulate_values(values).compute_estimate()
    interval = estimate.interval
    assert 0 <= interval.low <= round(estimate.mean, 12) <= interval.high <= 1
    assert interval.high - interval.low > 0.05


def test_duplicates_within_cluster_do_not_narrow_interval():
    values = [1.0] * 30 + [0.0] * 10
    original = accumulate_values(values).compute_estimate().interval
    duplicated = accumulate_values(values * 25, list(range(40)) * 25).compute_estimate().interval
    assert duplicated.low < original.low < original.high < duplicated.high < original.high + 0.04


def test_statistics_do_not_depend_on_batch_size():
    rng = random.Random(2)
    values = [rng.random() for _ in range(10_000)]
    batched = RunningStatistics()
    for start in range(0, len(values), 777):
        batched.extend(values[start : start + 777])
    assert batched.compute_estimate() == accumulate_values(values).compute_estimate()
    expected = [sum(int(value * 10) == index for value in values) for index in range(10)]
    assert batched.histogram == expected
