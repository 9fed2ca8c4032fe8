"""End-to-end runs of suite files that use the `command` and composite built-ins."""

import sys

import psutil

from tests.support.processes import FIXED_RUN_ARGUMENTS, wait_until

PROGRAM_SOURCE = """
    import json, os, sys, time
    for line in sys.stdin:
        request = json.loads(line)
        if request["input"] == "hang":
            with open("pid", "w") as file:
                file.write(str(os.getpid()))
            time.sleep(600)
        if request.get("output") == "BAD":
            sys.exit("cannot score this")
        print(json.dumps({"output": request["input"].upper(), "score": 1}))
"""
ARGV = [sys.executable, "-S", "program.py"]


def test_command_and_composite_results_match_locally_and_on_fleet(cli):
    cli.write_file("evals/program.py", PROGRAM_SOURCE)
    cli.write_file("evals/custom.py", "async def score_half(output): return 0.5")
    program = {"use": "command", "with": {"run": ARGV, "batch": 10}}
    suite = {
        "name": "mixed",
        "cases": [{"input": word, "expected": "A"} for word in ("a", "bad", "c")],
        "target": {"use": "command", "with": {"run": ARGV}},
        "scorers": {
            "program": program,
            "mean": {"use": "weighted", "with": {"of": [program, "custom:score_half", "exact"]}},
        },
    }
    run_arguments = "run", cli.write_file("evals/suite.yaml", suite), *FIXED_RUN_ARGUMENTS
    exports = []
    for store, worker_arguments in ("local", ()), ("fleet", ("--workers", 2)):
        cli(*run_arguments, "--store", store, *worker_arguments, exit_code=5)
        rows = cli("export", "r1", "--store", store).json_lines
        exports.append([row | {"latencyMs": None} for row in rows])  # the target's measured time
    assert exports[0] == exports[1]
    assert [row.get("score") for row in exports[0]] == [1, 2.5 / 3, None, None, 1, 0.5]
    assert "exited with code 1: cannot score this" in exports[0][2]["reason"]


def test_hanging_program_is_killed_and_affects_only_its_case(cli):
    cli.write_file("program.py", PROGRAM_SOURCE)
    suite = {
        "name": "hanging",
        "cases": [{"input": "a", "output": ""}, {"input": "hang", "output": ""}],
        "scorers": {
            "program": {"use": "command", "with": {"run": ARGV, "batch": 10}, "timeout": 2}
        },
    }
    cli("run", cli.write_file("suite.yaml", suite), exit_code=5)
    scored_row, timed_out_row = cli("export", "latest").json_lines
    assert scored_row["score"] == 1
    assert "timed out" in timed_out_row["reason"]
    pid = int((cli.directory / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid), description="the program to exit")
