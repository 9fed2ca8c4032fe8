"""Separating a forked child from the connections, threads and generators of its parent.

A fork copies every object, but shares each socket and file offset, and copies no thread. Two
children would read each other's replies, draw the same numbers, and wait for missing threads.
"""

import ctypes
import fcntl
import gc
import os
import random
import re
import socket
import stat
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from evals_workers.processes import fork

_GNU_OPENMP_PATH_PATTERN = re.compile(rb"/.*/libgomp[^/\n]*$", re.MULTILINE)
_OMP_PAUSE_SOFT = 1


def stop_openmp_threads() -> None:
    """End the idle threads of GNU OpenMP, as PyTorch uses, which a child would wait for forever.

    Call it in the parent. Each process then starts its own threads when it needs them.
    """
    with suppress(OSError):  # only Linux has this file, and this library
        mappings = Path("/proc/self/maps").read_bytes()
        for path in set(_GNU_OPENMP_PATH_PATTERN.findall(mappings)):
            with suppress(AttributeError):  # it is older than GCC 9
                ctypes.CDLL(os.fsdecode(path)).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def detach_descriptors(excluded_fds: Collection[int]) -> None:
    """Stop sharing sockets and read offsets with the parent, except stdio and `excluded_fds`.

    A connection then behaves as if its peer had closed it, so its client reconnects or fails.
    """
    # With a default timeout, wrapping a descriptor would make it non-blocking in the parent too.
    default_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    for fd in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        if fd > 2 and fd not in excluded_fds:
            with suppress(OSError):  # the listing includes its own, closed descriptor
                _detach_descriptor(fd)
    socket.setdefaulttimeout(default_timeout)


def find_reset_actions() -> list[Callable[[], None]]:
    """Return a function for each object that a forked child must reset before it uses it.

    Call it in the parent: visiting every object in a child would copy all of its pages.
    """
    is_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    objects = gc.get_objects()
    if is_frozen:
        gc.freeze()
    resets_by_base = {
        getattr(sys.modules[module_name], class_name): reset
        for (module_name, class_name), reset in _RESETS_BY_CLASS_PATH.items()
        if module_name in sys.modules
    }
    object_types = list(map(type, objects))
    resets_by_type = {
        object_type: reset
        for object_type in set(object_types)
        for base, reset in resets_by_base.items()
        if issubclass(object_type, base)
    }
    matches = compress(objects, map(resets_by_type.__contains__, object_types))
    return [partial(resets_by_type[type(obj)], obj) for obj in matches]


def _detach_descriptor(fd: int) -> None:
    file_mode = os.fstat(fd).st_mode
    if stat.S_ISSOCK(file_mode):
        with socket.socket(fileno=os.dup(fd)) as inherited:
            if inherited.type == socket.SOCK_DGRAM:
                _reopen_datagram_socket(fd, inherited)
            else:
                _disconnect_descriptor(fd)
    elif stat.S_ISREG(file_mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        with open(f"/dev/fd/{fd}", "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(os.lseek(fd, 0, os.SEEK_CUR))
            _replace_descriptor(fd, file.fileno())


def _reopen_datagram_socket(fd: int, inherited: socket.socket) -> None:
    """Give `fd` a new socket with the same peer, since a datagram client never reconnects."""
    with socket.socket(inherited.family, socket.SOCK_DGRAM) as replacement:
        with suppress(OSError):  # it has no peer
            replacement.connect(inherited.getpeername())
        _replace_descriptor(fd, replacement.fileno())


def _disconnect_descriptor(fd: int) -> None:
    replacement, peer = socket.socketpair()
    with replacement, peer:
        _replace_descriptor(fd, replacement.fileno())


def _replace_descriptor(fd: int, replacement_fd: int) -> None:
    os.set_blocking(replacement_fd, os.get_blocking(fd))
    os.dup2(replacement_fd, fd, inheritable=False)


def _reseed_python_generator(generator: random.Random) -> None:
    if generator is not vars(random)["_inst"]:  # Python reseeds the module's own at each fork
        seed = random.Random.getrandbits(generator, 128), *fork.get_lineage()
        random.Random.seed(generator, repr(seed))


def _reseed_numpy_generator(bit_generator: Any) -> None:
    seed = [*bit_generator.random_raw(4).tolist(), *fork.get_lineage()]
    bit_generator.state = type(bit_generator)(seed).state


def _reset_thread_pool(executor: Any) -> None:
    """Return a `ThreadPoolExecutor` to its state before its first task, so it starts threads."""
    executor._threads, executor._work_queue = set(), SimpleQueue()
    executor._idle_semaphore, executor._shutdown_lock = threading.Semaphore(0), threading.Lock()


def _disconnect_subprocess(process: Any) -> None:
    for pipe in filter(None, map(vars(process).get, ("stdin", "stdout", "stderr"))):
        if not pipe.closed:
            _disconnect_descriptor(pipe.fileno())


# Classes are named, so that a library is not imported unless the program already uses it.
_RESETS_BY_CLASS_PATH: dict[tuple[str, str], Callable[[Any], None]] = {
    ("random", "Random"): _reseed_python_generator,
    ("numpy.random", "BitGenerator"): _reseed_numpy_generator,
    ("concurrent.futures.thread", "ThreadPoolExecutor"): _reset_thread_pool,
    ("subprocess", "Popen"): _disconnect_subprocess,
}
