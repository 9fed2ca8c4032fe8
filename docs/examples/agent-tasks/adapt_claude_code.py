"""Runs Claude Code, and turns its stream-json events into the lines that evalfleet reads.

Usage: python3 adapt_claude_code.py claude -p PROMPT --output-format stream-json --verbose
"""

import json
import subprocess
import sys

USAGE = {
    "input": "input_tokens",
    "output": "output_tokens",
    "cache_read": "cache_read_input_tokens",
    "cache_write": "cache_creation_input_tokens",
}


def report(tag, **facts):
    print(json.dumps({"evalfleet": tag, **facts}), flush=True)


def read_block(block, calls):
    if block["type"] == "text":
        # Quoted, so that the model cannot write a line that is parsed as a record.
        print(*(f"> {line}" for line in block["text"].splitlines()), sep="\n", flush=True)
    elif block["type"] == "tool_use":
        calls[block["id"]] = {"name": block["name"], "path": block["input"].get("file_path")}
    elif block["type"] == "tool_result" and block.get("is_error"):
        calls[block["tool_use_id"]]["status"] = "failed"


def read_result(event, calls):
    for denial in event.get("permission_denials", []):
        calls.setdefault(denial["tool_use_id"], {"name": denial["tool_name"]})["status"] = "blocked"
    for call in calls.values():
        report("tool", **call)
    report("usage", **{key: event["usage"].get(source) for key, source in USAGE.items()})
    # The agent works this out from a price list. It is not a bill.
    report("usage", source="estimated", cost=event.get("total_cost_usd"))
    report("receipt", status=event["subtype"], turns=event["num_turns"], tool_calls=len(calls))


calls = {}
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as agent:
    for event in map(json.loads, agent.stdout):
        if event["type"] == "result":
            read_result(event, calls)
        elif event["type"] in ("assistant", "user"):
            if (model := event["message"].get("model")) and model != "<synthetic>":
                report("usage", model=model)
            content = event["message"]["content"]
            for block in content if isinstance(content, list) else []:
                read_block(block, calls)
sys.exit(agent.returncode)
