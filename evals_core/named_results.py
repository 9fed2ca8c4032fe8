"""The columns of a scorer that returns several named results: one for each name.

Summaries, comparisons, baselines and exports treat each column as a scorer of its own, named
`scorer.name`, with the key `KEY.name`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from evals_core.metrics import Metrics, Outcome, get_kind, make_absent_result_outcome
from evals_core.results import BindingInfo
from evals_core.thresholds import Thresholds


def list_result_columns(
    binding: BindingInfo, metrics: Metrics, returned_names: Sequence[str]
) -> list[BindingInfo]:
    """Return the columns of `binding`: its scores, then its metrics in declaration order.

    The first column has the corpus metrics. A scorer without named results has only that one.
    """
    names = [name for name in returned_names if name not in metrics]
    names += [name for name, metric in metrics.items() if not metric.formula]
    columns = [
        replace(
            binding,
            name=f"{binding.name}.{name}",
            key=f"{binding.key}.{name}",
            metric=metrics.get(name),
        )
        for name in names
    ] or [binding]
    corpus_metrics = {name: metric for name, metric in metrics.items() if metric.formula}
    return [replace(columns[0], corpus_metrics=corpus_metrics or None), *columns[1:]]


def inherit_scorer_thresholds(thresholds: Thresholds, columns: Sequence[BindingInfo]) -> Thresholds:
    """Return `thresholds`, with those of each scorer applied to each of its named results.

    A result's own thresholds take precedence. A metric inherits only `min_coverage`.
    """
    scorers, defaults = dict(thresholds.scorers), vars(Thresholds())
    for column in columns:
        if column.result_name and (parent := thresholds.scorers.get(column.scorer_name)):
            values = vars(thresholds.scorers.get(column.name) or Thresholds())
            overrides = {key: value for key, value in values.items() if value != defaults[key]}
            if overrides.keys() & {"max_drop", "exact"}:  # they select the rule together
                overrides |= {"max_drop": values["max_drop"], "exact": values["exact"]}
            inherited = Thresholds(min_coverage=parent.min_coverage) if column.metric else parent
            scorers[column.name] = replace(inherited, **overrides)
    return replace(thresholds, scorers=scorers)


def split_outcomes(
    outcomes: list[Outcome | None], columns: Sequence[BindingInfo]
) -> list[list[Outcome | None]]:
    """Return a list of outcomes for each of `columns`, from the stored `outcomes` of its jobs."""
    if not columns[0].result_name:
        return [outcomes]
    try:
        # The common case: every job returned every name, and nothing else.
        jobs: list[Any] = outcomes
        if set(map(len, jobs)) == {2}:
            mappings = [job["scores"] for job in jobs]
            names = [column.result_name for column in columns]
            return [[mapping[name] for mapping in mappings] for name in names]
    except KeyError, TypeError:
        pass
    names = [column.result_name for column in columns]
    return [[_select_result(outcome, name) for outcome in outcomes] for name in names]


def _select_result(outcome: Any, name: str) -> Any:
    """Return the result `name` of a job, with the job's details where it has none of its own."""
    if not (isinstance(outcome, dict) and "scores" in outcome):
        is_bare_score = outcome is not None and get_kind(outcome) == "score"
        return make_absent_result_outcome(name) if is_bare_score else outcome
    if (result := outcome["scores"].get(name)) is None:
        return make_absent_result_outcome(name)
    details = {key: value for key, value in outcome.items() if key not in ("score", "scores")}
    if not details:
        return result
    return details | (result if isinstance(result, dict) else {"score": result})
