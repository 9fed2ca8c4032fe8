import gzip
import json
import os
import pty
import subprocess

import pytest

from tests.support.processes import EVALFLEET_COMMAND, FIXED_RUN_ARGUMENTS

APP_TEMPLATE = """
    from evals_core import scorer, target
    print("imported")

    @target(version="{version}")
    def greet(input):
        print("called")
        return "{word}, " + input["name"]

    @scorer
    def polite(output):
        return {verdict}
"""
GREETING_SUITE = """
    name: greetings
    cases:
      - {name: ada, input: {name: Ada}}
      - {name: alan, input: {name: Alan}}
    target: {use: "app:greet"}
    scorers:
      polite: {use: "app:polite"}
    baseline: baseline.json
"""


def write_suite(cli, **keys):
    cli.write_file("suite.yaml", {"name": "s", **keys, "scorers": {"e": "exact"}})


def write_greeting_suite(cli, version=1, word="Hello", verdict='output.startswith("Hello")'):
    source = APP_TEMPLATE.format(version=version, word=word, verdict=verdict)
    cli.write_file("app.py", source)
    cli.write_file("suite.yaml", GREETING_SUITE)


def test_run_records_baseline_and_classifies_changes(cli):
    def run_and_count(exit_code):
        counts = cli("run", "suite.yaml", "--json", exit_code=exit_code).json["counts"]
        keys = "regressions", "nondeterminism", "inconclusive"
        return {key: counts[key] for key in keys if counts[key]}

    write_greeting_suite(cli)
    assert "--update" in cli("run", "suite.yaml", exit_code=2).stderr
    cli("run", "suite.yaml", "--update")
    baseline_bytes = (cli.directory / "baseline.json").read_bytes()
    assert run_and_count(0) == {}
    write_greeting_suite(cli, word="Oi")
    assert run_and_count(1) == {"nondeterminism": 2}
    write_greeting_suite(cli, word="Oi", version=2)
    assert run_and_count(1) == {"regressions": 2}
    write_greeting_suite(cli, verdict='float("nan")')
    assert run_and_count(5) == {"inconclusive": 2}
    cli("run", "suite.yaml", "--update", exit_code=5)
    cli("run", "suite.yaml", "--update", "--limit", 1, exit_code=2)
    assert (cli.directory / "baseline.json").read_bytes() == baseline_bytes
    cli.write_file("suite.yaml", GREETING_SUITE.replace("scorers", "scorer"))
    stderr = cli("run", "suite.yaml", exit_code=2).stderr
    assert 'suite.yaml: scorer: unknown key. Did you mean "scorers"?' in stderr


def test_gsm8k_results_match_labels_for_any_worker_count(cli, shared_data_directory):
    path = shared_data_directory / "gsm8k" / "example_model_solutions.jsonl.gz"
    correct_counts = {
        "6b_finetuning": 219,
        "6b_verification": 400,
        "175b_finetuning": 348,
        "175b_verification": 574,
    }
    suite = {
        "name": "gsm8k",
        "cases": {"file": str(path), "fields": {"input": "question", "expected": "ground_truth"}},
        "targets": {model: {"recorded": f"{model}.solution"} for model in correct_counts},
        "scorers": {"correct": "number"},
    }
    cli.write_file("suite.yaml", suite)

    def collect_artifacts(store, *transport_options):
        options = (
            "--json",
            "--store",
            store,
            "--baseline",
            f"{store}/b.json",
            "--update",
            *transport_options,
        )
        report = cli("run", "suite.yaml", *FIXED_RUN_ARGUMENTS, *options)
        paths = sorted((cli.directory / store).glob("b.*.json"))
        baselines = [path.read_bytes() for path in paths]
        return report.stdout, cli("export", "r1", "--store", store).stdout, baselines

    local_artifacts = collect_artifacts("local")
    assert local_artifacts == collect_artifacts("one", "--workers", 1)
    assert local_artifacts == collect_artifacts("four", "--workers", 4)
    assert len(local_artifacts[2]) == 4
    with gzip.open(path, "rt") as file:
        rows = list(map(json.loads, file))
    for model, correct_count in correct_counts.items():
        observations = cli("export", "r1", "--store", "four", "--target", model).json_lines
        scores = [observation["score"] for observation in observations]
        assert (scores, sum(scores)) == ([row[model]["is_correct"] for row in rows], correct_count)


def test_invalid_case_line_is_reported_before_execution(cli):
    cli.write_file("app.py", "def touch(input):\n    open('ran', 'w')\n")
    cli.write_file("cases.jsonl", '{"input": 1}\n\n{"input": \n')
    write_suite(cli, cases="cases.jsonl", target="app:touch")
    for command in "validate", "run":
        assert "cases.jsonl: line[3]" in cli(command, "suite.yaml", exit_code=2).stderr
    assert not (cli.directory / "ran").exists()


def test_internal_error_exits_with_5(cli):
    source = """
        import evals_orchestrator.pipeline.api as api
        api._start_run = None
        f = len
        g = lambda input: input
    """
    cli.write_file("app.py", source)
    write_suite(cli, cases=[{"input": 1}], target="app:g")
    process = cli.start("run", "suite.yaml")
    assert process.process.wait() == 5
    assert "internal error in evalfleet" in process.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["--workers", 0],
        ["--limit", 0],
        ["--at", "today"],
        ["--run-id", "latest"],
        ["--out", "."],
    ],
)
def test_invalid_options_exit_with_2_and_store_nothing(cli, arguments):
    write_greeting_suite(cli)
    cli("run", "suite.yaml", "--no-baseline", *arguments, exit_code=2)
    assert not list(cli.directory.rglob("*.sqlite"))


def test_terminal_progress_shows_rate_and_remaining_time(cli):
    source = "import time\n\ndef slow(input):\n    time.sleep(0.1)\n    return ''\n"
    cli.write_file("app.py", source)
    cases = [{"input": index, "expected": ""} for index in range(25)]
    write_suite(cli, cases=cases, target="app:slow", concurrency=1)
    master_fd, terminal_fd = pty.openpty()
    env = cli.env | {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(
        [*EVALFLEET_COMMAND, "run", "suite.yaml"],
        cwd=cli.directory,
        stderr=terminal_fd,
        env=env,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    output = os.read(master_fd, 4000).decode(errors="replace")
    for descriptor in master_fd, terminal_fd:
        os.close(descriptor)
    assert all(text in output for text in ("of 50 jobs", "a second", "left"))


def test_run_does_not_import_modules_of_other_commands(cli):
    write_suite(cli, cases=[{"input": 1, "expected": "a", "output": "a"}])
    import_log = cli("run", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "evals_orchestrator.pipeline" in import_log
    for package in "campaigns", "operations", "scaffolding", "web":
        assert f"evals_orchestrator.{package}" not in import_log
