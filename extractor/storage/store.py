"""The LangGraph store, and the outbox that feeds it.

A store has no transactions. So each change is written to the outbox together with the catalog's, and is
published afterwards.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson
from sqlalchemy import Connection, bindparam, delete, insert, or_, select, update

from extractor.errors import ExtractorError, SetupError, StorageError
from extractor.records import utc_now
from extractor.storage.database import Database, Rows, SettingRows
from extractor.storage.tables import outbox
from extractor.text.strings import first_line

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

OWNER = "store"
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
        changes = {Address(collection, *place): value for place, value in values.items()}
        rows = [at._asdict() | {"value": new and orjson.dumps(new).decode()} for at, new in changes.items()]
        self._connection.execute(_ADD, rows)
        self.added.update(changes)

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
        return self._count(outbox, *([outbox.c.scope == scope] if scope else []))

    def without_rows(self, record_ids: Sequence[str]) -> set[str]:
        """Those of the records that have no change waiting."""
        waiting = select(outbox.c.record_id).where(outbox.c.record_id.in_(record_ids))
        return set(record_ids).difference(self._connection.scalars(waiting))

    def hurry_deletions(self) -> set[str]:
        """Make them all due now, and return their records' ids."""
        hurried = update(outbox).where(outbox.c.value.is_(None)).values(retry_at=None)
        return set(self._connection.scalars(hurried.returning(outbox.c.record_id)))

    def remove(self, published: Sequence[Change]) -> None:
        self._connection.execute(_DONE, {"seqs": [change.seq for change in published]})

    def put_off(self, refused: Change) -> None:
        """The first retry comes at once, and each later one waits four times as long."""
        wait = min(timedelta(seconds=4 ** min(refused.refusals, 5) - 1), LONGEST_WAIT)
        later = {"refusals": refused.refusals + 1, "retry_at": utc_now() + wait}
        self._update(outbox, outbox.c.seq == refused.seq, **later)


class PublishedRows(Rows, ABC):
    """A table whose records the store mirrors."""

    def __init__(self, database: Database, connection: Connection, outbox: OutboxRows) -> None:
        super().__init__(database, connection)
        self._outbox = outbox

    @abstractmethod
    def republish(self, scope: str, ids: Sequence[str]) -> int:
        """Have the store hold those of these records that are current, and return their number."""


def namespace(collection: str, scope: str) -> tuple[str, str]:
    """Labels refuse dots, so all but plain characters become `~` and the hex of each UTF-8 byte."""
    escaped = re.sub(r"[^A-Za-z0-9_@-]", lambda m: "".join(f"~{b:02X}" for b in m[0].encode()), scope)
    return collection, escaped


def refuse_on_its_loop(store: "BaseStore | None") -> None:
    """An async store answers through its event loop, so a call that blocks that loop would wait for ever."""
    with suppress(RuntimeError):  # No loop runs in this thread.
        if asyncio.get_running_loop() is getattr(store, "_loop", None):
            raise SetupError(
                f"This call would block the event loop that your {type(store).__name__} runs on. Await its "
                "async twin, such as `memory.arecall(...)`, or run it with `asyncio.to_thread`."
            )


class LangGraphStore:
    """Where active records are published. A db remembers whose store that is, which we call its owner."""

    def __init__(self, database: Database, users_store: "BaseStore | None") -> None:
        self._database = database
        self._opened = users_store
        self._owner = "own" if users_store is None else "user"
        self._is_owner_checked = False
        self._is_runtimes = False
        self.is_inspected = users_store is None
        """False until the catalog has looked whether a user's store still has its items."""

    @property
    def forgets_at_restart(self) -> bool:
        from langgraph.store.memory import InMemoryStore

        return self._is_runtimes or isinstance(self._opened, InMemoryStore)

    def hand_over(self, runtimes_store: "BaseStore") -> None:
        """Use the store that a deployment gives its graphs, which is not known until a graph runs."""
        if not self._is_runtimes:
            self._owner = "user"
            self._is_owner_checked = self.is_inspected = False
            self._is_runtimes = True
        self._opened = runtimes_store

    def open(self) -> "BaseStore":
        self.check_owner()
        if self._opened is None:
            with self._reporting_failures():
                self._opened = self._database.open_store()
        return self._opened

    def check_owner(self) -> None:
        """Refuse a db whose episodes live in another store than this process has, or than it can reach."""
        refuse_on_its_loop(self._opened)
        if self._is_owner_checked:
            return
        with self._database.read() as connection:
            owner = SettingRows(self._database, connection).get(OWNER)
        if owner is None:
            with self._database.write() as connection:
                self.check_owner_within(SettingRows(self._database, connection))
        else:
            self._refuse_other(owner)
        self._is_owner_checked = True

    def check_owner_within(self, settings: SettingRows) -> None:
        """As `check_owner`, inside a transaction that may yet be rolled back."""
        if not self._is_owner_checked:
            self._refuse_other(settings.settle(OWNER, self._owner))

    def try_out(self) -> str:
        """Write, read and delete one record, without making this the db's store if it has none yet."""
        with self._database.read() as connection:
            self._refuse_other(SettingRows(self._database, connection).get(OWNER) or self._owner)
        place = ("episode_checks",)
        with self._reporting_failures():
            store = self._database.open_store() if self._opened is None else self._opened
            store.put(place, "check", {"content": "A check."}, index=["content"])
            found = store.get(place, "check")
            store.delete(place, "check")
        if found is None:
            raise StorageError("The LangGraph store took a record and did not give it back.")
        whose = "The db" if self._owner == "own" else "Your code"
        return f"{whose}'s LangGraph store keeps what it is given."

    def values(self, collection: str, scope: str, record_ids: Sequence[str]) -> list[dict[str, Any]]:
        """Those of the records that the store holds, in the order asked."""
        place = namespace(collection, scope)
        if self._owner == "own":
            self.check_owner()
            with self._reporting_failures():
                found = self._database.peek_into_store(".".join(place), record_ids)
            if found is not None:
                return [found[record_id] for record_id in record_ids if record_id in found]
        from langgraph.store.base import GetOp

        with self._reporting_failures():
            items: list[Any] = self.open().batch([GetOp(place, record_id) for record_id in record_ids])
        return [item.value for item in items if item is not None]

    def apply(self, changes: Mapping[Address, dict[str, Any] | None]) -> None:
        """Put each record, or delete it where the value is None."""
        from langgraph.store.base import PutOp

        # With no `ttl`, a store's `default_ttl` does not apply: only `prune` also reaches the catalog.
        puts = [
            PutOp(namespace(collection, scope), record_id, value, index=["content"])
            for (collection, scope, record_id), value in changes.items()
        ]
        with self._reporting_failures():
            self.open().batch(puts)

    def _refuse_other(self, owner: str) -> None:
        if owner == self._owner:
            return
        if owner == "user":
            raise SetupError(
                f"The db at {self._database} keeps its episodes in a store that your code passes in. "
                "Pass the same store=, or on the command line --app package.module:memory."
            )
        raise SetupError(
            f"The db at {self._database} keeps its episodes in its own store. Leave store= out, "
            "or export it and import into a new db that uses your store."
        )

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        try:
            yield
        except ExtractorError:
            raise
        except Exception as error:  # A user's store may raise anything.
            raise StorageError(
                f"The LangGraph store failed ({type(error).__name__}: {first_line(error)}). "
                "The catalog keeps the changes and publishes them on the next run."
            ) from error
