"""Accuracy and macro-F1, from the counts of a confusion matrix."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

_ClassCounts = Mapping[str, float]
"""Three counts for each class, named by a prefix and the class's label."""

_CORRECT_PREFIX, _EXPECTED_PREFIX, _PREDICTED_PREFIX = "=", "<", ">"


@lru_cache(4096)
def encode_cell_name(expected: str, predicted: str) -> str:
    """Return the name of the statistic that counts one cell of the confusion matrix."""
    return json.dumps([expected, predicted], ensure_ascii=False, separators=(",", ":"))


@lru_cache(16384)
def decode_cell_name(name: str) -> tuple[str, str] | None:
    """Return the expected and predicted labels, or None if `name` is another statistic's."""
    try:
        cell = json.loads(name)
    except ValueError:
        return None
    match cell:
        case [str(expected), str(predicted)]:
            return expected, predicted
    return None


def sum_class_counts(cell_counts: Mapping[str, float]) -> _ClassCounts:
    """Reduce the cells, whose number is quadratic in that of classes, to counts by class."""
    counts = defaultdict[str, float](float)
    for name, count in cell_counts.items():
        if cell := decode_cell_name(name):
            expected, predicted = cell
            counts[_EXPECTED_PREFIX + expected] += count
            counts[_PREDICTED_PREFIX + predicted] += count
            if expected == predicted:
                counts[_CORRECT_PREFIX + expected] += count
    return counts


def compute_accuracy(counts: _ClassCounts) -> float:
    correct_count, case_count = (
        math.fsum(count for name, count in counts.items() if name[0] == prefix)
        for prefix in (_CORRECT_PREFIX, _EXPECTED_PREFIX)
    )
    return correct_count / case_count


def compute_macro_f1(counts: _ClassCounts) -> float:
    """Return the mean F1 of the classes that are expected or predicted at least once."""
    labels = {name[1:] for name, count in counts.items() if count}
    scores = (
        2
        * counts.get(_CORRECT_PREFIX + label, 0)
        / (counts.get(_EXPECTED_PREFIX + label, 0) + counts.get(_PREDICTED_PREFIX + label, 0))
        for label in labels
    )
    return math.fsum(scores) / len(labels)
