"""The spending ledger, under seeded schedules of repeated updates and dying processes."""

import random
from itertools import count

import pytest

from evals_core.usage import CostQuote, compute_budgeted_cost, describe_usage
from evals_orchestrator.pipeline.ledger import CLIENT_TIMEOUT_SECONDS, SpendLedger
from evals_workers.models.reservations import LedgerUpdate, ReservationRequest

QUOTE = CostQuote(1, 0.001, 0.002, 0.05)


def send_update(ledger, call_ids=(), settlements=(), client_id="a", now=0):
    requests = [ReservationRequest(call_id, "judge", "m", QUOTE) for call_id in call_ids]
    return ledger.apply_updates([LedgerUpdate(client_id, 0, requests, list(settlements))], now)[0]


def get_spend(ledger):
    return compute_budgeted_cost(ledger.build_usage()["judge"])


def simulate_run(seed, draw_cost, crash_probability):
    """Return the ledger and the billed total, once a cap of $5 is exhausted."""
    rng, ledger, call_ids = random.Random(seed), SpendLedger(5, {}), count()
    billed_usd, calls_by_client = 0.0, {str(index): {} for index in range(3)}
    step = 0
    while True:
        step += 1
        now, client_id = step * 0.02, rng.choice(list(calls_by_client))
        calls = calls_by_client[client_id]
        if step > 100 and rng.random() < crash_probability:
            del calls_by_client[client_id]
            calls_by_client[f"after {step}"] = {}
            continue
        ended_ids = [call_id for call_id, (end_time, _) in calls.items() if end_time <= now]
        settlements = [(call_id, {"costUsd": calls.pop(call_id)[1]}) for call_id in ended_ids]
        requested_ids = [next(call_ids) for _ in range(8)]
        reply = send_update(ledger, requested_ids, settlements, client_id, now)
        if rng.random() < 0.2:  # the reply was lost
            reply = send_update(ledger, requested_ids, settlements, client_id, now)
        for call_id in requested_ids[: reply.granted_count]:
            cost_usd = draw_cost(rng)
            calls[call_id] = now + 50 * cost_usd, cost_usd  # cheap replies arrive first
            billed_usd += cost_usd
        if reply.is_exhausted:
            return ledger, billed_usd


@pytest.mark.parametrize("seed", range(4))
def test_cap_is_spent_and_reported_exactly_through_crashes(seed):
    ledger, billed_usd = simulate_run(seed, lambda _: 0.01, crash_probability=0.02)
    assert billed_usd == pytest.approx(5)
    assert get_spend(ledger) == pytest.approx(5)


@pytest.mark.parametrize("seed", range(4))
def test_cap_holds_when_costs_vary_widely(seed):
    ledger, billed_usd = simulate_run(seed, lambda rng: min(rng.lognormvariate(-5.5, 1), 0.05), 0)
    assert 4.9 < billed_usd < 5.05
    assert billed_usd - 1e-9 <= get_spend(ledger) < 5.05


def test_unknown_outcome_is_repriced_by_later_replies():
    ledger = SpendLedger(1, {})
    assert send_update(ledger, range(9)).granted_count == 5
    send_update(
        ledger, settlements=[(0, {"unknownUsageCalls": 1}), (2, None), (3, None), (4, None)]
    )
    assert get_spend(ledger) == pytest.approx(2 * QUOTE.typical_usd)
    send_update(ledger, settlements=[(1, {"costUsd": 0.01})])
    expected = "2 model calls, about $0.0200 ($0.0100 estimated: no usage for 1 call)"
    assert describe_usage(ledger.build_usage()["judge"]) == expected


def test_call_waits_for_a_live_reservation_but_not_for_a_lost_one():
    ledger = SpendLedger(0.003, {})
    assert send_update(ledger, [0]).granted_count == 1
    assert not send_update(ledger, [0], client_id="b").is_exhausted
    assert send_update(ledger, [0], client_id="b", now=CLIENT_TIMEOUT_SECONDS).is_exhausted


def test_cap_of_zero_grants_nothing():
    assert send_update(SpendLedger(0, {}), [0]).is_exhausted
