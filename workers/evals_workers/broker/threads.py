"""The threads that talk to Redis, so that no kind of traffic waits behind another."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from evals_workers.broker.client import RETRY_INTERVAL_SECONDS, RedisClient

ErrorHandler = Callable[[Exception], None]
"""Receives an exception that is not a Redis error, in the thread that it has ended."""


class RedisThread(ABC):
    """Calls `run_step` repeatedly in a daemon thread, and retries it during a Redis outage."""

    def __init__(self, client: RedisClient, on_error: ErrorHandler) -> None:
        self._client, self._on_error = client, on_error
        self._wakeup_event = threading.Event()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name=type(self).__name__, daemon=True)

    @abstractmethod
    def run_step(self) -> float | None:
        """Do the pending work. Return the seconds until the next step, or None to await `wake`."""

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wakeup_event.set()

    def stop(self) -> None:
        """Make the thread exit after its current step."""
        self._is_stopped = True
        self.wake()

    def join(self, timeout_seconds: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout_seconds)

    def _run(self) -> None:
        try:
            while not self._is_stopped:
                has_failed = True
                with self._client.suppress_errors(self):
                    delay_seconds = self.run_step()
                    has_failed = False
                if has_failed:
                    time.sleep(RETRY_INTERVAL_SECONDS)
                else:
                    self._wakeup_event.wait(delay_seconds)
                self._wakeup_event.clear()
        except Exception as error:
            # Closing the client under a step that is still running raises arbitrary errors.
            if not self._is_stopped:
                self._on_error(error)
