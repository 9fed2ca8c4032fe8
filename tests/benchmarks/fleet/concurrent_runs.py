"""Starts several runs of one suite at once, and prints the seconds until the last has finished.

Each run is forked after a first run has loaded every module, so the time excludes start-up.

python concurrent_runs.py SUITE REDIS_URL RUN_COUNT
"""

import multiprocessing
import sys
import time
from dataclasses import replace

from evals_core import Case
from evals_orchestrator import load_suite, run

suite_path, redis_url, run_count = sys.argv[1:]
suite = load_suite(suite_path)
run(replace(suite, cases=[Case("warm-up", "", output="", expected="0")]), redis=redis_url)
context = multiprocessing.get_context("fork")
processes = [
    context.Process(target=run, args=[suite], kwargs={"redis": redis_url})
    for _ in range(int(run_count))
]
started_at = time.monotonic()
for process in processes:
    process.start()
for process in processes:
    process.join()
    assert process.exitcode == 0
print(time.monotonic() - started_at)
