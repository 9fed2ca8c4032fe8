"""Shell commands and rules for scripted agents, and accessors for their task results."""

import json
import shlex

from evals_core.reports import build_report_data

FIX_COMMAND = "echo right > answer.txt"


def make_report_command(tag, **fields):
    return f"printf '%s\\n' {shlex.quote(json.dumps({'evalfleet': tag, **fields}))}"


def make_behavior_rule(source, key, op, value, category="tool_choice"):
    fact = {"source": source, "key": key, "op": op, "value": value}
    return {"id": key, "category": category, "fact": fact}


def get_task_results(run, variant=None):
    return build_report_data(run.report(variant))["tasks"]["results"]


def get_failure_classes(run, variant=None):
    return [result["failureClass"] for result in get_task_results(run, variant)]
