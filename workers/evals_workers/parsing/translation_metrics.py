"""sacreBLEU's sentence-level BLEU and chrF, scaled to [0, 1] and computed in constant memory."""

from collections.abc import Callable
from functools import cache
from itertools import batched

from sacrebleu import BLEU, CHRF
from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp

from evals_core.corpus.overlap import compute_chrf
from evals_core.metrics import Score


def compute_sentence_bleu(output: str, references: list[str], tokenizer_name: str) -> float:
    return compute_bleu_statistics(output, references, tokenizer_name).value


def compute_bleu_statistics(output: str, references: list[str], tokenizer_name: str) -> Score:
    """Return sentence BLEU, with the counts from which the formula `bleu()` is computed."""
    metric, cache_clearers = _get_bleu_metric(tokenizer_name)
    result = metric.sentence_score(output, references)
    for clear_cache in cache_clearers:
        clear_cache()
    statistics = {"expected_1": result.ref_len}
    for order, counts in enumerate(zip(result.totals, result.counts, strict=True), 1):
        statistics[f"output_{order}"], statistics[f"matches_{order}"] = counts
    # A perfect match is scored 100.00000000000004.
    return Score(min(result.score / 100, 1.0), statistics=statistics)


def compute_chrf_statistics(output: str, references: list[str]) -> Score:
    """Return sentence chrF, with the counts from which the formula `chrf()` is computed."""
    # sacreBLEU's public results have the counts of BLEU, but not those of chrF.
    (counts,) = _get_chrf_metric(0)._extract_corpus_statistics(
        [output], [[text] for text in references]
    )
    statistics = {
        f"{name}_{order}": count
        for order, order_counts in enumerate(batched(counts, 3, strict=True), 1)
        for name, count in zip(("output", "expected", "matches"), order_counts, strict=True)
    }
    return Score(min(compute_chrf(statistics), 1.0), statistics=statistics)


def compute_sentence_chrf(output: str, references: list[str], word_order: int) -> float:
    return float(_get_chrf_metric(word_order).sentence_score(output, references).score) / 100


@cache
def _get_bleu_metric(tokenizer_name: str) -> tuple[BLEU, list[Callable[[], None]]]:
    """Return the metric, and the functions that clear its tokenizers' caches.

    Each cache would otherwise retain the last 65,536 texts, regardless of their length.
    """
    metric = BLEU(tokenize=tokenizer_name, effective_order=True)
    members = [*vars(type(metric.tokenizer)).values(), TokenizerRegexp.__call__]
    return metric, [member.cache_clear for member in members if hasattr(member, "cache_clear")]


@cache
def _get_chrf_metric(word_order: int) -> CHRF:
    return CHRF(word_order=word_order)
