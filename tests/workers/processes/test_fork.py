import os
import resource
import signal

import pytest

from evals_workers.processes import cgroups
from evals_workers.processes.fork import describe_exit_status, get_cpu_limit, raise_open_file_limit


@pytest.mark.parametrize(
    ("quotas", "expected_cores"), [([], 64), ([2.0], 2), ([100.0, 1.5], 2), ([0.01], 1)]
)
def test_cpu_limit_respects_cgroup_quotas(monkeypatch, quotas, expected_cores):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(cgroups, "iter_cpu_quotas", lambda: quotas)
    assert get_cpu_limit() == expected_cores


@pytest.mark.parametrize(
    ("exit_code", "expected"),
    [
        (0, "exited with code 0"),
        (3, "exited with code 3"),
        (-signal.SIGSEGV, "was ended by signal 11 (SIGSEGV)"),
        (-40, "was ended by signal 40"),
    ],
)
def test_describe_exit_status_names_code_or_signal(exit_code, expected):
    assert describe_exit_status(exit_code) == expected


@pytest.mark.parametrize(
    ("limits", "expected_calls"),
    [
        ((1024, 4096), [(4096, 4096)]),
        ((1024, 65536), [(8192, 65536)]),
        ((1024, resource.RLIM_INFINITY), [(8192, resource.RLIM_INFINITY)]),
        ((65536, 65536), []),
        ((resource.RLIM_INFINITY, resource.RLIM_INFINITY), []),
    ],
)
def test_raise_open_file_limit_respects_hard_limit(monkeypatch, limits, expected_calls):
    calls = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits)
    monkeypatch.setattr(resource, "setrlimit", lambda _, new_limits: calls.append(new_limits))
    raise_open_file_limit()
    assert calls == expected_calls
