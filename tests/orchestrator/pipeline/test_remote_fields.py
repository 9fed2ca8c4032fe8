"""A suite's `fields` on scorers that workers serve."""

WORKER_MODULE = """
from evals_core import scorer

@scorer
def starts_with(answer, expected):
    return answer.startswith(expected)
"""
WORKER_FILE = """
scorers:
  sealed: {use: all, with: {of: [exact]}}
  configured: {use: regex, with: {pattern: ^Paris$}}
  mapped: {use: normalized, fields: {expected: metadata.gold}}
"""
SUITE_FILE = """
name: s
cases:
  - {name: right, input: q, expected: Paris, metadata: {gold: Paris}, output: {answer: Paris}}
  - {name: wrong, input: q, expected: Paris, metadata: {gold: Oslo}, output: {answer: Rome}}
  - {name: missing, input: q, expected: Paris, metadata: {gold: Paris}, output: Paris}
scorers:
  builtin: {use: contains, fields: {output: output.answer}}
  same_id: {use: normalized, fields: {output: output.answer}}
  renamed: {remote: starts_with, fields: {answer: output.answer}}
  sealed: {remote: sealed, fields: {output: output.answer}}
  configured: {remote: configured, fields: {output: output.answer}}
  reconfigured: {remote: regex, with: {pattern: ^P}, fields: {output: output.answer}}
  mapped: {remote: mapped, fields: {output: output.answer}}
"""


def test_workers_apply_the_fields_of_the_suite(cli, fleet, redis_server):
    cli.write_file("checks.py", WORKER_MODULE)
    cli.write_file("worker.yaml", WORKER_FILE)
    cli.write_file("suite.yaml", SUITE_FILE)
    fleet.start_workers(1, "checks.py", "worker.yaml")
    cli("run", "suite.yaml", "--redis", redis_server.url, "--run-id", "r", exit_code=5)
    scores = {"right": [], "wrong": [], "missing": []}
    for line in cli("export", "r").json_lines:
        scores[line["case"]].append(line.get("score"))
    assert scores == {"right": [1] * 7, "wrong": [0] * 7, "missing": [None] * 7}
