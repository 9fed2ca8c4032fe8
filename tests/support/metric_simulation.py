"""Seeded simulations of the intervals and of `max_regression`, on runs that did not change."""

import math
from collections import Counter
from functools import partial
from random import Random

from evals_core.corpus.classification import encode_cell_name
from evals_core.corpus.formulas import parse_formula
from evals_core.gating.metric_pairs import MetricPairs
from evals_core.metrics import USAGE_METRICS, Metric
from evals_core.statistics.bootstrap import StatisticsAccumulator
from evals_core.statistics.metric_changes import run_regression_tests
from evals_core.statistics.quantities import MeanAccumulator

MACRO_F1 = Metric(maximum=1, formula="macro_f1()")
CLASS_PROBABILITIES = {"a": 0.5, "b": 0.3, "c": 0.15, "d": 0.05}
CELL_PROBABILITIES = {
    encode_cell_name(expected, predicted): probability * (0.85 if predicted == expected else 0.05)
    for expected, probability in CLASS_PROBABILITIES.items()
    for predicted in CLASS_PROBABILITIES
}


def simulate(metric, accumulator_type, draw_cases, true_value, max_regression, run_count):
    """Return the rates of coverage and of each status. The two sides are drawn independently."""
    random, counts = Random(1), Counter()
    for _ in range(run_count):
        before, after = draw_cases(random), draw_cases(random)
        accumulator, pairs = accumulator_type(), MetricPairs(accumulator_type)
        accumulator.extend(after)
        estimate = accumulator.compute_metric_value(metric)
        counts["covered"] += estimate.low <= true_value <= estimate.high
        pairs.extend([(*pair, 0) for pair in zip(before, after, strict=True)], False)
        change = pairs.compute_change(metric)
        counts[run_regression_tests([(change, max_regression)])[0].status] += 1
        counts["failed at 0"] += run_regression_tests([(change, 0)])[0].status == "failed"
    return Counter({name: count / run_count for name, count in counts.items()})


def simulate_latency(case_count, sigma, run_count):
    def draw_cases(random):
        return [random.lognormvariate(6, sigma) for _ in range(case_count)]

    metric, true_mean = USAGE_METRICS["latency_ms"], math.exp(6 + sigma**2 / 2)
    return simulate(metric, MeanAccumulator, draw_cases, true_mean, 0.2, run_count)


def draw_label_cases(case_count, random):
    cells = random.choices([*CELL_PROBABILITIES], [*CELL_PROBABILITIES.values()], k=case_count)
    return [{cell: 1} for cell in cells]


def compute_true_macro_f1():
    formula = parse_formula(MACRO_F1.formula)
    return formula.evaluate(formula.reduce_statistics(CELL_PROBABILITIES))


def simulate_macro_f1(case_count, run_count):
    draw_cases, true_value = partial(draw_label_cases, case_count), compute_true_macro_f1()
    return simulate(MACRO_F1, StatisticsAccumulator, draw_cases, true_value, 0.1, run_count)


def count_covering_macro_f1_intervals(case_count, run_count):
    """Return the number of intervals that contain the true value, without any comparison."""
    random, true_value, covered_count = Random(2), compute_true_macro_f1(), 0
    for _ in range(run_count):
        accumulator = StatisticsAccumulator()
        accumulator.extend(draw_label_cases(case_count, random))
        estimate = accumulator.compute_metric_value(MACRO_F1)
        covered_count += estimate.low <= true_value <= estimate.high
    return covered_count
