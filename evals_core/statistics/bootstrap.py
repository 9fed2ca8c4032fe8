"""Corpus metrics from streamed statistics, with their sampling error by the bootstrap."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from random import Random

from evals_core.corpus.formulas import Formula, Statistics, parse_formula
from evals_core.limits import MAX_STATISTIC_NAMES
from evals_core.metrics import Metric
from evals_core.statistics.intervals import SIGNIFICANCE_LEVEL
from evals_core.statistics.quantities import MetricValue, SampledValue
from evals_core.statistics.student import compute_critical_t
from evals_core.statistics.units import UnitAssigner

_RESAMPLE_COUNT = 500
_TAIL_COUNT = int(_RESAMPLE_COUNT * SIGNIFICANCE_LEVEL / 2)


class StatisticsAccumulator:
    """The sums of the statistics of each case.

    Two accumulators that receive the same cases draw the same resamples, so they are paired.

    Attributes:
        totals: The sums over all cases.
        units: The units that are resampled.
    """

    def __init__(self) -> None:
        self.totals = defaultdict[str, float](float)
        self.units = UnitAssigner()
        self._sums_by_unit = defaultdict[int, dict[str, float]](lambda: defaultdict(float))

    @property
    def has_too_many_names(self) -> bool:
        """Whether the sums were abandoned, to bound memory."""
        return len(self.totals) > MAX_STATISTIC_NAMES

    def extend(self, cases: Sequence[Statistics], cluster_ids: Sequence[int] | None = None) -> None:
        totals, units = self.totals, self.units.assign_units(len(cases), cluster_ids)
        for unit, statistics in zip(units, cases, strict=True):
            if len(totals) > MAX_STATISTIC_NAMES:
                return
            sums = self._sums_by_unit[unit]
            for name, value in statistics.items():
                sums[name] += value
                totals[name] += value

    def compute_sampled_value(self, metric: Metric) -> SampledValue | None:
        """Return the value of the corpus metric `metric`, or None if it is undefined."""
        formula = parse_formula(metric.formula or "")
        if self.has_too_many_names or not self.totals:
            return None
        if (value := formula.evaluate(formula.reduce_statistics(self.totals))) is None:
            return None
        replicates, unit_count = self._compute_replicates(formula), len(self._sums_by_unit)
        if unit_count < 2 or replicates.count(None) > _TAIL_COUNT:
            return SampledValue(value, [], self.units)
        # Deviations from the value, not from the mean replicate, so that they include any bias.
        scale = math.sqrt(unit_count / (unit_count - 1) / _RESAMPLE_COUNT)
        deviations = [0.0 if item is None else (item - value) * scale for item in replicates]
        return SampledValue(value, deviations, self.units)

    def compute_metric_value(self, metric: Metric) -> MetricValue | None:
        """Return the value, with an interval that covers the percentile and Student's intervals."""
        if not (sampled := self.compute_sampled_value(metric)):
            return None
        if not (deviations := sorted(sampled.deviations)):
            return MetricValue(sampled.value)
        margin = compute_critical_t(self.units.degrees_of_freedom) * math.hypot(*deviations)
        scale = math.sqrt(_RESAMPLE_COUNT)
        below, above = -deviations[_TAIL_COUNT] * scale, deviations[-1 - _TAIL_COUNT] * scale
        return sampled.build_metric_value(metric, max(margin, below), max(margin, above))

    def _compute_replicates(self, formula: Formula) -> list[float | None]:
        units = list(map(formula.reduce_statistics, self._sums_by_unit.values()))
        names = sorted(set[str]().union(*units))
        columns = {name: [float(unit.get(name, 0)) for unit in units] for name in names}
        return [
            formula.evaluate({name: math.sumprod(weights, columns[name]) for name in names})
            for weights in _draw_resamples(len(units))
        ]


def sum_statistics(trials: Sequence[Statistics]) -> Statistics:
    """Return the statistics of a case, from those of its `trials`."""
    if len(trials) == 1:
        return trials[0]
    names = dict.fromkeys(name for statistics in trials for name in statistics)
    return {name: sum(statistics.get(name, 0) for statistics in trials) for name in names}


@lru_cache(2)
def _draw_resamples(unit_count: int) -> list[list[float]]:
    """Return, for each resample, the number of times that it draws each unit."""
    random, units = Random(0), range(unit_count)
    weights = list(map(float, range(unit_count + 1)))
    draws = (Counter(random.choices(units, k=unit_count)) for _ in range(_RESAMPLE_COUNT))
    return [[weights[counts[unit]] for unit in units] for counts in draws]
