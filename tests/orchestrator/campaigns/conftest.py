import pytest

from tests.support.campaigns import CampaignProject, WebhookReceiver


@pytest.fixture
def project(cli):
    return CampaignProject(cli)


@pytest.fixture
def webhook_receiver(cli, monkeypatch):
    with WebhookReceiver() as server:
        monkeypatch.setenv("HOOK", server.webhook_url)
        cli.env["HOOK"] = server.webhook_url
        yield server
