"""Detection of where the rows are in a JSON or YAML file that is a single mapping."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evals_core.errors import InvalidSuiteError
from evals_core.text import format_repr
from evals_orchestrator.cases.rows import FieldProjection
from evals_orchestrator.files.json_reader import JsonCursor
from evals_orchestrator.files.yaml_reader import YamlCursor

Cursor = JsonCursor | YamlCursor

_MAX_OUTLINE_DEPTH = 4
_MAX_OUTLINE_MEMBERS = 500


class DocumentLayout(NamedTuple):
    """The position and form of the rows in a document.

    Attributes:
        rows_path: The field path of the list or mapping of rows. It is None if each document is a
            row or a list of rows.
        column_names: The names of the columns, if rows are lists or `is_column_oriented`.
        is_column_oriented: Whether the document maps each column's name to all of its values.
    """

    rows_path: str | None = None
    column_names: Sequence[str] = ()
    is_column_oriented: bool = False


def detect_layout(cursor: Cursor, projection: FieldProjection) -> DocumentLayout:
    """Return the layout whose rows have a field that `projection` requires, or the only one."""
    if not (cursor.has_next_document() and cursor.is_mapping_start()):
        return DocumentLayout()
    outline = read_outline(cursor)
    if cursor.has_next_document() and cursor.read_value() is not None:
        return DocumentLayout()

    def has_required_field(row: Any) -> bool:
        return isinstance(row, dict) and projection.count_matching_paths(row)[0] > 0

    first_rows = dict(_iter_row_lists(outline))
    list_paths = [path for path, row in first_rows.items() if has_required_field(row)]
    is_keyed = all(map(has_required_field, outline.values()))
    if outline and is_keyed and (len(outline) > 1 or not list_paths):
        return DocumentLayout("")
    if outline.keys() - {"index"} == {"columns", "data"} and not list_paths:  # orient="split"
        return DocumentLayout("data", list(map(str, outline["columns"])))
    if _is_column_oriented(outline) and (has_required_field(outline) or not first_rows):
        return DocumentLayout("", list(outline), is_column_oriented=True)
    list_paths = list_paths or list(first_rows)
    if not list_paths:
        fix = "Write the cases as a list of mappings, or set `under` to where they are."
        raise InvalidSuiteError(f"contains no list of cases. {fix}")
    if len(list_paths) > 1:
        choices = ", ".join(map(format_repr, list_paths[:10]))
        fix = 'Set `under` to one of them, or to a path that ends in "*" to read them all.'
        raise InvalidSuiteError(f"contains several lists: {choices}. {fix}")
    return DocumentLayout(list_paths[0])


def read_outline(cursor: Cursor, depth: int = 0) -> Any:
    """Consume a value of any size, and return a copy with only the first members of collections."""
    if cursor.has_anchor or depth == _MAX_OUTLINE_DEPTH:
        return cursor.read_value()
    if cursor.is_mapping_start():
        mapping: dict[str, Any] = {}
        for key in cursor.iter_keys():
            member = read_outline(cursor, depth + 1)
            if len(mapping) < _MAX_OUTLINE_MEMBERS:
                mapping[key] = member
        return mapping
    if not cursor.is_list_start():
        return cursor.read_value()
    items: list[Any] = []
    for _ in cursor.iter_items():
        item = cursor.read_value()
        is_needed = not items or not isinstance(item, dict | list)
        if item is not None and is_needed and len(items) < _MAX_OUTLINE_MEMBERS:
            items.append(item)
    return items


def _iter_row_lists(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the field path and the first row of each list of mappings in `mapping`."""
    for key, member in mapping.items():
        if isinstance(member, dict):
            yield from _iter_row_lists(member, f"{prefix}{key}.")
        elif isinstance(member, list) and member and isinstance(member[0], dict):
            yield prefix + key, member[0]


def _is_column_oriented(outline: dict[str, Any]) -> bool:
    """Return whether all members are lists, or all are mappings with the same keys."""
    columns = list(outline.values())
    if not 1 < len(columns) < _MAX_OUTLINE_MEMBERS:
        return False
    if all(isinstance(column, dict) for column in columns):
        return all(column.keys() == columns[0].keys() for column in columns)
    return all(isinstance(column, list) for column in columns)
