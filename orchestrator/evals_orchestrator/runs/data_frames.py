"""A run as a data frame, with a row for each trial of each case of each target."""

from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import narwhals.stable.v2 as nw
from narwhals.stable.v2.typing import IntoSeries

from evals_core.errors import InvalidRunOptionsError, format_suggestion
from evals_core.metrics import USAGE_METRICS, get_kind, get_reason, get_score
from evals_core.results import Page, Results, RunInfo
from evals_core.serialization import ABSENT, encode_json
from evals_core.text import escape_surrogates

_BACKENDS = ("pandas", "polars", "pyarrow")
_CASE_DATA_FIELDS = ("input", "expected", "context", "output")
_COLUMN_GROUPS = ("metadata", "score", "status", "reason")
_DTYPES_BY_TYPES: dict[frozenset[type], Any] = {
    frozenset(): nw.String,
    frozenset({str}): nw.String,
    frozenset({bool}): nw.Boolean,
    frozenset({int}): nw.Int64,
    frozenset({float}): nw.Float64,
    frozenset({int, float}): nw.Float64,
}
# The default types of pandas would turn a missing bool into False, and 4 beside a gap into 4.0.
_PANDAS_DTYPES: dict[Any, str] = {nw.Boolean: "boolean", nw.Int64: "Int64", nw.Float64: "float64"}
_MAX_EXACT_INTEGER = 2**53

_Column = tuple[str, Sequence[Any]]


def build_data_frame(variants: Sequence[Results], backend: Any) -> Any:
    """Return the native frame of the library `backend`, or raise InvalidRunOptionsError."""
    if backend not in _BACKENDS:
        suggestion = format_suggestion(str(backend), _BACKENDS)
        raise InvalidRunOptionsError(f"{backend!r} is unknown. {suggestion}", path="backend")
    if not find_spec(backend):
        message = f"{backend} is not installed. Install it, or name another of {_BACKENDS}."
        raise InvalidRunOptionsError(message, path="backend")
    columns, numeric_names = _collect_columns(variants), _list_numeric_names(variants)
    series = {}
    for name in sorted(columns, key=_get_group_index):
        series[name] = _build_series(name, columns.pop(name), name in numeric_names, backend)
    return nw.from_dict(series, backend=backend).to_native()


def _collect_columns(variants: Sequence[Results]) -> dict[str, list[Any]]:
    """Return columns of equal length, with None for each absent value."""
    columns: dict[str, list[Any]] = {}
    row_count = 0
    for results in variants:
        for page in results.iter_pages():
            trial_count = len(page.trials)
            end = row_count + trial_count * len(page.case_names)
            for trial in range(trial_count):
                for name, values in _iter_trial_columns(results.info, page, trial):
                    column = columns.setdefault(name, [])
                    column += [None] * (end - len(column))
                    present_values = [None if value is ABSENT else value for value in values]
                    column[row_count + trial : end : trial_count] = present_values
            row_count = end
    for column in columns.values():
        column += [None] * (row_count - len(column))
    return columns


def _iter_trial_columns(info: RunInfo, page: Page, trial: int) -> Iterator[_Column]:
    row_count, trial_page = len(page.case_names), page.trials[trial]
    yield "case", page.case_names
    yield "target", [info.variant] * row_count
    yield "trial", [trial] * row_count
    for name in _CASE_DATA_FIELDS:
        yield name, page.read_column(name, trial)
    failures = map(trial_page.failures_by_row.get, range(row_count))
    yield "error", [failure and failure.message for failure in failures]
    for name in USAGE_METRICS:
        yield name, page.read_usage(info, name, trial)
    yield from _split_metadata(page.read_column("metadata", trial))
    for name, outcomes in zip(_list_result_names(info), trial_page.outcomes, strict=True):
        yield f"score.{name}", list(map(get_score, outcomes))
        yield f"status.{name}", [None if item is None else get_kind(item) for item in outcomes]
        yield f"reason.{name}", list(map(get_reason, outcomes))


def _split_metadata(values: Sequence[Any]) -> Iterator[_Column]:
    """Yield a column for each top-level key, and `metadata` for values that are not mappings."""
    mappings = [value if isinstance(value, dict) else {} for value in values]
    for key in {key: None for mapping in mappings for key in mapping}:
        yield f"metadata.{key}", [mapping.get(key) for mapping in mappings]
    others = [ABSENT if isinstance(value, dict) else value for value in values]
    if others.count(ABSENT) < len(others):
        yield "metadata", others


def _list_result_names(info: RunInfo) -> list[str]:
    """Return a unique name for each binding. One that repeats has a suffix, as in `exact#2`."""
    counts, names = Counter[str](), []
    for binding in info.bindings:
        counts[name := binding.name] += 1
        names.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return names


def _list_numeric_names(variants: Sequence[Results]) -> set[str]:
    """Return the columns that are numeric even if they have no value."""
    names = {name for results in variants for name in _list_result_names(results.info)}
    return {*USAGE_METRICS, *(f"score.{name}" for name in names)}


def _get_group_index(name: str) -> int:
    group = name.partition(".")[0]
    return _COLUMN_GROUPS.index(group) if group in _COLUMN_GROUPS else -1


def _build_series(name: str, values: list[Any], is_numeric: bool, backend: Any) -> nw.Series[Any]:
    """Return a typed series if there is a type for all `values`, and else objects or JSON text."""
    types = frozenset(map(type, values)) - {type(None)}
    dtype = nw.Float64 if is_numeric else _DTYPES_BY_TYPES.get(types)
    if int in types and any(
        type(item) is int and abs(item) > _MAX_EXACT_INTEGER for item in values
    ):
        dtype = None
    if dtype is nw.String:  # Arrow, which also stores the strings of pandas, requires valid UTF-8
        values = [value and escape_surrogates(value) for value in values]
    if backend == "pandas":
        pandas_dtype = _PANDAS_DTYPES.get(dtype, "object")
        series: IntoSeries = import_module(backend).Series(values, dtype=pandas_dtype)
        return nw.from_native(series, series_only=True)
    if dtype is None:
        values = [None if value is None else encode_json(value).decode() for value in values]
    return nw.new_series(name, values, dtype or nw.String, backend=backend)
