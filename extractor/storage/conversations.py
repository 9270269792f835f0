"""Conversations in the catalog. The pending ones are the queue."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, bindparam, func, insert, select, update

from extractor.errors import NotFoundError
from extractor.records import Transcript
from extractor.records.conversation import Conversation, conversation_key
from extractor.storage.database import Database
from extractor.storage.tables import conversations, transcripts

PAGE = 500

_GET = select(conversations).where(conversations.c.key == bindparam("key"))
_TRANSCRIPT = select(transcripts.c.record).where(transcripts.c.key == bindparam("key"))
_CHANGE = update(conversations).where(conversations.c.key == bindparam("conversation_key"))


class Conversations:
    def __init__(self, database: Database) -> None:
        self._database = database
        upsert = database.insert(transcripts)
        self._put_transcript = upsert.on_conflict_do_update(
            index_elements=["key"], set_={"record": upsert.excluded.record}
        )

    def get(self, connection: Connection, key: str) -> Conversation | None:
        row = connection.execute(_GET, {"key": key}).first()
        return _conversation(row) if row else None

    def named(self, scope: str, conversation_id: str) -> Conversation:
        with self._database.read() as connection:
            if found := self.get(connection, conversation_key(scope, str(conversation_id))):
                return found
        raise NotFoundError(f"There is no conversation {conversation_id} in scope {scope}.")

    def scopes_with(self, conversation_id: str) -> list[str]:
        query = select(conversations.c.scope).where(conversations.c.conversation_id == conversation_id)
        with self._database.read() as connection:
            return sorted(connection.scalars(query))

    def lock(self, connection: Connection, key: str) -> Conversation | None:
        """Begin every change to a conversation or its episodes with this."""
        # Not a row lock: the row may not exist yet.
        self._database.serialise(connection, key)
        return self.get(connection, key)

    def lock_if_current(self, connection: Connection, seen: Conversation) -> Conversation | None:
        """None when it was forgotten or replaced since `seen` was read."""
        now = self.lock(connection, seen.key)
        return now if now and (now.version, now.content_hash) == (seen.version, seen.content_hash) else None

    def save(self, connection: Connection, conversation: Conversation, *, is_new: bool) -> None:
        row = conversation.model_dump(exclude={"id"}) | {"conversation_id": conversation.id}
        if is_new:
            connection.execute(insert(conversations), row | {"key": conversation.key})
        else:
            self.change(connection, conversation.key, **row)

    def change(self, connection: Connection, key: str, /, **values: object) -> None:
        connection.execute(_CHANGE, {"conversation_key": key, **values})

    def transcript(self, connection: Connection, key: str) -> Transcript | None:
        record = connection.scalar(_TRANSCRIPT, {"key": key})
        return Transcript.model_validate_json(record) if record else None

    def put_transcript(self, connection: Connection, key: str, transcript: Transcript) -> None:
        connection.execute(
            self._put_transcript, {"key": key, "record": transcript.model_dump_json(exclude_defaults=True)}
        )

    def stream(self, *where: ColumnElement[bool]) -> Iterator[Conversation]:
        """In key order, a page at a time, so rows may be changed or deleted on the way."""
        query, after = select(conversations).where(*where).order_by(conversations.c.key).limit(PAGE), ""
        while True:
            with self._database.read() as connection:
                rows = connection.execute(query.where(conversations.c.key > after)).all()
            yield from map(_conversation, rows)
            if len(rows) < PAGE:
                return
            after = rows[-1].key

    def count(self, *where: ColumnElement[bool]) -> int:
        with self._database.read() as connection:
            return connection.scalar(select(func.count()).select_from(conversations).where(*where)) or 0

    def any(self, *where: ColumnElement[bool]) -> bool:
        with self._database.read() as connection:
            return connection.scalar(select(conversations.c.key).where(*where).limit(1)) is not None

    def latest(self, *where: ColumnElement[bool], limit: int) -> list[Conversation]:
        query = select(conversations).where(*where).order_by(conversations.c.due_at.desc()).limit(limit)
        with self._database.read() as connection:
            return [_conversation(row) for row in connection.execute(query)]


def _conversation(row: Row[Any]) -> Conversation:
    values = dict(row._mapping)
    del values["key"]
    return Conversation(id=values.pop("conversation_id"), **values)
