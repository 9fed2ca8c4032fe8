import socket
import textwrap

import psutil
import pytest

from evals_workers.sandbox import bubblewrap
from evals_workers.sandbox.bubblewrap import Sandbox, SandboxUnavailableError


@pytest.fixture
def run_source(tmp_path):
    def run_source(source, *, stdin=None, files=None, **limits):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        return Sandbox(**limits).run_script(script, timeout_seconds=60, stdin=stdin, files=files)

    return run_source


def test_script_reads_stdin_and_imports_mounted_files(run_source, tmp_path):
    (tmp_path / "other.py").write_text("WORD = 'é'")
    source = "import helper; print(input(), helper.WORD); raise SystemExit(3)"
    result = run_source(source, stdin=b"hi", files={"helper.py": tmp_path / "other.py"})
    assert (result.exit_code, result.stdout, result.stderr) == (3, "hi é\n", "")


def test_host_files_and_environment_are_hidden(run_source, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "1")
    (tmp_path / "private").touch()
    paths = [str(tmp_path / "private"), __file__]
    source = f"import os; print(any(map(os.path.exists, {paths})), 'PRIVATE' in os.environ)"
    assert run_source(source).stdout == "False False\n"


def test_host_loopback_server_is_unreachable(run_source):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = run_source(f"import socket; socket.create_connection({server.getsockname()})")
    assert "ConnectionRefusedError" in result.stderr


def test_writes_are_confined_to_size_limited_tmpfs(run_source):
    assert run_source("open('note', 'w').write('x')").succeeded
    assert "Read-only" in run_source("open('/sandbox/note', 'w')").stderr
    source = "for index in range(9): open(str(index), 'w').write('x' * 10**7)"
    assert "No space" in run_source(source).stderr


def test_memory_is_limited(run_source):
    assert "MemoryError" in run_source("bytearray(200 * 2**20)", max_memory_mb=128).stderr


def test_process_count_is_limited(run_source):
    source = """
        import os, signal
        for count in range(2, 20):
            if not os.fork():
                signal.pause()
            print(count, flush=True)
    """
    result = run_source(source, max_processes=4)
    assert "BlockingIOError" in result.stderr
    assert int(result.stdout.split()[-1]) <= 4


def test_cpu_time_is_limited(run_source):
    assert run_source("while True: pass", max_cpu_seconds=1).exit_code == 137


def test_timeout_kills_all_processes(run_source, tmp_path):
    script = tmp_path / "sleeps_past_its_timeout.py"
    script.write_text("import os, time; os.fork(); time.sleep(600)")
    assert Sandbox().run_script(script, timeout_seconds=2).timed_out
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not [command for command in commands if f"/sandbox/{script.name}" in command]


def test_site_packages_are_importable_only_if_allowed(run_source):
    assert "ModuleNotFoundError" in run_source("import rfc8785").stderr
    assert run_source("import rfc8785", allow_site_packages=True).succeeded


def test_missing_bubblewrap_raises_sandbox_unavailable(run_source, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    bubblewrap._should_drop_root.cache_clear()
    with pytest.raises(SandboxUnavailableError, match="Install the package bubblewrap"):
        run_source("pass")


def test_denied_user_namespace_error_gives_apparmor_remedy(run_source, tmp_path, monkeypatch):
    program = tmp_path / "bwrap"
    program.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    bubblewrap._should_drop_root.cache_clear()
    with pytest.raises(
        SandboxUnavailableError, match=r"uid map.*AppArmor.*userns.*apparmor_parser"
    ):
        run_source("pass")
