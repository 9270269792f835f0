"""What `forget` and `prune` have yet to finish, and the tombstones that they leave."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import CompoundSelect, Select, bindparam, delete, func, literal, or_, select, union

from extractor.records import utc_now
from extractor.records.base import digest
from extractor.storage.conversations import in_scope
from extractor.storage.database import Rows
from extractor.storage.tables import conversations, episodes, erasures, tombstones

_VACUUM = ""
"""In place of a conversation's key, it says that the files have yet to be rewritten."""


@dataclass(frozen=True)
class Selection:
    """The conversations to erase. Every given condition must hold."""

    key: str | None = None
    user: str | None = None
    scope: str | None = None
    before: datetime | None = None
    parts: str | None = None
    """Conversations whose ids begin with this go together with the one that `key` names."""


class ErasureRows(Rows):
    """A request is a random id with the keys of the conversations that it has yet to remove."""

    def count(self, chosen: Selection) -> int:
        return self._connection.scalar(select(func.count()).select_from(_keys(chosen).subquery())) or 0

    def add(self, request: str, chosen: Selection) -> None:
        rows = select(literal(request), _keys(chosen).subquery().c.key)
        self._connection.execute(erasures.insert().from_select(["request", "conversation_key"], rows))

    def requests(self) -> list[str]:
        return list(self._connection.scalars(select(erasures.c.request).distinct()))

    def next_keys(self, request: str, limit: int) -> list[str]:
        key = erasures.c.conversation_key
        query = select(key).where(erasures.c.request == request, key != _VACUUM)
        return list(self._connection.scalars(query.order_by(key).limit(limit)))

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
    if chosen.key:
        named = [column.key == chosen.key]
        if chosen.parts:
            named.append(func.substr(column.conversation_id, 1, len(chosen.parts)) == chosen.parts)
        query = query.where(or_(*named))
    if chosen.before:
        query = query.where(column.occurred_at < chosen.before)
    if not chosen.user:
        return query
    # The first release let a second user take over a conversation, and left the first one's episodes in it.
    holding = select(episodes.c.conversation_key).where(episodes.c.user == chosen.user)
    return union(query.where(column.user == chosen.user), query.where(column.key.in_(holding)))


_FIND = select(tombstones).where(tombstones.c.digest.in_([bindparam(f"d{n}") for n in range(4)]))


class TombstoneRows(Rows):
    """The tombstones: one for each forgotten conversation, user or scope."""

    def leave_for_conversation(self, key: str) -> None:
        self._leave(_of_conversation(key))

    def leave_for_owner(self, scope: str | None, user: str | None) -> None:
        """None stands for every scope, or every user."""
        self._leave(_of_owner(scope, user))

    def lift(self, key: str) -> None:
        self._connection.execute(delete(tombstones).where(tombstones.c.digest == _of_conversation(key)))

    def forbid(self, key: str, scope: str, user: str | None, ended_at: datetime | None) -> bool:
        """Whether a tombstone keeps this conversation out. A forgotten user or scope may have new ones."""
        own = _of_conversation(key)
        marks = (own, _of_owner(scope, None), _of_owner(scope, user), _of_owner(None, user))
        rows = self._connection.execute(_FIND, {f"d{n}": mark for n, mark in enumerate(marks)}).all()
        return any(row.digest == own or (ended_at and ended_at <= row.forgotten_at) for row in rows)

    def _leave(self, mark: str) -> None:
        when = {"forgotten_at": utc_now()}
        row = self._database.insert(tombstones).values(digest=mark, **when)
        self._connection.execute(row.on_conflict_do_update(index_elements=["digest"], set_=when))


def _of_conversation(key: str) -> str:
    return digest("forgotten conversation", key)


def _of_owner(scope: str | None, user: str | None) -> str:
    return digest("forgotten owner", scope, user)
