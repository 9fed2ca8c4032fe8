"""Forked child processes that exit with their parent, and the resource limits of a process."""

import ctypes
import gc
import math
import os
import resource
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from evals_workers.processes import cgroups

POLL_INTERVAL_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1
_CLEANUP_TIMEOUT_SECONDS = 3.0
_MIN_OPEN_FILE_LIMIT = 8192
_PIPE_BUFFER_BYTES = 65536
# The signals that a command line, a Celery worker or another host program handles for itself.
_HOST_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1)

_fork_numbers = count(1)
_lineage: list[int] = []


class CleanupPipes:
    """The pipes through which a parent waits for the cleanup after a forked child.

    The child passes the write end to its reapers, which exit after they have cleaned up, so the
    read end hangs up when cleanup is complete. Each reaper also writes its pid, since it leaves
    the child's process tree. The one instance lives as long as the process, as the descriptors do,
    and a forked child inherits both.
    """

    def __init__(self) -> None:
        self.write_fds: list[int] = []
        """The write end for this process and for each forked ancestor. Open until exit."""
        self._read_fds_by_pid: dict[int, int] = {}
        self._reaper_pids_by_pid: dict[int, list[int]] = {}

    def fork_with_pipe(self) -> int:
        """Call `os.fork`, and keep the read end of a new pipe in the parent."""
        read_fd, write_fd = os.pipe()
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        if pid := os.fork():
            os.close(write_fd)
            self._read_fds_by_pid[pid] = read_fd
        else:
            self.write_fds.append(write_fd)
        return pid

    def list_reaper_pids(self, pid: int) -> list[int]:
        """Return the pids of the running reapers that child `pid` has started."""
        with suppress(BlockingIOError):
            self._read_reaper_pids(pid)
        running_pids = []
        for reaper_pid in self._reaper_pids_by_pid.get(pid, []):
            with suppress(OSError):  # it has exited, and another process may later get its pid
                os.kill(reaper_pid, 0)
                running_pids.append(reaper_pid)
        self._reaper_pids_by_pid[pid] = running_pids
        return running_pids

    def wait_for_cleanup(self, pid: int) -> None:
        """Wait until the pipe of child `pid` hangs up or the cleanup timeout expires."""
        if pid in self._read_fds_by_pid:
            poller, deadline = select.poll(), time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
            poller.register(self._read_fds_by_pid[pid], select.POLLIN)
            while poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                if not self._read_reaper_pids(pid):
                    break
            os.close(self._read_fds_by_pid.pop(pid))
            self._reaper_pids_by_pid.pop(pid, None)

    def _read_reaper_pids(self, pid: int) -> bool:
        """Read once from the pipe of child `pid`, and return False if it has hung up."""
        data = os.read(self._read_fds_by_pid[pid], _PIPE_BUFFER_BYTES)
        self._reaper_pids_by_pid.setdefault(pid, []).extend(map(int, data.split()))
        return bool(data)


cleanup_pipes = CleanupPipes()


def fork_process(function: Callable[[], object]) -> int:
    """Call `function` in a child process that leads a new process group, and return its pid.

    Forking preserves the code exactly as it was loaded, including closures and notebook cells.
    The child exits with code 0 if `function` returns and with code 1 if it raises. The caller
    must reap it with `kill_process_group`.
    """
    parent_pid, fork_number = os.getpid(), next(_fork_numbers)
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    if pid := cleanup_pipes.fork_with_pipe():
        return pid
    exit_code = 1
    try:
        _lineage.append(fork_number)
        _initialize_child_process()
        if os.getppid() == parent_pid:  # the parent may have exited before the signal was set
            function()
            exit_code = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def get_lineage() -> tuple[int, ...]:
    """Return the number of each `fork_process` call that led to this process.

    Unlike a pid, it is the same each time that a program runs.
    """
    return tuple(_lineage)


def _initialize_child_process() -> None:
    os.setsid()
    set_parent_death_signal()
    signal.set_wakeup_fd(-1)
    for signal_number in _HOST_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # The parent's stdout is reserved for results, so a scorer's output goes to stderr.
    os.dup2(2, 1)
    sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    # Collecting inherited objects would copy their pages and close the parent's files.
    gc.freeze()
    gc.enable()


def set_parent_death_signal() -> None:
    """Make Linux send SIGKILL to this process when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_process_group(pid: int) -> int:
    """Kill and reap child `pid` and its group, wait for their cleanup, and return its exit code."""
    for send_signal in os.kill, os.killpg:  # the child may not have created its group yet
        with suppress(ProcessLookupError, PermissionError):
            send_signal(pid, signal.SIGKILL)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # the host program has already reaped the child
        return -signal.SIGKILL
    finally:
        cleanup_pipes.wait_for_cleanup(pid)


def has_exited(pid: int) -> bool:
    """Return whether child `pid` has exited, without reaping it."""
    try:
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return True


def wait_for_exit(pid: int, should_stop: Callable[[], bool] = lambda: False) -> bool:
    """Wait until child `pid` exits or `should_stop()` is true, and return whether it exited."""
    while not has_exited(pid):
        if should_stop():
            return False
        time.sleep(POLL_INTERVAL_SECONDS)
    return True


def describe_exit_status(exit_code: int) -> str:
    """Return a phrase to follow the name of a process, such as "exited with code 3".

    An `exit_code` of -N stands for signal N: "was ended by signal 11 (SIGSEGV)".
    """
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    signal_name = f" ({signal.Signals(-exit_code).name})" if -exit_code in signal.Signals else ""
    return f"was ended by signal {-exit_code}{signal_name}"


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files for concurrent requests, as far as the hard limit allows.

    The limit is process-wide: call this only where a process starts, or for a call outside a run.
    """
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft_limit < _MIN_OPEN_FILE_LIMIT:
        soft_limit = hard_limit if 0 <= hard_limit < _MIN_OPEN_FILE_LIMIT else _MIN_OPEN_FILE_LIMIT
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def get_cpu_limit() -> int:
    """Return the number of usable cores, capped by the CPU quotas of the control groups."""
    return min([os.process_cpu_count() or 1, *map(math.ceil, cgroups.iter_cpu_quotas())])
