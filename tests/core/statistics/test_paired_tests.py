"""Paired intervals and significance tests, checked against independent implementations."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests

from evals_core.statistics.paired_tests import (
    PairedAccumulator,
    compute_holm_p_values,
    compute_mcnemar_p_value,
)
from tests.benchmarks import gate_simulation
from tests.support.tango import Z_CRITICAL_95, compute_tango_z


def compute_binary_difference(case_count, gain_count, loss_count):
    unchanged = [1.0] * (case_count - gain_count - loss_count)
    before = [0.0] * gain_count + [1.0] * loss_count + unchanged
    after = [1.0] * gain_count + [0.0] * loss_count + unchanged
    accumulator = PairedAccumulator()
    accumulator.extend(before, after)
    return accumulator.compute_difference()


@pytest.mark.parametrize(
    ("case_count", "gain_count", "loss_count"),
    [(30, 0, 3), (30, 0, 0), (50, 12, 2), (1000, 277, 51)],
)
def test_paired_pass_rate_interval_matches_tango(case_count, gain_count, loss_count):
    interval = compute_binary_difference(case_count, gain_count, loss_count).interval
    bounds = interval.low, interval.high
    z_scores = [compute_tango_z(case_count, gain_count, loss_count, bound) for bound in bounds]
    assert z_scores == pytest.approx([Z_CRITICAL_95, -Z_CRITICAL_95], abs=1e-5)


@given(st.integers(0, 3000), st.integers(1, 3000))
def test_mcnemar_matches_exact_binomial_test(gain_count, loss_count):
    expected = stats.binomtest(gain_count, gain_count + loss_count).pvalue
    actual = compute_mcnemar_p_value(gain_count, loss_count)
    assert actual == pytest.approx(expected, rel=1e-8, abs=1e-250)


@pytest.mark.parametrize("p_values", [[0.5], [0.01, 0.04, 0.03, 0.005], [0.02, 0.02, 0.9, 0.0]])
def test_holm_matches_statsmodels(p_values):
    expected = list(multipletests(p_values, method="holm")[1])
    assert compute_holm_p_values(p_values) == pytest.approx(expected)


@pytest.mark.parametrize("scenario", gate_simulation.SCENARIOS, ids=lambda scenario: scenario.name)
def test_simulated_error_rates_at_max_drop_are_within_bounds(scenario):
    rates = gate_simulation.simulate_gate(scenario, 100, gate_simulation.MAX_DROP, run_count=300)
    assert min(rates["mean"], rates["difference"]) >= gate_simulation.MIN_COVERAGE
    assert max(rates["failed"], rates["passed"]) <= gate_simulation.MAX_ERROR_RATE
