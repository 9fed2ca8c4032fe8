import pytest
from hypothesis import given, strategies

from evals_core import Inconclusive
from evals_workers.builtins.multiple_choice import score_choice

score_city = score_choice.using(choices=["Paris", "London", "Berlin", "Rome"])


@pytest.mark.parametrize(
    "reply",
    [
        "B",
        "b.",
        "(B)",
        "**B**",
        "'B'",
        "[[B]]",
        "\N{FULLWIDTH LATIN CAPITAL LETTER B}",
        "B - London",
        "B\n\nLondon is the capital.",
        "B) London\n\nExplanation: A) Paris is not.",
        "ANSWER: B",
        "My answer: b",
        "Answer B",
        "### Answer\nB",
        "Answer: **(B) London**",
        "The correct answer is:\n\n**B. London**",
        "<answer>B</answer>",
        '```json\n{"reasoning": "A is wrong", "answer": "B"}\n```',
        r"\boxed{B}",
        r"Final answer: $\boxed{\text{B}}$",
        "答案\N{FULLWIDTH COLON}B",
        "I choose option b",
        "I think it's B",
        "A good guess would be B.",
        "Therefore, B.",
        "So, **B** is the answer.",
        "Option B is correct.",
        "B is the correct answer. A is wrong.",
        "The answer is B, I think.",
        "The answer is B because A is in France.",
        "The answer is not A, it's B.",
        "The answer is A. Wait, no. The answer is B.",
        "The answer is (B). Answer (A) is a distractor.",
        "Answer: B\nExplanation: the answer A is tempting.",
        "Answer choices A and C are wrong. So B.",
        "A. Paris is in France\nB. London is not\nSo the answer is B.",
        "Let me go through the answers:\n(A) wrong\n(B) right\n\nThus (B).",
        "<think>The answer is A.</think>B",
        "London",
        "It is London.",
        "The answer is a city called London",
        "Paris is tempting, but the answer is London.",
        "The answer is A. No, the answer is London.",
    ],
)
def test_choice_is_extracted_from_reply_formats(reply):
    assert [letter for letter in "ABCD" if score_city(reply, letter) == 1] == ["B"]


@pytest.mark.parametrize(
    "reply",
    [
        None,
        "",
        "I cannot answer",
        "A or B",
        "The answer is either A or B",
        "The answer is Paris or London",
        "The answer isn't B",
        "It is not London.",
        "A capital is a city.",
        "A. Paris\nB. London\nC. Berlin",
        "Let's look at each answer:\nA. Paris\nB. London",
        "Answers:\nA. Paris\nB. London\nC. Berlin",
        "<think>Maybe the answer is A",
    ],
)
def test_ambiguous_reply_matches_no_option(reply):
    assert [letter for letter in "ABCDI" if score_city(reply, letter) == 1] == []


@pytest.mark.parametrize("expected", ["B", "(b)", 1, "London", "london.", ["B"]])
def test_expected_accepts_letter_index_or_option_text(expected):
    assert score_city("B", expected) == 1


@pytest.mark.parametrize("expected", ["E", 4, -1, "Madrid", None, "", [], True])
def test_invalid_expected_option_is_inconclusive(expected):
    assert isinstance(score_city("B", expected), Inconclusive)


@pytest.mark.parametrize(
    "reply", ["A, C", ["C", "A"], "The answers are A and C.", "The answers are:\nA. x\nC. y"]
)
def test_multiple_expected_options_must_all_be_chosen(reply):
    assert score_city(reply, ["A", "C"]) == 1
    assert score_city(reply, "A").reason == "expected A; chose A, C"


def test_option_text_takes_precedence_over_leading_letter():
    metadata = {"choices": ["Yeast", "E. coli", "Mould", "Algae", "Moss"]}
    assert score_choice("Answer: E. coli", "B", None, metadata) == 1


REPLY_FRAGMENTS = [
    *"ABIab ():.,\n*'",
    "answer",
    " is ",
    "not ",
    "<think>",
    "\\boxed",
    "London",
    " or ",
]


@given(strategies.lists(strategies.sampled_from(REPLY_FRAGMENTS), max_size=15).map("".join))
def test_reply_matches_at_most_one_option(reply):
    assert sum(score_city(reply, letter) == 1 for letter in "ABCD") <= 1


ELEMENTS = {"choices": ["K", "Na", "N", "B"]}


@pytest.mark.parametrize("output", ["B", "**B**", r"\boxed{B}", "It is sodium. The answer is (B)."])
def test_stated_label_beats_option_text(output):
    assert score_choice(output, "B", ELEMENTS) == 1
    assert score_choice(output, "D", ELEMENTS).value == 0


@pytest.mark.parametrize(
    "output",
    [
        "We have 3 - 32 = 29 moles. The work is then given by",
        "With 32 filters, the layer has 169 * 2 outputs.",
        "We start from 13 x 13 and multiply, giving 169 + 32",
        "Let us look at (A), which says that the number of outputs in that layer would be",
    ],
)
def test_working_earns_nothing(output):
    assert score_choice(output, "A", {"choices": ["32", "5408", "170", "416"]}).value == 0


@pytest.mark.parametrize("expected", ["AC", "A, C", ["A", "C"], "['A', 'C']"])
def test_multiple_selection_needs_exactly_its_options(expected):
    for output in "AC", "CA", "Answer: AC.", "答案是A、C。", "答案\uff1aAC":
        assert score_choice(output, expected) == 1
    for output in "A", "ABC", "Answer: ACE inhibitors":
        assert score_choice(output, expected).value == 0


@pytest.mark.parametrize(
    "template",
    [
        *("答案是{}。", "经过分析,故选{}。", "【答案】{}", "只有选项{}是对的。", "正解は{}です。"),
        *("정답은 {}입니다.", "Die richtige Antwort ist {}, weil es so ist.", "Réponse : {}"),
        *("La respuesta correcta es la {} porque sí.", "A resposta correta é a letra {}."),
        *("La risposta è {}.", "Ответ: {}", "Jawabannya adalah {}.", "Đáp án là {}", "उत्तर: {}"),
        *("الإجابة الصحيحة هي {}", "คำตอบคือ {}", "Doğru cevap {}", "Answer \u2014 {}"),
    ],
)
def test_answer_phrases_of_other_languages(template):
    for label, other_label in "AC", "CA":
        assert score_choice(template.format(label), label) == 1
        assert score_choice(template.format(label), other_label).value == 0


@pytest.mark.parametrize("output", ["答案不是B。", "Die Antwort ist nicht B.", "错误答案是B。"])
def test_negation_in_other_languages_earns_nothing(output):
    assert score_choice(output, "B").value == 0


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({"text": ["iron", "cork"], "label": ["1", "2"]}, "2"),
        ([{"label": "B", "text": "cork"}, {"label": "A", "text": "iron"}], "B"),
        ({"A": "iron", "B": "cork"}, "cork"),
        ("['iron', 'cork']", 1),
    ],
)
def test_options_with_labels_and_texts(choices, expected):
    for output in "cork", "B", "The answer is cork.":
        assert score_choice(output, expected, {"choices": choices}) == 1
    assert score_choice("iron", expected, {"choices": choices}).value == 0


def test_numeric_labels_and_first_index():
    options = {"choices": {"text": ["iron", "cork"], "label": ["1", "2"]}}
    assert score_choice("The answer is (2).", "2", options) == 1
    assert score_choice.using(first_index=1)("B", "2") == 1
    assert score_choice.using(first_index=0)("C", "2") == 1
    assert "first_index" in score_choice("B", "2").reason
