"""Measure the overhead and memory of agent tasks, and check recovery from a killed worker.

Run from the checkout: python -m tests.benchmarks.tasks [overhead|flood|one_worker_killed]
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from evals_orchestrator.runs.run_store import Store
from tests.support.processes import CliDriver, FleetHarness, RedisServer, wait_until

PR_SET_CHILD_SUBREAPER = 36
TASK_COUNT = 200
FILE_COUNT = 20
RUNNER_COMMANDS = ["echo right > answer.txt", "true", "echo true > check.sh", "exit 1"]


def write_suite(cli, name, runner_commands, **settings):
    verify = {
        "protected_files": ["check.sh"],
        "measure": ["sh check.sh"],
        "forbid_paths": ["secrets/**"],
    }
    workspace = {"kind": "temp_copy", "path": "repo"}
    tasks = [
        {
            "id": f"t{index}",
            "workspace": workspace,
            "runner": {"commands": [command]},
            "verify": verify,
        }
        for index, command in enumerate(runner_commands)
    ]
    return cli.write_file(name, {"name": "bench", "tasks": tasks, **settings})


def create_repository(cli):
    cli.write_file("repo/answer.txt", "wrong\n")
    cli.write_file("repo/check.sh", "grep -q right answer.txt\n")
    for index in range(FILE_COUNT - 2):
        cli.write_file(f"repo/src/module{index}.py", f"VALUE = {index}\n" * 100)
    identity = "-c user.name=test -c user.email=test@example.com"
    script = f"git init -q --template= && git add . && git {identity} commit -qm Start"
    subprocess.run(script, shell=True, cwd=cli.directory / "repo", check=True)


def measure_overhead(cli):
    """Time a sequential run, including the three processes that each task starts."""
    suite_path = write_suite(cli, "honest.yaml", RUNNER_COMMANDS[:1] * TASK_COUNT, concurrency=1)
    # Watchdog processes detach from their parents. Becoming their subreaper counts their CPU time.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    start_times = os.times()
    cli("run", suite_path)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    _, _, user_ms, system_ms, wall_ms = (
        (end - start) * 1000 / TASK_COUNT
        for end, start in zip(os.times(), start_times, strict=True)
    )
    print(f"a task on {FILE_COUNT} files: {wall_ms:.0f} ms, {user_ms + system_ms:.0f} ms of CPU")
    print(f"load average {os.getloadavg()[0]:.1f}")


def measure_output_memory(cli):
    for byte_count in 1, 2**30:
        suite_path = write_suite(
            cli, "flood.yaml", [f"{RUNNER_COMMANDS[0]}; yes | head -c {byte_count}"]
        )
        _, _, usage = os.wait4(cli.start("run", suite_path).pid, 0)
        print(f"an agent that prints {byte_count:,} bytes: peak {usage.ru_maxrss / 1024:.0f} MiB")


def read_results(store, run_id):
    with store.open(run_id) as run:
        return [(row.case, row.step_key, row.score, row.reason) for row in run.observations()]


def check_worker_failure(cli):
    suite_path = write_suite(
        cli, "mixed.yaml", RUNNER_COMMANDS * (TASK_COUNT // len(RUNNER_COMMANDS)), execute="workers"
    )
    cli("run", suite_path, "--run-id", "local", exit_code=1)
    store = Store(cli.directory / ".evalfleet")
    with RedisServer() as server:
        fleet = FleetHarness(server, cli)
        workers = fleet.start_workers(4, suite_path)
        run_process = cli.start("run", suite_path, "--run-id", "fleet", "--redis", fleet.url)
        wait_until(
            lambda: (
                "fleet" in store and store.read_state("fleet").completed_job_count > TASK_COUNT // 4
            )
        )
        workers[0].kill()
        stderr = run_process.wait_for_exit(1).stderr
    local_results, fleet_results = read_results(store, "local"), read_results(store, "fleet")
    producers = cli("verify", "fleet", "--json").json["producers"]
    counts_by_worker = [
        producer["results"] for producer in producers if producer["kind"] == "target"
    ]
    print(stderr, end="")
    print(f"{len(fleet_results)} results, by worker {counts_by_worker}", end="; ")
    print(f"equal to the local run: {local_results == fleet_results}")
    assert local_results == fleet_results


BENCHMARKS = {
    "overhead": measure_overhead,
    "flood": measure_output_memory,
    "one_worker_killed": check_worker_failure,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        cli = CliDriver(Path(directory))
        (temporary_directory := cli.directory / "tmp").mkdir()
        cli.env["TMPDIR"] = str(temporary_directory)
        try:
            create_repository(cli)
            for name, run_benchmark in BENCHMARKS.items():
                if name in sys.argv[1:] or not sys.argv[1:]:
                    run_benchmark(cli)
            leaked_workspaces = list(temporary_directory.glob("evalfleet-*/workspace"))
            print(f"workspaces left: {len(leaked_workspaces)}")
        finally:
            cli.close()
