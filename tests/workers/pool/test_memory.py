"""The memory limits of one process with its commands, and of a whole control group."""

import subprocess
import sys
import time

import psutil
import pytest

from evals_core.limits import MIB
from evals_workers.pool import memory
from evals_workers.pool.process import PoolProcess
from evals_workers.processes import cgroups, fork
from evals_workers.processes.commands import run_command
from tests.support.processes import wait_until

ALLOCATING_COMMAND = [sys.executable, "-c", "import time; data = b'x' * 2**27; time.sleep(60)"]


@pytest.fixture
def start_process():
    processes = []

    def fork_child(function):
        processes.append(PoolProcess("serial", lambda *_: function()))
        return processes[-1]

    yield fork_child
    for process in processes:
        process.kill()
        process.framed_socket.socket.close()


def get_resident_bytes():
    return psutil.Process().memory_info().rss


def is_over_limit(monitor, processes):
    monitor.enforce_limits(processes, time.monotonic())
    return [process.should_terminate(0) for process in processes]


@pytest.mark.parametrize("has_children_files", [True, False])
def test_process_limit_counts_commands(start_process, monkeypatch, has_children_files):
    if not has_children_files:
        monkeypatch.setattr(memory, "_HAS_CHILDREN_FILES", False)
    # A forked child starts without its parent's file-backed pages, such as those of libraries.
    file_backed_bytes = psutil.Process().memory_info().shared
    monitor = memory.MemoryMonitor(get_resident_bytes() - file_backed_bytes + 64 * MIB)
    processes = [
        start_process(lambda: subprocess.run(ALLOCATING_COMMAND)),
        start_process(lambda: run_command(ALLOCATING_COMMAND, timeout_seconds=60)),
        start_process(lambda: fork.wait_for_exit(fork.fork_process(lambda: time.sleep(60)))),
    ]
    wait_until(lambda: is_over_limit(monitor, processes)[:2] == [True, True], timeout_seconds=20)
    assert not processes[2].should_terminate(0)


def test_largest_process_is_ended_before_container_is_full(start_process, monkeypatch, tmp_path):
    limit_bytes = 2 * get_resident_bytes() + 128 * MIB
    cgroup = cgroups.MemoryCgroup(tmp_path, limit_bytes, ("anon",))
    monkeypatch.setattr(cgroups, "find_memory_cgroup", lambda: cgroup)
    monitor, marker = memory.MemoryMonitor(None), tmp_path / "allocated"

    def allocate_memory():
        data = b"x" * 32 * MIB
        marker.touch()
        time.sleep(len(data))

    processes = [start_process(lambda: time.sleep(60)), start_process(allocate_memory)]
    wait_until(marker.exists)
    (tmp_path / "memory.stat").write_text(f"anon {limit_bytes * 8 // 10}\nfile {limit_bytes}\n")
    assert is_over_limit(monitor, processes) == [False, False]
    (tmp_path / "memory.stat").write_text(f"anon {limit_bytes * 95 // 100}\n")
    assert is_over_limit(monitor, processes[:1]) == [False]
    assert is_over_limit(monitor, processes) == [False, True]
