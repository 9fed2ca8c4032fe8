"""Kill each kind of process in each phase of a batch, or time a large run through a batch API.

    python -m tests.benchmarks.batch_api kills [API...]
    python -m tests.benchmarks.batch_api size [CASE_COUNT...]

`kills` exits with 1 unless every job has its own result, and the server billed each call once.
"""

import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path

from tests.support.batch_scenarios import (
    PHASES,
    VICTIMS,
    make_batch_suite,
    run_with_killed_process,
)
from tests.support.batch_server import MockBatchServer
from tests.support.processes import CliDriver

CONCURRENT_SCENARIOS = 3


@contextmanager
def open_harness():
    with (
        tempfile.TemporaryDirectory() as directory,
        MockBatchServer() as server,
        closing(CliDriver(Path(directory))) as cli,
    ):
        yield cli, server


def check_scenario(scenario):
    with open_harness() as (cli, server):
        try:
            run_with_killed_process(cli, server, *scenario, case_count=50)
        except AssertionError:
            print(*scenario, "FAILED", traceback.format_exc(), flush=True)
            return False
        print(*scenario, f"billed {server.billed_prompts.total()} of 50 calls", flush=True)
        return True


def check_kills(apis):
    scenarios = [
        (api, victim, phase)
        for api, victim, phase in product(apis or ["openai", "anthropic"], VICTIMS, PHASES)
        if (api, phase) != ("anthropic", "upload")
    ]
    with ThreadPoolExecutor(CONCURRENT_SCENARIOS) as executor:
        return all(list(executor.map(check_scenario, scenarios)))


def measure_sizes(case_counts):
    for case_count, uses_batches in product(map(int, case_counts or [100, 20_000]), [False, True]):
        with open_harness() as (cli, server):
            suite = make_batch_suite(server, case_count=case_count, batch_api=uses_batches)
            cli.write_file("cases.jsonl", suite["cases"])
            cli.write_file("suite.yaml", suite | {"cases": "cases.jsonl"})
            started_at = time.monotonic()
            summary = cli("run").stderr.splitlines()[-1]
            seconds = time.monotonic() - started_at
            print(f"{seconds:5.1f} s, batches {server.batch_sizes}: {summary}", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(not {"kills": check_kills, "size": measure_sizes}[sys.argv[1]](sys.argv[2:]))
