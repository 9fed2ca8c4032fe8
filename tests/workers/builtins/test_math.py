"""`math`, and `number` on answers that are more than one number."""

import re

import pytest

from evals_core import Inconclusive
from evals_workers.builtins.numeric import score_math, score_number
from tests.support.public_datasets import read_jsonl_rows

COMPOUND_VALUES = [
    *(
        "(3, 5)",
        "[2,5)",
        r"\{1, 5\}",
        "1,2,5",
        "x^2+5",
        "x > 5",
        r"x \le 5",
        r"x\le5",
        "4:5",
        "10-5",
    ),
    *("1012_5", "5x", "5xy", "5i", r"\sqrt{2}+5", r"\pi/5", r"5\pi", "2 or 5", r"\pm 5", "2x+y=5"),
    *(r"(5,\infty)", r"\frac{5}{r}", r"\cos 5^\circ", r"\begin{pmatrix} 1 \\ 5 \end{pmatrix}"),
]


def change_first_digit(text):
    return re.sub(r"\d", lambda match: str(int(match[0]) % 9 + 1), text, count=1)


@pytest.mark.parametrize("value", COMPOUND_VALUES)
def test_number_never_passes_on_part_of_a_compound_value(value):
    assert isinstance(score_number("5", value), Inconclusive)
    assert score_number(rf"So \boxed{{{value}}}.", "5").value == 0


@pytest.mark.parametrize("text", ["It starts at 4:30.", "The point is (3, 30).", "We get 2 + 30."])
def test_compound_value_in_prose_is_not_a_number(text):
    assert score_number(text, 30).value == 0
    assert "Use `math`" in score_number("30", text).reason


@pytest.mark.parametrize(
    "text",
    [
        *("x = 5", "2+3=5", r"5^\circ", r"5\text{ cm}^2", "5kg", "5 km/h", r"\$5", "Step 3: 5"),
        *("She adds 2 and 3.\n#### 5", "By day 3, 5 apples remain.", "<answer>5</answer>"),
        *(r"She reads \boxed{5} pages in 3 days.", r"\boxed{4}, no: \boxed{x = 5} \pmod{7}"),
    ],
)
def test_simple_value_is_read_on_both_sides(text):
    assert score_number(text, 5) == score_number("5", text) == 1


def test_number_takes_accepted_answers_and_rejects_unclosed_box():
    assert score_number("It is 12", ["12", "13"]) == 1
    assert score_number("It is 14", ["12", "13"]).value == 0
    assert score_number(r"\boxed{12", 12).value == 0


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        (r"\frac{1}{2}", "The answer is 0.5", "The answer is 0.4"),
        ("x^2+2x+1", r"\boxed{(x+1)^2}", r"\boxed{(x-1)^2}"),
        ("(3, 5)", r"so $\left(3,5\right)$", r"\boxed{(5, 3)}"),
        ("[2,7)", r"\boxed{[2, 7)} for 3 reasons", r"\boxed{[2,7]}"),
        (r"\{1,2\}", r"\boxed{\{2,1\}}", r"\boxed{\{1\}}"),
        (r"\begin{pmatrix}1\\2\end{pmatrix}", r"\begin{pmatrix}1\\4/2\end{pmatrix}", "(1, 3)"),
        ([r"Thus $\boxed{2\sqrt2}$.", 7], r"\sqrt{8}", "8"),
        ("007", "7", "I do not know."),
    ],
)
def test_math_compares_by_value(expected, right, wrong):
    assert score_math(right, expected) == 1
    assert score_math(wrong, expected).value == 0


def test_math_is_inconclusive_on_unreadable_expected_and_on_timeout():
    assert "use `normalized`" in score_math("1", "it depends on the weather").reason
    assert "over 1 s" in score_math.using(seconds=1)(r"\boxed{9^{9^{9^9}}}", "x+1").reason


def test_math_and_number_on_public_answers(shared_data_directory):
    """tests/benchmarks/math_accuracy.py checks `math` on every answer."""
    answers = [
        row["answer"] for row in read_jsonl_rows(shared_data_directory / "math/answers.jsonl.gz")
    ]
    for scorer, sample in (score_number, answers), (score_math, answers[::40]):
        wrong_answers = {answer: change_first_digit(answer) for answer in sample}
        pairs = [pair for pair in wrong_answers.items() if pair[0] != pair[1]]
        assert not [pair for pair in pairs if scorer(rf"\boxed{{{pair[1]}}}", pair[0]) == 1]
    for row in read_jsonl_rows(shared_data_directory / "math/outputs.jsonl.gz"):
        assert [score_math(code, row["answer"]) == 1 for code in row["code"]] == row["score"]
