"""The JSON and YAML readers: a list of rows, top-level or nested, or one row per document.

A file that is one mapping is read twice: first to detect its layout, then for its rows.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from evals_core.errors import InvalidSuiteError, format_suggestion
from evals_core.field_paths import iter_matching_keys
from evals_core.serialization import decode_json, encode_json
from evals_core.text import format_repr
from evals_orchestrator.cases.formats.document_layouts import (
    Cursor,
    DocumentLayout,
    detect_layout,
    read_outline,
)
from evals_orchestrator.cases.rows import FieldProjection, RowBatch, SizedRow, iter_row_batches
from evals_orchestrator.cases.spec import FileSpec
from evals_orchestrator.files.json_reader import JsonCursor
from evals_orchestrator.files.text_io import LINE_LOCATION_TEMPLATE, make_line_error, open_text
from evals_orchestrator.files.yaml_reader import YamlCursor


def _read_document(
    cursor_class: type[Cursor], path: Path, spec: FileSpec, projection: FieldProjection
) -> Iterator[RowBatch]:
    if spec.row_list_path:
        layout = DocumentLayout(spec.row_list_path)
    else:
        with open_text(path, spec.encoding) as stream:
            layout = detect_layout(cursor_class(stream), projection)
    with open_text(path, spec.encoding) as stream:
        cursor = cursor_class(stream)
        if layout.is_column_oriented:
            yield from iter_row_batches(_transpose_columns(cursor, layout, projection), "row[{}]")
            return
        rows, template = _iter_rows(cursor, layout), LINE_LOCATION_TEMPLATE
        if isinstance(cursor, JsonCursor) and (
            layout.rows_path is not None or cursor.is_list_start()
        ):
            # A whole list is often on one line, so its rows are located by index.
            rows = ((row, index, size) for index, (row, _, size) in enumerate(rows))
            template = f"{layout.rows_path or ''}[{{}}]"
        for batch in iter_row_batches(rows, template):
            yield batch.name_cells(layout.column_names) if layout.column_names else batch


read_json = partial(_read_document, JsonCursor)
read_yaml = partial(_read_document, YamlCursor)


def _iter_rows(cursor: Cursor, layout: DocumentLayout) -> Iterator[SizedRow]:
    while cursor.has_next_document():
        is_row = layout.rows_path is None and not cursor.is_list_start()
        for key in [None] if is_row else _iter_members_at(cursor, layout.rows_path or ""):
            line_number, initial_size = cursor.line_number, cursor.consumed_size
            if (row := cursor.read_value()) is not None:
                row = row if key is None else _add_row_key(row, key)
                yield row, line_number, cursor.consumed_size - initial_size


def _add_row_key(row: Any, key: str) -> Any:
    """Return `row` with its `key` in the enclosing mapping as the default `id` and `name`.

    A numeric key may be only a position, which would rename cases when a row is inserted.
    """
    if not isinstance(row, dict):
        return row
    defaults = {"id": key} if key.isdecimal() else {"id": key, "name": key}
    return row | {name: key for name in defaults if not any(iter_matching_keys(row, name))}


def _iter_members(cursor: Cursor) -> Iterator[str | None]:
    """Yield at each member of the collection at the cursor: its key, or None in a list."""
    if cursor.is_list_start():
        return cursor.iter_items()
    if cursor.is_mapping_start():
        return cursor.iter_keys()
    raise _make_not_a_list_error(cursor)


def _iter_members_at(cursor: Cursor, path: str) -> Iterator[str | None]:
    """Yield at each member of the collection at `path`, and consume the value at the cursor."""
    if not path:
        yield from _iter_members(cursor)
    elif path == "*":
        for _ in _iter_members(cursor):
            yield from _iter_members(cursor)
    elif not cursor.is_mapping_start():
        raise _make_not_a_list_error(cursor)
    else:
        skipped_keys, has_match = [], False
        for key in cursor.iter_keys():
            if match := next(iter_matching_keys({key: None}, path), None):
                has_match = True
                yield from _iter_members_at(cursor, match[1])
            else:
                skipped_keys.append(key)
                read_outline(cursor)  # skips the value without building all of it
        if not has_match:
            suggestion = format_suggestion(path, skipped_keys)
            raise InvalidSuiteError(f"has no key {format_repr(path)} for `under`. {suggestion}")


def _make_not_a_list_error(cursor: Cursor) -> InvalidSuiteError:
    return make_line_error(cursor.line_number, "`under` is not the path of a list. Correct it.")


def _transpose_columns(
    cursor: Cursor, layout: DocumentLayout, projection: FieldProjection
) -> Iterator[SizedRow]:
    """Yield the rows of a mapping of columns. Each column waits in a temporary file."""
    names = projection.select_keys(layout.column_names)
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        cursor.has_next_document()
        for name in cursor.iter_keys():
            if name in names:
                files[name] = file = stack.enter_context(TemporaryFile())
                cells = ((key, cursor.read_value()) for key in _iter_members(cursor))
                file.writelines(encode_json(cell) + b"\n" for cell in cells)
                file.seek(0)
            else:
                read_outline(cursor)
        for index in count():
            if not any(lines := [file.readline() for file in files.values()]):
                return
            keys, values = zip(*(decode_json(line or b"[false,0]") for line in lines), strict=True)
            if len(set(keys)) > 1:
                message = "is not in every column. Give all columns the same rows, in one order."
                raise InvalidSuiteError(message, path=f"row[{index}]")
            row = dict(zip(files, values, strict=True))
            yield (
                row if keys[0] is None else _add_row_key(row, keys[0]),
                index,
                sum(map(len, lines)),
            )
