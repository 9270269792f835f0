"""LangGraph's Postgres store, with a pool that can be closed and opened again."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from langgraph.store.base import Op, Result
from langgraph.store.postgres import PostgresStore
from psycopg import Connection
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from extractor.forking import leave_to_parent, renew_after_fork


class PooledStore(PostgresStore):
    """The store in Postgres. A program may keep `memory.store`, so this object has to outlive a fork."""

    conn: ConnectionPool[Any]

    def __init__(self, conninfo: str, prepare_session: Callable[[Connection[Any]], None]) -> None:
        self._conninfo = conninfo
        self._prepare_session = prepare_session
        super().__init__(self._new_pool())
        renew_after_fork(self)
        self.conn.open()
        try:
            self.setup()
        except BaseException:
            self.conn.close()
            raise

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        self.conn.open()
        return super().batch(ops)

    def disconnect(self) -> None:
        used = self.conn
        self.conn = self._new_pool()
        used.close()

    def after_fork(self) -> None:
        leave_to_parent(self.conn)
        self.conn = self._new_pool()
        self.lock = threading.Lock()

    def _new_pool(self) -> ConnectionPool[Any]:
        return ConnectionPool(
            self._conninfo,
            min_size=1,
            max_size=3,
            open=False,
            configure=self._prepare_session,
            check=ConnectionPool.check_connection,
            kwargs={"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row},
        )
