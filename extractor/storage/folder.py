"""A db in a folder: two SQLite files, and lock files."""

import functools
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
from extractor.storage.database import BUSY_SECONDS, Database, Lease
from extractor.storage.sqlite import gate, rewrite, tune

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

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

    def peek_into_store(self, prefix: str, keys: Sequence[str]) -> dict[str, Any] | None:
        engine = self._open()["store"]
        if not (self.folder / "store.sqlite").exists():
            return None
        try:
            with gate.passing(), engine.connect() as connection:
                rows = connection.exec_driver_sql(_STORED_VALUES, (prefix, orjson.dumps(keys).decode()))
                return {key: orjson.loads(value) for key, value in rows}
        except OperationalError:
            return None  # It is not set up yet, or has another layout. The store itself knows what to do.

    def _in_use(self) -> AbstractContextManager[None]:
        return gate.passing()

    def _store_on(self, connection: Connection) -> "BaseStore":
        from langgraph.store.sqlite import SqliteStore

        driver: Any = connection.connection.driver_connection
        return SqliteStore(driver)

    def _create_engine(self, purpose: str) -> Engine:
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
        url = URL.create("sqlite", database=str(self.folder / f"{purpose}.sqlite"))
        engine = create_engine(url, max_overflow=-1, hide_parameters=True)
        event.listen(engine, "connect", lambda connection, _: tune(connection))
        return engine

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
        return _FileLease(self.folder / f"{name}.lock")


def _keep_out_of_git(folder: Path) -> None:
    path = folder / ".gitignore"
    rules = path.read_bytes().split() if path.exists() else []
    if b"*" in rules or set(_IGNORED) <= set(rules):
        return
    # With `db="."` the folder holds the user's own files too, which Git must go on seeing.
    is_ours = all(entry.suffix.startswith(_OUR_SUFFIXES) for entry in folder.iterdir())
    with path.open("ab") as file:
        file.write(b"*\n" if is_ours else b"\n".join([b"", *_IGNORED, b""]))


class _FileLease(Lease):
    """A file lock, whose holder keeps touching a second file.

    A frozen process keeps its lock, so others take it over by replacing the lock's file.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._pulse = path.with_suffix(".pulse")
        self._lock = FileLock(path)
        self._inode = 0

    def _take(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
            self._pulse.touch()
            self._inode = self._path.stat().st_ino
        except Timeout:
            # Windows cannot remove an open file, so there the wait runs into its time limit.
            with suppress(OSError):
                beat = self._pulse.stat().st_mtime_ns
                if time.monotonic() - _first_seen(self._pulse, beat) > database.LEASE_SECONDS:
                    self._path.unlink()
                    self._pulse.touch()
            return False
        except OSError as error:
            raise StorageError(f"Cannot lock {self._path}: {error.strerror}.") from error
        return True

    def _renew(self) -> bool:
        with suppress(OSError):
            if self._path.stat().st_ino == self._inode:
                self._pulse.touch()
                return True
        return False

    def _drop(self) -> None:
        self._lock.release()


@functools.lru_cache(maxsize=256)
def _first_seen(pulse: Path, beat: int) -> float:
    """A holder's silence is timed by the waiter's own clock, since the wall clock can jump."""
    return time.monotonic()
