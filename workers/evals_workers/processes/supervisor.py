"""Running a function in a forked child process, and reporting how the child ended."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

from evals_workers.processes import fork

type MessageSender = Callable[[Any], None]
"""Sends a picklable message from the child to `ChildProcess.receive_messages` in the parent."""


@dataclass
class ChildProcess[T]:
    """The parent's handle on a child that `run_in_subprocess` started.

    Attributes:
        has_returned: Whether the function's return value has been received.
        result: That return value.
        exit_code: Set when the `with` block ends; -N stands for signal N. It is meaningful only
            if the function has not returned.
    """

    _pid: int
    _reader: Connection
    has_returned: bool = False
    result: T | None = None
    exit_code: int = 0

    def receive_messages(
        self, should_stop: Callable[[], bool], poll_seconds: float = fork.POLL_INTERVAL_SECONDS
    ) -> Iterator[Any]:
        """Yield messages until the function returns, the child exits or `should_stop()` is true.

        `should_stop` is called after every `poll_seconds` without a message.
        """
        try:
            while not self.has_returned:
                # Descendants of the child may keep the pipe open, so end of file may never come.
                has_exited = fork.has_exited(self._pid)
                if self._reader.poll(0 if has_exited else poll_seconds):
                    self.has_returned, payload = self._reader.recv()
                    if self.has_returned:
                        self.result = payload
                    else:
                        yield payload
                elif has_exited or should_stop():
                    return
        except EOFError, OSError:  # OSError: the pipe closed in the middle of a message
            fork.wait_for_exit(self._pid, should_stop)

    def wait(
        self, should_stop: Callable[[], bool] = lambda: False, *, timeout_seconds: float = math.inf
    ) -> bool:
        """Wait until the function returns or the child exits, and return whether either happened.

        The wait ends early when `should_stop()` is true or after `timeout_seconds`. Messages are
        discarded.
        """
        deadline = time.monotonic() + timeout_seconds
        for _ in self.receive_messages(lambda: should_stop() or time.monotonic() > deadline):
            pass
        return self.has_returned or fork.has_exited(self._pid)

    def terminate(self) -> None:
        """Send SIGTERM to the child."""
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGTERM)


@contextmanager
def run_in_subprocess[T](function: Callable[[MessageSender], T]) -> Iterator[ChildProcess[T]]:
    """Call `function(send_message)` in a forked child, and kill its process group after the block.

    The return value must be picklable. If `function` raises, the child exits with code 1, so it
    should return the errors that the parent needs.
    """
    reader, writer = Pipe(duplex=False)

    def run_child() -> None:
        result = function(lambda message: writer.send((False, message)))
        writer.send((True, result))

    with reader:
        with writer:
            pid = fork.fork_process(run_child)
        child = ChildProcess[T](pid, reader)
        try:
            yield child
        finally:
            child.exit_code = fork.kill_process_group(pid)
