"""The counts of a target's replies and conversations that a limit cut short."""

from collections import Counter
from collections.abc import Iterator

from evals_core.results import Page, Results
from evals_core.serialization import ABSENT

TRUNCATED_REPLY_CODE = "truncated_reply"
CONVERSATION_LIMITS = ("max_turns", "max_tool_calls", "max_total_tokens")


def count_truncations(run: Results) -> Counter[str]:
    """Count the conversations that ended at each of `CONVERSATION_LIMITS`.

    `TRUNCATED_REPLY_CODE` counts the outputs that were scored although truncated, or failed for it.
    """
    trials = range(run.info.outputs_per_case or run.info.trial_count)
    pages = run.iter_pages()
    return Counter(
        cause for page in pages for trial in trials for cause in _iter_causes(page, trial)
    )


def _iter_causes(page: Page, trial: int) -> Iterator[str]:
    for details in page.read_column("output_details", trial):
        if details is ABSENT:
            continue
        if details.get("truncated"):
            yield TRUNCATED_REPLY_CODE
        if (stop_reason := details.get("transcript", {}).get("stop_reason")) in CONVERSATION_LIMITS:
            yield stop_reason
    for failure in page.trials[trial].failures_by_row.values():
        if failure.code == TRUNCATED_REPLY_CODE:
            yield failure.code
