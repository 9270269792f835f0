"""The catalog: the tables that record everything in a db. Every transaction on them starts here.

with catalog.write() as transaction:
    transaction.settings.put("name", "value")
    transaction.rows(SessionRows).end(digest, expires_at)
"""

import itertools
import logging
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection

from extractor.errors import StorageError
from extractor.records import Filters, StoredEpisode, Transcript
from extractor.storage.browsing import BrowsingRows
from extractor.storage.conversations import ConversationRows
from extractor.storage.database import BUSY_SECONDS, PAGE, Database, Lease, SettingRows
from extractor.storage.dependents import DependentRows
from extractor.storage.episodes import EPISODES, EpisodeRows
from extractor.storage.erasures import ErasureRows, TombstoneRows
from extractor.storage.folder import FolderDatabase
from extractor.storage.learning import LESSONS, PREFERENCES, LessonRows, PreferenceRows
from extractor.storage.postgres import PostgresDatabase
from extractor.storage.store import Address, Change, LangGraphStore, OutboxRows, PublishedRows
from extractor.storage.transcripts import TaskRows, TranscriptRows
from extractor.storage.usage import UsageRows
from extractor.storage.uses import UseRows

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

PUBLISHED_AT_ONCE = 200
SAMPLE = 50
"""A store that has none of this many episodes counts as emptied."""

Item = TypeVar("Item")
Refusals = dict[Address, StorageError]

_ACTIVE = Filters(scope=None, states=("active",))

log = logging.getLogger(__name__)


def database_at(location: str | os.PathLike[str]) -> Database:
    """A folder, or Postgres for a URL. Nothing is opened until it is used."""
    if isinstance(location, str) and "://" in location:
        return PostgresDatabase(location)
    return FolderDatabase(location)


class Transaction:
    """The way to each table. It is valid only inside the `with` block that gave it."""

    def __init__(self, database: Database, connection: Connection) -> None:
        self._database = database
        self._connection = connection
        self.outbox = OutboxRows(database, connection)
        self.conversations = ConversationRows(database, connection)
        self.episodes = EpisodeRows(database, connection, self.outbox)
        self.lessons = LessonRows(database, connection, self.outbox)
        self.preferences = PreferenceRows(database, connection, self.outbox)
        self.transcripts = TranscriptRows(database, connection)
        self.tasks = TaskRows(database, connection)
        self.uses = UseRows(database, connection)
        self.usage = UsageRows(database, connection)
        self.tombstones = TombstoneRows(database, connection)
        self.erasures = ErasureRows(database, connection)
        self.dependents = DependentRows(database, connection)
        self.settings = SettingRows(database, connection)
        self.browsing = BrowsingRows(database, connection)

    def rows(self, kind: Callable[[Database, Connection], Item]) -> Item:
        """A table that only one feature uses, such as `rows(SessionRows)`."""
        return kind(self._database, self._connection)

    def collection(self, name: str) -> PublishedRows:
        return {EPISODES: self.episodes, LESSONS: self.lessons, PREFERENCES: self.preferences}[name]

    def transcript_or_task_log(self, key: str) -> Transcript | None:
        return self.transcripts.get(key) or self.tasks.as_transcript(key)

    def begin_snapshot(self) -> None:
        """Make the following reads see one moment. It must be a read's first call."""
        self._database.begin_snapshot(self._connection)


class Catalog:
    """Opens transactions, and keeps the LangGraph store in step with them."""

    def __init__(self, database: Database, users_store: "BaseStore | None" = None) -> None:
        self.database = database
        self.store = LangGraphStore(database, users_store)
        self.on_first_use: list[Callable[[], None]] = []
        """Each is called once, before the first transaction, to finish what a crash left undone."""
        self.location = str(database)
        """The db's folder, or its URL without the password."""
        weakref.finalize(self, database.disconnect)

    def __str__(self) -> str:
        return self.location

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
            try:
                task()
            except StorageError:
                self.on_first_use.append(task)  # An outage passes, and the next use must finish the work.
                raise

    # Publishing

    def open_store(self) -> "BaseStore":
        self.prepare_store()
        return self.store.open()

    def prepare_store(self) -> None:
        """Check the store's owner, and refill a user's store that has lost its items."""
        self.store.check_owner()
        if not self.store.is_inspected:
            self.store.is_inspected = True
            try:
                self._refill_emptied_store()
            except StorageError:
                self.store.is_inspected = False
                raise

    def publish(self, *, wait: bool = True, awaited: Collection[str] = ()) -> None:
        """Carry the outbox's rows to the store. One process does so at a time.

        Without `wait`, the rows are left to a publisher that is at work: it looks again before it stops.
        A record that the store refuses is tried again later, and raises only if its id is `awaited`.
        """
        refusals: Refusals = {}
        with self.read() as transaction:
            has_work = transaction.outbox.has_due()
        while has_work:
            self.open_store()
            with self.database.lock("publish", BUSY_SECONDS if wait else 0) as lease:
                if lease is None:
                    break
                refusals |= self._publish_due(lease)
            # Every row that existed when we were called is out; later ones have their own callers.
            wait = False
            with self.read() as transaction:
                has_work = transaction.outbox.has_untried()
        for address, error in refusals.items():
            if address.record_id in awaited:
                raise error

    def publish_deletions(self) -> None:
        """Raises unless the store is rid of every record that has been deleted."""
        with self.write() as transaction:
            deleted = transaction.outbox.hurry_deletions()
        self.publish(awaited=deleted)

    def republish(self) -> int:
        """Fill a store that has lost its items. Returns how many records it then holds."""
        episodes: Iterator[StoredEpisode] = self.stream(lambda t, after: t.episodes.page(_ACTIVE, after))
        lessons: Iterator[Address] = self.stream(lambda t, after: t.lessons.page(None, after))
        preferences: Iterator[Address] = self.stream(lambda t, after: t.preferences.page(None, after))
        addresses = itertools.chain(
            (Address(EPISODES, e.scope, e.id) for e in episodes), lessons, preferences
        )
        count = 0
        while page := list(itertools.islice(addresses, PAGE)):
            count += self._queue_again(page)
            self.publish(awaited={address.record_id for address in page})
        return count

    def _publish_due(self, lease: Lease) -> Refusals:
        refusals: Refusals = {}
        after = 0
        while True:
            with self.read() as transaction:
                changes = transaction.outbox.due(after, PUBLISHED_AT_ONCE)
            if not changes:
                return refusals
            refusals |= self._apply(changes)
            if not lease.is_held():
                # Another publisher has taken over, and this one may have overwritten its newer work.
                self._queue_again([change.address for change in changes])
                return refusals
            with self.write() as transaction:
                transaction.outbox.remove([change for change in changes if change.address not in refusals])
                for change in changes:
                    if change.address in refusals:
                        transaction.outbox.put_off(change)
            if len(changes) < PUBLISHED_AT_ONCE:
                return refusals
            after = changes[-1].seq

    def _apply(self, changes: Sequence[Change]) -> Refusals:
        """Raises if the store is down as a whole."""
        try:
            self.store.apply({change.address: change.value for change in changes})
        except StorageError as error:
            collection, scope, record_id = changes[0].address
            if len(changes) > 1:
                # Half by half, since some stores also refuse two records that they would take apart.
                middle = len(changes) // 2
                return self._apply(changes[:middle]) | self._apply(changes[middle:])
            # If a read fails too, the store is down and this raises. Otherwise it refuses only this record.
            self.store.values(collection, scope, [record_id])
            log.error("Record %s was refused, and waits while the others go on. %s", record_id, error)
            return {changes[0].address: error}
        return {}

    def _queue_again(self, addresses: Sequence[Address]) -> int:
        """Put these records into the outbox as they are now. Returns how many the store is to hold."""
        groups = itertools.groupby(sorted(addresses), lambda one: one[:2])
        with self.write(publish=False) as transaction:
            return sum(
                transaction.collection(collection).republish(scope, [one.record_id for one in group])
                for (collection, scope), group in groups
            )

    def _refill_emptied_store(self) -> None:
        """A lasting store that is empty may have been emptied on purpose, so that one only gets a warning."""
        with self.read() as transaction:
            sample = transaction.episodes.listing(_ACTIVE, SAMPLE)
            published = transaction.outbox.without_rows([episode.id for episode in sample])
        expected = [episode for episode in sample if episode.id in published]
        if not expected or any(self.store.values(EPISODES, e.scope, [e.id]) for e in expected):
            return
        if self.store.forgets_at_restart:
            log.info("The store was empty, and has %d records again.", self.republish())
        else:
            log.warning(
                "The store lacks the episodes of the db at %s, so recall will not find them. "
                "`memory.republish()` or `episodes republish` puts them back.",
                self,
            )
