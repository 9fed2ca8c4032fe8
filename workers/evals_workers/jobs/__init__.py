"""The jobs of a batch: the arguments of each call, and the result to send for it."""

from evals_core.scorers import Scorer
from evals_workers.catalog import CallableCatalog
from evals_workers.jobs.batch import CallableJobs, DecodedBatch
from evals_workers.jobs.execution import TargetJobs
from evals_workers.jobs.scoring import ScorerJobs
from evals_workers.messages import JOURNAL_FIELD, OPERATION_FIELD


def build_jobs(batch: DecodedBatch, catalog: CallableCatalog) -> list[CallableJobs]:
    """Return the jobs of each callable of `batch`. Raise EvalError if they cannot run here."""
    field_names = batch.header.field_names
    if JOURNAL_FIELD not in field_names and OPERATION_FIELD not in field_names:
        return _build_call_jobs(batch, catalog)
    from evals_workers.jobs.batch_api import DeferrableJobs, OperationJobs  # start-up time

    if JOURNAL_FIELD in field_names:
        return [DeferrableJobs(batch, jobs) for jobs in _build_call_jobs(batch, catalog)]
    reference = batch.header.callables[0]
    return [OperationJobs(batch, reference, catalog.resolve_declaration(reference))]


def _build_call_jobs(batch: DecodedBatch, catalog: CallableCatalog) -> list[CallableJobs]:
    jobs: list[CallableJobs] = []
    for reference in batch.header.callables:
        declaration = catalog.resolve_declaration(reference)
        if isinstance(declaration, Scorer):
            jobs.append(ScorerJobs(batch, reference, declaration))
        else:
            jobs.append(TargetJobs(batch, reference, declaration, catalog.target_tags))
    return jobs
