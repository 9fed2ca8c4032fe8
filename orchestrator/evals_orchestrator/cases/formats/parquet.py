"""The Parquet reader, which requires the optional dependency pyarrow."""

from collections.abc import Callable, Iterator
from operator import call
from pathlib import Path
from typing import Any

from evals_core.conversion import to_json_data
from evals_core.errors import InvalidSuiteError
from evals_core.limits import MAX_CASE_BYTES, TARGET_CHUNK_BYTES
from evals_orchestrator.cases.rows import FieldProjection, RowBatch, SizedRow, iter_row_batches
from evals_orchestrator.cases.spec import FileSpec
from evals_orchestrator.files.compression import check_compression_ratio
from evals_orchestrator.files.text_io import make_case_size_error

_ROW_LOCATION_TEMPLATE = "row[{}]"
# Parquet stores repeated values once, so only a small batch is certain to fit in memory.
_ROWS_PER_BATCH = 32


def read_parquet(path: Path, spec: FileSpec, projection: FieldProjection) -> Iterator[RowBatch]:
    try:  # optional dependency
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise InvalidSuiteError("Parquet requires pyarrow. Install evalfleet[parquet].") from None
    try:
        with path.open("rb") as stream:
            file = ParquetFile(stream, buffer_size=TARGET_CHUNK_BYTES, pre_buffer=False)
            row_groups = map(file.metadata.row_group, range(file.num_row_groups))
            data_bytes = sum(row_group.total_byte_size for row_group in row_groups)
            check_compression_ratio(path.stat().st_size, data_bytes, "save it without compression")
            yield from iter_row_batches(_iter_rows(file, projection), _ROW_LOCATION_TEMPLATE)
    except (pyarrow.ArrowException, KeyError, ValueError) as error:
        raise InvalidSuiteError(f"cannot be read as Parquet: {error} Export it again.") from None


def _iter_rows(file: Any, projection: FieldProjection) -> Iterator[SizedRow]:
    names = projection.select_keys(file.schema_arrow.names)
    converters = [_build_column_converter(file.schema_arrow.field(name).type) for name in names]
    row_number = 0
    for batch in file.iter_batches(_ROWS_PER_BATCH, columns=names, use_threads=False):
        mean_row_size = batch.get_total_buffer_size() // batch.num_rows
        if mean_row_size > MAX_CASE_BYTES:
            raise make_case_size_error(row_number + 1, _ROW_LOCATION_TEMPLATE)
        columns = map(call, converters, map(batch.column, names), strict=True)
        for values in zip(*columns, strict=True):
            row_number += 1
            yield dict(zip(names, values, strict=True)), row_number, mean_row_size


def _build_column_converter(arrow_type: Any) -> Callable[[Any], Any]:
    """Return a function that converts a column of `arrow_type` to a list of JSON values."""
    import pyarrow  # optional dependency
    from pyarrow import types

    predicates = types.is_string, types.is_large_string, types.is_integer, types.is_floating
    is_json_scalar = any(predicate(arrow_type) for predicate in predicates)
    text_type = _replace_float32(arrow_type, pyarrow.string())
    float64_type = _replace_float32(arrow_type, pyarrow.float64())

    def convert_column(column: Any) -> Any:
        if text_type != float64_type:  # by way of text, 0.1 does not become 0.10000000149
            column = column.cast(text_type).cast(float64_type)
        if is_json_scalar:
            return column.to_pylist()
        return _to_json_value(column.to_pylist(maps_as_pydicts="strict"))

    return convert_column


def _replace_float32(arrow_type: Any, replacement: Any) -> Any:
    """Return `arrow_type` with `replacement` for each float32 in it, at any depth."""
    import pyarrow  # optional dependency
    from pyarrow import types

    if types.is_struct(arrow_type):
        return pyarrow.struct(
            {field.name: _replace_float32(field.type, replacement) for field in arrow_type}
        )
    if types.is_map(arrow_type):
        item_type = _replace_float32(arrow_type.item_type, replacement)
        return pyarrow.map_(arrow_type.key_type, item_type)
    if arrow_type.num_fields:  # a list of any kind
        return pyarrow.large_list(_replace_float32(arrow_type.value_type, replacement))
    return replacement if types.is_float32(arrow_type) else arrow_type


def _to_json_value(value: Any) -> Any:
    """Convert keys to text too. Bytes remain, so that case validation reports their row."""
    if isinstance(value, dict):
        return {str(key): _to_json_value(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_to_json_value, value))
    return value if isinstance(value, bytes) else to_json_data(value)
