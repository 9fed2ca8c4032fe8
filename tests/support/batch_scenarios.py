"""Judged runs through a batch API, and one during which a process is killed."""

import re

import pytest

from evals_core.usage import UsageCounter, compute_budgeted_cost
from evals_orchestrator import Store
from tests.support.model_server import make_verdict_json
from tests.support.processes import FleetHarness, RedisServer

API_KEY = "sk-dummy-0123456789abcdef"
PRICE, LIVE_CALL_USD = {"input": 10, "output": 100}, 0.003  # for the server's default reply
JUDGE = {"use": "judge", "with": {"provider": "main", "model": "judge", "rubric": "It is right."}}
VICTIMS = "orchestrator", "worker", "redis"
PHASES = "upload", "create", "created", "poll", "results"


def get_case_index(request):
    return int(re.search(r"question (\d+)\.", request.prompt)[1])


def judge_by_parity(request):
    """Pass the odd cases, so that a reply that reaches another job changes a score."""
    return make_verdict_json(get_case_index(request) % 2)


def make_batch_suite(server, api="openai", case_count=6, **provider_settings):
    cases = [
        {"name": f"c{index}", "input": f"question {index}.", "output": "an answer"}
        for index in range(case_count)
    ]
    settings = {"api": api, "batch_api": True, "price": PRICE, **provider_settings}
    providers = {"main": server.build_provider_config(**settings)}
    return {"name": "judged", "cases": cases, "scorers": {"right": JUDGE}, "providers": providers}


def read_scores(run):
    return {item.case: item.score for item in run.observations()}


def list_expected_scores(case_count=6):
    return {f"c{index}": index % 2 for index in range(case_count)}


def run_with_killed_process(cli, server, api, victim, phase, case_count=6):
    """Kill `victim` while the server holds the first request of `phase`, and check the run."""
    server.responder, server.blocked_phase = judge_by_parity, phase
    suite = make_batch_suite(server, api, case_count, timeout=3, key_env="JUDGE_KEY")
    cli.write_file("suite.yaml", suite)
    with RedisServer() as redis:
        fleet, worker_env = FleetHarness(redis, cli), {"JUDGE_KEY": API_KEY}
        worker = fleet.start_worker("suite.yaml", env=worker_env)
        process = cli.start("run", "--redis", fleet.url)
        assert server.has_arrived.wait(60)
        if victim == "orchestrator":
            process.kill()
            process = cli.start("resume", "latest", "--redis", fleet.url)
        elif victim == "worker":
            worker.kill()
            worker = fleet.start_worker("suite.yaml", env=worker_env)
        else:
            redis.stop()
            redis.start()
        server.release_request()
        process.wait_for_exit(0)
        worker.close()
    server.finish_batches()
    assert sorted(server.billed_prompts.values()) == [1] * case_count
    assert not server.requests
    with Store(cli.directory / ".evalfleet").open("latest") as run:
        assert read_scores(run) == list_expected_scores(case_count)
        assert run.state.completed_job_count == run.state.total_usage[UsageCounter.CALLS]
        cost_usd = compute_budgeted_cost(run.state.total_usage)
        assert cost_usd == pytest.approx(case_count * LIVE_CALL_USD / 2)
        assert API_KEY.encode() not in run.file.path.read_bytes()
    cli("verify", "latest")
