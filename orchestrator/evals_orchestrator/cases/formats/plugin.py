"""The reader of a format that an installed package registers."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from evals_core.conversion import to_json_data
from evals_core.errors import InputError, InvalidSuiteError
from evals_core.serialization import decode_json, encode_json
from evals_core.text import describe_error
from evals_orchestrator.cases.rows import RowBatch, SizedRow, iter_row_batches
from evals_workers.redaction import redact_secrets

_ROW_LOCATION_TEMPLATE = "row[{}]"


def read_with_plugin(path: Path, module_name: str, function_name: str) -> Iterator[RowBatch]:
    """Yield batches of the rows that the plugin's function yields for `path`."""
    return iter_row_batches(_iter_rows(path, module_name, function_name), _ROW_LOCATION_TEMPLATE)


def _iter_rows(path: Path, module_name: str, function_name: str) -> Iterator[SizedRow]:
    row_number = 1
    try:
        for row in getattr(import_module(module_name), function_name)(path):
            encoded_row = encode_json(to_json_data(row))  # a copy, since the plugin may reuse `row`
            yield decode_json(encoded_row), row_number, len(encoded_row)
            row_number += 1
    except InputError as error:
        raise error.add_location(_ROW_LOCATION_TEMPLATE.format(row_number)) from None
    except Exception as error:
        message = f"{module_name}:{function_name} raised {describe_error(error, redact_secrets)}"
        raise InvalidSuiteError(message, path=_ROW_LOCATION_TEMPLATE.format(row_number)) from error
