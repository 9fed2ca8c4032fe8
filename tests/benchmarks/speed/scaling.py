"""Benchmarks of how time, memory and slot utilization scale with suite size and fleet size."""

import gzip
import random
import signal

from evals_orchestrator import Store
from tests.benchmarks.speed.cases import write_cases
from tests.benchmarks.speed.comparison import CHEAP_SCORERS
from tests.support.processes import wait_until

SLEEP_SCORERS = ["sleep_seconds"]


def measure_million_cases(environment):
    small_measurements = _measure_all_commands(environment, 100_000)
    large_measurements = _measure_all_commands(environment, 1_000_000)
    print(f"\n  {'million':26}{'100,000':>9}{'1,000,000':>11}{'ratio':>7}{'peak MB':>9}")
    for name, small in small_measurements.items():
        large = large_measurements[name]
        times = f"{small.seconds:9.2f}{large.seconds:11.2f}{large.seconds / small.seconds:7.1f}"
        print(f"  {name:26}{times}{large.peak_megabytes:9.0f}")
    _print_redis_peak_memory(environment)


def _measure_all_commands(environment, case_count):
    cases_path = write_cases(environment.directory / "many.jsonl", case_count)
    suite_path = environment.write_suite("many", cases_path, CHEAP_SCORERS)
    environment.delete_runs()
    measure, run_arguments = environment.measure_evalfleet, ("run", suite_path, "--run-id")
    with environment.start_workers(2, suite_path) as fleet_arguments:
        measurements = {"run, on a fleet": measure(*run_arguments, "a", *fleet_arguments)}
    measurements["baseline"] = measure("baseline", "a", "-o", "b.json")
    measurements["run, with that baseline"] = measure(*run_arguments, "b", "--baseline", "b.json")
    measurements["compare two runs"] = measure("compare", "a", "b")
    measurements["gate"] = measure("gate", "b")
    measurements["report, HTML"] = measure("report", "a", "--format", "html")
    measurements["export"] = measure("export", "a")
    measurements["verify"] = measure("verify", "a")
    run_process = environment.cli.start(*run_arguments, "c")
    store = Store(environment.directory / ".evalfleet")
    wait_until(lambda: "c" in store, timeout_seconds=600)
    run_process.send_signal(signal.SIGKILL)
    measurements["resume"] = measure("resume", "c")
    environment.delete_runs()
    return measurements


def measure_large_cases(environment):
    def pad_output(case, byte_count):
        return case | {"output": "word " * (byte_count // 5) + case["output"]}

    def pad_sparse_outputs(index, case):
        return pad_output(case, 10**7 if index % 2000 == 7 else 0)

    workloads = {
        "50,000 of 20 KB": (50_000, lambda _, case: pad_output(case, 20_000)),
        "10 of 10 MB among 20,000": (20_000, pad_sparse_outputs),
    }
    print(f"\n  {'large':26}{'seconds':>9}{'peak MB':>9}")
    for name, (case_count, transform) in workloads.items():
        cases_path = write_cases(environment.directory / "large.jsonl", case_count, transform)
        suite_path = environment.write_suite("large", cases_path, CHEAP_SCORERS[1:])
        with environment.start_workers(2, suite_path) as fleet_arguments:
            measurement = environment.measure_evalfleet("run", suite_path, *fleet_arguments)
        _print_time_and_memory(name, measurement)
        environment.delete_runs()
    _print_redis_peak_memory(environment)


def measure_slot_utilization(environment):
    rng, slot_count = random.Random(0), 64
    durations_by_name = {
        "50 ms each": [0.05] * 25_600,
        "skewed, 10 ms to 1 s": [1.0 if rng.random() < 0.04 else 0.01 for _ in range(25_600)],
    }
    print(f"\n  {'64 worker processes':26}{'seconds':>9}{'ideal':>9}{'share':>7}")
    for name, durations in durations_by_name.items():
        cases_path = _write_duration_cases(environment.directory / "sleep.jsonl", durations)
        suite_path = environment.write_suite("sleep", cases_path, SLEEP_SCORERS)
        with environment.start_workers(8, suite_path, slot_count // 8) as fleet_arguments:
            seconds = environment.measure_evalfleet("run", suite_path, *fleet_arguments).seconds
        ideal_seconds = sum(durations) / slot_count
        print(f"  {name:26}{seconds:9.2f}{ideal_seconds:9.2f}{ideal_seconds / seconds:7.0%}")


def measure_max_throughput(environment):
    """Derive the orchestrator's maximum rate from its CPU time, since workers share its cores."""
    print(f"\n  {'ceiling':26}   jobs/s  run, µs  Redis, µs  at most/s  slots")
    workloads = (0, 2), (0.005, 64), (0.05, 64), (0.05, 256), (0.5, 256), (5, 256)
    for job_seconds, slot_count in workloads:
        if job_seconds:
            name = f"{job_seconds * 1000:g} ms on {slot_count} slots"
            case_count, scorers = int(30 * slot_count / job_seconds), SLEEP_SCORERS
        else:
            name, case_count, scorers = "3 cheap scorers", 1_000_000, CHEAP_SCORERS
        durations = [job_seconds] * case_count
        cases_path = _write_duration_cases(environment.directory / "load.jsonl", durations)
        suite_path = environment.write_suite("load", cases_path, scorers)
        job_count, worker_count = case_count * len(scorers), min(slot_count, 8)
        concurrency = slot_count // worker_count
        with environment.start_workers(worker_count, suite_path, concurrency) as fleet_arguments:
            initial_redis_seconds = _get_redis_cpu_seconds(environment)
            measurement = environment.measure_evalfleet("run", suite_path, *fleet_arguments)
            redis_seconds = _get_redis_cpu_seconds(environment) - initial_redis_seconds
        max_jobs_per_second = job_count / measurement.cpu_seconds
        costs = f"{1e6 / max_jobs_per_second:9.1f}{redis_seconds / job_count * 1e6:11.1f}"
        limits = f"{max_jobs_per_second:11,.0f}{job_seconds * max_jobs_per_second:7,.0f}"
        print(f"  {name:26}{job_count / measurement.seconds:9,.0f}{costs}{limits}", flush=True)
        environment.delete_runs()


def measure_suite_shapes(environment):
    def nest_case_fields(_, case):
        return case | {
            field: {"steps": [{"text": sentence} for sentence in case[field].split(". ")]}
            for field in ("input", "output")
        }

    def replace_output(_, case):
        return case | {"output": "no " * 140}

    case_count, directory = 100_000, environment.directory
    plain_path = write_cases(directory / "plain.jsonl", case_count)
    gzip_path = directory / "plain.jsonl.gz"
    gzip_path.write_bytes(gzip.compress(plain_path.read_bytes(), 6))
    regressed_path = write_cases(directory / "wrong.jsonl", case_count, replace_output)
    nested_path = write_cases(directory / "nested.jsonl", case_count, nest_case_fields)
    length_scorers = {
        f"s{index}": {"use": "scoring:is_shorter_than", "with": {"length": 10 * index}}
        for index in range(50)
    }
    suites = {
        "3 scorers": (plain_path, CHEAP_SCORERS, {}),
        "gzipped": (gzip_path, CHEAP_SCORERS, {}),
        "a sync Python target": (plain_path, CHEAP_SCORERS, {"target": "scoring:echo_input"}),
        "an async Python target": (plain_path, CHEAP_SCORERS, {"target": "scoring:echo_async"}),
        "1 async scorer": (plain_path, ["is_short_async"], {}),
        "50 scorers": (plain_path, length_scorers, {}),
        "nested data, 1 scorer": (nested_path, ["has_steps"], {}),
        "every case regresses": (regressed_path, CHEAP_SCORERS, {"baseline": "b.json"}),
    }
    suite_path = environment.write_suite("wide", plain_path, CHEAP_SCORERS, baseline="b.json")
    environment.measure_evalfleet("run", suite_path, "--update")
    print(f"\n  {'wide: 100,000 cases':26}{'seconds':>9}{'peak MB':>9}")
    for name, (cases_path, scorers, settings) in suites.items():
        suite_path = environment.write_suite("wide", cases_path, scorers, **settings)
        exit_code = 1 if "baseline" in settings else 0
        measurement = environment.measure_evalfleet("run", suite_path, exit_code=exit_code)
        _print_time_and_memory(name, measurement)
        environment.delete_runs()


def _write_duration_cases(path, durations):
    """Write one case for each duration in seconds, which becomes its `expected` field."""

    def set_duration(index, case):
        return case | {"expected": str(durations[index])}

    return write_cases(path, len(durations), set_duration)


def _get_redis_cpu_seconds(environment):
    cpu_info = environment.fleet.server.client.info("cpu")
    return cpu_info["used_cpu_user"] + cpu_info["used_cpu_sys"]


def _print_time_and_memory(name, measurement):
    print(f"  {name:26}{measurement.seconds:9.2f}{measurement.peak_megabytes:9.0f}", flush=True)


def _print_redis_peak_memory(environment):
    peak_bytes = environment.fleet.server.client.info("memory")["used_memory_peak"]
    print(f"  Redis peaked at {peak_bytes / 2**20:.0f} MB.", flush=True)


SCALING_BENCHMARKS = {
    "million": measure_million_cases,
    "large": measure_large_cases,
    "sleepers": measure_slot_utilization,
    "ceiling": measure_max_throughput,
    "wide": measure_suite_shapes,
}
