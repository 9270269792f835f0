"""A db in a folder: two SQLite files, and lock files."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import OperationalError

from extractor.errors import SetupError, StorageError
from extractor.forking import ForkSafeLock
from extractor.storage import database
from extractor.storage.database import BUSY_SECONDS, SETUP_SECONDS, Database, Lease
from extractor.storage.sqlite import gate, rewrite, tune

if TYPE_CHECKING:
    from extractor.storage.folder_store import FolderStore

OLDEST_SQLITE = (3, 35)

_OUR_SUFFIXES = (".sqlite", ".lock", ".pulse")
_IGNORED = (b"/catalog.sqlite*", b"/store.sqlite*", b"/*.pulse")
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

    def serialise(self, connection: Connection, key: str) -> None:
        """SQLite has one writer at a time anyway."""

    def begin_snapshot(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    def vacuum(self) -> None:
        for path in sorted(self.folder.glob("*.sqlite")):
            with self.reporting_failures(), gate.passing():
                rewrite(path)

    def open_store(self) -> "FolderStore":
        from extractor.storage.folder_store import FolderStore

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
        """Close the connections. The next use opens new ones."""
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
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise SetupError(
                f"A db folder needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}. "
                "Use a Python with a newer one, such as those of uv or conda-forge, or a Postgres db."
            )
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _keep_out_of_git(self.folder)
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

    def _lease(self, engine: Engine, name: str) -> Lease:
        pulse = self._pulses.setdefault(name, _Pulse(self.folder / f"{name}.pulse"))
        return _FileLease(self.folder / f"{name}.lock", pulse)


def _keep_out_of_git(folder: Path) -> None:
    path = folder / ".gitignore"
    rules = path.read_bytes().split() if path.exists() else []
    if b"*" in rules or set(_IGNORED) <= set(rules):
        return
    # With `db="."` the folder holds the user's own files too, which Git must go on seeing.
    is_ours = all(entry.suffix.startswith(_OUR_SUFFIXES) for entry in folder.iterdir())
    with path.open("ab") as file:
        file.write(b"*\n" if is_ours else b"\n".join([b"", *_IGNORED, b""]))


def _engine_for(path: Path) -> Engine:
    """An engine for one SQLite file. It connects on first use."""
    engine = create_engine(URL.create("sqlite", database=str(path)), max_overflow=-1, hide_parameters=True)
    event.listen(engine, "connect", lambda connection, _: tune(connection))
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
        return time.monotonic() - self._noticed_at > database.LEASE_SECONDS


class _FileLease(Lease):
    """A file lock. A frozen process keeps its lock, so others take it over by replacing the file."""

    def __init__(self, path: Path, pulse: _Pulse) -> None:
        super().__init__()
        self._path = path
        self._pulse = pulse
        self._lock = FileLock(path)
        self._inode = 0

    def _take(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
            self._pulse.beat()
            self._inode = self._path.stat().st_ino
        except Timeout:
            # Windows cannot remove an open file, so there the wait runs into its time limit.
            with suppress(OSError):
                if self._pulse.has_stopped():
                    self._path.unlink()
                    self._pulse.beat()
            return False
        except OSError as error:
            raise StorageError(f"Cannot lock {self._path}: {error.strerror}.") from error
        return True

    def _renew(self) -> bool:
        try:
            if self._path.stat().st_ino != self._inode:
                return False
            self._pulse.beat()
        except OSError:
            return False
        return True

    def _drop(self) -> None:
        self._lock.release()
