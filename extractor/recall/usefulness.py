"""Learn from use: which episodes were shown where, and how those conversations went."""

import uuid
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, func, select, update

from extractor.errors import NotFoundError
from extractor.records import StoredEpisode, utc_now
from extractor.records.conversation import Conversation, Use, conversation_key
from extractor.storage import tombstones
from extractor.storage.catalog import Catalog
from extractor.storage.tables import uses

# Two imagined neutral uses keep a single verdict from deciding.
PRIOR_USES = 2
RETIRE_AFTER_FAILURES = 5
RETIRE_BELOW = -0.5

_UNJUDGED = select(uses.c.episode_id).where(uses.c.conversation_key == bindparam("key"), ~uses.c.explicit)


class Usefulness:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def record_shown(
        self, shown: Sequence[StoredEpisode], scope: str, conversation_id: str, user: str | None
    ) -> None:
        if not shown:
            return
        key, database = conversation_key(scope, conversation_id), self._catalog.database
        use = {"conversation_key": key, "scope": scope, "conversation_id": conversation_id, "user": user}
        rows = [
            use | {"episode_id": episode.id, "shown_at": utc_now(), "explicit": False} for episode in shown
        ]
        with database.write() as connection:
            if not tombstones.forbids(connection, key, scope, user, None):
                connection.execute(database.insert(uses).on_conflict_do_nothing(), rows)

    def learn_from(
        self, connection: Connection, conversation: Conversation, result: Sequence[StoredEpisode]
    ) -> None:
        """A conversation's outcome counts once for each episode shown in it, and can be revised."""
        if shown := list(connection.scalars(_UNJUDGED, {"key": conversation.key})):
            outcomes = (
                {conversation.outcome} if conversation.outcome else {e.outcome for e in result} - {"unknown"}
            )
            helped = True if outcomes == {"success"} else False if outcomes == {"failure"} else None
            judged = update(uses).where(uses.c.conversation_key == conversation.key, ~uses.c.explicit)
            connection.execute(judged.values(helped=helped))
            self._recount(connection, shown)

    def feedback(self, episode_id: str, helpful: bool, conversation_id: str | None) -> StoredEpisode:
        """With a conversation, it replaces any earlier verdict from there, so repeating it is harmless."""
        database = self._catalog.database
        self._catalog.store.check_owner()
        with database.write() as connection:
            found = self._catalog.episodes.by_ids(connection, [episode_id], lock=True)
            if not found:
                raise NotFoundError(f"There is no episode {episode_id} in {database}.")
            scope, verdict = found[0].scope, {"helped": helpful, "explicit": True}
            key = conversation_key(scope, conversation_id) if conversation_id else uuid.uuid4().hex
            row = database.insert(uses).values(
                episode_id=episode_id,
                conversation_key=key,
                scope=scope,
                conversation_id=conversation_id,
                shown_at=utc_now(),
                **verdict,
            )
            connection.execute(
                row.on_conflict_do_update(index_elements=["episode_id", "conversation_key"], set_=verdict)
            )
            self._recount(connection, [episode_id])
        self._catalog.outbox.publish()
        return self._catalog.episodes.get(episode_id)

    def pardon(self, connection: Connection, episode_id: str) -> None:
        """A restored episode starts afresh, or its next use would retire it again."""
        connection.execute(
            update(uses).where(uses.c.episode_id == episode_id).values(helped=None, explicit=True)
        )

    def uses_of(self, episode_id: str, limit: int) -> list[Use]:
        columns = [uses.c[name] for name in Use.model_fields]
        query = (
            select(*columns)
            .where(uses.c.episode_id == episode_id)
            .order_by(uses.c.shown_at.desc())
            .limit(limit)
        )
        with self._catalog.database.read() as connection:
            return [Use(**row._asdict()) for row in connection.execute(query)]

    def _recount(self, connection: Connection, episode_ids: Sequence[str]) -> None:
        changed = []
        for episode in self._catalog.episodes.by_ids(connection, episode_ids, lock=True):
            tally = (
                select(uses.c.helped, func.count())
                .where(uses.c.episode_id == episode.id)
                .group_by(uses.c.helped)
            )
            counts = {row[0]: row[1] for row in connection.execute(tally)}
            good, bad = counts.get(True, 0), counts.get(False, 0)
            values: dict[str, object] = {
                "usefulness": (usefulness := (good - bad) / (good + bad + PRIOR_USES))
            }
            if episode.state == "active" and bad >= RETIRE_AFTER_FAILURES and usefulness <= RETIRE_BELOW:
                reason = (
                    f"It came before a failure in {bad} of the {good + bad} conversations that showed it."
                )
                values |= {"state": "retired", "state_reason": reason}
            if usefulness != episode.usefulness:
                changed.append(episode.model_copy(update=values))
        self._catalog.episodes.change(connection, changed)
