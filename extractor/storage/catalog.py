"""The parts of one db, wired together."""

import atexit
import weakref

from sqlalchemy import Connection, insert, select

from extractor.records import Usage, utc_now
from extractor.records.base import digest
from extractor.storage import tables
from extractor.storage.conversations import Conversations
from extractor.storage.database import Database
from extractor.storage.derived import Derived
from extractor.storage.episodes import Episodes
from extractor.storage.index import EpisodeIndex
from extractor.storage.outbox import Outbox
from extractor.storage.store import Store


class Catalog:
    def __init__(self, database: Database, store: Store, index: EpisodeIndex) -> None:
        self.database, self.store, self.index = database, store, index
        self.outbox = Outbox(database, store)
        self.conversations = Conversations(database)
        self.derived: list[Derived] = []
        self.episodes = Episodes(database, index, self.outbox, self.derived)
        _catalogs.add(self)

    def record_usage(self, connection: Connection, scope: str, model: str, usage: Usage) -> None:
        if usage.calls:
            # The scope is hashed, so that totals outlive a forgotten scope without naming it.
            row = {"at": utc_now(), "scope_digest": digest(scope), "model": model, **usage.model_dump()}
            connection.execute(insert(tables.usage), row)

    def hosted_model(self) -> str | None:
        """A model other than a local one that has been called for this db."""
        model = tables.usage.c.model
        with self.database.read() as connection:
            found: str | None = connection.scalar(select(model).where(~model.startswith("local")).limit(1))
        return found

    def close(self) -> None:
        self.store.close()
        self.database.close()


_catalogs: weakref.WeakSet[Catalog] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for catalog in list(_catalogs):
        catalog.close()
