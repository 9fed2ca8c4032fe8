"""Jobs that crash or hang their process."""

import asyncio
import ctypes
import os
import re
import signal
import time

import pytest

from evals_core import Case, Suite, scorer, target
from evals_orchestrator import run

# Each input that crashes or hangs: the function that does so, and a pattern for the reason.
POISONS = {
    "segfault": (lambda: ctypes.string_at(0), "SIGSEGV"),
    "exit": (lambda: os._exit(3), "its process exited with code 3"),
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "out of memory"),
    "hang in C": (lambda: re.match("(a+)+b", "a" * 64), "timed out|blocked its process"),
    "sleep": (lambda: time.sleep(600), "timed out|blocked its process"),
}


def make_poisoned_function(poison_names, is_async):
    def call_poison(input):
        if input in poison_names:
            __import__("faulthandler").disable()
            POISONS[input][0]()
        return True

    async def call_poison_async(input):
        await asyncio.sleep(0.001)
        return call_poison(input)

    return call_poison_async if is_async else call_poison


def make_cases():
    inputs = [value for poison in POISONS for value in (*"abcdefghij" * 5, poison)] + [*"xyz"]
    return [Case(f"{value} {index}", value, output="") for index, value in enumerate(inputs)]


def make_numbered_cases(case_count):
    return [Case(f"c{index}", index, output="") for index in range(case_count)]


def assert_poison_reasons(reasons_by_case):
    assert [case.rpartition(" ")[0] for case in reasons_by_case] == list(POISONS)
    for (_, pattern), reason in zip(POISONS.values(), reasons_by_case.values(), strict=True):
        assert re.search(pattern, reason), reason


@pytest.mark.parametrize(
    ("is_async", "options"), [(False, {}), (True, {}), (False, {"workers": 2})]
)
def test_crashing_or_hanging_scorer_fails_only_its_job(is_async, options):
    poisoned_scorer = scorer(make_poisoned_function(POISONS, is_async), id="bad", timeout=1)
    suite = Suite("s", make_cases(), [poisoned_scorer, scorer(lambda input: 1, id="good")])
    report = run(suite, **options).report()
    assert_poison_reasons(
        {observation.case: observation.reason for observation in report.inconclusive}
    )
    assert report.counts.scores == 2 * len(make_cases()) - len(POISONS)


@pytest.mark.parametrize("is_async", [False, True])
def test_crashing_or_hanging_target_fails_only_its_case(is_async):
    poisoned_target = target(make_poisoned_function(POISONS, is_async), id="bad", timeout=1)
    report = run(Suite("s", make_cases(), [lambda output: output], target=poisoned_target)).report()
    assert_poison_reasons({failure.case: failure.message for failure in report.failed_cases})
    assert report.counts.scores == len(make_cases()) - len(POISONS)


def test_async_scorer_timeout_fails_only_its_job():
    async def hang_on_one_input(input):
        await asyncio.sleep(600 if input == 1 else 0)
        return 1

    suite = Suite("s", make_numbered_cases(3), [scorer(hang_on_one_input, timeout=1)])
    reasons = [observation.reason for observation in run(suite).observations()]
    assert [reason and reason[-19:] for reason in reasons] == [None, "timed out after 1 s", None]


def test_always_crashing_scorer_stops_early_and_others_finish(call_log):
    def exit_process(input):
        call_log.record_call(input)
        os._exit(1)

    stored = run(Suite("s", make_numbered_cases(20_000), [exit_process, lambda output: 1]))
    assert (stored.stopped_by, stored.verdict.exit_code) == ("crashing", 5)
    assert stored.report().counts.scores == 20_000
    assert len(call_log.drain_calls()) < 60


def test_async_batch_scorer_timeout_fails_only_hanging_case():
    async def score_group(input):
        await asyncio.sleep(600 if 5 in input else 0)
        return [1] * len(input)

    cases = make_numbered_cases(16)
    report = run(Suite("s", cases, [scorer(score_group, batch=8, timeout=0.5)])).report()
    assert [observation.case for observation in report.inconclusive] == ["c5"]
