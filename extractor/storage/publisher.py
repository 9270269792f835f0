"""Carry the outbox's rows to the LangGraph store. One process does so at a time."""

import logging
from collections.abc import Sequence

from extractor.errors import StorageError
from extractor.storage.database import BUSY_SECONDS, Database
from extractor.storage.locks import Lease
from extractor.storage.outbox import Address, Change, OutboxRows
from extractor.storage.store import LangGraphStore
from extractor.storage.transaction import Transaction

BATCH = 200

log = logging.getLogger(__name__)

Refusals = dict[Address, StorageError]


class Publisher:
    """Publishes the outbox. A row that the store refuses is put off, and never blocks the others."""

    def __init__(self, database: Database, store: LangGraphStore) -> None:
        self._database = database
        self._store = store

    def publish(self, *, wait: bool) -> Refusals:
        """Without `wait`, leave the rows to a publisher that is at work: it looks again before it stops."""
        refusals: Refusals = {}
        with self._database.read() as connection:
            has_work = OutboxRows(self._database, connection).has_due()
        while has_work:
            self._store.open()
            with self._database.lock("publish", BUSY_SECONDS if wait else 0) as lease:
                if lease is None:
                    break
                refusals |= self._publish_due(lease)
            # Every row that existed when we were called is out; later ones have their own callers.
            wait = False
            with self._database.read() as connection:
                has_work = OutboxRows(self._database, connection).has_untried()
        return refusals

    def _publish_due(self, lease: Lease) -> Refusals:
        refusals: Refusals = {}
        after = 0
        while True:
            with self._database.read() as connection:
                changes = OutboxRows(self._database, connection).due(after, BATCH)
            if not changes:
                return refusals
            refusals |= self._apply(changes)
            if not lease.is_held():
                self._repair(changes)
                return refusals
            with self._database.write() as connection:
                rows = OutboxRows(self._database, connection)
                rows.remove([change for change in changes if change.address not in refusals])
                for change in changes:
                    if change.address in refusals:
                        rows.put_off(change)
            if len(changes) < BATCH:
                return refusals
            after = changes[-1].seq

    def _apply(self, changes: Sequence[Change]) -> Refusals:
        """Raises if the store is down as a whole."""
        try:
            self._store.apply({change.address: change.value for change in changes})
        except StorageError as error:
            collection, scope, record_id = changes[0].address
            if len(changes) > 1:
                # Half by half, since some stores also refuse two records that they would take apart.
                middle = len(changes) // 2
                return self._apply(changes[:middle]) | self._apply(changes[middle:])
            # If a read fails too, the store is down and this raises. Otherwise it refuses only this record.
            self._store.values(collection, scope, [record_id])
            log.error("Record %s was refused, and waits while the others go on. %s", record_id, error)
            return {changes[0].address: error}
        return {}

    def _repair(self, changes: Sequence[Change]) -> None:
        """Publish these again: this process lost its lock, and may have overwritten another's newer work."""
        with self._database.write() as connection:
            transaction = Transaction(self._database, connection)
            for collection, scope, record_id in (change.address for change in changes):
                transaction.collection(collection).republish(scope, [record_id])
