"""Simulate the error rates and the cases used of early stopping, with its final test.

    python -m tests.benchmarks.early_stop_simulation [--runs 1000] [--cases 20000]

Each run is drawn from a fixed seed, and tested with `max_drop: 0.03` at the product's checkpoints.
Errors are counted where they are most likely: at a true drop of exactly `max_drop`.
"""

import argparse
from collections import Counter
from statistics import median

import numpy as np

from evals_core.gating.early_stop import compute_next_checkpoint
from evals_core.statistics.accumulators import RunningStatistics
from evals_core.statistics.confidence_sequences import ClusterSample
from evals_core.statistics.paired_tests import run_drop_tests
from tests.benchmarks.gate_simulation import MAX_DROP, Scenario

SCENARIOS = (
    Scenario("pass/fail, 2% flips"),
    Scenario("pass/fail, 10% flips", noise=0.1),
    Scenario("graded, some noise", noise=0.2, is_graded=True),
    Scenario("graded, all noise", noise=1, is_graded=True),
    Scenario("clusters of about 5", noise=0.1, cluster_size=5),
    Scenario("clusters of about 5, flipping whole", cluster_size=5, cluster_correlation=1),
)


def simulate_run(scenario, rng, case_count, true_drop):
    """Return the status of one run, and the number of cases that it used."""
    baseline_scores, run_scores, clusters = scenario.generate_scores(rng, case_count, true_drop)
    deltas = run_scores - baseline_scores
    sizes = np.ones(case_count, int) if clusters is None else np.bincount(clusters)
    ends = np.cumsum(sizes)
    totals = np.add.reduceat(deltas, ends - sizes)
    sample, start = ClusterSample(-1.0, int(sizes.max())), 0
    while True:
        checkpoint = compute_next_checkpoint(int(ends[start - 1]) if start else 0)
        end = int(np.searchsorted(ends, checkpoint)) + 1
        if end >= len(sizes):
            break
        sample.extend_totals(
            list(zip(sizes[start:end].tolist(), totals[start:end].tolist(), strict=True))
        )
        (test,) = run_drop_tests([(sample.compute_estimate(), MAX_DROP)])
        if test.status != "inconclusive":
            return test.status, int(ends[end - 1])
        start = end
    statistics = RunningStatistics(-1.0)
    statistics.extend(deltas.tolist(), None if clusters is None else clusters.tolist())
    return run_drop_tests([(statistics.compute_estimate(), MAX_DROP)])[0].status, case_count


def simulate_runs(scenario, case_count, true_drop, run_count):
    """Return the rate of each status, and the median number of cases used."""
    rng = np.random.default_rng([case_count, round(true_drop * 1e4)])
    runs = [simulate_run(scenario, rng, case_count, true_drop) for _ in range(run_count)]
    counts = Counter(status for status, _ in runs)
    rates = Counter({status: count / run_count for status, count in counts.items()})
    return rates, median(used_count for _, used_count in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--cases", type=int, default=20_000)
    arguments = parser.parse_args()
    print("| Data | False failures | False passes | Cases, no drop | Cases, drop of 0.1 |")
    print("|---|---:|---:|---:|---:|")
    for scenario in SCENARIOS:
        rates, _ = simulate_runs(scenario, arguments.cases, MAX_DROP, arguments.runs)
        medians = (simulate_runs(scenario, arguments.cases, drop, 101)[1] for drop in (0, 0.1))
        cells = [f"{rates['failed']:.1%}", f"{rates['passed']:.1%}", *map("{:,}".format, medians)]
        print(f"| {scenario.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
