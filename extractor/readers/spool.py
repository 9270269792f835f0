"""Grouping on disk, for formats whose conversations are scattered over the input."""

import pickle
import sqlite3
from collections.abc import Iterator
from typing import Generic, TypeVar

from extractor.errors import StorageError, TooLargeError
from extractor.readers.limits import MAX_GROUP_BYTES, megabytes

_Value = TypeVar("_Value")


class Spool(Generic[_Value]):
    """A dict of lists, kept in a private temporary database that vanishes with the process."""

    def __init__(self) -> None:
        self._connection: sqlite3.Connection | None = None

    @property
    def _database(self) -> sqlite3.Connection:
        if self._connection is None:
            # A consumer may resume our generators from another thread, one at a time.
            self._connection = sqlite3.connect("", check_same_thread=False)
            self._connection.executescript(
                "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000;"
                "CREATE TABLE entries (key BLOB, value BLOB); CREATE INDEX by_key ON entries (key)"
            )
        return self._connection

    def add(self, key: str, value: _Value) -> None:
        try:
            self._database.execute("INSERT INTO entries VALUES (?, ?)", (_encode(key), pickle.dumps(value)))
        except sqlite3.OperationalError as error:
            raise StorageError(
                f"the temporary file for grouping rows failed ({error}); free some space, or set TMPDIR"
            ) from error

    def groups(self) -> Iterator[tuple[str, _Value]]:
        """Each key with its first value, in order of first appearance."""
        if self._connection is None:
            return
        firsts = "SELECT min(rowid) FROM entries GROUP BY key"
        rows = self._database.execute(
            f"SELECT key, value FROM entries WHERE rowid IN ({firsts}) ORDER BY rowid"
        )
        for key, value in rows:
            yield key.decode(errors="surrogatepass"), pickle.loads(value)

    def each(self, key: str) -> Iterator[_Value]:
        query = "SELECT value FROM entries WHERE key = ? ORDER BY rowid"
        for (value,) in self._database.execute(query, (_encode(key),)):
            yield pickle.loads(value)

    def all(self, key: str) -> list[_Value]:
        query = "SELECT total(length(value)) FROM entries WHERE key = ?"
        if self._database.execute(query, (_encode(key),)).fetchone()[0] > MAX_GROUP_BYTES:
            raise TooLargeError(
                f"the conversation that starts here is over {megabytes(MAX_GROUP_BYTES)}; split it"
            )
        return list(self.each(key))

    def last(self, key: str) -> _Value | None:
        query = "SELECT value FROM entries WHERE key = ? ORDER BY rowid DESC LIMIT 1"
        row = self._database.execute(query, (_encode(key),)).fetchone()
        return pickle.loads(row[0]) if row else None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _encode(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
