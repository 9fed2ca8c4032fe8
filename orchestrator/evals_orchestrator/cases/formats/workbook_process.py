"""The process that parses a workbook: `python workbook_process.py PATH MAX_MEMORY_BYTES`.

calamine loads a sheet as a dense grid, and aborts its process if that does not fit in memory. A
file of a few kilobytes can describe such a grid, so it is parsed here, under a memory limit.

Each message is one line of JSON. The process reads `{"sheet": name or null, "sample_rows": N}`, and
writes either `{"error": text}`, or `{"names": [...], "samples": {name: records}}` for the named
sheet or else all visible ones. It then reads a sheet's name, and writes each of its records.
"""

import json
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time
from itertools import islice
from typing import Any

import python_calamine as calamine

_MAX_EXACT_INTEGER = 2**53


def main(path: str, max_memory_bytes: int) -> None:
    with suppress(ValueError):  # the inherited limit is already lower
        resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request = json.loads(input())
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            workbook = calamine.CalamineWorkbook.from_filelike(file)
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False)
            for name in _select_sheet_names(workbook, request["sheet"])
        }
    except calamine.CalamineError as error:
        print(json.dumps({"error": str(error)}))
        return
    samples = {
        name: list(islice(_iter_records(sheet), request["sample_rows"]))
        for name, sheet in sheets.items()
    }
    print(json.dumps({"names": workbook.sheet_names, "samples": samples}), flush=True)
    records = _iter_records(sheets[json.loads(input())])
    sys.stdout.writelines(f"{json.dumps(record)}\n" for record in records)


def _select_sheet_names(workbook: calamine.CalamineWorkbook, name: str | None) -> list[str]:
    return [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == calamine.SheetTypeEnum.WorkSheet
        and (
            sheet.visible == calamine.SheetVisibleEnum.Visible
            if name is None
            else sheet.name.casefold() == name.casefold()
        )
    ]


def _iter_records(sheet: calamine.CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    """Yield the 1-based number and the cells of each non-empty row."""
    if not sheet.end:
        return
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for row_number, values in enumerate(rows, 1):
        cells = [value if type(value) is str else _format_cell(value) for value in values]
        if any(map(str.strip, cells)):
            yield row_number, cells


def _format_cell(value: Any) -> str:
    """Return `value` as a spreadsheet program saves it in CSV, but with ISO dates and times."""
    match value:
        case bool():
            return str(value).upper()
        case float() if value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER:
            return str(int(value))
        case float():
            return f"{value:.15g}"  # the precision of a spreadsheet, so 0.1 + 0.2 is 0.3
        case datetime():
            return value.isoformat(" ")
        case date() | time():
            return value.isoformat()
        case calamine.CellError():
            return value.value
    return str(value)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
