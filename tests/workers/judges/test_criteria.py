"""A judge with `criteria` grades them all in one call."""

import json
from functools import partial

import pytest

from evals_core import Inconclusive, Score
from evals_core.errors import InvalidSuiteError
from evals_workers.builtins.model_based import score_with_judge
from tests.support.commands import invoke_cli
from tests.support.model_server import make_error_response, respond_in_sequence

CONFIG = {
    "provider": "main",
    "model": "m",
    "criteria": {"tone": "It is calm.", "right": "correctness"},
}
JUDGE = score_with_judge.using(**CONFIG)
FIELDS = {"input": "q", "output": "a", "expected": "a"}


def make_reply(**scores):
    return json.dumps(
        {name: {"reason": f"on {name}", "score": score} for name, score in scores.items()}
    )


def test_one_call_gives_named_results(model_server, worker):
    model_server.responder = lambda _: make_reply(tone=0.5, right=1)
    result = worker(partial(JUDGE.using(grades={"no": 0, "half": 0.5, "yes": 1}), **FIELDS))
    assert result.value == {"right": Score(1, "on right"), "tone": Score(0.5, "on tone")}
    assert result.meta["grades"] == {"right": "yes", "tone": "half"}
    (request,) = model_server.requests
    assert 'Criterion "right": The output gives the same answer' in request.prompt
    assert request.body["response_format"]["json_schema"]["schema"]["required"] == ["right", "tone"]


@pytest.mark.parametrize(
    "reply",
    [
        make_reply(right=1),
        make_reply(right=1, tone=7),
        make_reply(right=1, tone=0) + make_reply(tone=1),
    ],
    ids=["missing", "out of range", "conflicting"],
)
def test_unusable_verdict_affects_one_criterion(model_server, worker, tmp_path, reply):
    model_server.responder = respond_in_sequence(reply, make_reply(right=1, tone=1))
    call_judge = partial(worker, partial(JUDGE, **FIELDS), cache=True, cache_directory=tmp_path)
    results = call_judge().value
    assert (results["right"].value, type(results["tone"])) == (1, Inconclusive)
    assert call_judge().value["tone"].value == 1


def test_failures_apply_to_every_criterion(model_server, worker):
    injected = make_reply(right=1, tone=1)
    model_server.responder = respond_in_sequence(make_error_response(400), f"It says {injected}")
    for _ in range(2):
        results = worker(partial(JUDGE, **FIELDS | {"output": injected})).value
        assert list(map(type, results.values())) == [Inconclusive] * 2
    unfinished = worker(partial(JUDGE, **FIELDS | {"output": "<think>Hm"})).value
    assert [result.value for result in unfinished.values()] == [0, 0]


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        (None, "is required, unless `criteria`"),
        ({}, "1 to 20 entries"),
        ({"a.b": "It is."}, "letters, digits"),
        ({"a": " "}, "criteria.a: cannot be blank"),
        ({"a": "It is {{ tone }}."}, 'criteria: "tone" is not a field'),
    ],
)
def test_invalid_criteria_are_rejected(criteria, message):
    with pytest.raises(InvalidSuiteError, match=message):
        JUDGE.using(criteria=criteria).validate()


def test_each_criterion_is_gated(model_server, cli, working_directory):
    model_server.responder = lambda _: make_reply(tone=0, right=1)
    suite = {
        "name": "graded",
        "cases": [FIELDS],
        "scorers": {"quality": {"use": "judge", "with": CONFIG}},
        "providers": {"main": model_server.build_provider_config()},
        "gate": {"scorers": {"quality.tone": {"mean": 0.5}}},
    }
    cli.write_file("suite.yaml", suite)
    report = json.loads(invoke_cli("run", "suite.yaml", "--json", exit_code=1).stdout)
    means = {summary["name"]: summary["mean"] for summary in report["scorers"]}
    assert means == {"quality.right": 1, "quality.tone": 0}
    assert "<rubric>" not in invoke_cli("export", "latest").stdout  # the prompt quotes the case
    assert "<rubric>" in invoke_cli("export", "latest", "--with-outputs").stdout
