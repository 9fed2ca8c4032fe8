import sqlite3
from contextlib import closing

import pytest

from evals_core import Case, Suite, scorer, target
from evals_orchestrator import run
from evals_orchestrator.runs.verification import check_integrity
from evals_orchestrator.store.run_file import DIGESTED_TABLES, RunFile, compute_row_digest


@target
def shout(input):
    if input == "bad":
        raise ValueError("no")
    return input.upper()


@scorer
def short(output):
    return len(output) < 4


@pytest.fixture
def path():
    """The file of a run with one scored case and one failed case."""
    cases = [Case("only", "hello"), Case("broken", "bad")]
    with run(Suite("s", cases, [short], target=shout), run_id="r") as stored:
        return stored.file.path


def execute_sql(path, sql, *parameters):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(sql, parameters)


def build_replace_sql(table, column, old, new):
    return f"UPDATE {table} SET {column} = CAST(replace({column}, '{old}', '{new}') AS BLOB)"


def verify_file(path, expected_digest=None):
    with RunFile(path) as file:
        return check_integrity(file, path.stem, expected_digest)


@pytest.mark.parametrize(
    ("sql", "expected_message"),
    [
        (
            build_replace_sql("columns", "data", "hello", "hi"),
            "snapshot: input of case 'only' or 'broken'",
        ),
        (build_replace_sql("outputs", "data", "HELLO", "HI"), "outputs: case 'only'"),
        (build_replace_sql("results", "outcomes", "0.0", "1.0"), f"{short.label} for case 'only'"),
        ("UPDATE results SET worker = 'other'", f"{short.label} for case 'only'"),
        ("UPDATE results SET positions = 'nonsense'", "row 1 of the table results"),
        ("UPDATE results SET digest = NULL", "observations"),
        ("UPDATE blocks SET worker = 'other'", "executions: case 'only'"),
        (build_replace_sql("failures", "failure", "no", "yes"), "failed cases: case 'broken'"),
        (build_replace_sql("header", "data", "linux", "other"), "settings and provenance"),
        ("UPDATE header SET data = '{'", "settings and provenance"),
        ("DELETE FROM failures", "failed cases: rows were added, removed or replaced"),
        ("INSERT INTO results SELECT * FROM results", "observations: rows were added"),
        ("DROP TABLE results", "cannot be read"),
        ("DELETE FROM notes", "state cannot be read"),
        (
            build_replace_sql("notes", "data", '"verdict":"inconclusive"', '"verdict":"passed"'),
            "verdict",
        ),
        (build_replace_sql("notes", "data", '"exit_code":5', '"exit_code":0'), "stored report"),
    ],
)
def test_alteration_is_detected_and_located(path, sql, expected_message):
    execute_sql(path, sql)
    result = verify_file(path)
    assert result.status == "altered"
    assert expected_message in result.alteration_messages[0]


def test_digested_tables_are_all_tables_except_notes(path):
    with RunFile(path) as file:
        rows = file.database.fetch_all("SELECT name FROM sqlite_master WHERE type='table'")
    assert {name for (name,) in rows} == {*DIGESTED_TABLES, "notes"}


def test_recomputed_digests_are_detected_only_by_recorded_digest(path):
    recorded_digest = verify_file(path).digest
    with RunFile(path) as file:
        ((_, (outputs_id, data), _),) = file.scan_table("outputs")
        forged_data = data.replace(b"HELLO", b"HOWDY")
        row_digest = compute_row_digest([outputs_id, forged_data])
        file.database.execute("UPDATE outputs SET data = ?, digest = ?", forged_data, row_digest)
        state = file.get_metadata("state") | {"seal": file.compute_table_digests()}
        file.set_metadata("state", state)
        file.commit()
    assert verify_file(path).status == "intact"
    messages = verify_file(path, recorded_digest).alteration_messages
    assert messages == ["the run's digest is not the one expected"]


def test_renamed_file_is_reported_as_altered(path):
    result = verify_file(path.rename(path.with_stem("other")))
    assert "contains 'r'" in result.alteration_messages[0]


def test_verify_command_lists_producers_and_sets_exit_code(cli, path):
    original_bytes = path.read_bytes()
    report = cli("verify", "r", "--json").json
    producers = report["producers"]
    counts = [(producer["kind"], producer["name"], producer["results"]) for producer in producers]
    assert counts == [("target", "shout", 1), ("scorer", "short", 1)]
    (result,) = cli("verify", "r", "--each", "--digest", report["digest"]).json_lines
    assert (result["case"], result["scorerSource"]) == ("only", producers[1]["fingerprint"])
    assert path.read_bytes() == original_bytes
    execute_sql(
        path, build_replace_sql("notes", "data", '"status":"finished"', '"status":"running"')
    )
    assert cli("verify", "r", exit_code=5).stdout.startswith("UNSEALED")
    execute_sql(path, "UPDATE header SET data = '{'")
    assert cli("verify", "r", exit_code=1).stdout.startswith("ALTERED")
