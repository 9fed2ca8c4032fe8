"""The thresholds of one metric: bounds on its statistics, and on its change from a baseline."""

from dataclasses import dataclass
from typing import Annotated

from evals_core.errors import InvalidThresholdError
from evals_core.metrics import Metric, is_quantity
from evals_core.serialization import Key, Serializable
from evals_core.text import format_repr

CORPUS_STATISTIC = "value"
PER_CASE_STATISTICS = ("mean", "median", "p95", "total")
STATISTIC_NAMES = (*PER_CASE_STATISTICS, CORPUS_STATISTIC)


@dataclass(frozen=True)
class Bounds(Serializable):
    """The range in which a statistic must be, in the metric's unit. Equality passes.

    Attributes:
        min: The lowest value that passes.
        max: The highest value that passes.

    Raises:
        InvalidThresholdError: Neither is set, one is not a number, or `min` exceeds `max`.
    """

    min: Annotated[float | None, Key("min")] = None
    max: Annotated[float | None, Key("max")] = None

    def __post_init__(self) -> None:
        if self.min is None and self.max is None:
            raise InvalidThresholdError("needs min or max, as in {max: 2000}.")
        for path, value in vars(self).items():
            if value is not None and not is_quantity(value):
                message = f"must be a finite number, not {format_repr(value)}."
                raise InvalidThresholdError(message, path=path)
        if self.min is not None and self.max is not None and self.min > self.max:
            raise InvalidThresholdError(f"must be at least min, {self.min:g}.", path="max")


@dataclass(frozen=True)
class MetricThresholds(Serializable):
    """The limits on one metric. Without any, a report only shows the metric.

    Attributes:
        mean: Bounds on the mean. Each case first averages its trials.
        median: Bounds on the median of all values.
        p95: Bounds on their 95th percentile.
        total: Bounds on their sum.
        value: Bounds on a corpus metric, to which the other bounds do not apply.
        max_regression: The fraction of the baseline's mean or value by which the metric may get
            worse. It is checked by a paired test.
        exact: Whether to compare with the baseline case by case. A case then fails if its mean is
            worse, or if it no longer has a value.

    Raises:
        InvalidThresholdError: A value has the wrong type, or `max_regression` is negative.
    """

    mean: Annotated[Bounds | None, Key("mean")] = None
    median: Annotated[Bounds | None, Key("median")] = None
    p95: Annotated[Bounds | None, Key("p95")] = None
    total: Annotated[Bounds | None, Key("total")] = None
    value: Annotated[Bounds | None, Key("value")] = None
    max_regression: Annotated[float | None, Key("max_regression")] = None
    exact: Annotated[bool | None, Key("exact")] = None

    def __post_init__(self) -> None:
        for path, bounds in self.bounds_by_statistic.items():
            if not isinstance(bounds, Bounds):
                message = f"must be a value like Bounds(max=2000), not {format_repr(bounds)}."
                raise InvalidThresholdError(message, path=path)
        if (limit := self.max_regression) is not None and not (is_quantity(limit) and limit >= 0):
            message = f"must be a fraction of 0 or more, such as 0.2, not {format_repr(limit)}."
            raise InvalidThresholdError(message, path="max_regression")
        if not isinstance(self.exact, bool | None):
            message = f"must be true or false, not {format_repr(self.exact)}."
            raise InvalidThresholdError(message, path="exact")

    @property
    def bounds_by_statistic(self) -> dict[str, Bounds]:
        """The bounds that are set."""
        values = vars(self)
        return {name: values[name] for name in STATISTIC_NAMES if values[name] is not None}

    @property
    def has_limit(self) -> bool:
        """Whether the gate needs a statistic of the metric over all cases."""
        return bool(self.bounds_by_statistic) or self.max_regression is not None

    def check_statistics(self, metric: Metric) -> None:
        """Check that the metric has each statistic that is bounded, and can regress if tested.

        Args:
            metric: The metric's declaration.

        Raises:
            InvalidThresholdError: A limit does not apply to the metric.
        """
        if metric.formula and self.exact:
            message = "compares single cases, in which a corpus metric has no value. Remove it."
            raise InvalidThresholdError(message, path="exact")
        if metric.higher_is_better is None and (self.exact or self.max_regression is not None):
            message = "has no better direction, so it cannot regress. Set bounds, such as mean."
            raise InvalidThresholdError(message)
        names = (CORPUS_STATISTIC,) if metric.formula else PER_CASE_STATISTICS
        for name in self.bounds_by_statistic:
            if name not in names:
                kind = "a corpus metric" if metric.formula else "a metric of each case"
                message = f"is not a statistic of {kind}. Use {', '.join(names)}."
                raise InvalidThresholdError(message, path=name)
