import pytest
from hypothesis import given, strategies

from evals_workers.parsing.reasoning import remove_reasoning, split_reasoning


@pytest.mark.parametrize(
    "text",
    [
        "<think>Paris?</think>Lyon",
        "\n<THINKING>\nParis?\n</THINKING>\n\nLyon\n",
        "Paris?</think>\nLyon",
        "Lyon <reasoning>Paris?</reasoning>",
        "[THINK]Paris?[/THINK]Lyon",
        "◁think▷Paris?◁/think▷Lyon",
        "<seed:think>Paris?</seed:think>Lyon",
        "<|begin_of_thought|>Paris?<|end_of_thought|>Lyon",
        "<|channel>thought\nParis?<channel|>Lyon",
        "<|channel|>analysis<|message|>Paris?<|end|><|start|>assistant<|channel|>final<|message|>Lyon",
        "<think></think><think>Paris?</think>Lyon",
    ],
)
def test_closed_block_is_split_from_answer(text):
    assert split_reasoning(text) == ("Lyon", "Paris?", False)
    assert remove_reasoning(text) == "Lyon"


@pytest.mark.parametrize(
    ("text", "expected_answer"),
    [
        ("<think>Paris", ""),
        ("  [THINK]Paris", ""),
        ("Lyon\n<thinking>Paris", "Lyon"),
        ("Let me see. <think>Paris", "Let me see."),
        ("<think></think>Lyon.<think>Paris", "Lyon."),
    ],
)
def test_unclosed_block_extends_to_end(text, expected_answer):
    assert split_reasoning(text) == (expected_answer, "Paris", True)


@pytest.mark.parametrize(
    "text",
    [
        " 1 < 2 and x[0] ",
        "The <think> tag starts a block.",
        "Write `<think>` and then `</think>`.",
        '```python\nanswer = text.split("</think>")[-1]\n```',
        '{"template": "<think>a</think>", "end": "</think>"}',
        "[Analysis]\nThe answer is 4.",
    ],
)
def test_quoted_or_mentioned_tag_is_kept(text):
    assert split_reasoning(text) == (text, None, False)


def test_quotation_in_reasoning_does_not_hide_its_end():
    assert remove_reasoning('<think>a ``` b: "c</think>Lyon```", x') == 'Lyon```", x'
    assert remove_reasoning('It is 5" long.</think>"Lyon"') == '"Lyon"'


def test_format_tag_that_prompt_requests_stays_in_answer():
    text, prompt = "<think>a</think><analysis>b</analysis>", "Use <think>, then <analysis> tags."
    assert split_reasoning(text, prompt) == ("<analysis>b</analysis>", "a", False)
    assert split_reasoning(text) == ("", "a\n\nb", False)


@given(strategies.text('ab `"{:,}\n'), strategies.text('ab `"{:,}\n'))
def test_leading_block_never_reaches_answer(reasoning, answer):
    assert split_reasoning(f"<think>{reasoning}</think>{answer}")[:2] == (
        answer.strip(),
        reasoning.strip(),
    )


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "unit", ["x <think>", "</think>", "<think></think>", ': "', "`", ",  ", " "]
)
def test_repetitive_output_is_split_without_quadratic_work(unit):
    assert remove_reasoning(unit * 30_000 + "\n<thought>Paris").count("Paris") == 0
