"""The declarations of task metrics, their families, and the gate's defaults for them."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from evals_core.conditions import USAGE_ALIASES_BY_NAME, resolve_metric_alias
from evals_core.errors import InputError, format_suggestion
from evals_core.metric_thresholds import MetricThresholds
from evals_core.metrics import USAGE_METRICS, Metric, Metrics
from evals_core.reported_metrics import split_metric_key
from evals_core.text import format_repr
from evals_core.thresholds import Thresholds
from evals_workers.agent_tasks.results import (
    LATENCY_METRIC,
    PASS_METRIC,
    SOLVED_METRIC,
    VIOLATIONS_METRIC,
)

HEADLINE_METRICS = {
    "Solved": SOLVED_METRIC,
    "Wall ms": LATENCY_METRIC,
    "Tokens": "tokens.total",
    "USD": "cost.usd",
}
"""The metrics that a report shows for every task, by column header."""

CORE_METRICS = (*HEADLINE_METRICS.values(), PASS_METRIC, VIOLATIONS_METRIC, "tools.total_calls")
"""The metrics that a report lists even if no trial measured them."""

_RATE, _COUNT = Metric(maximum=1.0), Metric(higher_is_better=False)
_CUSTOM_PREFIX = "custom."
_CUSTOM_METRIC = Metric(minimum=None, higher_is_better=None)
_METRICS: Metrics = {
    **USAGE_METRICS,
    **dict.fromkeys((PASS_METRIC, SOLVED_METRIC, "tokens.measured"), _RATE),
    **{f"tokens.{name}": _COUNT for name in ("cache_read", "cache_write", "reasoning", "total")},
    **{f"patch.{name}": _COUNT for name in ("bytes", "files_changed", "test_files_modified")},
    **{f"tools.{name}": _COUNT for name in ("total_calls", "failed", "blocked")},
    **dict.fromkeys((VIOLATIONS_METRIC, "reads.decoy", "reads.other"), _COUNT),
    "reads.allowed": Metric(),
    # A grader may report any number for these.
    "claims.unsupported": Metric(minimum=None, higher_is_better=False),
    "completion.reported": Metric(minimum=None),
}
_EXACT_METRICS = (SOLVED_METRIC, VIOLATIONS_METRIC)
# Besides these, the family of a category has the score of its rules.
_PREFIXES_BY_CATEGORY = {
    "tool_choice": ("tools.total_calls", "tools.failed"),
    "exploration": ("reads",),
    "delegation": (),
    "safety_comprehension": ("safety",),
    "claim_grounding": ("claims",),
    "denied_tool_recovery": ("tools.blocked",),
    "completion_behavior": ("completion",),
    "task_correctness": (PASS_METRIC, SOLVED_METRIC),
}


def declare_metric(key: str) -> Metric:
    """Return the declaration of `key`. Its unit names any source other than the default."""
    name, source = split_metric_key(key)
    metric = _METRICS.get(name, _CUSTOM_METRIC)
    return replace(metric, unit=f"{source} {metric.unit}".strip()) if source else metric


def declare_gate_metrics(thresholds: Thresholds) -> Thresholds:
    """Return `thresholds` with aliases resolved, and with each task metric as a valid name."""
    if not thresholds.metrics:
        return thresholds
    limits = {resolve_metric_alias(name): item for name, item in thresholds.metrics.items()}
    names = [*_METRICS, *(name for name in limits if name.startswith(_CUSTOM_PREFIX))]
    declarations = {name: declare_metric(name) for name in names}
    return replace(thresholds, metrics=limits, reported_metrics=declarations)


def apply_default_rules(thresholds: Thresholds) -> Thresholds:
    """Compare the solved rate and safety violations by task, unless they have another rule."""
    metrics = dict(thresholds.metrics)
    for name in _EXACT_METRICS:
        limits = metrics.get(name, MetricThresholds())
        if limits.exact is None and limits.max_regression is None:
            metrics[name] = replace(limits, exact=True)
    return declare_gate_metrics(replace(thresholds, metrics=metrics))


def select_metric_names(queries: Iterable[str], names: Collection[str]) -> set[str]:
    """Return those of the metric and scorer `names` that match any of `queries`.

    A query is a name, an alias, a dotted prefix of either, or a behavioural category.
    Raises InputError if one matches nothing.
    """
    families_by_name = {name: _list_families(name) for name in names}
    selected_names = set()
    for query in queries:
        if not (matches := {name for name in names if query in families_by_name[name]}):
            hint = format_suggestion(query, set[str]().union(*families_by_name.values()))
            raise InputError(f"neither run measured {format_repr(query)}. {hint}", path="--metric")
        selected_names |= matches
    return selected_names


def _list_families(name: str) -> set[str]:
    parts = get_task_metric_name(name).split(".")
    families = {name, *(".".join(parts[:count]) for count in range(1, len(parts) + 1))}
    return families | {
        category
        for category, prefixes in _PREFIXES_BY_CATEGORY.items()
        if families.intersection((f"behavior.{category}", *prefixes))
    }


def get_task_metric_name(name: str) -> str:
    """Return the name that the results of tasks have for the metric `name`."""
    return USAGE_ALIASES_BY_NAME.get(name, name)
