"""A streaming cursor over JSON text of any size.

The standard library parses each value. Streaming parsers built on yajl would be simpler to call,
but they reject NaN and big integers, and alter lone surrogates.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from evals_core.errors import InvalidSuiteError
from evals_core.limits import MAX_CASE_BYTES, MAX_NESTING_DEPTH, TARGET_CHUNK_BYTES
from evals_orchestrator.files.text_io import make_case_size_error, make_line_error

_decode_json_value = json.JSONDecoder().raw_decode
_find_next_token = re.compile(r"[^ \t\r\n]").search
# Within this distance of the buffer's end, a number, keyword or escape may be truncated.
_BUFFER_MARGIN_CHARS = 16


def describe_json_error(error: Exception) -> str:
    """Describe a JSON parsing error as a clause, quoting the text at the error's position."""
    if isinstance(error, RecursionError):
        return f"nested deeper than the limit of {MAX_NESTING_DEPTH} levels"
    if not isinstance(error, json.JSONDecodeError):
        return str(error).partition(";")[0]
    excerpt = error.doc[error.pos : error.pos + 30].partition("\n")[0].rstrip()
    return f"{error.msg.removesuffix(' at')} at {repr(excerpt) if excerpt else 'the end'}"


class JsonCursor:
    """Traverses consecutive JSON documents, building only the values that the caller reads."""

    has_anchor = False  # JSON has no equivalent of YAML's anchors

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._buffer = ""
        self._position = self._discarded_char_count = self._line_count_position = 0
        self._line_number = 1

    @property
    def line_number(self) -> int:
        """The 1-based line of the next token."""
        self._peek_token()
        return self._compute_line_number(self._position)

    @property
    def consumed_size(self) -> int:
        """The number of characters before the cursor."""
        return self._discarded_char_count + self._position

    def has_next_document(self) -> bool:
        return bool(self._peek_token())

    def is_list_start(self) -> bool:
        return self._peek_token() == "["

    def is_mapping_start(self) -> bool:
        return self._peek_token() == "{"

    def read_value(self) -> Any:
        """Return the value at the cursor, and advance past it."""
        self._peek_token()
        while True:
            try:
                value, end = _decode_json_value(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_unterminated = error.msg.startswith("Unterminated string")
                may_be_truncated = is_unterminated or self._is_near_buffer_end(error.pos)
                if not (may_be_truncated and self._fill_buffer()):
                    raise self._make_syntax_error(error) from None
            except (ValueError, RecursionError) as error:
                raise self._make_syntax_error(error) from None
            else:
                if not (self._is_near_buffer_end(end) and self._fill_buffer()):
                    self._position = end
                    return value

    def iter_items(self) -> Iterator[None]:
        """Yield at each item of the list at the cursor. The caller must consume the item."""
        return self._iter_members("]")

    def iter_keys(self) -> Iterator[str]:
        """Yield each key of the object at the cursor. The caller must consume its value."""
        for _ in self._iter_members("}"):
            if self._peek_token() != '"':
                raise self._make_token_error("a key in double quotes")
            key = self.read_value()
            self._consume_token(":")
            yield key

    def _iter_members(self, closing_token: str) -> Iterator[None]:
        self._position += 1
        if self._peek_token() == closing_token:
            self._position += 1
            return
        yield
        while self._consume_token("," + closing_token) == ",":
            yield

    def _consume_token(self, allowed_tokens: str) -> str:
        token = self._peek_token()
        if not token or token not in allowed_tokens:
            raise self._make_token_error(" or ".join(map(repr, allowed_tokens)))
        self._position += 1
        return token

    def _peek_token(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the stream."""
        while not (match := _find_next_token(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._fill_buffer():
                return ""
        self._position = match.start()
        return match[0]

    def _is_near_buffer_end(self, position: int) -> bool:
        return len(self._buffer) - position < _BUFFER_MARGIN_CHARS

    def _fill_buffer(self) -> bool:
        """Discard the consumed text and at least double the unread text. Return False at EOF."""
        unread_char_count = len(self._buffer) - self._position
        if unread_char_count > MAX_CASE_BYTES:
            raise make_case_size_error(self.line_number)
        if text := self._stream.read(max(TARGET_CHUNK_BYTES, unread_char_count)):
            self._compute_line_number(self._position)
            self._discarded_char_count += self._position
            self._buffer = self._buffer[self._position :] + text
            self._position = self._line_count_position = 0
        return bool(text)

    def _compute_line_number(self, position: int) -> int:
        """Return the line of `position`, counting only the newlines since the previous call."""
        self._line_number += self._buffer.count("\n", self._line_count_position, position)
        self._line_count_position = position
        return self._line_number

    def _make_token_error(self, expected: str) -> InvalidSuiteError:
        error = json.JSONDecodeError(f"Expecting {expected}", self._buffer, self._position)
        return self._make_syntax_error(error)

    def _make_syntax_error(self, error: Exception) -> InvalidSuiteError:
        line_number = self._compute_line_number(getattr(error, "pos", self._position))
        message = f"is not valid JSON: {describe_json_error(error)}."
        return make_line_error(line_number, f"{message} Correct it, or export the file again.")
