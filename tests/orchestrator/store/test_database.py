import os
from contextlib import suppress

import pytest

from evals_orchestrator.store.database import Database
from evals_orchestrator.store.migrations import DatabaseFormat

FORMAT = DatabaseFormat(name="test file", application_id=1, schema="CREATE TABLE items (name)")


@pytest.mark.parametrize("name", ["a b", "a?mode=ro", "a#b", "a%41", "é", os.fsdecode(b"\xff")])
def test_path_with_uri_syntax_is_used_literally(tmp_path, name):
    path = tmp_path / name
    with Database(path, FORMAT, create=True) as database:
        assert database.fetch_value("SELECT count(*) FROM items") == 0
    assert list(tmp_path.iterdir()) == [path]


def test_savepoint_undoes_only_its_block_and_commits_nothing(tmp_path):
    format = DatabaseFormat("list", 7, "CREATE TABLE items (value)")
    with Database(tmp_path / "list.sqlite", format, create=True) as database:
        with database.savepoint():
            database.insert_row("items", [1])
        with suppress(ValueError), database.savepoint():
            database.insert_row("items", [2])
            raise ValueError
        assert database.fetch_all("SELECT * FROM items") == [(1,)]
        database.rollback()
        assert database.fetch_all("SELECT * FROM items") == []
