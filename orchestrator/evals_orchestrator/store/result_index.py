"""A temporary on-disk index of scorers' outcomes, by a digest of each job's inputs."""

import sqlite3
from collections.abc import Iterable

_SELECT_OUTCOME = """SELECT coalesce(
    (SELECT outcome FROM results WHERE digest = ?1 AND origin = ?2),
    (SELECT outcome FROM results WHERE digest = ?1 ORDER BY origin)
)"""

JobKey = tuple[bytes, int]
"""The digest of what a scorer receives, and the job's origin: a hash of its case and variant."""


class ResultIndex:
    """The encoded outcomes in `entries`, each after the two fields of its `JobKey`."""

    def __init__(self, entries: Iterable[tuple[bytes, int, bytes]]) -> None:
        self._connection = connection = sqlite3.connect("", check_same_thread=False)
        self.close = connection.close
        try:
            connection.executescript("""
                PRAGMA cache_size = -16000;
                PRAGMA journal_mode = OFF;
                CREATE TABLE results (digest BLOB, origin INTEGER, outcome BLOB);
            """)
            connection.executemany("INSERT INTO results VALUES (?, ?, ?)", entries)
            connection.execute("CREATE INDEX by_key ON results (digest, origin)")
        except BaseException:
            connection.close()
            raise

    def find_outcomes(self, keys: Iterable[JobKey]) -> list[bytes | None]:
        """Return an outcome with the digest of each of `keys`, or None.

        One of the same origin is preferred, so that cases with equal inputs keep their own scores.
        """
        execute = self._connection.execute
        return [execute(_SELECT_OUTCOME, key).fetchone()[0] for key in keys]
