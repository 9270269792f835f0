"""The store has no transactions, so changes are written here first and published in order."""

from collections.abc import Mapping
from typing import Any

import orjson
from sqlalchemy import Connection, bindparam, delete, insert, select

from extractor.storage.database import Database
from extractor.storage.store import Store
from extractor.storage.tables import outbox

BATCH = 200

_OLDEST = select(outbox).order_by(outbox.c.seq).limit(BATCH)
_ANY = select(outbox.c.seq).limit(1)
_DONE = delete(outbox).where(outbox.c.seq.in_(bindparam("seqs", expanding=True)))


class Outbox:
    def __init__(self, database: Database, store: Store) -> None:
        self._database, self._store = database, store

    def add(self, connection: Connection, collection: str, values: Mapping[tuple[str, str], object]) -> None:
        """`values` maps (scope, id) to what the store should hold, or to None to delete it."""
        if gone := [record_id for (_, record_id), value in values.items() if value is None]:
            # A put that still waits would keep the text of a forgotten record on disk.
            connection.execute(
                delete(outbox).where(outbox.c.record_id.in_(gone), outbox.c.collection == collection)
            )
        rows = [
            {
                "collection": collection,
                "scope": scope,
                "record_id": record_id,
                "value": None if value is None else orjson.dumps(value).decode(),
            }
            for (scope, record_id), value in values.items()
        ]
        if rows:
            connection.execute(insert(outbox), rows)

    def publish(self, *, wait: bool = True) -> None:
        """Without `wait`, leave the rows to a publisher that is at work: it looks again before it stops."""
        while self._has_rows():
            self._store.open()
            with self._database.lock("publish", wait=wait) as held:
                if not held:
                    return
                while self._publish_batch() == BATCH:
                    pass
            # Every row that existed when we were called is out; later ones have their own callers.
            wait = False

    def _has_rows(self) -> bool:
        with self._database.read() as connection:
            return connection.scalar(_ANY) is not None

    def _publish_batch(self) -> int:
        with self._database.read() as connection:
            rows = connection.execute(_OLDEST).all()
        if rows:
            changes: dict[tuple[str, str, str], dict[str, Any] | None] = {
                (row.collection, row.scope, row.record_id): orjson.loads(row.value) if row.value else None
                for row in rows
            }
            self._store.apply(changes)
            with self._database.write() as connection:
                connection.execute(_DONE, {"seqs": [row.seq for row in rows]})
        return len(rows)
