"""Measure the false positive rate of evalfleet, timeit and pyperf, and their power at +20% work.

    python tests/benchmarks/timing_accuracy.py [--runs 100] [--only PART]...

Everything runs on one core, one measurement at a time. The tools are interleaved. timeit and
pyperf get fewer runs, since pyperf takes ten times as long.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median, quantiles

from evals_workers.builtins.generated_code import score_speedup
from evals_workers.timing import PRESETS, Benchmark, timing_report

SOURCE_TEMPLATE = """
def work(count):
    total = 0
    for number in range(count * {tenths} // 10):
        total += number & 7
    return count
"""
TINY_SOURCE = "def work(count): return count * count + count // 3 + count % 300 * 7 - count"
SCALE = 2000
PARTS = ("tiny", "scorer", "evalfleet", "timeit", "pyperf")
CANDIDATE_SOURCES = {
    "identical": SOURCE_TEMPLATE.format(tenths=10),
    "20% more": SOURCE_TEMPLATE.format(tenths=12),
}
THRESHOLD = PRESETS["regression_gate"].threshold_percent / 100


def compile_function(source):
    exec(source, namespace := {})
    return namespace["work"]


def build_timing_report(sources, seed):
    benchmark = Benchmark(
        "accuracy",
        scales=[SCALE],
        make_input=lambda scale, seed: scale,
        implementations={name: compile_function(source) for name, source in sources.items()},
        baseline="baseline",
        reference=compile_function(sources["baseline"]),
    )
    return timing_report(benchmark.run("regression_gate", seed=seed))


def compare_with_evalfleet(baseline_source, candidate_source, seed):
    report = build_timing_report({"baseline": baseline_source, "rival": candidate_source}, seed)
    return report.comparisons[0].verdict


def measure_timeit_us(source, call_count):
    timer = timeit.Timer("work(count)", f"{source}\ncount = {SCALE}")
    return min(timer.repeat(5, call_count)) / call_count * 1e6


def compare_with_timeit(baseline_source, candidate_source, seed):
    """Compare the minimum of five repeats, with evalfleet's time budget and threshold."""
    change = measure_timeit_us(candidate_source, 600) / measure_timeit_us(baseline_source, 600) - 1
    return "slower" if change >= THRESHOLD else "faster" if change <= -THRESHOLD else "equivalent"


def compare_with_pyperf(baseline_source, candidate_source, seed):
    """Return the verdict of `compare_to`, using `--fast` and evalfleet's batch duration."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [str(Path(directory, name)) for name in ("baseline.json", "rival.json")]
        for source, path in zip((baseline_source, candidate_source), paths, strict=True):
            options = ("--fast", "--loops", "150", "--quiet", "-o", path)
            run_pyperf("timeit", *options, "-s", source, f"work({SCALE})")
        output = run_pyperf("compare_to", "--min-speed", str(100 * THRESHOLD), *paths)
    return next(
        (verdict for verdict in ("slower", "faster") if f"x {verdict}" in output), "equivalent"
    )


def run_pyperf(*arguments):
    command = [sys.executable, "-m", "pyperf", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


COMPARATORS = {
    "evalfleet": compare_with_evalfleet,
    "timeit": compare_with_timeit,
    "pyperf": compare_with_pyperf,
}


def compare_tools(run_counts_by_tool):
    verdicts, seconds_by_tool, load_averages = defaultdict(Counter), defaultdict(list), []
    round_count = max(run_counts_by_tool.values())
    for round_index in range(round_count):
        for tool, run_count in run_counts_by_tool.items():
            # Distribute each tool's runs evenly over the rounds.
            completed_count = round_index * run_count // round_count
            if completed_count == (round_index + 1) * run_count // round_count:
                continue
            for name, source in CANDIDATE_SOURCES.items():
                start_time = time.perf_counter()
                verdict = COMPARATORS[tool](CANDIDATE_SOURCES["identical"], source, round_index)
                seconds_by_tool[tool].append(time.perf_counter() - start_time)
                verdicts[tool, name][verdict] += 1
        load_averages.append(os.getloadavg()[0])
    print("tool       false alarms  caught     seconds a comparison")
    for tool, seconds in seconds_by_tool.items():
        run_count, identical_verdicts = run_counts_by_tool[tool], verdicts[tool, "identical"]
        false_positive_count = identical_verdicts["faster"] + identical_verdicts["slower"]
        false_positives = f"{false_positive_count} of {run_count}"
        true_positives = f"{verdicts[tool, '20% more']['slower']} of {run_count}"
        print(f"{tool:<10} {false_positives:<13} {true_positives:<10} {median(seconds):.2f}")
    print(f"load average {min(load_averages):.1f} to {max(load_averages):.1f}")


def compare_tiny_function(run_count):
    pairs = []
    for seed in range(run_count):
        timings = build_timing_report({"baseline": TINY_SOURCE}, seed).timings
        (timing,) = (timing for timing in timings if timing.phase == "confirmatory")
        # Short repeats, so that on a busy machine at least one of them is not interrupted.
        pairs.append((timing.statistics_us.median, measure_timeit_us(TINY_SOURCE, 10_000)))
    low, middle, high = quantiles([pair[0] / pair[1] for pair in pairs])
    evalfleet_ns, timeit_ns = (1000 * median(column) for column in zip(*pairs, strict=True))
    print(f"tiny function: {evalfleet_ns:.0f} ns here, {timeit_ns:.0f} ns by timeit")
    print(f"ratio over {run_count} runs: median {middle:.2f}, quartiles {low:.2f} and {high:.2f}")


def count_scorer_verdicts(run_count):
    input_source = "def make_input(scale, seed): return scale + seed % 100"
    scorer = score_speedup.using(
        reference=CANDIDATE_SOURCES["identical"], make_input=input_source, scale=20 * SCALE
    )
    for name, source in CANDIDATE_SOURCES.items():
        verdicts = Counter(scorer(source).meta["verdict"] for _ in range(run_count))
        print(f"speedup scorer, {name}: {dict(verdicts)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--only", action="append", choices=PARTS)
    options = parser.parse_args()
    run_count, parts = options.runs, options.only or PARTS
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if "tiny" in parts:
        compare_tiny_function(max(run_count // 4, 2))
    if "scorer" in parts:
        count_scorer_verdicts(run_count // 5)
    run_counts = {"evalfleet": run_count, "timeit": run_count // 2, "pyperf": run_count // 10}
    if selected_counts := {tool: count for tool, count in run_counts.items() if tool in parts}:
        compare_tools(selected_counts)


if __name__ == "__main__":
    main()
