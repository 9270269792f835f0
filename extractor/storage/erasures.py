"""What `forget` and `prune` have yet to finish, and the tombstones that they leave."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sqlalchemy import CompoundSelect, Select, bindparam, delete, func, literal, or_, select, union

from extractor.records import utc_now
from extractor.records.base import digest
from extractor.records.conversation import PART, Conversation, conversation_key, thread_key
from extractor.storage.conversations import in_scope, is_older_than
from extractor.storage.database import Rows
from extractor.storage.tables import UtcTime, conversations, episodes, erasures, tombstones

Reason = Literal["request", "user", "retention"]
"""Why a conversation goes: it or its scope was named, its user was, or it is old."""

_VACUUM = ""
"""In place of a conversation's key, it says that the files have yet to be rewritten."""
_FIND = select(tombstones).where(tombstones.c.digest.in_(bindparam("marks", expanding=True)))


@dataclass(frozen=True)
class Selection:
    """The conversations to erase. Every given condition must hold."""

    scope: str | None = None
    conversation_id: str | None = None
    """It needs a `scope`. Its parts go with it."""
    user: str | None = None
    before: datetime | None = None

    @property
    def key(self) -> str | None:
        return (
            conversation_key(self.scope, self.conversation_id)
            if self.scope and self.conversation_id
            else None
        )

    @property
    def reason(self) -> Reason:
        return "retention" if self.before else "user" if self.user else "request"


@dataclass(frozen=True)
class Due:
    """Conversations that a request has yet to remove."""

    keys: list[str]
    reason: Reason
    before: datetime | None


class ErasureRows(Rows):
    """A request is a random id with the keys of the conversations that it has yet to remove."""

    def count(self, chosen: Selection) -> int:
        return self._connection.scalar(select(func.count()).select_from(_keys(chosen).subquery())) or 0

    def keys(self, chosen: Selection) -> list[str]:
        return list(self._connection.scalars(_keys(chosen)))

    def episode_ids(self, chosen: Selection) -> list[str]:
        query = select(episodes.c.id).where(episodes.c.conversation_key.in_(_keys(chosen)))
        return list(self._connection.scalars(query))

    def add(self, request: str, chosen: Selection) -> None:
        key = _keys(chosen).subquery().c.key
        rows = select(literal(request), key, literal(chosen.reason), literal(chosen.before, UtcTime))
        self._connection.execute(erasures.insert().from_select(list(erasures.c), rows))

    def requests(self) -> list[str]:
        return list(self._connection.scalars(select(erasures.c.request).distinct()))

    def next_due(self, request: str, limit: int) -> Due | None:
        key = erasures.c.conversation_key
        query = select(erasures).where(erasures.c.request == request, key != _VACUUM)
        rows = self._connection.execute(query.order_by(key).limit(limit)).all()
        return Due([row.conversation_key for row in rows], rows[0].reason, rows[0].before) if rows else None

    def cross_off(self, keys: Sequence[str], request: str | None = None) -> list[str]:
        """From one request, or from all. Returns those that were still listed."""
        listed = delete(erasures).where(erasures.c.conversation_key.in_(keys))
        if request:
            listed = listed.where(erasures.c.request == request)
        return sorted(set(self._connection.scalars(listed.returning(erasures.c.conversation_key))))

    def note_vacuum(self, request: str) -> None:
        row = self._database.insert(erasures).values(request=request, conversation_key=_VACUUM)
        self._connection.execute(row.on_conflict_do_nothing())

    def is_open(self, request: str) -> bool:
        return self._connection.scalar(select(1).where(erasures.c.request == request).limit(1)) is not None

    def close(self, request: str) -> None:
        self._connection.execute(delete(erasures).where(erasures.c.request == request))


def _keys(chosen: Selection) -> "Select[str] | CompoundSelect[str]":
    column = conversations.c
    query = select(column.key).where(*in_scope(chosen.scope))
    if chosen.scope and chosen.conversation_id:
        prefix = chosen.conversation_id + PART
        is_part = func.substr(column.conversation_id, 1, len(prefix)) == prefix
        thread = thread_key(chosen.scope, chosen.conversation_id)
        query = query.where(column.thread_key == thread, or_(column.key == chosen.key, is_part))
    if chosen.before:
        query = query.where(is_older_than(chosen.before))
    if not chosen.user:
        return query
    # Release 0.1 let a second user take over a conversation, and left the first one's episodes in it.
    holding = select(episodes.c.conversation_key).where(episodes.c.user == chosen.user)
    return union(query.where(column.user == chosen.user), query.where(column.key.in_(holding)))


class TombstoneRows(Rows):
    """Hashes of what was erased, so that the next import or a replayed log does not bring it back."""

    def leave_for_conversation(self, key: str) -> None:
        """Its id is closed to everyone."""
        self._leave([_of_conversation(key)])

    def leave_for_users(self, conversation: Conversation, users: set[str | None]) -> None:
        """Its id is closed to these users and to turns that name nobody. Other people may go on with it."""
        marks = [_of_side(conversation.key, user) for user in users | {None}]
        self._leave([*marks, _of_thread(conversation.scope, conversation.id)])

    def leave_for_owner(self, scope: str | None, user: str | None) -> None:
        """Keeps out what is dated earlier than now. None stands for every scope, or every user."""
        self._leave([_of_owner(scope, user)])

    def leave_for_retention(self, conversation: Conversation, before: datetime) -> None:
        """Keeps out that same old conversation, by its date or its text. Its id stays open to new turns."""
        self._leave([_of_pruned(conversation.key)], before)
        if conversation.occurred_at >= conversation.submitted_at:
            self._leave([_of_pruned(conversation.key, conversation.content_hash)], before)

    def lift(self, key: str, user: str | None) -> None:
        marks = (_of_conversation(key), _of_side(key, user), _of_pruned(key))
        self._connection.execute(delete(tombstones).where(tombstones.c.digest.in_(marks)))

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
        return (
            "pruned"
            if same_text in left or (occurred_at and old in left and occurred_at < left[old])
            else None
        )

    def has_forgotten_user(self, scope: str, thread_id: str) -> bool:
        """Whether the thread's history may hold the words of somebody who was forgotten."""
        return bool(self._find([_of_thread(scope, thread_id)]))

    def _find(self, marks: list[str]) -> dict[str, datetime]:
        return {row.digest: row.forgotten_at for row in self._connection.execute(_FIND, {"marks": marks})}

    def _leave(self, marks: Sequence[str], at: datetime | None = None) -> None:
        when = {"forgotten_at": at or utc_now()}
        put = self._database.insert(tombstones).on_conflict_do_update(index_elements=["digest"], set_=when)
        self._connection.execute(put, [{"digest": mark, **when} for mark in sorted(marks)])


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
