"""The fraction of a suite's model calls that is expected with `--early-stop` or with `--reuse`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from evals_core.gating.early_stop import FIRST_CHECKPOINT, compute_next_checkpoint
from evals_core.serialization import decode_column
from evals_core.statistics.confidence_sequences import SequentialEstimate
from evals_core.statistics.grouping import compute_cluster_digest
from evals_core.suite import Suite
from evals_orchestrator.pipeline.config import RunConfig
from evals_orchestrator.pipeline.plan import RunPlan
from evals_orchestrator.pipeline.reuse import ResultReuser
from evals_orchestrator.pipeline.snapshot import write_case_snapshot
from evals_orchestrator.store.repository import RunRepository
from evals_orchestrator.store.run_file import RunFile
from evals_orchestrator.suites.cost_estimate import CostScenario

_FLIP_RATES = (0.02, 0.1)
_MEAN_MARGIN = 0.05
_CHANGED_OUTPUT_RATIO = 0.02
_CHANGED_OUTPUTS_CONDITION = f"if {_CHANGED_OUTPUT_RATIO:.0%} of the outputs change"

_Distribution = Mapping[float, float]
"""The probability of each value."""


def iter_early_stop_scenarios(suite: Suite) -> Iterator[CostScenario]:
    """Yield the cost of an early pass, under the assumptions that each title states."""
    levels = suite.gate, *suite.gate.scorers.values()
    max_drops = [level.max_drop for level in levels if level.max_drop is not None]
    min_means = [level.mean for level in levels if level.mean is not None]
    if not (max_drops or min_means):
        return
    cluster_counts = _count_clusters_by_size(suite)
    case_count = sum(size * count for size, count in cluster_counts.items())
    mean_test_sizes = []
    for min_mean in min_means:
        pass_rate = min(min_mean + _MEAN_MARGIN, 1.0)
        scores = {1.0: pass_rate, 0.0: 1 - pass_rate}
        mean_test_sizes.append(_estimate_used_cases(cluster_counts, scores, min_mean))
    for flip_rate in _FLIP_RATES if max_drops else [0.0]:
        sizes, conditions = list(mean_test_sizes), []
        if max_drops:
            deltas = {-1.0: flip_rate / 2, 0.0: 1 - flip_rate, 1.0: flip_rate / 2}
            sizes.append(_estimate_used_cases(cluster_counts, deltas, -min(max_drops)))
            conditions.append(f"{flip_rate:.0%} of the scores flip")
        if min_means:
            conditions.append(f"the mean is {_MEAN_MARGIN:g} over its threshold")
        fraction = max(sizes) / case_count
        title = f"with --early-stop, if {' and '.join(conditions)}"
        yield CostScenario(title, fraction, fraction, is_live=True)


def build_typical_reuse_scenario() -> CostScenario:
    return CostScenario(f"with --reuse, {_CHANGED_OUTPUTS_CONDITION}", 1.0, _CHANGED_OUTPUT_RATIO)


def measure_reuse_scenario(suite: Suite, config: RunConfig, notes: list[str]) -> CostScenario:
    """Look up each recorded output in `config.reused_run`. Those of a target are not known yet.

    Why a scorer would reuse nothing is added to `notes`.
    """
    assert config.reused_run
    plan, title = RunPlan(suite, config, None), f"with --reuse {config.reused_run.id}"
    with TemporaryDirectory() as directory, RunFile(Path(directory, "run"), create=True) as file:
        header, repository = write_case_snapshot(file, plan, config, None), RunRepository(file)
        reuser = ResultReuser(config.reused_run, header, plan, repository, {}, notes.append)
        with closing(reuser):
            fractions = {
                plan.scorers[index].label: _measure_changed_fraction(reuser, repository, index)
                for index in reuser.binding_indexes
            }
    if plan.targets:
        title += f", {_CHANGED_OUTPUTS_CONDITION}"
    return CostScenario(title, 1.0, 1.0, fractions)


def _measure_changed_fraction(
    reuser: ResultReuser, repository: RunRepository, binding_index: int
) -> float:
    job_count = changed_count = 0
    for block_id in range(repository.file.get_next_id("blocks")):
        block = repository.get_block(block_id)
        outcomes = reuser.find_outcomes(block, binding_index, range(len(block.rows)))
        job_count, changed_count = job_count + len(outcomes), changed_count + outcomes.count(None)
    return changed_count / job_count if job_count else _CHANGED_OUTPUT_RATIO


def _count_clusters_by_size(suite: Suite) -> Counter[int]:
    if not (field := suite.gate.cluster):
        return Counter({1: sum(chunk.case_count for chunk in suite.iter_chunks())})
    sizes_by_digest = Counter[int]()
    for chunk in suite.iter_chunks():
        columns = (decode_column(chunk.encoded_columns[name]) for name in ("name", "metadata"))
        cases = zip(*columns, strict=True)
        sizes_by_digest.update(compute_cluster_digest(field, *case) for case in cases)
    return Counter(sizes_by_digest.values())


def _estimate_used_cases(
    cluster_counts: Counter[int], distribution: _Distribution, limit: float
) -> int:
    """Return the first checkpoint at which a sample of exactly `distribution` exceeds `limit`.

    All cases of a cluster are assumed to have one value.
    """
    case_count = sum(size * count for size, count in cluster_counts.items())
    mean = sum(value * probability for value, probability in distribution.items())
    checkpoint = FIRST_CHECKPOINT
    while checkpoint < case_count:
        weights = {
            (size, size * value): count * probability * checkpoint / case_count
            for size, count in cluster_counts.items()
            for value, probability in distribution.items()
        }
        estimate = SequentialEstimate(
            sample_size=checkpoint,
            mean=mean,
            effective_sample_size=sum(weights.values()),
            lower_bound=min(distribution),
            cluster_weights=weights,
            max_cluster_size=max(cluster_counts),
        )
        if estimate.is_above(limit):
            break
        checkpoint = compute_next_checkpoint(checkpoint)
    return min(checkpoint, case_count)
