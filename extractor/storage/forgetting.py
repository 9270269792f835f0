"""Remove conversations with all that came from them, down to the bytes in the SQLite files."""

import itertools
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, delete, select

from extractor.errors import InputError, StorageError
from extractor.records import DEFAULT_SCOPE
from extractor.records.conversation import Conversation, conversation_key
from extractor.records.report import Removed
from extractor.storage import tombstones
from extractor.storage.catalog import Catalog
from extractor.storage.database import BUSY_SECONDS, Database
from extractor.storage.tables import conversations, transcripts, uses

_PER_TRANSACTION = 100


def selection(conversation_id: str | None, user: str | None, scope: str | None) -> list[ColumnElement[bool]]:
    if "" in (conversation_id, user, scope) or not (conversation_id or user or scope):
        raise InputError("Say what to forget: a conversation, a user or a scope.")
    if conversation_id and user:
        raise InputError("Forget either a conversation or a user, not both at once.")
    if conversation_id:
        return [conversations.c.key == conversation_key(scope or DEFAULT_SCOPE, conversation_id)]
    given = ((conversations.c.user, user), (conversations.c.scope, scope))
    return [column == value for column, value in given if value]


def forget(catalog: Catalog, conversation_id: str | None, user: str | None, scope: str | None) -> Removed:
    where, database = selection(conversation_id, user, scope), catalog.database
    catalog.store.check_owner()
    with database.write() as connection:
        if conversation_id:
            key = conversation_key(scope or DEFAULT_SCOPE, conversation_id)
            catalog.conversations.lock(connection, key)
            tombstones.leave(database, connection, tombstones.of_conversation(key))
            connection.execute(delete(uses).where(uses.c.conversation_key == key))
        else:
            tombstones.leave(database, connection, tombstones.of_owner(scope, user))
            if user:
                in_scope = [uses.c.scope == scope] if scope else []
                connection.execute(delete(uses).where(uses.c.user == user, *in_scope))
            for derived in catalog.derived:
                derived.owner_forgotten(connection, scope, user)
    return _remove(catalog, catalog.conversations.stream(*where), always_scrub=True)


def prune(catalog: Catalog, transcripts_before: datetime | None, episodes_before: datetime | None) -> Removed:
    """Drop what is older than a retention period. A conversation that waits for extraction keeps its text."""
    catalog.store.check_owner()
    removed = Removed()
    if episodes_before:
        removed = _remove(
            catalog, catalog.conversations.stream(conversations.c.occurred_at < episodes_before)
        )
    if transcripts_before:
        old = (conversations.c.occurred_at < transcripts_before, conversations.c.status != "pending")
        keys = select(conversations.c.key).where(*old)
        with catalog.database.write() as connection:
            count = connection.execute(delete(transcripts).where(transcripts.c.key.in_(keys))).rowcount
            count += sum(derived.transcripts_pruned(connection, keys) for derived in catalog.derived)
        if count:
            scrub(catalog.database)
        removed = removed.model_copy(update={"transcripts": removed.transcripts + count})
    return removed


def scrub(database: Database) -> None:
    """Rewrite the files: moving rows between pages leaves copies that secure_delete never sees."""
    for path in sorted(database.folder.glob("*.sqlite")) if database.folder else ():
        with (
            database.reporting_failures(),
            closing(sqlite3.connect(path, timeout=BUSY_SECONDS)) as connection,
        ):
            connection.execute("VACUUM")
            if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise StorageError(
                    f"The records are deleted, but a long read keeps old bytes in {path}-wal. "
                    "Forget again later."
                )


def _remove(catalog: Catalog, chosen: Iterable[Conversation], *, always_scrub: bool = False) -> Removed:
    counts, remaining = [0, 0, 0], iter(chosen)
    while batch := list(itertools.islice(remaining, _PER_TRANSACTION)):
        with catalog.database.write() as connection:
            counts = [a + b for a, b in zip(counts, _remove_batch(catalog, connection, batch), strict=True)]
    catalog.outbox.publish()
    if always_scrub or counts[0]:
        scrub(catalog.database)
    return Removed(conversations=counts[0], transcripts=counts[1], episodes=counts[2])


def _remove_batch(
    catalog: Catalog, connection: Connection, batch: Sequence[Conversation]
) -> tuple[int, int, int]:
    keys, episodes = [conversation.key for conversation in batch], []
    for key in keys:
        catalog.conversations.lock(connection, key)
        tombstones.leave(catalog.database, connection, tombstones.of_conversation(key))
        episodes += catalog.episodes.of_conversation(connection, key)
    catalog.episodes.remove(connection, episodes)
    for derived in catalog.derived:
        derived.conversations_removed(connection, keys)
    connection.execute(delete(uses).where(uses.c.conversation_key.in_(keys)))
    texts = connection.execute(delete(transcripts).where(transcripts.c.key.in_(keys))).rowcount
    rows = connection.execute(delete(conversations).where(conversations.c.key.in_(keys))).rowcount
    return rows, texts, len(episodes)
