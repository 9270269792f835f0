"""The store has no transactions, so each change is written here with the catalog's, and published after."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import orjson
from sqlalchemy import Connection, bindparam, delete, func, insert, or_, select, update

from extractor.records import utc_now
from extractor.storage.database import Database
from extractor.storage.rows import Rows
from extractor.storage.tables import outbox

LONGEST_WAIT = timedelta(minutes=10)

IS_DUE = or_(outbox.c.retry_at.is_(None), outbox.c.retry_at <= bindparam("now"))
_DUE = select(outbox).where(IS_DUE, outbox.c.seq > bindparam("after")).order_by(outbox.c.seq)
_ANY_DUE = select(outbox.c.seq).where(IS_DUE).limit(1)
_ANY_UNTRIED = select(outbox.c.seq).where(outbox.c.refusals == 0).limit(1)
_ADD = insert(outbox)
_DONE = delete(outbox).where(outbox.c.seq.in_(bindparam("seqs", expanding=True)))
_SUPERSEDED = delete(outbox).where(
    outbox.c.record_id.in_(bindparam("ids", expanding=True)), outbox.c.collection == bindparam("collection")
)


class Address(NamedTuple):
    """A record's place in the store."""

    collection: str
    scope: str
    record_id: str


@dataclass(frozen=True)
class Change:
    """What the store should hold at an address. A value of None deletes."""

    seq: int
    address: Address
    value: dict[str, Any] | None
    refusals: int


class OutboxRows(Rows):
    """The changes that wait to be published. Only the latest is kept for each record."""

    def __init__(self, database: Database, connection: Connection) -> None:
        super().__init__(database, connection)
        self.added: set[Address] = set()
        """What this transaction has changed."""

    def add(self, collection: str, values: Mapping[tuple[str, str], object]) -> None:
        """`values` maps (scope, id) to what the store should hold, or to None to delete it."""
        if not values:
            return
        # An older row would overwrite this one on its retry, and keep a forgotten record's text on disk.
        ids = [record_id for _, record_id in values]
        self._connection.execute(_SUPERSEDED, {"ids": ids, "collection": collection})
        rows = []
        for (scope, record_id), value in values.items():
            address = Address(collection, scope, record_id)
            rows.append(
                address._asdict() | {"value": None if value is None else orjson.dumps(value).decode()}
            )
            self.added.add(address)
        self._connection.execute(_ADD, rows)

    def due(self, after: int, limit: int) -> list[Change]:
        return [
            Change(
                row.seq,
                Address(row.collection, row.scope, row.record_id),
                orjson.loads(row.value) if row.value else None,
                row.refusals,
            )
            for row in self._connection.execute(_DUE.limit(limit), {"after": after, "now": utc_now()})
        ]

    def has_due(self) -> bool:
        return self._connection.scalar(_ANY_DUE, {"now": utc_now()}) is not None

    def has_untried(self) -> bool:
        return self._connection.scalar(_ANY_UNTRIED) is not None

    def count(self, scope: str | None) -> int:
        query = select(func.count()).select_from(outbox)
        return self._connection.scalar(query.where(outbox.c.scope == scope) if scope else query) or 0

    def without_rows(self, record_ids: Sequence[str]) -> set[str]:
        """Those of the records that have no change waiting."""
        waiting = select(outbox.c.record_id).where(outbox.c.record_id.in_(record_ids))
        return set(record_ids).difference(self._connection.scalars(waiting))

    def deleted_ids(self) -> set[str]:
        return set(self._connection.scalars(select(outbox.c.record_id).where(outbox.c.value.is_(None))))

    def hurry_deletions(self) -> None:
        waiting = update(outbox).where(outbox.c.value.is_(None), outbox.c.retry_at.is_not(None))
        self._connection.execute(waiting.values(retry_at=None))

    def remove(self, published: Sequence[Change]) -> None:
        self._connection.execute(_DONE, {"seqs": [change.seq for change in published]})

    def put_off(self, refused: Change) -> None:
        """The first retry comes at once, and each later one waits four times as long."""
        wait = min(timedelta(seconds=4 ** min(refused.refusals, 5) - 1), LONGEST_WAIT)
        later = {"refusals": refused.refusals + 1, "retry_at": utc_now() + wait}
        self._connection.execute(update(outbox).where(outbox.c.seq == refused.seq).values(later))


class PublishedRows(Rows, ABC):
    """A table whose records the store mirrors."""

    def __init__(self, database: Database, connection: Connection, outbox: OutboxRows) -> None:
        super().__init__(database, connection)
        self._outbox = outbox

    @abstractmethod
    def republish(self, scope: str, ids: Sequence[str]) -> None:
        """Have the store hold these records as they are now, or not at all if they are gone."""
