"""Measure four workers against a server that enforces a limit, with and without a killed worker.

    python -m tests.benchmarks.provider_limits [LIMIT...]

The server responds with 429 above the limit, and enforces rates over a sliding 5-second window.
The exit code is 1 if there was any 429, or if utilization between the first and last request
was below 90% of the limit.
"""

import gc
import sys
import tempfile
from collections import deque
from contextlib import closing
from pathlib import Path

from tests.support.model_server import (
    MockCompletion,
    MockModelServer,
    make_error_response,
    make_verdict_json,
)
from tests.support.processes import CliDriver, FleetHarness, RedisServer, wait_until

CASE_COUNT, LATENCY_SECONDS, WINDOW_SECONDS = 3000, 0.5, 5
LIMITS = {"concurrency": 64, "requests_per_minute": 6000, "tokens_per_minute": 3_000_000}


class RateLimiter:
    """A responder for MockModelServer that enforces `LIMITS[limit_name]`."""

    def __init__(self, limit_name):
        self.limit_name, self.limit_value = limit_name, LIMITS[limit_name]
        self.rejected_count = self.total_weight = self.window_weight = 0
        self.window = deque()

    def __call__(self, request):
        token_counts = len(request.prompt) // 3, 20 + len(request.prompt) % 200
        weight = sum(token_counts) if self.limit_name == "tokens_per_minute" else 1
        while self.window and self.window[0][0] <= request.received_at - WINDOW_SECONDS:
            self.window_weight -= self.window.popleft()[1]
        rate_per_minute = (self.window_weight + weight) * 60 / WINDOW_SECONDS
        load = request.in_flight_count if self.limit_name == "concurrency" else rate_per_minute
        if load > self.limit_value:
            self.rejected_count += 1
            return make_error_response(429)
        self.window.append((request.received_at, weight))
        self.window_weight += weight
        self.total_weight += weight
        return MockCompletion(make_verdict_json(1), token_counts=token_counts)

    def compute_utilization(self, requests):
        if self.limit_name == "concurrency":
            busy_seconds = sum(request.ended_at - request.received_at for request in requests)
            elapsed_seconds = requests[-1].ended_at - requests[0].received_at
            return busy_seconds / elapsed_seconds / self.limit_value
        elapsed_seconds = requests[-1].received_at - requests[0].received_at
        return self.total_weight * 60 / elapsed_seconds / self.limit_value


def measure_limit(limit_name, should_kill_worker):
    limiter = RateLimiter(limit_name)
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisServer() as redis,
        MockModelServer(limiter, LATENCY_SECONDS) as server,
        closing(CliDriver(Path(directory))) as cli,
    ):
        cases = [{"input": index, "output": "word " * (index % 97)} for index in range(CASE_COUNT)]
        cli.write_file("cases.jsonl", cases)
        judge_options = {"provider": "main", "model": "m", "rubric": "It is right."}
        judge = {"use": "judge", "with": judge_options}
        limits = {"concurrency": 256, limit_name: LIMITS[limit_name]}
        providers = {"main": server.build_provider_config(**limits)}
        suite = {"name": "limits", "cases": "cases.jsonl", "scorers": {"judge": judge}}
        cli.write_file("suite.yaml", suite | {"providers": providers})
        workers = FleetHarness(redis, cli).start_workers(4, "suite.yaml")
        run_process = cli.start("run", "suite.yaml", "--redis", redis.url, "--json")
        if should_kill_worker:
            wait_until(lambda: len(server.requests) > CASE_COUNT // 3)
            workers[0].kill()
        assert run_process.wait_for_exit(0).json["counts"]["scores"] == CASE_COUNT
        utilization = limiter.compute_utilization(server.requests)
    print(
        f"{limit_name}{', one worker killed' * should_kill_worker}: {utilization:.1%} used, "
        f"{limiter.rejected_count} refused, {len(server.requests) - CASE_COUNT} calls repeated"
    )
    return utilization >= 0.9 and not limiter.rejected_count


if __name__ == "__main__":
    gc.disable()  # a collection pause in the server would turn evenly paced requests into a burst
    results = [
        measure_limit(limit_name, should_kill_worker)
        for limit_name in sys.argv[1:] or LIMITS
        for should_kill_worker in (False, True)
    ]
    sys.exit(not all(results))
