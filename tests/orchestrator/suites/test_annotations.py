"""User functions may be annotated with names that are imported only under TYPE_CHECKING."""

from typing import TYPE_CHECKING

from evals_core import Case, Suite, scorer, target
from evals_orchestrator import run
from evals_workers.timing import Benchmark, timing_report

if TYPE_CHECKING:
    from numpy import ndarray


def test_scorer_and_target_allow_unresolved_annotations():
    @target
    def repeat_input(input: ndarray) -> ndarray:
        return input * 2

    @scorer
    def has_min_length(output: ndarray, *, min_length: int) -> bool:
        return len(output) >= min_length

    scorers = [has_min_length.using(min_length=4)]
    suite = Suite("typed", [Case("a", [1, 2])], scorers, target=repeat_input)
    assert [observation.score for observation in run(suite, processes=1).observations()] == [1]


def test_benchmark_functions_allow_unresolved_annotations():
    def make_input(scale: int, seed: int) -> ndarray:
        return [seed] * scale

    def sum_values(values: ndarray) -> int:
        return sum(values)

    benchmark = Benchmark(
        "sum",
        scales=[3],
        make_input=make_input,
        implementations={"ours": sum_values, "theirs": sum},
        baseline="theirs",
    )
    (comparison,) = timing_report(benchmark.run("quick")).comparisons
    assert comparison.verdict != "invalid"
