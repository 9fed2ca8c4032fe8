"""Measures the listing of many runs, and the memory that large results take."""

import os
import shutil
import subprocess
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from evals_orchestrator import Store
from evals_orchestrator.store.run_file import RunFile
from tests.support.processes import EVALFLEET_COMMAND, CliDriver

RUN_COUNT = 10_000
CASE_COUNT = 2000
SCORER_SOURCE = """
    from evals_core import Score

    def pad_metadata(output):
        return Score(1.0, meta={"text": "x" * 20_000})
"""


def measure_command(cli, *arguments):
    """Return the CPU seconds of a command, and the peak MiB of its largest process."""
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = [*EVALFLEET_COMMAND, *arguments]
    process = subprocess.Popen(command, cwd=cli.directory, env=cli.env, **streams)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write_suite(cli, case_count, scorer):
    cases = [{"input": index, "expected": 1, "output": 1} for index in range(case_count)]
    cli.write_file("cases.jsonl", cases)
    cli.write_file("suite.yaml", {"name": "s", "cases": "cases.jsonl", "scorers": {"s": scorer}})


def measure_result_memory(cli):
    cli.write_file("padding.py", SCORER_SOURCE)
    write_suite(cli, CASE_COUNT, "padding:pad_metadata")
    for trial_count in 1, 10:
        for arguments in ("run", "--trials", str(trial_count)), ("export",):
            seconds, peak_mib = measure_command(cli, *arguments)
            print(
                f"{arguments[0]}, {trial_count} trials: {peak_mib:.0f} MiB, {seconds:.1f} s of CPU"
            )
        shutil.rmtree(cli.directory / ".evalfleet")


def measure_listing(cli):
    write_suite(cli, 1, "exact")
    cli("run", "--run-id", "0")
    store = Store(cli.directory / ".evalfleet")
    state = store.read_state("0")
    print(f"runs, 1 run: {measure_command(cli, 'runs')[0]:.2f} s of CPU")
    for run_id in map(str, range(1, RUN_COUNT)):
        with RunFile(shutil.copy(store.get_run_path("0"), store.get_run_path(run_id))) as file:
            file.database.execute("PRAGMA synchronous = OFF")
            file.save_state(replace(state, run_id=run_id))
            file.commit()
    for label, command in ("unindexed", "runs"), ("indexed", "runs"), ("indexed", "report"):
        seconds, _ = measure_command(cli, command)
        print(f"{command}, {RUN_COUNT:,} {label} runs: {seconds:.2f} s of CPU")


def main():
    with tempfile.TemporaryDirectory() as directory, closing(CliDriver(Path(directory))) as cli:
        measure_result_memory(cli)
        measure_listing(cli)


if __name__ == "__main__":
    main()
