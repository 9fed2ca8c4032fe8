"""Requests to models, programs and services, model usage, and the response cache."""

import json

from tests.formats.golden_files import assert_matches_golden, read_tables
from tests.support.model_server import MockModelServer, RawResponse
from tests.support.processes import FIXED_RUN_ARGUMENTS

CASE = {"name": "a", "input": "2+2?", "expected": "4", "metadata": {"topic": "x"}}
REPLY = {"output": "4", "stepKey": "step", "latencyMs": 5, "score": 1, "reason": "fixture reason"}
RUN_COMMAND = "run", *FIXED_RUN_ARGUMENTS, "--processes", 1


def answer_model_request(request):
    if request.prompt == CASE["input"]:
        return "fixture answer"
    is_pairwise = "winner" in json.dumps(request.body)
    verdict = {"winner": "A"} if is_pairwise else {"score": 1}
    return json.dumps({"reason": "fixture reason"} | verdict)


def test_command_and_http_requests_match_golden(cli, tmp_path):
    cli.write_file("program.sh", f"head -n 1 >> requests.jsonl; echo '{json.dumps(REPLY)}'")
    options_by_builtin = {"command": {"run": "sh program.sh"}, "http": {"url_env": "URL"}}
    with MockModelServer(lambda request: RawResponse(200, REPLY)) as server:
        for name, options in options_by_builtin.items():
            entry = {"use": name, "with": options | {"config": {"k": "v"}}}
            scorers = {"external": entry | {"context": "context"}}
            suite = {"name": "s", "cases": [CASE], "target": entry, "scorers": scorers}
            cli.write_file("suite.yaml", suite)
            cli("run", "--processes", 1, env={"URL": f"{server.url}/messages"})
    lines = (tmp_path / "requests.jsonl").read_text().splitlines()
    requests = {
        "command": list(map(json.loads, lines)),
        "http": [request.body for request in server.requests],
    }
    assert_matches_golden("external_requests", requests)


def test_model_requests_usage_and_cache_match_golden(cli, tmp_path):
    model = {"model": "m", "temperature": 0.5, "max_tokens": 99}
    judge = {"use": "judge", "with": model | {"provider": "judge", "rubric": "correctness"}}
    with MockModelServer(answer_model_request) as server:
        provider = server.build_provider_config(price={"input": 1, "output": 2})
        suite = {
            "name": "models",
            "cases": [CASE],
            "cache": True,
            "max_cost_usd": 5,
            "providers": {"chat": provider, "judge": provider | {"api": "anthropic"}},
            "target": {"use": "chat", "with": model | {"provider": "chat"}},
            "scorers": {"judge": judge},
        }
        cli.write_file("suite.yaml", suite)
        report = cli(*RUN_COMMAND, "--json").json
    volatile_keys = ["latencyMs", "latency_ms"]
    assert_matches_golden("model_requests", [request.body for request in server.requests])
    assert_matches_golden("model_report", report, volatile_keys)
    assert_matches_golden("model_runs", cli("runs", "--json").json["runs"][0]["usage"])
    tables = read_tables(tmp_path / ".evalfleet/runs/r1.sqlite", "notes", "results")
    assert_matches_golden("model_run_file", tables, volatile_keys)

    entries = [json.loads(path.read_text()) for path in tmp_path.glob(".evalfleet/cache/*/*")]
    (entry,) = (entry for entry in entries if entry["text"] == "fixture answer")
    assert_matches_golden("cache_entry", entry, volatile_keys)


def test_judge_metadata_and_position_bias_match_golden(cli):
    judge = {"provider": "main", "model": "m"}
    scorers = {
        "judge": {
            "use": "judge",
            "with": judge | {"rubric": "relevance", "grades": {"a": 1, "b": 0}},
        },
        "pairwise": {"use": "pairwise", "with": judge},
        "panel": {"use": "panel", "with": {"judges": [judge, judge], "rubric": "correctness"}},
    }
    case = CASE | {"output": "four", "metadata": {"label": True}}
    with MockModelServer(answer_model_request) as server:
        providers = {"main": server.build_provider_config()}
        suite = {"name": "judges", "cases": [case], "providers": providers, "scorers": scorers}
        cli.write_file("suite.yaml", suite)
        cli(*RUN_COMMAND)
    assert_matches_golden("judge_export", cli("export", "r1").json_lines, ["latencyMs"])
    calibration = cli("calibrate", "r1", "--scorer", "pairwise", "--json")
    assert_matches_golden("calibrate_pairwise", calibration.json)
