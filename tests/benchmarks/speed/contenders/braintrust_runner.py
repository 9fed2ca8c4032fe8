"""Braintrust's Eval, with uploads disabled. It is fastest with async scorers."""

import json
from pathlib import Path

from braintrust import Eval
from scoring import MAX_IN_FLIGHT, get_selected_scorers, load_cases, print_score_totals

cases = load_cases()


def make_async(scorer):
    async def call_scorer(output, expected, **_):
        return scorer(output, expected)

    call_scorer.__name__ = scorer.__name__
    return call_scorer


async def get_recorded_output(index):
    return cases[index]["output"]


evaluation = Eval(
    "speed",
    data=[{"input": index, "expected": case["expected"]} for index, case in enumerate(cases)],
    task=get_recorded_output,
    scores=list(map(make_async, get_selected_scorers())),
    max_concurrency=MAX_IN_FLIGHT,
    no_send_logs=True,
    enable_cache=False,
)
with Path("braintrust.jsonl").open("w") as output_file:
    for result in evaluation.results:
        print(json.dumps({"case": cases[result.input]["name"], **result.scores}), file=output_file)
print_score_totals(score for result in evaluation.results for score in result.scores.values())
