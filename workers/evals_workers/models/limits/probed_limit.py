"""`ProbedLimit`, a limit that rejections lower and accepted calls raise."""

import math
from dataclasses import dataclass

_MIN_PROBE_CALLS, _MAX_PROBE_CALLS = 2.0, 72.0
# Intervals are longer for a limit above this, so that a round trip does not contain many probes.
_MAX_UNSCALED_LIMIT = 32.0
# The first step of a probe is a fraction of the limit, or of its distance from a rejected value.
_PROBE_STEP, _RECOVERY_STEP = 0.02, 0.15
_MAX_GROWTH_FACTOR = 8.0
# A limit that rose by this factor is not yet near the server's, so its interval stays short.
_UNCONVERGED_FACTOR = 1.3
_MAX_ESTIMATE_ERROR_FACTOR = 1.25
_INITIAL_DECREASE_FRACTION = 0.02


@dataclass
class ProbedLimit:
    """A limit that stays at `base` for an interval of accepted calls, and then grows quadratically.

    Each rejection doubles the interval, which bounds the fraction of rejected calls. Growth soon
    leaves a `base` that is too low, and finally removes the limit.

    Attributes:
        is_integer: Whether `base` is a whole number of at least 1.
        call_count: The calls accepted since `base` was set. The owner increments it.
        failure_count: The rejections in a row that came before any growth.
    """

    is_integer: bool
    base: float = math.inf
    call_count: int = 0
    failure_count: int = 0
    _interval_calls: float = _MIN_PROBE_CALLS
    _accepted_value: float = 0.0
    _rejected_value: float = 0.0

    @property
    def value(self) -> float:
        if not self.is_probing:
            return self.base
        recovery_step = _RECOVERY_STEP * (self._rejected_value - self.base)
        step = max(_PROBE_STEP * self.base, recovery_step, int(self.is_integer))
        growth = step * self._count_intervals() ** 2
        return self.base + growth if growth < _MAX_GROWTH_FACTOR * self.base else math.inf

    @property
    def is_probing(self) -> bool:
        return self._count_intervals() >= 1

    def decrease_to(self, estimate: float) -> None:
        """Lower the limit toward `estimate` of the server's limit, after a rejection.

        An estimate from few calls can be far too low, so a value that was accepted for a whole
        interval is given up gradually: by twice as much at each rejection in a row.
        """
        if self.is_probing:
            value, self.failure_count = self.value, 0
            upper_bound = _MAX_ESTIMATE_ERROR_FACTOR * estimate + int(self.is_integer)
            self._accepted_value = min(self.base, upper_bound)
            self._rejected_value = min(value, 2 * estimate)
            max_base = (self.base + value) / 2
        else:
            self._accepted_value *= max(1 - _INITIAL_DECREASE_FRACTION * 2**self.failure_count, 0)
            self.failure_count = min(self.failure_count + 1, 64)
            max_base = self.base
        base = min(max(estimate, self._accepted_value), max_base)
        if base <= _UNCONVERGED_FACTOR * self.base:
            self._interval_calls = min(2 * self._interval_calls, _MAX_PROBE_CALLS)
        self.base, self.call_count = max(math.floor(base), 1) if self.is_integer else base, 0

    def set_measured_value(self, value: float) -> None:
        """Set a `value` that is known to be near the server's limit, so that probes are rare."""
        self.base = self._accepted_value = self._rejected_value = value
        self.call_count, self.failure_count, self._interval_calls = 0, 0, _MAX_PROBE_CALLS

    def remove(self) -> None:
        self.base, self.failure_count = math.inf, 0
        self._accepted_value = self._rejected_value = 0.0

    def _count_intervals(self) -> float:
        return self.call_count / self._interval_calls / max(1, self.base / _MAX_UNSCALED_LIMIT)
