"""An external merge sort of (name, value) rows."""

import heapq
import marshal
import os
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import batched, chain, pairwise
from operator import itemgetter
from typing import IO, Any, NamedTuple

from evals_core.limits import MIB

MAX_BUFFER_BYTES = 16 * MIB
_BLOCKS_PER_SORTED_RUN = 100
_ROWS_PER_SIZE_SAMPLE = 50
_get_row_name = itemgetter(0)


class _SortedRun(NamedTuple):
    """A sorted sequence of rows in the spill file. `blocks` lists (offset, size) pairs."""

    first_name: str
    last_name: str
    blocks: list[tuple[int, int]]


class ExternalSorter[T]:
    """Collects (name, value) rows and iterates over them in name order.

    Rows beyond MAX_BUFFER_BYTES are spilled to a temporary file, so values must support `marshal`.
    Serializing whole blocks is several times as fast as sorting in a database.
    """

    def __init__(self) -> None:
        self._buffered_rows: list[Any] = []
        self._buffered_bytes = 0
        self._sorted_runs: list[_SortedRun] = []

    def extend(self, rows: Iterable[tuple[str, T]]) -> None:
        """Add `rows`, estimating their size from the first row of each small batch."""
        untyped_rows: Iterable[Any] = rows  # `marshal` is not typed to accept T
        for batch in batched(untyped_rows, _ROWS_PER_SIZE_SAMPLE, strict=False):
            self._buffered_rows += batch
            self._buffered_bytes += len(batch) * len(marshal.dumps(batch[0]))
            if self._buffered_bytes > MAX_BUFFER_BYTES:
                self._spill_buffer()

    def __iter__(self) -> Iterator[tuple[str, T]]:
        if not self._sorted_runs:
            return iter(sorted(self._buffered_rows, key=_get_row_name))
        if self._buffered_rows:
            self._spill_buffer()
        run_readers = map(self._read_sorted_run, self._sorted_runs)
        if all(left.last_name <= right.first_name for left, right in pairwise(self._sorted_runs)):
            return chain.from_iterable(run_readers)
        return heapq.merge(*run_readers, key=_get_row_name)

    @cached_property
    def _spill_file(self) -> IO[bytes]:
        from tempfile import TemporaryFile  # deferred for start-up time

        file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _spill_buffer(self) -> None:
        rows, file = sorted(self._buffered_rows, key=_get_row_name), self._spill_file
        self._buffered_rows, self._buffered_bytes = [], 0
        row_blocks = batched(rows, len(rows) // _BLOCKS_PER_SORTED_RUN + 1, strict=False)
        blocks = [(file.tell(), file.write(marshal.dumps(block))) for block in row_blocks]
        file.flush()
        self._sorted_runs.append(_SortedRun(rows[0][0], rows[-1][0], blocks))

    def _read_sorted_run(self, sorted_run: _SortedRun) -> Iterator[tuple[str, T]]:
        for offset, size in sorted_run.blocks:
            yield from marshal.loads(os.pread(self._spill_file.fileno(), size, offset))


def sort_by_name[T](rows: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    """Return an iterator over `rows` in name order, using bounded memory."""
    sorter = ExternalSorter[T]()
    sorter.extend(rows)
    return iter(sorter)
