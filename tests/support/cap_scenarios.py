"""Judged runs under a spending cap, during which calls time out or processes die.

Each scenario takes a `CapHarness`, and runs the suite until the cap stops it.
"""

import random

from evals_core.usage import compute_budgeted_cost
from evals_orchestrator import Store
from tests.support.model_server import MockCompletion, make_verdict_json
from tests.support.processes import FleetHarness, RedisServer, wait_until

CALL_USD = 0.01
# The server's token counts have nothing to do with the prompt, so no estimate predicts them.
PRICE, TOKEN_COUNTS = {"input": 5, "output": 50}, (1000, 100)
JUDGE_OPTIONS = {"provider": "main", "model": "m", "rubric": "It is right."}
# It declares a provider, so that it shares the judge's process.
CRASHING_SCORER = """
import asyncio
import os
from pathlib import Path

from evals_core import scorer


@scorer(unkeyed=("provider",), concurrency=1)
async def crash_on_request(output, *, provider: str):
    await asyncio.sleep(0.05)
    for marker in Path().glob("crash-*"):
        marker.rename(f"done-{marker}")
        os._exit(1)
    return True
"""


class CapHarness:
    """A suite of far more cases than the cap of `call_count` calls pays for."""

    def __init__(self, cli, server, call_count, latency_seconds):
        self.cli, self.server, self.call_count = cli, server, call_count
        self.latency_seconds = server.latency_seconds = latency_seconds
        self.completion = MockCompletion(make_verdict_json(1), token_counts=TOKEN_COUNTS)
        server.responder = lambda _: self.completion
        cases = [{"input": index, "output": str(index + 1)} for index in range(10 * call_count)]
        cli.write_file("cases.jsonl", cases)
        self.write_suite()

    @property
    def reported_call_count(self):
        """The run's reported spend, as a number of calls."""
        with Store(self.cli.directory / ".evalfleet").open("latest") as run:
            assert run.stopped_by == "budget_exhausted"
            return round(compute_budgeted_cost(run.state.total_usage) / CALL_USD, 6)

    @property
    def has_held(self):
        """Whether the server's count is within 5% or 4 calls of the cap, and is all reported."""
        request_count = len(self.server.requests)
        is_near_cap = abs(request_count - self.call_count) <= max(0.05 * self.call_count, 4)
        return is_near_cap and self.reported_call_count >= request_count

    def write_suite(self, scorers=None, **judge_settings):
        suite = {
            "name": "capped",
            "cases": "cases.jsonl",
            "scorers": {"judge": {"use": "judge", "with": JUDGE_OPTIONS, **judge_settings}},
            "providers": {"main": self.server.build_provider_config(price=PRICE)},
            "max_cost_usd": self.call_count * CALL_USD,
        }
        suite["scorers"] |= scorers or {}
        self.cli.write_file("suite.yaml", suite)

    def wait_for_fraction(self, process, fraction):
        """Wait until the server has received `fraction` of the calls that the cap pays for."""
        request_count = fraction * self.call_count
        wait_until(lambda: len(self.server.requests) >= request_count or not process.is_running)


def run_undisturbed(harness):
    harness.cli("run", exit_code=5)


def run_with_crashing_process(harness):
    harness.cli.write_file("crashing.py", CRASHING_SCORER)
    crashing_scorer = {"use": "crashing:crash_on_request", "with": {"provider": "main"}}
    harness.write_suite({"crashing": crashing_scorer})
    process = harness.cli.start("run")
    for fraction in 0.2, 0.4, 0.6, 0.8:
        harness.wait_for_fraction(process, fraction)
        harness.cli.write_file(f"crash-{fraction}", "")
    process.wait_for_exit(5)
    assert list(harness.cli.directory.glob("done-crash-*"))


def run_with_restarted_fleet(harness):
    with RedisServer() as redis:
        fleet = FleetHarness(redis, harness.cli)
        worker = fleet.start_worker("suite.yaml")
        process = harness.cli.start("run", "--redis", fleet.url)
        for fraction in 0.3, 0.6:
            harness.wait_for_fraction(process, fraction)
            worker.kill()
            redis.stop()
            redis.start()
            worker = fleet.start_worker("suite.yaml")
        process.wait_for_exit(5)


def run_with_timeouts(harness):
    rng, timeout_seconds = random.Random(0), max(4 * harness.latency_seconds, 0.5)

    def respond_mostly_late(_):
        harness.server.latency_seconds = 60 if rng.random() < 0.8 else harness.latency_seconds
        return harness.completion

    harness.server.responder = respond_mostly_late
    harness.write_suite(timeout=timeout_seconds)
    harness.cli("run", exit_code=5)


def run_with_killed_orchestrator(harness):
    process = harness.cli.start("run")
    for fraction in 0.3, 0.6:
        harness.wait_for_fraction(process, fraction)
        process.kill()
        process = harness.cli.start("resume", "latest")
    process.wait_for_exit(5)


CAP_SCENARIOS = {
    "undisturbed": run_undisturbed,
    "crashes": run_with_crashing_process,
    "fleet-restarts": run_with_restarted_fleet,
    "timeouts": run_with_timeouts,
    "killed-run": run_with_killed_orchestrator,
}
