"""Interleaved timing of evalfleet, a bare loop, manually chunked Celery and other frameworks."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, islice
from statistics import median

from tests.benchmarks.speed.cases import write_cases
from tests.benchmarks.speed.environment import CONTENDERS_DIRECTORY
from tests.benchmarks.speed.peers import prepare_peer_interpreter
from tests.support.processes import find_free_port, is_listening, wait_until

CHEAP_SCORERS = ["is_correct", "has_answer", "is_short"]
HEAVY_SCORERS = ["score_overlap"]
JUDGE_OPTIONS = {"provider": "main", "model": "mock", "rubric": "It is right."}
JUDGE_SCORERS = {"judge": {"use": "judge", "with": JUDGE_OPTIONS}}
# Workload name: (case count, function names in scoring.py). No names selects the built-in judge.
WORKLOADS = {
    "one": (1, ["is_correct"]),
    "cheap": (100_000, CHEAP_SCORERS),
    "heavy": (2000, HEAVY_SCORERS),
    "judged": (5000, []),
}


def compare_contenders(environment, workload, peers, round_count, custom_cases_path):
    """Time each contender on `workload`, and print a table."""
    case_count, scorers = WORKLOADS[workload]
    cases_path = environment.directory / f"{workload}.jsonl"
    if custom_cases_path:
        with custom_cases_path.open("rb") as lines:
            cases_path.write_bytes(b"".join(islice(lines, case_count)))
    else:
        write_cases(cases_path, case_count)
    if case_count == 1:
        round_count *= 5
    with ExitStack() as stack:
        if scorers:
            suite_path = environment.write_suite(workload, cases_path, scorers)
            contenders = _build_contenders(environment, cases_path, scorers, peers)
        else:
            suite_path, contenders = _prepare_judge_workload(environment, cases_path, stack)
        fleet_arguments = stack.enter_context(environment.start_workers(2, suite_path))
        measure_run = partial(environment.measure_evalfleet, "run", suite_path, "--json")
        contenders["evalfleet, this machine"] = measure_run
        contenders["evalfleet, running fleet"] = partial(measure_run, *fleet_arguments)
        contenders["evalfleet, --workers 2"] = partial(measure_run, "--workers", 2)
        title = f"{workload}: {case_count:,} cases"
        measure_contenders(environment, title, contenders, round_count)


def measure_contenders(environment, title, contenders, round_count):
    """Time `contenders` in turn, check that their scores agree, and print a table."""
    measurements_by_name, totals_by_name = {name: [] for name in contenders}, {}
    for name in islice(cycle(contenders), len(contenders) * round_count):
        measurement = contenders[name]()
        totals_by_name[name] = measurement.read_score_totals()
        assert len(set(totals_by_name.values())) == 1, f"the scores differ: {totals_by_name}"
        measurements_by_name[name].append(measurement)
        environment.delete_runs()
    score_count, score_sum = totals_by_name[name]
    print(f"\n{title}; all gave {score_count:,} scores that sum to {score_sum:,}")
    _print_measurements(measurements_by_name)


@contextmanager
def start_model_server(latency_seconds):
    """Start the mock chat endpoint, and yield its base URL."""
    port = find_free_port()
    command = [sys.executable, CONTENDERS_DIRECTORY / "judge_server.py", port, latency_seconds]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _build_contenders(environment, cases_path, scorers, peers):
    """Return a function that measures each contender, by name. The first is the floor."""

    def make_contender(script_name, interpreter=sys.executable):
        script_path = CONTENDERS_DIRECTORY / script_name
        return partial(environment.measure_command, interpreter, script_path, cases_path, *scorers)

    contenders = {"bare loop": make_contender("bare_loop.py")}
    if scorers == HEAVY_SCORERS:
        contenders["bare loop, two processes"] = make_contender("two_process_loop.py")
    if scorers in (CHEAP_SCORERS, HEAVY_SCORERS):
        contenders["chunked Celery, warm"] = make_contender("chunked_celery.py")
    for peer in peers:
        contenders[peer] = make_contender(f"{peer}_runner.py", prepare_peer_interpreter(peer))
    return contenders


def _prepare_judge_workload(environment, cases_path, stack):
    """Start the mock judge server on `stack`, and return the suite's path and the contenders."""
    base_url = stack.enter_context(start_model_server(0.2))
    providers = {"main": {"base_url": base_url, "concurrency": 256}}
    suite_path = environment.write_suite("judged", cases_path, JUDGE_SCORERS, providers=providers)
    client_command = sys.executable, CONTENDERS_DIRECTORY / "bare_client.py", cases_path, base_url
    return suite_path, {"bare client": partial(environment.measure_command, *client_command)}


def _print_measurements(measurements_by_name):
    """Print each time as a ratio to the first one's in the same round, to cancel load."""
    floor_measurements = next(iter(measurements_by_name.values()))
    print(f"  {'':26}{'seconds':>8}{'x first':>9}  {'range':15}{'peak MB':>8}")
    for name, measurements in measurements_by_name.items():
        pairs = zip(measurements, floor_measurements, strict=True)
        ratios = [measurement.seconds / floor.seconds for measurement, floor in pairs]
        ratio_range = f"{min(ratios):.2f} to {max(ratios):.2f}"
        median_seconds = median(measurement.seconds for measurement in measurements)
        peak_megabytes = max(measurement.peak_megabytes for measurement in measurements)
        times = f"{median_seconds:8.2f}{median(ratios):9.2f}"
        print(f"  {name:26}{times}  {ratio_range:15}{peak_megabytes:8.0f}", flush=True)
