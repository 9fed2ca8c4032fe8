"""Command line of `make bench`."""

from pathlib import Path

import click

from tests.benchmarks.fleet.workloads import FLEET_BENCHMARKS
from tests.benchmarks.speed.comparison import WORKLOADS, compare_contenders
from tests.benchmarks.speed.environment import open_benchmark_environment
from tests.benchmarks.speed.live import LIVE_WORKLOADS, compare_live_contenders
from tests.benchmarks.speed.peers import PEER_REQUIREMENTS
from tests.benchmarks.speed.scaling import SCALING_BENCHMARKS
from tests.benchmarks.speed.verdict_cost import VERDICT_BENCHMARKS

NAMED_BENCHMARKS = SCALING_BENCHMARKS | FLEET_BENCHMARKS | VERDICT_BENCHMARKS


@click.command()
@click.argument(
    "names", nargs=-1, type=click.Choice([*WORKLOADS, *LIVE_WORKLOADS, *NAMED_BENCHMARKS])
)
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice([*PEER_REQUIREMENTS, "none"]),
    default=["braintrust"],
)
@click.option("--rounds", "round_count", default=3, show_default=True)
@click.option(
    "--cases",
    "custom_cases_path",
    type=click.Path(exists=True, path_type=Path),
    help="A JSON Lines file to use instead of the generated cases.",
)
def main(names, peers, round_count, custom_cases_path):
    """Time whole processes on the named workloads: by default, all but those on scaling and fleets.

    The live workloads run beside Inspect, unless the peer is none. The large ones run once.
    """
    peers = [peer for peer in peers if peer != "none"]
    for name in names or [*WORKLOADS, *LIVE_WORKLOADS, "early-stop", "reuse"]:
        with open_benchmark_environment() as environment:
            if name in NAMED_BENCHMARKS:
                NAMED_BENCHMARKS[name](environment)
            elif name in LIVE_WORKLOADS:
                live_round_count = 1 if name.endswith("large") else round_count
                compare_live_contenders(environment, name, bool(peers), live_round_count)
            else:
                compare_contenders(environment, name, peers, round_count, custom_cases_path)


main()
