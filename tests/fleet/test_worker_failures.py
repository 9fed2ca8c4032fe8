"""Recovery from workers that are killed, paused, partitioned or out of memory."""

import signal
import time
from collections import Counter

from evals_orchestrator.dispatch.dispatcher import LEASE_SECONDS
from tests.support.processes import FIXED_RUN_ARGUMENTS, wait_until
from tests.support.proxy import NetworkProxy


def test_killed_worker_jobs_are_sent_to_new_worker(project, fleet):
    killed_worker = fleet.start_worker("suite.yaml")
    run_process = project.start_run_and_block_job("--redis", fleet.url)
    killed_worker.kill()
    project.unblock_jobs()
    fleet.start_worker("suite.yaml")
    assert "sending again" in run_process.wait_for_exit(0).stderr
    project.assert_each_case_scored_once()


def test_late_results_of_paused_worker_are_discarded(project, fleet):
    paused_worker = fleet.start_worker("suite.yaml")
    run_process = project.start_run_and_block_job("--redis", fleet.url)
    paused_worker.send_signal(signal.SIGSTOP)
    fleet.start_worker("suite.yaml")
    run_process.wait_for_stderr("sending again")
    paused_worker.send_signal(signal.SIGCONT)
    project.unblock_jobs()
    run_process.wait_for_exit(0)
    project.assert_each_case_scored_once()


def test_partitioned_worker_loses_leases_and_reconnects(project, fleet):
    with NetworkProxy(fleet.server.port) as proxy:
        worker = fleet.start_worker("suite.yaml", url=proxy.url)
        run_process = project.start_run_and_block_job("--redis", fleet.url)
        proxy.is_partitioned = True
        project.unblock_jobs()
        run_process.wait_for_stderr("sending again")
        proxy.is_partitioned = False
        run_process.wait_for_exit(0)
    assert "waiting for Redis" in worker.stderr
    project.assert_each_case_scored_once()


def test_job_longer_than_lease_starts_once(project, fleet):
    fleet.start_workers(2, "suite.yaml")
    run_process = project.start_run_and_block_job("--redis", fleet.url)
    time.sleep(1.5 * LEASE_SECONDS)
    project.unblock_jobs()
    run_process.wait_for_exit(0)
    assert set(Counter(project.scored_inputs).values()) == {1}


def test_sigterm_requeues_jobs_before_lease_expires(project, fleet):
    terminated_worker = fleet.start_worker("suite.yaml")
    run_process = project.start_run_and_block_job("--redis", fleet.url)
    terminated_worker.send_signal(signal.SIGTERM)
    terminated_worker.wait_for_exit(0)
    assert fleet.list_workers() == {}
    project.unblock_jobs()
    fleet.start_worker("suite.yaml")
    assert "sending again" not in run_process.wait_for_exit(0).stderr
    project.assert_each_case_scored_once()


def test_lost_tasks_are_sent_again(project, fleet, cli):
    worker = fleet.start_worker("suite.yaml")
    (worker_id,) = fleet.list_workers()
    worker.send_signal(signal.SIGSTOP)
    fleet.server.client.client_kill_filter(_type="normal")
    run_process = cli.start("run", "suite.yaml", *FIXED_RUN_ARGUMENTS, "--redis", fleet.url)
    heartbeat_key = fleet.keys.get_worker_heartbeat_key(worker_id)
    fleet.server.client.persist(heartbeat_key)
    queue_key = fleet.keys.get_queue_key(worker_id)
    wait_until(lambda: fleet.server.client.delete(queue_key), description="a task")
    worker.send_signal(signal.SIGCONT)
    run_process.wait_for_exit(0)
    project.assert_each_case_scored_once()


def test_memory_limit_fails_only_offending_job(fleet, cli):
    cli.write_file(
        "memory_scorer.py",
        """
        import time
        from evals_core import scorer

        @scorer
        def allocate_memory(input):
            if input == 3:
                allocation = b"x" * 400 * 2**20
                time.sleep(60)
            return 1
        """,
    )
    cases = [{"name": f"c{index}", "input": index, "output": ""} for index in range(8)]
    scorers = {"g": "memory_scorer:allocate_memory"}
    cli.write_file("suite.yaml", {"name": "s", "cases": cases, "scorers": scorers})
    fleet.start_worker("memory_scorer.py", "--max-memory", 300)
    report = cli("run", "suite.yaml", "--json", "--redis", fleet.url, exit_code=5).json
    assert report["counts"]["scores"] == 7
    assert "limit of 300 MiB of memory" in report["inconclusive"][0]["reason"]
