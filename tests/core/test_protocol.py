"""Correlation of a batch's results with the jobs that were sent."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_core.errors import ScorerProtocolError
from evals_core.protocol import JobIdentityGrid, correlate_grid

SENT = JobIdentityGrid(
    "s", "r", "d", ["a", "b", "c"], ["sa", "sb", "sc"], [0, 2, 4], ["k", "l"], [0, 1]
)
RESULTS = [["ak", "bk", "ck"], ["al", "bl", "cl"]]


@given(st.permutations(range(3)), st.permutations(range(2)))
def test_correlate_grid_restores_sent_order(rows, columns):
    received = replace(
        SENT.select_cases(rows),
        scorer_keys=[SENT.scorer_keys[index] for index in columns],
        scorer_offsets=columns,
    )
    results = [[RESULTS[index][row] for row in rows] for index in columns]
    assert correlate_grid(SENT, received, results) == RESULTS


@pytest.mark.parametrize(
    ("received", "message"),
    [
        (SENT.select_cases([0, 1, 1]), 'two results.*"b"'),
        (SENT.select_cases([0, 2]), 'no result answers.*"b"'),
        (replace(SENT, case_names=["a", "b", "z"]), 'never sent.*"z"'),
        (replace(SENT, run_id="other"), 'never sent.*"other"'),
        (replace(SENT, step_keys=["sa", "x", "sc"]), "wrong step key 'x'"),
        (replace(SENT, scorer_keys=["k", "x"]), "wrong scorer key 'x'"),
        (replace(SENT, step_keys=["sa"]), r"shape mismatch.*row counts \[1, 3\]"),
    ],
)
def test_correlate_grid_error_identifies_mismatched_job(received, message):
    with pytest.raises(ScorerProtocolError, match=message):
        correlate_grid(SENT, received, [[1.0] * len(received.case_names)] * 2)
