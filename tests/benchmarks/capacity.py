"""Measure how much of a server's capacity a run of about a minute uses under default settings.

    python -m tests.benchmarks.capacity [--workers N]... [SCENARIO...]

0 workers is a local run. The scenarios mostly wait, so those of one worker count run at the same
time. The exit code is 1 if one of them uses too little, has over 5% rejected, or loses a case.
"""

import gc
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import click

from tests.support.capacity_scenarios import LimitedModelServer, write_chat_suite
from tests.support.processes import CliDriver, FleetHarness, RedisServer
from tests.support.server_limits import ConcurrencyLimit, SlidingWindow, SlotQueue, TokenBucket

RUN_SECONDS, SERVICE_SECONDS, MAX_REJECTED_FRACTION = 60, 1.0, 0.05
# Scenario: (the server's limit, whether its headers state it, the minimum utilization).
SCENARIOS = {
    "concurrency": (partial(ConcurrencyLimit, 50), False, 0.9),
    "rate": (partial(TokenBucket, 1200, 20), False, 0.9),
    "rate-window": (partial(SlidingWindow, 1200, 5), False, 0.9),
    "rate-header": (partial(TokenBucket, 1200, 20), True, 0.75),
    "queue": (partial(SlotQueue, 4), False, 0.9),
}


def measure_scenario(name, worker_count):
    create_limit, states_limit, min_utilization = SCENARIOS[name]
    limit = create_limit()
    case_count = int(limit.get_calls_per_second(SERVICE_SECONDS) * RUN_SECONDS)
    case_count = int(case_count * 0.8) if states_limit else case_count
    with ExitStack() as stack:
        server = stack.enter_context(LimitedModelServer(limit, SERVICE_SECONDS, states_limit))
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cli, arguments = stack.enter_context(closing(CliDriver(directory))), []
        write_chat_suite(cli, server, case_count, execute="workers" if worker_count else "here")
        if worker_count:
            fleet = FleetHarness(stack.enter_context(RedisServer()), cli)
            fleet.start_workers(worker_count, "suite.yaml")
            arguments = ["--redis", fleet.url]
        report = cli.start("run", "suite.yaml", "--json", *arguments).wait_for_exit(None, 200).json
        use, lost_count = server.measure_use(), case_count - report["counts"]["scores"]
    print(
        f"{name:12} {worker_count} workers: {use.utilization:6.1%} used, "
        f"{use.rejected_fraction:5.1%} rejected, {lost_count} lost, "
        f"median latency {use.slowdown:.2f} x, {use.seconds:.0f} s",
        flush=True,
    )
    is_efficient = use.utilization >= min_utilization
    return is_efficient and use.rejected_fraction <= MAX_REJECTED_FRACTION and not lost_count


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--workers", "worker_counts", type=int, multiple=True, default=[0, 1, 4])
def main(names, worker_counts):
    gc.disable()  # a collection pause in a server would turn evenly paced requests into a burst
    results = []
    with ThreadPoolExecutor(len(SCENARIOS)) as executor:
        for worker_count in worker_counts:
            measure = partial(measure_scenario, worker_count=worker_count)
            results += executor.map(measure, names or SCENARIOS)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
