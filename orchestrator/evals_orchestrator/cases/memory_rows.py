"""Rows that are already in memory: data frames, and iterables of mappings or records."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
from narwhals.exceptions import DuplicateError
from narwhals.stable.v2.typing import IntoSeries

from evals_core.conversion import get_record_fields, to_json_data
from evals_core.errors import InvalidSuiteError
from evals_core.limits import CASES_PER_CHUNK
from evals_core.text import format_repr
from evals_orchestrator.cases.rows import FieldProjection, RowBatch

RowReader = Callable[[FieldProjection], Iterator[RowBatch]]

_LOCATION_TEMPLATE = "rows[{}]"
_MAX_EXACT_INTEGER = 2**53
_NEVER_BLANK_TYPES = frozenset({str, int, bool})


def open_memory_rows(source: Any) -> RowReader:
    """Return a reader of a shallow copy of `source`, or raise InvalidSuiteError."""
    try:
        frame = nw.from_native(source, pass_through=True)
    except DuplicateError as error:
        raise InvalidSuiteError(f"{error} Rename or drop one.", path="rows") from None
    if isinstance(frame, nw.DataFrame | nw.LazyFrame):
        frame = _copy_frame(frame)
        row_count, reader = len(frame), partial(_read_frame, frame)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        rows = [_copy_row(row, index) for index, row in enumerate(source)]
        row_count, reader = len(rows), partial(_read_mappings, rows)
    else:
        expected = "a path, a data frame or a list of dicts"
        raise InvalidSuiteError(f"must be {expected}, not a {type(source).__name__}.", path="rows")
    if not row_count:
        raise InvalidSuiteError("is empty. Add at least one row.", path="rows")
    return reader


def _copy_frame(frame: nw.DataFrame[Any] | nw.LazyFrame[Any]) -> nw.DataFrame[Any]:
    """Return an eager copy, in which each named level of a pandas index is a column."""
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame.clone()
    if (index := nw.maybe_get_index(frame)) is None:
        return frame
    if levels := [name for name in index.names if name is not None and name not in frame.columns]:
        frame = nw.from_native(frame.to_native().reset_index(levels), eager_only=True)
    return frame.rename({name: str(name) for name in frame.columns})


def _copy_row(row: Any, index: int) -> dict[str, Any]:
    fields = row if isinstance(row, Mapping) else get_record_fields(row)
    if fields is None:
        requirement = 'should be a case such as {"input": "2 + 2", "expected": "4"}'
        message = f"{requirement}, not {format_repr(row)}."
        raise InvalidSuiteError(message, path=_LOCATION_TEMPLATE.format(index))
    return {str(key): value for key, value in fields.items()}


def _read_mappings(rows: list[dict[str, Any]], projection: FieldProjection) -> Iterator[RowBatch]:
    for start in range(0, len(rows), CASES_PER_CHUNK):
        batch = rows[start : start + CASES_PER_CHUNK]
        keys = set(projection.select_keys(list(set().union(*batch))))
        selected = ([item for item in row.items() if item[0] in keys] for row in batch)
        yield _build_batch(selected, start)


def _read_frame(frame: nw.DataFrame[Any], projection: FieldProjection) -> Iterator[RowBatch]:
    names = projection.select_keys(frame.columns)
    columns = [_restore_numbers(frame.get_column(name)) for name in names]
    for start in range(0, len(frame), CASES_PER_CHUNK):
        cells = [column[start : start + CASES_PER_CHUNK].to_list() for column in columns]
        rows = (zip(names, row, strict=True) for row in zip(*cells, strict=True))
        yield _build_batch(rows, start)


def _restore_numbers(column: nw.Series[Any]) -> nw.Series[Any]:
    """Undo two artifacts of storage: 4.0 for 4 beside a blank in pandas, and float32's 0.1."""
    if column.dtype == nw.Float32:
        return column.cast(nw.String).cast(nw.Float64)
    is_pandas_float = column.dtype == nw.Float64 and column.implementation.is_pandas_like()
    if is_pandas_float and column.null_count():
        numbers = column.drop_nulls()
        if ((numbers % 1 == 0) & (numbers.abs() <= _MAX_EXACT_INTEGER)).all():
            integers: IntoSeries = column.to_native().astype("Int64")
            return nw.from_native(integers, series_only=True)
    return column


def _build_batch(rows: Iterable[Iterable[tuple[str, Any]]], start: int) -> RowBatch:
    """Convert the cells of `rows` to JSON data, and omit those that are null or NaN."""
    values: list[dict[str, Any]] = []
    blank_keys: set[str] = set()
    try:
        for cells in rows:
            row = {}
            for key, cell in cells:
                if type(cell) not in _NEVER_BLANK_TYPES:
                    cell = to_json_data(cell, key)
                    if cell is None or cell != cell:
                        blank_keys.add(key)
                        continue
                row[key] = cell
            values.append(row)
    except InvalidSuiteError as error:
        raise error.add_location(_LOCATION_TEMPLATE.format(start + len(values))) from None
    row_numbers: Sequence[int] = range(start, start + len(values))
    return RowBatch(values, row_numbers, _LOCATION_TEMPLATE, blank_keys=frozenset(blank_keys))
