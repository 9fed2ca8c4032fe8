import json

from evals_core import ABSENT, Case, Execution, Suite, scorer, target
from evals_orchestrator import rescore, run
from tests.support.dashboard import DashboardServer


@target
def invert_number(input):
    return Execution(1 / input, latency_ms=7, reasoning=f"one over {input}")


@scorer
def is_half(output):
    return output == 0.5


def test_cases_have_execution_or_error_with_observations(project):
    cases = [Case("two", 2, expected=0.5, context="a fraction"), Case("zero", 0)]
    suite = Suite("inverses", cases, [is_half], target=invert_number, trials=2)
    original = run(suite, processes=1)
    for stored in original, rescore(original, suite, processes=1):
        two, _, zero, _ = results = list(stored.cases())
        assert [(result.name, result.trial) for result in results] == [
            (name, trial) for name in ("two", "zero") for trial in (0, 1)
        ]
        assert (two.input, two.expected, two.metadata, two.context) == (
            2,
            0.5,
            ABSENT,
            "a fraction",
        )
        assert (two.execution.output, two.execution.latency_ms, two.error) == (0.5, 7, None)
        assert two.execution.reasoning == "one over 2"
        assert [observation.score for observation in two.observations] == [1]
        assert (zero.execution, zero.observations, zero.error.code) == (None, [], "executor")
        assert "ZeroDivisionError" in zero.error.message
        project.invoke("verify", stored.id)
    record = json.loads(project.invoke("export", "--with-outputs").stdout.splitlines()[0])
    assert (record["context"], record["reasoning"]) == ("a fraction", "one over 2")
    assert "one over" not in project.invoke("export").stdout
    with DashboardServer() as dashboard:
        text = dashboard.get("case", run=original.id, name="two").visible_text
    assert "a fraction" in text
    assert "one over 2" in text
