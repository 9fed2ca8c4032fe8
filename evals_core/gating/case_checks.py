"""The gate's checks of metrics in single cases and trials: the rule `exact`, and conditions."""

from collections.abc import Iterable, Iterator
from itertools import islice

from evals_core.conditions import format_value
from evals_core.gating.case_changes import CaseMetricChange
from evals_core.gating.checks import GateCheck
from evals_core.gating.comparison import Comparison
from evals_core.results import RunInfo
from evals_core.summaries.breaches import Breach
from evals_core.summaries.summary import ResultsSummary
from evals_core.text import format_count

CASE_CHANGE_SUBJECT = "metric changes"
CONDITION_SUBJECT = "thresholds"
_MAX_LISTED_FAILURES = 100


def iter_case_checks(summary: ResultsSummary, comparison: Comparison) -> Iterator[GateCheck]:
    """Yield a failed check for each regression of an `exact` metric, then for each breach."""
    info, collector = summary.info, summary.breach_collector
    changes = (_describe_change(info, item) for item in comparison.case_changes if item.fails_gate)
    yield from _iter_failed_checks(changes, comparison.failed_change_count, CASE_CHANGE_SUBJECT)
    breaches = (_describe_breach(info, item) for item in collector.breaches if item.level == "fail")
    yield from _iter_failed_checks(breaches, collector.failure_count, CONDITION_SUBJECT)


def _iter_failed_checks(texts: Iterable[str], count: int, subject: str) -> Iterator[GateCheck]:
    for text in islice(texts, _MAX_LISTED_FAILURES):
        yield GateCheck("failed", text, subject)
    if count > _MAX_LISTED_FAILURES:
        text = f"and {format_count(count - _MAX_LISTED_FAILURES, 'more such failure')}"
        yield GateCheck("failed", text, subject)


def _describe_change(info: RunInfo, change: CaseMetricChange) -> str:
    before, after = change.format_means()
    location = f"{info.case_noun} {change.case}, target {info.variant}"
    return f"{location}: the mean of {change.name} went from {before} to {after}"


def _describe_breach(info: RunInfo, breach: Breach) -> str:
    location = f"target {breach.variant}"
    if breach.case is not None:
        location = f"{info.case_noun} {breach.case}, {location}, trial {breach.trial}"
    return f"threshold {breach.expression}: it is {format_value(breach.value)} for {location}"
