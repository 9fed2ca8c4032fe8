"""The reaper: a process that starts commands for its owner, and cleans up after the owner exits.

The owner cannot handle SIGKILL, but the reaper sees the owner's end of their socket close. As a
child subreaper on Linux it also adopts orphans, so it finds a daemon that left its command's
process group. This module runs as a script. It starts with only the standard library, and little of
that, because the first command waits for its start-up.
"""

import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False  # importing `typing` would slow start-up
if TYPE_CHECKING:
    from typing import Any

_TERMINATION_GRACE_SECONDS = 1.0
# Shorter, because a command's final output has no reader after the owner has exited.
_ORPHAN_GRACE_SECONDS = 0.1
_KILL_RETRY_SECONDS = 0.05
_MAX_SELECT_TIMEOUT_SECONDS = 3600.0
_PR_SET_CHILD_SUBREAPER = 36


def send_message(connection: socket.socket, message: Any, fds: tuple[int, ...] = ()) -> None:
    """Send a length-prefixed, marshalled `message`, and up to three file descriptors."""
    body = marshal.dumps(message)
    socket.send_fds(connection, [len(body).to_bytes(4)], fds)
    connection.sendall(body)


def receive_message(connection: socket.socket) -> tuple[Any, list[int]]:
    """Return the next message and its file descriptors, or raise EOFError if the peer closed."""
    header, fds, _, _ = socket.recv_fds(connection, 4, 3)
    size, body = int.from_bytes(header), b""
    while len(body) < size and (chunk := connection.recv(size - len(body))):
        body += chunk
    return marshal.loads(body), fds


def remove_directory(path: str) -> None:
    """Remove the tree at `path`, regardless of its depth and permissions."""
    with suppress(OSError):
        os.rmdir(path)  # noqa: PTH106
    for argv in (["rm", "-rf"], ["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
        if os.path.lexists(path):
            subprocess.run([*argv, path], stderr=subprocess.DEVNULL, check=False)


class ProcessReaper:
    """Serves the requests of one owner, and tracks the directories and processes to clean up."""

    def __init__(self, owner_socket: socket.socket) -> None:
        self._owner_socket = owner_socket
        self._directories: list[str] = []
        self._command_pid = 0
        self._exit_code: int | None = None
        self._wakeup_fd, wakeup_write_fd = os.pipe()
        os.set_blocking(wakeup_write_fd, False)
        signal.set_wakeup_fd(wakeup_write_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve_requests(self) -> None:
        """Reply to requests until the owner's socket closes, then clean up."""
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    reply = self._handle_request(*receive_message(self._owner_socket))
                    send_message(self._owner_socket, reply)
        finally:
            self._terminate_descendants(_ORPHAN_GRACE_SECONDS)
            self._remove_directories()

    def _handle_request(self, request: Any, fds: list[int]) -> Any:
        """Return the reply. For "run" it is an error message, or follows a message with the pid."""
        match request:
            case ("add_directory", directory):
                self._directories.append(directory)
            case ("remove_directories",):
                self._remove_directories()
            case ("run", program, argv, env, cwd, timeout_seconds):
                start_time = time.monotonic()
                try:
                    self._start_command(argv, fds, executable=program, env=env, cwd=cwd)
                except (OSError, ValueError) as error:
                    return str(error)
                send_message(self._owner_socket, self._command_pid)
                return self._wait_for_command(start_time, timeout_seconds)
        return None

    def _start_command(self, argv: list[str], fds: list[int], **options: Any) -> None:
        options |= zip(("stdin", "stdout", "stderr"), fds, strict=True)
        try:
            # Not os.posix_spawn, which cannot start a session in conda's builds of Python.
            process = subprocess.Popen(argv, start_new_session=True, **options)
            process.returncode = 0  # keeps Popen from reaping it before `_reap_children` does
            self._command_pid, self._exit_code = process.pid, None
        finally:
            for fd in fds:
                os.close(fd)

    def _wait_for_command(self, start_time: float, timeout: float) -> tuple[int | None, float]:
        """Return the exit code, which is None after `timeout` seconds, and the duration."""
        while self._reap_children() and self._exit_code is None:
            if (remaining_seconds := start_time + timeout - time.monotonic()) <= 0:
                break
            if self._owner_socket in self._wait_for_events(remaining_seconds, self._owner_socket):
                raise EOFError
        result = self._exit_code, time.monotonic() - start_time
        self._terminate_descendants(_TERMINATION_GRACE_SECONDS)
        return result

    def _terminate_descendants(self, grace_seconds: float) -> None:
        """Signal by process group, which also reaches the orphans that macOS does not reparent."""
        group_ids = self._list_descendant_groups() | {self._command_pid} - {0}
        group_ids = _signal_process_groups(group_ids, signal.SIGTERM)
        deadline = time.monotonic() + grace_seconds
        while (self._reap_children() or group_ids) and time.monotonic() < deadline:
            self._wait_for_events(_KILL_RETRY_SECONDS)
            self._reap_children()
            group_ids = _signal_process_groups(group_ids, 0)
        _signal_process_groups(group_ids, signal.SIGKILL)
        while self._reap_children():
            _signal_process_groups(self._list_descendant_groups(), signal.SIGKILL)
            self._wait_for_events(_KILL_RETRY_SECONDS)
        self._command_pid = 0

    def _list_descendant_groups(self) -> set[int]:
        """Return the process group of every descendant. Each command has a session of its own."""
        if not self._reap_children():
            return set()
        import psutil  # start-up time: most commands leave no process behind

        group_ids = set()
        for descendant in psutil.Process().children(recursive=True):
            with suppress(ProcessLookupError):
                group_ids.add(os.getpgid(descendant.pid))
        return group_ids - {os.getpgrp()}

    def _reap_children(self) -> bool:
        """Reap the children that have exited, and return whether any child remains."""
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return True
                if pid == self._command_pid:
                    self._exit_code = os.waitstatus_to_exitcode(status)
        return False

    def _wait_for_events(self, timeout_seconds: float, *sockets: socket.socket) -> list[Any]:
        """Wait for a signal or for one of `sockets`, and return the sources that are readable."""
        sources: list[Any] = [self._wakeup_fd, *sockets]
        timeout_seconds = min(timeout_seconds, _MAX_SELECT_TIMEOUT_SECONDS)
        readable, _, _ = select.select(sources, [], [], timeout_seconds)
        if self._wakeup_fd in readable:
            os.read(self._wakeup_fd, 4096)
        return readable

    def _remove_directories(self) -> None:
        while self._directories:
            remove_directory(self._directories.pop())


def _signal_process_groups(group_ids: set[int], signal_number: int) -> set[int]:
    """Send a signal to each group, and return the groups that still have a process."""
    live_group_ids = set()
    for group_id in group_ids:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group_id, signal_number)
            live_group_ids.add(group_id)
    return live_group_ids


def main() -> None:
    """Serve the socket on stdin.

    The arguments are the directory that contains psutil, and the write ends of the owner's cleanup
    pipes, of which the last leads to the owner's parent.
    """
    if os.fork():  # leave the owner's process tree, so as to survive a kill of that whole tree
        os._exit(0)
    for signal_number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, lambda *_: None)  # commands would inherit SIG_IGN
    sys.path.append(sys.argv[1])
    cleanup_fds = list(map(int, sys.argv[2:]))
    for cleanup_fd in cleanup_fds:  # they must close when the reaper exits
        os.set_inheritable(cleanup_fd, False)
    if cleanup_fds:
        with suppress(OSError):  # the parent does not read the pipe, or has exited
            os.write(cleanup_fds[-1], b"%d " % os.getpid())
    if sys.platform == "linux":
        import ctypes  # after the fork, to shorten the start-up that the owner waits for

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ProcessReaper(socket.socket(fileno=sys.stdin.fileno())).serve_requests()
    os._exit(0)


if __name__ == "__main__":
    main()
