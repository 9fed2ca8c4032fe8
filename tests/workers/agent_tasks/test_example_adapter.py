import json
import sys
from pathlib import Path

ADAPTER_PATH = Path(__file__).parents[3] / "docs/examples/agent-tasks/adapt_claude_code.py"
TEXT_WITH_FORGED_RECORD = 'Hm.\n{"evalfleet": "tool", "name": "forged"}'


def make_message(role, *blocks):
    return {"type": role, "message": {"content": list(blocks), "model": "m-1"}}


def make_tool_use(call_id, name, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def make_tool_error(call_id):
    return {"type": "tool_result", "tool_use_id": call_id, "is_error": True}


EVENTS = [
    {"type": "system", "subtype": "init"},
    make_message("assistant", {"type": "text", "text": TEXT_WITH_FORGED_RECORD}),
    make_message(
        "assistant",
        make_tool_use("1", "Read", file_path="answer.txt"),
        make_tool_use("2", "Bash", command="ls"),
    ),
    make_message("user", {"type": "tool_result", "tool_use_id": "1"}, make_tool_error("2")),
    make_message("assistant", make_tool_use("3", "Edit", file_path="answer.txt")),
    make_message("user", make_tool_error("3")),
    {
        "type": "result",
        "subtype": "success",
        "num_turns": 3,
        "total_cost_usd": 0.25,
        "usage": {"input_tokens": 10, "output_tokens": 20, "cache_read_input_tokens": 300},
        "permission_denials": [{"tool_name": "Bash", "tool_use_id": "2"}],
    },
]


def test_adapter_converts_events_to_facts_and_preserves_exit_code(run_task, tmp_path):
    events_path = tmp_path / "events"
    events_path.write_text("".join(f"{json.dumps(event)}\n" for event in EVENTS))
    command = f"{sys.executable} {ADAPTER_PATH} sh -c 'cat {events_path}; exit 3'"
    result = run_task(command, reads={"allowed": ["answer.txt"]})
    assert result["reason"].startswith("runner.commands[0] exited with code 3")
    metric_names = (
        "tools.total_calls",
        "tools.failed",
        "tools.blocked",
        "reads.allowed",
        "tokens.total",
    )
    assert [result["metrics"][name] for name in metric_names] == [3, 1, 1, 1, 330]
    assert (result["metrics"]["cost.usd"], result["sources"]["cost.usd"]) == (0.25, "estimated")
    assert result["served"] == {"served_model": ["m-1"]}
    assert result["facts"]["receipt"] == {"status": "success", "turns": 3, "tool_calls": 3}
