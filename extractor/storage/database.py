"""What a folder and Postgres have in common: connections, transactions and locks.

A crash frees a lock at once, and a frozen holder loses it with its lease.
"""

import functools
import hashlib
import logging
import os
import secrets
import sqlite3
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ValidationError
from sqlalchemy import ColumnElement, Connection, Engine, Select, Table, bindparam, delete, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from extractor.errors import DamagedError, StorageError, describe_invalid
from extractor.forking import ForkSafeLock
from extractor.records.base import Model
from extractor.storage import migrations
from extractor.storage.tables import settings
from extractor.text.strings import first_line

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

BUSY_SECONDS = 30
"""The longest wait for a lock that a living process holds."""
SETUP_SECONDS = 600
"""The longest wait for another process's migration."""
LEASE_SECONDS = 10.0
RENEWALS_PER_LEASE = 5
PAGE = 500
"""How many rows a long listing reads in one transaction."""

Purpose = Literal["catalog", "store"]

log = logging.getLogger(__name__)

_GET_SETTING = select(settings.c.value).where(settings.c.name == bindparam("name"))


class Lease(ABC):
    """One attempt to hold a named lock. While it is held, a thread of its own renews it."""

    def __init__(self) -> None:
        self._has_ended = threading.Event()
        self._renewing = threading.Lock()

    def acquire(self, deadline: float) -> bool:
        while not self._take():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        threading.Thread(target=self._keep, name="episodes-lease", daemon=True).start()
        return True

    def is_held(self) -> bool:
        """False if this process was frozen or cut off for so long that another may have taken over."""
        with self._renewing:
            return not self._has_ended.is_set() and self._renew()

    def close(self) -> None:
        with self._renewing:
            self._has_ended.set()
        self._drop()

    def _keep(self) -> None:
        while not self._has_ended.wait(LEASE_SECONDS / RENEWALS_PER_LEASE) and self.is_held():
            pass

    @abstractmethod
    def _take(self) -> bool:
        """Try once, without waiting."""

    @abstractmethod
    def _renew(self) -> bool:
        """Show that the holder is alive. False once the lock has been lost."""

    @abstractmethod
    def _drop(self) -> None:
        """Give the lock up, if it is held, and free what the attempt used."""


class Database(ABC):
    """A folder or a Postgres db. It is opened, and created or migrated, on first use."""

    is_postgres: bool

    def __init__(self) -> None:
        self._engines: dict[Purpose, Engine] = {}
        """Each has its own pool, so that the store never waits for the transactions that need it."""
        self._opening = ForkSafeLock()
        self._lock_queues: dict[str, ForkSafeLock] = {}

    @property
    def engine(self) -> Engine:
        return self._open()["catalog"]

    @functools.cached_property
    def mask_key(self) -> bytes:
        """Keys the fingerprints of masked values. It is never in the db, so no copy gives them away."""
        if secret := os.environ.get("EPISODES_MASK_KEY") or self._password():
            # Slow on purpose, or a fingerprint would be a quick way to test guesses of the secret.
            return hashlib.scrypt(secret.encode(), salt=b"episode-extractor", n=2**14, r=8, p=1, dklen=32)
        return _account_key()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        engine = self.engine
        with self.reporting_failures(), self._in_use(), engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """One transaction. It must not be nested, nor wait for anything slow."""
        engine = self.engine
        with self.reporting_failures(), self._in_use(), self._transaction(engine) as connection:
            yield connection

    def lock(self, name: str, seconds: float = BUSY_SECONDS) -> AbstractContextManager[Lease | None]:
        """Exclude other threads and processes. With `seconds=0` it gives None if the lock is taken."""
        return self._lock(self.engine, name, seconds)

    def open_store(self) -> "BaseStore":
        from extractor.storage.own_store import OwnStore

        with self.lock("setup", SETUP_SECONDS):
            return OwnStore(self._borrow_store)

    def disconnect(self) -> None:
        """Close the connections. The next use opens new ones."""
        for engine in self._engines.values():
            engine.dispose()

    def close(self) -> None:
        with self._opening:
            self.disconnect()
            self._engines = {}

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
        except ValidationError as error:
            raise DamagedError(
                f"A stored {error.title} in the db at {self} is damaged: {describe_invalid(error)}"
            ) from error

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that has the `on_conflict_*` methods."""
        return postgresql.insert(table) if self.is_postgres else sqlite.insert(table)

    @abstractmethod
    def serialise(self, connection: Connection, key: str) -> None:
        """Queue behind other transactions that named this hash."""

    @abstractmethod
    def begin_snapshot(self, connection: Connection) -> None:
        """Make the following reads see one moment."""

    @abstractmethod
    def vacuum(self) -> None:
        """Rid the disk of deleted text, as far as this backend lets us."""

    def peek_into_store(self, prefix: str, keys: Sequence[str]) -> dict[str, Any] | None:
        """The values in the db's own store, if they can be had without opening it, which loads LangChain."""
        return None

    @abstractmethod
    def _create_engine(self, purpose: Purpose) -> Engine: ...

    @abstractmethod
    def _store_on(self, connection: Connection) -> "BaseStore": ...

    @abstractmethod
    def _transaction(self, engine: Engine) -> AbstractContextManager[Connection]: ...

    @abstractmethod
    def _lease(self, engine: Engine, name: str) -> Lease: ...

    def _password(self) -> str | None:
        """A secret that every process of this db has already."""
        return None

    def _in_use(self) -> AbstractContextManager[None]:
        """Surrounds every use of a connection."""
        return nullcontext()

    def _open(self) -> dict[Purpose, Engine]:
        with self._opening:
            if not self._engines:
                engine = self._create_engine("catalog")
                try:
                    # Also held for the first connection: two switches to WAL at once can collide.
                    with self._in_use(), self._lock(engine, "setup", SETUP_SECONDS):
                        migrations.upgrade(engine, str(self))
                except BaseException:
                    engine.dispose()
                    raise
                self._engines = {"catalog": engine, "store": self._create_engine("store")}
            return self._engines

    @contextmanager
    def _borrow_store(self) -> Iterator["BaseStore"]:
        engine = self._open()["store"]
        with self._in_use(), engine.connect() as connection:
            try:
                yield self._store_on(connection)
            except BaseException:
                connection.invalidate()  # It may stay broken, as SQLite's does after a failed commit.
                raise

    @contextmanager
    def _lock(self, engine: Engine, name: str, seconds: float) -> Iterator[Lease | None]:
        deadline = time.monotonic() + seconds
        # Threads queue here first; waiting on Postgres, they would take every pooled connection.
        queue = self._lock_queues.get(name) or self._lock_queues.setdefault(name, ForkSafeLock())
        if queue.acquire(seconds):
            try:
                with self.reporting_failures(), closing(self._lease(engine, name)) as lease:
                    if lease.acquire(deadline):
                        yield lease
                        return
            finally:
                queue.release()
        if seconds:
            raise StorageError(
                f"The {name} lock of the db at {self} has been busy for {seconds:g} s. "
                "What was accepted is kept; run again."
            )
        yield None


def _account_key() -> bytes:
    """A random key in a file that only this account can read, made on first use."""
    key = secrets.token_bytes(32)
    try:
        path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "episode-extractor/mask.key").expanduser()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Linked once it is whole, so that two processes which start together agree.
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file, suppress(FileExistsError):
                file.write(key)
                os.link(file.name, path)
        return hashlib.sha256(path.read_bytes()).digest()
    except (OSError, RuntimeError) as error:  # The account has no home, or cannot write there.
        log.info("Cannot keep a key for masked values (%s), so this process has one of its own.", error)
        return key


def where_given(table: Table, **values: object) -> list[ColumnElement[bool]]:
    """That each of these columns has its value. None stands for any."""
    return [table.c[name] == value for name, value in values.items() if value is not None]


class Rows:
    """One table, within one transaction."""

    def __init__(self, database: Database, connection: Connection) -> None:
        self._database = database
        self._connection = connection

    def _count(self, table: Table, *where: ColumnElement[bool]) -> int:
        return self._connection.scalar(select(func.count()).select_from(table).where(*where)) or 0

    def _records(self, model: type[Model], query: Select[str], /, **parameters: object) -> list[Model]:
        return [model.model_validate_json(record) for record in self._connection.scalars(query, parameters)]

    def _update(self, table: Table, *where: ColumnElement[bool], **values: object) -> int:
        return self._connection.execute(table.update().where(*where).values(values)).rowcount

    def _remove(self, table: Table, *where: ColumnElement[bool]) -> int:
        return self._connection.execute(delete(table).where(*where)).rowcount

    def _put(self, table: Table, rows: list[dict[str, Any]]) -> None:
        """Insert the rows, each in place of any with its primary key."""
        put = self._database.insert(table)
        keys = list(table.primary_key)
        values = {column.name: put.excluded[column.name] for column in table.c if not column.primary_key}
        self._connection.execute(put.on_conflict_do_update(index_elements=keys, set_=values), rows)


class SettingRows(Rows):
    """What a db remembers about itself, such as its schema and embedding model: JSON values by name."""

    def get(self, name: str) -> Any:
        return self._connection.scalar(_GET_SETTING, {"name": name})

    def put(self, name: str, value: object) -> None:
        self._put(settings, [{"name": name, "value": value}])

    def settle(self, name: str, value: object) -> Any:
        """Keep `value` unless the db has one already, and return the one that holds."""
        row = self._database.insert(settings).values(name=name, value=value)
        self._connection.execute(row.on_conflict_do_nothing())
        return self.get(name)
