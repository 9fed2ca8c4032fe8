import pytest

from evals_workers.judges.prompts import JudgePromptBuilder
from evals_workers.judges.verdicts import NoVerdictError


@pytest.mark.parametrize("context", [None, "", []])
def test_empty_context_counts_as_absent(context):
    fields = {"input": "q", "output": "a", "expected": None, "context": context}
    assert "<context>" not in JudgePromptBuilder("It is right.", None).build_prompt(fields).text
    with pytest.raises(NoVerdictError, match="needs context"):
        JudgePromptBuilder("groundedness", None).build_prompt(fields)


@pytest.mark.parametrize("expected", [None, float("nan")])
def test_null_expected_counts_as_absent(expected):
    fields = {"input": "q", "output": "a", "expected": expected}
    with pytest.raises(NoVerdictError, match="needs expected"):
        JudgePromptBuilder("correctness", None).build_prompt(fields)
