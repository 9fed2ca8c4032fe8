"""The statistics of one metric, over all cases and over each slice."""

import math
from collections import defaultdict
from collections.abc import Sequence

from evals_core.corpus.formulas import Statistics
from evals_core.metric_thresholds import CORPUS_STATISTIC
from evals_core.metrics import Metric, Outcome
from evals_core.results import ScoreColumn
from evals_core.statistics.bootstrap import StatisticsAccumulator, sum_statistics
from evals_core.statistics.grouping import RowGroup, SliceKey
from evals_core.statistics.quantities import MeanAccumulator, MetricValue, QuantileAccumulator
from evals_core.summaries.accumulators import compute_row_means

_LEVELS_BY_QUANTILE = {"median": 0.5, "p95": 0.95}


class CaseMetricAccumulator:
    """A metric that has a value for each trial of each case.

    Attributes:
        groups_by_slice: The means of the cases of each slice, with None for all cases.
        value_count: The number of values, over all trials.
        quantiles: The counts of those values.
    """

    def __init__(self) -> None:
        self.groups_by_slice = defaultdict[SliceKey | None, MeanAccumulator](MeanAccumulator)
        self.value_count = 0
        self.quantiles = QuantileAccumulator()
        self._page_totals: list[float] = []

    def add(self, columns: Sequence[ScoreColumn], groups: Sequence[RowGroup]) -> None:
        """Add the `columns` of one page, one for each trial."""
        means, values = compute_row_means(columns)
        for group in groups:
            selected = ScoreColumn.from_scores(group.select_values(means.scores))
            cluster_ids = group.get_scored_cluster_ids(selected.scores)
            self.groups_by_slice[group.slice_key].extend(selected.present_scores, cluster_ids)
        self.value_count += len(values)
        self.quantiles.extend(values)
        self._page_totals.append(math.fsum(values))

    def compute_statistics(self, metric: Metric) -> dict[str, MetricValue]:
        """Return each of PER_CASE_STATISTICS, or none if there is no value."""
        overall = self.groups_by_slice[None]
        if not (mean := overall.compute_metric_value(metric)):
            return {}
        statistics, total = {"mean": mean}, math.fsum(self._page_totals)
        for name, level in _LEVELS_BY_QUANTILE.items():
            statistics[name] = self.quantiles.compute_quantile(
                level, overall.units.independent_count
            )
        return statistics | {"total": mean.scale_margins(total, self.value_count)}


class CorpusAccumulator:
    """The statistics in one column of outcomes, from which its corpus metrics are computed.

    Attributes:
        groups_by_slice: The sums over the cases of each slice, with None for all cases.
    """

    def __init__(self) -> None:
        self.groups_by_slice = defaultdict[SliceKey | None, StatisticsAccumulator](
            StatisticsAccumulator
        )

    def add(self, columns: Sequence[list[Outcome | None]], groups: Sequence[RowGroup]) -> None:
        """Add the outcome `columns` of one page, one for each trial."""
        cases = collect_row_statistics(columns)
        for group in groups:
            selected = group.select_values(cases)
            present = [statistics for statistics in selected if statistics is not None]
            cluster_ids = group.get_scored_cluster_ids(selected)
            self.groups_by_slice[group.slice_key].extend(present, cluster_ids)

    def compute_statistics(self, metric: Metric) -> dict[str, MetricValue]:
        """Return the value of `metric`, or no statistic if it is undefined."""
        value = self.groups_by_slice[None].compute_metric_value(metric)
        return {CORPUS_STATISTIC: value} if value else {}


def collect_row_statistics(columns: Sequence[list[Outcome | None]]) -> list[Statistics | None]:
    """Return the statistics of each row, summed over its scores, or None if it has none."""
    statistics_columns = [
        [
            outcome.get("statistics")
            if isinstance(outcome, dict) and outcome["score"] is not None
            else None
            for outcome in column
        ]
        for column in columns
    ]
    if len(columns) == 1:
        return list(statistics_columns[0])
    rows = (
        [item for item in row if item is not None] for row in zip(*statistics_columns, strict=True)
    )
    return [sum_statistics(row) if row else None for row in rows]
