"""Episodes in the catalog. Only the commit stage changes them."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from sqlalchemy import ColumnElement, Select, Table, bindparam, delete, insert, select, tuple_, update

from extractor.errors import NotFoundError
from extractor.records import EpisodeState, Filters, StoredEpisode
from extractor.records.conversation import conversation_key
from extractor.records.filters import labels
from extractor.storage.database import PAGE, where_given
from extractor.storage.store import PublishedRows
from extractor.storage.tables import episodes

EPISODES = "episodes"

_OF_CONVERSATION = select(episodes.c.record).where(episodes.c.conversation_key == bindparam("key"))
_ADD = insert(episodes)
_CHANGE = update(episodes).where(episodes.c.id == bindparam("episode_id"))
_COPIED = [column.name for column in episodes.c if column.name in StoredEpisode.model_fields]
_NEWEST_FIRST = (episodes.c.occurred_at.desc(), episodes.c.id.desc())


class Owner(NamedTuple):
    """Whose an episode is. It comes from the columns, so that a damaged episode can still be erased."""

    id: str
    conversation_key: str
    user: str | None


class EpisodeRows(PublishedRows):
    """The episodes' table. Each change also writes to the outbox."""

    def add(self, new: Sequence[StoredEpisode]) -> None:
        if new:
            self._connection.execute(_ADD, [_row(episode) for episode in new])
            self._publish(new)

    def change(self, changed: Sequence[StoredEpisode]) -> None:
        if changed:
            self._connection.execute(_CHANGE, [_row(one) | {"episode_id": one.id} for one in changed])
            self._publish(changed)

    def remove(self, ids: Sequence[str]) -> None:
        chosen = delete(episodes).where(episodes.c.id.in_(ids)).returning(episodes.c.scope, episodes.c.id)
        self._outbox.add(EPISODES, {(row.scope, row.id): None for row in self._connection.execute(chosen)})

    def republish(self, scope: str, ids: Sequence[str]) -> int:
        self._outbox.add(EPISODES, {(scope, episode_id): None for episode_id in ids})
        self._publish(found := self.by_ids(ids, lock=True))
        return sum(episode.state == "active" for episode in found)

    def get(self, episode_id: str, *, lock: bool = False) -> StoredEpisode:
        if found := self.by_ids([episode_id], lock=lock):
            return found[0]
        raise NotFoundError(f"There is no episode {episode_id} in {self._database}.")

    def by_ids(self, ids: Sequence[str], *, lock: bool = False) -> list[StoredEpisode]:
        """In the order of their ids, so that two transactions lock them in the same order."""
        query = select(episodes.c.record).where(episodes.c.id.in_(ids)).order_by(episodes.c.id)
        return self._records(StoredEpisode, query.with_for_update() if lock else query) if ids else []

    def owners(self, keys: Sequence[str]) -> list[Owner]:
        """The episodes of these conversations."""
        query = select(*episodes.c[Owner._fields]).where(episodes.c.conversation_key.in_(keys))
        return [Owner(*row) for row in self._connection.execute(query)]

    def of_conversation(self, key: str) -> list[StoredEpisode]:
        return in_order(self._records(StoredEpisode, _OF_CONVERSATION, key=key))

    def listing(self, filters: Filters, limit: int | None, offset: int = 0) -> list[StoredEpisode]:
        return self._records(StoredEpisode, _newest_first(filters).limit(limit).offset(offset))

    def page(self, filters: Filters, after: StoredEpisode | None) -> list[StoredEpisode]:
        query = _newest_first(filters).limit(PAGE)
        if after:
            query = query.where(tuple_(episodes.c.occurred_at, episodes.c.id) < (after.occurred_at, after.id))
        return self._records(StoredEpisode, query)

    def scopes(self) -> list[str]:
        return list(self._connection.scalars(select(episodes.c.scope).distinct()))

    def count(self, filters: Filters) -> int:
        return self._count(episodes, *conditions(filters))

    def count_by_state(self, scope: str | None) -> dict[str, int]:
        return {one: self.count(Filters(scope=scope, states=(one,))) for one in get_args(EpisodeState)}

    def count_agreement(self, scope: str | None) -> tuple[int, int]:
        """How often the model's own verdict matched an outcome supplied later, and out of how many."""
        where = conditions(Filters(scope=scope))
        right, wrong = (
            self._count(episodes, episodes.c.model_agreed == one, *where) for one in (True, False)
        )
        return right, right + wrong

    def _publish(self, current: Sequence[StoredEpisode]) -> None:
        """The store holds active episodes only, so code that reads it directly meets no flagged one."""
        values = {
            (e.scope, e.id): e.model_dump(mode="json") if e.state == "active" else None for e in current
        }
        self._outbox.add(EPISODES, values)


def in_order(found: Sequence[StoredEpisode]) -> list[StoredEpisode]:
    """As they come in their conversation."""
    return sorted(found, key=lambda episode: (episode.first_message, episode.id))


def _newest_first(filters: Filters) -> Select[str]:
    return select(episodes.c.record).where(*conditions(filters)).order_by(*_NEWEST_FIRST)


def conditions(filters: Filters) -> list[ColumnElement[bool]]:
    column = episodes.c
    equal = filters.model_dump(include={"scope", "user", "approved", "conversation_id"})
    found = where_given(episodes, **equal) + in_period(episodes, filters)
    found += [column.labels.contains(label) for label in labels(filters.tags, filters.metadata)]
    if filters.outcomes:
        found.append(column.outcome.in_(filters.outcomes))
    if filters.states:
        found.append(column.state.in_(filters.states))
    if filters.exclude_conversation:
        found.append(column.conversation_id != filters.exclude_conversation)
    return found


def in_period(table: Table, filters: Filters) -> list[ColumnElement[bool]]:
    since = [table.c.occurred_at >= filters.since] if filters.since else []
    until = [table.c.occurred_at < filters.until] if filters.until else []
    return since + until


def _row(episode: StoredEpisode) -> dict[str, object]:
    return {name: getattr(episode, name) for name in _COPIED} | {
        "conversation_key": conversation_key(episode.scope, episode.conversation_id),
        "labels": " ".join(sorted(labels(episode.tags, episode.metadata))),
        "model_agreed": _model_agreed(episode),
        "record": episode.model_dump_json(),
    }


def _model_agreed(episode: StoredEpisode) -> bool | None:
    verdicts = (episode.unaided_outcome, episode.outcome)
    if episode.outcome_source != "supplied" or None in verdicts or "unknown" in verdicts:
        return None
    return (episode.unaided_outcome == "success") == (episode.outcome == "success")
