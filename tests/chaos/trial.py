"""Two concurrent runs on five hosts with slow links, through failures and a rolling deploy.

The hosts are killed, paused and partitioned on a seeded schedule.
"""

import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import psutil

from tests.chaos.network import create_network
from tests.support.processes import FIXED_RUN_ARGUMENTS, BackgroundProcess, CliDriver
from tests.support.proxy import NetworkProxy

# The runs have the same id and case names, but different inputs, so a misrouted result is visible.
INPUTS_BY_ORCHESTRATOR = {"run1": range(1200), "run2": range(5000, 5800)}
WORKER_HOSTS = ("worker1", "worker2")
CLIENT_HOSTS = (*INPUTS_BY_ORCHESTRATOR, *WORKER_HOSTS)
HOST_NAMES = ("redis", *CLIENT_HOSTS)
REDIS_PORT = 6379
ROUND_TRIPS_SECONDS = (0.002, 0.02, 0.05, 0.1)
FAILURE_KINDS = ("kill", "pause", "partition")
FAILURES_PER_TRIAL = 8
TRIAL_TIMEOUT_SECONDS = 300
APP_SOURCE = """
    import asyncio, time
    from evals_core import Execution, Score, scorer, target

    @target
    def compute_square(input):
        time.sleep(0.01)
        if input % 199 == 0:
            raise ValueError("no answer")
        return Execution({"square": input * input}, latency_ms=10)  # exports include it

    @scorer
    def score_fast(output):
        return output["square"] % 3 == 0

    @scorer
    def score_slow(input, output):
        time.sleep(0.03)
        return Score(output["square"] % 11 / 10, f"case {input}")

    @scorer(concurrency=4)
    async def score_async(input):
        await asyncio.sleep(0.1)
        return input % 7 / 6 if input % 97 else float("nan")
"""


def create_project(directory, inputs=(), execute="here"):
    directory.mkdir()
    cli = CliDriver(directory)
    cli.write_file("app.py", APP_SOURCE)
    scorers = {name: f"app:{name}" for name in ("score_fast", "score_slow", "score_async")}
    suite = {"name": "chaos", "cases": "cases.jsonl", "target": "app:compute_square"}
    cli.write_file("suite.yaml", suite | {"execute": execute, "scorers": scorers})
    if inputs:
        cases = [{"name": f"c{index}", "input": value} for index, value in enumerate(inputs)]
        cli.write_file("cases.jsonl", cases)
    return cli


def read_export_and_report(cli):
    return cli("export", "r1").stdout + cli("report", "r1", "--format", "json").stdout


def run_without_failures():
    """Return the export and JSON report of each run made locally, which trials must reproduce."""
    outputs = []
    for inputs in INPUTS_BY_ORCHESTRATOR.values():
        with (
            tempfile.TemporaryDirectory() as directory,
            closing(create_project(Path(directory) / "clean", inputs)) as cli,
        ):
            cli("run", "suite.yaml", *FIXED_RUN_ARGUMENTS, "--processes", 16, exit_code=5)
            outputs.append(read_export_and_report(cli))
    return outputs


def signal_processes(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


class ChaosTrial:
    def __init__(self, seed):
        self.failure_counts = Counter()
        self._seed, self._rng = seed, random.Random(seed)
        self.round_trips_seconds = self._rng.choices(ROUND_TRIPS_SECONDS, k=len(CLIENT_HOSTS))
        self._hosts, self._clis_by_host, self._processes_by_host = {}, {}, {}
        self._urls_by_host = {}
        self._deadline = time.monotonic() + TRIAL_TIMEOUT_SECONDS

    def run(self):
        """Execute the runs while injecting failures, and return their exports and JSON reports."""
        with ExitStack() as stack:
            self._create_hosts(stack)
            stack.callback(self._kill_processes)
            self._supervise_processes(4)
            deploy_index = self._rng.randrange(3)  # early, so that both runs are in progress
            for failure_index in range(FAILURES_PER_TRIAL):
                if failure_index == deploy_index:
                    self._replace_workers()
                if hosts := [name for name in HOST_NAMES if self._should_run(name)]:
                    self._inject_failure(self._rng.choice(hosts), self._rng.choice(FAILURE_KINDS))
                    self._supervise_processes(self._rng.uniform(0.5, 3))
            self._supervise_until(lambda: not self._should_run("redis"))
            clis = map(self._clis_by_host.get, INPUTS_BY_ORCHESTRATOR)
            return list(map(read_export_and_report, clis))

    def _create_hosts(self, stack):
        """Create each host's project, and a link with delay and jitter from it to Redis."""
        root_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._hosts = stack.enter_context(create_network(self._seed, HOST_NAMES))
        execute, redis_host = self._rng.choice(["here", "workers"]), self._hosts["redis"]
        for name in HOST_NAMES:
            cli = create_project(root_directory / name, INPUTS_BY_ORCHESTRATOR.get(name), execute)
            self._clis_by_host[name] = stack.enter_context(closing(cli))
        for name, round_trip in zip(CLIENT_HOSTS, self.round_trips_seconds, strict=True):
            link = {"round_trip_seconds": round_trip, "jitter_seconds": round_trip / 2}
            proxy = redis_host.call_in_namespace(
                NetworkProxy, REDIS_PORT, listen_host=redis_host.address, **link
            )
            self._urls_by_host[name] = stack.enter_context(proxy).url.replace(
                "//", "//:chaos-only@"
            )

    def _replace_workers(self):
        """Deploy as Kubernetes does: start each worker's replacement, then stop it by SIGTERM."""
        assert self._should_run("redis"), "the runs finished before the deploy"
        self.failure_counts["deploy"] += 1
        for name in WORKER_HOSTS:
            old_worker = self._processes_by_host[name]
            self._processes_by_host[name] = self._start_process(name)
            self._supervise_until(partial(self._is_worker_ready, name))
            old_worker.send_signal(signal.SIGTERM)
            self._supervise_until(lambda worker=old_worker: not worker.is_running)
            old_worker.wait_for_exit()

    def _inject_failure(self, host_name, kind):
        """Apply one failure, for a random duration that may exceed the lease timeout."""
        duration_seconds = self._rng.choice([1, 1, 4, 13])
        self.failure_counts[kind] += 1
        if kind == "kill":
            self._processes_by_host[host_name].kill()
            self._supervise_processes(min(duration_seconds, 4), excluded_host=host_name)
        elif kind == "pause":
            processes = self._get_process_tree(host_name)
            signal_processes(processes, signal.SIGSTOP)
            self._supervise_processes(duration_seconds, excluded_host=host_name)
            signal_processes(processes, signal.SIGCONT)
        else:
            self._hosts[host_name].disconnect()
            self._supervise_processes(duration_seconds)
            self._hosts[host_name].connect()

    def _get_process_tree(self, host_name):
        with suppress(psutil.NoSuchProcess):
            if self._processes_by_host[host_name].is_running:
                parent = psutil.Process(self._processes_by_host[host_name].pid)
                return [parent, *parent.children(recursive=True)]
        return []

    def _kill_processes(self):
        for process in self._processes_by_host.values():
            process.kill()

    def _supervise_until(self, condition):
        while not condition():
            logs = (
                f"{name}: {process.stderr}" for name, process in self._processes_by_host.items()
            )
            assert time.monotonic() < self._deadline, "\n".join(logs)
            self._supervise_processes(0.1)

    def _supervise_processes(self, duration_seconds, excluded_host=None):
        """For `duration_seconds`, restart every exited process, as a service manager would."""
        end_time = time.monotonic() + duration_seconds
        while time.monotonic() < end_time:
            for host_name in HOST_NAMES:
                process = self._processes_by_host.get(host_name)
                is_running = process and process.is_running
                if host_name != excluded_host and not is_running and self._should_run(host_name):
                    stderr = process.stderr if process else ""
                    assert "internal error in evalfleet" not in stderr, stderr
                    self._processes_by_host[host_name] = self._start_process(host_name)
            time.sleep(0.1)

    def _is_worker_ready(self, host_name):
        return "is ready" in self._processes_by_host[host_name].stderr or not self._should_run(
            "redis"
        )

    def _should_run(self, host_name):
        """Return whether the host's run, or for any other host either run, is unfinished."""
        if host_name not in INPUTS_BY_ORCHESTRATOR:
            return any(map(self._should_run, INPUTS_BY_ORCHESTRATOR))
        orchestrator = self._processes_by_host.get(host_name)
        if not orchestrator or orchestrator.is_running:
            return True
        return "UNDECIDED" not in orchestrator.stdout or "stopped early" in orchestrator.stderr

    def _start_process(self, host_name):
        cli, prefix = self._clis_by_host[host_name], self._hosts[host_name].command_prefix
        if host_name == "redis":
            settings = "--bind", "127.0.0.1", "--requirepass", "chaos-only", "--save", ""
            return BackgroundProcess([*prefix, "redis-server", *settings], cli.directory, cli.env)
        if host_name in WORKER_HOSTS:
            command = ["worker", "suite.yaml", "--concurrency", 2]
        elif list(cli.directory.glob(".evalfleet/runs/*.sqlite")):
            command = ["resume", "r1"]
        else:
            command = ["run", "suite.yaml", *FIXED_RUN_ARGUMENTS]
        return cli.start(*command, "--redis", self._urls_by_host[host_name], prefix=prefix)
