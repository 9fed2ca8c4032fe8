"""The default gate from end to end: changed code and labels, model noise, and baseline updates."""

import json
import re
import shlex
from pathlib import Path

import pytest

from evals_core import EvalError
from evals_orchestrator import Store, record_baseline
from tests.support.commands import invoke_cli
from tests.support.model_server import MockCompletion

pytestmark = pytest.mark.usefixtures("working_directory")

APP_SOURCE = """
    def answer(input):
        return input.upper()

    def check(output, expected):
        return output == expected
"""
APP_SUITE = {
    "name": "shout",
    "cases": [{"name": word, "input": word, "expected": word.upper()} for word in ("a", "b")],
    "target": {"use": "app:answer"},
    "scorers": {"check": {"use": "app:check"}},
    "baseline": "baseline.json",
}
ASKING_SOURCE = """
    from evals_workers.models import ask

    async def answer(input):
        return (await ask(input, provider="main", model="m")).text

    async def check(output):
        return (await ask(output, provider="main", model="m")).text == "yes"
"""


def make_recorded_suite(outputs, **keys):
    cases = [
        {"name": f"c{index}", "input": index, "expected": "yes", "output": output}
        for index, output in enumerate(outputs)
    ]
    suite = {"name": "votes", "cases": cases, "scorers": {"right": "exact"}}
    return suite | {"baseline": "baseline.json"} | keys


def test_deterministic_target_is_compared_case_by_case(cli):
    cli.write_file("suite.yaml", APP_SUITE)
    cli.write_file("app.py", APP_SOURCE)
    cli("run", "--update")
    cli.write_file("app.py", f"{APP_SOURCE}\n    def unrelated(): pass  # a comment\n")
    cli("run")
    cli.write_file("app.py", APP_SOURCE.replace("input.upper()", "input"))
    assert "2 scores moved after the target's code changed" in cli("run", exit_code=1).stdout
    cli.write_file("suite.yaml", APP_SUITE | {"target": {"use": "app:answer", "version": "2"}})
    assert "2 regressions" in cli("run", exit_code=1).stdout


def test_weakened_scorer_is_undecided_until_accepted(cli):
    cli.write_file("suite.yaml", APP_SUITE)
    cli.write_file("app.py", APP_SOURCE)
    cli("run", "--update")
    weakened = APP_SOURCE.replace("output == expected", "expected in output")
    cli.write_file("app.py", weakened.replace("input.upper()", "input.upper() + '?'"))
    output = cli("run", "--run-id", "weak", exit_code=5).stdout
    assert "a new version, or accept it with evalfleet baseline weak --accept check" in output
    invoke_cli("verify", "weak")
    invoke_cli("baseline", "weak", "--accept", "check")
    invoke_cli("gate", "weak", "--baseline", "baseline.json")


def test_corrected_label_is_no_failure(cli):
    suite = make_recorded_suite(["yes", "yse"])
    cli.write_file("suite.yaml", suite)
    invoke_cli("run", "--update")
    suite["cases"][1]["expected"] = "yse"
    cli.write_file("suite.yaml", suite)
    assert "1 score rose after the label changed" in invoke_cli("run").stdout
    suite["cases"][0]["expected"] = "no"
    cli.write_file("suite.yaml", suite)
    assert "1 regression after the label changed" in invoke_cli("run", exit_code=1).stdout


@pytest.mark.parametrize("caller", ["chat", "target", "scorer"])
def test_model_noise_passes_unless_exact(cli, model_server, caller):
    suite = make_recorded_suite(
        "0123456789", providers={"main": model_server.build_provider_config()}
    )
    if caller == "scorer":
        suite["scorers"] = {"right": {"use": "asking:check"}}
    else:
        chat = {"use": "chat", "with": {"provider": "main", "model": "m"}}
        suite["target"] = chat if caller == "chat" else {"use": "asking:answer"}
        for case in suite["cases"]:
            case["input"] = case.pop("output")
    cli.write_file("asking.py", ASKING_SOURCE)
    cli.write_file("suite.yaml", suite)
    cli.write_file("exact.yaml", {"exact": True})
    model_server.responder = lambda request: "no" if request.prompt == "1" else "yes"
    invoke_cli("run", "--update")
    # Only the run's own use of the cache is left to show that a model is involved.
    baseline = json.loads(Path("baseline.json").read_text())
    Path("baseline.json").write_text(json.dumps(baseline | {"source": {}}))
    model_server.responder = lambda request: "no" if request.prompt == "2" else "yes"
    for _ in range(2):
        assert "is not excluded" in invoke_cli("run", "--cache").stdout
    assert len(model_server.requests) == 20
    invoke_cli("gate", "--thresholds", "exact.yaml", exit_code=1)
    invoke_cli("rescore", "latest", "--cache")
    invoke_cli("verify", "latest")


@pytest.mark.parametrize(
    ("outputs", "keys", "risk"),
    [
        (["no"] * 4, {}, "the run misses a threshold that it meets (overall: the mean is 0, under"),
        (["yes"], {}, "the run lacks 3 of its 4 cases"),
        (["yes"] * 4, {"name": "other"}, "it belongs to the suite 'votes', not 'other'"),
    ],
)
def test_suspicious_update_needs_force(cli, outputs, keys, risk):
    path = Path("baseline.json")
    cli.write_file("suite.yaml", make_recorded_suite(["yes"] * 4, gate={"mean": 0.5}))
    invoke_cli("run", "--update")
    original = path.read_text()
    cli.write_file("suite.yaml", make_recorded_suite(outputs, gate={"mean": 0.5}, **keys))
    message = invoke_cli("run", "--update", "--run-id", "new", exit_code=5).stderr
    assert risk in message
    invoke_cli("baseline", "new", exit_code=5)
    with pytest.raises(EvalError, match="force=True"):
        record_baseline(Store().open("new"), path)
    assert path.read_text() == original
    invoke_cli(*shlex.split(re.search("`evalfleet (.*)`", message)[1]))
    forced = path.read_text()
    path.write_text(original)
    invoke_cli("run", "--update", "--force")
    assert path.read_text() == forced != original


def test_refused_update_of_one_target_keeps_every_baseline(cli):
    def update_baselines(outputs, exit_code):
        cli.write_file("app.py", "def answer(input, *, text): return text")
        targets = {name: {"use": "app:answer", "with": {"text": outputs[name]}} for name in outputs}
        cases = [{"input": 1, "expected": "yes"}]
        cli.write_file(
            "suite.yaml", make_recorded_suite([], cases=cases, targets=targets, gate={"min": 1})
        )
        return invoke_cli("run", "--update", exit_code=exit_code).stderr

    def read_baselines():
        return {path.name: path.read_text() for path in Path().glob("baseline*.json")}

    update_baselines({"big": "no", "small": "yes"}, 0)
    originals = read_baselines()
    message = update_baselines({"big": "yes", "small": "no"}, 5)
    assert read_baselines() == originals
    invoke_cli(*shlex.split(re.search("`evalfleet (.*)`", message)[1]))
    scores = {
        name: json.loads(text)["records"][0]["score"] for name, text in read_baselines().items()
    }
    assert scores == {"baseline.big.json": 1, "baseline.small.json": 0}


def test_judge_on_a_worker_is_tested_for_noise(cli, model_server):
    judge = {"use": "judge", "with": {"provider": "main", "model": "m", "rubric": "correctness"}}
    providers = {"main": model_server.build_provider_config()}
    cli.write_file(
        "suite.yaml", make_recorded_suite("ab", scorers={"right": judge}, providers=providers)
    )
    cli("run", "--update", "--workers", 1)
    (scorer,) = json.loads(Path("baseline.json").read_text())["source"]["scorers"].values()
    assert scorer["model"] is True


def test_report_counts_truncated_replies(cli, model_server):
    model_server.responder = lambda request: MockCompletion(
        "yes", "length" if request.prompt == "long" else None
    )
    cases = [{"input": text, "expected": "yes"} for text in ("long", "short")]
    providers = {"main": model_server.build_provider_config()}
    for options, exit_code in ({}, 5), ({"on_truncation": "score"}, 0):
        target = {"use": "chat", "with": {"provider": "main", "model": "m", **options}}
        cli.write_file(
            "suite.yaml", make_recorded_suite([], cases=cases, target=target, providers=providers)
        )
        output = invoke_cli("run", "--no-baseline", exit_code=exit_code).stdout
        assert "1 reply of the target reached the token limit." in output


def test_update_prints_what_changes(cli):
    cli.write_file("suite.yaml", make_recorded_suite(["yes", "no", "no", "no"], gate={"mean": 0.9}))
    invoke_cli("run", "--update")
    cli.write_file("suite.yaml", make_recorded_suite(["no", "no"], gate={"mean": 0.9}))
    assert invoke_cli("run", "--update").stderr.endswith(
        "Recorded the baseline baseline.json.\n"
        "  cases: 4 -> 2 (0 added, 2 removed, 1 with other scores)\n"
        "  right: mean 0.250 -> 0.000\n"
    )


@pytest.mark.parametrize("broken_code", ["input.upper()", "output == expected"])
def test_command_suggested_after_a_repair_works(cli, broken_code):
    cli.write_file("evals/app.py", APP_SOURCE.replace(broken_code, "1 / 0"))
    cli.write_file("evals/shout.yaml", APP_SUITE | {"baseline": None})
    output = cli("run", "evals/shout.yaml", exit_code=5).stdout
    cli.write_file("evals/app.py", APP_SOURCE)
    cli(*shlex.split(re.search("evalfleet (.*)  # after fixing", output)[1]))


def test_gate_does_not_guess_among_suites(cli):
    cli.write_file("bad.yaml", make_recorded_suite(["no"], name="bad", gate={"mean": 1}))
    cli.write_file("good.yaml", make_recorded_suite(["yes"], name="good"))
    invoke_cli("run", "bad.yaml", "--no-baseline", exit_code=1)
    invoke_cli("run", "good.yaml", "--no-baseline")
    for command in "gate", "baseline":
        assert "--suite" in invoke_cli(command, exit_code=2).stderr
    invoke_cli("gate", "--suite", "bad", exit_code=1)
