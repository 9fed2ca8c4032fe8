import gzip
import json
from pathlib import Path

import pytest

from evals_core.cases import decode_case_chunk, encode_case_chunks
from evals_core.errors import InputError
from evals_core.serialization import ABSENT
from evals_core.validation import validate_as
from evals_orchestrator.cases import CasesSpec, open_cases


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Write text, bytes or JSON Lines rows to the working directory, gzipped if `name` is *.gz."""
    monkeypatch.chdir(tmp_path)

    def write_file(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        data = content.encode() if isinstance(content, str) else content
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(gzip.compress(data, 1) if name.lower().endswith(".gz") else data)
        return name

    return write_file


@pytest.fixture(scope="session")
def load_cases():
    """Load each case as a dict of its present fields. A variant maps to its trials' outputs."""

    def load_cases(source, recorded=None, where_options=(), **settings):
        source = {"inline": source} if isinstance(source, list) else {"file": str(source)}
        spec, cases = validate_as(CasesSpec, source | settings), []
        recorded = {"output": recorded} if isinstance(recorded, str) else recorded or {}
        columns = open_cases(spec, Path(), recorded, where_options).iter_columns()
        for chunk in map(decode_case_chunk, encode_case_chunks(columns)):
            fields = dict(chunk.values_by_field)
            for variant, trials in chunk.outputs_by_variant.items():
                rows = zip(*trials, strict=True)
                fields[variant] = [
                    [output for output in row if output is not ABSENT] for row in rows
                ]
            cases += [
                {
                    field: values[row]
                    for field, values in fields.items()
                    if values[row] is not ABSENT
                }
                for row in range(len(chunk.names))
            ]
        return cases

    return load_cases


@pytest.fixture
def get_input_error(load_cases):
    """Return the message of the InputError that `load_cases` raises."""

    def get_input_error(*args, **kwargs):
        with pytest.raises(InputError) as exc_info:
            load_cases(*args, **kwargs)
        return str(exc_info.value)

    return get_input_error


@pytest.fixture
def write_parquet(write_file):
    """Write `rows` to a.parquet, or skip the test if pyarrow is not installed."""
    pyarrow = pytest.importorskip("pyarrow", reason="the parquet extra is not installed")
    from pyarrow.parquet import write_table

    def write_parquet(rows, **options):
        write_table(pyarrow.Table.from_pylist(rows), "a.parquet", row_group_size=50, **options)
        return "a.parquet"

    return write_parquet
