"""Connections, transactions and locks, alike for a folder and for Postgres."""

import hashlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, func, make_url, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from extractor.errors import SetupError, StorageError, needs_extra
from extractor.storage import migrations
from extractor.storage.tables import settings
from extractor.text import first_line

BUSY_SECONDS = 30


def is_url(location: str | os.PathLike[str]) -> bool:
    return isinstance(location, str) and "://" in location


def tune_sqlite(connection: sqlite3.Connection) -> None:
    connection.isolation_level = None
    # secure_delete overwrites deleted text, which `forget` relies on.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")


class Database:
    """Opens, and creates or migrates, on first use."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.url = _postgres_url(str(location)) if is_url(location) else None
        self.folder = None if self.url else Path(location).expanduser().absolute()
        self._engine: Engine | None = None
        self._pid = os.getpid()
        self._opening = threading.Lock()
        # SQLite's busy handler sleeps in steps; threads queue far better on a lock.
        self._writing = threading.Lock()
        self._turns: dict[str, threading.Lock] = {}

    def __str__(self) -> str:
        return self.url.set(query={}).render_as_string(hide_password=True) if self.url else str(self.folder)

    @property
    def is_postgres(self) -> bool:
        return self.url is not None

    @property
    def conninfo(self) -> str:
        """The Postgres URL as psycopg takes it."""
        assert self.url
        return self.url.render_as_string(hide_password=False)

    @property
    def engine(self) -> Engine:
        self._leave_parent()
        with self._opening:
            if self._engine is None:
                with self.reporting_failures():
                    self._engine = self._open()
            return self._engine

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self.reporting_failures(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """One transaction. It must not be nested, nor wait for a model."""
        engine = self.engine
        turn = nullcontext() if self.is_postgres else self._writing
        with self.reporting_failures(), turn, engine.begin() as connection:
            if not self.is_postgres:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        """Exclude other threads and processes; yields whether it is held. A crash frees it."""
        engine = self.engine
        # Threads queue here first; waiting on Postgres, they would take every pooled connection.
        turn = self._turns.setdefault(name, threading.Lock())
        if not turn.acquire(blocking=wait):
            yield False
            return
        try:
            with self.reporting_failures(), self._lock(engine, name, wait) as held:
                yield held
        finally:
            turn.release()

    def serialise(self, connection: Connection, key: str) -> None:
        """Queue behind other transactions that named this hash. SQLite has one writer anyway."""
        if self.is_postgres:
            connection.execute(select(func.pg_advisory_xact_lock(int(key[:15], 16))))

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that has the `on_conflict_*` methods."""
        return postgresql.insert(table) if self.is_postgres else sqlite.insert(table)

    def setting(self, connection: Connection, name: str) -> Any:
        return connection.scalar(select(settings.c.value).where(settings.c.name == name))

    def put_setting(self, connection: Connection, name: str, value: object) -> None:
        row = self.insert(settings).values(name=name, value=value)
        connection.execute(row.on_conflict_do_update(index_elements=["name"], set_={"value": value}))

    def settle(self, name: str, value: object) -> Any:
        """The db's value for a setting; the first process to ask decides it."""
        with self.read() as connection:
            if (settled := self.setting(connection, name)) is not None:
                return settled
        with self.write() as connection:
            connection.execute(self.insert(settings).values(name=name, value=value).on_conflict_do_nothing())
            return self.setting(connection, name)

    def close(self) -> None:
        self._leave_parent()
        with self._opening:
            if self._engine is not None:
                self._engine.dispose()
                self._engine = None

    @contextmanager
    def reporting_failures(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error, PoolTimeoutError) as error:
            cause = first_line(getattr(error, "orig", error))
            raise StorageError(
                f"The database at {self} failed: {cause}. What was accepted is kept; "
                "fix the cause and run again."
            ) from error

    def _open(self) -> Engine:
        engine = self._postgres_engine() if self.url else self._sqlite_engine()
        try:
            # Also held for the first connection: two switches to WAL at once can collide.
            with self._lock(engine, "setup", wait=True):
                migrations.upgrade(engine, str(self))
        except BaseException:
            engine.dispose()
            raise
        return engine

    def _sqlite_engine(self) -> Engine:
        assert self.folder
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"Cannot use {self.folder} as the db folder: {error.strerror}.") from error
        engine = create_engine(
            URL.create("sqlite", database=str(self.folder / "catalog.sqlite")),
            connect_args={"timeout": BUSY_SECONDS},
            max_overflow=-1,
            hide_parameters=True,
        )
        event.listen(engine, "connect", lambda connection, _: tune_sqlite(connection))
        return engine

    def _postgres_engine(self) -> Engine:
        assert self.url
        with needs_extra("postgres", "A Postgres db"):
            return create_engine(
                self.url.set(drivername="postgresql+psycopg"),
                connect_args={"connect_timeout": 10},
                pool_size=8,
                max_overflow=4,
                pool_pre_ping=True,
                hide_parameters=True,
            )

    @contextmanager
    def _lock(self, engine: Engine, name: str, wait: bool) -> Iterator[bool]:
        if self.folder:
            lock = FileLock(self.folder / f"{name}.lock")
            try:
                lock.acquire(blocking=wait, poll_interval=0.01)
            except Timeout:
                yield False
                return
            except OSError as error:
                raise StorageError(f"Cannot lock {lock.lock_file}: {error.strerror}.") from error
            try:
                yield True
            finally:
                lock.release()
            return
        number = int.from_bytes(hashlib.sha256(f"episodes:{name}".encode()).digest()[:8], signed=True)
        # Held by the session, outside any transaction: CREATE INDEX CONCURRENTLY waits for those.
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            attempt = select(func.pg_try_advisory_lock(number))
            while not (held := bool(connection.scalar(attempt))) and wait:
                time.sleep(0.01)
            try:
                yield held
            finally:
                if held:
                    connection.execute(select(func.pg_advisory_unlock(number)))

    def _leave_parent(self) -> None:
        """After a fork, as under gunicorn, the parent's connections and locks are not ours."""
        if self._pid == os.getpid():
            return
        if self._engine is not None:
            self._engine.dispose(close=False)
        self._pid, self._opening, self._writing = os.getpid(), threading.Lock(), threading.Lock()
        self._turns = {}


def _postgres_url(text: str) -> URL:
    try:
        url = make_url(text)
    except (ArgumentError, ValueError) as error:
        raise SetupError("The db URL cannot be parsed. Use postgresql://user:password@host/name.") from error
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise SetupError(f"The db must be a folder or a postgresql:// URL, not {url.drivername}://.")
    return url.set(drivername="postgresql")
