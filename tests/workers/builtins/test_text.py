import pytest
from hypothesis import given, settings, strategies

from evals_core import Inconclusive
from evals_core.errors import InvalidSuiteError
from evals_workers.builtins import builtin_scorers
from evals_workers.builtins.text import (
    score_bleu,
    score_chrf,
    score_edit_similarity,
    score_normalized,
    score_rouge,
    score_token_f1,
)

TEXT_SCORERS = [
    score_normalized,
    score_edit_similarity,
    score_token_f1,
    score_rouge,
    score_bleu,
    score_chrf,
]
WORDS = strategies.sampled_from(["the", "cat", "Cats", "running", "ran", "3.5", "don't", ",", "\n"])
SENTENCES = strategies.lists(WORDS, max_size=9).map(lambda words: " ".join(["it", *words]))


def get_score_value(result):
    return getattr(result, "value", result)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("The  Eiffel Tower.", "eiffel tower"),
        ("U.S.A.", "usa"),
        ("**1,000**", 1000),
        ("don\N{RIGHT SINGLE QUOTATION MARK}t", "dont"),
        ("STRASSE", "Straße"),
        ("北京。", "北京"),
        ("Rome", ["Paris", "rome"]),
    ],
)
def test_normalized_ignores_case_spacing_and_punctuation(output, expected):
    assert score_normalized(output, expected) == 1


@pytest.mark.parametrize(
    ("output", "expected"),
    [("-8", "8"), ("3.5", "35"), ("C++", "C"), ("vitamin A", "vitamin"), ("sí", "si"), ("?", "!")],
)
def test_normalized_preserves_signs_symbols_and_accents(output, expected):
    assert score_normalized(output, expected).value == 0


def test_edit_similarity_returns_ratio_or_applies_threshold():
    assert score_edit_similarity("kitten", "sitting").value == pytest.approx(1 - 3 / 7)
    assert score_edit_similarity.using(threshold=0.5)("kitten", "sitting") == 1
    assert score_edit_similarity.using(threshold=0.6)("kitten", "sitting").value == 0


def test_token_f1_counts_duplicates_and_uses_best_reference():
    assert score_token_f1("the cat cat sat", ["dog", "a cat"]).value == 0.5


@pytest.mark.parametrize("variant", ["rouge1", "rouge2", "rougeL", "rougeLsum"])
@settings(max_examples=25)
@given(SENTENCES, SENTENCES, strategies.booleans())
def test_rouge_matches_rouge_score_library(variant, output, expected, stem):
    from rouge_score.rouge_scorer import RougeScorer

    library_score = RougeScorer([variant], use_stemmer=stem).score(expected, output)[variant]
    result = score_rouge.using(variant=variant, stem=stem)(output, expected)
    assert get_score_value(result) == pytest.approx(library_score.fmeasure)


@settings(max_examples=25)
@given(SENTENCES, strategies.lists(SENTENCES, min_size=1, max_size=2))
def test_bleu_and_chrf_match_sacrebleu(output, references):
    import sacrebleu

    for scorer, library_metric in [
        (score_bleu, sacrebleu.sentence_bleu),
        (score_chrf, sacrebleu.sentence_chrf),
    ]:
        library_score = library_metric(output, references).score
        assert get_score_value(scorer(output, references)) * 100 == pytest.approx(library_score)


def test_bleu_leaves_tokenizer_caches_empty():
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a, TokenizerRegexp

    score_bleu("one text", "another text")
    tokenizers = Tokenizer13a, TokenizerRegexp
    assert not any(tokenizer.__call__.cache_info().currsize for tokenizer in tokenizers)


@pytest.mark.parametrize("scorer", TEXT_SCORERS, ids=lambda scorer: scorer.id)
def test_identical_empty_and_oversized_texts_have_defined_results(scorer):
    assert scorer("Привет мир", "Привет мир") == 1
    assert scorer(None, "null").value == 0
    assert isinstance(scorer("", " "), Inconclusive)
    assert "1,000,000" in scorer("x" * 1_000_001, "x").reason


def test_oversized_alignment_is_inconclusive():
    assert isinstance(score_edit_similarity("a" * 200_000, "b" * 200_000), Inconclusive)


def test_missing_extra_error_includes_install_command(monkeypatch):
    monkeypatch.setattr("evals_workers.builtins.extras.find_spec", lambda _: None)
    with pytest.raises(InvalidSuiteError, match=r"pip install 'evalfleet\[metrics\]'"):
        score_bleu.replace().validate()


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("今天北京的天气非常好我们去学校", "今天北京的天气非常好我们去公园"),
        ("きょうはとてもいいてんきですね", "きょうはとてもいいてんきですよ"),
        ("วันนี้อากาศดีมากเราไปโรงเรียน", "วันนี้อากาศดีมากเราไปโรงแรม"),
    ],
)
@pytest.mark.parametrize("scorer_id", ["bleu", "rouge", "token_f1"])
def test_scripts_without_spaces_are_split(scorer_id, output, expected):
    assert 0.7 < builtin_scorers()[scorer_id](output, expected).value < 1
    assert builtin_scorers()["length"].using(max=5, unit="words")(output).value == 0


def test_turkish_dotted_capital_matches_its_lower_case():
    assert builtin_scorers()["normalized"]("izmir", "İzmir") == 1
