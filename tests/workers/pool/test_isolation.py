"""Signals, blocked calls and crashes, whose effects stay within one callable's process."""

import asyncio
import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

from evals_core import Case, Score, Suite, scorer
from evals_orchestrator import run
from evals_workers.pool import pool


def make_cases(case_count):
    return [Case(f"c{index}", index, output="") for index in range(case_count)]


def list_pids(stored_run):
    return [
        observation.meta["pid"] for observation in stored_run.observations() if observation.meta
    ]


@pytest.mark.parametrize("concurrency", [None, 2])
def test_scorer_can_terminate_its_own_child(concurrency):
    def terminate_child(input):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join(5)
        handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
        has_defaults = handlers == (signal.SIG_DFL, signal.default_int_handler)
        return has_defaults and child.exitcode == -signal.SIGTERM

    suite = Suite("s", make_cases(1), [scorer(terminate_child, concurrency=concurrency)])
    assert [observation.score for observation in run(suite).observations()] == [1]


def test_sigterm_to_process_is_not_blamed_on_its_job(tmp_path):
    def receive_two_signals(input):
        if (attempt_count := len(list(tmp_path.glob("attempt*")))) < 2:
            (tmp_path / f"attempt{attempt_count}").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return 1

    observations = run(Suite("s", make_cases(1), [receive_two_signals])).observations()
    assert [observation.score for observation in observations] == [1]


@pytest.mark.parametrize("is_async", [False, True])
def test_process_with_blocked_thread_is_replaced_within_concurrency(tmp_path, is_async):
    def block_on_first_input(input):
        if input == 0:
            (tmp_path / "blocked").write_text(str(os.getpid()))
            threading.Event().wait()
        marker = tmp_path / f"running{input}"
        marker.touch()
        time.sleep(0.2)
        running_count = len(list(tmp_path.glob("running*")))
        marker.unlink()
        is_blocked_alive = psutil.pid_exists(int((tmp_path / "blocked").read_text()))
        return Score(running_count <= 2, meta={"is_blocked_alive": is_blocked_alive})

    async def block_in_thread(input):
        return await asyncio.to_thread(block_on_first_input, input)

    function = block_in_thread if is_async else block_on_first_input
    suite = Suite("s", make_cases(15), [scorer(function, concurrency=2, timeout=0.5)])
    blocked, *others = run(suite).observations()
    assert blocked.reason.endswith("timed out after 0.5 s")
    assert [observation.score for observation in others] == [1] * 14
    assert not all(observation.meta["is_blocked_alive"] for observation in others)


def test_blocking_or_crashing_scorer_does_not_affect_unrelated_scorer(tmp_path):
    async def block_then_crash(input):
        while len(list(tmp_path.glob("finished*"))) < 20:
            time.sleep(0.01)
        os._exit(1)

    async def finish_job(input):
        await asyncio.sleep(0.01)
        (tmp_path / f"finished{input}").touch(exist_ok=False)
        return Score(1, meta={"pid": os.getpid()})

    scorers = [
        scorer(block_then_crash, timeout=5, concurrency=1),
        scorer(finish_job, concurrency=4),
    ]
    stored_run = run(Suite("s", make_cases(20), scorers))
    assert list_pids(stored_run) == list_pids(stored_run)[:1] * 20
    assert all("exited with code 1" in item.reason for item in stored_run.report().inconclusive)


def test_scorers_share_processes_beyond_limit(monkeypatch):
    async def report_pid(input):
        return Score(1, meta={"pid": os.getpid()})

    monkeypatch.setattr(pool, "MAX_CONCURRENT_PROCESSES", 3)
    scorers = [scorer(report_pid, id=f"s{index}") for index in range(8)]
    pids = list_pids(run(Suite("s", make_cases(2), scorers)))
    assert (len(pids), len(set(pids))) == (16, 3)


def test_many_jobs_of_killed_process_are_retried_together(tmp_path):
    async def kill_process_once(input):
        await asyncio.sleep(0.1)
        if input == 0 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return Score(1, meta={"pid": os.getpid()})

    pids = list_pids(run(Suite("s", make_cases(300), [scorer(kill_process_once, concurrency=300)])))
    assert (len(pids), len(set(pids))) == (300, 1)
