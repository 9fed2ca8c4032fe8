"""Fleets with slow links, many slots, large replies and workers that change during a run."""

import signal
from collections import Counter
from contextlib import closing

from evals_core.limits import MIB
from evals_workers.broker.client import RedisClient
from evals_workers.redis_address import SOCKET_TIMEOUT_OPTIONS, RedisAddress
from tests.fleet.conftest import SCORERS
from tests.support.processes import FleetHarness, RedisServer, find_free_port, wait_until
from tests.support.proxy import NetworkProxy


def count_celery_tasks(fleet):
    return fleet.server.client.info("commandstats")["cmdstat_lpush"]["calls"]


def test_slow_link_repeats_no_job_and_tasks_span_slots(project, fleet, cli):
    project.slow_down_scorer(0.2)
    project.write_cases(160)
    with NetworkProxy(fleet.server.port, round_trip_seconds=0.05) as proxy:
        fleet.start_worker("suite.yaml", url=proxy.url, concurrency=32)
        report = cli("run", "suite.yaml", "--json", "--redis", fleet.url).json
    assert report["scorers"][0]["mean"] == 0.5
    assert sorted(project.scored_inputs) == list(range(160))
    assert count_celery_tasks(fleet) <= 32


def test_transfer_may_outlast_socket_timeout(redis_server, monkeypatch):
    monkeypatch.setitem(SOCKET_TIMEOUT_OPTIONS, "socket_timeout", 0.4)
    with NetworkProxy(redis_server.port, bytes_per_second=10 * MIB) as proxy:
        client = RedisClient(RedisAddress.from_url(proxy.url))
        with closing(client.redis):
            client.redis.set("large", b"x" * 12 * MIB)
    assert redis_server.client.strlen("large") == 12 * MIB


def test_crash_in_one_slice_fails_only_its_job(project, fleet, cli):
    project.edit_scorer_source("    return", "    if input == 5:\n        os._exit(3)\n    return")
    fleet.start_worker("suite.yaml", concurrency=8)
    report = cli("run", "suite.yaml", "--json", "--redis", fleet.url, exit_code=5).json
    (inconclusive,) = report["inconclusive"]
    assert (report["counts"]["scores"], inconclusive["case"]) == (39, "c5")
    assert "exited with code 3" in inconclusive["reason"]


def test_waiting_jobs_move_to_new_worker(project, fleet, cli):
    cli.write_file("cases.jsonl", [{"input": index, "output": ""} for index in (10, 11)])
    fleet.start_worker("suite.yaml")
    run_process = project.start_run_and_block_job("--redis", fleet.url)
    fleet.start_worker("suite.yaml")
    wait_until(lambda: {10, 11} <= set(project.scored_inputs), description="both blocked jobs")
    project.unblock_jobs()
    run_process.wait_for_exit(0)
    assert set(Counter(project.scored_inputs).values()) == {1}


def test_shared_batch_is_split_when_its_worker_is_replaced(fleet, cli):
    source = """
        import os, signal

        def is_quick(input):
            if input == 5000:
                os.kill(os.getppid(), signal.SIGTERM)
            return 1
    """
    cli.write_file("quick.py", source)
    cases = [{"input": index, "output": "a", "expected": "a"} for index in range(40_000)]
    cli.write_file("cases.jsonl", cases)
    scorers = {"e": "exact", "q": "quick:is_quick"}
    cli.write_file("suite.yaml", {"name": "s", "cases": "cases.jsonl", "scorers": scorers})
    old_worker = fleet.start_worker("suite.yaml")
    run_process = cli.start("run", "suite.yaml", "--json", "--redis", fleet.url, "--wait", 3)
    old_worker.wait_for_exit(0)
    run_process.send_signal(signal.SIGSTOP)  # the wait must not expire while the worker starts
    cli.write_file("quick.py", "def is_quick(input):\n    return 0\n")
    fleet.start_worker("suite.yaml")
    run_process.send_signal(signal.SIGCONT)
    stopped = run_process.wait_for_exit(5)
    exact_count, quick_count = (scorer["count"] for scorer in stopped.json["scorers"])
    assert quick_count < exact_count == 40_000
    assert "no worker serves the scorer q (" in stopped.stderr


def test_workers_of_other_wire_versions_are_named(project, fleet, cli):
    for prefix, worker_id in ("evalfleet:v2", "old"), ("evalfleet:{evalfleet}:v4", "new"):
        fleet.server.client.sadd(f"{prefix}:workers", worker_id, "expired")
        fleet.server.client.set(f"{prefix}:worker:{worker_id}", "{}")
    expected = "old (wire version 2), new (wire version 4) cannot serve runs of wire version 3"
    assert expected in cli("run", "--redis", fleet.url, "--wait", 0, exit_code=5).stderr
    assert expected in cli("fleet", "status", "--redis", fleet.url).stdout


def test_judged_run_passes_in_cluster_mode(project, cli, model_server):
    judge = {"use": "judge", "with": {"provider": "p", "model": "m", "rubric": "Right."}}
    provider = {"base_url": model_server.url, "price": {"input": 1, "output": 1}}
    suite = {"name": "s", "cases": "cases.jsonl", "scorers": {**SCORERS, "j": judge}}
    settings = {"providers": {"p": provider}, "cache": True, "max_cost_usd": 9}
    cli.write_file("suite.yaml", suite | settings)
    with RedisServer("--cluster-enabled", "yes", "--cluster-port", find_free_port()) as server:
        server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: server.client.cluster("INFO")["cluster_state"] == "ok")
        FleetHarness(server, cli).start_worker("suite.yaml")
        report = cli("run", "suite.yaml", "--json", "--redis", server.url).json
    assert report["counts"]["scores"] == 80
