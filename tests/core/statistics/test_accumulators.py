"""Sliding-window rates and variance components."""

import random

import pytest

from evals_core import build_report
from evals_core.statistics.accumulators import RateWindow
from tests.support.results import InMemoryRun


def measure_rates(window, samples):
    return [window.measure_rate(now, count) for now, count in samples]


def test_rate_window_drops_samples_older_than_min_seconds():
    samples = [(0, 0), (10, 1000), (20, 1010), (30, 1010)]
    assert measure_rates(RateWindow(10), samples) == [None, 100, 1, 0]


def test_rate_window_extends_until_min_count():
    samples = [(0, 0), (10, 1), (20, 1), (40, 2), (50, 6)]
    assert measure_rates(RateWindow(10, min_count=5), samples) == [None, 0.1, 0.05, 0.05, 0.125]


def test_rate_window_restarts_when_count_decreases():
    samples = [(0, 0), (1, 100), (2, 10), (3, 15)]
    assert measure_rates(RateWindow(10), samples) == [None, 100, None, 5]


def test_noise_separates_judge_and_target_components():
    rng = random.Random(4)

    def generate_trial_scores():
        outputs = [0.5 + rng.gauss(0, 0.08) for _ in range(3)]
        return tuple(outputs[trial % 3] + rng.gauss(0, 0.03) for trial in range(6))

    scores = {"a": [generate_trial_scores() for _ in range(1500)]}
    noise = build_report(InMemoryRun(scores, outputs_per_case=3)).scorers[0].noise
    assert (noise.judge, noise.target) == pytest.approx((0.03, 0.08), rel=0.04)


def test_unidentifiable_noise_components_are_none():
    scores = {"a": [(1, 0), (1, 1)]}
    single_scored = build_report(InMemoryRun(scores)).scorers[0].noise
    rescored = build_report(InMemoryRun(scores, outputs_per_case=1)).scorers[0].noise
    assert (single_scored.total, single_scored.judge, single_scored.target) == (
        pytest.approx(0.5),
        None,
        None,
    )
    assert (rescored.judge, rescored.target) == (pytest.approx(0.5), None)
