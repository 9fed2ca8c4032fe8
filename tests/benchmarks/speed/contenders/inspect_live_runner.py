"""Inspect under its default concurrency, with one model call for each case.

python inspect_live_runner.py CASES_PATH BASE_URL target|judge
"""

import json
import sys

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import generate, solver
from scoring import is_short, load_cases, print_score_totals

cases, (base_url, role) = load_cases(), sys.argv[2:]
model = get_model("openai-api/bench/mock", base_url=base_url, api_key="unused")


@solver
def replay_outputs():
    async def set_output(state, generate):
        state.output = ModelOutput.from_content("recorded", cases[state.sample_id - 1]["output"])
        return state

    return set_output


@scorer(metrics=[mean()])
def score_output():
    async def score(state, target):
        if role == "target":
            return Score(value=is_short(state.output.completion, target.text))
        verdict = await model.generate(f"Grade this.\n{state.input}\n{state.output.completion}")
        return Score(value=json.loads(verdict.completion)["score"])

    return score


samples = [
    Sample(id=sample_id, input=case["input"], target=case["expected"])
    for sample_id, case in enumerate(cases, 1)
]
task = inspect_ai.Task(
    samples, solver=generate() if role == "target" else replay_outputs(), scorer=score_output()
)
(log,) = inspect_ai.eval(task, model=model, display="none")
print_score_totals(score.value for sample in log.samples for score in sample.scores.values())
