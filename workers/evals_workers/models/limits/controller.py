"""The controller, which finds a server's capacity from the outcomes of calls.

It is a state machine without I/O: events and the time are arguments.
"""

import math
from collections import deque
from collections.abc import Iterable

from evals_workers.models.limits.latency_window import LatencyWindow
from evals_workers.models.limits.rejection_limits import RejectionLimits
from evals_workers.models.limits.signals import CallOutcome, Limits, OutcomeKind

# Concurrency rises to a new limit gradually, so that few calls are sent before the first rejection.
INITIAL_RAMP_CONCURRENCY = 4
_RAMP_TIME_CONSTANT_SECONDS = 0.2
_MAX_RAMP_LEAD_FRACTION, _MAX_RAMP_LEAD_CALLS = 0.25, 32
_RECENT_REJECTION_SECONDS = 10.0
# Timeouts halve the window if they exceed this fraction of recent outcomes.
_MAX_TIMEOUT_FRACTION = 0.1
_RECENT_OUTCOME_COUNT = 50


class CapacityController:
    """Decides the limits of all the processes that call one server.

    Args:
        max_concurrency: The concurrency that is never exceeded.
        is_fixed: Whether to use `max_concurrency` whenever the server rejects no call.
        now: The current time, in seconds on a monotonic clock.
        inherited: The limits that a previous controller reached, if any.
    """

    def __init__(
        self, max_concurrency: int, is_fixed: bool, now: float, inherited: Limits | None = None
    ) -> None:
        self._max_concurrency = max_concurrency
        self._window = None if is_fixed else LatencyWindow(max_concurrency, inherited)
        self._rejection_limits = RejectionLimits(now, inherited)
        self._ramp_concurrency = float(
            inherited.concurrency if inherited else INITIAL_RAMP_CONCURRENCY
        )
        self._updated_at, self._shrunk_at = now, -math.inf
        self._recent_timeouts: deque[bool] = deque(maxlen=_RECENT_OUTCOME_COUNT)

    @property
    def paused_until(self) -> float:
        return self._rejection_limits.paused_until

    def update_limits(
        self, now: float, in_flight_count: int, started_count: int, outcomes: Iterable[CallOutcome]
    ) -> Limits:
        """Apply the starts and `outcomes` since the previous update, and return the new limits."""
        rejection_limits, window = self._rejection_limits, self._window
        rejection_limits.record_starts(now, started_count, in_flight_count)
        if window:
            window.record_concurrency(in_flight_count)
        for outcome in outcomes:
            self._record_outcome(now, outcome)
        rejection_limits.resume_if_accepted()
        rate = (
            rejection_limits.calls_per_second if rejection_limits.calls_per_second < math.inf else 0
        )
        max_concurrency = window.size if window else self._max_concurrency
        concurrency = min(rejection_limits.concurrency, max_concurrency)
        is_at_capacity = bool(rate or concurrency < max_concurrency)
        if window:
            is_at_capacity |= window.slot_count is not None
            concurrency = self._advance_ramp(now, in_flight_count, concurrency)
        self._updated_at = now
        return Limits(int(concurrency), rate, rejection_limits.epoch, is_at_capacity)

    def _advance_ramp(self, now: float, in_flight_count: int, max_concurrency: float) -> float:
        """Move toward `max_concurrency`, but never far ahead of the calls that are really sent."""
        elapsed = min((now - self._updated_at) / _RAMP_TIME_CONSTANT_SECONDS, 1)
        lead_count = min(_MAX_RAMP_LEAD_FRACTION * in_flight_count, _MAX_RAMP_LEAD_CALLS)
        reachable = in_flight_count + lead_count + INITIAL_RAMP_CONCURRENCY
        reachable = max(reachable, self._ramp_concurrency)
        self._ramp_concurrency = min(
            max_concurrency, reachable, math.exp(elapsed) * self._ramp_concurrency
        )
        return self._ramp_concurrency

    def _record_outcome(self, now: float, outcome: CallOutcome) -> None:
        kind, _, concurrency, seconds = outcome
        if kind >= OutcomeKind.REJECTION:
            self._rejection_limits.record_rejection(outcome, kind == OutcomeKind.REJECTION)
            return
        self._recent_timeouts.append(kind == OutcomeKind.TIMEOUT)
        if kind != OutcomeKind.TIMEOUT:
            self._rejection_limits.record_reply(outcome)
            if self._window:
                # A server that rejects calls shows its capacity more exactly than latency does.
                is_rejecting = (
                    self._rejection_limits.epoch
                    and now < self.paused_until + _RECENT_REJECTION_SECONDS
                )
                is_timed = kind == OutcomeKind.REPLY and not is_rejecting
                self._window.record_reply(now, concurrency, seconds, is_timed)
            return
        timeout_fraction = sum(self._recent_timeouts) / len(self._recent_timeouts)
        is_new = now - seconds >= self._shrunk_at
        if self._window and is_new and timeout_fraction > _MAX_TIMEOUT_FRACTION:
            self._window.shrink(now, int(self._ramp_concurrency) // 2)
            self._shrunk_at = now
