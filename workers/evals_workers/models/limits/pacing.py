"""Per-minute limits, from a suite or from response headers, and the pacer that enforces them."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import NamedTuple

from evals_workers.models.providers import ProviderSpec

# Calls reach the server less evenly than they are sent, and must still be within its limit.
DECLARED_LIMIT_UTILIZATION = 0.96
# The rest of a limit that the server states is left to the other users of the key.
HEADER_LIMIT_UTILIZATION = 0.8
# A call that misses its start time by more than this reserves a new one, to prevent a burst.
MAX_START_DELAY_SECONDS = 0.1
_RESERVATION_WINDOW_SECONDS = 0.1
_INTERVAL_RATIO_SMOOTHING_FACTOR = 0.1
_MIN_CREDIT_LIMIT_SECONDS = 0.05

_HEADER_NAMES_BY_LIMIT = {
    "requests": ("x-ratelimit-limit-requests", "anthropic-ratelimit-requests-limit"),
    "tokens": ("x-ratelimit-limit-tokens", "anthropic-ratelimit-tokens-limit"),
    "input_tokens": ("anthropic-ratelimit-input-tokens-limit",),
    "output_tokens": ("anthropic-ratelimit-output-tokens-limit",),
}


class CallSize(NamedTuple):
    """The tokens of one call, estimated or reported."""

    input_tokens: float
    output_tokens: float


class MinuteLimits(NamedTuple):
    """The amounts that may be used in a minute. 0 is no limit."""

    requests: float = 0
    tokens: float = 0
    input_tokens: float = 0
    output_tokens: float = 0

    @classmethod
    def from_spec(cls, spec: ProviderSpec) -> MinuteLimits:
        limits = spec.requests_per_minute, spec.tokens_per_minute
        return cls(*(DECLARED_LIMIT_UTILIZATION * (limit or 0) for limit in limits))

    @classmethod
    def from_headers(cls, headers: Mapping[str, str], spec: ProviderSpec) -> MinuteLimits:
        """Return the limits that `headers` state, except those that `spec` sets itself."""
        limits = {}
        for limit_name, header_names in _HEADER_NAMES_BY_LIMIT.items():
            is_request_limit = limit_name == "requests"
            if not (spec.requests_per_minute if is_request_limit else spec.tokens_per_minute):
                for header_name in header_names:
                    if header_name in headers and (limit := _parse_limit(headers[header_name])):
                        limits[limit_name] = HEADER_LIMIT_UTILIZATION * limit
        return cls(**limits)

    def compute_interval_seconds(self, size: CallSize) -> float:
        """Return the share of a minute that a call of `size` uses, by the strictest limit."""
        interval_seconds = 60 / self.requests if self.requests else 0
        for limit, token_count in zip(self[1:], (sum(size), *size), strict=True):
            if limit:
                # A call's tokens all count when it starts, so a minute needs room for its last.
                usable_tokens = max(limit - token_count, limit / 2)
                interval_seconds = max(interval_seconds, 60 * token_count / usable_tokens)
        return interval_seconds


class Pacer:
    """Spaces calls evenly, so that `limits` also apply to any part of a minute.

    Each call takes an interval of time that no other process has. `reserve_interval` reserves the
    next free one of a given length, and returns the seconds until it starts.
    """

    def __init__(
        self, reserve_interval: Callable[[float], Awaitable[float]], limits: MinuteLimits
    ) -> None:
        self.limits = limits
        self._reserve_interval, self._lock = reserve_interval, asyncio.Lock()
        self._next_start_time = self._window_end_time = self._deficit_seconds = 0.0
        self._interval_ratio: float | None = None  # actual over estimated, smoothed

    async def wait_for_turn(
        self, estimate: CallSize, waiting_count: int, min_interval_seconds: float = 0
    ) -> float:
        """Wait until a call may start, and return the seconds that `limits` charged for it.

        `waiting_count` is the number of calls, including this one, for which to reserve at once.
        """
        if not (min_interval_seconds or any(self.limits)):
            return 0
        async with self._lock:
            charged_seconds = self.limits.compute_interval_seconds(estimate)
            charged_seconds *= self._interval_ratio or 1
            interval_seconds = charged_seconds + max(self._deficit_seconds, 0)
            self._deficit_seconds = min(self._deficit_seconds, 0)
            await self._wait_for_interval(
                max(interval_seconds, min_interval_seconds), waiting_count
            )
        return charged_seconds

    def record_size(self, size: CallSize, estimate: CallSize, charged_seconds: float) -> None:
        """Correct later intervals for a call whose `size` differed from its `estimate`."""
        if any(self.limits[1:]):
            actual_seconds = self.limits.compute_interval_seconds(size)
            ratio = actual_seconds / self.limits.compute_interval_seconds(estimate)
            previous = self._interval_ratio or ratio
            self._interval_ratio = previous + _INTERVAL_RATIO_SMOOTHING_FACTOR * (ratio - previous)
            # Unused time may offset later overruns. The credit is capped, to prevent a burst.
            max_credit = max(charged_seconds, _MIN_CREDIT_LIMIT_SECONDS)
            overrun_seconds = actual_seconds - charged_seconds if charged_seconds else 0
            self._deficit_seconds = max(self._deficit_seconds + overrun_seconds, -max_credit)

    async def _wait_for_interval(self, interval_seconds: float, waiting_count: int) -> None:
        while True:
            is_stale = monotonic() > self._next_start_time + MAX_START_DELAY_SECONDS
            unused_seconds = 0 if is_stale else self._window_end_time - self._next_start_time
            if unused_seconds < interval_seconds * (1 - 1e-6):
                call_count = _RESERVATION_WINDOW_SECONDS // interval_seconds
                # The unused end of a window is credited, since intervals differ in length.
                interval_seconds -= max(unused_seconds, 0)
                window_seconds = interval_seconds * max(1, min(call_count, waiting_count))
                self._next_start_time = await self._reserve_interval(window_seconds) + monotonic()
                self._window_end_time = self._next_start_time + window_seconds
            start_time = self._next_start_time
            self._next_start_time += interval_seconds
            await asyncio.sleep(start_time - monotonic())
            if monotonic() <= start_time + MAX_START_DELAY_SECONDS:
                return


def _parse_limit(text: str) -> float:
    """Return the number in a header, or 0 unless it is at least 1. Azure sends -1 for unknown."""
    try:
        limit = float(text)
    except ValueError:
        return 0
    return limit if 1 <= limit < math.inf else 0
