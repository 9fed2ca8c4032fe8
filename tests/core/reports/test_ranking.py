"""The ranking of targets that have missing scores."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_core import build_report, markdown_report
from evals_core.reports.ranking import Ranking, rank_by_mean
from tests.support.results import InMemoryRun


@pytest.mark.parametrize(
    ("gappy_bounds", "expected"),
    [
        ((0.2, 1.0), Ranking(["whole"], ["gappy"], None)),
        ((0.95, 1.0), Ranking(["gappy", "whole"], [], "gappy")),
        ((0.1, 0.6), Ranking(["whole", "gappy"], [], "whole")),
    ],
)
def test_target_with_gaps_is_ranked_only_if_its_range_decides(gappy_bounds, expected):
    assert rank_by_mean({"gappy": gappy_bounds, "whole": (0.9, 0.9)}) == expected


@given(st.lists(st.lists(st.integers(0, 6), min_size=3, max_size=3).map(sorted), max_size=5))
def test_ranking_holds_for_any_missing_scores(triples):
    ranking = rank_by_mean(
        {str(index): (low, high) for index, (low, _, high) in enumerate(triples)}
    )
    true_means = [triples[int(target)][1] for target in ranking.ranked]
    assert true_means == sorted(true_means, reverse=True)
    assert ranking.leader is None or true_means[0] == max(mean for _, mean, _ in triples)


def test_overview_shows_coverage():
    errors = dict.fromkeys(range(4, 20), "timeout")
    gappy = build_report(InMemoryRun({"a": [1] * 20}, errors_by_row=errors, variant="gappy"))
    whole = build_report(InMemoryRun({"a": [1] * 18 + [0] * 2}, variant="whole"))
    assert gappy.scorers[0].mean_bounds == pytest.approx((0.2, 1))
    assert "| gappy | undecided | 1.000 (0.510 to 1.000), 20.0% scored |" in markdown_report(
        gappy, whole
    )
