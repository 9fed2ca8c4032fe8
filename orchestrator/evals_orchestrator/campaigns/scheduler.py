"""The schedule loop of `campaign serve`. All state that survives a restart is in the histories."""

import logging
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NoReturn, Unpack

from evals_core.errors import EvalError
from evals_core.identity import format_timestamp
from evals_orchestrator.campaigns.clock import Clock
from evals_orchestrator.campaigns.notifications import get_webhook_url_error
from evals_orchestrator.campaigns.runner import (
    CampaignOptions,
    run_campaign,
    validate_campaign_options,
)
from evals_orchestrator.campaigns.spec import Campaign, InvalidCampaignError, load_campaign
from evals_orchestrator.files.text_io import format_path
from evals_orchestrator.runs.run_store import Store
from evals_workers.processes import fork

log = logging.getLogger("evalfleet.campaign")

# Bounds the delay in detecting an edited campaign file, a clock change or a system suspend.
_POLL_INTERVAL_SECONDS = 20.0
_INITIAL_RETRY_DELAY = timedelta(minutes=1)
_MAX_RETRY_DELAY = timedelta(minutes=30)


class SchedulerDiedError(EvalError):
    """The process that ran the schedule loop of one campaign exited."""

    code = "scheduler_died"


def serve_campaigns(
    files: Sequence[str | os.PathLike[str]],
    *,
    clock: Clock | None = None,
    **options: Unpack[CampaignOptions],
) -> NoReturn:
    """Run each campaign at its scheduled times, starting with the latest due, until interrupted.

    Args:
        files: The campaign files. Each is reloaded before every campaign run.
        clock: The source of the current time. Defaults to the system clock.
        **options: `store`, `redis`, `workers`, `processes`, `wait` and `progress`, as for `run`.

    Raises:
        InvalidCampaignError: A file is invalid, or two campaigns have the same name.
        InvalidRunOptionsError: An option has an invalid value.
        SchedulerDiedError: The process of one of several campaigns exited.
    """
    Store(validate_campaign_options(options)["store"]).create_directories()
    campaigns: dict[str, Campaign] = {}
    for campaign in map(load_campaign, files):
        if (duplicate := campaigns.setdefault(campaign.name, campaign)) is not campaign:
            reason = f"{format_path(duplicate.path)} is also named {campaign.name!r}"
            message = f"{reason}, so the two campaigns would share a history. Rename one."
            raise InvalidCampaignError(message, path="name", file=format_path(campaign.path))
    loops = [_ScheduleLoop(campaign, clock or Clock(), options) for campaign in campaigns.values()]
    if len(loops) == 1:
        loops[0].run_forever()
    _run_loops_in_subprocesses(loops)


class _ScheduleLoop:
    """Runs one campaign at each scheduled time, and retries in between with exponential backoff.

    A retry resumes an interrupted campaign run and delivers pending notifications.
    """

    def __init__(self, campaign: Campaign, clock: Clock, options: CampaignOptions) -> None:
        self.campaign, self._clock, self._options = campaign, clock, options
        self._last_reload_error = ""

    def run_forever(self) -> NoReturn:
        for webhook in self.campaign.spec.webhooks:
            if url_error := get_webhook_url_error(webhook):
                log.warning("the webhook $%s %s", webhook.url_env, url_error)
        last_due_time: datetime | None = None
        retry_delay, retry_time = _INITIAL_RETRY_DELAY, self._clock.now()
        while True:
            self._reload_campaign()
            name, schedule, now = self.campaign.name, self.campaign.schedule, self._clock.now()
            due_time, next_time = schedule.get_latest_due_time(now), schedule.get_next_time(now)
            if due_time == last_due_time and now < retry_time:
                idle_seconds = (min(next_time, retry_time) - now).total_seconds()
                self._clock.sleep(min(_POLL_INTERVAL_SECONDS, idle_seconds))
                continue
            self._run_campaign()
            if due_time == last_due_time:
                retry_delay = min(2 * retry_delay, _MAX_RETRY_DELAY)
            else:
                retry_delay = _INITIAL_RETRY_DELAY
                log.info("%s: the next night is at %s", name, format_timestamp(next_time))
            last_due_time, retry_time = due_time, self._clock.now() + retry_delay

    def run_until_signal(self) -> None:
        """Run the loop, and return on SIGINT or SIGTERM."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            self.run_forever()

    def _run_campaign(self) -> None:
        try:
            run_campaign(self.campaign, clock=self._clock, **self._options)
        except (EvalError, OSError) as error:
            log.error("%s: %s", self.campaign.name, error)
        except Exception:
            log.exception("%s: internal error in evalfleet", self.campaign.name)

    def _reload_campaign(self) -> None:
        try:
            self.campaign, self._last_reload_error = load_campaign(self.campaign.path), ""
        except EvalError as error:
            if str(error) != self._last_reload_error:
                log.error("reload failed, so the last valid campaign file stays in use: %s", error)
            self._last_reload_error = str(error)


def _run_loops_in_subprocesses(loops: Sequence[_ScheduleLoop]) -> NoReturn:
    """Run each loop in its own process, so that a long campaign run delays no other campaign."""
    names_by_pid = {fork.fork_process(loop.run_until_signal): loop.campaign.name for loop in loops}
    pids, exit_codes = list(names_by_pid), {}
    try:
        fork.wait_for_exit(pids[0], lambda: any(map(fork.has_exited, pids)))
        exited_pid = next(filter(fork.has_exited, pids))
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGTERM)
        for pid in pids:
            fork.wait_for_exit(pid)
            exit_codes[pid] = fork.kill_process_group(pid)
    name, status = names_by_pid[exited_pid], fork.describe_exit_status(exit_codes[exited_pid])
    raise SchedulerDiedError(f"the scheduler process of {name!r} {status}. Restart the command.")
