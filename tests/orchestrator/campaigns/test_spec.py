import pytest

from evals_orchestrator.campaigns.spec import InvalidCampaignError, load_campaign
from tests.support.campaigns import get_scheduled_time


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shedule": "x"}, 'shedule: unknown key. Did you mean "schedule"'),
        ({"name": "../up"}, "name: '../up' is not a valid file name"),
        ({"schedule": "nightly"}, "is not a cron schedule"),
        ({"schedule": "0 25 * * *"}, "has a bad hour"),
        ({"schedule": "0 0 30 2 *"}, "has a bad day-of-month"),
        ({"timezone": "Europe/Berlim"}, "is not a time zone"),
        ({"timezone": "../x"}, "is not a time zone"),
        ({"timezone": "Europe"}, "is not a time zone"),
        ({"suites": []}, "suites: "),
        ({"suites": ["a.yaml", "./a.yaml"]}, r"suites\[1\]: would give its runs the same ids"),
        ({"compare_to": "last"}, "compare_to: should be 'last_passed' or 'baseline'"),
        ({"deadline": "4h"}, "deadline: "),
        ({"max_cost_usd": -1}, "max_cost_usd: "),
        ({"retention": {}}, "needs `nights` or `days`"),
        ({"retention": {"nights": 0}}, "retention.nights: "),
        ({"matrix": {"a": {"wiht": {}}}}, 'Did you mean "with"'),
        ({"webhooks": [{"url_env": "A"}] * 2}, "is listed twice"),
        ({"webhooks": [{"url_env": "A", "events": ["broke"]}]}, r"events\[0\]"),
        ({"cases": "cases.jsonl"}, "is not a campaign"),
    ],
)
def test_invalid_campaign_error_has_location(project, keys, message):
    project.write_campaign(**keys)
    with pytest.raises(InvalidCampaignError, match=f"nightly.yaml: .*{message}"):
        load_campaign(project.campaign_path)


@pytest.mark.parametrize(
    "webhooks", ["ADDRESS", ["ADDRESS"], [{"url": "ADDRESS"}], [{"url_env": "ADDRESS"}]]
)
def test_inline_webhook_url_is_rejected_and_not_echoed(project, webhooks):
    project.write_campaign(webhooks=webhooks)
    text = project.campaign_path.read_text()
    project.campaign_path.write_text(text.replace("ADDRESS", "http://127.0.0.1/s3cret"))
    with pytest.raises(InvalidCampaignError, match="environment variable") as exception_info:
        load_campaign(project.campaign_path)
    assert "s3cret" not in str(exception_info.value)


def test_bom_crlf_and_scalar_lists_load_as_canonical_spec(project):
    project.write_campaign(timezone="Europe/Berlin", webhooks=[{"url_env": "HOOK"}])
    canonical = load_campaign(project.campaign_path)
    lines = "name: nightly", "schedule: 0  2 * * *", "timezone: europe/berlin", "suites: a.yaml"
    text = "\r\n".join([*lines, "webhooks: {url_env: HOOK}"])
    project.campaign_path.write_bytes(text.encode("utf-8-sig"))
    assert load_campaign(project.campaign_path).spec.model_dump() == canonical.spec.model_dump()


def test_run_ids_are_unique_per_suite_file(project):
    files = ["a/suite.yaml", "b/suite.yaml", "数学.yaml", "物理.yaml"]
    project.write_campaign(suites=files)
    campaign = load_campaign(project.campaign_path)
    run_ids = [campaign.make_run_id(get_scheduled_time(1), file) for file in files]
    assert run_ids[0] == "nightly-20260101-0200-a-suite"
    assert len(set(run_ids)) == len(files)
