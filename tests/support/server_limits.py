"""The ways in which a model server limits its calls, with the time as an argument."""

import heapq
import math
import random
from collections import deque


class ServerLimit:
    """A server without a limit."""

    def get_calls_per_second(self, service_seconds):
        """Return the sustainable rate of calls that each take `service_seconds`."""
        return math.inf

    def admit_call(self, now, service_seconds):
        """Return the latency of a call that arrives at `now`, or None if it is rejected."""
        return service_seconds


class ConcurrencyLimit(ServerLimit):
    """Rejects a call while `slot_count` are running."""

    def __init__(self, slot_count):
        self.slot_count, self.end_times = slot_count, [-math.inf] * slot_count

    def get_calls_per_second(self, service_seconds):
        return self.slot_count / service_seconds

    def admit_call(self, now, service_seconds):
        if self.end_times[0] > now:
            return None
        heapq.heapreplace(self.end_times, now + service_seconds)
        return service_seconds


class SlotQueue(ConcurrencyLimit):
    """Runs `slot_count` calls at once, and queues the others in order."""

    def admit_call(self, now, service_seconds):
        end_time = max(now, self.end_times[0]) + service_seconds
        heapq.heapreplace(self.end_times, end_time)
        return end_time - now


class RateLimit(ServerLimit):
    def __init__(self, calls_per_minute):
        self.calls_per_minute = calls_per_minute

    def get_calls_per_second(self, service_seconds=None):
        return self.calls_per_minute / 60


class TokenBucket(RateLimit):
    """Refills continuously, up to `burst_size` calls."""

    def __init__(self, calls_per_minute, burst_size):
        super().__init__(calls_per_minute)
        self.burst_size, self.level, self.updated_at = burst_size, burst_size, -math.inf

    def admit_call(self, now, service_seconds):
        refill = (now - self.updated_at) * self.get_calls_per_second()
        self.level, self.updated_at = min(self.level + refill, self.burst_size), now
        if self.level < 1:
            return None
        self.level -= 1
        return service_seconds


class SlidingWindow(RateLimit):
    """Counts the calls that it accepted in the last `window_seconds`."""

    def __init__(self, calls_per_minute, window_seconds):
        super().__init__(calls_per_minute)
        self.window_seconds, self.expiry_times = window_seconds, deque()

    def get_expiry_time(self, now):
        return now + self.window_seconds

    def admit_call(self, now, service_seconds):
        while self.expiry_times and self.expiry_times[0] <= now:
            self.expiry_times.popleft()
        if len(self.expiry_times) >= self.get_calls_per_second() * self.window_seconds:
            return None
        self.expiry_times.append(self.get_expiry_time(now))
        return service_seconds


class FixedWindow(SlidingWindow):
    """Resets its count at every multiple of `window_seconds`."""

    def get_expiry_time(self, now):
        return (now // self.window_seconds + 1) * self.window_seconds


class RandomRejections(ServerLimit):
    """Rejects `fraction` of the calls, whatever the load."""

    def __init__(self, fraction):
        self.fraction, self.random = fraction, random.Random(0)

    def admit_call(self, now, service_seconds):
        return None if self.random.random() < self.fraction else service_seconds
