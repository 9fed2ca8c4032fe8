"""The reader of Excel and OpenDocument workbooks. Cells become text, as in a CSV file."""

import json
import signal
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import IO, Any, cast

from evals_core.errors import InvalidSuiteError, format_suggestion
from evals_core.limits import MIB
from evals_core.serialization import decode_json
from evals_core.text import format_repr
from evals_orchestrator.cases.formats.tables import (
    HEADER_SEARCH_LINES,
    Record,
    TableReader,
    find_header,
)
from evals_orchestrator.cases.rows import FieldProjection, RowBatch
from evals_orchestrator.cases.spec import FileSpec
from evals_orchestrator.files import compression

_PARSER_SCRIPT = Path(__file__).with_name("workbook_process.py")
_INTERPRETER_MEMORY_BYTES = 256 * MIB
_EXPANSION_FIX = "delete any cells far outside the table, or save the sheet as CSV"


def read_workbook(path: Path, spec: FileSpec, projection: FieldProjection) -> Iterator[RowBatch]:
    file_bytes = path.stat().st_size
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # .xls is not an archive
        member_bytes = sum(member.file_size for member in archive.infolist())
        compression.check_compression_ratio(file_bytes, member_bytes, _EXPANSION_FIX)
    max_memory_bytes = _INTERPRETER_MEMORY_BYTES + compression.compute_expansion_limit(file_bytes)
    command = [sys.executable, "-P", str(_PARSER_SCRIPT), str(path), str(max_memory_bytes)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, bufsize=MIB, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        try:
            yield from _read_sheet(_ParserConnection(process), spec, projection)
        finally:
            process.kill()


class _ParserConnection:
    """The messages to and from a process that runs `workbook_process`."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def send_request(self, request: object) -> Iterator[Any]:
        """Send `request`, and yield every later message. Raise if the process fails."""
        stdin, stdout = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        stdin.write(f"{json.dumps(request)}\n".encode())
        stdin.flush()
        yield from (decode_json(line) for line in stdout if line.endswith(b"\n"))
        if exit_code := self._process.wait():
            error_text = cast(IO[bytes], self._process.stderr).read().decode(errors="replace")
            if exit_code == -signal.SIGABRT or "MemoryError" in error_text:
                raise compression.make_expansion_error(_EXPANSION_FIX)
            raise _make_parse_error(error_text.strip().rpartition("\n")[2])


def _read_sheet(
    parser: _ParserConnection, spec: FileSpec, projection: FieldProjection
) -> Iterator[RowBatch]:
    first_line = spec.header_line or 1
    request = {"sheet": spec.sheet, "sample_rows": first_line + HEADER_SEARCH_LINES}
    reply = next(parser.send_request(request))
    if "error" in reply:
        raise _make_parse_error(reply["error"])
    if spec.sheet and not reply["samples"]:
        suggestion = format_suggestion(spec.sheet, reply["names"])
        raise InvalidSuiteError(f"has no sheet {format_repr(spec.sheet)}. {suggestion}")
    headers_by_sheet = {
        name: find_header(records, spec, projection)
        for name, sample in reply["samples"].items()
        if (records := list(_skip_records_before(sample, first_line)))
    }
    if headers_by_sheet:
        sheet = _select_sheet({name: counts[0] for name, (counts, _) in headers_by_sheet.items()})
        rows = _skip_records_before(parser.send_request(sheet), headers_by_sheet[sheet][1])
        yield from TableReader(spec, projection, f"{sheet}.row[{{}}]").iter_batches(rows)


def _skip_records_before(records: Iterator[Record], line_number: int) -> Iterator[Record]:
    return dropwhile(lambda record: record[0] < line_number, records)


def _select_sheet(match_counts: dict[str, int]) -> str:
    """Return the one sheet whose header matches the most required paths."""
    names = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    if len(names) > 1:
        choices = ", ".join(map(format_repr, names[:10]))
        raise InvalidSuiteError(f"has several sheets: {choices}. Set `sheet` to one of them.")
    return names[0]


def _make_parse_error(cause: str) -> InvalidSuiteError:
    fix = "Save it again without a password or stray distant cells, or save the sheet as CSV."
    return InvalidSuiteError(f"cannot be read as a workbook ({cause}). {fix}")
