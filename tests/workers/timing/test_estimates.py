import math
from collections import Counter
from dataclasses import replace
from random import Random

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evals_workers.timing.estimates import (
    compare_paired_times,
    compute_sample_statistics,
    remove_outliers,
)
from evals_workers.timing.protocol import PRESETS, TimingProtocol

PROTOCOL = TimingProtocol(resamples=200)
TIMES = st.lists(st.floats(0.01, 1e6), min_size=1, max_size=20)


@given(TIMES)
@settings(max_examples=40)
def test_sample_statistics_match_numpy(values):
    sample = compute_sample_statistics(values)
    q1, median, q3 = numpy.percentile(values, [25, 50, 75])
    mad = numpy.median(abs(numpy.array(values) - median))
    assert (sample.q1, sample.median, sample.q3, sample.mad, sample.stdev) == pytest.approx(
        (q1, median, q3, mad, numpy.std(values)), abs=1e-6
    )


def test_outlier_removal_methods():
    values = [10, 11, 12, 13, 14, 19, 100]
    assert remove_outliers(values, "tukey") == values[:-1]
    assert remove_outliers(values, "mad") == values[:-1]
    assert remove_outliers([10, 11, 12, 13, 16], "tukey") == [10, 11, 12, 13, 16]
    assert remove_outliers([10, 11, 12, 13, 16], "mad") == [10, 11, 12, 13]
    assert remove_outliers(values, "none") == values


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([-50] * 10, "faster"),
        ([-1] * 10, "faster"),
        ([1] * 10, "slower"),
        ([0.5] * 10, "equivalent"),
        ([-0.5, 0.5] * 5, "equivalent"),
        ([-20, 30] * 5, "unknown"),
    ],
)
def test_verdict_from_paired_differences(differences, verdict):
    estimate = compare_paired_times(
        [100] * 10, [100 + difference for difference in differences], PROTOCOL, seed=1
    )
    assert estimate.verdict == verdict
    assert estimate.change_percent == pytest.approx(numpy.median(differences))
    assert estimate.speedup == pytest.approx(100 / (100 + numpy.median(differences)))


def test_zero_baseline_gives_unknown_verdict():
    estimate = compare_paired_times([0, 0, 0], [1, 1, 1], PROTOCOL, seed=1)
    assert (estimate.verdict, estimate.speedup, estimate.change_percent) == ("unknown", None, None)


@pytest.mark.parametrize("invalid_time", [math.nan, math.inf])
def test_non_finite_times_raise(invalid_time):
    with pytest.raises(ValueError, match="finite"):
        compare_paired_times([1, 2], [1, invalid_time], PROTOCOL, seed=1)


def test_speedup_interval_is_bounded_with_noisy_baseline():
    baseline = [80, 90, 95, 100, 100, 105, 110, 120, 150, 200]
    estimate = compare_paired_times(baseline, [time / 50 for time in baseline], PROTOCOL, seed=1)
    assert estimate.speedup_interval == pytest.approx((50, 50))


@given(st.lists(st.tuples(st.floats(1, 100), st.floats(1, 100)), min_size=1, max_size=12))
@settings(max_examples=30)
def test_estimate_ignores_order_and_interval_matches_verdict(pairs):
    estimate = compare_paired_times(*zip(*pairs, strict=True), PROTOCOL, seed=3)
    assert estimate == compare_paired_times(*zip(*pairs[::-1], strict=True), PROTOCOL, seed=3)
    low, high = estimate.speedup_interval
    assert low <= high
    assert estimate.verdict != "faster" or low > 1
    assert estimate.verdict != "slower" or high < 1


def test_regression_gate_tolerates_drift_and_spikes():
    protocol, verdict_counts = replace(PRESETS["regression_gate"], resamples=300), Counter()
    for seed in range(100):
        random = Random(seed)
        drift = [random.uniform(100, 170) for _ in range(20)]

        def sample_times(cost, random=random, drift=drift):
            spikes = random.choices([1, 3], [19, 1], k=20)
            return [
                cost * base_time * random.gauss(1, 0.03) * spike
                for base_time, spike in zip(drift, spikes, strict=True)
            ]

        for cost in (1, 1.2):
            verdict_counts[
                cost,
                compare_paired_times(sample_times(1), sample_times(cost), protocol, seed).verdict,
            ] += 1
    assert verdict_counts[1, "faster"] + verdict_counts[1, "slower"] <= 5
    assert verdict_counts[1.2, "slower"] >= 95
