"""The results of one chunk of cases, divided into pages of bounded size."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from evals_core.limits import CASES_PER_CHUNK, MIB
from evals_core.metrics import Outcome
from evals_core.named_results import split_outcomes
from evals_core.protocol import select_rows
from evals_core.results import BindingInfo, Page, TrialPage
from evals_core.serialization import decode_json, encode_json
from evals_orchestrator.store.repository import ChunkInfo, OutputPartition, RunRepository

MAX_PAGE_RESULT_BYTES = 4 * MIB
"""The size of the reasons and metadata at which a page ends. A page has at least one case."""


class ChunkResults:
    """One variant's results for `chunk`, with the columns of each stored binding's index.

    The size of a chunk's cases is bounded, but not that of their results. If those are large, the
    outcomes that have a reason or metadata wait in a temporary file until their page is read.

    Attributes:
        page_rows: The rows of each page. They do not depend on how the results were batched, so
            neither does the rounding of sums over pages.
    """

    def __init__(
        self,
        repository: RunRepository,
        chunk: ChunkInfo,
        variant_index: int,
        trial_count: int,
        columns_by_binding: Mapping[int, Sequence[BindingInfo]],
    ) -> None:
        self._repository, self._chunk = repository, chunk
        self._columns_by_binding = columns_by_binding
        self._partitions = [
            OutputPartition(variant_index, trial, chunk.id) for trial in range(trial_count)
        ]
        is_large = repository.measure_result_bytes(variant_index, chunk) > MAX_PAGE_RESULT_BYTES
        self._spill_file = _SpillFile(chunk.case_count) if is_large else None
        self._trials = list(map(self._read_trial, self._partitions))
        self.page_rows = [range(chunk.case_count)]
        if self._spill_file:
            self.page_rows = list(self._spill_file.split_rows())

    def iter_pages(self, row_count: int = CASES_PER_CHUNK) -> Iterator[Page]:
        """Yield the pages of at most the first `row_count` rows."""
        ranges = (range(rows.start, min(rows.stop, row_count)) for rows in self.page_rows)
        return map(self.read_page, filter(None, ranges))

    def read_page(self, rows: range) -> Page:
        """Return the page of `rows`, which are consecutive rows of the chunk."""
        repository, partitions, trials = self._repository, self._partitions, self._trials
        case_names = repository.get_case_names(self._chunk.id)
        if self._spill_file or len(rows) < self._chunk.case_count:
            case_names = select_rows(case_names, rows)
            trials = [self._select_trial_rows(trial, rows) for trial in trials]
        return Page(
            case_names,
            list(map(self._split_named_results, trials)),
            lambda field, trial: repository.read_trial_field(partitions[trial], field, rows),
        )

    def _split_named_results(self, trial: TrialPage) -> TrialPage:
        bindings = zip(trial.outcomes, self._columns_by_binding.values(), strict=True)
        columns = [column for binding in bindings for column in split_outcomes(*binding)]
        return TrialPage(trial.step_keys, columns, trial.failures_by_row)

    def _read_trial(self, partition: OutputPartition) -> TrialPage:
        repository, row_count = self._repository, self._chunk.case_count
        step_keys: list[str | None] = [None] * row_count
        columns: dict[int, list[Outcome | None]]
        columns = {index: [None] * row_count for index in self._columns_by_binding}
        for block in repository.list_partition_blocks(partition):
            _assign_rows(step_keys, block.rows, repository.get_step_keys(block.id))
            for binding_index, positions, outcomes in repository.iter_results(block):
                rows = select_rows(block.rows, positions)
                if self._spill_file:
                    outcomes = self._spill_file.save_outcomes(rows, outcomes)
                _assign_rows(columns[binding_index], rows, outcomes)
        return TrialPage(step_keys, list(columns.values()), repository.read_failures(partition))

    def _select_trial_rows(self, trial: TrialPage, rows: range) -> TrialPage:
        columns = [select_rows(column, rows) for column in trial.outcomes]
        if self._spill_file:
            columns = list(map(self._spill_file.load_outcomes, columns))
        failures = trial.failures_by_row.items()
        failures_by_row = {row - rows.start: failure for row, failure in failures if row in rows}
        return TrialPage(select_rows(trial.step_keys, rows), columns, failures_by_row)


class _SpillFile:
    """A temporary file of outcomes. In a column, a saved outcome is its (size, offset) pair."""

    def __init__(self, row_count: int) -> None:
        from tempfile import TemporaryFile  # deferred for start-up time

        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._byte_counts_by_row = [0] * row_count

    def save_outcomes(self, rows: Sequence[int], outcomes: list[Outcome]) -> list[Any]:
        """Return `outcomes` with each one that is not a bare score replaced by its location."""
        column: list[Any] = list(outcomes)
        for index, (row, outcome) in enumerate(zip(rows, outcomes, strict=True)):
            if isinstance(outcome, dict):
                offset, data = self._file.tell(), encode_json(outcome)
                column[index] = self._file.write(data), offset
                self._byte_counts_by_row[row] += len(data)
        self._file.flush()
        return column

    def load_outcomes(self, column: list[Any]) -> list[Outcome | None]:
        descriptor = self._file.fileno()
        return [
            decode_json(os.pread(descriptor, *entry)) if type(entry) is tuple else entry
            for entry in column
        ]

    def split_rows(self) -> Iterator[range]:
        """Yield consecutive rows whose saved outcomes fit in MAX_PAGE_RESULT_BYTES."""
        start, page_byte_count = 0, 0
        for row, byte_count in enumerate(self._byte_counts_by_row):
            if page_byte_count and page_byte_count + byte_count > MAX_PAGE_RESULT_BYTES:
                yield range(start, row)
                start, page_byte_count = row, 0
            page_byte_count += byte_count
        yield range(start, len(self._byte_counts_by_row))


def _assign_rows(column: list[Any], rows: Sequence[int], values: Sequence[Any]) -> None:
    if isinstance(rows, range):
        column[rows.start : rows.stop] = values
    else:
        for row, value in zip(rows, values, strict=True):
            column[row] = value
