"""Agent processes and workspaces are removed however a run or a worker exits."""

import signal
import sys

import psutil
import pytest

from tests.support.agent_tasks import FIX_COMMAND
from tests.support.processes import wait_until


@pytest.fixture
def temporary_directory(cli, tmp_path):
    (directory := tmp_path / "tmp").mkdir()
    cli.env["TMPDIR"] = str(directory)
    return directory


@pytest.fixture
def hanging_agent(tmp_path):
    """A PID file, and a command that hangs once with a child and a daemon that ignore SIGTERM."""
    pid_file = tmp_path / "pids"
    children = "sleep 300 & a=$!; setsid sleep 300 & b=$!"
    hang = f"trap '' TERM; {children}; echo $$ $a $b > {pid_file}; wait;"
    return pid_file, f"test -e {pid_file} || {{ {hang} }}"


def wait_for_agent_processes(pid_file):
    pids = wait_until(lambda: pid_file.exists() and pid_file.read_text().split(), 60, "the agent")
    return [psutil.Process(int(pid)) for pid in pids]


def wait_for_cleanup(processes, directory):
    wait_until(lambda: not any(map(psutil.Process.is_running, processes)), 20, "the agent's exit")
    wait_until(lambda: not list(directory.glob("evalfleet-*/workspace")), 20, "workspace removal")


@pytest.mark.parametrize(("signum", "exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_signalled_run_cleans_up_and_resumes(
    cli, write_suite, make_task, temporary_directory, hanging_agent, signum, exit_code
):
    pid_file, hang_command = hanging_agent
    run_process = cli.start("run", write_suite(make_task("a", FIX_COMMAND, hang_command)))
    processes = wait_for_agent_processes(pid_file)
    run_process.send_signal(signum)
    run_process.wait_for_exit(exit_code)
    if signum == signal.SIGKILL:
        wait_until(lambda: not list(temporary_directory.iterdir()), description="cleanup")
    assert not [process for process in processes if process.is_running()]
    assert list(temporary_directory.iterdir()) == []
    assert (cli.directory / "repo/answer.txt").read_text() == "wrong\n"
    cli("resume", "latest")
    assert list(temporary_directory.iterdir()) == []


def test_killed_worker_trials_run_on_another_worker(
    cli, fleet, write_suite, make_task, temporary_directory, hanging_agent
):
    pid_file, hang_command = hanging_agent
    tasks = [
        make_task("hangs", FIX_COMMAND, hang_command),
        *(make_task(f"t{index}", FIX_COMMAND if index % 2 else "true") for index in range(9)),
    ]
    path = write_suite(*tasks, execute="workers")
    first_worker = fleet.start_worker(path)
    run_process = cli.start("run", path, "--redis", fleet.url, "--json")
    processes = wait_for_agent_processes(pid_file)
    first_worker.kill()
    fleet.start_worker(path)
    wait_for_cleanup(processes, temporary_directory)
    trials = run_process.wait_for_exit(1).json["tasks"]["results"]
    outcomes = [trial["outcome"] for trial in trials]
    assert outcomes == ["pass", *["fail", "pass"] * 4, "fail"]
    results = cli("verify", "latest", "--each").json_lines
    assert {result["executedBy"] for result in results} >= set(fleet.list_workers())


def test_worker_rejects_tasks_from_different_suite_file(
    cli, fleet, write_suite, make_task, tmp_path
):
    worker_suite = write_suite(make_task("a", FIX_COMMAND), execute="workers", file="theirs.yaml")
    fleet.start_worker(worker_suite)
    path = write_suite(make_task("a", f"touch {tmp_path}/ran"), execute="workers")
    result = cli("run", path, "--redis", fleet.url, "--wait", 0.5, exit_code=5)
    assert "other settings" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_large_agent_output_does_not_increase_memory(cli, write_suite, make_task):
    rss_script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )

    def measure_peak_mib(output_bytes):
        path = write_suite(make_task("a", FIX_COMMAND, f"yes | head -c {output_bytes}"))
        stdout = cli("run", path, prefix=[sys.executable, "-c", rss_script]).stdout
        return int(stdout.split()[-1]) / 1024

    assert measure_peak_mib(2**27) < measure_peak_mib(1) + 16
