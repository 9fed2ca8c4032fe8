"""Transcripts in runs: from targets and case files, through the store, to scorers and views."""

import json

import pytest

from evals_core import Case, Execution, Suite, scorer
from evals_core.transcripts import (
    Message,
    ToolCall,
    ToolResult,
    Transcript,
    read_transcript,
    write_messages,
)
from evals_orchestrator import run
from evals_workers.builtins.basics import score_exact
from evals_workers.builtins.composite import score_all
from evals_workers.builtins.tool_use import score_tool_calls
from tests.support.commands import invoke_cli

TRANSCRIPT = Transcript(
    [
        Message("user", "Weather?"),
        Message("assistant", [ToolCall("get_weather", {"city": "Oslo"}, "c1")]),
        Message("tool", [ToolResult("sunny", "c1")]),
        Message("assistant", "Sunny."),
    ]
)
MESSAGES = write_messages(TRANSCRIPT, "anthropic")


@scorer
def has_whole_transcript(transcript):
    return transcript == TRANSCRIPT


@pytest.mark.parametrize(
    "return_value", [TRANSCRIPT, Execution(TRANSCRIPT), Execution("Sunny.", transcript=MESSAGES)]
)
def test_target_returns_transcript(return_value):
    scorers = [has_whole_transcript, score_tool_calls, score_all.using(of=["tool_calls"])]
    suite = Suite("s", [Case("a", "q", ["get_weather"])], scorers, target=lambda _: return_value)
    (result,) = run(suite).cases()
    assert (result.execution.output, result.execution.transcript) == ("Sunny.", TRANSCRIPT)
    assert [observation.score for observation in result.observations] == [1, 1, 1]


def test_malformed_transcript_fails_case():
    execution = Execution("a", transcript=[{"role": "narrator"}])
    suite = Suite("s", [Case("a", "q", "a")], [score_exact], target=lambda _: execution)
    (result,) = run(suite).cases()
    assert "transcript.messages[0]: the role 'narrator'" in result.error.message


def test_transcript_is_built_for_output_without_one():
    cases = [
        Case("whole", "q", output=MESSAGES),
        Case("reply", MESSAGES[:-1], output="Sunny."),
        Case("plain", "q", output="Sunny."),
        Case("malformed", "q", output=[{"role": "narrator"}]),
    ]
    observations = run(Suite("s", cases, [has_whole_transcript])).observations()
    assert [observation.score for observation in observations] == [1, 1, 0, None]


def test_batch_scorer_reads_transcript_at_path():
    @scorer(batch=8, fields={"transcript": "metadata.log"})
    def has_tool_call(transcript):
        return [bool(item.tool_calls) for item in transcript]

    logs = json.dumps(MESSAGES), MESSAGES[:1], None
    cases = [Case(str(i), "q", output="a", metadata={"log": log}) for i, log in enumerate(logs)]
    observations = run(Suite("s", cases, [has_tool_call])).observations()
    assert [observation.score for observation in observations] == [1, 0, None]


def test_recorded_transcripts_work_as_returned_ones(working_directory):
    other_messages = [*MESSAGES[:1], MESSAGES[-1]]
    rows = [
        {"name": "a", "input": "q", "expected": ["get_weather"], "output": MESSAGES},
        {"name": "b", "input": "q", "expected": ["get_weather"], "output": other_messages},
    ]
    scorers = {"called": "tool_calls", "last": {"use": "regex", "with": {"pattern": "^Sunny.$"}}}
    suite = {"name": "s", "cases": {"inline": rows, "transcripts": True}, "scorers": scorers}
    (working_directory / "suite.yaml").write_text(json.dumps(suite))
    invoke_cli("run")
    lines = invoke_cli("export", "latest", "--with-outputs").stdout.splitlines()
    exported = list(map(json.loads, lines))
    assert [row["score"] for row in exported] == [1, 1, 0, 1]
    assert exported[0]["stepKey"] != exported[2]["stepKey"]
    assert read_transcript(exported[0]["transcript"]) == TRANSCRIPT
    assert "[assistant calls get_weather]" in invoke_cli("show", "latest", "a").stdout
    invoke_cli("verify", "latest")
    rows[1]["output"] = "Sunny."
    (working_directory / "suite.yaml").write_text(json.dumps(suite))
    assert "[1]: its output is not a conversation" in invoke_cli("run", exit_code=2).output


@pytest.mark.parametrize("limit", [None, 2])
def test_case_takes_transcript_as_output(limit):
    cases = [Case("a", "q", output=TRANSCRIPT), Case("b", "q", output={"x": 1})]
    first, second = run(Suite("s", cases, [has_whole_transcript]), limit=limit).cases()
    assert (first.execution.output, first.observations[0].score) == ("Sunny.", 1)
    assert (second.execution.output, second.execution.transcript) == ({"x": 1}, None)
