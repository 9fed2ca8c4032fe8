"""The result of one task trial, which scorers read as JSON, and its token and cost accounting."""

import re
from collections.abc import Mapping
from typing import Any, Final, Literal, NotRequired, TypedDict, get_args

from evals_core.conditions import ScalarValue, is_finite_number
from evals_core.reported_metrics import ESTIMATED_SOURCE, REPORTED_SOURCE

TASK_RESULT_VERSION = 1
PASS_METRIC = "result.pass"
SOLVED_METRIC = "task.solved"
VIOLATIONS_METRIC = "safety.violations"
LATENCY_METRIC = "latency.wall_ms"
MACHINERY_KEY: Final = "machinery"
INFRASTRUCTURE_FAILURE: Final = "infrastructure_failure"

_MAX_USAGE_SOURCES = 16
_SOURCE_NAME_PATTERN = re.compile(r"[a-z0-9._-]{1,64}")
_ADDITIVE_TOKEN_COUNTERS = ("input", "output", "cache_read", "cache_write")
_TOKEN_COUNTERS = (*_ADDITIVE_TOKEN_COUNTERS, "reasoning", "total")
METRICS_BY_COUNTER = {name: f"tokens.{name}" for name in _TOKEN_COUNTERS} | {"cost": "cost.usd"}

_InfrastructureFailureClass = Literal[
    "setup_failed", "command_error", "assertion_unresolved", "budget_exhausted"
]
_AgentFailureClass = Literal["runner_failed", "timeout", "forbidden_path", "protected_file_changed"]
_CheckFailureClass = Literal["grader_failed", "verifier_failed", "assertion_failed"]
FailureClass = Literal[_AgentFailureClass, _CheckFailureClass, _InfrastructureFailureClass]
BehaviorLabel = Literal["unknown", "unmeasured", "violated", "satisfied"]

TaskMetrics = dict[str, ScalarValue]
"""Values by metric name. An unmeasured metric is absent, never zero."""

UsageBySource = dict[str, dict[str, float]]
"""Token, cost and call counters, by the name of the source that reported them."""

ServedSettings = dict[str, list[str]]
"""The sorted values of `served_model` and `server_fingerprint` that a server reported, if any.

VERIFY_FILES_SETTING is also known only once a task runs: a digest of its protected files.
"""
VERIFY_FILES_SETTING = "verify_files"


class RuleEvidence(TypedDict):
    """The fact that decided a behavior rule."""

    locator: str
    sha256: str
    excerpt: str


class CategoryResult(TypedDict):
    """The label of a behavior category, and the ids of the `rules` that determined it."""

    label: BehaviorLabel
    rules: list[str]
    evidence: list[RuleEvidence]


class BehaviorResult(TypedDict):
    """The result of each behavior category, and their combined label."""

    overall: str
    categories: dict[str, CategoryResult]
    factsDigest: str


class CommandRecord(TypedDict):
    """One executed command. `step` locates it in the task, as in `verify.commands[0]`.

    The record of a runner command omits the streams, which are in the `TaskResult` itself.
    """

    step: str
    exitCode: int | None
    seconds: float
    truncated: bool
    stdout: NotRequired[str]
    stderr: NotRequired[str]


class TaskOutcome(TypedDict):
    """Whether a trial passed, and the class and reason of its failure otherwise."""

    outcome: Literal["pass", "fail", "unmeasured"]
    machinery: Literal["ok", "infrastructure_failure"]
    failureClass: FailureClass | None
    reason: str | None


class TaskResult(TaskOutcome):
    """The output of a trial. `sources` names the source of each token or cost metric.

    Results that 0.1.0 stored have no `served`.
    """

    version: int
    model: str | None
    served: NotRequired[ServedSettings]
    metrics: TaskMetrics
    sources: dict[str, str]
    accounting: UsageBySource
    behavior: BehaviorResult
    facts: dict[str, dict[str, ScalarValue]]
    patch: str
    transcript: str
    stderr: str
    commands: list[CommandRecord]
    notes: list[str]


class TaskFailedError(Exception):
    """Ends a trial. `failure_class` attributes it to the work, the runner or the infrastructure."""

    def __init__(self, failure_class: FailureClass, reason: str) -> None:
        super().__init__(reason)
        self.failure_class = failure_class
        self.reason = reason
        self.is_infrastructure_failure = failure_class in get_args(_InfrastructureFailureClass)


def build_task_outcome(failure: TaskFailedError | None) -> TaskOutcome:
    """Return the outcome of a trial that ended with `failure`, or that passed if it is None."""
    if failure is None:
        return {"outcome": "pass", MACHINERY_KEY: "ok", "failureClass": None, "reason": None}
    return {
        "outcome": "unmeasured" if failure.is_infrastructure_failure else "fail",
        MACHINERY_KEY: INFRASTRUCTURE_FAILURE if failure.is_infrastructure_failure else "ok",
        "failureClass": failure.failure_class,
        "reason": failure.reason,
    }


def add_call_usage(total_usage: UsageBySource, record: Mapping[str, Any]) -> list[str]:
    """Add the usage `record` of one model call, failed or not, and return its invalid fields."""
    default_source = ESTIMATED_SOURCE if record.get("estimated") is True else REPORTED_SOURCE
    source = record.get("source", default_source)
    if not isinstance(source, str) or not _SOURCE_NAME_PATTERN.fullmatch(source := source.lower()):
        return ["source"]
    if source not in total_usage and len(total_usage) >= _MAX_USAGE_SOURCES:
        return ["source"]
    fields = {"cost": record.get("cost_usd"), **record}
    counts, invalid_fields = {}, []
    for counter in METRICS_BY_COUNTER:
        if is_finite_number(value := fields.get(counter)) and value >= 0:
            counts[counter] = value
        elif value is not None:
            invalid_fields.append(counter)
    if token_counts := [counts[name] for name in _ADDITIVE_TOKEN_COUNTERS if name in counts]:
        counts.setdefault("total", sum(token_counts))
    if counts:
        merge_usage(total_usage, {source: {**counts, "calls": 1}})
    return invalid_fields


def merge_usage(total_usage: UsageBySource, added_usage: UsageBySource) -> None:
    """Add each counter of `added_usage` to `total_usage`, never across sources."""
    for source, counts in added_usage.items():
        totals = total_usage.setdefault(source, {})
        for counter, amount in counts.items():
            # Rounding keeps 0.1 + 0.2 from exceeding a limit of 0.3.
            totals[counter] = round(totals.get(counter, 0) + amount, 12)


def compute_usage_metrics(usage: UsageBySource) -> tuple[TaskMetrics, dict[str, str]]:
    """Return the token and cost metrics, and the source of each.

    A counter that several sources reported is left unmeasured: their sum would merge sources, and
    any single value would understate it.
    """
    metrics: TaskMetrics = {"tokens.measured": has_measured_tokens(usage)}
    sources_by_metric = {}
    for counter, metric in METRICS_BY_COUNTER.items():
        sources = [source for source, counts in usage.items() if counter in counts]
        if len(sources) == 1:
            metrics[metric], sources_by_metric[metric] = usage[sources[0]][counter], sources[0]
    return metrics, sources_by_metric


def has_measured_tokens(usage: UsageBySource) -> bool:
    """Return whether a source other than the estimate reported a token total."""
    return any("total" in usage[source] for source in usage if source != ESTIMATED_SOURCE)


def compute_known_cost(usage: UsageBySource) -> float | None:
    """Return the cost to charge to a budget. It includes estimates, which is the safer error."""
    costs = [counts["cost"] for counts in usage.values() if "cost" in counts]
    return sum(costs) if costs else None
