"""What was said and done: conversations' transcripts, and the entries of recorded tasks."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import ValidationError
from sqlalchemy import Connection, Table, Text, bindparam, desc, exists, func, literal, select, union_all

from extractor.errors import DamagedError
from extractor.records import Message, Role, Transcript
from extractor.records.knowledge import TaskEntry
from extractor.storage.conversations import HAS_TRANSCRIPT, WAS_READ
from extractor.storage.database import Rows
from extractor.storage.learning import task_entries
from extractor.storage.tables import appendices, conversations, fingerprints, transcripts

_KEY = bindparam("key", type_=Text)
# One statement, so that it cannot see a transcript together with the appendices of another version.
_PARTS = union_all(
    select(literal(0).label("position"), transcripts.c.record).where(transcripts.c.key == _KEY),
    select(appendices.c.position, appendices.c.record).where(appendices.c.conversation_key == _KEY),
)
_IN_ORDER = _PARTS.order_by("position")
_LATEST_PART = _PARTS.order_by(desc("position")).limit(1)
_ADD = transcripts.insert()


class TranscriptRows(Rows):
    """A transcript is one row, and one more for each time that messages were appended to it."""

    def get(self, key: str) -> Transcript | None:
        """None if it was pruned. Raises `DamagedError` if it can no longer be read."""
        rows = self._connection.execute(_IN_ORDER, {"key": key}).all()
        parts = [self._parsed(key, row.record) for row in rows]
        messages = [message for part in parts for message in part.messages]
        return parts[-1].model_copy(update={"messages": messages}) if parts else None

    def has(self, key: str) -> bool:
        return bool(self._count(transcripts, transcripts.c.key == key))

    def add(self, key: str, transcript: Transcript) -> None:
        """For a conversation that has no transcript now."""
        self._connection.execute(_ADD, {"key": key, "record": _record(transcript)})

    def append(self, key: str, appendix: Transcript) -> None:
        """`appendix` has the new messages only. Its other fields replace the transcript's."""
        _append(self._connection, appendices, key, [_record(appendix)])

    def latest_ids(self, key: str) -> set[str]:
        """The ids of the messages that were stored last."""
        rows = self._connection.execute(_LATEST_PART, {"key": key}).all()
        return {
            message.id for row in rows for message in self._parsed(key, row.record).messages if message.id
        }

    def fingerprints(self, key: str) -> dict[str, Any]:
        """What redaction has saved of this conversation, by the id of the mask key that it used."""
        query = select(fingerprints).where(fingerprints.c.conversation_key == key)
        return {row.mask_key_id: row.record for row in self._connection.execute(query)}

    def put_fingerprints(self, key: str, mask_key_id: str, record: dict[str, Any]) -> None:
        self._put(fingerprints, [{"conversation_key": key, "mask_key_id": mask_key_id, "record": record}])

    def remove(self, keys: Sequence[str]) -> int:
        self._remove(fingerprints, fingerprints.c.conversation_key.in_(keys))
        self._remove(appendices, appendices.c.conversation_key.in_(keys))
        return self._remove(transcripts, transcripts.c.key.in_(keys))

    def keys_older_than(self, moment: datetime) -> list[str]:
        """Conversations and tasks that still have their text, and that no worker is yet to read."""
        column = conversations.c
        has_text = HAS_TRANSCRIPT | exists().where(task_entries.c.conversation_key == column.key)
        old = select(column.key).where(column.occurred_at < moment, WAS_READ, has_text)
        return list(self._connection.scalars(old.order_by(column.key)))

    def _parsed(self, key: str, record: str) -> Transcript:
        try:
            return Transcript.model_validate_json(record)
        except ValidationError:
            owner = self._connection.execute(select(conversations).where(conversations.c.key == key)).one()
            raise DamagedError(
                f"The stored transcript of conversation {owner.conversation_id} in scope {owner.scope} is "
                "damaged. Submit the whole conversation again, or forget it."
            ) from None


class TaskRows(Rows):
    """The entries of a recorded task, with those of its subtasks."""

    def entries(self, key: str) -> list[TaskEntry]:
        query = select(task_entries.c.record).where(task_entries.c.conversation_key == key)
        return self._records(TaskEntry, query.order_by(task_entries.c.position))

    def as_transcript(self, key: str) -> Transcript | None:
        """Who said what: the goals are the user's, the steps' results a tool's, and the rest the agent's."""
        entries = self.entries(key)
        turns: list[tuple[Role, str | None]] = [("user", one.text) for one in entries if one.kind == "plan"]
        for one in entries:
            turns += [("assistant", one.text), ("tool" if one.kind == "step" else "assistant", one.result)]
        messages = [Message(role=role, content=text) for role, text in turns if text]
        return Transcript.model_construct(messages=messages) if messages else None

    def append(self, key: str, entries: Sequence[TaskEntry]) -> None:
        _append(self._connection, task_entries, key, [entry.model_dump_json() for entry in entries])

    def remove(self, keys: Sequence[str]) -> int:
        """Returns how many of these had entries."""
        key = task_entries.c.conversation_key
        return len(set(self._connection.scalars(task_entries.delete().where(key.in_(keys)).returning(key))))


def _append(connection: Connection, table: Table, key: str, records: list[str]) -> None:
    last = connection.scalar(select(func.max(table.c.position)).where(table.c.conversation_key == key)) or 0
    rows = [{"position": position, "record": record} for position, record in enumerate(records, last + 1)]
    connection.execute(table.insert().values(conversation_key=key), rows)


def _record(transcript: Transcript) -> str:
    return transcript.model_dump_json(exclude_defaults=True)
