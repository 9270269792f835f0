"""The catalog: the tables that record everything in a db. Every transaction on them starts here."""

import atexit
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from extractor.storage.database import Database
from extractor.storage.publisher import Publisher
from extractor.storage.store import LangGraphStore
from extractor.storage.transaction import Transaction

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

Item = TypeVar("Item")


class Catalog:
    """Opens transactions, and keeps the LangGraph store in step with them."""

    def __init__(self, database: Database, users_store: "BaseStore | None" = None) -> None:
        self.database = database
        self.store = LangGraphStore(database, users_store)
        self.on_first_use: list[Callable[[], None]] = []
        """Each is called once, before the first transaction, to finish what a crash left undone."""
        self._publisher = Publisher(database, self.store)
        _catalogs.add(self)

    def __str__(self) -> str:
        return str(self.database)

    @property
    def location(self) -> str:
        """The db's folder, or its URL without the password."""
        return str(self.database)

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        self._prepare()
        with self.database.read() as connection:
            yield Transaction(self.database, connection)

    @contextmanager
    def write(self, *, publish: bool = True) -> Iterator[Transaction]:
        """One transaction, which must not be nested, nor wait for anything slow.

        If it changes what the store holds, the store's owner is checked before it commits, and the change
        is published afterwards. A caller that publishes many changes together passes `publish=False`.
        """
        self._prepare()
        with self.database.write() as connection:
            transaction = Transaction(self.database, connection)
            yield transaction
            changed = transaction.outbox.added
            if changed:
                self.store.check_owner_within(transaction.settings)
        if changed and publish:
            self.publish(awaited={address.record_id for address in changed})

    def publish(self, *, wait: bool = True, awaited: Collection[str] = ()) -> None:
        """A record that the store refuses is tried again later, and raises only if its id is `awaited`."""
        for address, error in self._publisher.publish(wait=wait).items():
            if address.record_id in awaited:
                raise error

    def publish_deletions(self) -> None:
        """Raises unless the store is rid of every record that has been deleted."""
        with self.read() as transaction:
            deleted = transaction.outbox.deleted_ids()
        if deleted:
            with self.write() as transaction:
                transaction.outbox.hurry_deletions()
        self.publish(awaited=deleted)

    def settle(self, name: str, value: object) -> Any:
        """The db's value for a setting; the first process to ask decides it."""
        with self.read() as transaction:
            if (settled := transaction.settings.get(name)) is not None:
                return settled
        with self.write() as transaction:
            return transaction.settings.settle(name, value)

    def stream(self, page_after: Callable[[Transaction, Item | None], Sequence[Item]]) -> Iterator[Item]:
        """Read a page at a time, with no transaction open while the caller works."""
        last = None
        while True:
            with self.read() as transaction:
                page = page_after(transaction, last)
            if not page:
                return
            yield from page
            last = page[-1]

    def close(self) -> None:
        self.database.close()

    def _prepare(self) -> None:
        while self.on_first_use:
            try:
                task = self.on_first_use.pop()
            except IndexError:
                return  # Another thread took the last one.
            task()


_catalogs: weakref.WeakSet[Catalog] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for catalog in list(_catalogs):
        catalog.close()
