"""Inspect, with a solver that returns each sample's recorded output."""

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver
from scoring import MAX_IN_FLIGHT, get_selected_scorers, load_cases, print_score_totals

cases = load_cases()


@solver
def replay_outputs():
    async def set_output(state, generate):
        state.output = ModelOutput.from_content("recorded", cases[state.sample_id - 1]["output"])
        return state

    return set_output


def register_scorer(function):
    async def score(state, target):
        return Score(value=function(state.output.completion, target.text))

    return scorer(metrics=[mean()], name=function.__name__)(lambda: score)()


samples = [
    Sample(id=sample_id, input=case["input"], target=case["expected"])
    for sample_id, case in enumerate(cases, 1)
]
scorers = list(map(register_scorer, get_selected_scorers()))
(log,) = inspect_ai.eval(
    inspect_ai.Task(samples, solver=replay_outputs(), scorer=scorers),
    model=None,
    max_samples=MAX_IN_FLIGHT,
    display="none",
    score_display=False,
    ctl_server=False,
    log_realtime=False,
    log_buffer=10_000,
)
print_score_totals(score.value for sample in log.samples for score in sample.scores.values())
