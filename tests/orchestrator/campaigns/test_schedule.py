from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_core.errors import InvalidRunOptionsError
from evals_orchestrator.campaigns.notifications import find_missed_times
from evals_orchestrator.campaigns.schedule import Schedule

DST_TRANSITIONS = [
    ("America/New_York", datetime(2026, 3, 8, 7, tzinfo=UTC)),
    ("America/New_York", datetime(2026, 11, 1, 6, tzinfo=UTC)),
    ("Europe/Berlin", datetime(2026, 3, 29, 1, tzinfo=UTC)),
    ("Europe/Berlin", datetime(2026, 10, 25, 1, tzinfo=UTC)),
    ("Australia/Lord_Howe", datetime(2026, 4, 4, 15, tzinfo=UTC)),
    ("Australia/Lord_Howe", datetime(2026, 10, 3, 15, 30, tzinfo=UTC)),
    ("America/Santiago", datetime(2026, 9, 6, 4, tzinfo=UTC)),
    ("America/Santiago", datetime(2026, 4, 5, 3, tzinfo=UTC)),
]


@pytest.mark.parametrize(("zone", "transition"), DST_TRANSITIONS)
def test_dst_transition_neither_skips_nor_repeats_day(zone, transition):
    for hour in 23, 0, 1, 2, 3:
        for minute in 0, 15, 30:
            schedule = Schedule(f"{minute} {hour} * * *", zone)
            scheduled_times = list(
                islice(schedule.iter_times_after(transition - timedelta(days=3)), 6)
            )
            days = [schedule.to_local_time(time).toordinal() for time in scheduled_times]
            assert days == list(range(days[0], days[0] + 6))
            assert all(time in schedule for time in scheduled_times)


@given(
    st.sampled_from(DST_TRANSITIONS),
    st.sampled_from(["30 1 * * *", "30 2 * * *", "0 0 * * *", "15 * * * *", "*/20 1-3 * * *"]),
    st.integers(-300, 300),
)
def test_due_and_next_times_are_consistent_around_dst(
    zone_transition, cron_expression, offset_minutes
):
    zone, transition = zone_transition
    schedule, now = Schedule(cron_expression, zone), transition + timedelta(minutes=offset_minutes)
    scheduled_times = schedule.iter_times_after(transition - timedelta(days=3))
    due_time, next_time = next(pair for pair in pairwise(scheduled_times) if pair[1] > now)
    assert schedule.get_latest_due_time(now) == due_time
    assert next(schedule.iter_times_after(now)) == next_time


@pytest.mark.parametrize(
    "slot",
    ["2026-07-01", "2026-07-01T02:00", "2026-07-01 00:00Z", "2026-07-01T00:00:00.000Z", "20260701"],
)
def test_slot_accepts_dates_and_iso_instants(slot):
    schedule = Schedule("0 2 * * *", "Europe/Berlin")
    assert schedule.parse_scheduled_time(slot) == datetime(2026, 7, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("slot", "message"),
    [
        ("2026-01-06T03:00Z", "are 2026-01-05T02:00:00.000Z and 2026-01-12T02:00:00.000Z"),
        ("2026-01-06", "is not on the schedule"),
        ("last night", "is not an instant"),
        ("2026-02-30", "is not an instant"),
        ("0001-01-01T00:00Z", "is not an instant"),
        ("9999-12-31T23:00Z", "is not an instant"),
    ],
)
def test_invalid_or_unscheduled_slot_is_rejected(slot, message):
    with pytest.raises(InvalidRunOptionsError, match=message):
        Schedule("0 2 * * MON").parse_scheduled_time(slot)


def test_missed_times_are_on_both_old_and_new_schedule():
    bounds = "2026-01-01T02:00:00.000Z", "2026-01-03T01:00:00.000Z"
    daily, hourly = Schedule("0 2 * * *"), Schedule("0 * * * *")
    assert find_missed_times(hourly, daily, *bounds) == ["2026-01-02T02:00:00.000Z"]
    assert len(find_missed_times(hourly, hourly, *bounds)) == 46
