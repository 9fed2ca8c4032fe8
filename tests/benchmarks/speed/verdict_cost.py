"""The model calls and dollars that a verdict takes with `--early-stop` and `--reuse`."""

import json
from contextlib import contextmanager
from random import Random
from statistics import median

from evals_orchestrator import Store
from tests.support.model_server import MockModelServer, make_verdict_json

CASE_COUNT, REUSE_CASE_COUNT, LARGE_CASE_COUNT = 20_000, 10_000, 1_000_000
SEEDS = range(7)
PASS_RATE = 0.7
PRICE = {"input": 3, "output": 15}
JUDGE = {"use": "judge", "with": {"provider": "main", "model": "mock", "rubric": "It is right."}}
# Title: (the fraction of scores that flip, the drop in the mean, the expected exit code).
SCENARIOS = {
    "2% flips": (0.02, 0.0, 0),
    "10% flips": (0.1, 0.0, 0),
    "drop of 0.1": (0.02, 0.1, 1),
}


@contextmanager
def open_judged_suite(environment):
    """Yield a function that runs cases with `scores`, and returns the server's calls and cost."""
    cases_path = environment.directory / "cases.jsonl"
    with MockModelServer(
        lambda request: make_verdict_json(int("POOR" not in request.prompt))
    ) as server:
        providers = {"main": server.build_provider_config(price=PRICE)}
        suite_path = environment.write_suite(
            "verdict", cases_path, {"right": JUDGE}, providers=providers, gate={"max_drop": 0.03}
        )

        def measure_run(scores, run_id, *arguments, exit_code=0):
            write_judged_cases(cases_path, scores)
            server.requests.clear()
            arguments = "run", suite_path, "--run-id", run_id, *arguments
            environment.measure_evalfleet(*arguments, exit_code=exit_code)
            usage = open_run(environment, run_id).state.total_usage
            return len(server.requests), usage["costUsd"]

        yield measure_run


def measure_early_stop_cost(environment):
    print(f"\nearly-stop: {CASE_COUNT:,} judged cases sorted by difficulty, max_drop 0.03")
    scores, baseline_arguments = make_sorted_scores(CASE_COUNT), ("--baseline", "baseline.json")
    with open_judged_suite(environment) as measure_run:
        print_cost("full run", [measure_run(scores, "full", *baseline_arguments, "--update")])
        for index, (title, (flip_rate, drop, exit_code)) in enumerate(SCENARIOS.items()):
            new_scores = flip_scores(scores, flip_rate, drop)
            arguments = *baseline_arguments, "--early-stop", "--seed"
            costs = [
                measure_run(new_scores, f"{index}-{seed}", *arguments, seed, exit_code=exit_code)
                for seed in SEEDS
            ]
            print_cost(f"--early-stop, {title}", costs)


def measure_reuse_cost(environment):
    print(f"\nreuse: {REUSE_CASE_COUNT:,} judged cases, of which 2% changed")
    scores = make_sorted_scores(REUSE_CASE_COUNT)
    new_scores = flip_scores(scores, 0.02, 0.0)
    with open_judged_suite(environment) as measure_run:
        measure_run(scores, "old", exit_code=5)
        arguments = "--baseline", "old", "--reuse", "baseline"
        print_cost("--reuse", [measure_run(new_scores, "reusing", *arguments)])
        print_cost("full run", [measure_run(new_scores, "fresh", "--baseline", "old")])
    reusing, fresh = (open_run(environment, run_id) for run_id in ("reusing", "fresh"))
    assert list(reusing.iter_case_scores()) == list(fresh.iter_case_scores())
    print("  The scores are equal.")


def measure_large_runs(environment):
    """Measure the time and memory of both options, with a scorer that costs nothing."""
    cases_path = environment.directory / "cases.jsonl"
    gate = {"max_drop": 0.03}
    suite_path = environment.write_suite("large", cases_path, {"right": "exact"}, gate=gate)
    scores = make_sorted_scores(LARGE_CASE_COUNT)
    write_judged_cases(cases_path, scores)
    environment.measure_evalfleet("run", suite_path, "--run-id", "old", exit_code=5)
    write_judged_cases(cases_path, flip_scores(scores, 0.02, 0.0))
    print(f"\nverdict-large: {LARGE_CASE_COUNT:,} cases")
    for options in [], ["--reuse", "old"], ["--early-stop"]:
        usage = environment.measure_evalfleet("run", suite_path, "--baseline", "old", *options)
        title = " ".join(options) or "full run"
        print(f"  {title:<28}{usage.cpu_seconds:>7.1f} s of CPU{usage.peak_megabytes:>7.0f} MB")


def make_sorted_scores(case_count):
    return [index < PASS_RATE * case_count for index in range(case_count)]


def flip_scores(scores, flip_rate, drop):
    """Flip `flip_rate` of the scores, equally up and down, and then lower the mean by `drop`."""
    random, flip_count = Random(0), round(flip_rate / 2 * len(scores))
    passes, failures = (
        [index for index, score in enumerate(scores) if score == value] for value in (True, False)
    )
    indexes = {*random.sample(failures, flip_count)}
    indexes.update(random.sample(passes, flip_count + round(drop * len(scores))))
    return [score != (index in indexes) for index, score in enumerate(scores)]


def write_judged_cases(path, scores):
    with path.open("w") as file:
        for index, score in enumerate(scores):
            expected, output = f"GOOD {index}", f"{'GOOD' if score else 'POOR'} {index}"
            case = {"name": f"c{index}", "input": index, "output": output}
            file.write(json.dumps(case | {"expected": expected}) + "\n")


def open_run(environment, run_id):
    return Store(environment.directory / ".evalfleet").open(run_id)


def print_cost(title, costs):
    call_counts, dollars = zip(*costs, strict=True)
    spread = f"  (median; {min(call_counts):,} to {max(call_counts):,})" if len(costs) > 1 else ""
    print(
        f"  {title:<28}{median(call_counts):>7,} calls  ${median(dollars):>6.2f}{spread}",
        flush=True,
    )


VERDICT_BENCHMARKS = {
    "early-stop": measure_early_stop_cost,
    "reuse": measure_reuse_cost,
    "verdict-large": measure_large_runs,
}
