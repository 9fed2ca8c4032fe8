"""DeepEval in synchronous mode, which is its fastest for cheap metrics."""

from deepeval import evaluate
from deepeval.evaluate import AsyncConfig, CacheConfig, DisplayConfig
from deepeval.metrics import BaseMetric
from deepeval.test_case import LLMTestCase
from scoring import get_selected_scorers, load_cases, print_score_totals


def build_metric(scorer):
    class ScorerMetric(BaseMetric):
        __name__ = scorer.__name__
        threshold = 0.0

        def measure(self, test_case, *_, **__):
            self.score = scorer(test_case.actual_output, test_case.expected_output)
            self.success = True
            return self.score

        async def a_measure(self, test_case, *_, **__):
            return self.measure(test_case)

        def is_successful(self):
            return True

    return ScorerMetric()


evaluation = evaluate(
    [
        LLMTestCase(
            input=case["input"], actual_output=case["output"], expected_output=case["expected"]
        )
        for case in load_cases()
    ],
    list(map(build_metric, get_selected_scorers())),
    async_config=AsyncConfig(run_async=False),
    cache_config=CacheConfig(write_cache=False),
    display_config=DisplayConfig(
        print_results=False, show_indicator=False, inspect_after_run=False
    ),
)
results = evaluation.test_results
print_score_totals(metric.score for result in results for metric in result.metrics_data)
