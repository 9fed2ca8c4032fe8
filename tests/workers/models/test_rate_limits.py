"""Concurrency limits, rate limits, budgets and caches that workers share through Redis.

A thread simulates a worker process: it has its own event loop, and therefore its own clients.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from evals_core.errors import StopRun
from evals_workers.broker.client import PipelinedRedisClient
from evals_workers.models import endpoint
from evals_workers.models.limits import backends
from evals_workers.models.limits.backends import LeaseRequest, RedisLimitBackend
from evals_workers.models.limits.controller import CapacityController
from evals_workers.models.limits.pacing import CallSize, MinuteLimits
from evals_workers.models.providers import ProviderSpec
from evals_workers.redis_address import RedisAddress
from tests.support.ledger import LedgerThread
from tests.support.model_calls import PRICE, make_call, make_concurrent_calls
from tests.support.model_server import MockCompletion, make_error_response, respond_in_sequence
from tests.support.processes import wait_until


@pytest.fixture
def redis_address(redis_server):
    return RedisAddress.from_url(redis_server.url)


@pytest.fixture
def start_calls(worker, redis_address):
    """A function that starts concurrent calls in a new worker, and returns their future."""
    with ThreadPoolExecutor(4) as executor:
        yield lambda call_count, **options: executor.submit(
            worker, make_concurrent_calls(call_count), redis_address=redis_address, **options
        )


def call_from_four_workers(start_calls, call_count, **options):
    futures = [start_calls(call_count, **options) for _ in range(4)]
    return [result for future in futures for result in future.result()]


@pytest.mark.parametrize("limit", [1, 10])
def test_shared_concurrency_limit_is_reached_but_not_exceeded(
    model_server, start_calls, redis_server, limit
):
    model_server.latency_seconds = 0.02 * limit**0.5
    replies = call_from_four_workers(start_calls, 3 * limit, concurrency=limit)
    assert all(reply.text for reply in replies)
    assert model_server.peak_concurrency == limit
    assert all(redis_server.client.pttl(key) != -1 for key in redis_server.list_keys("*"))


def test_concurrency_limit_applies_without_redis(model_server, worker):
    model_server.latency_seconds = 0.05
    worker(make_concurrent_calls(30), concurrency=7)
    assert model_server.peak_concurrency == 7


@pytest.mark.parametrize(
    ("limit", "max_calls_per_second"),
    [({"requests_per_minute": 4800}, 80), ({"tokens_per_minute": 4800 * 210}, 80)],
)
def test_rate_limits_apply_across_workers(model_server, start_calls, limit, max_calls_per_second):
    start_time = time.monotonic()
    assert all(reply.text for reply in call_from_four_workers(start_calls, 12, **limit))
    for request_index, request in enumerate(model_server.requests):
        assert request_index <= max_calls_per_second * (request.received_at - start_time)


def test_token_underestimate_delays_later_calls(model_server, worker):
    model_server.responder = lambda _: MockCompletion("long", token_counts=(200, 1800))
    worker(make_concurrent_calls(12), tokens_per_minute=2000 * 1200, concurrency=1)
    assert model_server.requests[-1].received_at - model_server.requests[0].received_at >= 10 / 20


def test_http_429_pauses_all_workers(model_server, start_calls, redis_server):
    model_server.responder = respond_in_sequence(
        make_error_response(429, headers={"Retry-After": "0.7"}), "fine"
    )
    first_future = start_calls(1)
    wait_until(lambda: redis_server.list_keys("*:pause") or first_future.done())
    start_calls(3).result()
    first_future.result()
    assert len(model_server.requests) == 5
    throttled_request, *later_requests = model_server.requests
    pause_end_time = throttled_request.received_at + 0.69
    assert all(request.received_at >= pause_end_time for request in later_requests)


def test_permits_are_shared_fairly_and_reclaimed_on_lease_expiry(redis_address, monkeypatch):
    async def check_permit_allocation():
        redis_client = PipelinedRedisClient(redis_address)
        create_controller = partial(CapacityController, 10, True)
        peers = [RedisLimitBackend(create_controller, "main", 10, redis_client) for _ in range(3)]

        async def renew_lease(index, *counts):
            return (await peers[index].renew_lease(LeaseRequest(*counts))).permit_count

        assert await renew_lease(0, 0, 99) == 10
        assert [await renew_lease(1, 0, 99), await renew_lease(2, 0, 2)] == [0, 0]
        assert [await renew_lease(0, 10, 99), await renew_lease(1, 0, 99)] == [4, 0]
        claims = (0, 4, 99), (1, 0, 99), (2, 0, 2)
        assert [await renew_lease(*claim) for claim in claims] == [4, 4, 2]
        monkeypatch.setattr(backends, "PERMIT_LEASE_SECONDS", 0.05)
        await renew_lease(0, 4, 99)
        monkeypatch.undo()
        await renew_lease(2, 2, 2)
        await asyncio.sleep(0.06)
        assert await renew_lease(1, 4, 99) == 8
        await redis_client.close()

    asyncio.run(check_permit_allocation())


def test_lease_is_released_on_loop_shutdown(start_calls, redis_server, monkeypatch):
    monkeypatch.setattr(backends, "PERMIT_LEASE_SECONDS", 60.0)
    assert all(reply.text for reply in start_calls(3).result())
    assert not redis_server.list_keys("*:slots")


def test_shared_budget_is_spent_but_not_exceeded(model_server, start_calls, redis_address):
    model_server.latency_seconds = 0.01
    with LedgerThread(20 * 0.003, redis_address) as ledger:
        results = call_from_four_workers(start_calls, 30, price=PRICE, budget=ledger)
    assert len(model_server.requests) == ledger.usage["calls"] == 20
    assert sum(isinstance(result, StopRun) for result in results) == 100


def test_calls_of_run_with_silent_ledger_do_not_block_other_runs(
    model_server, start_calls, redis_server, redis_address
):
    ledger = LedgerThread(1, redis_address)
    blocked_calls = start_calls(3, price=PRICE, budget=ledger, concurrency=1)
    wait_until(lambda: redis_server.list_keys("*:requests"))
    try:
        assert start_calls(1, concurrency=1).result(timeout=20)[0].text
        assert len(model_server.requests) == 1
    finally:
        with ledger:
            replies = blocked_calls.result()
    assert (all(reply.text for reply in replies), ledger.usage["calls"]) == (True, 3)


def test_response_cache_is_shared_across_workers(model_server, start_calls, worker, redis_server):
    assert start_calls(3, cache=True).result() == start_calls(3, cache=True).result()
    assert (len(model_server.requests), worker.usage["cacheHits"]) == (3, 3)
    assert all(redis_server.client.ttl(key) > 0 for key in redis_server.list_keys("*:cache:*"))


def test_calls_resume_after_redis_restart(model_server, start_calls, redis_server):
    redis_server.stop()
    future = start_calls(5, requests_per_minute=60_000, price=PRICE, budget=1)
    time.sleep(0.3)
    assert not model_server.requests
    redis_server.start()
    assert all(reply.text for reply in future.result())


def test_redis_eval_permission_error_stops_run(model_server, start_calls, redis_server):
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-eval")
    assert all("Redis refused" in str(error) for error in start_calls(3).result())
    assert not model_server.requests


def test_cancelled_call_releases_permit(model_server, worker):
    async def cancel_and_retry_calls():
        model_server.latency_seconds = 30
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(make_concurrent_calls(5)(), 0.1)
        model_server.latency_seconds = 0
        return await make_concurrent_calls(5)()

    assert all(reply.text for reply in worker(cancel_and_retry_calls, concurrency=2))


def test_adaptive_limit_is_shared_across_workers(model_server, start_calls):
    model_server.latency_seconds = 0.05
    model_server.responder = lambda request: (
        make_error_response(429) if request.in_flight_count > 6 else "fine"
    )
    assert all(reply.text for reply in call_from_four_workers(start_calls, 25))
    assert len(model_server.requests) < 140


@pytest.mark.parametrize(
    ("headers", "expected_seconds"),
    [
        ({"x-ratelimit-limit-requests": "600"}, 60 / 480),
        ({"x-ratelimit-limit-requests": "600", "x-ratelimit-limit-tokens": "10000"}, 60 / 7),
        ({"anthropic-ratelimit-requests-limit": "60"}, 60 / 48),
        ({"anthropic-ratelimit-input-tokens-limit": "9000"}, 60 / 8),
        ({"anthropic-ratelimit-output-tokens-limit": "1000"}, 60 / 3),
        ({"x-ratelimit-limit-requests": "-1", "x-ratelimit-limit-tokens": "many"}, 0),
        ({"x-ratelimit-limit-requests": "nan", "x-ratelimit-limit-tokens": "inf"}, 0),
    ],
)
def test_a_fifth_of_a_stated_limit_is_left_unused(headers, expected_seconds):
    limits = MinuteLimits.from_headers(headers, ProviderSpec())
    assert limits.compute_interval_seconds(CallSize(800, 200)) == pytest.approx(expected_seconds)


def test_declared_limit_replaces_the_stated_one():
    headers = {"x-ratelimit-limit-requests": "600", "x-ratelimit-limit-tokens": "1000"}
    limits = MinuteLimits.from_headers(headers, ProviderSpec(requests_per_minute=600))
    assert limits == MinuteLimits(tokens=800)


def test_call_that_is_always_refused_does_not_pause_the_others(model_server, worker):
    model_server.responder = lambda request: (
        make_error_response(429, headers={"Retry-After": "100"})
        if request.prompt == "poison"
        else "fine"
    )

    async def make_calls():
        refused_call = asyncio.ensure_future(make_call("poison")())
        replies = await asyncio.wait_for(make_concurrent_calls(30)(), 50)
        refused_call.cancel()
        return replies

    assert all(reply.text for reply in worker(make_calls))


def test_provider_that_refuses_every_call_stops_the_run(model_server, worker, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_REFUSAL_SECONDS", 0)
    model_server.responder = lambda _: make_error_response(429)
    results = worker(make_concurrent_calls(30), concurrency=30)
    assert all(isinstance(result, StopRun) and "was refused" in str(result) for result in results)


def test_call_is_retried_once_after_a_timeout(model_server, worker):
    model_server.latency_seconds = 30
    (error,) = worker(make_concurrent_calls(1), timeout=0.1)
    assert str(error).endswith("after 2 attempts")


def test_deadlines_survive_a_clock_that_is_set_back(start_calls, redis_server, monkeypatch):
    monkeypatch.setattr(backends, "PERMIT_LEASE_SECONDS", 0.4)
    start_calls(1, concurrency=1, requests_per_minute=6000).result()
    (state_key,) = redis_server.list_keys("*:state")
    prefix, client = state_key.removesuffix("state"), redis_server.client
    in_an_hour_us = (client.time()[0] + 3600) * 10**6
    client.set(f"{prefix}declared-pace", f"{in_an_hour_us} 10000")
    client.set(f"{prefix}pause", f"{in_an_hour_us} 10000")
    client.hset(f"{prefix}slots", "dead", f"{in_an_hour_us} 1 1 1")
    future = start_calls(3, concurrency=1, requests_per_minute=6000)
    assert all(reply.text for reply in future.result(30))


@pytest.mark.parametrize("can_read_info", [True, False])
def test_cache_in_redis_is_bounded(model_server, start_calls, redis_server, can_read_info):
    client, model_server.responder = redis_server.client, lambda _: "word " * 20_000
    max_bytes = (16 if can_read_info else 64) * 2**20
    client.config_set("maxmemory", max_bytes)
    if not can_read_info:
        client.execute_command("ACL", "SETUSER", "default", "-info")
    assert all(reply.text for reply in start_calls(50, cache=True).result())
    cached_bytes = sum(map(client.strlen, redis_server.list_keys("*:cache:*")))
    assert max_bytes / 16 < cached_bytes <= max_bytes / 8
