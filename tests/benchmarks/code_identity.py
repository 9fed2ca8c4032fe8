"""The CPU time that identifying code adds to a run: `python -m tests.benchmarks.code_identity`."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

_REPEAT_COUNT = 9
_SCORER_SOURCE = """
import re

LIMIT = 3

def count_words(text):
    return len(re.findall("[a-z]+", text))

def grade(output):
    return count_words(output) < LIMIT
"""
# It prints the time of the imports and the first fingerprint, and then that of the whole run.
_PROGRAM = """
import pathlib, subprocess, sys, time
import evals_core.declaration, evals_core.identity
start = time.process_time()
from evals_workers.fingerprints import compute_fingerprint
seconds = time.process_time() - start
from evals_core import Case, Suite
from evals_orchestrator import run
from evals_workers.registry import resolve_scorer
scorer = resolve_scorer(sys.argv[1], {}, pathlib.Path.cwd())
start = time.process_time()
compute_fingerprint(scorer)
seconds += time.process_time() - start
run(Suite("s", [Case("a", 1, expected="a", output="a")], [scorer]))
print(seconds, time.process_time())
"""


def main():
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "checks.py").write_text(_SCORER_SOURCE)
        for use in "exact", "checks:grade":
            command = [sys.executable, "-c", _PROGRAM, use]
            outputs = [
                subprocess.check_output(command, cwd=directory) for _ in range(_REPEAT_COUNT)
            ]
            columns = zip(*(map(float, output.split()) for output in outputs), strict=True)
            seconds, total_seconds = map(statistics.median, columns)
            print(
                f"{use}: {seconds * 1000:.1f} ms, {seconds / total_seconds:.1%} of a one-case run"
            )


if __name__ == "__main__":
    main()
