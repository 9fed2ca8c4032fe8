"""An on-disk index of recorded outputs by key, and the assembly of cases from it.

Joins and `trials_from: rows` use it, so that memory use is independent of the outputs' size.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from hashlib import blake2b
from itertools import chain, count, groupby, islice, repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from evals_core.case_usage import UsageRow, to_usage_columns, to_usage_rows
from evals_core.cases import CaseColumns
from evals_core.errors import InvalidSuiteError
from evals_core.limits import MAX_TRIALS
from evals_core.serialization import (
    ABSENT,
    decode_json,
    encode_json,
    has_only_scalars,
    to_sorted_json,
)
from evals_core.text import format_repr
from evals_orchestrator.cases.fields import CaseFieldExtractor
from evals_orchestrator.cases.rows import RowBatch, iter_row_batches
from evals_orchestrator.cases.spec import to_key_text


class OutputEntry(NamedTuple):
    """The data recorded in one row. `outputs` has one element for each variant of the index."""

    outputs: list[Any]
    usage: UsageRow
    case_digest: str
    file: str
    location: str
    size_bytes: int

    def make_error(self, message: str) -> InvalidSuiteError:
        return InvalidSuiteError(message, path=self.location, file=self.file)

    def format_relative_location(self, origin: OutputEntry) -> str:
        """Format this entry's location, naming its file only if `origin` is in another file."""
        return self.location if self.file == origin.file else f"{self.location} of {self.file}"


MatchedRow = tuple[int, Sequence[list[OutputEntry]]]
"""A row's index in its batch, and its entries in each OutputIndex."""


class OutputIndex:
    """The outputs of `variants` by key, in a temporary SQLite database.

    A key has one entry or, with `trials_from: rows`, one entry for each trial.
    """

    def __init__(self, extractor: CaseFieldExtractor, variants: Sequence[str]) -> None:
        self.variants = variants
        self._extractor = extractor
        self._claimed_key_count = 0
        # The consumer of the cases may move between threads, but never uses two concurrently.
        self._connection = sqlite3.connect("", check_same_thread=False)
        self._connection.executescript("""
            PRAGMA page_size = 16384;
            PRAGMA cache_size = -16000;
            PRAGMA journal_mode = OFF;
            CREATE TABLE entries (key BLOB, entry BLOB);
            CREATE INDEX by_key ON entries (key);
            CREATE TABLE claimed (key BLOB UNIQUE, row INTEGER);
        """)

    def add_rows(self, rows: RowBatch, keys: Sequence[str], digests: Sequence[str] = ()) -> None:
        """Add an entry for each row, under its element of `keys`, with its case digest if any."""
        columns = [self._extractor.extract_outputs(rows, variant) for variant in self.variants]
        entries = zip(
            zip(*columns, strict=True) if columns else [()] * len(keys),
            to_usage_rows(self._extractor.extract_usage(rows)) or repeat({}),
            digests or repeat(""),
            repeat(rows.file),
            rows.list_locations(),
            strict=False,
        )
        payloads: list[bytes] = []
        try:
            payloads += map(encode_json, entries)  # after an error, its length is the invalid row
        except TypeError as error:
            raise rows.make_error(len(payloads), f"its output is not JSON data: {error}.") from None
        records = zip(map(encode_json, keys), payloads, strict=True)
        self._connection.executemany("INSERT INTO entries VALUES (?, ?)", records)

    def claim_keys(self, keys: Sequence[str]) -> Iterator[tuple[int, list[OutputEntry]]]:
        """Claim `keys`, and yield the index of each new one with its entries in file order."""
        last_rowid, claims = self._claimed_key_count, zip(map(encode_json, keys), count())
        statement = "INSERT OR IGNORE INTO claimed VALUES (?, ?)"
        self._claimed_key_count += self._connection.executemany(statement, claims).rowcount
        max_entries = MAX_TRIALS if self._extractor.spec.trials_from == "rows" else 1
        query = """
            SELECT row, entry FROM claimed LEFT JOIN entries USING (key)
            WHERE claimed.rowid > ? ORDER BY claimed.rowid, entries.rowid
        """
        for row, records in groupby(self._connection.execute(query, [last_rowid]), itemgetter(0)):
            entries = [_decode_entry(data) for _, data in islice(records, max_entries + 1) if data]
            if len(entries) > max_entries:
                raise _make_entry_count_error(keys[row], entries, max_entries)
            yield row, entries

    def iter_unclaimed_keys(self) -> Iterator[str]:
        query = """
            SELECT key FROM entries WHERE key NOT IN (SELECT key FROM claimed)
            GROUP BY key ORDER BY min(rowid)
        """
        return (decode_json(key) for (key,) in self._connection.execute(query))

    def get_first_entry(self, key: str) -> OutputEntry:
        query = "SELECT entry FROM entries WHERE key = ? ORDER BY rowid"
        return _decode_entry(self._connection.execute(query, [encode_json(key)]).fetchone()[0])

    def close(self) -> None:
        self._connection.close()


def _decode_entry(data: bytes) -> OutputEntry:
    return OutputEntry._make([*decode_json(data), len(data)])


def _make_entry_count_error(key: str, entries: list[OutputEntry], limit: int) -> InvalidSuiteError:
    first, last = entries[0], entries[-1]
    if limit > 1:
        return last.make_error(f"{format_repr(key)} exceeds the limit of {limit} trials.")
    problem = f"the key {format_repr(key)} is also that of {first.format_relative_location(last)}."
    fix = "Remove one, or set `cases.trials_from: rows` if they are trials of one case."
    return last.make_error(f"{problem} {fix}")


def build_matched_cases(
    extractor: CaseFieldExtractor,
    indexes: Sequence[OutputIndex],
    rows: RowBatch,
    matched_rows: Iterable[MatchedRow],
) -> Iterator[CaseColumns]:
    """Yield `matched_rows` of `rows` as cases, in batches bounded by the size of their outputs."""
    get_size = attrgetter("size_bytes")
    sized_rows = ((match, row, sum(map(get_size, chain(*match)))) for row, match in matched_rows)
    has_trials = extractor.spec.trials_from == "rows"
    for batch in iter_row_batches(sized_rows):
        outputs: dict[str, list[Any]] = {}
        for index, entries_by_row in zip(indexes, zip(*batch.values, strict=True), strict=True):
            usage_rows = [entries[0].usage for entries in entries_by_row]
            for column, variant in enumerate(index.variants):
                outputs[variant] = (
                    [[entry.outputs[column] for entry in entries] for entries in entries_by_row]
                    if has_trials
                    else [entries[0].outputs[column] for entries in entries_by_row]
                )
        case_rows = rows.select_rows(list(map(int, batch.row_numbers)))
        yield extractor.build_cases(case_rows, outputs, to_usage_columns(usage_rows))


def group_rows_as_trials(
    extractor: CaseFieldExtractor, first_pass: Iterable[RowBatch], second_pass: Iterable[RowBatch]
) -> Iterator[CaseColumns]:
    """Yield one case for each set of rows that share a name or, if unnamed, an input.

    Both passes iterate over the same rows. Cases are in the order of their first rows, and the
    rows of one case need not be adjacent.
    """
    with closing(OutputIndex(extractor, list(extractor.output_paths))) as index:
        for rows in first_pass:
            keys = _extract_case_keys(extractor, rows)
            inputs, expected = (extractor.extract_field(rows, key) for key in ("input", "expected"))
            digests = list(map(_compute_case_digest, inputs, expected, strict=True))
            index.add_rows(rows, keys, digests)
        for rows in second_pass:
            first_rows = _iter_first_occurrences(index, rows, _extract_case_keys(extractor, rows))
            yield from build_matched_cases(extractor, [index], rows, first_rows)


def _extract_case_keys(extractor: CaseFieldExtractor, rows: RowBatch) -> list[str]:
    names, inputs = extractor.extract_field(rows, "name"), extractor.extract_field(rows, "input")
    pairs = zip(names, inputs, strict=True)
    return [to_key_text(input if name is ABSENT else name) for name, input in pairs]


def _compute_case_digest(input: Any, expected: Any) -> str:
    values = [input] if expected is ABSENT else [input, expected]
    data = encode_json(values) if has_only_scalars(values) else to_sorted_json(values).encode()
    return blake2b(data, digest_size=8).hexdigest()


def _iter_first_occurrences(
    index: OutputIndex, rows: RowBatch, keys: list[str]
) -> Iterator[MatchedRow]:
    for row, entries in index.claim_keys(keys):
        if not entries:
            raise rows.make_error(row, "was written while the file was being read. Run again.")
        for entry in entries:
            if entry.case_digest != entries[0].case_digest:
                key, location = format_repr(keys[row]), entries[0].format_relative_location(entry)
                problem = f"is a trial of {key}, but its input or expected value differs from"
                raise entry.make_error(f"{problem} {location}. Use unique names.")
        yield row, [entries]
