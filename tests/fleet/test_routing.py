"""The assignment of batches to the workers that serve them, and the fleet commands."""

from tests.fleet.conftest import SCORERS
from tests.support.processes import FIXED_RUN_ARGUMENTS, wait_until


def test_unserved_scorer_is_reported_and_run_is_resumable(project, fleet, cli):
    scorers = {**SCORERS, "brief": {"use": "length", "with": {"max": 9}}}
    cli.write_file("both.yaml", {"name": "s", "cases": "cases.jsonl", "scorers": scorers})
    fleet.start_worker()
    options = "--json", "--redis", fleet.url, "--wait", 0.5
    stopped = cli("run", "both.yaml", *FIXED_RUN_ARGUMENTS, *options, exit_code=5)
    assert "no worker serves the scorer g (" in stopped.stderr
    assert [scorer["count"] for scorer in stopped.json["scorers"]] == [0, 40]
    resume_process = cli.start("resume", "r1", "--json", "--redis", fleet.url)
    resume_process.wait_for_stderr("waiting up to 60 s")
    fleet.start_worker("scorers.py")
    assert resume_process.wait_for_exit(0).json["counts"]["scores"] == 80


def test_worker_with_stale_code_is_reported_and_excluded(project, fleet, cli):
    fleet.start_worker("suite.yaml")
    (worker_id,) = fleet.list_workers()
    cli.write_file("scorers.py", (cli.directory / "scorers.py").read_text() + "# edited\n")
    expected_message = f"{worker_id} has other code"
    arguments = "suite.yaml", "--redis", fleet.url
    assert expected_message in cli("run", *arguments, "--wait", 0, exit_code=5).stderr
    assert expected_message in cli("fleet", "doctor", *arguments, exit_code=5).stdout
    assert project.scored_inputs == []
    fleet.start_worker("suite.yaml")
    assert expected_message in cli("run", *arguments).stderr
    assert fleet.list_workers()[worker_id].heartbeat.completed_job_count == 0


def test_worker_starts_without_cases_or_target(fleet, cli):
    suite = {"name": "s", "cases": "absent.jsonl", "target": "absent:f", "scorers": {"e": "exact"}}
    assert fleet.start_worker(cli.write_file("suite.yaml", suite)).is_running


def test_worker_serves_campaign_suites(project, fleet, cli):
    cli.write_file("ops/nightly.yaml", {"name": "nightly", "suites": ["../suite.yaml"]})
    fleet.start_worker("ops/nightly.yaml")
    assert "SCORED" in cli("run", "--redis", fleet.url, "--wait", 0).stdout


def test_remote_scorer_resolves_from_worker_descriptors(fleet, cli):
    cli.write_file(
        "elsewhere/tone.py",
        """
        from evals_core import scorer

        @scorer(version="2")
        def starts(output, *, word: str = "Hello"):
            return output.startswith(word)
        """,
    )
    scorers = {
        "hello": {"remote": "starts", "version": 2},
        "hi": {"remote": "starts", "version": 2, "with": {"word": "Hi"}},
    }
    cases = [{"input": 1, "output": "Hi"}]
    cli.write_file("suite.yaml", {"name": "s", "cases": cases, "scorers": scorers})
    local = cli("run", "suite.yaml", exit_code=2)
    assert "only workers have the scorer starts. Pass --redis" in local.stderr
    unserved = cli("run", "suite.yaml", "--redis", fleet.url, "--wait", 0, exit_code=5)
    assert "no worker serves starts version 2, so nothing was run" in unserved.stderr
    fleet.start_worker("tone.py", cwd=cli.directory / "elsewhere")
    scorers = {"a": {"remote": "start"}}
    cli.write_file("typo.yaml", {"name": "s", "cases": [{"input": 1}], "scorers": scorers})
    mistyped = cli("run", "typo.yaml", "--redis", fleet.url, "--wait", 0, exit_code=5)
    assert "start version 1 (but one serves starts version 2)" in mistyped.stderr
    report = cli("run", "suite.yaml", "--json", env={"EVALFLEET_REDIS_URL": fleet.url}).json
    means = [(scorer["name"], scorer["mean"]) for scorer in report["scorers"]]
    assert means == [("hello", 0), ("hi", 1)]


def test_runs_with_same_id_do_not_mix_results(project, fleet, cli):
    cases = [{"name": f"c{index}", "input": index + 1, "output": "other"} for index in range(40)]
    cli.write_file("other.yaml", {"name": "s", "cases": cases, "scorers": SCORERS})
    fleet.start_worker("suite.yaml", concurrency=2)
    first_run = project.start_run_and_block_job("--redis", fleet.url)
    options = "--redis", fleet.url, "--store", "second"
    second_run = cli.start("run", "other.yaml", *FIXED_RUN_ARGUMENTS, *options)
    wait_until(lambda: len(fleet.server.list_keys("*:replies")) == 2)
    project.unblock_jobs()
    first_run.wait_for_exit(0)
    second_run.wait_for_exit(0)
    project.assert_each_case_scored_once()
    records = cli("export", "r1", "--store", "second").json_lines
    assert [record["score"] for record in records] == [(index + 1) % 5 / 4 for index in range(40)]


def test_slow_scorer_does_not_block_fast_scorer(project, fleet, cli):
    cases = [{"input": 1, "output": "a", "expected": "a"}]
    cli.write_file("quick.yaml", {"name": "q", "cases": cases, "scorers": {"e": "exact"}})
    fleet.start_worker("suite.yaml")
    slow_run = project.start_run_and_block_job("--redis", fleet.url)
    cli("run", "quick.yaml", "--redis", fleet.url)
    assert slow_run.is_running


def test_large_run_does_not_block_small_run_of_same_scorer(project, fleet, cli):
    project.slow_down_scorer(0.02)
    project.write_cases(20_000)
    cases = [{"input": index, "output": ""} for index in range(5)]
    cli.write_file("small.yaml", {"name": "q", "cases": cases, "scorers": SCORERS})
    fleet.start_worker("suite.yaml")
    large_run = cli.start("run", "suite.yaml", "--redis", fleet.url)
    wait_until(lambda: len(project.scored_inputs) > 20)
    cli("run", "small.yaml", "--redis", fleet.url)
    assert large_run.is_running


def test_execute_workers_runs_targets_on_fleet(fleet, cli):
    source = "import os\n\ndef get_parent_pid(input):\n    return str(os.getppid())\n"
    cli.write_file("app.py", source)
    suite = {"name": "s", "target": "app:get_parent_pid", "execute": "workers"}
    cli.write_file("suite.yaml", suite | {"scorers": {"e": "exact"}, "cases": "cases.jsonl"})
    worker = fleet.start_worker("suite.yaml")
    cases = [{"input": index, "expected": str(worker.pid)} for index in range(30)]
    cli.write_file("cases.jsonl", cases)
    assert cli("run", "suite.yaml", "--json", "--redis", fleet.url).json["scorers"][0]["mean"] == 1


def test_fleet_status_doctor_and_drain(project, fleet, cli):
    cli.env["EVALFLEET_REDIS_URL"] = fleet.url
    fleet.server.client.config_set("maxmemory-policy", "allkeys-lru")
    diagnosis = cli("fleet", "doctor", "suite.yaml", exit_code=5).stdout
    for expected_text in "maxmemory-policy noeviction", "0 workers", "No worker serves g (":
        assert expected_text in diagnosis
    assert fleet.server.list_keys() == []
    fleet.server.client.config_set("maxmemory-policy", "noeviction")
    worker = fleet.start_worker("suite.yaml", concurrency=2)
    assert "is served by 1 worker" in cli("fleet", "doctor", "suite.yaml").stdout
    run_process = project.start_run_and_block_job()
    status = cli("fleet", "status", "--json").json
    assert (status["slots"], status["runs"][0]["runId"], status["backlog"] > 0) == (2, "r1", True)
    assert [scorer["name"] for scorer in status["scorers"] if not scorer["builtIn"]] == ["g"]
    assert status["workers"][0]["worker"] in cli("fleet", "status").stdout
    assert "Still finishing" in cli("fleet", "drain", "--wait", 0.5, exit_code=5).stdout
    project.unblock_jobs()
    worker.wait_for_exit(0)
    fleet.start_worker("suite.yaml")
    run_process.wait_for_exit(0)
    assert sorted(project.scored_inputs) == list(range(40))


def test_functions_with_same_module_and_id_are_distinguished(fleet, cli):
    cli.write_file("both.py", "def no(output):\n    return 0\n\ndef yes(output):\n    return 1\n")
    for name in "no", "yes":
        scorers = {"s": {"use": f"both:{name}", "id": "shared"}}
        cases = [{"input": 1, "output": ""}]
        cli.write_file(f"{name}.yaml", {"name": name, "cases": cases, "scorers": scorers})
    fleet.start_worker("no.yaml", "yes.yaml")
    assert cli("run", "yes.yaml", "--json", "--redis", fleet.url).json["scorers"][0]["mean"] == 1
