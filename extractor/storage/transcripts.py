"""What stands behind a conversation's episodes: its transcript, or a task's entries."""

from collections.abc import Sequence
from datetime import datetime

from pydantic import ValidationError
from sqlalchemy import Connection, Table, bindparam, delete, exists, func, literal, or_, select, union_all

from extractor.errors import DamagedError
from extractor.records import Message, Transcript
from extractor.records.knowledge import TaskEntry
from extractor.storage.conversations import WAS_READ
from extractor.storage.learning_tables import task_entries
from extractor.storage.rows import Rows
from extractor.storage.tables import appendices, conversations, transcripts

# One statement, so that it cannot see a transcript together with the appendices of another version.
_PARTS = union_all(
    select(literal(0).label("position"), transcripts.c.record).where(transcripts.c.key == bindparam("key")),
    select(appendices.c.position, appendices.c.record).where(
        appendices.c.conversation_key == bindparam("key")
    ),
).order_by("position")
_ADD = transcripts.insert()


class TranscriptRows(Rows):
    """A transcript is one row, and one more for each time that messages were appended to it."""

    def get(self, key: str) -> Transcript | None:
        rows = self._connection.execute(_PARTS, {"key": key}).all()
        try:
            parts = [Transcript.model_validate_json(row.record) for row in rows]
        except ValidationError:
            raise self._damaged(key) from None
        if not parts:
            return None
        messages: list[Message] = [message for part in parts for message in part.messages]
        return parts[-1].model_copy(update={"messages": messages})

    def has(self, key: str) -> bool:
        return bool(self._connection.scalar(select(exists().where(transcripts.c.key == key))))

    def add(self, key: str, transcript: Transcript) -> None:
        """For a conversation that has no transcript yet."""
        self._connection.execute(_ADD, {"key": key, "record": _record(transcript)})

    def put(self, key: str, transcript: Transcript) -> None:
        """Replace the conversation's transcript, if it has one."""
        self.remove([key])
        self.add(key, transcript)

    def append(self, key: str, appendix: Transcript) -> None:
        """`appendix` has the new messages only. Its other fields replace the transcript's."""
        row = {"conversation_key": key, "position": _next_position(self._connection, appendices, key)}
        self._connection.execute(appendices.insert(), row | {"record": _record(appendix)})

    def remove(self, keys: Sequence[str]) -> int:
        self._connection.execute(delete(appendices).where(appendices.c.conversation_key.in_(keys)))
        return self._connection.execute(delete(transcripts).where(transcripts.c.key.in_(keys))).rowcount

    def keys_older_than(self, moment: datetime, limit: int) -> list[str]:
        """Conversations and tasks that still have their text, and that no worker is yet to read."""
        column = conversations.c
        has_text = or_(
            exists().where(transcripts.c.key == column.key),
            exists().where(task_entries.c.conversation_key == column.key),
        )
        old = select(column.key).where(column.occurred_at < moment, WAS_READ, has_text)
        return list(self._connection.scalars(old.order_by(column.key).limit(limit)))

    def _damaged(self, key: str) -> DamagedError:
        column = conversations.c
        owner = select(column.conversation_id, column.scope).where(column.key == key)
        conversation_id, scope = self._connection.execute(owner).one()
        return DamagedError(
            f"The stored transcript of conversation {conversation_id} in scope {scope} is damaged. "
            "Forget that conversation, and then submit it with restore_forgotten=True."
        )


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
