"""Recovery from an orchestrator that is killed, cancelled or out of disk space."""

import random
import resource
import signal
import subprocess
import time

from evals_orchestrator import Store
from tests.support.processes import EVALFLEET_COMMAND, FIXED_RUN_ARGUMENTS, wait_until


def read_scored_case_indexes():
    with Store().open("r1") as run:
        return {int(observation.case[1:]) for observation in run.observations()}


def wait_for_more_calls(project, run_process, call_count):
    wait_until(lambda: len(project.scored_inputs) > call_count or not run_process.is_running)


def test_resume_after_repeated_kills_repeats_no_stored_job(project, cli):
    project.slow_down_scorer(0.004)
    project.write_cases(900)
    rng, stored_indexes = random.Random(1), set()
    command = "run", "suite.yaml", *FIXED_RUN_ARGUMENTS
    for _ in range(4):
        previous_call_count = len(project.scored_inputs)
        run_process = cli.start(*command, "--processes", 2)
        wait_for_more_calls(project, run_process, previous_call_count + 30)
        time.sleep(rng.uniform(0, 0.1))
        run_process.kill()
        assert not stored_indexes & set(project.scored_inputs[previous_call_count:])
        command, stored_indexes = ("resume", "r1"), read_scored_case_indexes()
    assert stored_indexes
    resumed = cli(*command, "--json")
    uninterrupted = cli("run", "suite.yaml", *FIXED_RUN_ARGUMENTS, "--json", "--store", "clean")
    assert resumed.stdout == uninterrupted.stdout
    project.assert_each_case_scored_once()


def test_full_disk_stops_run_and_keeps_stored_results(project, cli):
    project.edit_scorer_source("[:20]", "")
    project.write_cases(3000, padding_length=1500)

    def run_with_file_size_limit(max_bytes, *arguments):
        def set_file_size_limit():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

        command = [*EVALFLEET_COMMAND, *arguments]
        result = subprocess.run(
            command,
            cwd=cli.directory,
            preexec_fn=set_file_size_limit,
            capture_output=True,
            text=True,
        )
        assert (result.returncode, "free space" in result.stderr) == (5, True), result.stderr

    run_with_file_size_limit(2**20, "run", "suite.yaml", *FIXED_RUN_ARGUMENTS)
    assert list(Store().runs_directory.iterdir()) == []
    project.start_run_and_block_job().kill()
    project.unblock_jobs()
    run_with_file_size_limit(2**20, "resume", "r1")
    assert 0 < len(read_scored_case_indexes()) < 3000
    cli("resume", "r1")
    project.assert_each_case_scored_once()


def test_locked_run_rejects_second_process(project, cli):
    run_process = project.start_run_and_block_job()
    for command in ("resume", "r1"), ("run", "suite.yaml", *FIXED_RUN_ARGUMENTS):
        assert "another process" in cli(*command, exit_code=2).stderr
    project.unblock_jobs()
    run_process.wait_for_exit(0)


def test_resume_rejects_changed_code_and_names_module(project, cli):
    cli.write_file("helper.py", "LIMIT = 1\n")
    cli.write_file("scorers.py", "import helper\n" + (cli.directory / "scorers.py").read_text())
    project.start_run_and_block_job().kill()
    project.unblock_jobs()
    cli.write_file("helper.py", "LIMIT = 2\n")
    assert "changed in helper" in cli("resume", "latest", exit_code=2).stderr
    cli.write_file("helper.py", "LIMIT = 1\n")
    (cli.directory / "cases.jsonl").unlink()
    cli("resume", "latest")
    project.assert_each_case_scored_once()


def test_cancel_stops_run_and_workers_drop_its_batches(project, fleet, cli):
    fleet.start_worker("suite.yaml")
    run_process = project.start_run_and_block_job("--redis", fleet.url)
    assert "has stopped" in cli("cancel", "r1").stdout
    run_process.wait_for_exit(130)

    def has_leased_batches():
        return any(worker.heartbeat.leased_batch_ids for worker in fleet.list_workers().values())

    wait_until(lambda: not has_leased_batches())
    assert fleet.server.list_keys("*:run*") == []
    assert "is not running" in cli("cancel", "r1").stdout
    project.unblock_jobs()
    cli("resume", "r1", "--redis", fleet.url)
    project.assert_each_case_scored_once()
