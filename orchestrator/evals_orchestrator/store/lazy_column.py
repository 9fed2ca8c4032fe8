"""A column that reads blocks on demand, because the size of a chunk's outputs is unbounded."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from evals_core.serialization import ABSENT


class LazyColumn(Sequence[Any]):
    """The values of a chunk's `rows`, with ABSENT for a row that no block has.

    `read_block(index)` returns the values of the rows `rows_by_block[index]`.
    """

    def __init__(
        self,
        rows: range,
        rows_by_block: Sequence[Sequence[int]],
        read_block: Callable[[int], list[Any]],
    ) -> None:
        self._locations: list[tuple[int, int] | None] = [None] * len(rows)
        for block_index, block_rows in enumerate(rows_by_block):
            for position, row in enumerate(block_rows):
                if row in rows:
                    self._locations[row - rows.start] = block_index, position
        self._read_block = lru_cache(maxsize=8)(read_block)

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        location = self._locations[row]
        return ABSENT if location is None else self._read_block(location[0])[location[1]]
