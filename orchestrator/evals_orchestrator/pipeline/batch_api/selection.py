"""The choice of the job sources whose calls go through batch APIs."""

from evals_core.declaration import AnyDeclaration
from evals_core.scorers import Scorer
from evals_orchestrator.pipeline.config import RunConfig
from evals_orchestrator.pipeline.job_sources import JobSourceContext
from evals_orchestrator.pipeline.plan import CallPlan
from evals_orchestrator.store.records import RunState
from evals_orchestrator.store.run_file import OPEN_BATCHES_NOTE, RunFile
from evals_orchestrator.suites.batch_api import EARLY_STOP_NOTE, has_batch_provider, is_deferrable


def list_source_callables(
    context: JobSourceContext,
) -> list[tuple[AnyDeclaration | None, CallPlan]]:
    """Return each job source's declaration, which a remote scorer lacks, and its plan."""
    plan, header = context.plan, context.header
    variants = [header.variants[index].name for index in header.executed_variant_indexes]
    scorers = (binding.scorer for binding in plan.suite.bindings)
    local_scorers = [scorer if isinstance(scorer, Scorer) else None for scorer in scorers]
    targets = [(plan.suite.target[variant], plan.targets[variant]) for variant in variants]
    return [*targets, *zip(local_scorers, plan.scorers, strict=True)]


def select_deferrable_sources(
    file: RunFile, context: JobSourceContext, state: RunState, config: RunConfig
) -> list[int]:
    """Return the indexes of the job sources that use a batch API, or may have done so earlier."""
    has_used_batches = file.get_metadata(OPEN_BATCHES_NOTE) is not None
    if not (has_used_batches or any(spec.batch_api for spec in config.providers.values())):
        return []
    if context.header.early_stop and state.case_limit and not has_used_batches:
        config.reporter.log_message(EARLY_STOP_NOTE)
        return []
    return [
        index
        for index, (declaration, _) in enumerate(list_source_callables(context))
        if declaration and is_deferrable(declaration)
        if has_used_batches or has_batch_provider(declaration, config.providers)
        if not (config.runner and isinstance(declaration, Scorer))
    ]
