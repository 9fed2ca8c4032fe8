import os
import signal
import time

import pytest

from evals_workers.processes.supervisor import run_in_subprocess


def test_child_delivers_messages_then_result():
    def send_large_messages(send_message):
        send_message(None)
        send_message("x" * 1_000_000)
        return os.getpid()

    with run_in_subprocess(send_large_messages) as child:
        assert list(child.receive_messages(lambda: False)) == [None, "x" * 1_000_000]
    assert child.has_returned
    assert child.result not in (None, os.getpid())


@pytest.mark.parametrize(
    ("function", "expected_exit_code"),
    [
        (lambda _: os._exit(3), 3),
        (lambda _: 1 / 0, 1),
        (lambda _: signal.raise_signal(signal.SIGTERM), -signal.SIGTERM),
    ],
)
def test_crashed_child_reports_exit_code(function, expected_exit_code):
    with run_in_subprocess(function) as child:
        assert child.wait()
    assert (child.has_returned, child.exit_code) == (False, expected_exit_code)


def test_hung_child_is_killed_after_block():
    with run_in_subprocess(lambda _: time.sleep(300)) as child:
        assert not child.wait(lambda: True)
        assert not child.wait(timeout_seconds=0.05)
    assert child.exit_code == -signal.SIGKILL


def test_terminate_sends_sigterm():
    with run_in_subprocess(lambda send_message: (send_message("ready"), time.sleep(300))) as child:
        assert next(child.receive_messages(lambda: False)) == "ready"
        child.terminate()
        assert child.wait()
    assert child.exit_code == -signal.SIGTERM


def test_wait_ends_while_grandchild_keeps_pipe_open():
    def exit_before_grandchild(_):
        if not os.fork():
            time.sleep(300)
        os._exit(3)

    with run_in_subprocess(exit_before_grandchild) as child:
        assert child.wait()
    assert child.exit_code == 3


def test_wait_continues_after_child_closes_pipe():
    def close_descriptors_then_exit(_):
        os.closerange(3, 1024)
        time.sleep(0.1)
        os._exit(3)

    with run_in_subprocess(close_descriptors_then_exit) as child:
        assert child.wait()
    assert child.exit_code == 3
