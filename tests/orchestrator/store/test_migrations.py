"""Format upgrades, on a small format whose versions are defined here."""

import os
import shutil
import sqlite3
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from evals_core import Case, Suite, scorer
from evals_orchestrator import Store, resume, run
from evals_orchestrator.runs.verification import check_integrity
from evals_orchestrator.store import run_file
from evals_orchestrator.store.database import Database, StoreFailureError, UnreadableStoreError
from evals_orchestrator.store.migrations import DatabaseFormat, apply_migrations

UNPRIVILEGED_USER_ID = 65534


def add_currency(connection):
    connection.executescript("ALTER TABLE prices ADD currency; UPDATE prices SET currency = 'EUR'")


def convert_to_cents(connection):
    connection.execute("UPDATE prices SET amount = amount * 100")


VERSION_1 = DatabaseFormat("price list", 7, "CREATE TABLE prices (amount)")
VERSION_2 = DatabaseFormat(
    "price list", 7, "CREATE TABLE prices (amount, currency)", [add_currency]
)
VERSION_3 = replace(VERSION_2, migrations=[add_currency, convert_to_cents])


def create_version_1_file(directory):
    with Database(directory / "prices.sqlite", VERSION_1, create=True) as database:
        database.insert_row("prices", [2])
        database.commit()
    return database.path


def read_prices(database):
    return database.fetch_all("SELECT * FROM prices")


def read_file_version(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def upgrade_file(path, format):
    with Database(path, format) as database, database.enable_writes():
        return read_prices(database)


@contextmanager
def drop_root_privileges():
    """Make file permissions apply inside the block, since they do not restrict root."""
    user_id = os.geteuid()
    os.seteuid(user_id or UNPRIVILEGED_USER_ID)
    try:
        yield
    finally:
        os.seteuid(user_id)


@pytest.fixture
def path(tmp_path):
    return create_version_1_file(tmp_path)


def test_new_file_has_current_version_and_runs_no_migration(tmp_path):
    with Database(tmp_path / "new.sqlite", VERSION_3, create=True) as database:
        assert read_prices(database) == []
    assert read_file_version(database.path) == 3


def test_reader_gets_upgraded_rows_and_leaves_file_unchanged(path):
    original_bytes = path.read_bytes()
    with Database(path, VERSION_3) as database:
        assert read_prices(database) == [(200, "EUR")]
        with pytest.raises(StoreFailureError, match="readonly"):
            database.insert_row("prices", [1, "USD"])
    assert path.read_bytes() == original_bytes
    assert list(path.parent.glob("prices*")) == [path]


def test_reader_opens_old_file_in_read_only_directory():
    with tempfile.TemporaryDirectory() as directory:
        path = create_version_1_file(Path(directory))
        original_bytes = path.read_bytes()
        path.chmod(0o444)
        path.parent.chmod(0o555)
        with drop_root_privileges(), Database(path, VERSION_3) as database:
            assert read_prices(database) == [(200, "EUR")]
            with pytest.raises(StoreFailureError, match="permissions"), database.enable_writes():
                pass
        assert path.read_bytes() == original_bytes


def test_upgrade_keeps_rows_in_write_ahead_log_of_killed_writer(path, tmp_path):
    with Database(path, VERSION_1) as database, database.enable_writes():
        database.insert_row("prices", [3])
        database.commit()
        for suffix in "", "-wal":  # The files that a killed writer leaves.
            shutil.copy(f"{path}{suffix}", tmp_path / f"killed.sqlite{suffix}")
    killed_path, expected_rows = tmp_path / "killed.sqlite", [(200, "EUR"), (300, "EUR")]
    with Database(killed_path, VERSION_3) as database:
        assert read_prices(database) == expected_rows
        assert upgrade_file(killed_path, VERSION_3) == expected_rows
    assert read_file_version(killed_path) == 3


def test_writer_upgrades_file_in_place(path):
    with Database(path, VERSION_3) as database, database.enable_writes():
        database.insert_row("prices", [5, "USD"])
        database.commit()
        database.insert_row("prices", [6, "uncommitted"])
    assert read_file_version(path) == 3
    assert upgrade_file(path, VERSION_3) == [(200, "EUR"), (5, "USD")]


def test_upgrade_starts_at_file_version(path):
    assert upgrade_file(path, VERSION_2) == [(2, "EUR")]
    assert upgrade_file(path, VERSION_3) == [(200, "EUR")]


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (KeyError("amount"), UnreadableStoreError),
        (sqlite3.OperationalError("database or disk is full"), StoreFailureError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_failed_step_leaves_file_unchanged(path, error, expected_type):
    pending_errors = []

    def raise_pending_error(connection):
        connection.commit()
        if pending_errors:
            raise pending_errors[0]

    format = replace(VERSION_3, migrations=[*VERSION_3.migrations, raise_pending_error])
    original_bytes = path.read_bytes()
    with Database(path, format) as database:
        pending_errors.append(error)
        with pytest.raises(expected_type), database.enable_writes():
            pass
    with pytest.raises(expected_type):
        Database(path, format)
    assert path.read_bytes() == original_bytes
    assert upgrade_file(path, VERSION_3) == [(200, "EUR")]


def test_concurrent_openers_read_upgraded_rows(path):
    barrier, writer_lock = threading.Barrier(8), threading.Lock()

    def open_and_read(is_writer):
        barrier.wait()
        with Database(path, VERSION_3) as database:
            if not is_writer:
                return read_prices(database)
            with writer_lock, database.enable_writes():
                return read_prices(database)

    with ThreadPoolExecutor(barrier.parties) as executor:
        results = list(executor.map(open_and_read, [True, False] * 4))
    assert results == [[(200, "EUR")]] * barrier.parties
    assert read_file_version(path) == 3


def test_concurrent_upgrades_apply_each_step_once(path):
    barrier = threading.Barrier(4)

    def upgrade_and_read(_):
        with closing(sqlite3.connect(path, timeout=30)) as connection:
            barrier.wait()
            apply_migrations(connection, VERSION_3)
            return connection.execute("SELECT * FROM prices").fetchall()

    with ThreadPoolExecutor(barrier.parties) as executor:
        results = list(executor.map(upgrade_and_read, range(barrier.parties)))
    assert results == [[(200, "EUR")]] * barrier.parties


def test_newer_version_is_rejected_on_open_and_before_writing(path):
    with Database(path, VERSION_2) as database:
        upgrade_file(path, VERSION_3)
        upgraded_bytes = path.read_bytes()
        with pytest.raises(UnreadableStoreError, match="format 3"), database.enable_writes():
            pass
    with pytest.raises(UnreadableStoreError, match=r"format 3.*format 2\. Upgrade evalfleet"):
        Database(path, VERSION_2)
    assert path.read_bytes() == upgraded_bytes


@scorer
def is_short(output):
    return len(output) < 4


def test_run_digest_survives_migration(monkeypatch):
    def verify_run():
        with Store().open("old") as stored:
            result = check_integrity(stored.file, "old")
        return result.status, result.digest, read_file_version(stored.file.path)

    def add_index(connection):
        connection.execute("CREATE INDEX results_of_worker ON results (worker)")

    suite = Suite("suite", [Case("only", "input", output="yes")], [is_short])
    run(suite, run_id="old").file.close()
    _, digest, version = verify_run()
    migrations = [*run_file.RUN_FORMAT.migrations, add_index]
    monkeypatch.setattr(run_file, "RUN_FORMAT", replace(run_file.RUN_FORMAT, migrations=migrations))
    assert verify_run() == ("intact", digest, version)
    resume("old", suite).file.close()
    assert verify_run() == ("intact", digest, version + 1)
