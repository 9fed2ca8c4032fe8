"""A YAML loader and a streaming cursor, both of which produce only JSON types.

Values are built from libyaml's events, because PyYAML's loaders follow YAML 1.1 (`no` is false,
`007` is 7, `1:30` is 90), accept duplicate keys silently, and cannot stream.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import yaml

from evals_core.errors import InvalidSuiteError
from evals_core.limits import MAX_CASE_BYTES, MAX_NESTING_DEPTH, MIB
from evals_core.text import format_repr
from evals_orchestrator.files.text_io import make_line_error, open_text, translate_file_errors

MAX_YAML_BYTES = MAX_CASE_BYTES
MAX_ALIAS_RATIO = 100

_VALUE_OVERHEAD_BYTES = 16
_MAX_DEPTH = MAX_NESTING_DEPTH + 8  # allows for the levels of a suite file above an inline case
_STANDARD_TAG_PREFIX = "tag:yaml.org,2002:"
_NUMBER_PATTERN = re.compile(
    r"-?(?:(?P<integer>0|[1-9][0-9]{0,4000})|(?:0|[1-9][0-9]*|(?=\.))(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)"
)
_KEYWORD_VALUES: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **dict.fromkeys((".inf", ".Inf", ".INF"), math.inf),
    **dict.fromkeys(("-.inf", "-.Inf", "-.INF"), -math.inf),
}
_SIZE_LIMIT_MESSAGE = (
    f"exceeds the limit of {MAX_YAML_BYTES // MIB} MiB for a suite file or one case. "
    "Move the cases to a separate file, and shorten any case of that size."
)


def load_yaml(path: Path) -> Any:
    """Return the file's only document, or None if it is empty. Mapping keys are always strings."""
    with translate_file_errors(path), open_text(path) as stream:
        if path.stat().st_size > MAX_YAML_BYTES:
            raise InvalidSuiteError(_SIZE_LIMIT_MESSAGE)
        cursor = YamlCursor(stream)
        document = cursor.read_value() if cursor.has_next_document() else None
        if cursor.has_next_document() and cursor.read_value() is not None:
            raise InvalidSuiteError("contains a second document. Remove the `---` line before it.")
        return document


class YamlCursor:
    """Traverses a YAML stream, building only the values that the caller reads.

    `consumed_size` estimates the total size of the values built so far, with aliases expanded.
    """

    def __init__(self, stream: IO[str]) -> None:
        self._reader = _SizeLimitedReader(stream)
        self._read_event = yaml.CBaseLoader(self._reader).get_event
        self._sized_values_by_anchor: dict[str, tuple[Any, int]] = {}
        self.consumed_size = self._alias_expansion_size = 0
        self._event: Any = None
        self._advance_event()

    @property
    def line_number(self) -> int:
        return int(self._event.start_mark.line) + 1 if self._event else 1

    @property
    def has_anchor(self) -> bool:
        """Whether a later alias may refer to the value at the cursor, so that it must be built."""
        return bool(self._event.anchor)

    def has_next_document(self) -> bool:
        """Advance to the next document, and return whether there is one."""
        boundary_event = yaml.StreamStartEvent | yaml.DocumentStartEvent | yaml.DocumentEndEvent
        while isinstance(self._event, boundary_event):
            self._advance_event()
        return not isinstance(self._event, yaml.StreamEndEvent)

    def is_list_start(self) -> bool:
        return isinstance(self._event, yaml.SequenceStartEvent)

    def is_mapping_start(self) -> bool:
        return isinstance(self._event, yaml.MappingStartEvent)

    def read_value(self) -> Any:
        """Return the value at the cursor, and advance past it."""
        self._reader.reset_limit()
        return self._build_value(0)

    def iter_items(self) -> Iterator[None]:
        """Yield at each item of the list at the cursor. The caller must consume the item."""
        self._advance_event()
        while type(self._event) is not yaml.SequenceEndEvent:
            yield
        self._advance_event()

    def iter_keys(self) -> Iterator[str]:
        """Yield each key of the mapping at the cursor. The caller must consume its value."""
        seen_keys = set()
        self._advance_event()
        while type(event := self._event) is not yaml.MappingEndEvent:
            if type(event) is not yaml.ScalarEvent:
                raise self._make_error("a key must be text. Quote any value that starts with {{.")
            if (key := event.value) in seen_keys:
                raise self._make_error(f"duplicate key {format_repr(key)}. Remove one.")
            seen_keys.add(key)
            self.consumed_size += len(key)
            self._advance_event()
            yield key
        self._advance_event()

    def _build_value(self, depth: int) -> Any:
        event, initial_size = self._event, self.consumed_size
        if type(event) is yaml.AliasEvent:
            return self._resolve_alias(str(event.anchor))
        if event.tag and event.tag.removeprefix(_STANDARD_TAG_PREFIX) not in ("str", "seq", "map"):
            tag = format_repr(event.tag.replace(_STANDARD_TAG_PREFIX, "!!"))
            raise self._make_error(f"the tag {tag} is not supported. Remove it, or quote it.")
        if depth > _MAX_DEPTH:
            raise self._make_error(f"nested deeper than the limit of {MAX_NESTING_DEPTH} levels.")
        self.consumed_size += _VALUE_OVERHEAD_BYTES
        value: Any
        if type(event) is yaml.ScalarEvent:
            value = event.value if event.style or event.tag else _parse_plain_scalar(event.value)
            self.consumed_size += len(event.value)
            self._advance_event()
        elif type(event) is yaml.SequenceStartEvent:
            value = [self._build_value(depth + 1) for _ in self.iter_items()]
        else:
            value = self._build_mapping(depth)
        if event.anchor:
            self._sized_values_by_anchor[event.anchor] = value, self.consumed_size - initial_size
        return value

    def _build_mapping(self, depth: int) -> dict[str, Any]:
        """Build the mapping at the cursor. A merge key (`<<`) never overrides an explicit key."""
        mapping: dict[str, Any] = {}
        for key in self.iter_keys():
            value = self._build_value(depth + 1)
            merge_sources = (value if isinstance(value, list) else [value]) if key == "<<" else []
            if merge_sources and all(isinstance(source, dict) for source in merge_sources):
                for source in merge_sources:
                    mapping |= {name: source[name] for name in source if name not in mapping}
            else:
                mapping[key] = value
        return mapping

    def _resolve_alias(self, anchor: str) -> Any:
        if anchor not in self._sized_values_by_anchor:
            raise self._make_error(f"*{anchor} has no earlier &{anchor}. If it is text, quote it.")
        value, size = self._sized_values_by_anchor[anchor]
        self.consumed_size += size
        self._alias_expansion_size += size
        if self._alias_expansion_size > MAX_YAML_BYTES + MAX_ALIAS_RATIO * self._reader.char_count:
            message = f"alias expansion exceeds the limit of {MAX_ALIAS_RATIO} times the file size."
            raise self._make_error(message)
        self._advance_event()
        return value

    def _advance_event(self) -> None:
        try:
            self._event = self._read_event()
        except yaml.MarkedYAMLError as error:
            raise _make_syntax_error(error, self._reader.has_no_break_space) from None
        except yaml.YAMLError:
            message = "contains a control character, or is not UTF-8. Remove it, or save as UTF-8."
            raise InvalidSuiteError(message) from None

    def _make_error(self, message: str) -> InvalidSuiteError:
        return make_line_error(self.line_number, message)


class _SizeLimitedReader:
    """A text stream that raises once MAX_YAML_BYTES characters are read since `reset_limit`."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self.char_count = self._value_start_offset = 0
        self.has_no_break_space = False

    def reset_limit(self) -> None:
        self._value_start_offset = self.char_count

    def read(self, size: int = -1, /) -> str:
        text = self._stream.read(size)
        self.char_count += len(text)
        self.has_no_break_space |= "\xa0" in text
        if self.char_count - self._value_start_offset > MAX_YAML_BYTES:
            raise InvalidSuiteError(_SIZE_LIMIT_MESSAGE)
        return text


def _parse_plain_scalar(text: str) -> Any:
    if text in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text]
    if not (match := _NUMBER_PATTERN.fullmatch(text)):
        return text
    if match["integer"]:
        return int(text)
    # A digest such as 12e45678 matches the pattern but overflows, and so remains a string.
    return value if math.isfinite(value := float(text)) else text


def _make_syntax_error(error: yaml.MarkedYAMLError, has_no_break_space: bool) -> InvalidSuiteError:
    """Translate libyaml's `error`, adding a fix for its most likely cause."""
    problem, mark, context_mark = error.problem or "", error.problem_mark, error.context_mark
    if "nesting depth" in problem:
        fix = f"Reduce the nesting to the limit of {MAX_NESTING_DEPTH} levels."
    elif "Unicode character escape" in problem:
        fix = "Write an emoji as itself, not as a pair of \\u escapes."
    elif "escape" in problem or "hexdecimal" in problem:  # libyaml's spelling
        fix = "Use single quotes around text that contains a backslash."
    elif "tab" in problem or "cannot start any token" in problem:
        fix = "Indent with spaces, not tabs, and quote text that starts with @, % or `."
    elif has_no_break_space:
        fix = "The file contains no-break spaces, which YAML reads as text. Use ordinary spaces."
    else:
        fix = 'Check the indentation, brackets and quotes, and quote text that contains ": ".'
    context = f" {error.context} from line {context_mark.line + 1}" if context_mark else ""
    message = f"is not valid YAML: {problem}{context}. {fix}"
    return make_line_error(mark.line + 1, message) if mark else InvalidSuiteError(message)
