"""The tables of a run file for the model calls that wait for a batch API, and for their jobs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evals_core.serialization import decode_json, encode_json
from evals_core.usage import CostQuote
from evals_orchestrator.store.run_file import RunFile
from evals_workers.models.batch_api.messages import (
    CollectedCall,
    Deferral,
    JournalEntry,
    StoredResponse,
)

# `queue` is set while a call waits. Its `batch` is then the batch's number, or 0 until it has one.
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS deferred_calls (
        id INTEGER PRIMARY KEY, source, item, row, key, queue, batch, bytes, quote, entry, body,
        UNIQUE (source, item, row, key)
    )""",
    """CREATE INDEX IF NOT EXISTS waiting_calls ON deferred_calls (batch, queue)
        WHERE batch IS NOT NULL""",
    """CREATE TABLE IF NOT EXISTS deferred_jobs (
        source, item, row, bytes, is_ready, PRIMARY KEY (source, item, row)
    ) WITHOUT ROWID""",
    "CREATE INDEX IF NOT EXISTS ready_jobs ON deferred_jobs (source, item, row) WHERE is_ready",
)
_IS_JOB = "source = ? AND item = ? AND row = ?"
_IS_IN_ROWS = "source = ? AND item = ? AND row IN (SELECT value FROM json_each(?))"
_UPDATE_READINESS = """UPDATE deferred_jobs AS job SET is_ready = NOT EXISTS (
    SELECT 1 FROM deferred_calls WHERE source = job.source AND item = job.item AND row = job.row
    AND +batch IS NOT NULL
)"""


class JobKey(NamedTuple):
    """A job: the index of its source in the run, its work item's `source_id`, and its row."""

    source_index: int
    item_id: int
    row: int


class PendingCall(NamedTuple):
    id: int
    byte_count: int
    quote: CostQuote


class DeferredCallStore:
    """The journal of each job that has deferred a call, until the job has a result.

    A call is pending in a queue, in a batch, or not waiting. A job is ready when none of its calls
    waits. Only a run that uses a batch API has the tables, and `verify` does not cover them.
    """

    def __init__(self, file: RunFile) -> None:
        self._database = file.database
        for statement in _SCHEMA:
            self._database.execute(statement)
        # A new attempt sends every job that has no result, and those that still wait return.
        self._database.execute("DELETE FROM deferred_jobs")

    def add_deferral(
        self, job: JobKey, byte_count: int, deferral: Deferral, queue_names: Sequence[str]
    ) -> None:
        """Make `job` wait. Each of the calls of `deferral` joins the queue at its index."""
        execute = self._database.execute
        insert = "INSERT INTO deferred_calls VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        for key, entry in deferral.completed.items():
            sql = f"{insert} ON CONFLICT DO UPDATE SET entry = excluded.entry"
            execute(sql, *job, key, None, None, 0, None, encode_json(entry), None)
        for (key, call), queue_name in zip(deferral.calls.items(), queue_names, strict=True):
            columns = "queue, batch, bytes, quote, body"
            sql = f"{insert} ON CONFLICT DO UPDATE SET ({columns}) = (?5, ?6, ?7, ?8, ?10)"
            body, quote = call.body.encode(), encode_json(call.quote)
            execute(sql, *job, key, queue_name, 0, len(body), quote, None, body)
        execute("REPLACE INTO deferred_jobs VALUES (?, ?, ?, ?, 0)", *job, byte_count)
        if not deferral.calls:
            execute(f"{_UPDATE_READINESS} WHERE {_IS_JOB}", *job)

    def iter_entries(
        self, source_index: int, item_id: int, rows: Sequence[int]
    ) -> Iterator[tuple[int, str, bytes | None]]:
        """Yield the row, the key and the encoded `JournalEntry`, or None for a call that waits."""
        sql = f"""SELECT row, key, iif(batch IS NULL, coalesce(entry, CAST('{{}}' AS BLOB)), NULL)
            FROM deferred_calls WHERE {_IS_IN_ROWS} ORDER BY row"""
        return self._database.iter_rows(sql, source_index, item_id, str(list(rows)))

    def delete_journals(self, source_index: int, item_id: int, rows: Sequence[int]) -> None:
        sql = f"DELETE FROM deferred_calls WHERE {_IS_IN_ROWS} AND batch IS NULL"
        self._database.execute(sql, source_index, item_id, str(list(rows)))

    def pop_ready_jobs(self, source_index: int, max_count: int) -> list[tuple[int, int, int]]:
        """Remove up to `max_count` ready jobs, and return the item id, row and size of each."""
        sql = """SELECT item, row, bytes FROM deferred_jobs INDEXED BY ready_jobs
            WHERE source = ? AND is_ready ORDER BY item, row LIMIT ?"""
        jobs = self._database.fetch_all(sql, source_index, max_count)
        keys = ((source_index, item_id, row) for item_id, row, _ in jobs)
        self._database.execute_many(f"DELETE FROM deferred_jobs WHERE {_IS_JOB}", keys)
        return jobs

    def has_jobs(self) -> bool:
        return bool(self._database.fetch_value("SELECT 1 FROM deferred_jobs LIMIT 1"))

    def list_queue_names(self) -> list[str]:
        sql = "SELECT DISTINCT queue FROM deferred_calls WHERE batch = 0"
        return [name for (name,) in self._database.fetch_all(sql)]

    def count_pending_calls(self, queue_name: str) -> tuple[int, int]:
        """Return the number of calls in a queue, and the bytes of their requests."""
        sql = "SELECT count(*), total(bytes) FROM deferred_calls WHERE batch = 0 AND queue = ?"
        ((call_count, byte_count),) = self._database.fetch_all(sql, queue_name)
        return call_count, int(byte_count)

    def list_pending_calls(self, queue_name: str, max_count: int) -> list[PendingCall]:
        sql = """SELECT id, bytes, quote FROM deferred_calls WHERE batch = 0 AND queue = ?
            ORDER BY id LIMIT ?"""
        rows = self._database.fetch_all(sql, queue_name, max_count)
        return [PendingCall(id, size, CostQuote(*decode_json(quote))) for id, size, quote in rows]

    def assign_calls(self, call_ids: Sequence[int], batch_number: int) -> None:
        sql = "UPDATE deferred_calls SET batch = ? WHERE id = ?"
        self._database.execute_many(sql, ((batch_number, call_id) for call_id in call_ids))

    def read_quotes(self, batch_number: int) -> dict[int, CostQuote]:
        """Return the quote of each call of a batch that has not been collected, by id."""
        sql = "SELECT id, quote FROM deferred_calls WHERE batch = ? ORDER BY id"
        rows = self._database.fetch_all(sql, batch_number)
        return {call_id: CostQuote(*decode_json(quote)) for call_id, quote in rows}

    def read_bodies(self, batch_number: int) -> list[str]:
        sql = "SELECT body FROM deferred_calls WHERE batch = ? ORDER BY id"
        return [body.decode() for (body,) in self._database.iter_rows(sql, batch_number)]

    def add_responses(self, calls: Sequence[CollectedCall]) -> None:
        """Add each response to its call's journal entry. A call without one is pending again."""
        database = self._database
        self.assign_calls([call.call_id for call in calls if not call.response], 0)
        for call in calls:
            if call.response:
                select = "SELECT entry FROM deferred_calls WHERE id = ?"
                stored = decode_json(database.fetch_value(select, call.call_id) or b"{}")
                responses = [StoredResponse(*item) for item in stored.get("responses", ())]
                entry = encode_json(JournalEntry(responses=[*responses, call.response]))
                update = "UPDATE deferred_calls SET entry = ? WHERE id = ?"
                database.execute(update, entry, call.call_id)
        self.release_calls([call.call_id for call in calls if call.response])

    def release_calls(self, call_ids: Sequence[int]) -> None:
        """End the wait of calls, and update the readiness of their jobs."""
        parameters = [(call_id,) for call_id in call_ids]
        update = "UPDATE deferred_calls SET batch = NULL, queue = NULL, body = NULL WHERE id = ?"
        self._database.execute_many(update, parameters)
        job = "(source, item, row) = (SELECT source, item, row FROM deferred_calls WHERE id = ?)"
        self._database.execute_many(f"{_UPDATE_READINESS} WHERE {job}", parameters)
