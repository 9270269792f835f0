"""A db in a folder: two SQLite files, and lock files."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import OperationalError

from extractor.errors import SetupError, StorageError
from extractor.forking import ForkSafeLock
from extractor.storage import locks
from extractor.storage.backends import sqlite_files
from extractor.storage.backends.fork_gate import gate
from extractor.storage.database import BUSY_SECONDS, SETUP_SECONDS, Database

if TYPE_CHECKING:
    from extractor.storage.backends.folder_store import FolderStore

_STORED_VALUES = "SELECT key, value FROM store WHERE prefix = ? AND key IN (SELECT value FROM json_each(?))"


class FolderDatabase(Database):
    """A db folder, which the processes of one machine may share."""

    is_postgres = False

    def __init__(self, location: str | os.PathLike[str]) -> None:
        super().__init__()
        self.folder = Path(location).expanduser().absolute()
        # SQLite's busy handler sleeps in steps; threads queue far better on a lock.
        self._writing = ForkSafeLock()
        self._pulses: dict[str, _Pulse] = {}
        self._store: FolderStore | None = None
        self._store_engine = _engine_for(self.folder / "store.sqlite")
        gate.watch(self)

    def __str__(self) -> str:
        return str(self.folder)

    def insert(self, table: Table) -> sqlite.Insert:
        return sqlite.insert(table)

    def serialise(self, connection: Connection, key: str) -> None:
        """SQLite has one writer at a time anyway."""

    def begin_snapshot(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    def scrub(self) -> None:
        for path in sorted(self.folder.glob("*.sqlite")):
            with self.reporting_failures(), gate.passing():
                sqlite_files.rewrite(path)

    def open_store(self) -> "FolderStore":
        from extractor.storage.backends.folder_store import FolderStore

        with self.lock("setup", SETUP_SECONDS), gate.passing():
            self._store = self._store or FolderStore(self.folder / "store.sqlite")
        return self._store

    def peek_into_store(self, prefix: str, keys: Sequence[str]) -> dict[str, Any] | None:
        if self._store or not (self.folder / "store.sqlite").exists():
            return None
        try:
            with gate.passing(), self._store_engine.connect() as connection:
                rows = connection.exec_driver_sql(_STORED_VALUES, (prefix, orjson.dumps(keys).decode()))
                return {key: orjson.loads(value) for key, value in rows}
        except OperationalError:
            return None  # It is not set up yet, or has another layout. The store itself knows what to do.

    def disconnect(self) -> None:
        if engine := self._engine:
            engine.dispose()
        self._store_engine.dispose()
        if self._store:
            self._store.disconnect()

    def close(self) -> None:
        super().close()
        self.disconnect()

    def _in_use(self) -> AbstractContextManager[None]:
        return gate.passing()

    def _create_engine(self) -> Engine:
        sqlite_files.check_sqlite_version()
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"Cannot use {self.folder} as the db folder: {error.strerror}.") from error
        return _engine_for(self.folder / "catalog.sqlite")

    @contextmanager
    def _transaction(self, engine: Engine) -> Iterator[Connection]:
        if not self._writing.acquire(2 * BUSY_SECONDS):
            raise StorageError(f"The database at {self} is busy. What was accepted is kept; run again.")
        try:
            with engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
        finally:
            self._writing.release()

    def _claim(self, engine: Engine, name: str) -> "_FileClaim":
        pulse = self._pulses.setdefault(name, _Pulse(self.folder / f"{name}.pulse"))
        return _FileClaim(self.folder / f"{name}.lock", pulse)


def _engine_for(path: Path) -> Engine:
    """An engine for one SQLite file. It connects on first use."""
    engine = create_engine(URL.create("sqlite", database=str(path)), max_overflow=-1, hide_parameters=True)
    event.listen(engine, "connect", lambda connection, _: sqlite_files.tune(connection))
    return engine


class _Pulse:
    """A file that a lock's holder touches. Others time its silence by their own clocks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_beat = 0
        self._noticed_at = time.monotonic()

    def beat(self) -> None:
        self._path.touch()

    def has_stopped(self) -> bool:
        beat = self._path.stat().st_mtime_ns if self._path.exists() else -1
        if beat != self._last_beat:
            self._last_beat = beat
            self._noticed_at = time.monotonic()
        return time.monotonic() - self._noticed_at > locks.LEASE_SECONDS


class _FileClaim:
    """A file lock. A frozen process keeps its lock, so others take it over by replacing the file."""

    def __init__(self, path: Path, pulse: _Pulse) -> None:
        self._path = path
        self._pulse = pulse
        self._lock = FileLock(path)
        self._inode = 0

    def take(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
            self._pulse.beat()
            self._inode = self._path.stat().st_ino
        except Timeout:
            self._break_if_frozen()
            return False
        except OSError as error:
            raise StorageError(f"Cannot lock {self._path}: {error.strerror}.") from error
        return True

    def renew(self) -> bool:
        try:
            if self._path.stat().st_ino != self._inode:
                return False
            self._pulse.beat()
        except OSError:
            return False
        return True

    def drop(self) -> None:
        self._lock.release()

    def _break_if_frozen(self) -> None:
        # Windows cannot remove an open file, so there the wait runs into its time limit.
        with suppress(OSError):
            if self._pulse.has_stopped():
                self._path.unlink()
                self._pulse.beat()
