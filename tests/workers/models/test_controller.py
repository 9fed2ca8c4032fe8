"""The capacity controller, in seeded simulations of a minute in virtual time."""

import statistics

import pytest

from evals_workers.models.limits.controller import CapacityController
from evals_workers.models.limits.signals import CallOutcome, Limits, OutcomeKind
from tests.benchmarks.capacity_simulation import Simulation
from tests.support.server_limits import (
    ConcurrencyLimit,
    RandomRejections,
    ServerLimit,
    SlidingWindow,
    SlotQueue,
    TokenBucket,
)

parametrize_by_fleet = pytest.mark.parametrize("is_fleet", [False, True])


@parametrize_by_fleet
@pytest.mark.parametrize("sigma", [0, 0.6])
def test_unlimited_server_reaches_the_maximum_in_a_few_round_trips(is_fleet, sigma):
    simulation = Simulation(ServerLimit(), 2.0, sigma, is_fleet).run(9)
    assert simulation.limits == Limits(1024)


@parametrize_by_fleet
@pytest.mark.parametrize("sigma", [0, 0.6])
@pytest.mark.parametrize(
    ("limit_type", "arguments"),
    [
        (ConcurrencyLimit, [50]),
        (ConcurrencyLimit, [4]),
        (TokenBucket, [1200, 20]),
        (TokenBucket, [600, 10]),
        (SlidingWindow, [1200, 5]),
        (SlotQueue, [4]),
    ],
)
def test_capacity_is_used_with_few_rejections(limit_type, arguments, sigma, is_fleet):
    simulation = Simulation(limit_type(*arguments), 1.0, sigma, is_fleet).run()
    assert simulation.utilization >= 0.9
    assert simulation.rejected_fraction <= 0.05


@pytest.mark.parametrize(("is_fleet", "max_fraction"), [(False, 0.05), (True, 0.1)])
@pytest.mark.parametrize(
    "create_limit", [lambda: TokenBucket(600, 600), lambda: SlidingWindow(1200, 60)]
)
def test_allowance_for_a_whole_minute_is_exceeded_by_one_burst(
    create_limit, is_fleet, max_fraction
):
    simulation = Simulation(create_limit(), is_fleet=is_fleet).run()
    assert simulation.utilization >= 0.9
    assert simulation.rejected_fraction <= max_fraction


@parametrize_by_fleet
@pytest.mark.parametrize("slot_count", [1, 4, 32])
def test_latency_is_not_our_own_queueing(slot_count, is_fleet):
    simulation = Simulation(
        SlotQueue(slot_count), is_fleet=is_fleet, is_fleet_overloaded=False
    ).run()
    later_slowdowns = simulation.slowdowns[len(simulation.slowdowns) // 2 :]
    assert statistics.mean(later_slowdowns) < 1.5


@pytest.mark.parametrize("slot_count", [4, 32])
def test_overloaded_fleet_stops_queueing(slot_count):
    slowdowns = Simulation(SlotQueue(slot_count), is_fleet=True).run().slowdowns
    assert statistics.mean(slowdowns[len(slowdowns) // 2 :]) < 1.5


def test_window_follows_a_server_that_gains_slots():
    class GrowingQueue(SlotQueue):
        def admit_call(self, now, service_seconds):
            if now > 10 and len(self.end_times) == 4:
                self.end_times = [now] * 16
            return super().admit_call(now, service_seconds)

    assert 10 <= Simulation(GrowingQueue(4)).run().limits.concurrency <= 40


def test_timeouts_lower_concurrency_until_calls_succeed():
    simulation = Simulation(SlotQueue(2), timeout=1.5).run(120)
    assert sum(start_time > 90 for start_time in simulation.start_times) >= 30


def test_rejections_that_do_not_depend_on_load_do_not_stall_calls():
    assert Simulation(RandomRejections(0.1), 4.0).run(90).limits.concurrency > 100


def test_fixed_limit_is_used_at_once_and_ignores_latency():
    controller = CapacityController(64, is_fixed=True, now=0)
    replies = [CallOutcome(OutcomeKind.REPLY, 0, count, count) for count in range(1, 65)]
    assert controller.update_limits(0, 0, 0, []) == Limits(64)
    assert controller.update_limits(64, 64, 64, replies) == Limits(64)


def test_one_rejection_pauses_briefly_whatever_it_requests():
    controller = CapacityController(64, is_fixed=True, now=0)
    controller.update_limits(0, 0, 1, [CallOutcome(OutcomeKind.REJECTION, 0, 1, 100)])
    assert controller.paused_until == 1


def test_latencies_measured_during_a_stall_are_not_queueing():
    for kind, is_at_capacity in (OutcomeKind.REPLY, True), (OutcomeKind.UNTIMED_REPLY, False):
        controller = CapacityController(1024, is_fixed=False, now=0)
        replies = [CallOutcome(kind, 0, count, max(1, count / 4)) for count in range(1, 21)]
        assert controller.update_limits(5, 20, 20, replies).is_at_capacity is is_at_capacity
