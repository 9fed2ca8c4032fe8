"""The runs that `latest` names, and those that `prune` retains."""

import json

from evals_orchestrator import Store


def test_gate_never_guesses_suite(project):
    project.write_suite("nn", gate={"mean": 1})
    project.run_suite("failing", exit_code=1)
    project.invoke("gate", exit_code=1)
    project.write_suite(name="other")
    project.run_suite("passing", name="other")
    for arguments in [], ["latest"]:
        assert "--suite NAME" in project.invoke("gate", *arguments, exit_code=2).stderr
    project.invoke("gate", "--suite", "suite", exit_code=1)
    project.invoke("gate", "--suite", "other")
    assert "Did you mean" in project.invoke("gate", "--suite", "othr", exit_code=2).stderr
    project.invoke("gate", "passing", "--suite", "suite", exit_code=2)


def test_latest_baseline_is_last_complete_passed_or_accepted_run(project):
    def run_against_latest(run_id, exit_code):
        result = project.run_suite(run_id, "--baseline", "latest", "--json", exit_code=exit_code)
        return json.loads(result.stdout)["baselineRunId"]

    result = project.run_suite("none", "--baseline", "latest", exit_code=2)
    assert "no complete run of 'suite'" in result.stderr
    project.run_suite("good")
    project.run_suite("partial", "--limit", 1)
    project.write_suite(name="other")
    project.run_suite("foreign", name="other")
    project.write_suite("yn")
    assert run_against_latest("bad", 1) == run_against_latest("repeated", 1) == "good"
    project.run_suite("uncompared")
    project.invoke("gate", "uncompared", "--baseline", "latest", exit_code=1)
    Store().remove_run("uncompared")
    project.invoke("baseline", "bad", "-o", "baseline.json")
    assert run_against_latest("after", 0) == "bad"


def test_prune_counts_complete_runs_and_retains_their_baselines(project):
    project.run_suite("oldest")
    project.run_suite("old-partial", "--limit", 1)
    project.run_suite("baseline", "--baseline", "oldest")
    project.run_suite("newest", "--baseline", "baseline")
    project.run_suite("partial", "--limit", 1)
    for _ in range(2):
        project.invoke("prune", "--keep", 1)
        assert Store().list_run_ids() == ["baseline", "newest", "partial"]


def test_run_of_one_target_does_not_replace_run_of_all(project):
    project.write_file("echoing.py", "def echo(input, *, text):\n    return text\n")
    targets = {name: {"use": "echoing:echo", "with": {"text": name}} for name in "yn"}
    project.write_suite(targets=targets)
    project.run_suite("all")
    project.run_suite("old", "--target", "y")
    project.run_suite("new", "--target", "y")
    assert Store().open_baseline("latest", "suite").id == "all"
    assert Store().open_baseline("latest", "suite", "y").id == "new"
    project.invoke("prune", "--keep", 1)
    assert Store().list_run_ids() == ["all", "new"]
