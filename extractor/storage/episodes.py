"""Episodes in the catalog. Each change reaches the index and the outbox in the same transaction."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, insert, select, tuple_, update

from extractor.errors import InputError, NotFoundError
from extractor.records import Filters, StoredEpisode
from extractor.records.conversation import conversation_key
from extractor.records.filters import labels
from extractor.storage.database import Database
from extractor.storage.derived import Derived
from extractor.storage.index import EpisodeIndex
from extractor.storage.outbox import Outbox
from extractor.storage.store import EPISODES
from extractor.storage.tables import episodes, uses

PAGE = 500

_OF_CONVERSATION = select(episodes.c.record).where(episodes.c.conversation_key == bindparam("key"))
_CHANGE = update(episodes).where(episodes.c.id == bindparam("episode_id"))
_NEWEST_FIRST = (episodes.c.occurred_at.desc(), episodes.c.id.desc())


class Episodes:
    def __init__(
        self, database: Database, index: EpisodeIndex, outbox: Outbox, derived: Sequence[Derived]
    ) -> None:
        self._database, self._index, self._outbox, self._derived = database, index, outbox, derived

    def add(self, connection: Connection, new: Sequence[StoredEpisode], entries: Sequence[Any]) -> None:
        if new:
            connection.execute(insert(episodes), [_row(episode) for episode in new])
            self._index.write(connection, entries)
            self.republish(connection, new)

    def change(
        self, connection: Connection, changed: Sequence[StoredEpisode], entries: Sequence[Any] | None = None
    ) -> None:
        """Pass index `entries` when the text changed."""
        if not changed:
            return
        connection.execute(_CHANGE, [_row(episode) | {"episode_id": episode.id} for episode in changed])
        if entries is None:
            self._index.update(connection, changed)
        else:
            self._index.write(connection, entries)
        self.republish(connection, changed)
        self._tell_derived(connection, changed)

    def remove(self, connection: Connection, gone: Sequence[StoredEpisode]) -> None:
        if not gone:
            return
        ids = [episode.id for episode in gone]
        connection.execute(delete(episodes).where(episodes.c.id.in_(ids)))
        connection.execute(delete(uses).where(uses.c.episode_id.in_(ids)))
        self._index.remove(connection, ids)
        self._outbox.add(connection, EPISODES, {(episode.scope, episode.id): None for episode in gone})
        self._tell_derived(connection, gone)

    def republish(self, connection: Connection, current: Sequence[StoredEpisode]) -> None:
        """The store holds active episodes only, so code that reads it directly meets no flagged one."""
        values = {
            (e.scope, e.id): e.model_dump(mode="json") if e.state == "active" else None for e in current
        }
        self._outbox.add(connection, EPISODES, values)

    def of_conversation(self, connection: Connection, key: str) -> list[StoredEpisode]:
        found = map(StoredEpisode.model_validate_json, connection.scalars(_OF_CONVERSATION, {"key": key}))
        return sorted(found, key=lambda episode: (episode.first_message, episode.id))

    def by_ids(
        self, connection: Connection, ids: Sequence[str], *, lock: bool = False
    ) -> list[StoredEpisode]:
        query = select(episodes.c.record).where(episodes.c.id.in_(ids)).order_by(episodes.c.id)
        records = connection.scalars(query.with_for_update() if lock else query)
        return [StoredEpisode.model_validate_json(record) for record in records]

    def get(self, episode_id: str) -> StoredEpisode:
        with self._database.read() as connection:
            if found := self.by_ids(connection, [episode_id]):
                return found[0]
        raise NotFoundError(f"There is no episode {episode_id} in {self._database}.")

    def page(self, filters: Filters, limit: int | None, offset: int = 0) -> list[StoredEpisode]:
        if (limit or 0) < 0 or offset < 0:
            raise InputError("limit and offset cannot be negative.")
        query = select(episodes.c.record).where(*conditions(filters)).order_by(*_NEWEST_FIRST)
        with self._database.read() as connection:
            records = connection.scalars(query.limit(limit).offset(offset))
            return [StoredEpisode.model_validate_json(record) for record in records]

    def stream(self, filters: Filters) -> Iterator[StoredEpisode]:
        """Newest first, a page at a time, with no transaction held while the caller works."""
        query = select(episodes.c.record).where(*conditions(filters)).order_by(*_NEWEST_FIRST).limit(PAGE)
        remaining = query
        while True:
            with self._database.read() as connection:
                page = [StoredEpisode.model_validate_json(record) for record in connection.scalars(remaining)]
            yield from page
            if len(page) < PAGE:
                return
            remaining = query.where(
                tuple_(episodes.c.occurred_at, episodes.c.id) < (page[-1].occurred_at, page[-1].id)
            )

    def count(self, filters: Filters) -> int:
        with self._database.read() as connection:
            return (
                connection.scalar(select(func.count()).select_from(episodes).where(*conditions(filters))) or 0
            )

    def _tell_derived(self, connection: Connection, touched: Sequence[StoredEpisode]) -> None:
        for derived in self._derived:
            derived.episodes_changed(connection, [episode.id for episode in touched])


def conditions(filters: Filters) -> list[ColumnElement[bool]]:
    column = episodes.c
    equal = {
        column.scope: filters.scope,
        column.user: filters.user,
        column.approved: filters.approved,
        column.conversation_id: filters.conversation_id,
    }
    found = [name == value for name, value in equal.items() if value is not None]
    found += [column.labels.contains(label) for label in labels(filters.tags, filters.metadata)]
    if filters.outcomes:
        found.append(column.outcome.in_(filters.outcomes))
    if filters.states:
        found.append(column.state.in_(filters.states))
    if filters.since:
        found.append(column.occurred_at >= filters.since)
    if filters.until:
        found.append(column.occurred_at < filters.until)
    if filters.exclude_conversation:
        found.append(column.conversation_id != filters.exclude_conversation)
    return found


def _row(episode: StoredEpisode) -> dict[str, object]:
    copied = (
        "id",
        "scope",
        "conversation_id",
        "user",
        "outcome",
        "state",
        "approved",
        "usefulness",
        "occurred_at",
    )
    return {name: getattr(episode, name) for name in copied} | {
        "conversation_key": conversation_key(episode.scope, episode.conversation_id),
        "labels": " ".join(sorted(labels(episode.tags, episode.metadata))),
        "record": episode.model_dump_json(),
    }
