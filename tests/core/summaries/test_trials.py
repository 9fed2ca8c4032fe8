"""pass@k and pass^k, for one case and over a run."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_core import EvalError, build_report, markdown_report, pass_at_k, pass_hat_k
from evals_core.summaries.trials import CaseTrialStatistics, TrialAggregate
from tests.support.results import INCONCLUSIVE_OUTCOME, InMemoryRun


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_formulas_match_exhaustive_enumeration(trials, data):
    k = data.draw(st.integers(1, len(trials)))
    subsets = list(combinations(trials, k))
    counts = len(trials), sum(trials), k
    assert pass_at_k(*counts) == pytest.approx(sum(map(any, subsets)) / len(subsets))
    assert pass_hat_k(*counts) == pytest.approx(sum(map(all, subsets)) / len(subsets))


@pytest.mark.parametrize(
    ("counts", "expected_path"),
    [
        ((0, 0, 1), "n"),
        ((3.0, 1, 1), "n"),
        ((3, 4, 9), "c"),
        ((3, -1, 1), "c"),
        ((3, 1, 0), "k"),
        ((3, 1, 4), "k"),
    ],
)
def test_formulas_reject_invalid_counts(counts, expected_path):
    for formula in (pass_at_k, pass_hat_k):
        with pytest.raises(EvalError) as raised:
            formula(*counts)
        assert (raised.value.code, raised.value.path) == ("invalid_trials", expected_path)


def test_case_statistics_from_counts():
    expected = CaseTrialStatistics(4, 2, 0.5, 0.5, 1 - 1 / 6, 1 / 6, 0.25)
    assert CaseTrialStatistics.from_counts(4, 2, 2) == expected


def test_aggregate_limits_k_to_trial_count():
    aggregate = TrialAggregate.from_counts([(1, 1), (4, 2)], k=2)
    assert (aggregate.pass_at_k, aggregate.pass_hat_k) == pytest.approx((11 / 12, 7 / 12))
    assert (aggregate.never_failed_ratio, aggregate.flaky_case_count) == (0.5, 1)


def test_trial_passes_only_with_all_scores_1_and_counts_only_if_judged():
    run = InMemoryRun(
        {
            "a": [(1, 1), (1, 1), (1, INCONCLUSIVE_OUTCOME), (1, 1)],
            "b": [(1, 1), (0.9, 1), (1, 1), (1, 1)],
        },
        errors_by_row={3: "boom"},
    )
    trials = build_report(run).trials
    pass_counts = [(entry.case, entry.trials.pass_count) for entry in trials.flaky_cases]
    assert pass_counts == [("case-1", 1)]
    assert (trials.judged_count, trials.by_k[-1].case_count) == (5, 3)
    assert (trials.by_k[-1].pass_at_k, trials.by_k[-1].pass_hat_k) == (1, pytest.approx(2 / 3))


def test_trial_figures_are_unavailable_when_a_judge_is_down():
    run = InMemoryRun({"right": [(1, 1)] * 3, "judge": [(INCONCLUSIVE_OUTCOME,) * 2] * 3})
    report = build_report(run)
    assert (report.trials.by_k, report.trials.judged_count) == ([], 0)
    assert [scorer.trials and scorer.trials.pass_at_k for scorer in report.scorers] == [1, None]
    assert "| 2 | n/a | n/a |" in markdown_report(report)
    assert "Only trials that every scorer judged count: 0 of 6." in str(report)


@pytest.mark.parametrize(("sampling", "expected"), [(0.25, (2, 0)), ("all", (8, 0.75))])
def test_trials_outside_a_sample_are_not_judged(sampling, expected):
    """Without sampling, a binding that has no job for a case does not apply to that case."""
    scores = {"right": [(1, 1)] * 4, "strict": [(0, 0), *[(None, None)] * 3]}
    trials = build_report(InMemoryRun(scores, sampling={"strict": sampling})).trials
    assert (trials.judged_count, trials.by_k[0].pass_at_1) == expected


def test_disabled_scorer_does_not_hide_trials():
    run = InMemoryRun({"right": [(1, 0)], "off": [(None, None)]}, sampling={"off": "none"})
    assert build_report(run).trials.by_k[0].pass_at_1 == 0.5


def test_trials_are_averaged_per_case_first():
    run = InMemoryRun({"a": [(1, 1, 1), (0, INCONCLUSIVE_OUTCOME, INCONCLUSIVE_OUTCOME)]})
    (scorer,) = build_report(run).scorers
    assert (scorer.mean, scorer.cases, scorer.count) == (0.5, 2, 4)
