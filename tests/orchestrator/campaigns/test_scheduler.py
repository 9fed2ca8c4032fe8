"""Thirty simulated days of a campaign, with real schedulers, Redis, workers and a webhook."""

import json
import sys
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from functools import partial
from pathlib import Path

from evals_core.identity import format_timestamp
from evals_orchestrator import History, Store, accept_night
from tests.support.campaigns import FileClock
from tests.support.processes import BackgroundProcess, wait_until

REPOSITORY_ROOT = Path(__file__).parents[3]
DST_START_DAY = 17
APP_SOURCE = """
    import time
    from pathlib import Path

    DIRECTORY = Path(__file__).parent

    def answer(input):
        with (DIRECTORY / "calls.log").open("a") as log:
            print((DIRECTORY / "current_day").read_text(), input, file=log)
        return input

    def echoed(input, output):
        while (DIRECTORY / "block").exists():
            (DIRECTORY / "blocked").touch()
            time.sleep(0.01)
        return input == output
"""
LIVE_SUITE = {
    "name": "live",
    "cases": [{"input": "one"}, {"input": "two"}],
    "target": "app:answer",
    "scorers": {"echoed": "app:echoed"},
}


def get_due_time(day):
    """Return 02:30 in New York. On 8 March that time is skipped, so return the end of the gap."""
    run_date = date(2026, 2, 20) + timedelta(days=day - 1)
    hour, minute = (7, 0) if day == DST_START_DAY else (7 if day < DST_START_DAY else 6, 30)
    return datetime(run_date.year, run_date.month, run_date.day, hour, minute, tzinfo=UTC)


def get_timestamp(day):
    return format_timestamp(get_due_time(day))


class CampaignSimulation:
    """A campaign of two suites, and the schedulers that run it under a shared clock."""

    def __init__(self, cli, redis_url):
        self.cli, self.redis_url, self.clock = cli, redis_url, FileClock(cli.directory)
        self.schedulers, self.outputs = [], {"refund": "yes", "hours": "yes", "hard": "no"}
        cli.write_file("app.py", APP_SOURCE)
        cli.write_file("live.yaml", LIVE_SUITE)
        cli.write_file(
            "support.yaml", "{name: support, cases: answers.jsonl, scorers: {right: exact}}"
        )
        cli.write_file(
            "nightly.yaml",
            """
            name: nightly
            schedule: "30 2 * * *"
            timezone: America/New_York
            suites: [support.yaml, live.yaml]
            retention: {nights: 3}
            webhooks: [{url_env: HOOK}]
            """,
        )
        self.update_outputs()

    def update_outputs(self, **changes):
        self.outputs |= changes
        rows = [
            {"name": name, "input": name, "expected": "yes", "output": output}
            for name, output in self.outputs.items()
        ]
        self.cli.write_file("answers.jsonl", rows)

    def start_scheduler(self):
        arguments = self.cli.directory, self.redis_url, "nightly.yaml"
        command = [sys.executable, "-m", "tests.support.campaigns", *map(str, arguments)]
        env = self.cli.env | {"PYTHONPATH": str(REPOSITORY_ROOT)}
        self.schedulers.append(BackgroundProcess(command, self.cli.directory, env))
        return self.schedulers[-1]

    def set_day(self, day, **offset):
        self.cli.write_file("current_day", str(day))
        self.clock.set_time(get_due_time(day) + timedelta(**offset))

    def run_days(self, *days, **offset):
        """Set the clock to `offset` after each due time, and wait until schedulers are idle."""
        for day in days:
            self.set_day(day, **offset)
            for scheduler in self.schedulers:
                wait_until(partial(self._is_idle, scheduler))

    def _is_idle(self, scheduler):
        return not scheduler.is_running or self.clock.is_idle(scheduler.pid)

    def close(self):
        for scheduler in self.schedulers:
            scheduler.close()


def test_thirty_days_with_crashes_outages_and_clock_changes(cli, fleet, webhook_receiver, request):
    simulation, directory = CampaignSimulation(cli, fleet.url), cli.directory
    request.addfinalizer(simulation.close)
    fleet.start_workers(2, "live.yaml")
    simulation.set_day(1)
    scheduler = simulation.start_scheduler()
    simulation.run_days(1, 2, 3)

    simulation.update_outputs(refund="no")
    simulation.run_days(4)
    simulation.update_outputs(hours="no")
    simulation.run_days(5)
    history = History.open("nightly", directory / ".evalfleet")
    failure_times = {case.case: case.failing_since for case in history.failing()}
    assert failure_times == {
        "refund": get_timestamp(4),
        "hours": get_timestamp(5),
        "hard": get_timestamp(1),
    }
    simulation.update_outputs(refund="yes", hours="yes")
    simulation.run_days(6, 7)
    simulation.update_outputs(added="yes")
    simulation.run_days(8, 9)

    # The scheduler is killed while a worker scores.
    (directory / "block").touch()
    simulation.set_day(10)
    wait_until((directory / "blocked").exists)
    store = Store(directory / ".evalfleet")
    live_run_id = history.get_campaign_run(get_timestamp(10)).suites[1].run_id
    wait_until(lambda: store.read_state(live_run_id).completed_job_count == 2)
    scheduler.kill()
    wait_until(lambda: history.get_campaign_run(get_timestamp(10)).status == "interrupted")
    (directory / "block").unlink()
    scheduler = simulation.start_scheduler()
    simulation.run_days(10, 11, minutes=5)

    second_scheduler = simulation.start_scheduler()
    simulation.run_days(11, minutes=6)
    simulation.run_days(12, 13)
    simulation.update_outputs(refund="no")
    simulation.run_days(14)
    simulation.update_outputs(refund="yes")
    simulation.run_days(15)
    second_scheduler.kill()

    # Daylight saving begins, and two days later the clock is set back past a scheduled time.
    simulation.run_days(16)
    simulation.run_days(17, minutes=-30)
    assert history.nights(1)[0].slot == get_timestamp(16)
    simulation.run_days(17)
    simulation.run_days(17, minutes=30)
    simulation.run_days(18, 19)
    simulation.run_days(19, hours=-1)
    simulation.run_days(19, minutes=1)

    # No scheduler runs until 12 hours after the due time of day 22.
    scheduler.kill()
    simulation.set_day(22, hours=12)
    assert history.overdue(simulation.clock.now()) == [
        get_due_time(20),
        get_due_time(21),
        get_due_time(22),
    ]
    simulation.start_scheduler()
    simulation.run_days(22, hours=12)
    simulation.run_days(23)

    fleet.server.stop()
    simulation.run_days(24)
    assert history.get_campaign_run(get_timestamp(24)).status == "interrupted"
    simulation.run_days(24, minutes=2)
    fleet.server.start()
    simulation.run_days(24, minutes=10)
    simulation.run_days(25)

    # One suite file is invalid while the webhook is unavailable.
    cli.write_file("live.yaml", "name: [")
    webhook_receiver.response_status = 503
    simulation.run_days(26)
    suites = history.get_campaign_run(get_timestamp(26)).suites
    assert [suite.verdict for suite in suites] == ["passed", "inconclusive"]
    cli.write_file("live.yaml", LIVE_SUITE)
    webhook_receiver.response_status = 200
    simulation.run_days(27)

    simulation.update_outputs(hours="no")
    simulation.run_days(28)
    accept_night("nightly", note="The hours have changed.")
    simulation.run_days(29, 30)

    verdicts = dict.fromkeys((4, 5, 14, 28), "failed") | {20: None, 21: None, 26: "inconclusive"}
    outcomes = [(run.slot, run.status, run.verdict) for run in reversed(history.nights())]
    assert outcomes == [
        (
            get_timestamp(day),
            "missed" if day in (20, 21) else "finished",
            verdicts.get(day, "passed"),
        )
        for day in range(1, 31)
    ]
    executed_days = [day for day in range(1, 31) if day not in (20, 21)]
    references = {day: history.targets(get_timestamp(day))[0].reference for day in executed_days}
    reference_times = {
        day: reference and reference.scheduled_time for day, reference in references.items()
    }
    older_reference_days = {5: 3, 6: 3, 15: 13, 22: 19}
    assert reference_times == {1: None} | {
        day: get_timestamp(older_reference_days.get(day, day - 1)) for day in executed_days[1:]
    }
    (trend,) = [trend for trend in history.trends() if trend.scorer == "right"]
    means = {4: 1 / 3, 5: 0, 14: 0.5, 28: 0.5, 29: 0.5, 30: 0.5}
    expected_means = [means.get(day, 2 / 3 if day < 8 else 0.75) for day in executed_days]
    assert [point.mean for point in trend.points] == expected_means
    failure_times = {case.case: case.failing_since for case in history.failing()}
    assert failure_times == {"hours": get_timestamp(28), "hard": get_timestamp(1)}

    assert webhook_receiver.events == [
        ("failed", get_timestamp(4)),
        ("failed", get_timestamp(5)),
        ("recovered", get_timestamp(6)),
        ("failed", get_timestamp(14)),
        ("recovered", get_timestamp(15)),
        ("missed", get_timestamp(21)),
        ("undecided", get_timestamp(24)),
        ("recovered", get_timestamp(24)),
        ("undecided", get_timestamp(26)),
        ("recovered", get_timestamp(27)),
        ("failed", get_timestamp(28)),
        ("recovered", get_timestamp(29)),
    ]
    second_body = webhook_receiver.accepted_bodies[1]
    assert second_body["since"] == get_timestamp(4)
    failure_times = {case["case"]: case["since"] for case in second_body["regressions"]}
    assert failure_times == {"refund": get_timestamp(4), "hours": get_timestamp(5)}
    missed_times = webhook_receiver.accepted_bodies[5]["missed"]
    assert missed_times == [get_timestamp(20), get_timestamp(21)]

    call_counts = Counter((directory / "calls.log").read_text().splitlines())
    assert call_counts == {
        f"{day} {case}": 1 for day in executed_days if day != 26 for case in ("one", "two")
    }
    retained_ids = {suite.run_id for run in history.nights(3) for suite in run.suites}
    assert set(store.list_run_ids()) == retained_ids
    log_records = [
        json.loads(line)
        for scheduler in simulation.schedulers
        for line in scheduler.stderr.splitlines()
    ]
    error_prefixes = [
        record["message"][:28] for record in log_records if record["level"] == "error"
    ]
    assert error_prefixes == ["nightly: the current time is"]
    assert "s3cret" not in str(log_records)
