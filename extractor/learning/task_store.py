"""A task's entries in the catalog. They stand where a conversation's transcript does."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Select, delete, exists, func, select

from extractor.records.conversation import conversation_key
from extractor.records.knowledge import TaskEntry, TaskLog
from extractor.storage.catalog import Catalog
from extractor.storage.learning_tables import task_entries
from extractor.storage.tables import conversations


class TaskStore:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def entries(self, connection: Connection, key: str) -> list[TaskEntry]:
        query = select(task_entries.c.record).where(task_entries.c.conversation_key == key)
        return [
            TaskEntry.model_validate_json(r)
            for r in connection.scalars(query.order_by(task_entries.c.position))
        ]

    def append(self, connection: Connection, key: str, entries: Sequence[TaskEntry]) -> None:
        last = connection.scalar(
            select(func.max(task_entries.c.position)).where(task_entries.c.conversation_key == key)
        )
        numbered = enumerate(entries, (last or 0) + 1)
        rows = [
            {"conversation_key": key, "position": at, "record": entry.model_dump_json()}
            for at, entry in numbered
        ]
        connection.execute(task_entries.insert(), rows)

    def log(self, scope: str, task_id: str) -> TaskLog | None:
        with self._catalog.database.read() as connection:
            entries = self.entries(connection, conversation_key(scope, task_id))
        return TaskLog(id=task_id, scope=scope, entries=entries) if entries else None

    def episodes_changed(self, connection: Connection, episode_ids: Sequence[str]) -> None:
        """Entries are an episode's source, not the other way round."""

    def conversations_removed(self, connection: Connection, keys: Sequence[str]) -> None:
        connection.execute(delete(task_entries).where(task_entries.c.conversation_key.in_(keys)))

    def transcripts_pruned(self, connection: Connection, keys: Select[Any]) -> int:
        is_old = task_entries.c.conversation_key.in_(keys)
        count = connection.scalar(
            select(func.count(task_entries.c.conversation_key.distinct())).where(is_old)
        )
        connection.execute(delete(task_entries).where(is_old))
        return count or 0

    def owner_forgotten(self, connection: Connection, scope: str | None, user: str | None) -> None:
        """Its conversations are removed one by one."""

    def export(self, scope: str | None) -> Iterator[dict[str, Any]]:
        is_task = exists().where(task_entries.c.conversation_key == conversations.c.key)
        for task in self._catalog.conversations.stream(
            is_task, *([conversations.c.scope == scope] if scope else [])
        ):
            if log := self.log(task.scope, task.id):
                yield {"type": "task", "task": log.model_dump(mode="json")}

    def restore(self, line: dict[str, Any]) -> bool | None:
        if line["type"] != "task":
            return None
        log = TaskLog.model_validate(line.get("task"))
        key = conversation_key(log.scope, log.id)
        with self._catalog.database.write() as connection:
            if (
                not log.entries
                or not self._catalog.conversations.lock(connection, key)
                or self.entries(connection, key)
            ):
                return False
            self.append(connection, key, log.entries)
        return True
