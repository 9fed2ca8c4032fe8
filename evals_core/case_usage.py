"""The usage of one execution of a target: its tokens, and its cost at list prices."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

TokenPrices = Mapping[str, Sequence[float]]
"""By `provider/model`, the USD per million input tokens and output tokens."""

UsageColumns = Mapping[str, Sequence[float | None]]
"""By usage metric, the recorded value of each output, or None where it is unknown."""
UsageRow = Mapping[str, float | None]

CASE_USAGE_NAMES = ("cost_usd", "input_tokens", "output_tokens")


class CaseUsage(TypedDict, total=False):
    """The usage that is stored with an output. An absent value is unknown.

    `models` has, for each priced model, its input and output tokens, and then its two prices.
    """

    cost_usd: float
    input_tokens: float
    output_tokens: float
    models: dict[str, tuple[float, float, float, float]]


def to_usage_rows(columns: UsageColumns) -> list[UsageRow]:
    """Return the usage of each output, or an empty list if there is no column."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def to_usage_columns(rows: Sequence[UsageRow]) -> UsageColumns:
    """Return a column for each usage metric that any of `rows` has."""
    return {name: [row.get(name) for row in rows] for name in sorted(set[str]().union(*rows))}


def get_usage_value(usage: CaseUsage, name: str, prices: TokenPrices) -> float | None:
    """Return the value `name`, or None. The cost is that at `prices`, for the models in them."""
    value = usage.get(cast(Literal["cost_usd"], name))
    if value is None:
        return None
    for model, (*token_counts, input_price, output_price) in usage.get("models", {}).items():
        if name == "cost_usd" and model in prices:
            value += token_counts[0] * (prices[model][0] - input_price) / 1e6
            value += token_counts[1] * (prices[model][1] - output_price) / 1e6
    return round(value + 0.0, 12)


class UsageMeter:
    """Sums the model calls of one execution. A cached reply counts as the call that produced it."""

    def __init__(self) -> None:
        self._usage: CaseUsage | None = None

    def add_call(self, model: str, usage: CaseUsage, prices: tuple[float, float] | None) -> None:
        """Add the `usage` of one call. A value that any call lacks is unknown for them all."""
        zeros = dict.fromkeys(CASE_USAGE_NAMES, 0)
        total: dict[str, Any] = dict(zeros if self._usage is None else self._usage)
        call: dict[str, Any] = dict(usage)
        names = (name for name in CASE_USAGE_NAMES if name in total and name in call)
        sums: dict[str, Any] = {name: total[name] + call[name] for name in names}
        if prices and "cost_usd" in sums:
            models = total.get("models", {})
            input_count, output_count, *_ = models.get(model, (0, 0))
            counts = input_count + call["input_tokens"], output_count + call["output_tokens"]
            sums["models"] = models | {model: (*counts, *prices)}
        self._usage = cast(CaseUsage, sums)

    def pop_usage(self) -> CaseUsage | None:
        """Return the sums, or None if there was no call, and reset the meter."""
        usage, self._usage = self._usage, None
        return usage
