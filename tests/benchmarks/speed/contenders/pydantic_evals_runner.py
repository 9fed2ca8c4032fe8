"""Pydantic Evals, with one async evaluator that returns every score."""

from dataclasses import dataclass
from pathlib import Path

from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Evaluator
from pydantic_evals.reporting import EvaluationReportAdapter
from scoring import MAX_IN_FLIGHT, get_selected_scorers, load_cases, print_score_totals

cases, scorers = load_cases(), get_selected_scorers()


@dataclass
class AllScorers(Evaluator):
    async def evaluate(self, ctx):
        return {scorer.__name__: scorer(ctx.output, ctx.expected_output) for scorer in scorers}


async def get_recorded_output(index):
    return cases[index]["output"]


dataset_cases = [
    Case(name=case["name"], inputs=index, expected_output=case["expected"])
    for index, case in enumerate(cases)
]
dataset = Dataset(name="speed", cases=dataset_cases, evaluators=[AllScorers()])
report = dataset.evaluate_sync(get_recorded_output, max_concurrency=MAX_IN_FLIGHT, progress=False)
Path("pydantic.json").write_bytes(EvaluationReportAdapter.dump_json(report))
print_score_totals(score.value for case in report.cases for score in case.scores.values())
