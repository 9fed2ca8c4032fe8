"""Operations on batches, and their exchanges validated against the types of the official SDKs."""

import asyncio
import time
from dataclasses import replace

import pytest

from evals_workers.models.batch_api.messages import BatchOperation, BatchStatus, CallGroup
from evals_workers.models.batch_api.operations import run_operation
from evals_workers.models.providers import ProviderSpec
from tests.support.batch_server import EXPIRE_REQUEST, MockBatchServer
from tests.support.model_server import make_error_response, respond_in_sequence
from tests.workers.models.test_sdk_conformance import assert_conforms, get_adapter

BODY = '{"model":"m","max_tokens":9,"messages":[{"role":"user","content":"é\\n"}]}'
SDK_TYPES = {
    "openai": ("openai.types:BatchCreateParams", "openai.types:Batch"),
    "anthropic": (
        "anthropic.types.messages:BatchCreateParams",
        "anthropic.types.messages:MessageBatch",
    ),
}


@pytest.fixture
def server():
    with MockBatchServer() as server:
        yield server


def run_on_server(server, api="openai", **changes):
    group, spec = CallGroup("main", "m", "", "m"), ProviderSpec(api=api, base_url=server.url)
    operation = BatchOperation(group, "a" * 32, 3, [1, 2, 3], time.time() + 60)
    return asyncio.run(run_operation(replace(operation, **changes), {"main": spec}))


@pytest.mark.parametrize("api", list(SDK_TYPES))
def test_exchanges_conform_to_sdk(server, api):
    request_type, batch_type = SDK_TYPES[api]
    server.responder = respond_in_sequence("a reply", make_error_response(500), EXPIRE_REQUEST)
    batch = server.batches[run_on_server(server, api, bodies=[BODY] * 3).batch_id]
    assert_conforms(batch.fields, request_type)
    open_description = server.describe_batch(batch)
    result = run_on_server(server, api, batch_id=batch.id)
    assert {call.call_id: call.response.status for call in result.calls} == {1: 200, 2: 500, 3: 408}
    for description in open_description, server.describe_batch(batch):
        get_adapter(batch_type).validate_python(description)
    if api == "anthropic":  # OpenAI's SDK has no type for a line
        for line in server.list_result_lines(batch):
            assert_conforms(line, "anthropic.types.messages:MessageBatchIndividualResponse")


def test_expired_submission_is_not_sent(server):
    result = run_on_server(server, bodies=[BODY] * 3, expires_at=time.time() - 1)
    assert (result.status, server.exchanges) == (BatchStatus.ABSENT, [])


def test_missing_batch_is_absent_only_once_its_submission_has_settled(server):
    assert run_on_server(server).status is BatchStatus.UNKNOWN
    assert run_on_server(server, is_settled=True).status is BatchStatus.ABSENT


def test_unidentified_batch_of_equal_size_is_awaited_and_never_cancelled(server):
    server.is_paused = True
    batch = server.add_batch("messages", dict.fromkeys("abc"))
    result = run_on_server(server, "anthropic", is_settled=True, should_cancel=True)
    assert (result.status, batch.status) == (BatchStatus.UNKNOWN, "in_progress")


@pytest.mark.parametrize(("age_days", "is_lost"), [(1, False), (30, True)])
def test_unknown_batch_id_is_lost_only_after_the_retention_period(server, age_days, is_lost):
    server.faults["poll"] = [make_error_response(404)]
    result = run_on_server(server, batch_id="batch_1", expires_at=time.time() - age_days * 86400)
    assert (result.status is BatchStatus.LOST, result.is_fatal) == (is_lost, not is_lost)
