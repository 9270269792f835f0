"""Conversations in the catalog."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Row, bindparam, exists, func, insert, or_, select, update

from extractor.errors import NotFoundError
from extractor.records import Filters
from extractor.records.conversation import PART, PROMPT_VERSION, Conversation, conversation_key, thread_key
from extractor.storage.database import PAGE, Rows, where_given
from extractor.storage.episodes import conditions, in_period
from extractor.storage.tables import conversations, episodes, transcripts

Conditions = list[ColumnElement[bool]]

_column = conversations.c
_GET = select(conversations).where(_column.key == bindparam("key"))
_OF_THREAD = select(conversations).where(_column.thread_key == bindparam("key"))
_ADD = insert(conversations)
_CHANGE = update(conversations).where(_column.key == bindparam("conversation_key"))
_CHANGE_IF_CURRENT = _CHANGE.where(
    _column.version == bindparam("seen_version"), _column.content_hash == bindparam("seen_hash")
)
WAS_READ = or_(_column.status != "pending", _column.is_rewrite)
HAS_TRANSCRIPT = exists().where(transcripts.c.key == _column.key)


class ConversationRows(Rows):
    """A conversation's entry: its owner, its status and its place in the queue."""

    def get(self, key: str) -> Conversation | None:
        row = self._connection.execute(_GET, {"key": key}).first()
        return to_conversation(row) if row else None

    def named(self, scope: str, conversation_id: str) -> Conversation:
        if found := self.get(conversation_key(scope, str(conversation_id))):
            return found
        raise NotFoundError(f"There is no conversation {conversation_id} in scope {scope}.")

    def lock(self, key: str) -> Conversation | None:
        """Begin every change to a conversation or its episodes with this."""
        # Not a row lock: the row may not exist yet.
        self._database.serialise(self._connection, key)
        return self.get(key)

    def lock_if_current(self, seen: Conversation) -> Conversation | None:
        """None when it was forgotten or replaced since `seen` was read."""
        now = self.lock(seen.key)
        return now if now and now.has_transcript_of(seen) else None

    def save(self, conversation: Conversation, *, is_new: bool) -> None:
        row = conversation.model_dump(exclude={"id"}) | {"conversation_id": conversation.id}
        if is_new:
            keys = {"key": conversation.key, "thread_key": thread_key(conversation.scope, conversation.id)}
            self._connection.execute(_ADD, row | keys)
        else:
            self.change(conversation.key, **row)

    def change(self, key: str, /, **values: object) -> None:
        self._connection.execute(_CHANGE, {"conversation_key": key, **values})

    def change_if_current(self, seen: Conversation, /, **values: object) -> bool:
        """Lock and change it without reading it. False when it was forgotten or replaced since `seen`."""
        self._database.serialise(self._connection, seen.key)
        read = {"conversation_key": seen.key, "seen_version": seen.version, "seen_hash": seen.content_hash}
        return self._connection.execute(_CHANGE_IF_CURRENT, read | values).rowcount > 0

    def remove(self, keys: Sequence[str]) -> int:
        return self._remove(conversations, _column.key.in_(keys))

    def of_thread(self, key: str) -> list[Conversation]:
        """A conversation and its parts, by their `thread_key`."""
        return [to_conversation(row) for row in self._connection.execute(_OF_THREAD, {"key": key})]

    def scopes_with(self, conversation_id: str) -> list[str]:
        query = select(_column.scope).where(_column.conversation_id == conversation_id)
        return sorted(self._connection.scalars(query))

    def keys_older_than(self, moment: datetime) -> list[str]:
        return sorted(self._connection.scalars(select(_column.key).where(_column.occurred_at < moment)))

    def page(self, scope: str | None, after: Conversation | None) -> list[Conversation]:
        return self._page(in_scope(scope), after)

    def stale_page(
        self, filters: Filters, recipe: str | None, after: Conversation | None
    ) -> list[Conversation]:
        """Those that `recipe` has not written; with None, all that can be extracted again."""
        return self._page(_stale(filters, recipe), after)

    def count_stale(self, filters: Filters, recipe: str | None) -> int:
        return self._count(conversations, *_stale(filters, recipe))

    def count_written_by_older_prompts(self, scope: str | None) -> int:
        older = (_column.status == "stored", _column.prompt_version < PROMPT_VERSION, HAS_TRANSCRIPT)
        return self._count(conversations, *older, *in_scope(scope))

    def count_by_status(self, scope: str | None) -> dict[str, int]:
        statuses = ("pending", "stored", "skipped", "failed")
        return {one: self._count(conversations, _column.status == one, *in_scope(scope)) for one in statuses}

    def latest_with_status(self, status: str, scope: str | None, limit: int) -> list[Conversation]:
        query = select(conversations).where(_column.status == status, *in_scope(scope))
        rows = self._connection.execute(query.order_by(_column.due_at.desc()).limit(limit))
        return [to_conversation(row) for row in rows]

    def _page(self, where: Conditions, after: Conversation | None) -> list[Conversation]:
        """In key order, so that rows may be changed or deleted between two pages."""
        query = select(conversations).where(*where, _column.key > (after.key if after else ""))
        rows = self._connection.execute(query.order_by(_column.key).limit(PAGE))
        return [to_conversation(row) for row in rows]


def is_part_of(scope: str, conversation_id: str) -> ColumnElement[bool]:
    """It is this conversation, or a part of it."""
    prefix = conversation_id + PART
    is_within = func.substr(_column.conversation_id + PART, 1, len(prefix)) == prefix
    return (_column.thread_key == thread_key(scope, conversation_id)) & is_within


def in_scope(scope: str | None) -> Conditions:
    return [_column.scope == scope] if scope else []


def _stale(filters: Filters, recipe: str | None) -> Conditions:
    where = [WAS_READ, HAS_TRANSCRIPT, *in_scope(filters.scope), *in_period(conversations, filters)]
    where += where_given(conversations, user=filters.user, conversation_id=filters.conversation_id)
    if recipe:
        is_older = _column.prompt_version < PROMPT_VERSION
        where.append(or_(_column.status == "failed", _column.recipe.is_distinct_from(recipe), is_older))
    # Only when an episode filter is given, or a conversation without episodes would never be chosen.
    own = filters.model_dump(include={"outcomes", "states", "approved", "tags", "metadata"})
    if wanted := conditions(Filters(scope=None, **own)):
        where.append(exists().where(episodes.c.conversation_key == _column.key, *wanted))
    return where


def to_conversation(row: Row[Any]) -> Conversation:
    values = row._asdict()
    del values["key"], values["thread_key"]
    return Conversation(id=values.pop("conversation_id"), **values)
