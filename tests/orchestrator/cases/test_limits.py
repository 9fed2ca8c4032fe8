"""Input that exceeds a limit raises an error that names the limit, within 400 MB of memory."""

import gzip
import subprocess
import sys
from pathlib import Path

from evals_core.limits import MAX_CASE_BYTES, MIB

MEMORY_LIMITED_SCRIPT = """
import resource, sys
from evals_core.cases import encode_case_chunks
from evals_core.errors import InvalidSuiteError
from evals_orchestrator.cases import read_cases

resource.setrlimit(resource.RLIMIT_DATA, (400_000_000, 400_000_000))
for name in sys.argv[1:]:
    try:
        chunks = encode_case_chunks(read_cases(name).iter_columns())
        print(sum(chunk.case_count for chunk in chunks))
    except InvalidSuiteError as error:
        print(error)
"""
CASE_PREFIXES = {
    "jsonl": '{"input": "',
    "json": '[{"input": "',
    "csv": 'input\n"',
    "yaml": '- input: "',
}


def get_errors_in_subprocess(paths):
    """Return the error for each file in `paths`, from a process with a memory limit."""
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *paths]
    errors = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [error.partition(":")[0] for error in errors] == paths
    return errors


def test_gzip_bombs_exceed_compression_ratio_limit(write_file):
    fillers = {"jsonl": b'{"input": 1}\n', "json": b" ", "csv": b"\n", "yaml": b"- input: 1\n"}
    paths = [f"a.{format}.gz" for format in fillers]
    for path, filler in zip(paths, fillers.values(), strict=True):
        Path(path).write_bytes(gzip.compress(filler * (8 * MIB // len(filler))) * 256)
    for error in get_errors_in_subprocess(paths):
        assert "limit of 250 times its size" in error


def test_unterminated_case_exceeds_size_limit(write_file):
    paths = [
        write_file(f"a.{format}", prefix + "a" * 2 * MAX_CASE_BYTES)
        for format, prefix in CASE_PREFIXES.items()
    ]
    for error in get_errors_in_subprocess(paths):
        assert "limit of 16 MiB" in error


def test_alias_bombs_and_deep_nesting_exceed_limits(write_file):
    nested_aliases = "".join(f"  - &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(30))
    nested_merges = "".join(
        f"  - &a{level + 1} {{<<: [*a{level}, *a{level}]}}\n" for level in range(99)
    )
    bomb_paths = [
        write_file("lists.yaml", "- input:\n  - &a0 lol\n" + nested_aliases),
        write_file("merges.yaml", "- input:\n  - &a0 {a: 1}\n" + nested_merges),
    ]
    deep_paths = [
        write_file(f"{depth}.{format}", template % ("[" * depth + "]" * depth))
        for depth in (65, 100_000)
        for format, template in (
            ("jsonl", '{"input": %s}'),
            ("json", '[{"input": %s}]'),
            ("yaml", "- input: %s"),
        )
    ]
    errors = get_errors_in_subprocess(bomb_paths + deep_paths)
    assert all("alias expansion exceeds the limit" in error for error in errors[:2])
    for error in errors[2:]:
        assert "limit of 64 levels" in error


def test_parquet_bomb_exceeds_compression_ratio_limit(write_parquet, get_input_error):
    path = write_parquet([{"input": "a" * 40 * MIB}], compression="zstd")
    assert "limit of 250 times its size" in get_input_error(path)


def test_reading_stops_at_case_count_limit(write_file, get_input_error, monkeypatch):
    monkeypatch.setattr("evals_core.cases.MAX_CASES", 2)
    path = write_file("a.jsonl", '{"input": 1}\n' * 5000 + "not JSON, and never reached")
    assert get_input_error(path).startswith("a.jsonl: line[3]: exceeds the limit of 2 cases")
