"""Scorers of a task's result, and an adapter with which any scorer grades a patch or transcript."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

from evals_core.declaration import PreparedCallable
from evals_core.metrics import Inconclusive, Score
from evals_core.scorers import AnyScorer, Scorer
from evals_workers.agent_tasks.results import PASS_METRIC, TaskResult
from evals_workers.redaction.scoring import PartialOutputScorer, reject_redacted

GradedPart = Literal["patch", "transcript", "both", "result"]


def _score_outcome(output: TaskResult) -> Score | Inconclusive:
    """1 if the task passed, and 0 if the work was wrong or the runner did not finish."""
    if output["outcome"] == "pass":
        return Score(1)
    return _get_infrastructure_failure(output) or Score(0, *_describe_failure(output))


def _score_behavior(output: TaskResult, *, category: str) -> Score | Inconclusive:
    """1 if the rules of a category are satisfied, and 0 if one is violated."""
    if failure := _get_infrastructure_failure(output):
        return failure
    result = output["behavior"]["categories"][category]
    label = result["label"]
    if label == "satisfied":
        return Score(1, meta=result)
    reason = f"{label}: {'. '.join(evidence['excerpt'] for evidence in result['evidence'])}"
    return Score(0, reason, result) if label == "violated" else Inconclusive(reason, result)


def build_outcome_scorer() -> AnyScorer:
    """Return the scorer named `result.pass`."""
    return PartialOutputScorer(function=_score_outcome, id=PASS_METRIC, name=PASS_METRIC)


def build_behavior_scorer(category: str) -> AnyScorer:
    """Return the scorer named `behavior.<category>`."""
    name, config = f"behavior.{category}", {"category": category}
    return PartialOutputScorer(function=_score_behavior, id="behavior", name=name, config=config)


def _get_infrastructure_failure(result: TaskResult) -> Inconclusive | None:
    """Return the outcome that every scorer gives after an infrastructure failure, else None."""
    return None if result["machinery"] == "ok" else Inconclusive(*_describe_failure(result))


def _describe_failure(result: TaskResult) -> tuple[str, dict[str, Any]]:
    """Return the reason and the metadata for the outcome of a failed trial."""
    return f"{result['failureClass']}: {result['reason']}", {"failureClass": result["failureClass"]}


def build_grading_scorer(grader: AnyScorer, graded_part: GradedPart) -> AnyScorer:
    """Return `grader`, adapted to receive `graded_part` of a task's result as its `output`.

    The id includes `graded_part`, since scores of a patch and of a transcript are not comparable.
    """
    if hasattr(grader, "reasoning"):  # in a patch or a transcript, <think> is ordinary text
        grader = grader.replace(reasoning="keep")
    values = {item.name: getattr(grader, item.name) for item in fields(Scorer)}
    adapted_scorer = _GradingScorer(**values, grader=grader, graded_part=graded_part)
    return adapted_scorer.replace(id=f"{grader.id}/{graded_part}")


@dataclass(frozen=True, eq=False, kw_only=True)
class _GradingScorer(PartialOutputScorer):
    grader: AnyScorer
    graded_part: GradedPart

    def _prepare_callable(self) -> PreparedCallable:
        """Let the grader's own class prepare the function, which a pool process may replace."""
        return self.grader.replace(function=self.function, config=self.config)._prepare_callable()

    def _select_fields(self, prepared: PreparedCallable) -> PreparedCallable:
        prepared = super()._select_fields(prepared)
        if "output" not in prepared.parameter_names:
            return prepared
        return self._add_extraction(prepared, partial(_extract_graded_part, self.graded_part))


def _extract_graded_part(graded_part: GradedPart, result: TaskResult) -> Any:
    if failure := _get_infrastructure_failure(result):
        return failure
    if graded_part == "both":
        return reject_redacted(f"Transcript:\n{result['transcript']}\n\nPatch:\n{result['patch']}")
    return reject_redacted(result if graded_part == "result" else result[graded_part])
