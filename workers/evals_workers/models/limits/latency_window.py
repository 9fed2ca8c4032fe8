"""The concurrency window, which grows until latency shows that the server queues calls."""

import math
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from evals_workers.models.limits.signals import Limits

INITIAL_WINDOW = 20
SLOW_START_FACTOR = 6.0
_GROWTH_FACTOR = 1.75
_DOWNWARD_PROBE_FACTOR = 0.6
# The window exceeds the server's slots by this factor, so that a slot never waits for a call.
_HEADROOM_FACTOR = 1.2
_MAX_ESTIMATE_DECREASE_FACTOR = 0.88
# A round ends when this fraction of its calls have replies. The slowest would delay it.
_ROUND_FRACTION = 0.75
_MIN_ROUND_REPLIES = 8
_RETAINED_ROUND_COUNT = 3
# A new estimate is held for one round, in case it is wrong, and a confirmed one ever longer.
_MIN_HOLD_ROUNDS, _MAX_HOLD_ROUNDS = 8, 64

# Added to every latency, so that the scheduling delays of a very fast server are not queueing.
_LATENCY_OFFSET_SECONDS = 0.02
_MIN_QUEUEING_FACTOR = 1.4
# A server that is known to queue needs less evidence that it still does.
_MIN_F_STATISTIC, _MIN_CONFIRMING_F_STATISTIC = 12.0, 3.0
_MIN_LOG_LATENCY_VARIANCE = 0.05**2


class LatencySample(NamedTuple):
    """The logarithm of a call's latency, and the calls in flight when it started."""

    concurrency: int
    log_latency: float


class _Phase(Enum):
    GROW = auto()
    HOLD = auto()
    PROBE_DOWNWARD = auto()


class LatencyWindow:
    """Grows `size` once per round trip, up to `max_size`, and holds it near the server's slots.

    A held window is periodically lowered and then raised, since the number of slots can change.
    """

    def __init__(self, max_size: int, inherited: Limits | None = None) -> None:
        self.size, self._growth_factor = INITIAL_WINDOW, SLOW_START_FACTOR
        if inherited and (inherited.is_at_capacity or inherited.concurrency > INITIAL_WINDOW):
            self.size, self._growth_factor = inherited.concurrency, _GROWTH_FACTOR
        self.slot_count: float | None = None
        self._max_size = max_size
        self._phase = _Phase.GROW
        self._rounds: deque[list[LatencySample]] = deque([[]], _RETAINED_ROUND_COUNT)
        self._round_started_at = self._samples_since = -math.inf
        self._round_reply_count = self._peak_concurrency = self._untested_count = 0
        self._hold_round_count = self._remaining_hold_rounds = 0
        self._is_first_estimate = self._has_probed_downward = False

    def record_concurrency(self, in_flight_count: int) -> None:
        self._peak_concurrency = max(self._peak_concurrency, min(in_flight_count, self.size))

    def record_reply(
        self, now: float, concurrency: int, latency_seconds: float, is_timed: bool
    ) -> None:
        """Record a reply. It counts toward the round, but is no sample unless `is_timed`."""
        if is_timed and now - latency_seconds >= self._samples_since:
            log_latency = math.log(latency_seconds + _LATENCY_OFFSET_SECONDS)
            self._rounds[-1].append(LatencySample(concurrency, log_latency))
        self._round_reply_count += now - latency_seconds >= self._round_started_at
        self._untested_count += 1
        self.record_concurrency(concurrency)
        round_size = max(_ROUND_FRACTION * self._peak_concurrency, _MIN_ROUND_REPLIES)
        is_round_over = self._round_reply_count >= round_size
        if self._phase is _Phase.GROW and (is_round_over or self._untested_count >= round_size / 3):
            self._untested_count = 0
            samples = list(chain.from_iterable(self._rounds))
            threshold = _MIN_CONFIRMING_F_STATISTIC if self.slot_count else _MIN_F_STATISTIC
            if slot_count := estimate_slot_count(samples, threshold):
                self._hold_window(now, slot_count)
                return
        if is_round_over:
            self._end_round(now)

    def shrink(self, now: float, size: int) -> None:
        """Lower the window to `size`, from which it grows without slow start."""
        self._growth_factor = _GROWTH_FACTOR
        self._start_round(now, _Phase.GROW, min(size, self.size))

    def _hold_window(self, now: float, slot_count: float) -> None:
        ratio = slot_count / (self.slot_count or math.inf)
        is_confirmed = 1 / _MIN_QUEUEING_FACTOR < ratio < _MIN_QUEUEING_FACTOR
        if is_confirmed:  # a low estimate wastes capacity, whereas a high one only adds latency
            slot_count *= max(1, _MAX_ESTIMATE_DECREASE_FACTOR / ratio)
        # Without samples below it, an estimate is only an upper bound.
        is_confirmed &= self._has_probed_downward
        self._is_first_estimate, self._has_probed_downward = self.slot_count is None, False
        longer_count = min(max(2 * self._hold_round_count, _MIN_HOLD_ROUNDS), _MAX_HOLD_ROUNDS)
        self._hold_round_count = longer_count if is_confirmed else 1
        self._remaining_hold_rounds = self._hold_round_count
        self.slot_count, self._growth_factor = slot_count, _GROWTH_FACTOR
        self._start_round(now, _Phase.HOLD, round(_HEADROOM_FACTOR * slot_count))
        # The next test must not rest on the same evidence.
        self._rounds, self._samples_since = deque([[]], _RETAINED_ROUND_COUNT), now

    def _end_round(self, now: float) -> None:
        if self._phase is _Phase.HOLD:
            self._remaining_hold_rounds -= 1
            if self._remaining_hold_rounds:
                self._start_round(now, _Phase.HOLD, self.size)
            elif self._is_first_estimate:
                self._start_round(now, _Phase.GROW, _GROWTH_FACTOR * self.size)
            else:
                self._start_round(now, _Phase.PROBE_DOWNWARD, _DOWNWARD_PROBE_FACTOR * self.size)
        elif self._phase is _Phase.PROBE_DOWNWARD:
            self._has_probed_downward = True
            self._start_round(now, _Phase.GROW, self.size / _DOWNWARD_PROBE_FACTOR * _GROWTH_FACTOR)
        else:
            is_window_used = self._peak_concurrency >= _ROUND_FRACTION * self.size
            if self.slot_count and self.size > _GROWTH_FACTOR**2 * self.slot_count:
                self.slot_count = None
            factor = self._growth_factor if is_window_used else 1
            self._start_round(now, _Phase.GROW, factor * self.size)

    def _start_round(self, now: float, phase: _Phase, size: float) -> None:
        self._phase, self.size = phase, max(1, min(math.ceil(size), self._max_size))
        self._round_started_at = now
        self._round_reply_count = self._peak_concurrency = self._untested_count = 0
        self._rounds.append([])


def estimate_slot_count(samples: Sequence[LatencySample], min_f_statistic: float) -> float | None:
    """Return the concurrency above which latency is proportional to concurrency, if there is one.

    A server with k slots has a latency of `base * max(1, concurrency / k)`. This fits k by least
    squares on logarithms, and returns it if the fit is significantly better than a constant.
    """
    if (count := len(samples)) < _MIN_ROUND_REPLIES:
        return None
    mean = math.fsum(sample.log_latency for sample in samples) / count
    constant_error = math.fsum((sample.log_latency - mean) ** 2 for sample in samples)
    ordered = sorted(samples, reverse=True)
    best_gain, best_slot_count = 0.0, 0
    # Sums over the samples above the candidate, with x = log(concurrency) and y centred.
    sum_x = sum_xx = sum_y = sum_xy = 0.0
    for above_count, (concurrency, log_latency) in enumerate(ordered):
        x, y = math.log(concurrency), log_latency - mean
        excess_sum = sum_x - above_count * x
        excess_square_sum = sum_xx - 2 * x * sum_x + above_count * x * x
        gain = 2 * (sum_xy - x * sum_y) - (excess_square_sum - excess_sum**2 / count)
        if gain > best_gain:
            best_gain, best_slot_count = gain, concurrency
        sum_x, sum_xx, sum_y, sum_xy = sum_x + x, sum_xx + x * x, sum_y + y, sum_xy + x * y
    variance = max((constant_error - best_gain) / (count - 2), _MIN_LOG_LATENCY_VARIANCE)
    is_significant = best_gain > min_f_statistic * variance
    is_large = ordered[0].concurrency >= _MIN_QUEUEING_FACTOR * best_slot_count
    return best_slot_count if is_significant and is_large else None
