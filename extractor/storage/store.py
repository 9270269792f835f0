"""The LangGraph store: our own stock one, or the user's."""

import os
import re
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from extractor.errors import ExtractorError, SetupError, StorageError, needs_extra
from extractor.records import StoredEpisode
from extractor.storage.database import BUSY_SECONDS, Database, tune_sqlite
from extractor.text import first_line

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

EPISODES = "episodes"

_inherited: list[ExitStack] = []


def namespace(collection: str, scope: str) -> tuple[str, str]:
    """Labels refuse dots, so all but plain characters become `~` and the hex of each UTF-8 byte."""
    escaped = re.sub(r"[^A-Za-z0-9_@-]", lambda m: "".join(f"~{b:02X}" for b in m[0].encode()), scope)
    return collection, escaped


class Store:
    def __init__(self, database: Database, users_store: "BaseStore | None" = None) -> None:
        self._database = database
        self._users_store = users_store
        self._opened: BaseStore | None = None
        self._pid = os.getpid()
        self._resources = ExitStack()
        self._opening = threading.RLock()

    def open(self) -> "BaseStore":
        self._leave_parent()
        with self._opening:
            if self._opened is None:
                self._opened = self._open()
            return self._opened

    def check_owner(self) -> None:
        """Refuse to work on a db whose episodes live in another store than this process has."""
        mine = "own" if self._users_store is None else "user"
        if self._database.settle("store", mine) == mine:
            return
        if mine == "own":
            raise SetupError(
                f"The db at {self._database} keeps its episodes in a store that your code passes in. "
                "Pass the same store=, or on the command line --app package.module:memory."
            )
        raise SetupError(
            f"The db at {self._database} keeps its episodes in its own store. Leave store= out, "
            "or export it and import into a new db that uses your store."
        )

    def read(self, scope: str, episode_ids: Sequence[str]) -> list[StoredEpisode]:
        """Those of the episodes that the store holds, in the order asked."""
        return [StoredEpisode.model_validate(value) for value in self.values(EPISODES, scope, episode_ids)]

    def values(self, collection: str, scope: str, record_ids: Sequence[str]) -> list[dict[str, Any]]:
        from langgraph.store.base import GetOp

        place = namespace(collection, scope)
        with self._reporting_failures():
            items: list[Any] = self.open().batch([GetOp(place, record_id) for record_id in record_ids])
        return [item.value for item in items if item is not None]

    def apply(self, changes: dict[tuple[str, str, str], dict[str, Any] | None]) -> None:
        """Put each (collection, scope, id), or delete it where the value is None."""
        from langgraph.store.base import PutOp

        with self._reporting_failures():
            self.open().batch(
                [
                    PutOp(namespace(collection, scope), record_id, value, index=["content"])
                    for (collection, scope, record_id), value in changes.items()
                ]
            )

    def close(self) -> None:
        self._leave_parent()
        with self._opening:
            self._resources.close()
            self._opened = None

    def _leave_parent(self) -> None:
        if self._pid != os.getpid():
            # Kept alive: collecting them would close the connections that the parent still uses.
            _inherited.append(self._resources)
            self._pid, self._opened = os.getpid(), None
            self._resources, self._opening = ExitStack(), threading.RLock()

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        try:
            yield
        except ExtractorError:
            raise
        except Exception as error:  # A user's store may raise anything.
            # A SQLite connection stays broken after a failed commit, so the next call opens a new one.
            self.close()
            cause = first_line(error)
            raise StorageError(
                f"The LangGraph store failed ({type(error).__name__}: {cause}). "
                "The catalog keeps the changes and publishes them on the next run."
            ) from error

    def _open(self) -> "BaseStore":
        self.check_owner()
        if self._users_store is not None:
            return self._users_store
        with self._database.lock("setup"):
            return self._open_postgres() if self._database.is_postgres else self._open_sqlite()

    def _open_sqlite(self) -> "BaseStore":
        from langgraph.store.sqlite import SqliteStore

        assert self._database.folder
        path = self._database.folder / "store.sqlite"
        connection = sqlite3.connect(path, timeout=BUSY_SECONDS, check_same_thread=False)
        store = SqliteStore(connection)

        @self._resources.callback
        def close_between_batches() -> None:
            with store.lock:
                connection.close()

        tune_sqlite(connection)
        store.setup()
        return store

    def _open_postgres(self) -> "BaseStore":
        with needs_extra("postgres", "A Postgres db"):
            from langgraph.store.postgres import PostgresStore
            from psycopg.rows import dict_row
            from psycopg_pool import ConnectionPool

        pool: ConnectionPool[Any] = ConnectionPool(
            self._database.conninfo,
            min_size=1,
            max_size=3,
            open=False,
            check=ConnectionPool.check_connection,
            kwargs={"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row},
        )
        store = PostgresStore(self._resources.enter_context(pool))
        store.setup()
        return store
