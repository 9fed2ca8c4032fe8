"""Benchmarks of a fleet on slow links, with many slots and with many runs."""

import click

from tests.benchmarks.fleet.workloads import FLEET_BENCHMARKS
from tests.benchmarks.speed.environment import open_benchmark_environment


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(FLEET_BENCHMARKS)))
def main(names):
    """Run the named workloads: by default, all."""
    for name in names or FLEET_BENCHMARKS:
        with open_benchmark_environment() as environment:
            FLEET_BENCHMARKS[name](environment)


main()
