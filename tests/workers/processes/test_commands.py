import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_workers.processes import commands, reaper
from evals_workers.processes.commands import (
    CaptureLimits,
    CommandError,
    CommandScope,
    LineHook,
    OutputCapture,
    run_command,
)
from tests.support.processes import wait_until

# Starts a child in the command's process group, and a daemon in a new session that ignores SIGTERM.
# The pid of each is appended to `pid_file`.
START_DESCENDANTS = """
sleep 300 & echo $! >> {pid_file}
(setsid sh -c 'trap "" TERM; echo $$ >> {pid_file}; exec sleep 300' &)
until [ "$(wc -l < {pid_file})" = 2 ]; do sleep 0.01; done
"""
MACOS_REAPER_SOURCE = """
import os, runpy, subprocess, sys
sys.path.append(sys.argv[1])
import psutil
sys.platform, sys.modules["ctypes"] = "darwin", None
del os.pipe2
runpy.run_path({reaper_path!r}, run_name="__main__")
"""


def list_running_pids(pid_file):
    return [pid for pid in pid_file.read_text().split() if psutil.pid_exists(int(pid))]


def test_shell_command_returns_streams_and_exit_code():
    result = run_command("echo out; echo err >&2; exit 3", timeout_seconds=60)
    expected = "out\n", "err\n", "exited with code 3"
    assert (result.stdout, result.stderr, result.exit_description) == expected


def test_argv_is_not_interpreted_by_shell():
    assert run_command(["printf", "%s", "$(id) *"], timeout_seconds=60).stdout == "$(id) *"


def test_stdin_defaults_to_empty_and_accepts_large_input():
    assert run_command("cat", timeout_seconds=60).stdout == ""
    assert run_command("wc -c", stdin=b"x" * 5_000_000, timeout_seconds=60).stdout == "5000000\n"


def test_command_inherits_no_variable_descriptor_or_ignored_signal(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "not-for-commands")
    assert "JUDGE_KEY" not in run_command("env", timeout_seconds=60).stdout
    open_fds = run_command(["ls", "/proc/self/fd"], timeout_seconds=60).stdout.split()
    assert open_fds == ["0", "1", "2", "3"]
    assert run_command("kill -TERM $$", timeout_seconds=60).exit_code == -signal.SIGTERM


@pytest.mark.parametrize(
    ("command", "cwd"), [(["no-such-program"], None), ("true", "/no/such"), ("a\0b", None)]
)
def test_start_failure_raises_command_error(command, cwd):
    with pytest.raises(CommandError, match="cannot start"):
        run_command(command, cwd=cwd, timeout_seconds=60)


def test_timeout_sends_sigterm_before_sigkill():
    result = run_command("trap 'echo bye; exit' TERM; sleep 300 & wait", timeout_seconds=1)
    assert (result.timed_out, result.stdout) == (True, "bye\n")


def test_scope_cleans_up_descendants_and_directory(tmp_path):
    pid_file = tmp_path / "pids"
    with CommandScope() as scope:
        directory = scope.create_temporary_directory()
        command = START_DESCENDANTS.format(pid_file=pid_file) + "mkdir -p a/b; chmod 0 a"
        assert scope.run(command, cwd=directory, timeout_seconds=60).succeeded
        assert list_running_pids(pid_file) == []
    assert not directory.exists()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_reaper_cleans_up_after_owner_is_killed(tmp_path, signal_number):
    pid_file, ready_file = tmp_path / "pids", tmp_path / "ready"
    command = (
        START_DESCENDANTS.format(pid_file=pid_file) + f"pwd > here; mv here {ready_file}; wait"
    )
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from evals_workers.processes.commands import CommandScope\n"
        "with CommandScope() as scope:\n"
        f"    scope.run({command!r}, cwd=scope.create_temporary_directory(), timeout_seconds=300)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as owner:
        while not ready_file.exists():
            assert owner.poll() is None
            time.sleep(0.01)
        owner.send_signal(signal_number)
        owner.communicate()
    assert list_running_pids(pid_file) == []
    assert not Path(ready_file.read_text().strip()).exists()


def test_threads_run_commands_concurrently():
    def echo_number(number):
        return run_command(f"echo {number}", timeout_seconds=60).stdout

    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(echo_number, range(40))
    assert list(outputs) == [f"{number}\n" for number in range(40)]


def test_large_output_is_truncated_after_line_hook():
    lines = []
    command = "echo start; head -c 50000000 /dev/zero; echo; echo MARK; yes | head -c 50000000"
    tracemalloc.start()
    result = run_command(command, on_line=LineHook(lines.append, b"MARK"), timeout_seconds=120)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert lines == [b"MARK"]
    assert (len(result.stdout), result.is_truncated) == (200_000, True)
    assert result.stdout.startswith("start\n")
    assert result.stdout[20_000:].startswith("\n[… cut: 100,000,012 characters")
    assert peak_bytes < 8_000_000


@given(st.text("ab\né€", max_size=300), st.integers(1, 40))
def test_capture_is_independent_of_chunk_size(text, chunk_size):
    lines, data = [], text.encode()
    limits = CaptureLimits(max_chars=100, head_chars=10)
    capture = OutputCapture(limits, LineHook(lines.append, b"a"))
    for start in range(0, len(data), chunk_size):
        capture.write(data[start : start + chunk_size])
    captured = capture.finalize_text()
    assert lines == [line for line in data.split(b"\n") if b"a" in line]
    if len(text) <= 100:
        assert captured == text
    else:
        assert (len(captured), captured[:10], captured[-40:]) == (100, text[:10], text[-40:])


@pytest.mark.parametrize("repeat_count", [30, 30_000])
@pytest.mark.parametrize("offset", range(7))
def test_truncation_does_not_split_secret(repeat_count, offset):
    def redact_secret(text):
        return text.replace("SECRET", "***")

    capture = OutputCapture(CaptureLimits(max_chars=100, head_chars=10, redact=redact_secret))
    data = b"." * offset + b"SECRET " * repeat_count
    for start in range(0, len(data), 1000):
        capture.write(data[start : start + 1000])
    assert not set("SECRT") & set(capture.finalize_text())


def test_reaper_ends_descendants_without_linux_interfaces(tmp_path, monkeypatch):
    script = tmp_path / "macos_reaper.py"
    script.write_text(MACOS_REAPER_SOURCE.format(reaper_path=reaper.__file__))
    monkeypatch.setattr(reaper, "__file__", str(script))
    monkeypatch.setattr(commands, "_reaper_pool", commands._ReaperPool())
    pid_file = tmp_path / "pids"
    orphan = f"""sh -c 'trap "" TERM; exec sleep 300' & echo $! >> {pid_file}"""
    assert run_command(orphan, timeout_seconds=60).succeeded
    new_session = f"setsid sleep 300 & echo $! >> {pid_file}; wait"
    assert run_command(new_session, timeout_seconds=0.3).timed_out
    commands._reaper_pool.close_inherited_sockets()
    assert len(pid_file.read_text().split()) == 2
    wait_until(lambda: not any(map(is_sleeping, pid_file.read_text().split())), timeout_seconds=10)


def is_sleeping(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
