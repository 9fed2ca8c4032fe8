"""Workloads of jobs that sleep, so that two cores can hold a large fleet."""

import sys
from collections import Counter
from pathlib import Path

from tests.benchmarks.speed.cases import write_cases
from tests.support.proxy import NetworkProxy

CONCURRENT_RUNS_PATH = Path(__file__).with_name("concurrent_runs.py")
SLEEP_SCORERS = ["sleep_seconds"]
LOGGING_SCORER_SOURCE = """
    import time

    def sleep_and_log(input, expected):
        with open("calls.log", "a") as log:
            log.write(f"{input}\\n")
        time.sleep(float(expected))
        return 1.0
"""
VERBOSE_SCORER_SOURCE = """
    from evals_core import Score

    def attach_meta(input):
        return Score(1.0, meta={"text": "x" * 200_000} if input % 3 == 0 else {})
"""


def measure_slow_link(environment):
    """Both the run and the worker are a 100 ms round trip from Redis."""
    slot_count, job_count, job_seconds = 64, 1280, 2
    environment.cli.write_file("logged.py", LOGGING_SCORER_SOURCE)
    scorers = {"sleep": "logged:sleep_and_log"}
    suite_path = _write_sleep_suite(environment, job_count, job_seconds, scorers)
    with NetworkProxy(environment.fleet.server.port, round_trip_seconds=0.1) as proxy:
        environment.fleet.start_worker(suite_path, url=proxy.url, concurrency=slot_count)
        seconds = environment.measure_evalfleet("run", suite_path, "--redis", proxy.url).seconds
    call_counts = Counter((environment.directory / "calls.log").read_text().split())
    assert len(call_counts) == job_count
    ratio = seconds / (job_count * job_seconds / slot_count)
    print(
        f"\nlatency: {job_count:,} jobs of {job_seconds} s, {slot_count} slots, 100 ms round trip"
    )
    print(f"  {seconds:.1f} s, {ratio:.2f} times the ideal")
    print(f"  {call_counts.total() - job_count} jobs ran twice", flush=True)


def measure_large_transfer(environment):
    byte_count, port = 12 * 10**6, environment.fleet.server.port
    case = {"name": "large", "input": "", "output": "x" * byte_count, "expected": "0"}
    cases_path = environment.cli.write_file("large.jsonl", [case])
    suite_path = environment.write_suite("large", cases_path, SLEEP_SCORERS)
    with NetworkProxy(port, round_trip_seconds=0.02, bytes_per_second=10**6) as proxy:
        environment.fleet.start_worker(suite_path, url=proxy.url)
        seconds = environment.measure_evalfleet("run", suite_path, "--redis", proxy.url).seconds
    print("\nbandwidth: one case of 12 MB, to Redis and from it at 1 MB/s")
    traffic = f"{proxy.uploaded_bytes / 1e6:.1f} MB up, {proxy.downloaded_bytes / 1e6:.1f} MB down"
    print(f"  {seconds:.1f} s, {traffic}", flush=True)


def measure_many_slots(environment):
    _measure_throughput(environment, "slots", 16, 64, job_seconds=1, ideal_seconds=60)


def measure_orchestrator_cpu(environment):
    _measure_throughput(environment, "cpu", 8, 32, job_seconds=0.5, ideal_seconds=30)


def measure_concurrent_runs(environment):
    job_count, job_seconds, worker_count, concurrency = 6000, 0.1, 8, 16
    ideal_seconds = job_count * job_seconds / (worker_count * concurrency)
    suite_path = _write_sleep_suite(environment, job_count, job_seconds)
    print(f"\nruns: {job_count:,} jobs of 100 ms on 128 slots, without the start of the processes")
    with environment.start_workers(worker_count, suite_path, concurrency):
        seconds_by_run_count = {}
        for run_count in 1, 20:
            _write_sleep_suite(environment, job_count // run_count, job_seconds)
            environment.fleet.server.client.config_resetstat()
            arguments = suite_path, environment.fleet.url, run_count
            command = environment.measure_command(sys.executable, CONCURRENT_RUNS_PATH, *arguments)
            seconds = seconds_by_run_count[run_count] = float(command.stdout_path.read_text())
            task_count = _count_celery_tasks(environment)
            times = f"{seconds:.2f} s, {seconds / ideal_seconds:.2f} times the ideal"
            print(f"  as {run_count:2} runs: {times}, {task_count:,} Celery tasks")
    ratio = seconds_by_run_count[20] / seconds_by_run_count[1]
    print(f"  20 runs take {ratio:.2f} times as long as one", flush=True)


def measure_large_replies(environment):
    environment.cli.write_file("verbose.py", VERBOSE_SCORER_SOURCE)
    suite_path = _write_sleep_suite(environment, 12_000, 0, {"verbose": "verbose:attach_meta"})
    with environment.start_workers(4, suite_path, concurrency=2) as fleet_arguments:
        measurement = environment.measure_evalfleet("run", suite_path, *fleet_arguments)
    peak_bytes = environment.fleet.server.client.info("memory")["used_memory_peak"]
    print("\nreplies: 12,000 scores, a third of them with 200 KB of meta")
    print(f"  {measurement.seconds:.1f} s; Redis peaked at {peak_bytes / 2**20:.0f} MB", flush=True)


def measure_many_scorers(environment):
    print("\nscorers: 100,000 jobs on this machine, and the CPU time of the run and its processes")
    for scorer_count in 100, 500, 1000:
        cases_path = write_cases(environment.directory / "cases.jsonl", 100_000 // scorer_count)
        scorers = {
            f"s{index}": {"use": "scoring:is_shorter_than", "with": {"length": index}}
            for index in range(scorer_count)
        }
        suite_path = environment.write_suite("scorers", cases_path, scorers)
        cpu_seconds = environment.measure_evalfleet("run", suite_path).cpu_seconds
        print(f"  {scorer_count:5,} scorers: {cpu_seconds:.1f} s", flush=True)


def _measure_throughput(environment, name, worker_count, concurrency, job_seconds, ideal_seconds):
    slot_count = worker_count * concurrency
    job_count = int(slot_count * ideal_seconds / job_seconds)
    suite_path = _write_sleep_suite(environment, job_count, job_seconds)
    with environment.start_workers(worker_count, suite_path, concurrency) as fleet_arguments:
        measurement = environment.measure_evalfleet("run", suite_path, *fleet_arguments)
        task_count = _count_celery_tasks(environment)
        _write_sleep_suite(environment, job_count=1, job_seconds=0)
        startup = environment.measure_evalfleet("run", suite_path, *fleet_arguments)
    share, cpu_seconds = ideal_seconds / measurement.seconds, measurement.cpu_seconds / job_count
    marginal_seconds = cpu_seconds - startup.cpu_seconds / job_count
    fleet = f"{slot_count:,} slots of {worker_count} workers"
    print(f"\n{name}: {job_count:,} jobs of {job_seconds} s on {fleet}")
    print(f"  {measurement.seconds:.1f} s, {share:.0%} of the ideal throughput")
    print(f"  {cpu_seconds * 1e6:.0f} µs of the run's CPU a job")
    print(f"  {marginal_seconds * 1e6:.0f} µs without its start-up")
    print(f"  {task_count:,} Celery tasks", flush=True)


def _write_sleep_suite(environment, job_count, job_seconds, scorers=SLEEP_SCORERS):
    def set_duration(index, case):
        return case | {"input": index, "expected": str(job_seconds)}

    cases_path = write_cases(environment.directory / "sleep.jsonl", job_count, set_duration)
    return environment.write_suite("sleep", cases_path, scorers)


def _count_celery_tasks(environment):
    return environment.fleet.server.client.info("commandstats")["cmdstat_lpush"]["calls"]


FLEET_BENCHMARKS = {
    "latency": measure_slow_link,
    "bandwidth": measure_large_transfer,
    "slots": measure_many_slots,
    "cpu": measure_orchestrator_cpu,
    "runs": measure_concurrent_runs,
    "replies": measure_large_replies,
    "scorers": measure_many_scorers,
}
