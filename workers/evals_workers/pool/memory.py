"""The memory limits of a pool: one for each process, and one for all of them together."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from evals_core.limits import MIB
from evals_workers.pool.process import PoolProcess
from evals_workers.processes import cgroups, fork

DEFAULT_MEMORY_FRACTION = 0.75
# At a control group's limit, Kubernetes kills every process in it, so the pool acts before that.
_MAX_CGROUP_FRACTION = 0.9
_PROCESS_CHECK_INTERVAL_SECONDS = 0.25
# Measuring a process takes about 0.1 ms, so those of a larger pool are measured in rotation.
_MAX_PROCESSES_PER_CHECK = 8


class MemoryMonitor:
    """Marks a process for termination when it, with the commands that it started, uses too much.

    `max_process_bytes` defaults to `DEFAULT_MEMORY_FRACTION` of the machine's memory, or of the
    control group's limit if that is lower.
    """

    def __init__(self, max_process_bytes: int | None) -> None:
        physical_bytes, cgroup = psutil.virtual_memory().total, cgroups.find_memory_cgroup()
        self._cgroup = cgroup if cgroup and cgroup.limit_bytes < physical_bytes else None
        total_bytes = self._cgroup.limit_bytes if self._cgroup else physical_bytes
        self._max_process_bytes = max_process_bytes or int(total_bytes * DEFAULT_MEMORY_FRACTION)
        self._next_process_check_time = 0.0
        self._check_count = 0

    def enforce_limits(self, processes: Sequence[PoolProcess], now: float) -> None:
        if now >= self._next_process_check_time:
            self._next_process_check_time = now + _PROCESS_CHECK_INTERVAL_SECONDS
            self._check_count += 1
            group_count = math.ceil(len(processes) / _MAX_PROCESSES_PER_CHECK) or 1
            for process in processes[self._check_count % group_count :: group_count]:
                self._enforce_process_limit(process)
        if self._cgroup and processes:
            self._enforce_cgroup_limit(self._cgroup, processes)

    def _enforce_process_limit(self, process: PoolProcess) -> None:
        limit_bytes = self._max_process_bytes
        is_suspect = _measure_memory_bytes(process.pid) > limit_bytes
        if is_suspect and _measure_memory_bytes(process.pid, count_shared_once=True) > limit_bytes:
            process.request_kill(
                f"used more than the limit of {limit_bytes // MIB:,} MiB of memory"
            )

    def _enforce_cgroup_limit(
        self, cgroup: cgroups.MemoryCgroup, processes: Sequence[PoolProcess]
    ) -> None:
        """End the largest process of a nearly full group, unless other programs have filled it."""
        if cgroup.read_usage_bytes() > cgroup.limit_bytes * _MAX_CGROUP_FRACTION:
            sizes = {process: _measure_memory_bytes(process.pid) for process in processes}
            if sum(sizes.values()) > cgroup.limit_bytes / 2:
                limit = f"{cgroup.limit_bytes // MIB:,} MiB"
                reason = f"used the most memory when its container was near its limit of {limit}"
                max(sizes, key=sizes.__getitem__).request_kill(reason)


def _measure_memory_bytes(pid: int, count_shared_once: bool = False) -> int:
    """Return the resident memory of child `pid`, its reapers and all their descendants.

    With `count_shared_once`, which is slower, the others count only their private pages.
    """
    total_bytes, pending_pids = 0, [pid, *fork.cleanup_pipes.list_reaper_pids(pid)]
    while pending_pids:
        with suppress(psutil.Error, OSError):  # it has exited
            process = psutil.Process(pending_pids.pop())
            size_bytes = process.memory_info().rss
            if count_shared_once and process.pid != pid:
                with suppress(psutil.AccessDenied):
                    size_bytes = process.memory_full_info().uss
            total_bytes += size_bytes
            pending_pids += _iter_child_pids(process)
    return total_bytes


def _iter_child_pids(process: psutil.Process) -> Iterator[int]:
    """Read the kernel's list where it has one, since psutil visits every process of the machine."""
    if not _HAS_CHILDREN_FILES:
        yield from (child.pid for child in process.children())
        return
    for thread_directory in Path(f"/proc/{process.pid}/task").iterdir():
        with suppress(OSError):
            yield from map(int, (thread_directory / "children").read_bytes().split())


_HAS_CHILDREN_FILES = os.access("/proc/thread-self/children", os.R_OK)
