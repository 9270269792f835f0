"""Which episode was shown in which conversation, and whether it helped."""

import uuid
from collections.abc import Sequence

from sqlalchemy import bindparam, func, select

from extractor.records import StoredEpisode, utc_now
from extractor.records.conversation import Use, conversation_key
from extractor.storage.database import Rows
from extractor.storage.tables import uses

_UNRATED = select(uses.c.episode_id).where(uses.c.conversation_key == bindparam("key"), ~uses.c.explicit)


class UseRows(Rows):
    """Uses of episodes. An `explicit` one was rated by someone, and any other by how its chat ended."""

    def add_shown(self, ids: Sequence[str], scope: str, conversation_id: str, user: str | None) -> None:
        """A lesson's id goes into `episode_id` too."""
        use = {
            "conversation_key": conversation_key(scope, conversation_id),
            "scope": scope,
            "conversation_id": conversation_id,
            "user": user,
            "shown_at": utc_now(),
            "explicit": False,
        }
        rows = [use | {"episode_id": name} for name in ids]
        self._connection.execute(self._database.insert(uses).on_conflict_do_nothing(), rows)

    def unrated_in(self, key: str) -> list[str]:
        """The episodes shown in a conversation that nobody has rated there."""
        return list(self._connection.scalars(_UNRATED, {"key": key}))

    def rate_by_outcome(self, key: str, helped: bool | None) -> None:
        self._update(uses, uses.c.conversation_key == key, ~uses.c.explicit, helped=helped)

    def rate(self, episode: StoredEpisode, helped: bool, conversation_id: str | None) -> None:
        """With a conversation, it replaces any earlier rating from there."""
        rating = {"helped": helped, "explicit": True}
        key = conversation_key(episode.scope, conversation_id) if conversation_id else uuid.uuid4().hex
        row = self._database.insert(uses).values(
            episode_id=episode.id,
            conversation_key=key,
            scope=episode.scope,
            conversation_id=conversation_id,
            shown_at=utc_now(),
            **rating,
        )
        self._connection.execute(row.on_conflict_do_update(index_elements=uses.primary_key, set_=rating))

    def pardon(self, episode_id: str) -> None:
        """A person has restored the episode despite its ratings, so those cannot retire it again."""
        self._update(uses, uses.c.episode_id == episode_id, uses.c.helped.is_not(None), pardoned=True)

    def tally(self, episode_id: str, *, explicit: bool = False) -> tuple[int, int, int]:
        """How often it helped, how often it did not, and how many of those failures are pardoned.

        With `explicit`, only ratings count, and not how conversations ended.
        """
        query = select(uses.c.helped, uses.c.pardoned, func.count()).where(uses.c.episode_id == episode_id)
        query = (query.where(uses.c.explicit) if explicit else query).group_by(uses.c.helped, uses.c.pardoned)
        rows = self._connection.execute(query).all()
        good, bad = (sum(count for helped, _, count in rows if helped is side) for side in (True, False))
        return good, bad, sum(count for helped, pardoned, count in rows if pardoned and helped is False)

    def rated(self) -> list[str]:
        """The episodes that have had feedback."""
        return list(self._connection.scalars(select(uses.c.episode_id).where(uses.c.explicit).distinct()))

    def latest(self, episode_id: str, limit: int) -> list[Use]:
        query = select(*(uses.c[name] for name in Use.model_fields)).where(uses.c.episode_id == episode_id)
        rows = self._connection.execute(query.order_by(uses.c.shown_at.desc()).limit(limit))
        return [Use(**row._asdict()) for row in rows]
