"""Conversations in the catalog, with their transcripts."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import ValidationError
from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Table,
    bindparam,
    delete,
    desc,
    exists,
    func,
    insert,
    literal,
    or_,
    select,
    union_all,
    update,
)

from extractor.errors import DamagedError, NotFoundError
from extractor.records import Filters, Message, Transcript
from extractor.records.conversation import PROMPT_VERSION, Conversation, conversation_key, thread_key
from extractor.records.knowledge import TaskEntry
from extractor.storage.database import PAGE, Rows
from extractor.storage.episodes import conditions
from extractor.storage.learning import task_entries
from extractor.storage.tables import appendices, conversations, episodes, fingerprints, transcripts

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
_HAS_TRANSCRIPT = exists().where(transcripts.c.key == _column.key)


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
        return self._connection.execute(delete(conversations).where(_column.key.in_(keys))).rowcount

    def of_thread(self, key: str) -> list[Conversation]:
        """A conversation and its parts, by their `thread_key`."""
        return [to_conversation(row) for row in self._connection.execute(_OF_THREAD, {"key": key})]

    def scopes_with(self, conversation_id: str) -> list[str]:
        return sorted(
            self._connection.scalars(select(_column.scope).where(_column.conversation_id == conversation_id))
        )

    def page(self, scope: str | None, after: Conversation | None) -> list[Conversation]:
        return self._page(in_scope(scope), after)

    def stale_page(
        self, filters: Filters, recipe: str | None, after: Conversation | None
    ) -> list[Conversation]:
        """Those that `recipe` has not written; with None, all that can be extracted again."""
        return self._page(_stale(filters, recipe), after)

    def count_stale(self, filters: Filters, recipe: str | None) -> int:
        return self._count(_stale(filters, recipe))

    def count_written_by_older_prompts(self, scope: str | None) -> int:
        older = [_column.status == "stored", _column.prompt_version < PROMPT_VERSION, _HAS_TRANSCRIPT]
        return self._count([*older, *in_scope(scope)])

    def count_by_status(self, scope: str | None) -> dict[str, int]:
        query = select(_column.status, func.count()).where(*in_scope(scope)).group_by(_column.status)
        return dict(self._connection.execute(query).all())

    def latest_with_status(self, status: str, scope: str | None, limit: int) -> list[Conversation]:
        query = select(conversations).where(_column.status == status, *in_scope(scope))
        rows = self._connection.execute(query.order_by(_column.due_at.desc()).limit(limit))
        return [to_conversation(row) for row in rows]

    def _page(self, where: Conditions, after: Conversation | None) -> list[Conversation]:
        """In key order, so that rows may be changed or deleted between two pages."""
        query = select(conversations).where(*where, _column.key > (after.key if after else ""))
        return [
            to_conversation(row) for row in self._connection.execute(query.order_by(_column.key).limit(PAGE))
        ]

    def _count(self, where: Conditions) -> int:
        return self._connection.scalar(select(func.count()).select_from(conversations).where(*where)) or 0


def is_older_than(moment: datetime) -> ColumnElement[bool]:
    """As `Conversation.is_older_than`."""
    return or_(_column.occurred_at < moment, _column.submitted_at < moment)


def in_scope(scope: str | None) -> Conditions:
    return [_column.scope == scope] if scope else []


def _stale(filters: Filters, recipe: str | None) -> Conditions:
    where = [WAS_READ, _HAS_TRANSCRIPT, *in_scope(filters.scope)]
    if filters.user:
        where.append(_column.user == filters.user)
    if filters.conversation_id:
        where.append(_column.conversation_id == filters.conversation_id)
    if recipe:
        is_older = _column.prompt_version < PROMPT_VERSION
        where.append(or_(_column.status == "failed", _column.recipe.is_distinct_from(recipe), is_older))
    if filters.since:
        where.append(_column.occurred_at >= filters.since)
    if filters.until:
        where.append(_column.occurred_at < filters.until)
    # Only when an episode filter is given, or a conversation without episodes would never be chosen.
    own = filters.model_dump(include={"outcomes", "states", "approved", "tags", "metadata"})
    if wanted := conditions(Filters(scope=None, **own)):
        where.append(exists().where(episodes.c.conversation_key == _column.key, *wanted))
    return where


def to_conversation(row: Row[Any]) -> Conversation:
    values = row._asdict()
    del values["key"], values["thread_key"]
    return Conversation(id=values.pop("conversation_id"), **values)


# One statement, so that it cannot see a transcript together with the appendices of another version.
_PARTS = union_all(
    select(literal(0).label("position"), transcripts.c.record).where(transcripts.c.key == bindparam("key")),
    select(appendices.c.position, appendices.c.record).where(
        appendices.c.conversation_key == bindparam("key")
    ),
)
_IN_ORDER = _PARTS.order_by("position")
_LATEST_PART = _PARTS.order_by(desc("position")).limit(1)
_ADD_TRANSCRIPT = transcripts.insert()


class TranscriptRows(Rows):
    """A transcript is one row, and one more for each time that messages were appended to it."""

    def get(self, key: str) -> Transcript | None:
        """None if it was pruned. Raises `DamagedError` if it can no longer be read."""
        parts = [
            self._parsed(key, row.record) for row in self._connection.execute(_IN_ORDER, {"key": key}).all()
        ]
        if not parts:
            return None
        messages: list[Message] = [message for part in parts for message in part.messages]
        return parts[-1].model_copy(update={"messages": messages})

    def has(self, key: str) -> bool:
        return bool(self._connection.scalar(select(exists().where(transcripts.c.key == key))))

    def add(self, key: str, transcript: Transcript) -> None:
        """For a conversation that has no transcript yet."""
        self._connection.execute(_ADD_TRANSCRIPT, {"key": key, "record": _record(transcript)})

    def put(self, key: str, transcript: Transcript) -> None:
        """Replace the conversation's transcript, if it has one."""
        self.remove([key])
        self.add(key, transcript)

    def append(self, key: str, appendix: Transcript) -> None:
        """`appendix` has the new messages only. Its other fields replace the transcript's."""
        row = {"conversation_key": key, "position": _next_position(self._connection, appendices, key)}
        self._connection.execute(appendices.insert(), row | {"record": _record(appendix)})

    def latest_ids(self, key: str) -> set[str]:
        """The ids of the messages that were stored last."""
        row = self._connection.execute(_LATEST_PART, {"key": key}).first()
        return (
            {message.id for message in self._parsed(key, row.record).messages if message.id} if row else set()
        )

    def fingerprints(self, key: str) -> dict[str, Any]:
        query = select(fingerprints.c.record).where(fingerprints.c.conversation_key == key)
        return self._connection.scalar(query) or {}

    def put_fingerprints(self, key: str, record: dict[str, Any]) -> None:
        put = self._database.insert(fingerprints)
        put = put.on_conflict_do_update(
            index_elements=["conversation_key"], set_={"record": put.excluded.record}
        )
        self._connection.execute(put, {"conversation_key": key, "record": record})

    def remove(self, keys: Sequence[str]) -> int:
        self._connection.execute(delete(fingerprints).where(fingerprints.c.conversation_key.in_(keys)))
        self._connection.execute(delete(appendices).where(appendices.c.conversation_key.in_(keys)))
        return self._connection.execute(delete(transcripts).where(transcripts.c.key.in_(keys))).rowcount

    def keys_older_than(self, moment: datetime, limit: int) -> list[str]:
        """Conversations and tasks that still have their text, and that no worker is yet to read."""
        column = conversations.c
        has_text = or_(
            exists().where(transcripts.c.key == column.key),
            exists().where(task_entries.c.conversation_key == column.key),
        )
        old = select(column.key).where(is_older_than(moment), WAS_READ, has_text)
        return list(self._connection.scalars(old.order_by(column.key).limit(limit)))

    def _parsed(self, key: str, record: str) -> Transcript:
        try:
            return Transcript.model_validate_json(record)
        except ValidationError:
            owner = select(_column.conversation_id, _column.scope).where(_column.key == key)
            conversation_id, scope = self._connection.execute(owner).one()
            raise DamagedError(
                f"The stored transcript of conversation {conversation_id} in scope {scope} is damaged. "
                "Submit the whole conversation again, or forget it."
            ) from None


class TaskRows(Rows):
    """The entries of a recorded task, with those of its subtasks."""

    def entries(self, key: str) -> list[TaskEntry]:
        query = select(task_entries.c.record).where(task_entries.c.conversation_key == key)
        records = self._connection.scalars(query.order_by(task_entries.c.position))
        return [TaskEntry.model_validate_json(record) for record in records]

    def append(self, key: str, entries: Sequence[TaskEntry]) -> None:
        rows = [
            {"conversation_key": key, "position": position, "record": entry.model_dump_json()}
            for position, entry in enumerate(entries, _next_position(self._connection, task_entries, key))
        ]
        self._connection.execute(task_entries.insert(), rows)

    def remove(self, keys: Sequence[str]) -> int:
        """Returns how many of these had entries."""
        chosen = task_entries.c.conversation_key.in_(keys)
        count = self._connection.scalar(
            select(func.count(task_entries.c.conversation_key.distinct())).where(chosen)
        )
        self._connection.execute(delete(task_entries).where(chosen))
        return count or 0


def _next_position(connection: Connection, table: Table, key: str) -> int:
    last = connection.scalar(select(func.max(table.c.position)).where(table.c.conversation_key == key))
    return int(last or 0) + 1


def _record(transcript: Transcript) -> str:
    return transcript.model_dump_json(exclude_defaults=True)
