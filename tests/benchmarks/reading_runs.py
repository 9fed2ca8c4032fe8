"""Measure the CPU time and memory to record, compare, report and export a large run.

    python -m tests.benchmarks.reading_runs [--cases 100000]

Each command is a whole process. Its CPU time is also printed as a ratio to the plain run's.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import EVALFLEET_COMMAND

SUITE_TEMPLATE = """
name: reading
cases: cases.jsonl
target: {recorded: %s}
scorers:
  right: exact
  short: {use: length, with: {max: 2}}
  has_one: {use: contains, with: {value: "1"}}
"""
# (arguments, expected exit code)
COMMANDS = (
    ("run old.yaml --run-id old", 0),
    ("baseline old -o baseline.json", 0),
    ("run new.yaml --run-id new --baseline baseline.json", 1),
    ("report new", 0),
    ("report new --format html --with-outputs", 0),
    ("compare old new", 1),
    ("compare old new --slice topic --cluster document", 1),
    ("show new q0 --baseline old", 0),
    ("export new", 0),
    ("export new --format csv", 0),
)


def write_suites(directory, case_count):
    rng = random.Random(0)
    with (directory / "cases.jsonl").open("w") as file:
        for index in range(case_count):
            expected = str(rng.randrange(1000))
            old_output = expected if rng.random() < 0.7 else "7"
            outputs = {"old": old_output, "new": old_output if rng.random() < 0.98 else "8"}
            metadata = {"topic": index % 7, "document": index // 10}
            case = {"name": f"q{index}", "input": index, "expected": expected, "metadata": metadata}
            file.write(json.dumps(case | outputs) + "\n")
    for output_field in ("old", "new"):
        (directory / f"{output_field}.yaml").write_text(SUITE_TEMPLATE % output_field)


def measure_command(directory, command, exit_code):
    """Return the CPU seconds of `command`, and the peak memory of its largest process in MB."""
    arguments = [*EVALFLEET_COMMAND, *command.split(), "--store", "store"]
    devnull = subprocess.DEVNULL
    with subprocess.Popen(arguments, cwd=directory, stdout=devnull, stderr=devnull) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == exit_code, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    os.environ.pop("EVALFLEET_REDIS_URL", None)
    with tempfile.TemporaryDirectory() as directory:
        write_suites(Path(directory), parser.parse_args().cases)
        usage_by_command = {
            command: measure_command(directory, command, exit_code)
            for command, exit_code in COMMANDS
        }
    plain_run_seconds, _ = usage_by_command[COMMANDS[0][0]]
    print("| Command | CPU seconds | Of a plain run | Peak MB |\n|---|---:|---:|---:|")
    for command, (seconds, peak_megabytes) in usage_by_command.items():
        ratio = seconds / plain_run_seconds
        print(f"| `{command}` | {seconds:.1f} | {ratio:.2f} | {peak_megabytes:.0f} |")


if __name__ == "__main__":
    main()
