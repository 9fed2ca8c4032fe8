"""What reuse and an early stop saved, for the summary of a run."""

from collections import Counter
from collections.abc import Iterator

from evals_core.declaration import format_scorer_label
from evals_core.text import format_count
from evals_core.usage import UsageCounter, format_usd
from evals_orchestrator.runs.stored_run import StoredRun


def describe_savings(run: StoredRun) -> Iterator[str]:
    """Yield a line for each scorer of a run that reuses results, and one for an early stop."""
    if reuse := run.header.reuse:
        job_counts, reused_counts = Counter[int](), Counter[int]()
        for binding_index, worker, count in run.repository.count_results_by_worker():
            job_counts[binding_index] += count
            reused_counts[binding_index] += count if worker == reuse.worker_id else 0
        for index, binding in enumerate(run.header.bindings):
            label = format_scorer_label(binding.scorer.name, binding.scorer.key)
            results = format_count(job_counts[index], "result")
            yield f"{label}: reused {reused_counts[index]:,} of {results} from {reuse.run_id}"
    if run.state.is_decided_early and (used_count := run.state.case_limit):
        unused_count, usage = run.header.case_count - used_count, run.state.total_usage
        phrases = [format_count(unused_count, "case")]
        if call_count := usage.get(UsageCounter.CALLS):
            saved_count = round(call_count * unused_count / used_count)
            phrases.append(f"about {format_count(saved_count, 'model call')}")
        if cost_usd := usage.get(UsageCounter.COST_USD):
            phrases.append(f"about {format_usd(cost_usd * unused_count / used_count)}")
        yield f"stopping early saved {', '.join(phrases)}"
