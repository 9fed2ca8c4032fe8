"""Combinations of command-line options, and the messages for common usage errors."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from evals_orchestrator.cli import main
from tests.support.commands import invoke_cli

pytestmark = pytest.mark.usefixtures("working_directory")

CASES = [{"name": "peru", "input": "Peru", "expected": "Lima", "small": "Cusco", "large": "Lima"}]
TARGETS = {name: {"recorded": name} for name in ("small", "large")}


def run_command(command_line, exit_code=0):
    return invoke_cli(*shlex.split(command_line), exit_code=exit_code)


def write_suite(**keys):
    suite = {"name": "capitals", "cases": CASES, "scorers": {"right": "exact"}, **keys}
    Path("s.yaml").write_text(yaml.safe_dump(suite))


def write_judged_suite(model_server, **keys):
    judge = {"use": "judge", "with": {"provider": "main", "model": "m", "rubric": "It is right."}}
    provider = model_server.build_provider_config(concurrency=1, price={"input": 1, "output": 1})
    keys |= {"scorers": {"good": judge}, "providers": {"main": provider}}
    write_suite(target=TARGETS["large"], **keys)


def test_suggested_resume_after_budget_stop_repeats_no_trial(model_server):
    write_judged_suite(model_server, trials=6, cache=True, baseline="b.json")
    options = "--update --run-id a --max-cost-usd 0.0003 --processes 1 --no-cache"
    result = run_command(f"run s.yaml {options}", exit_code=5)
    suggested_command = result.stderr.split("Finish it with: evalfleet ")[1]
    assert suggested_command == "resume a --processes 1 --max-cost-usd MORE --no-cache\n"
    assert not Path("b.json").exists()
    run_command(suggested_command.replace("MORE", "1"))
    records = json.loads(Path("b.json").read_text())["records"]
    assert len(model_server.requests) == len(records) == 6


def test_validate_estimates_cost_without_baseline(model_server):
    write_judged_suite(model_server, baseline="b.json")
    result = run_command("validate s.yaml", exit_code=2)
    assert "1 model call" in result.stdout
    assert "b.json: there is no such baseline. Record it with run --update." in result.stderr


def test_out_never_overwrites_baseline_or_suite():
    write_suite(target=TARGETS["large"], baseline="b.json")
    assert "is a baseline" in run_command("run s.yaml --update --out b.json", exit_code=2).stderr
    texts_by_file = {name: Path(name).read_text() for name in ("b.json", "s.yaml")}
    assert json.loads(texts_by_file["b.json"])["records"]
    for name, text in texts_by_file.items():
        for command_line in "run s.yaml", "report", "export":
            run_command(f"{command_line} --out {name}", exit_code=2)
        assert Path(name).read_text() == text
    run_command("report --out r.json")
    run_command("report --out r.json")


def test_variant_baseline_file_is_accepted_by_full_name():
    write_suite(targets=TARGETS)
    run_command("run s.yaml --update --baseline b.json")
    run_command("run s.yaml --target large --baseline b.large.json")
    run_command("baseline -o b.large.json")
    assert sorted(map(str, Path().glob("*.json"))) == ["b.large.json", "b.small.json"]


def test_baseline_target_selects_variant_and_keeps_json_keys():
    write_suite(targets=TARGETS)
    run_command("run s.yaml --run-id both")
    result = run_command("run s.yaml --baseline both --baseline-target large --json", exit_code=1)
    report = json.loads(result.stdout)
    regressions = [(change["variant"], change["case"]) for change in report["regressions"]]
    assert regressions == [("small", "peru")]
    means = {scorer["variant"]: scorer["mean"] for scorer in report["scorers"]}
    assert means == {"small": 0, "large": 1}
    list_keys = "nondeterminism", "missing", "inconclusive", "failedCases"
    assert [report[key] for key in list_keys] == [[]] * 4
    assert {variant["baselineVariant"] for variant in report["variants"]} == {"large"}
    assert "needs a run" in run_command("run s.yaml --baseline-target large", exit_code=2).stderr


def test_option_before_command_error_shows_correct_order():
    assert "evalfleet COMMAND --store" in run_command("--store x runs", exit_code=2).stderr


@pytest.mark.parametrize(
    ("name", "text", "hint"),
    [
        ("answers.CSV", "input,output\n1,2\n", "evalfleet init --from"),
        ("answers.jsonl.gz", "", "evalfleet init --from"),
        ("nightly.yaml", "name: n\nsuites: [s.yaml]\n", "evalfleet campaign run"),
        ("judges.yaml", "scorers: {right: exact}\n", "evalfleet worker"),
    ],
)
def test_wrong_file_kind_error_suggests_command(name, text, hint):
    Path(name).write_text(text)
    for command_name in "run", "validate":
        (line,) = run_command(f"{command_name} {name}", exit_code=2).stderr.splitlines()
        assert line.startswith(f"error: {name}: ")
        assert hint in line


def test_missing_or_malformed_redis_url_error_has_hint():
    write_suite(target=TARGETS["large"])
    assert "EVALFLEET_REDIS_URL" in run_command("worker s.yaml", exit_code=2).stderr
    assert "user:password@" in run_command("run s.yaml --redis localhost:6379", exit_code=2).stderr


def test_scorers_run_with_default_thread_switch_interval(cli):
    cli.write_file("probe.py", "import sys\ndef interval(output): return sys.getswitchinterval()\n")
    write_suite(target=TARGETS["large"], scorers={"interval": "probe:interval"})
    assert cli("run", "s.yaml", "--json").json["scorers"][0]["mean"] == pytest.approx(0.005)


def test_windows_is_refused_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(SystemExit, match="2"):
        main()
    [line] = capsys.readouterr().err.splitlines()
    assert "Run it in WSL" in line
