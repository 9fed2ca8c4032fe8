"""The limits on concurrency and rate that a server's rejections reveal."""

import math
from collections import deque
from typing import NamedTuple

from evals_workers.models.limits.probed_limit import ProbedLimit
from evals_workers.models.limits.signals import CallOutcome, Limits

MAX_PAUSE_SECONDS = 60.0
# Every rejection pauses calls this long, so that the other rejections of the same burst arrive.
_SETTLE_SECONDS = 0.05
# While no call is accepted, pauses start at these durations and double.
_INITIAL_PAUSE_SECONDS, _INITIAL_REQUESTED_PAUSE_SECONDS = 0.125, 1.0
_MAX_PAUSE_FRACTION_OF_HISTORY = 0.1
_BLOCKED_CALLS_PER_SECOND = 8.0
# A rejection can arrive late, so pauses end only when this many calls in a row have had none.
_MIN_UNBLOCKING_CALLS = 4
# This many pauses in a row show that the server counts calls by interval.
_MIN_INTERVAL_PAUSE_COUNT = 3

# The cause of the first rejection is tested at a low rate, so that a wrong guess costs few calls.
_UNTESTED_CALLS_PER_SECOND = 40.0
# A concurrency probe is paced at this multiple of its mean rate, so that it sends no burst.
_PROBE_PACING_FACTOR = 1.2
_CONCURRENCY_DECREASE_FACTOR, _RATE_DECREASE_FACTOR = 0.9, 0.98
# Concurrency is summed from reports of different ages, so it is only known to this fraction.
_CONCURRENCY_TOLERANCE = 0.2
_PEAK_DECAY_FACTOR = 0.9
_LATENCY_SMOOTHING_FACTOR = 0.1
_RETAINED_REJECTION_COUNT = 6
_HISTORY_SECONDS, _HISTORY_INTERVAL_SECONDS = 60.0, 0.25

# Rejections do not depend on the load if they continue while the rate falls to this fraction.
_INEFFECTIVE_RATE_FRACTION = 0.5
_MAX_TOLERATED_FRACTION = 0.6
_REJECTION_AVERAGE_CALLS = 100


class _Checkpoint(NamedTuple):
    time: float
    accepted_count: int

    def measure_rate(self, start: _Checkpoint) -> float:
        accepted_count = max(self.accepted_count - start.accepted_count, 1)
        return accepted_count / max(self.time - start.time, _SETTLE_SECONDS)


class RejectionLimits:
    """Lowers a concurrency or rate limit at a rejection, and then probes for a higher one.

    A rejection near the highest accepted concurrency lowers the concurrency limit. Unless it is the
    first or follows a probe of that limit, it also lowers the rate. A server's allowance is empty
    at every rejection, so the calls that it accepts between rejections measure its rate. Both
    limits grow again, so a wrong attribution corrects itself.

    Attributes:
        epoch: The number of rejections on which it has decided.
        paused_until: The time before which no call may start.
    """

    def __init__(self, now: float, inherited: Limits | None = None) -> None:
        self.epoch, self.paused_until = inherited.epoch if inherited else 0, now
        self._current = _Checkpoint(now, 0)
        self._history = deque([self._current])
        self._rejection_fraction = self._tolerated_fraction = self._mean_latency_seconds = 0.0
        self._peak_concurrency = 0.0
        self._in_flight_count = self._epoch_accepted_count = self._blocked_epoch = 0
        self._clear_limits()
        if inherited and inherited.calls_per_second:
            self._rate.decrease_to(inherited.calls_per_second)

    @property
    def concurrency(self) -> float:
        """The limit on the calls in flight, which is infinite if none is known."""
        return self._concurrency.value

    @property
    def calls_per_second(self) -> float:
        """The limit on the rate of calls, which is infinite if none is known."""
        if self._pause_count:
            return _BLOCKED_CALLS_PER_SECOND
        if self._concurrency.is_probing and (rate := self._convert_to_rate(self.concurrency)):
            return min(self._rate.value, _PROBE_PACING_FACTOR * rate)
        return self._rate.value

    def record_starts(self, now: float, started_count: int, in_flight_count: int) -> None:
        """Count calls as accepted. `record_rejection` subtracts those that were not."""
        self._count_accepted(now, started_count)
        self._in_flight_count = in_flight_count
        self._rejection_fraction *= (1 - 1 / _REJECTION_AVERAGE_CALLS) ** started_count
        if now - self._history[-1].time >= _HISTORY_INTERVAL_SECONDS:
            self._history.append(self._current)
            while len(self._history) > 2 and now - self._history[1].time > _HISTORY_SECONDS:
                self._history.popleft()

    def record_reply(self, outcome: CallOutcome) -> None:
        self._peak_concurrency = max(self._peak_concurrency, outcome.concurrency)
        self._concurrency.call_count += 1
        mean = self._mean_latency_seconds or outcome.seconds
        self._mean_latency_seconds = mean + _LATENCY_SMOOTHING_FACTOR * (outcome.seconds - mean)
        if self._pause_count and outcome.epoch >= self._blocked_epoch:
            self._end_pauses()

    def record_rejection(self, outcome: CallOutcome, is_signal: bool) -> None:
        """Record a rejection. It changes the limits if it `is_signal` and started under them."""
        self._count_accepted(self._current.time, -1)
        self._rejection_fraction += is_signal / _REJECTION_AVERAGE_CALLS
        if outcome.epoch < self.epoch:
            self._correct_last_rejection(outcome.concurrency)
        elif is_signal:
            self.epoch += 1
            if self._rejection_fraction > self._tolerated_fraction:
                self._decrease_limits(outcome)
            self._epoch_accepted_count = 0

    def resume_if_accepted(self) -> None:
        """End the pauses if calls are accepted again, which their replies may show much later."""
        if self._pause_count and self._epoch_accepted_count >= _MIN_UNBLOCKING_CALLS:
            self._end_pauses()

    def _clear_limits(self) -> None:
        self._concurrency, self._rate = ProbedLimit(is_integer=True), ProbedLimit(is_integer=False)
        self._rejections: deque[_Checkpoint] = deque(maxlen=_RETAINED_REJECTION_COUNT)
        self._pause_count = self._min_concurrency = 0
        self._ineffective_rate = 0.0
        self._interval_start, self._last_pause = self._history[0], self._current

    def _count_accepted(self, now: float, call_count: int) -> None:
        self._current = _Checkpoint(now, self._current.accepted_count + call_count)
        self._epoch_accepted_count += call_count
        self._rate.call_count += call_count

    def _convert_to_rate(self, concurrency: float) -> float:
        """Return the rate that keeps `concurrency` calls in flight, or 0 before the first reply."""
        return concurrency / self._mean_latency_seconds if self._mean_latency_seconds else 0

    def _correct_last_rejection(self, concurrency: int) -> None:
        """Account for a call that was already in flight when the limits last changed."""
        if self._rejections and not self._pause_count:
            time, accepted_count = self._rejections[-1]
            self._rejections[-1] = _Checkpoint(time, accepted_count - 1)
        if (limit := self._concurrency).base < math.inf:
            limit.base = min(limit.base, max(concurrency - 1, self._min_concurrency))

    def _decrease_limits(self, outcome: CallOutcome) -> None:
        self._tolerated_fraction, self.paused_until = 0.0, self._current.time + _SETTLE_SECONDS
        is_explained = self._decrease_concurrency(outcome.concurrency)
        if self._pause_count or self._epoch_accepted_count <= 0:
            self._pause_calls(outcome.seconds)
            return
        if not is_explained:
            self._decrease_rate()
        elif not self._rejections:
            self._rate.decrease_to(_UNTESTED_CALLS_PER_SECOND)
        self._rejections.append(self._current)
        self._peak_concurrency *= _PEAK_DECAY_FACTOR
        if (
            self._rate.failure_count > _RETAINED_REJECTION_COUNT
            and self._rate.base < self._ineffective_rate
        ):
            self._tolerate_rejections()

    def _decrease_concurrency(self, concurrency: int) -> bool:
        """Apply a rejection at `concurrency`, and return whether concurrency alone explains it."""
        limit, is_first = self._concurrency, not (self._rejections or self._pause_count)
        peak = 0 if is_first else self._peak_concurrency
        upper_bound = max(concurrency, self._in_flight_count)
        if concurrency <= 1 or upper_bound < (1 - _CONCURRENCY_TOLERANCE) * peak:
            limit.remove()
            return False
        previous_base = limit.base
        if (is_probe := limit.is_probing) or limit.base == math.inf:
            limit.decrease_to(concurrency - 1)
        else:
            limit.decrease_to(_CONCURRENCY_DECREASE_FACTOR * limit.base)
        self._min_concurrency = math.ceil(
            limit.base / 2 if is_first else min(limit.base, previous_base)
        )
        return is_first or is_probe

    def _decrease_rate(self) -> None:
        limit, starts = self._rate, self._rejections or self._history
        rate = _RATE_DECREASE_FACTOR * min(self._current.measure_rate(starts[0]), limit.value)
        if limit.is_probing and self._rejections:
            rate = max(rate, self._current.measure_rate(self._rejections[-1]))
        if self._concurrency.base < math.inf:  # a full server accepts few calls until some end
            rate = max(rate, self._convert_to_rate(self._concurrency.base))
        if limit.is_probing or not limit.failure_count:
            self._ineffective_rate = _INEFFECTIVE_RATE_FRACTION * rate
        limit.decrease_to(rate)

    def _tolerate_rejections(self) -> None:
        """Ignore rejections until they are well above their recent fraction of the calls."""
        rejected_count = len(self._rejections) - 1
        accepted_count = max(self._current.accepted_count - self._rejections[0].accepted_count, 0)
        self._rejection_fraction = rejected_count / (accepted_count + len(self._rejections))
        self._tolerated_fraction = min(3 * self._rejection_fraction, _MAX_TOLERATED_FRACTION)
        self._clear_limits()

    def _pause_calls(self, requested_seconds: float) -> None:
        """Pause all calls, since none is accepted. One rejection never causes a long pause."""
        now, factor = self._current.time, 2.0 ** min(self._pause_count, 16)
        if not self._pause_count:
            self._blocked_epoch = self.epoch
        self._pause_count += 1
        requested = min(requested_seconds, _INITIAL_REQUESTED_PAUSE_SECONDS * factor)
        max_backoff = _MAX_PAUSE_FRACTION_OF_HISTORY * (now - self._history[0].time)
        backoff = max(min(_INITIAL_PAUSE_SECONDS * factor, max_backoff), _INITIAL_PAUSE_SECONDS)
        self.paused_until = now + min(requested or backoff, MAX_PAUSE_SECONDS)
        self._last_pause = self._current

    def _end_pauses(self) -> None:
        """Resume calls. After many pauses, their rate is the mean over the server's interval."""
        if not self._rejections:  # the server was unavailable from the start
            self._clear_limits()
        elif self._pause_count < _MIN_INTERVAL_PAUSE_COUNT:
            self._decrease_rate()
        else:
            start, end = max(self._interval_start, self._history[0]), self._last_pause
            self._rate.set_measured_value(end.measure_rate(start))
            self._interval_start, self._rejections = end, deque([end], _RETAINED_REJECTION_COUNT)
        self._pause_count = 0
