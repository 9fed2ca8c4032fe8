"""Simulate the error rates and power of the gate's statistical rules.

    python -m tests.benchmarks.gate_simulation [--runs 2000] [--rule noise|max_drop]

Each scenario samples a baseline and a run with known true means, from a fixed seed. `noise` takes
whole runs of a model through the default gate. `max_drop` also measures the coverage of intervals,
and marks a row if any is below 93%, or the rate of wrong verdicts exceeds 5%.
"""

import argparse
from collections import Counter
from dataclasses import dataclass

import numpy as np

from evals_core import compare, gate
from evals_core.statistics.accumulators import RunningStatistics
from evals_core.statistics.paired_tests import PairedAccumulator, run_drop_tests
from tests.support.results import InMemoryRun, make_manifest

MAX_DROP = 0.03
CASE_COUNTS = (30, 300, 3000)
# A wrong verdict is most likely at the two drops closest to MAX_DROP.
TRUE_DROPS = (0.0, MAX_DROP, MAX_DROP + 0.0001, 0.06, 0.15)
MIN_COVERAGE, MAX_ERROR_RATE = 0.93, 0.05


@dataclass(frozen=True)
class Scenario:
    """Cases pass at `pass_rate`. In the run, a fraction `noise` flips, equally up and down."""

    name: str
    pass_rate: float = 0.7
    noise: float = 0.02
    cluster_size: int | None = None
    cluster_correlation: float = 0.7
    is_graded: bool = False

    def generate_scores(self, rng, case_count, true_drop):
        """Return baseline scores, run scores with a mean lower by `true_drop`, and cluster ids."""
        clusters = self._assign_clusters(rng, case_count)
        if self.is_graded:
            baseline_scores = rng.beta(4 * self.pass_rate, 4 * (1 - self.pass_rate), case_count)
            # A few scores drop to 0, which is the worst case for a variance-based interval.
            resampled_scores = rng.beta(4 * self.pass_rate, 4 * (1 - self.pass_rate), case_count)
            run_scores = (1 - self.noise) * baseline_scores + self.noise * resampled_scores
            run_scores *= rng.random(case_count) >= true_drop / self.pass_rate
            return baseline_scores, run_scores, clusters
        baseline_scores = self._generate_uniform_values(rng, case_count, clusters) < self.pass_rate
        flip_values = self._generate_uniform_values(rng, case_count, clusters)
        is_regressed = flip_values < (true_drop + self.noise / 2) / self.pass_rate
        is_improved = flip_values < self.noise / 2 / (1 - self.pass_rate)
        run_scores = np.where(baseline_scores, ~is_regressed, is_improved)
        return baseline_scores * 1.0, run_scores * 1.0, clusters

    def _assign_clusters(self, rng, case_count):
        if self.cluster_size is None:
            return None
        sizes = rng.geometric(1 / self.cluster_size, case_count)
        return np.repeat(np.arange(case_count), sizes)[:case_count]

    def _generate_uniform_values(self, rng, case_count, clusters):
        """Return uniform values. A fraction `cluster_correlation` take their cluster's value."""
        case_values = rng.random(case_count)
        if clusters is None:
            return case_values
        is_shared = rng.random(case_count) < self.cluster_correlation
        return np.where(is_shared, rng.random(case_count)[clusters], case_values)


SCENARIOS = (
    Scenario("pass/fail, 2% flips"),
    Scenario("pass/fail, 20% flips", noise=0.2),
    Scenario("pass/fail, 97% passing", pass_rate=0.97),
    Scenario("graded, some noise", noise=0.2, is_graded=True),
    Scenario("graded, all noise", noise=1, is_graded=True),
    Scenario("clusters of about 5", noise=0.1, cluster_size=5),
    Scenario("clusters of about 20", noise=0.1, cluster_size=20),
    Scenario("clusters of about 5, flipping whole", cluster_size=5, cluster_correlation=1),
)


def simulate_gate(scenario, case_count, true_drop, run_count, seed=0):
    """Return the rate of each verdict, and the coverage of `mean` and `difference`."""
    rng, counts = np.random.default_rng([seed, case_count, round(true_drop * 1e4)]), Counter()
    for _ in range(run_count):
        baseline_scores, run_scores, clusters = scenario.generate_scores(rng, case_count, true_drop)
        clusters = None if clusters is None else clusters.tolist()
        score_statistics, paired_statistics = RunningStatistics(), PairedAccumulator()
        score_statistics.extend(run_scores.tolist(), clusters)
        paired_statistics.extend(baseline_scores.tolist(), run_scores.tolist(), clusters)
        difference = paired_statistics.compute_estimate()
        mean_interval, difference_interval = (
            score_statistics.compute_estimate().interval,
            difference.interval,
        )
        counts["mean"] += mean_interval.low <= scenario.pass_rate - true_drop <= mean_interval.high
        counts["difference"] += difference_interval.low <= -true_drop <= difference_interval.high
        counts[run_drop_tests([(difference, MAX_DROP)])[0].status] += 1
    return Counter({outcome: count / run_count for outcome, count in counts.items()})


def compute_error_rates(scenario, case_count, run_count):
    """Return one table row. Coverage and error rates are the worst over TRUE_DROPS."""
    rates_by_drop = {
        true_drop: simulate_gate(scenario, case_count, true_drop, run_count)
        for true_drop in TRUE_DROPS
    }
    within_limit = [rates_by_drop[true_drop] for true_drop in TRUE_DROPS if true_drop <= MAX_DROP]
    over_limit = [rates_by_drop[true_drop] for true_drop in TRUE_DROPS if true_drop > MAX_DROP]
    return {
        "Mean covered": min(rates["mean"] for rates in rates_by_drop.values()),
        "Difference covered": min(rates["difference"] for rates in rates_by_drop.values()),
        "False failures": max(rates["failed"] for rates in within_limit),
        "False passes": max(rates["passed"] for rates in over_limit),
        "Passes with no drop": rates_by_drop[0.0]["passed"],
        "Fails at 0.06": rates_by_drop[0.06]["failed"],
        "Fails at 0.15": rates_by_drop[0.15]["failed"],
    }


def is_within_error_bounds(rates):
    coverage = min(rates["Mean covered"], rates["Difference covered"])
    error_rate = max(rates["False failures"], rates["False passes"])
    return coverage >= MIN_COVERAGE and error_rate <= MAX_ERROR_RATE


@dataclass(frozen=True)
class NoisyModel:
    """A model target that is judged by `scorer_count` scorers with independent noise."""

    scenario: Scenario
    scorer_count: int = 1
    is_target_changed: bool = False

    def simulate_exit_codes(self, case_count, true_drop, run_count, seed=0):
        """Return the rate of each exit code. Only the first scorer's true mean drops."""
        rng = np.random.default_rng([seed, case_count, round(true_drop * 1e4)])
        drops = [true_drop] + [0] * (self.scorer_count - 1)
        target_keys = "old", "new" if self.is_target_changed else "old"
        counts = Counter()
        for _ in range(run_count):
            samples = [self.scenario.generate_scores(rng, case_count, drop) for drop in drops]
            baseline, run = (
                InMemoryRun(
                    {f"s{index}": sample[side].tolist() for index, sample in enumerate(samples)},
                    step_key=key,
                    manifest=make_manifest(key=key, uses_model=True),
                )
                for side, key in enumerate(target_keys)
            )
            counts[gate(run, None, compare(baseline, run)).exit_code] += 1
        return Counter({exit_code: count / run_count for exit_code, count in counts.items()})


# Two independent draws at a pass rate p differ in 2p(1 - p) of the cases.
RIGHT_90_PERCENT = Scenario("right 90% of the time", pass_rate=0.9, noise=0.18)
NOISY_MODELS = {
    "right 90% of the time": NoisyModel(RIGHT_90_PERCENT),
    "right 60% of the time": NoisyModel(Scenario("", pass_rate=0.6, noise=0.48)),
    "2% flips": NoisyModel(SCENARIOS[0]),
    "graded, all noise": NoisyModel(SCENARIOS[4]),
    "right 90%, three scorers": NoisyModel(RIGHT_90_PERCENT, scorer_count=3),
    "right 90%, another equally good target": NoisyModel(RIGHT_90_PERCENT, is_target_changed=True),
}


def print_noise_table(run_count):
    headers = [f"Exit 0, {case_count:,} cases" for case_count in CASE_COUNTS]
    print(f"| Model | {' | '.join(headers)} | Exit 1, drop of 0.1 in 1,000 |\n|---|{'---:|' * 4}")
    for name, model in NOISY_MODELS.items():
        rates = [model.simulate_exit_codes(count, 0, run_count)[0] for count in CASE_COUNTS]
        rates.append(model.simulate_exit_codes(1000, 0.1, run_count)[1])
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


def print_max_drop_table(run_count):
    rows = [
        (scenario, case_count, compute_error_rates(scenario, case_count, run_count))
        for scenario in SCENARIOS
        for case_count in CASE_COUNTS
    ]
    print(f"| Data | Cases | {' | '.join(rows[0][2])} |\n|---|{'---:|' * (len(rows[0][2]) + 1)}")
    for scenario, case_count, rates in rows:
        name = (
            scenario.name if is_within_error_bounds(rates) else f"{scenario.name} (misses its aim)"
        )
        cells = " | ".join(f"{rate:.1%}" for rate in rates.values())
        print(f"| {name} | {case_count:,} | {cells} |")


def main():
    tables = {"noise": print_noise_table, "max_drop": print_max_drop_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--rule", choices=tables)
    arguments = parser.parse_args()
    for rule in [arguments.rule] if arguments.rule else tables:
        tables[rule](arguments.runs)


if __name__ == "__main__":
    main()
