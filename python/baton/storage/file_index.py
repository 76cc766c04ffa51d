"""The index by which the processes that share a folder keep it within one bound. It can be rebuilt from the files."""

import os
import sqlite3
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from baton.core.kv_cache.tier_calls import Fault
from baton.storage.backend import StoreError

LOCK_TIMEOUT_S = 2.0

_SCHEMA = (
    "CREATE TABLE objects (key BLOB PRIMARY KEY, size INTEGER NOT NULL, used INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE INDEX by_use ON objects (used)",
    "CREATE TABLE total AS SELECT 0 AS size",
    "CREATE TRIGGER added AFTER INSERT ON objects BEGIN UPDATE total SET size = size + new.size; END",
    "CREATE TRIGGER dropped AFTER DELETE ON objects BEGIN UPDATE total SET size = size - old.size; END",
    "PRAGMA user_version = 1",
)
_FAULTS = {
    sqlite3.SQLITE_BUSY: Fault.SLOW,
    sqlite3.SQLITE_FULL: Fault.FULL,
    sqlite3.SQLITE_CORRUPT: Fault.DAMAGED,
    sqlite3.SQLITE_NOTADB: Fault.DAMAGED,
    sqlite3.SQLITE_ERROR: Fault.DAMAGED,  # its tables are not these
}

Row = tuple[bytes, int, int]  # an object's key, its size in bytes, and a time in ns at or before its last use


class FileIndex:
    """A connection to the index. It may list a file that is gone, but lists each file that exists."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._connection.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def fill_if_new(self, rows: Iterable[Row]) -> None:
        if self._connection.execute("PRAGMA user_version").fetchall() == [(0,)]:
            for statement in _SCHEMA:
                self._connection.execute(statement)
            self.refill(rows)

    def refill(self, rows: Iterable[Row]) -> None:
        self._connection.execute("DELETE FROM objects")
        self._connection.executemany("INSERT OR IGNORE INTO objects VALUES (?, ?, ?)", rows)

    def total_bytes(self) -> int:
        return int(self._connection.execute("SELECT size FROM total").fetchall()[0][0])

    def oldest(self) -> Row | None:
        rows: list[Row] = self._connection.execute("SELECT * FROM objects ORDER BY used LIMIT 1").fetchall()
        return rows[0] if rows else None

    def listed(self, keys: list[bytes]) -> set[bytes]:
        query = f"SELECT key FROM objects WHERE key IN ({_marks('?', keys)})"
        return {key for (key,) in self._connection.execute(query, keys)}

    def add(self, rows: list[Row]) -> None:
        query = f"INSERT OR REPLACE INTO objects VALUES {_marks('(?, ?, ?)', rows)}"
        self._connection.execute(query, [value for row in rows for value in row])

    def drop(self, key: bytes) -> None:
        self._connection.execute("DELETE FROM objects WHERE key = ?", (key,))


def _marks(mark: str, values: Iterable[object]) -> str:
    return ", ".join(mark for _ in values)


@contextmanager
def open_index(path: Path) -> Iterator[FileIndex]:
    """Opens the index. A damaged one is removed, so that the next call builds it anew."""
    with suppress(FileExistsError):  # SQLite would let everybody read it
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    if not stat.S_ISREG(path.lstat().st_mode):
        path.unlink()
        raise StoreError(Fault.DAMAGED, f"{path} was not a file")
    try:
        with closing(sqlite3.connect(path, LOCK_TIMEOUT_S, isolation_level=None)) as connection:
            # A sync would wait for the pages too. Without recursion, a row that is replaced would stay in the total.
            connection.executescript("PRAGMA synchronous = OFF; PRAGMA recursive_triggers = ON")
            yield FileIndex(connection)
    except sqlite3.DatabaseError as error:
        fault = _FAULTS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, Fault.UNREACHABLE)
        if fault is Fault.DAMAGED:
            path.unlink(missing_ok=True)
        raise StoreError(fault, f"{path}: {error}") from error
