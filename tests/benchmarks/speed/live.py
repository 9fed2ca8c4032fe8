"""A model that answers in 1 s, called under default settings by evalfleet and by Inspect."""

from contextlib import ExitStack
from functools import partial

from tests.benchmarks.speed.cases import write_cases
from tests.benchmarks.speed.comparison import JUDGE_SCORERS, measure_contenders, start_model_server
from tests.benchmarks.speed.environment import CONTENDERS_DIRECTORY
from tests.benchmarks.speed.peers import prepare_peer_interpreter

LATENCY_SECONDS = 1.0
# Workload name: (what calls the model, case count).
LIVE_WORKLOADS = {
    "live-target": ("target", 800),
    "live-judge": ("judge", 800),
    "live-target-large": ("target", 10_000),
    "live-judge-large": ("judge", 10_000),
}


def compare_live_contenders(environment, workload, includes_inspect, round_count):
    """Time `workload` locally and on workers. The ratios are to the local run."""
    role, case_count = LIVE_WORKLOADS[workload]
    cases_path = environment.directory / f"{workload}.jsonl"
    write_cases(
        cases_path, case_count, _remove_output if role == "target" else lambda _, case: case
    )
    with ExitStack() as stack:
        base_url = stack.enter_context(start_model_server(LATENCY_SECONDS))
        settings, scorers = {"providers": {"main": {"base_url": base_url}}}, JUDGE_SCORERS
        if role == "target":
            settings["target"] = {"use": "chat", "with": {"provider": "main", "model": "mock"}}
            scorers = ["is_short"]
        suite_path = environment.write_suite(
            workload, cases_path, scorers, execute="workers", **settings
        )
        local_path = environment.write_suite(f"{workload}-local", cases_path, scorers, **settings)
        measure_run = partial(environment.measure_evalfleet, "run", "--json")
        fleet_arguments = stack.enter_context(environment.start_workers(2, suite_path))
        contenders = {
            "evalfleet, this machine": partial(measure_run, local_path),
            "evalfleet, running fleet": partial(measure_run, suite_path, *fleet_arguments),
            "evalfleet, --workers 2": partial(measure_run, suite_path, "--workers", 2),
        }
        if includes_inspect:
            script_path = CONTENDERS_DIRECTORY / "inspect_live_runner.py"
            command = prepare_peer_interpreter("inspect"), script_path, cases_path, base_url, role
            contenders["inspect"] = partial(environment.measure_command, *command)
        title = f"{workload}: {case_count:,} cases"
        measure_contenders(environment, title, contenders, round_count)


def _remove_output(_, case):
    return {"input": case["input"], "expected": case["expected"]}
