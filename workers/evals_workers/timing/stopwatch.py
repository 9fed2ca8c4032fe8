"""`Stopwatch`, the only code that reads a clock around the calls of an implementation.

It imports only the standard library, because the `speedup` scorer mounts it in its sandbox.
"""

import gc
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType

TYPE_CHECKING = False  # avoids importing `typing`, for start-up time
if TYPE_CHECKING:
    from typing import Any

NanosecondClock = Callable[[], int]
"""Returns monotonic nanoseconds."""

DEFAULT_CLOCK: NanosecondClock = time.perf_counter_ns
# Other threads may use this much CPU time, so that a heartbeat does not count as parallel work.
_MAX_OTHER_THREAD_CPU_RATIO = 0.01
_MAX_PADDING_FRAMES = 32


class Stopwatch:
    """Accumulates the time of one batch, which may run in several segments.

    Attributes:
        elapsed_ns: The total time of the timed loops.
        waited_ns: The part of `elapsed_ns` for which the thread was preempted. It is None if that
            cannot be separated from other waiting: if a call blocked, or used a thread or a device.
    """

    def __init__(
        self,
        clock: NanosecondClock = DEFAULT_CLOCK,
        synchronize: Callable[[], object] | None = None,
        collect_garbage: bool = False,
    ) -> None:
        self._clock = clock
        self._synchronize = synchronize
        self._collect_garbage = collect_garbage
        self.elapsed_ns = 0
        is_cpu_timed = clock is DEFAULT_CLOCK and synchronize is None
        self.waited_ns: int | None = 0 if is_cpu_timed and has_high_resolution_cpu_clock() else None
        # The interpreter specializes a call site for its callee, so each batch gets a code object.
        loop = _run_timed_loop if synchronize is None else _run_synchronized_loop
        self._timed_loop = FunctionType(loop.__code__.replace(), globals())
        # Stack and heap addresses can change a time by 20%, and would bias every block in the same
        # direction. Random padding for each batch turns that bias into noise.
        depth, int_count, bytes_count = os.urandom(3)
        self._padding_frame_count = depth % _MAX_PADDING_FRAMES
        ints, sizes = range(1000, 1000 + 4 * int_count), os.urandom(bytes_count)
        self._heap_padding = [*ints, *map(bytes, sizes)]

    def measure_calls(self, function: Callable[[Any], Any], inputs: Iterable[Any]) -> Any:
        """Time `function` on each of `inputs`, which must not be empty. Return the last result."""
        run_loop = partial(self._timed_loop, function, inputs, self._clock, self._synchronize)
        should_pause_gc = gc.isenabled() and not self._collect_garbage
        if should_pause_gc:
            gc.disable()
        try:
            switch_count = _count_voluntary_context_switches()
            # The thread's interval encloses the process's, so only other threads can exceed it.
            thread_ns, process_ns = time.thread_time_ns(), time.process_time_ns()
            elapsed_ns, result = _call_with_stack_padding(self._padding_frame_count, run_loop)
            process_ns = time.process_time_ns() - process_ns
            thread_ns = time.thread_time_ns() - thread_ns
            has_blocked = _count_voluntary_context_switches() != switch_count
        finally:
            if should_pause_gc:
                gc.enable()
        self.elapsed_ns += elapsed_ns
        if has_blocked or process_ns > thread_ns * (1 + _MAX_OTHER_THREAD_CPU_RATIO):
            self.waited_ns = None
        elif self.waited_ns is not None:
            self.waited_ns += max(0, elapsed_ns - thread_ns)
        return result

    def add_elapsed_time(self, elapsed_ns: int) -> None:
        """Add a duration that was measured externally, whose wait time is unknown."""
        self.elapsed_ns += elapsed_ns
        self.waited_ns = None


def _call_with_stack_padding(frame_count: int, function: Callable[[], Any]) -> Any:
    """Call `function` below `frame_count` frames. Recursing through `map` grows the C stack too."""
    if not frame_count:
        return function()
    return next(map(_call_with_stack_padding, [frame_count - 1], [function], strict=True))


def _run_timed_loop(function: Any, inputs: Any, clock: NanosecondClock, _: None) -> tuple[int, Any]:
    start_ns = clock()
    for input in inputs:
        result = function(input)
    return clock() - start_ns, result


def _run_synchronized_loop(
    function: Any, inputs: Any, clock: NanosecondClock, synchronize: Any
) -> tuple[int, Any]:
    synchronize()
    start_ns = clock()
    for input in inputs:
        result = function(input)
    synchronize()
    return clock() - start_ns, result


def _count_voluntary_context_switches() -> int:
    scope = resource.RUSAGE_THREAD if sys.platform == "linux" else resource.RUSAGE_SELF
    return resource.getrusage(scope).ru_nvcsw


def has_high_resolution_cpu_clock() -> bool:
    """Return False on emulated kernels, which count CPU time in ticks longer than a batch."""
    return time.thread_time_ns() < time.thread_time_ns() < time.thread_time_ns()
