"""LangGraph's SQLite store, with a connection that can be closed and opened again."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path

from langgraph.store.base import Op, Result
from langgraph.store.sqlite import SqliteStore

from extractor.forking import ForkSafeLock
from extractor.storage.sqlite import gate, tune


class FolderStore(SqliteStore):
    """A folder's store. A program may keep `memory.store`, so this one object has to outlive a fork."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._using = ForkSafeLock()
        super().__init__(self._connect())
        self.setup()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        with gate.passing(), self._using:
            if not self._is_connected:
                self.conn = self._connect()
            try:
                return super().batch(ops)
            except sqlite3.Error:
                # A connection stays broken after a failed commit.
                self._close()
                raise

    def disconnect(self) -> None:
        with self._using:
            self._close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, check_same_thread=False)
        tune(connection)
        self._is_connected = True
        return connection

    def _close(self) -> None:
        self.conn.close()
        self._is_connected = False
