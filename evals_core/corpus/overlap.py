"""BLEU and chrF, from 0 to 1, computed from counts of n-grams as sacreBLEU does by default.

For each order n, `output_n` and `expected_n` count the n-grams of the two texts, and `matches_n`
those in common. For BLEU, `expected_1` alone is needed, as the length of the reference.
"""

import math
from collections.abc import Mapping

BLEU_MAX_ORDER = 4
CHRF_MAX_ORDER = 6
_CHRF_BETA = 2


def compute_bleu(counts: Mapping[str, float], max_order: int = BLEU_MAX_ORDER) -> float:
    """Return BLEU. An order without a match gets a precision that halves for each such order."""
    if not counts.get("matches_1"):
        return 0.0
    log_precision_sum, smoothed_count = 0.0, 1.0
    for order in range(1, max_order + 1):
        if not (ngram_count := counts.get(f"output_{order}")):
            return 0.0
        if not (match_count := counts.get(f"matches_{order}")):
            match_count = smoothed_count = smoothed_count / 2
        log_precision_sum += math.log(match_count / ngram_count)
    log_brevity_penalty = min(0.0, 1 - counts["expected_1"] / counts["output_1"])
    return math.exp(log_brevity_penalty + log_precision_sum / max_order)


def compute_chrf(counts: Mapping[str, float]) -> float:
    """Return the F-score of the mean precision and recall, over the orders that both texts have."""
    precisions, recalls = [], []
    for order in range(1, CHRF_MAX_ORDER + 1):
        output_count = counts.get(f"output_{order}")
        if output_count and (expected_count := counts.get(f"expected_{order}")):
            match_count = counts.get(f"matches_{order}", 0)
            precisions.append(match_count / output_count)
            recalls.append(match_count / expected_count)
    if not any(precisions):
        return 0.0
    precision, recall = sum(precisions) / len(precisions), sum(recalls) / len(recalls)
    return (1 + _CHRF_BETA**2) * precision * recall / (_CHRF_BETA**2 * precision + recall)
