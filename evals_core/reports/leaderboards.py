"""The tables that rank the target variants of a run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import fsum
from typing import Protocol

from evals_core.cases import DEFAULT_VARIANT
from evals_core.declaration import format_scorer_label
from evals_core.reports.document import Table
from evals_core.reports.formatting import (
    format_delta,
    format_delta_interval,
    format_interval,
    format_mean,
    format_p_value,
    format_percent,
)
from evals_core.reports.ranking import Ranking, VariantComparison, rank_by_mean
from evals_core.statistics.intervals import ConfidenceInterval
from evals_core.statistics.paired_tests import PairedDifference
from evals_core.text import format_count

MEAN_HEADERS = "Mean", "95% interval", "Coverage"


class RankedScorer(Protocol):
    """A scorer's summary in a report or in a campaign's history."""

    @property
    def name(self) -> str: ...

    @property
    def key(self) -> str: ...

    @property
    def mean(self) -> float | None: ...

    @property
    def interval(self) -> ConfidenceInterval | None: ...

    @property
    def coverage(self) -> float | None: ...

    @property
    def mean_bounds(self) -> tuple[float, float]: ...


class RankedTarget(Protocol):
    """The report on a target variant, or its record in a campaign's history."""

    @property
    def suite(self) -> str: ...

    @property
    def variant(self) -> str | None: ...

    @property
    def scorers(self) -> Sequence[RankedScorer]: ...

    @property
    def variant_comparisons(self) -> Sequence[VariantComparison] | None: ...


_SummariesByVariant = Mapping[str, RankedScorer]


def build_leaderboards(targets: Sequence[RankedTarget]) -> list[Table]:
    """Return the overall rankings of variants, then one for each scorer of each suite."""
    tables, all_summaries = [], []
    for suite, suite_targets in groupby(targets, lambda target: target.suite):
        summaries_by_scorer = defaultdict[tuple[str, str], dict[str, RankedScorer]](dict)
        differences_by_key = defaultdict[str, dict[tuple[str, str], PairedDifference]](dict)
        for target in suite_targets:
            variant = target.variant or DEFAULT_VARIANT
            for item in target.variant_comparisons or ():
                pair = item.other_variant, variant
                differences_by_key[item.scorer_key][pair] = item.difference
            for scorer in target.scorers:
                summaries_by_scorer[scorer.name, scorer.key][variant] = scorer
        for (name, key), summaries in summaries_by_scorer.items():
            # An unfinished run has no comparisons, because its means cover different cases.
            if differences := differences_by_key.get(key):
                title = f"Leaderboard: {suite}, {format_scorer_label(name, key)}"
                tables.append(_build_scorer_leaderboard(title, summaries, differences))
                all_summaries.append(summaries)
    return [*_iter_overall_leaderboards(all_summaries), *tables]


def format_score_cells(
    scorer: RankedScorer, difference: PairedDifference | None
) -> tuple[str, ...]:
    """Return the cells of MEAN_HEADERS, then the delta, its interval and its p-value."""
    interval, coverage = format_interval(scorer.interval), format_percent(scorer.coverage)
    mean_cells = format_mean(scorer.mean), interval, coverage
    if not difference:
        return *mean_cells, "", "", ""
    delta_cells = format_delta(difference.delta), format_delta_interval(difference.interval)
    return *mean_cells, *delta_cells, format_p_value(difference.adjusted_p_value)


def _build_scorer_leaderboard(
    title: str,
    summaries: _SummariesByVariant,
    differences: Mapping[tuple[str, str], PairedDifference],
) -> Table:
    """`differences` is keyed by the variant with the higher mean, and then the other."""
    ranking, rows = _rank_summaries(summaries), []
    first = [*ranking.ranked, *ranking.unranked][0]
    for variant in ranking.ranked:
        conclusion = "leads" if variant == ranking.leader else ""
        if difference := differences.get((first, variant)):
            has_changes = difference.increase_count or difference.decrease_count
            conclusion = difference.direction or ("too close to call" if has_changes else "same")
        rows.append((variant, *format_score_cells(summaries[variant], difference), conclusion))
    for variant in ranking.unranked:
        conclusion = _describe_unranked(summaries[variant].mean_bounds)
        rows.append((variant, *format_score_cells(summaries[variant], None), conclusion))
    headers = "Target", *MEAN_HEADERS, f"Against {first}", "95% interval", "p", "Reading"
    note = "p has Holm's correction for every pair of targets." if len(rows) > 2 else ""
    return Table.from_rows(title, headers, rows, note)


def _iter_overall_leaderboards(all_summaries: Sequence[_SummariesByVariant]) -> Iterator[Table]:
    """Yield the average of each group of two or more leaderboards with the same variants."""
    groups = defaultdict(list)
    for summaries in all_summaries:
        groups[frozenset(summaries)].append(summaries)
    return (_build_overall_leaderboard(group) for group in groups.values() if len(group) > 1)


def _build_overall_leaderboard(group: Sequence[_SummariesByVariant]) -> Table:
    columns = {variant: [summaries[variant] for summaries in group] for variant in group[0]}
    bounds = {}
    for variant, column in columns.items():
        lows, highs = zip(*(summary.mean_bounds for summary in column), strict=True)
        bounds[variant] = fsum(lows) / len(lows), fsum(highs) / len(highs)
    lead_counts = Counter(variant for summaries in group for variant in _list_leaders(summaries))
    ranking, rows = rank_by_mean(bounds), []
    for variant in *ranking.ranked, *ranking.unranked:
        mean = _compute_average([summary.mean for summary in columns[variant]])
        coverage = _compute_average([summary.coverage for summary in columns[variant]])
        cells = format_mean(mean), format_percent(coverage), str(lead_counts[variant])
        conclusion = _describe_unranked(bounds[variant]) if variant in ranking.unranked else ""
        rows.append((variant, *cells, conclusion))
    column_count = 5 if ranking.unranked else 4
    headers = ("Target", "Mean", "Coverage", "Leads", "Reading")[:column_count]
    note = f"The plain average of {format_count(len(group), 'leaderboard')}."
    return Table.from_rows(
        "Leaderboard: overall", headers, [row[:column_count] for row in rows], note
    )


def _rank_summaries(summaries: _SummariesByVariant) -> Ranking:
    return rank_by_mean({variant: summary.mean_bounds for variant, summary in summaries.items()})


def _list_leaders(summaries: _SummariesByVariant) -> list[str]:
    """Return the leader, if there is one, and the variants that tie with it."""
    ranking = _rank_summaries(summaries)
    best_bounds = ranking.leader and summaries[ranking.leader].mean_bounds
    return [name for name in ranking.ranked if summaries[name].mean_bounds == best_bounds]


def _compute_average(values: Sequence[float | None]) -> float | None:
    """Return the average, or None if any value is unknown."""
    known_values = [value for value in values if value is not None]
    return fsum(known_values) / len(values) if len(known_values) == len(values) else None


def _describe_unranked(bounds: tuple[float, float]) -> str:
    return f"unranked: its gaps allow {' to '.join(map(format_mean, bounds))}"
