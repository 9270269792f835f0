"""Lessons in the catalog, with the episodes that are their evidence."""

from collections.abc import Collection, Sequence

from pydantic import Field
from sqlalchemy import ColumnElement, delete, select, update

from extractor.errors import NotFoundError
from extractor.records import Record
from extractor.records.knowledge import Lesson, LessonState
from extractor.storage.index_lessons import LessonIndexRows
from extractor.storage.learning_tables import evidence, lessons
from extractor.storage.outbox import PublishedRows
from extractor.storage.rows import PAGE

LESSONS = "lessons"

_CURRENT = lessons.c.state.in_(("hypothesis", "verified"))


class FiledLesson(Record):
    """A lesson with what the catalog keeps beside it."""

    lesson: Lesson
    group_hash: str | None = None
    conversation_key: str | None = None
    evidence: dict[str, str] = Field(default_factory=dict)
    """For each episode's id, the words that it shares with the lesson."""


class LessonRows(PublishedRows):
    """The lessons and their evidence. Each change also writes to the outbox."""

    def add(self, filed: FiledLesson) -> None:
        """It replaces a lesson with the same id."""
        lesson = filed.lesson
        self._delete(lesson.id)
        row = filed.model_dump(include={"group_hash", "conversation_key"})
        row |= {"id": lesson.id, "scope": lesson.scope, "state": lesson.state}
        self._connection.execute(lessons.insert(), row | {"record": lesson.model_dump_json()})
        sources = [
            {"lesson_id": lesson.id, "episode_id": episode_id, "words": words}
            for episode_id, words in filed.evidence.items()
        ]
        if sources:
            self._connection.execute(evidence.insert(), sources)
        self._publish(lesson)

    def change(self, lesson: Lesson, **columns: object) -> None:
        values = {"state": lesson.state, "record": lesson.model_dump_json(), **columns}
        self._connection.execute(update(lessons).where(lessons.c.id == lesson.id).values(values))
        self._publish(lesson)

    def remove(self, gone: Sequence[Lesson]) -> int:
        for lesson in gone:
            self._delete(lesson.id)
            self._outbox.add(LESSONS, {(lesson.scope, lesson.id): None})
        return len(gone)

    def republish(self, scope: str, ids: Sequence[str]) -> None:
        self._outbox.add(LESSONS, {(scope, lesson_id): None for lesson_id in ids})
        for lesson in self._find(lessons.c.id.in_(ids), lock=True):
            self._publish(lesson)

    def find(self, lesson_id: str, *, lock: bool = False) -> Lesson | None:
        return next(iter(self._find(lessons.c.id == lesson_id, lock=lock)), None)

    def get(self, lesson_id: str, *, lock: bool = False) -> Lesson:
        if found := self.find(lesson_id, lock=lock):
            return found
        raise NotFoundError(f"There is no lesson {lesson_id} in {self._database}.")

    def in_scope(self, scope: str, *, include_past: bool) -> list[Lesson]:
        return self._find(lessons.c.scope == scope, *([] if include_past else [_CURRENT]))

    def with_states(self, scope: str, states: Sequence[LessonState]) -> list[Lesson]:
        return self._find(lessons.c.scope == scope, lessons.c.state.in_(states))

    def citing(self, episode_ids: Sequence[str], *, lock: bool = False) -> list[Lesson]:
        cited = select(evidence.c.lesson_id).where(evidence.c.episode_id.in_(episode_ids))
        return self._find(lessons.c.id.in_(cited), lock=lock)

    def of_conversations(self, keys: Sequence[str]) -> list[Lesson]:
        return self._find(lessons.c.conversation_key.in_(keys))

    def has_group(self, group_hash: str) -> bool:
        query = select(lessons.c.id).where(lessons.c.group_hash == group_hash)
        return self._connection.scalar(query.limit(1)) is not None

    def page(self, scope: str | None, after: FiledLesson | None) -> list[FiledLesson]:
        query = select(lessons).where(lessons.c.id > (after.lesson.id if after else ""))
        if scope:
            query = query.where(lessons.c.scope == scope)
        return [
            FiledLesson(
                lesson=Lesson.model_validate_json(row.record),
                group_hash=row.group_hash,
                conversation_key=row.conversation_key,
                evidence=self.evidence_of(row.id),
            )
            for row in self._connection.execute(query.order_by(lessons.c.id).limit(PAGE)).all()
        ]

    def evidence_of(self, lesson_id: str) -> dict[str, str]:
        query = select(evidence).where(evidence.c.lesson_id == lesson_id).order_by(evidence.c.episode_id)
        return {row.episode_id: row.words for row in self._connection.execute(query)}

    def drop_evidence(self, lesson_id: str, episode_ids: Collection[str]) -> None:
        chosen = (evidence.c.lesson_id == lesson_id, evidence.c.episode_id.in_(episode_ids))
        self._connection.execute(delete(evidence).where(*chosen))

    def erase_shared_words(self, lesson_id: str) -> None:
        self._connection.execute(update(evidence).where(evidence.c.lesson_id == lesson_id).values(words=""))

    def _find(self, *where: ColumnElement[bool], lock: bool = False) -> list[Lesson]:
        query = select(lessons.c.record).where(*where).order_by(lessons.c.id)
        records = self._connection.scalars(query.with_for_update() if lock else query)
        return [Lesson.model_validate_json(record) for record in records]

    def _delete(self, lesson_id: str) -> None:
        self._connection.execute(delete(lessons).where(lessons.c.id == lesson_id))
        LessonIndexRows(self._database, self._connection).remove(lesson_id)
        self._connection.execute(delete(evidence).where(evidence.c.lesson_id == lesson_id))

    def _publish(self, lesson: Lesson) -> None:
        LessonIndexRows(self._database, self._connection).put(lesson)
        fields = lesson.model_dump(mode="json")
        content = {name: fields.pop(name) for name in ("applies_when", "do", "avoid")}
        value = {"kind": "Lesson", "content": content, **fields} if lesson.is_current else None
        self._outbox.add(LESSONS, {(lesson.scope, lesson.id): value})
