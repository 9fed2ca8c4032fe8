"""The section of a report that lists the breaches of its gate's conditions."""

from evals_core.conditions import format_value
from evals_core.gating.case_checks import CONDITION_SUBJECT
from evals_core.reports.document import Table
from evals_core.reports.model import Section
from evals_core.summaries.summary import ResultsSummary


def list_breach_sections(summary: ResultsSummary) -> list[Section]:
    """Return the section, unless the run has neither conditions nor reported metrics."""
    collector, info = summary.breach_collector, summary.info
    if not (collector.conditions or info.reported_metrics):
        return []
    breaches, rows = collector.breaches, []
    for breach in breaches:
        case, trial = breach.case or "(summary)", "" if breach.trial is None else str(breach.trial)
        rows.append((breach.expression, breach.level, case, trial, format_value(breach.value)))
    headers = ("Condition", "Level", info.case_noun.title(), "Trial", "Value")
    return [Section(CONDITION_SUBJECT, breaches, [Table.from_rows("Thresholds", headers, rows)])]
