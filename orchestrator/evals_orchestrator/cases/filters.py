"""Row filters by tag or field value, from `cases.where`, `--where` and a scorer's `where`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any

from evals_core.errors import (
    ErrorCollector,
    InputError,
    InvalidRunOptionsError,
    InvalidSuiteError,
    format_suggestion,
)
from evals_core.serialization import ABSENT
from evals_core.text import escape_control_characters, format_repr, truncate_text
from evals_orchestrator.cases.rows import RowBatch
from evals_orchestrator.cases.spec import CasesSpec, FieldsSpec, to_key_text

_TAG_FILTER_NAME = "tag"
_WHERE_OPTION = "--where"
_TAG_SEPARATOR_PATTERN = re.compile("[,;]")
_MAX_EXAMPLE_VALUES = 200


class RowFilters:
    """The filters in `spec.where` and `options`. A row must match one value of every filter."""

    def __init__(self, spec: CasesSpec, options: Sequence[str]) -> None:
        conditions = [(name, values, f"cases.where.{name}") for name, values in spec.where.items()]
        option_values = _parse_where_options(options)
        conditions += [(name, values, _WHERE_OPTION) for name, values in option_values.items()]
        self._filters = [
            _FieldFilter(name, values, _get_filter_paths(spec.fields, name), setting)
            for name, values, setting in conditions
        ]
        self.paths = [path for field_filter in self._filters for path in field_filter.paths]
        self._field_names: Sequence[str] = ()
        self._has_matched_row = False

    def filter_rows(self, rows: RowBatch) -> RowBatch:
        if not self._filters:
            return rows
        return rows.select_rows(list(compress(count(), self.match_rows(rows))))

    def match_rows(self, rows: RowBatch) -> list[bool]:
        """Return, for each row, whether it matches every filter."""
        self._field_names = self._field_names or list(rows.values[0])
        mask = _match_all_filters(self._filters, rows)
        self._has_matched_row |= any(mask)
        return mask

    def check_values_matched(self) -> None:
        """Raise if a value matched no row, which suggests a typo. Call it after the last row."""
        errors = (field_filter.find_error(self._field_names) for field_filter in self._filters)
        ErrorCollector(filter(None, errors)).raise_if_any()
        if self._filters and not self._has_matched_row:
            names = ", ".join(field_filter.name for field_filter in self._filters)
            message = f"no case passes all of the filters ({names}). Remove one."
            raise self._filters[-1].make_error(message)


class MetadataFilter:
    """The `where` of a binding. A case's metadata must match one value at each of its paths.

    Attributes:
        skip_reason: The reason to store for a case that does not match.
    """

    def __init__(self, where: Mapping[str, Sequence[Any]]) -> None:
        self._filters, conditions = [], []
        for key, values in where.items():
            name, texts = key.removeprefix("metadata."), list(map(to_key_text, values))
            paths = [name, "tags"] if name == _TAG_FILTER_NAME else [name]
            self._filters.append(_FieldFilter(name, texts, paths, f"where.{key}"))
            conditions.append(f"metadata.{name} is {' or '.join(texts)}")
        self.skip_reason = f"the scorer applies only where {' and '.join(conditions)}"

    def match_cases(self, metadata: Sequence[Any]) -> list[bool]:
        """Return whether each case matches. An item of `metadata` may be any value or ABSENT."""
        mappings = [value if isinstance(value, dict) else {} for value in metadata]
        return _match_all_filters(self._filters, RowBatch(mappings, range(len(mappings))))


def _match_all_filters(filters: Sequence[_FieldFilter], rows: RowBatch) -> list[bool]:
    masks = (field_filter.match_rows(rows) for field_filter in filters)
    return list(map(all, zip([True] * len(rows.values), *masks, strict=True)))


@dataclass
class _FieldFilter:
    """Matches a row if its value at the first of `paths` that exists is one of `values`.

    `setting` is the suite file key or the command-line option that defines the filter.
    """

    name: str
    values: Sequence[str]
    paths: Sequence[str]
    setting: str
    matched_values: set[str] = field(default_factory=set)
    example_values: set[str] = field(default_factory=set)

    def match_rows(self, rows: RowBatch) -> list[bool]:
        cells = rows.extract_column(self.paths[0])
        for path in self.paths[1:]:
            if ABSENT in cells:
                pairs = zip(cells, rows.extract_column(path), strict=True)
                cells = [fallback if cell is ABSENT else cell for cell, fallback in pairs]
        accepted_values, mask = set(map(_normalize_value, self.values)), []
        for cell in cells:
            cell_values = self._normalize_cell(cell)
            if len(self.example_values) < _MAX_EXAMPLE_VALUES:
                self.example_values.update(cell_values)
            self.matched_values.update(matches := accepted_values.intersection(cell_values))
            mask.append(bool(matches))
        return mask

    def find_error(self, field_names: Sequence[str]) -> InputError | None:
        """Return an error for the first of `values` that matched no row, if there is one."""
        for value in self.values:
            if _normalize_value(value) in self.matched_values:
                continue
            if self.example_values:
                suggestion = format_suggestion(value, self.example_values)
                message = f"no case has {self.name} {format_repr(value)}. {suggestion}"
            elif self.name == _TAG_FILTER_NAME:
                message = "no case has tags. Add a `tags` field, or set `cases.fields.tags`."
            else:
                suggestion = format_suggestion(self.name, field_names)
                message = f'no case has the field "{self.name}". {suggestion}'
            return self.make_error(truncate_text(escape_control_characters(message), 400))
        return None

    def make_error(self, message: str) -> InputError:
        error_class = InvalidRunOptionsError if self.setting == _WHERE_OPTION else InvalidSuiteError
        return error_class(message, path=self.setting)

    def _normalize_cell(self, cell: Any) -> list[str]:
        if cell is ABSENT:
            return []
        if self.name == _TAG_FILTER_NAME and isinstance(cell, str):
            cell = [tag for text in _TAG_SEPARATOR_PATTERN.split(cell) if (tag := text.strip())]
        return list(map(_normalize_value, cell if isinstance(cell, list) else [cell]))


def _normalize_value(value: Any) -> str:
    text = to_key_text(value)
    return text.lower() if text in ("TRUE", "True", "FALSE", "False") else text


def _get_filter_paths(fields: FieldsSpec, name: str) -> list[str]:
    """Return the paths to try for filter `name`: the row's key, the case field, then metadata."""
    if name == _TAG_FILTER_NAME and fields.tags:
        return [fields.tags]
    paths = []
    for key in (_TAG_FILTER_NAME, "tags") if name == _TAG_FILTER_NAME else (name,):
        paths.append(key)
        if isinstance(field_path := dict(fields).get(key), str):
            paths.append(field_path)
        if not isinstance(fields.metadata, dict):
            paths.append(f"{fields.metadata or 'metadata'}.{key}")
        elif isinstance(path := fields.metadata.get(key.removeprefix("metadata.")), str):
            paths.append(path)
    return paths


def _parse_where_options(options: Sequence[str]) -> dict[str, list[str]]:
    values_by_name: dict[str, list[str]] = {}
    for option in options:
        name, separator, value = option.partition("=")
        if not (name.strip() and separator):
            message = f"{format_repr(option)} should be FIELD=VALUE, such as tag=smoke."
            raise InvalidRunOptionsError(message, path=_WHERE_OPTION)
        values_by_name.setdefault(name.strip(), []).append(value)
    return values_by_name
