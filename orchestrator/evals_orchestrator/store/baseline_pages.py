"""The encoding of a baseline's scores and label digests, as pages of cases in name order.

Pages are columnar, so that each scorer key is written only once.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, batched, chain, islice, pairwise

from evals_core.gating.manifest import CaseLabels
from evals_core.results import CaseScores
from evals_core.serialization import decode_json, encode_json

_SCORES_PER_PAGE = 8000
_FIRST_PAGE_CASE_COUNT = 16
_LABELED_CASES_PER_PAGE = 1000


def encode_score_pages(cases: Iterable[CaseScores]) -> Iterator[tuple[str, bytes]]:
    """Yield the first case name and the JSON of each page. Cases without scores are omitted."""
    scored_cases, page_size = (case for case in cases if case[1]), _FIRST_PAGE_CASE_COUNT
    while page_cases := list(islice(scored_cases, page_size)):
        names, records = zip(*page_cases, strict=True)
        scorer_keys, step_keys, scores = zip(*chain.from_iterable(records), strict=True)
        index_by_key = {key: index for index, key in enumerate(dict.fromkeys(scorer_keys))}
        key_indexes = list(map(index_by_key.get, scorer_keys))
        ends = list(accumulate(map(len, records)))
        yield names[0], encode_json([names, ends, [*index_by_key], key_indexes, step_keys, scores])
        page_size = max(1, _SCORES_PER_PAGE * len(page_cases) // len(scores))


def decode_score_page(page: bytes) -> Iterator[CaseScores]:
    names, ends, scorer_keys, key_indexes, step_keys, scores = decode_json(page)
    records = list(zip(map(scorer_keys.__getitem__, key_indexes), step_keys, scores, strict=True))
    return zip(names, [records[start:end] for start, end in pairwise([0, *ends])], strict=True)


def encode_label_pages(cases: Iterable[CaseLabels]) -> Iterator[tuple[str, bytes]]:
    """Yield the first case name and the JSON of each page."""
    for page_cases in batched(cases, _LABELED_CASES_PER_PAGE, strict=False):
        names, rows = zip(*page_cases, strict=True)
        scorer_keys = dict.fromkeys(chain.from_iterable(rows))
        columns = {key: [row.get(key) for row in rows] for key in scorer_keys}
        yield names[0], encode_json([names, columns])


def decode_label_page(page: bytes) -> Iterator[CaseLabels]:
    names, columns = decode_json(page)
    for row, name in enumerate(names):
        yield name, {key: column[row] for key, column in columns.items() if column[row]}
