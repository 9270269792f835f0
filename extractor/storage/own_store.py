"""The LangGraph store that a db keeps for itself."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from langgraph.store.base import BaseStore, Op, Result


class OwnStore(BaseStore):
    """Runs each batch in a `SqliteStore` or `PostgresStore` that `borrow` puts on a pooled connection.

    It holds no connection itself, so a program may keep `memory.store` through a `close` or a fork.
    """

    supports_ttl = True

    def __init__(self, borrow: Callable[[], AbstractContextManager[Any]]) -> None:
        self._borrow = borrow
        with borrow() as store:
            store.setup()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        with self._borrow() as store:
            store.is_setup = True  # Otherwise `SqliteStore` would check its tables each time.
            return list(store.batch(ops))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, ops)
