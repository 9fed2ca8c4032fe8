"""Prints the coverage of metrics' intervals, and the verdicts on unchanged runs.

Run it with `python -m tests.benchmarks.metric_intervals`.
"""

import math

from tests.support.metric_simulation import (
    count_covering_macro_f1_intervals,
    simulate_latency,
    simulate_macro_f1,
)

COVERAGE_RUN_COUNT = 2000

if __name__ == "__main__":
    coverage = count_covering_macro_f1_intervals(1000, COVERAGE_RUN_COUNT) / COVERAGE_RUN_COUNT
    margin = 1.96 * math.sqrt(coverage * (1 - coverage) / COVERAGE_RUN_COUNT)
    print(f"macro-F1, 1000 cases: coverage {coverage:.2%} ± {margin:.2%}", flush=True)
    for case_count, sigma in (30, 1.0), (100, 1.5), (1000, 1.0):
        rates = dict(simulate_latency(case_count, sigma, 1000))
        print(f"log-normal, sigma {sigma}, {case_count} cases: {rates}", flush=True)
    for case_count in 100, 1000:
        rates = dict(simulate_macro_f1(case_count, 200))
        print(f"macro-F1, {case_count} cases: {rates}", flush=True)
