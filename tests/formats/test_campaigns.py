"""Campaign command output, the history file and webhook bodies."""

import pytest

from tests.formats.golden_files import assert_matches_golden, read_schema, read_tables
from tests.support.model_server import MockModelServer, RawResponse

CAMPAIGN = {
    "name": "nightly",
    "suites": ["suite.yaml"],
    "retention": {"nights": 30},
    "webhooks": [{"url_env": "JSON_WEBHOOK"}, {"url_env": "SLACK_WEBHOOK", "format": "slack"}],
}
SUITE = {
    "name": "demo",
    "cases": "cases.jsonl",
    "targets": {"old": {"recorded": "old"}, "new": {"recorded": "new"}},
    "scorers": {"correct": "exact"},
}
VOLATILE_KEYS = ["at", "made"]


@pytest.fixture(scope="module", autouse=True)
def campaign_results(module_cli):
    """The report and webhook bodies after a passed, a missed and a failed campaign run."""
    module_cli.write_file("nightly.yaml", CAMPAIGN)
    module_cli.write_file("suite.yaml", SUITE)
    with MockModelServer(lambda request: RawResponse(200)) as server:
        url = f"{server.url}/messages"
        environment = {"JSON_WEBHOOK": url, "SLACK_WEBHOOK": f"{url}?slack"}
        for slot, outputs, exit_code in ("2026-01-01", "yyy", 0), ("2026-01-03", "yyn", 1):
            cases = [
                {"name": name, "input": name, "expected": "y", "old": "y", "new": output}
                for name, output in zip("abc", outputs, strict=True)
            ]
            module_cli.write_file("cases.jsonl", cases)
            command = "campaign", "run", "nightly.yaml", "--slot", slot, "--processes", 1, "--json"
            report = module_cli(*command, env=environment, exit_code=exit_code).json
    return {"report": report, "webhooks": [request.body for request in server.requests]}


def test_campaign_run_json_matches_golden(campaign_results):
    assert_matches_golden("campaign_run", campaign_results["report"], VOLATILE_KEYS)


def test_webhook_bodies_match_golden(campaign_results):
    bodies = sorted(campaign_results["webhooks"], key=lambda body: body.get("event", ""))
    assert_matches_golden("webhooks", bodies, VOLATILE_KEYS)


def test_campaign_history_matches_golden(module_cli, project_directory):
    history = module_cli("campaign", "history", "--json").json
    assert_matches_golden("campaign_history", history, VOLATILE_KEYS)
    path = project_directory / ".evalfleet/campaigns/nightly.sqlite"
    assert_matches_golden("history_file_schema", read_schema(path))
    assert_matches_golden("history_file", read_tables(path), VOLATILE_KEYS)
    module_cli("campaign", "accept", "--target", "new", "--note", "fixture note")
    campaign_run = module_cli("campaign", "history", "--slot", "2026-01-03", "--json").json
    accepted_rows = [row for row in read_tables(path)["targets"] if row["data"]["accepted"]]
    accepted = {"json": campaign_run["targets"], "stored": accepted_rows}
    assert_matches_golden("campaign_accepted", accepted, VOLATILE_KEYS)
