"""The rule that no score depends on the marker in a redacted output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from evals_core.extraction import OutputExtractor
from evals_core.metrics import Inconclusive, Outcome, make_inconclusive_outcome
from evals_core.protocol import ScoreJob
from evals_core.scorers import AnyScorer, Scorer
from evals_workers.redaction import is_redacted

REDACTED_FIELDS = ("output", "transcript")
REDACTED_OUTCOME = Inconclusive(
    "the output contained a credential of the suite, and was stored redacted. "
    "Stop the target from returning it"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class PartialOutputScorer(Scorer[..., Any]):
    """A scorer that reads only part of an output, and itself refuses a part that is redacted."""


def reject_redacted(output: Any) -> Any:
    """Return `output`, or REDACTED_OUTCOME if a credential was removed from it."""
    return REDACTED_OUTCOME if is_redacted(output) else output


def guard_scorer_function(scorer: AnyScorer, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` of `scorer`, wrapped so that it never receives a redacted output."""
    prepared = scorer.prepared
    for index, name in enumerate(prepared.parameter_names):
        if name in REDACTED_FIELDS and not isinstance(scorer, PartialOutputScorer):
            function = OutputExtractor(index, reject_redacted).wrap_function(
                function, is_batch=scorer.batch is not None, is_async=prepared.is_async
            )
    return function


def discard_redacted_scores(jobs: Sequence[ScoreJob], outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return a batch runner's `outcomes`, inconclusive for each job whose output is redacted."""
    return [
        make_inconclusive_outcome(REDACTED_OUTCOME.reason)
        if is_redacted([job.fields.get(name) for name in REDACTED_FIELDS])
        and not isinstance(job.scorer, PartialOutputScorer)
        else outcome
        for job, outcome in zip(jobs, outcomes, strict=True)
    ]
