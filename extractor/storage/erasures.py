"""What `forget` and `prune` have yet to finish, and the tombstones that they leave."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sqlalchemy import Select, bindparam, delete, literal, or_, select

from extractor.records import utc_now
from extractor.records.base import digest
from extractor.records.conversation import Conversation, thread_key
from extractor.storage.conversations import in_scope, is_part_of
from extractor.storage.database import Rows, where_given
from extractor.storage.episodes import Owner
from extractor.storage.tables import conversations, episodes, erasures, tombstones

_VACUUM = ""
"""In place of a conversation's key, it says that the files have yet to be rewritten."""
_FIND = select(tombstones).where(tombstones.c.digest.in_(bindparam("marks", expanding=True)))


@dataclass(frozen=True)
class Selection:
    """The conversations to forget: one with its parts, or those of a user, a scope or both."""

    scope: str | None
    conversation_id: str | None = None
    key: str | None = None
    user: str | None = None


class ErasureRows(Rows):
    """A request is a random id with the keys of the conversations that it has yet to remove."""

    def keys(self, chosen: Selection) -> list[str]:
        return list(self._connection.scalars(_keys(chosen)))

    def add(self, request: str, chosen: Selection) -> None:
        rows = select(literal(request), _keys(chosen).subquery().c.key)
        self._connection.execute(erasures.insert().from_select(list(erasures.c), rows))

    def requests(self) -> list[str]:
        return list(self._connection.scalars(select(erasures.c.request).distinct()))

    def listed(self, request: str) -> list[str]:
        key = erasures.c.conversation_key
        query = select(key).where(erasures.c.request == request, key != _VACUUM).order_by(key)
        return list(self._connection.scalars(query))

    def cross_off(self, keys: Sequence[str], request: str | None = None) -> list[str]:
        """From one request, or from all. Returns those that were still listed."""
        key = erasures.c.conversation_key
        listed = delete(erasures).where(key.in_(keys), *where_given(erasures, request=request))
        return list(self._connection.scalars(listed.returning(key)))

    def note_vacuum(self, request: str) -> None:
        row = self._database.insert(erasures).values(request=request, conversation_key=_VACUUM)
        self._connection.execute(row.on_conflict_do_nothing())

    def close(self, request: str) -> None:
        self._remove(erasures, erasures.c.request == request)


def _keys(chosen: Selection) -> "Select[str]":
    column = conversations.c
    query = select(column.key).where(*in_scope(chosen.scope))
    if chosen.scope and chosen.conversation_id:
        return query.where(is_part_of(chosen.scope, chosen.conversation_id))
    if chosen.user:
        # Release 0.1 let a second user take over a conversation, and left the first one's episodes in it.
        holding = select(episodes.c.conversation_key).where(episodes.c.user == chosen.user)
        return query.where(or_(column.user == chosen.user, column.key.in_(holding)))
    return query


class TombstoneRows(Rows):
    """Hashes of what was erased, so that the next import or a replayed log does not bring it back."""

    def leave_for_conversation(self, key: str) -> None:
        """Its id is closed to everyone."""
        self._leave([_of_conversation(key)], utc_now())

    def leave_for_forgotten(self, gone: Sequence[Conversation], their_episodes: Sequence[Owner]) -> None:
        """Each id is closed to its users and to turns that name nobody. Other people may go on with it."""
        marks = [_of_side(episode.conversation_key, episode.user) for episode in their_episodes]
        for one in gone:
            own = _of_side(one.key, one.user) if one.user else _of_conversation(one.key)
            marks += [own, _of_side(one.key, None), _of_thread(one.scope, one.id)]
        self._leave(marks, utc_now())

    def leave_for_owner(self, scope: str | None, user: str | None) -> None:
        """Keeps out what is dated earlier than now. None stands for every scope, or every user."""
        self._leave([_of_owner(scope, user)], utc_now())

    def leave_for_pruned(self, gone: Sequence[Conversation], before: datetime) -> None:
        """Keeps out the same old conversation, by its date or else its text. Its id is open to new turns."""
        undated = [_of_pruned(c.key, c.content_hash) for c in gone if c.occurred_at >= c.submitted_at]
        self._leave([*(_of_pruned(conversation.key) for conversation in gone), *undated], before)

    def lift(self, key: str, user: str | None) -> None:
        marks = (_of_conversation(key), _of_side(key, user), _of_pruned(key))
        self._remove(tombstones, tombstones.c.digest.in_(marks))

    def forbid(
        self,
        key: str,
        scope: str,
        user: str | None,
        dated: datetime | None,
        *,
        occurred_at: datetime | None = None,
        content_hash: str | None = None,
    ) -> Literal["forgotten", "pruned"] | None:
        """Why a tombstone keeps a record of this conversation out, if one does.

        `dated` is the last moment at which the record was written, or None for one that is new. Retention
        goes by `occurred_at`, where that is earlier.
        """
        owners = (_of_owner(scope, None), _of_owner(scope, user), _of_owner(None, user))
        closed = (_of_conversation(key), _of_side(key, user))
        old, same_text = _of_pruned(key), _of_pruned(key, content_hash or "no text")
        left = self._find([*owners, *closed, old, same_text])
        if left.keys() & closed or (dated and any(dated <= left[mark] for mark in left.keys() & owners)):
            return "forgotten"
        occurred_at = occurred_at or dated
        is_too_old = occurred_at and old in left and occurred_at < left[old]
        return "pruned" if is_too_old or same_text in left else None

    def has_forgotten_user(self, scope: str, thread_id: str) -> bool:
        """Whether the thread's history may hold the words of somebody who was forgotten."""
        return bool(self._find([_of_thread(scope, thread_id)]))

    def _find(self, marks: list[str]) -> dict[str, datetime]:
        return {row.digest: row.forgotten_at for row in self._connection.execute(_FIND, {"marks": marks})}

    def _leave(self, marks: Iterable[str], at: datetime) -> None:
        if rows := [{"digest": mark, "forgotten_at": at} for mark in sorted(set(marks))]:
            self._put(tombstones, rows)


def _of_conversation(key: str) -> str:
    return digest("forgotten conversation", key)


def _of_side(key: str, user: str | None) -> str:
    return digest("forgotten side", key, user)


def _of_thread(scope: str, conversation_id: str) -> str:
    return digest("forgotten speaker", thread_key(scope, conversation_id))


def _of_owner(scope: str | None, user: str | None) -> str:
    return digest("forgotten owner", scope, user)


def _of_pruned(key: str, content_hash: str | None = None) -> str:
    return digest("pruned conversation", key, content_hash)
