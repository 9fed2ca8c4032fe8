"""Command line of `make chaos`: run seeded fault-injection trials in parallel."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import click

from tests.chaos.trial import ChaosTrial, run_without_failures


@click.command()
@click.option("--runs", "run_count", default=20, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
@click.option("--at-once", "concurrency", default=5, show_default=True)
def main(run_count, first_seed, concurrency):
    """Check that concurrent runs with injected failures produce the same bytes as a clean run."""
    if os.geteuid():
        raise click.ClickException("network namespaces require root: run `sudo make chaos`.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    expected_output = run_without_failures()

    def run_trial(seed):
        trial, start_time = ChaosTrial(seed), time.monotonic()
        try:
            outcome = "identical" if trial.run() == expected_output else "DIFFERENT"
        except AssertionError as error:
            outcome = f"FAILED: {error}"
        elapsed_seconds = time.monotonic() - start_time
        failure_counts = sorted(trial.failure_counts.items())
        failures = ", ".join(f"{count} {kind}" for kind, count in failure_counts)
        links = "/".join(f"{seconds * 1000:.0f}" for seconds in trial.round_trips_seconds)
        conditions = f"round trips {links} ms; {failures}"
        print(f"seed {seed}: {conditions}; {elapsed_seconds:.0f} s; {outcome}", flush=True)
        return outcome == "identical"

    with ThreadPoolExecutor(concurrency) as pool:
        match_count = sum(pool.map(run_trial, range(first_seed, first_seed + run_count)))
    print(f"{match_count} of {run_count} runs exported and reported the same bytes as a clean run.")
    sys.exit(match_count < run_count)


main()
