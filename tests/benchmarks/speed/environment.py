"""A temporary directory and a Redis server for timing whole processes."""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import CliDriver, FleetHarness, RedisServer

CONTENDERS_DIRECTORY = Path(__file__).with_name("contenders")
STOPWATCH_PATH = Path(__file__).with_name("stopwatch.py")
EVALFLEET_EXECUTABLE = Path(sys.executable).with_name("evalfleet")
QUIET_ENVIRONMENT = {
    "TQDM_DISABLE": "1",
    "DEEPEVAL_TELEMETRY_OPT_OUT": "1",
    "DEEPEVAL_UPDATE_WARNING_OPT_IN": "0",
    "DEEPEVAL_DISABLE_TIMEOUTS": "1",
}


@dataclass
class ProcessMeasurement:
    """Resource usage. `peak_megabytes` is that of the process or its largest reaped child."""

    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    stdout_path: Path

    def read_score_totals(self):
        """Return the count and sum of the scores. A self-reported duration replaces `seconds`."""
        stdout = self.stdout_path.read_text()
        if stdout.startswith("{\n"):  # evalfleet's JSON report
            summaries = json.loads(stdout)["scorers"]
            score_sum = sum(summary["count"] * summary["mean"] for summary in summaries)
            return sum(summary["count"] for summary in summaries), round(score_sum, 2)
        totals = json.loads(stdout.strip().rpartition("\n")[2])
        self.seconds = totals["seconds"] or self.seconds
        return totals["count"], round(totals["total"], 2)


class BenchmarkEnvironment:
    def __init__(self, cli, fleet):
        self.cli, self.fleet, self.directory = cli, fleet, cli.directory
        cli.env.pop("PYTHONDONTWRITEBYTECODE", None)
        cli.env |= QUIET_ENVIRONMENT | {"BENCH_REDIS": fleet.url.replace("/0", "/1")}
        shutil.copy(CONTENDERS_DIRECTORY / "scoring.py", self.directory)

    def write_suite(self, name, cases_path, scorers, **settings):
        """Write a suite file. `scorers` is a YAML mapping, or function names in scoring.py."""
        if not isinstance(scorers, dict):
            scorers = {scorer_name: f"scoring:{scorer_name}" for scorer_name in scorers}
        suite = {"name": name, "cases": str(cases_path), "scorers": scorers, **settings}
        return self.cli.write_file(f"{name}.yaml", suite)

    def measure_command(self, *command, exit_code=0):
        stdout_path, usage_path = self.directory / "stdout", self.directory / "usage"
        argv = [sys.executable, "-S", STOPWATCH_PATH, usage_path, *map(str, command)]
        with stdout_path.open("w") as stdout:
            result = subprocess.run(
                argv, cwd=self.directory, env=self.cli.env, stdout=stdout, stderr=subprocess.PIPE
            )
        assert result.returncode == exit_code, (
            f"{command} exited with code {result.returncode}: {result.stderr.decode()}"
        )
        seconds, cpu_seconds, peak_kilobytes = map(float, usage_path.read_text().split())
        return ProcessMeasurement(seconds, cpu_seconds, peak_kilobytes / 1024, stdout_path)

    def measure_evalfleet(self, *arguments, exit_code=0):
        return self.measure_command(EVALFLEET_EXECUTABLE, *arguments, exit_code=exit_code)

    def delete_runs(self):
        shutil.rmtree(self.directory / ".evalfleet", ignore_errors=True)

    @contextmanager
    def start_workers(self, worker_count, suite_path, concurrency=1):
        """Start workers, and yield the arguments that send a run to them."""
        workers = self.fleet.start_workers(worker_count, suite_path, concurrency=concurrency)
        try:
            yield "--redis", self.fleet.url
        finally:
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                worker.wait_for_exit(0)


@contextmanager
def open_benchmark_environment():
    with (
        tempfile.TemporaryDirectory(prefix="evalfleet-bench-") as directory,
        RedisServer() as server,
        closing(CliDriver(Path(directory))) as cli,
    ):
        yield BenchmarkEnvironment(cli, FleetHarness(server, cli))
