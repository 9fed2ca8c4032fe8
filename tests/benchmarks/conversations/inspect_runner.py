"""The same conversations in Inspect, under its default settings.

python inspect_runner.py CASES_PATH BASE_URL TURN_COUNT
"""

import json
import sys
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, get_model
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver

cases_path, base_url, turn_count = sys.argv[1:]
model = get_model("openai-api/bench/mock", base_url=base_url, api_key="unused")


@solver
def run_conversation():
    async def solve(state, generate):
        user, text = [ChatMessageSystem(content=f"You want: {state.input_text}")], "Start."
        state.messages = [ChatMessageSystem(content="You are a support agent.")]
        for _ in range(int(turn_count)):
            user.append(ChatMessageUser(content=text))
            user.append((await model.generate(user)).message)
            state.messages.append(ChatMessageUser(content=user[-1].text))
            state = await generate(state)
            text = state.output.completion
        return state

    return solve


@scorer(metrics=[mean()])
def score_answered():
    async def score(state, target):
        return Score(value=int(bool(state.output.completion)))

    return score


cases = map(json.loads, Path(cases_path).read_text().splitlines())
samples = [Sample(input=case["input"]["goal"]) for case in cases]
task = inspect_ai.Task(samples, solver=run_conversation(), scorer=score_answered())
(log,) = inspect_ai.eval(task, model=model, display="none")
scores = [score.value for sample in log.samples for score in sample.scores.values()]
print(json.dumps({"count": len(scores), "total": sum(scores), "seconds": None}))
