"""The child process that runs generated code, isolated from the process that tests it."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from evals_workers.sandbox.guest.rpc import RpcConnection


class CandidateProcess:
    """The parent's handle on the child.

    The child is a fork, so create it before reading anything that the candidate must not see.
    """

    TEST_MODULE_NAME = "__main__"
    """The module of the only classes whose instances' attributes the candidate can access."""

    def __init__(self) -> None:
        child_read_fd, parent_write_fd = os.pipe()
        parent_read_fd, child_write_fd = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            os.close(parent_write_fd)
            os.close(parent_read_fd)
            _run_child(child_read_fd, child_write_fd)
        os.close(child_read_fd)
        os.close(child_write_fd)
        self.connection = RpcConnection(parent_read_fd, parent_write_fd, _is_request_allowed)

    def load_source(self, source: str) -> set[str]:
        """Execute `source` in the child, and return the names that it defined."""
        return set(self.connection.remote_root(source))

    def get_attribute(self, name: str) -> Any:
        """Return a copy of, or a proxy for, the global `name` of the loaded source."""
        return self.connection.remote_root(None, name)

    def kill_and_check_cpu_limit(self, max_cpu_seconds: float) -> bool:
        """Kill the child, and return whether its CPU time limit had already killed it."""
        os.kill(self._pid, signal.SIGKILL)
        _, status, usage = os.wait4(self._pid, 0)
        # CPU time is charged in whole ticks, so on a busy machine the limit is enforced early.
        is_near_limit = usage.ru_utime + usage.ru_stime > max_cpu_seconds / 2
        return is_near_limit and os.waitstatus_to_exitcode(status) == -signal.SIGKILL


def redirect_stdio_to_devnull() -> None:
    devnull_fd = os.open(os.devnull, os.O_RDWR)
    for standard_fd in range(3):
        os.dup2(devnull_fd, standard_fd)
    os.close(devnull_fd)


def _run_child(read_fd: int, write_fd: int) -> NoReturn:
    with suppress(BaseException):
        redirect_stdio_to_devnull()
        connection = RpcConnection(read_fd, write_fd, lambda *_: True, _make_solution_accessor())
        connection.serve_until_response()
    os._exit(0)


def _make_solution_accessor() -> Callable[..., Any]:
    """Return the child's root object, which serves `load_source` and `get_attribute`."""
    module = sys.modules["solution"] = type(sys)("solution")

    def serve_solution_request(source: str | None, name: str = "") -> Any:
        if source is None:
            return getattr(module, name)
        exec(compile(source, "solution.py", "exec"), vars(module))
        return list(vars(module))

    return serve_solution_request


def _is_request_allowed(operation: str, args: list[Any]) -> bool:
    """Let the candidate use its arguments, but not follow attributes into the parent's state."""
    if operation in ("getattr", "setattr"):
        target, name = args[:2]
        is_test_object = type(target).__module__ == CandidateProcess.TEST_MODULE_NAME
        return type(name) is str and not name.startswith("_") and is_test_object
    return True
