"""The parsers of the JSON lines that runners and graders print."""

import json
import math

from hypothesis import given
from hypothesis import strategies as st

from evals_workers.agent_tasks.output_parsers import (
    GraderOutputParser,
    RunnerOutputParser,
    TaskNotes,
    build_transcript_facts,
)
from evals_workers.agent_tasks.results import compute_usage_metrics


def parse_lines(parser, *lines):
    for tag, fields in lines:
        parser.parse_line(json.dumps({"evalfleet": tag, **fields}).encode())
    return parser


def parse_runner_lines(*lines):
    return parse_lines(RunnerOutputParser(TaskNotes()), *lines)


def test_usage_total_excludes_reasoning_and_invalid_values():
    parser = parse_runner_lines(
        ("usage", {"input": 10, "output": 5, "cache_read": 2, "reasoning": 4, "cost": 0.1}),
        ("usage", {"input": 1, "total": 100, "cost_usd": 0.2, "failed": True}),
        ("usage", {"input": -1, "output": math.nan, "total": True, "cost": "9"}),
    )
    assert compute_usage_metrics(parser.usage_by_source)[0] == {
        "tokens.measured": True,
        "tokens.input": 11,
        "tokens.output": 5,
        "tokens.cache_read": 2,
        "tokens.reasoning": 4,
        "tokens.total": 117,
        "cost.usd": 0.3,
    }


def test_usage_sources_are_not_merged():
    parser = parse_runner_lines(
        ("usage", {"input": 1}), ("usage", {"input": 5, "cost": 1, "source": "estimated"})
    )
    assert compute_usage_metrics(parser.usage_by_source) == (
        {"tokens.measured": True, "cost.usd": 1},
        {"cost.usd": "estimated"},
    )
    assert [counts["total"] for counts in parser.usage_by_source.values()] == [1, 5]


def test_grader_metrics_are_validated_and_last_value_wins():
    valid = {"custom.a-b": 1, "completion.reported": True, "custom.digest.x": "a" * 64}
    invalid = {"result.pass": True, "custom.s": "x", "custom.n": math.inf, "custom.digest.y": 1}
    invalid |= {"custom.a b": 1, "custom." + "x" * 122: 1, "custom.z\n": 1}
    parser = parse_lines(
        GraderOutputParser(TaskNotes()),
        ("metrics", valid | invalid),
        ("metrics", {"metrics": {"custom.a-b": 2}}),
    )
    assert parser.metrics == valid | {"custom.a-b": 2}


def test_tool_facts_count_calls_by_name_and_status():
    calls = [
        ("edit", "ok"),
        ("net", "blocked"),
        ("net", "denied"),
        ("run", "error"),
        ("edit", "ok"),
    ]
    parser = parse_runner_lines(
        *(("tool", {"name": name, "status": status}) for name, status in calls)
    )
    assert parser.build_tool_facts(["tools.calls.never"]) == {
        "tools.total_calls": 5,
        "tools.failed": 1,
        "tools.blocked": 2,
        "tools.calls.edit": 2,
        "tools.calls.net": 2,
        "tools.calls.run": 1,
        "tools.calls.never": 0,
        "tools.recovered": 1,
        "tools.retried_blocked": 1,
        "tools.first": "edit",
        "tools.last": "edit",
    }
    assert parse_runner_lines().build_tool_facts([]) is None
    assert parse_runner_lines(("receipt", {"tool_calls": 0})).tool_metrics["tools.total_calls"] == 0


def test_conflicting_receipt_facts_are_dropped():
    parser = parse_runner_lines(
        *(("receipt", {"done": value, "a": {"b": 1}}) for value in (True, 1, True))
    )
    assert parser.receipt == {"a.b": 1}


def test_text_absent_from_truncated_transcript_is_unknown():
    fact_keys = ["contains:yes", "contains:no"]
    assert build_transcript_facts("yes", True, 0, fact_keys)["contains:no"] is False
    assert set(build_transcript_facts("yes", False, 0, fact_keys)) & set(fact_keys) == {
        "contains:yes"
    }


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.text(max_size=3), children, max_size=2)
    ),
    max_leaves=4,
)
FIELD_NAMES = st.sampled_from(
    ["input", "total", "cost", "source", "name", "status", "reads", "metrics", "x"]
)
TAGS = st.sampled_from(["usage", "tool", "receipt", "metrics"]) | JSON_VALUES


@given(st.lists(st.tuples(TAGS, st.dictionaries(FIELD_NAMES, JSON_VALUES, max_size=3)), max_size=4))
def test_parsers_accept_arbitrary_lines_and_stay_finite(lines):
    parser = parse_lines(RunnerOutputParser(TaskNotes(), lambda path: "other"), *lines)
    parsed_values = [
        parser.usage_by_source,
        parser.receipt,
        parser.build_tool_facts([]),
        parse_lines(GraderOutputParser(TaskNotes()), *lines).metrics,
    ]
    assert json.loads(json.dumps(parsed_values, allow_nan=False)) == parsed_values


def test_served_settings_are_distinct_bounded_and_validated():
    notes = TaskNotes()
    parser = RunnerOutputParser(notes)
    for index in [0, *range(40)]:
        record = {"evalfleet": "usage", "model": "m", "system_fingerprint": f"fp_{index:02}"}
        parser.parse_line(json.dumps(record).encode())
    parser.parse_line(b'{"evalfleet": "usage", "model": 7, "fingerprint": null}')
    fingerprints = [f"fp_{index:02}" for index in range(16)]
    assert parser.served_settings == {"served_model": ["m"], "server_fingerprint": fingerprints}
    assert notes == ["Ignored an invalid model in a usage line."]
