import pytest

from evals_workers.http_client import (
    SERVICE_RETRY_POLICY,
    WEBHOOK_RETRY_POLICY,
    HttpResponse,
    TransportFailure,
)


def make_response(status, retry_after="1"):
    return HttpResponse(status, {"retry-after": retry_after}, b"", 0.0)


@pytest.mark.parametrize(
    ("policy", "expected_statuses"),
    [
        (SERVICE_RETRY_POLICY, [408, 429, 502, 503, 504]),
        (WEBHOOK_RETRY_POLICY, [408, 425, 429, *range(500, 600)]),
    ],
)
def test_policy_retries_only_listed_statuses(policy, expected_statuses):
    statuses = [code for code in range(100, 600) if policy.compute_delay(make_response(code), 0)]
    assert statuses == expected_statuses


def test_long_retry_after_is_clamped_for_services_and_ends_webhook_retries():
    assert SERVICE_RETRY_POLICY.compute_delay(make_response(429, "3600"), 0) == 120
    assert WEBHOOK_RETRY_POLICY.compute_delay(make_response(429, "30"), 0) == 30
    assert WEBHOOK_RETRY_POLICY.compute_delay(make_response(429, "31"), 0) is None


def test_transport_failure_is_retried_unless_permanent():
    assert SERVICE_RETRY_POLICY.compute_delay(TransportFailure("reset"), 0) > 0
    assert SERVICE_RETRY_POLICY.compute_delay(TransportFailure("tls", is_permanent=True), 0) is None
