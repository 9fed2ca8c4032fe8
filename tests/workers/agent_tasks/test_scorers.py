import asyncio

import pytest

from evals_core import Inconclusive, scorer
from evals_workers.agent_tasks.scorers import build_grading_scorer

RESULT = {"machinery": "ok", "patch": "+fix", "transcript": "Done."}
SETUP_FAILURE = {
    "machinery": "infrastructure_failure",
    "failureClass": "setup_failed",
    "reason": "why",
}


@scorer
def echo_fields(input, output):
    return input, output


def prepare_grader(grader, graded_part):
    return build_grading_scorer(grader, graded_part).prepared.function


@pytest.mark.parametrize(
    ("graded_part", "expected_output"),
    [
        ("patch", "+fix"),
        ("transcript", "Done."),
        ("both", "Transcript:\nDone.\n\nPatch:\n+fix"),
        ("result", RESULT),
    ],
)
def test_grader_receives_graded_part_unless_setup_failed(graded_part, expected_output):
    function = prepare_grader(echo_fields, graded_part)
    assert function("prompt", RESULT) == ("prompt", expected_output)
    inconclusive = Inconclusive("setup_failed: why", {"failureClass": "setup_failed"})
    assert function("prompt", SETUP_FAILURE) == inconclusive


def test_scorer_key_includes_graded_part():
    graded_keys = [build_grading_scorer(echo_fields, part).key for part in ("patch", "transcript")]
    assert len({echo_fields.key, *graded_keys}) == 3


def test_grading_supports_async_batch_and_extraction():
    @scorer
    async def echo_async(output):
        return output

    @scorer(batch=8)
    def echo_batch(output):
        return output

    assert asyncio.run(prepare_grader(echo_async, "patch")(RESULT)) == "+fix"
    failed_outcome, graded_outcome = prepare_grader(echo_batch, "patch")([SETUP_FAILURE, RESULT])
    assert (type(failed_outcome), graded_outcome) == (Inconclusive, "+fix")
    function = prepare_grader(echo_fields.using(extract=r"\+(\w+)"), "patch")
    assert function("", RESULT)[1] == "fix"
