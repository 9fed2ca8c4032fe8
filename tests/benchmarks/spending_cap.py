"""Compare a server's own count of calls with the cap, while calls time out and processes die.

    python -m tests.benchmarks.spending_cap [SCENARIO...]

The exit code is 1 if the count is over 5% or 4 calls from the cap, or exceeds the reported spend.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product
from pathlib import Path

from tests.support.cap_scenarios import CALL_USD, CAP_SCENARIOS, CapHarness
from tests.support.model_server import MockModelServer
from tests.support.processes import CliDriver

CALL_COUNTS, LATENCY_SECONDS = (50, 200, 2000), 0.2


def measure_scenario(name, call_count):
    with (
        tempfile.TemporaryDirectory() as directory,
        MockModelServer() as server,
        closing(CliDriver(Path(directory))) as cli,
    ):
        harness = CapHarness(cli, server, call_count, LATENCY_SECONDS)
        CAP_SCENARIOS[name](harness)
        counts = call_count, len(server.requests), harness.reported_call_count
        cap, billed, reported = (f"${count * CALL_USD:.2f}" for count in counts)
        print(f"{name:15} cap {cap:7} billed {billed:7} reported {reported}", flush=True)
        return harness.has_held


if __name__ == "__main__":
    scenarios = product(sys.argv[1:] or CAP_SCENARIOS, CALL_COUNTS)
    with ThreadPoolExecutor(len(CALL_COUNTS)) as executor:
        results = list(executor.map(lambda scenario: measure_scenario(*scenario), scenarios))
    sys.exit(not all(results))
