import sys

import pytest

from evals_core import Execution, Inconclusive, Score
from evals_core.errors import InvalidSuiteError, StopRun
from evals_workers.external.contract import ExternalResponseError
from evals_workers.registry import resolve_scorer, resolve_target

ECHO_SOURCE = """
import json, os, sys
for line in sys.stdin:
    received = {"request": json.loads(line), "pid": os.getpid(), "env": dict(os.environ)}
    print(json.dumps({"score": 1, "meta": received, "output": received}))
"""


@pytest.fixture
def build_command(tmp_path):
    def build_declaration(source, resolve=resolve_scorer, **options):
        program = tmp_path / "program"
        program.write_text(f"#!{sys.executable} -S\n{source}")
        program.chmod(0o755)
        return resolve("command", {"run": "./program", **options}, tmp_path)

    return build_declaration


def test_case_text_reaches_program_unchanged(build_command):
    text = "$HOME `date` 'é'\n\N{LINE SEPARATOR}\ud83d"
    (result,) = build_command(ECHO_SOURCE, send=["output", "input"], config={"a": 1})(
        [2**70], [text]
    )
    assert result.meta["request"] == {"input": 2**70, "output": text, "config": {"a": 1}}


def test_batch_uses_one_process_and_does_not_change_key(build_command):
    batch_scorer = build_command(ECHO_SOURCE, send=["output"], batch=50)
    results = batch_scorer(["a", "b"])
    assert [result.meta["request"]["output"] for result in results] == ["a", "b"]
    assert results[0].meta["pid"] == results[1].meta["pid"]
    assert (batch_scorer.batch, batch_scorer.key) == (
        50,
        build_command(ECHO_SOURCE, send=["output"]).key,
    )


def test_program_receives_only_declared_variables(build_command, monkeypatch):
    monkeypatch.setenv("SHOWN", "1")
    monkeypatch.setenv("HIDDEN", "1")
    assert {"SHOWN", "HIDDEN"} & set(
        build_command(ECHO_SOURCE, env=["SHOWN"])([1])[0].meta["env"]
    ) == {"SHOWN"}


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("true", Score(True)),
        ('{\n"score": 0.5,\n"reason": "half"\n}', Score(0.5, "half")),
        ('{"score": null, "reason": "unsure"}', Inconclusive("unsure")),
    ],
)
def test_response_is_parsed_to_score_or_inconclusive(build_command, response, expected):
    assert build_command(f"print({response!r})")([1]) == [expected]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pass", "printed 0 lines for 1 request"),
        ("print('loading'); print(1)", "not JSON: 'loading"),
        ("print('{\"value\": 1}')", 'no "score"'),
        ('print(\'{"score": 0, "error": "down"}\')', "contains an error: down"),
        ("print(1); raise SystemExit('broke')", "exited with code 1: broke"),
    ],
)
def test_program_failure_raises_response_error(build_command, source, message):
    with pytest.raises(ExternalResponseError, match=message):
        build_command(source)([1])


def test_response_count_mismatch_raises_response_error(build_command):
    with pytest.raises(ExternalResponseError, match="1 line for 2 requests"):
        build_command("print(1)", batch=2)([1, 2])


@pytest.mark.parametrize("options", [{"run": "./absent"}, {"env": ["NOT_SET_ANYWHERE"]}])
def test_missing_program_or_variable_stops_run(build_command, options):
    with pytest.raises(StopRun):
        build_command(ECHO_SOURCE, **options)([1])


@pytest.mark.parametrize(
    "options",
    [
        {"run": "a | b"},
        {"run": "A=1 b"},
        {"run": "a 'b"},
        {"run": []},
        {"send": ["outptu"]},
        {"env": ["A=1"]},
        {"batch": 0},
    ],
)
def test_invalid_options_are_rejected(build_command, options):
    with pytest.raises(InvalidSuiteError, match=next(iter(options))):
        build_command(ECHO_SOURCE, **options).validate()


def test_target_supports_json_and_text_modes(build_command):
    request = build_command(ECHO_SOURCE, resolve_target)("hi", {}, "greeting", 0).output["request"]
    assert request == {"input": "hi", "metadata": {}, "case": "greeting", "trial": 0}
    explicit_target = build_command(
        """print('{"output": null, "stepKey": "s", "latencyMs": 5}')""", resolve_target
    )
    assert explicit_target("hi") == Execution(None, "s", 5)
    assert build_command("print(input().upper())", resolve_target, text=True)("hi") == "HI"
