"""Advisory file locks (`flock`), which the kernel releases however their process exits."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from evals_core.errors import EvalError

# Longer than the probe in `is_file_locked`, and than a killed process's children take to exit.
_LOCK_TIMEOUT_SECONDS = 0.5
_RETRY_INTERVAL_SECONDS = 0.01


@contextmanager
def acquire_file_lock(path: Path, busy_error: EvalError) -> Iterator[None]:
    """Lock `path` exclusively for the block, or raise `busy_error` if it is already locked.

    The lock file is created before the block and removed after it.
    """
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while True:
        with open(path, "a", opener=partial(os.open, mode=0o600)) as file:
            is_acquired = _lock_descriptor(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A lock on a file that its previous owner has just unlinked would exclude no process.
            if is_acquired and os.fstat(file.fileno()).st_nlink:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
        if time.monotonic() > deadline:
            raise busy_error
        time.sleep(_RETRY_INTERVAL_SECONDS)


def wait_for_lock(path: Path, *, create: bool = False) -> ExitStack:
    """Block until the file or directory `path` is locked, and return a context that unlocks it.

    The lock is exclusive, and `path` is never removed. With `create`, a missing `path` is created
    as a file that every user can lock.
    """
    with ExitStack() as stack:
        try:  # without O_CREAT, which the kernel refuses for another user's file in /tmp
            fd = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            if not create:
                raise
            fd = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW)
            os.fchmod(fd, 0o444)
        stack.callback(os.close, fd)
        _lock_descriptor(fd, fcntl.LOCK_EX)
        return stack.pop_all()


def is_file_locked(path: Path) -> bool:
    """Return whether `path` is locked exclusively.

    The probe takes a shared lock, so that concurrent probes do not detect each other.
    """
    try:
        with path.open() as file:
            return not _lock_descriptor(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False


def _lock_descriptor(fd: int, operation: int) -> bool:
    """Call `flock`, and return False if a non-blocking `operation` conflicts with another lock."""
    try:
        fcntl.flock(fd, operation)
    except BlockingIOError:
        return False
    return True
