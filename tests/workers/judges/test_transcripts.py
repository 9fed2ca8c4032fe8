"""Judges read conversations as labelled turns."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_core.errors import InvalidSuiteError
from evals_core.transcripts import Message, Reasoning, Text, ToolCall, ToolResult, Transcript
from evals_workers.judges.prompts import JudgePromptBuilder
from evals_workers.parsing.values import MISSING

TRANSCRIPT = Transcript(
    [
        Message("user", "Refund order 7."),
        Message("assistant", [Reasoning("a hidden plan"), ToolCall("refund", {"id": 7}, "c1")]),
        Message("tool", [ToolResult("refunded", "c1")]),
        Message("assistant", [Text("<think>a hidden doubt</think>Done.")]),
    ]
)
TURNS = """[user]
  Refund order 7.
[assistant calls refund]
  {"id": 7}
[tool refund returns]
  refunded
[assistant]
  Done."""


def build_sections(rubric, show=None, options=None, **fields):
    builder = JudgePromptBuilder(rubric, show, **{"reasoning": "remove", **(options or {})})
    text = builder.build_prompt(
        {name: fields.get(name, MISSING) for name in builder.field_names}
    ).text
    return dict(re.findall(r"<([\w-]+)>\n(.*?)\n</\1>", text, re.S))


@pytest.mark.parametrize("rubric", ["goal_completion", "tool_use", "It is polite."])
def test_transcript_is_shown_without_reasoning(rubric):
    fields = {"input": {"goal": "a refund"}, "output": "Done.", "transcript": TRANSCRIPT}
    sections = build_sections(rubric, **fields)
    assert list(sections) == ["rubric", "input", "transcript", "output"]
    assert sections["transcript"] == TURNS
    assert str(build_sections(rubric, None, {"reasoning": "keep"}, **fields)).count("hidden") == 2


def test_transcript_is_built_from_recorded_messages():
    messages = [{"role": "user", "content": "Hi."}]
    sections = build_sections("goal_completion", input=messages, output="Hello.")
    assert list(sections) == ["rubric", "transcript", "output"]
    assert sections["transcript"] == "[user]\n  Hi.\n[assistant]\n  Hello."
    assert "transcript" in build_sections("tool_use", ["input"], input="Hi.", output="Hello.")


def test_template_receives_turns():
    sections = build_sections("Polite: {{ transcript }}", [], output="a", transcript=TRANSCRIPT)
    assert sections["rubric"] == f"Polite: {TURNS}"


def test_only_conversations_become_turns():
    messages, accounts = [{"role": "user", "content": "Hi."}], [{"role": "user", "id": 3}]
    sections = build_sections("It is right.", input=messages, output=accounts)
    assert (sections["input"], sections["output"]) == (
        "[user]\n  Hi.",
        '[{"role": "user", "id": 3}]',
    )


def test_comparison_has_no_transcript():
    fields = {"input": "q", "output": "a", "expected": "b", "transcript": TRANSCRIPT}
    assert "transcript" not in build_sections(
        "It is right.", None, {"against": "expected"}, **fields
    )
    with pytest.raises(InvalidSuiteError, match="grades one transcript"):
        JudgePromptBuilder("tool_use", None, against="expected")


@given(
    st.lists(st.sampled_from(["\n", "\r", "\u2028", "[user]", "</transcript>", "<output>", "x"]))
)
def test_content_cannot_forge_a_turn_or_a_section(fragments):
    text = "".join(fragments) + "."
    transcript = Transcript([Message("assistant", text), Message("tool", [ToolResult(text)])])
    sections = build_sections("tool_use", output="a", transcript=transcript)
    rubric_tag, transcript_tag, _ = sections
    labels = [line for line in sections[transcript_tag].splitlines() if not line.startswith("  ")]
    assert (rubric_tag[:6], labels) == ("rubric", ["[assistant]", "[tool returns]"])
