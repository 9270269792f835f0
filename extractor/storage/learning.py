"""What is learnt beyond single episodes: lessons, their evidence, contradictions and preferences."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple

from pydantic import Field
from sqlalchemy import (
    Boolean,
    Column,
    ColumnElement,
    Index,
    Integer,
    Table,
    Text,
    delete,
    func,
    select,
    update,
)

from extractor.errors import NotFoundError
from extractor.records import Filters, Record, StoredEpisode
from extractor.records.conversation import conversation_key
from extractor.records.knowledge import Lesson, LessonState, Preference
from extractor.storage.database import PAGE, Rows
from extractor.storage.episodes import conditions
from extractor.storage.index import LessonIndexRows
from extractor.storage.store import PublishedRows
from extractor.storage.tables import Dependent, episodes, metadata

LESSONS = "lessons"
PREFERENCES = "preferences"

lessons = Table(
    "episode_lessons",
    metadata,
    Column("id", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("state", Text, nullable=False),
    # The group of episodes as it was when the lesson was written.
    Column("group_hash", Text),
    # The task that a mistake's lesson belongs to.
    Column("conversation_key", Text),
    Column("record", Text, nullable=False),
    Index("episode_lessons_scope", "scope", "state"),
    Index("episode_lessons_conversation", "conversation_key"),
)

evidence = Table(
    "episode_lesson_evidence",
    metadata,
    Column("lesson_id", Text, primary_key=True),
    Column("episode_id", Text, primary_key=True),
    # Those of the lesson's words that this episode could have given it.
    Column("words", Text, nullable=False),
    Index("episode_lesson_evidence_episode", "episode_id"),
)

# A row for each episode on either side. It holds no text, so nothing in it can outlive an episode.
contradictions = Table(
    "episode_contradictions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("episode_id", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("is_older", Boolean, nullable=False),
    # Set when the group gave no lesson, so that it is not sent to the model again as it is.
    Column("group_hash", Text),
    Column("dismissed", Boolean, nullable=False),
    Index("episode_contradictions_episode", "episode_id"),
    info={"dependent": Dependent(episode="episode_id", exported_as="contradiction")},
)

preferences = Table(
    "episode_preferences",
    metadata,
    Column("id", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("user", Text, nullable=False),
    Column("conversation_key", Text),
    Column("record", Text, nullable=False),
    Index("episode_preferences_user", "user", "scope"),
    Index("episode_preferences_conversation", "conversation_key"),
)

task_entries = Table(
    "episode_task_entries",
    metadata,
    Column("conversation_key", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("record", Text, nullable=False),
)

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

    def in_scope(self, scope: str | None, *, include_past: bool) -> list[Lesson]:
        """None stands for every scope."""
        where = [] if scope is None else [lessons.c.scope == scope]
        return self._find(*where, *([] if include_past else [_CURRENT]))

    def rejected(self, scope: str) -> list[Lesson]:
        """Those that a person withdrew or replaced."""
        return self._find(lessons.c.scope == scope, _has(lessons.c.record, "hold", "person"))

    def of_retirement(self, retirement: str) -> list[Lesson]:
        return self._find(_has(lessons.c.record, "retirement", retirement))

    def with_states(self, scope: str, states: Sequence[LessonState]) -> list[Lesson]:
        return self._find(lessons.c.scope == scope, lessons.c.state.in_(states))

    def citing(self, episode_ids: Sequence[str], *, lock: bool = False) -> list[Lesson]:
        found: dict[str, Lesson] = {}
        for start in range(0, len(episode_ids), PAGE):
            cites = evidence.c.episode_id.in_(episode_ids[start : start + PAGE])
            cited = lessons.c.id.in_(select(evidence.c.lesson_id).where(cites))
            found |= {lesson.id: lesson for lesson in self._find(cited, lock=lock)}
        return list(found.values())

    def of_conversations(self, keys: Sequence[str]) -> list[Lesson]:
        return self._find(lessons.c.conversation_key.in_(keys))

    def has_group(self, group_hash: str) -> bool:
        """Whether the model has read this group of episodes, just as it is now."""
        queries = (select(t.c.id).where(t.c.group_hash == group_hash) for t in (lessons, contradictions))
        return any(self._connection.scalar(query.limit(1)) for query in queries)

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
        value = _item(lesson, "applies_when", "do", "avoid") if lesson.is_current else None
        self._outbox.add(LESSONS, {(lesson.scope, lesson.id): value})


class CaseRows(Rows):
    """What learning asks of the episodes' table."""

    def people(self, filters: Filters) -> dict[str, str]:
        """For each episode's id, oldest first, its user or else its conversation."""
        person = func.coalesce(episodes.c.user, episodes.c.conversation_key)
        query = select(episodes.c.id, person).where(*conditions(filters))
        return dict(self._connection.execute(query.order_by(episodes.c.occurred_at, episodes.c.id)).all())

    def of_retirement(self, retirement: str) -> list[StoredEpisode]:
        held = (episodes.c.state == "retired", _has(episodes.c.record, "retirement", retirement))
        query = select(episodes.c.record).where(*held).order_by(episodes.c.occurred_at.desc(), episodes.c.id)
        found = map(StoredEpisode.model_validate_json, self._connection.scalars(query))
        return [episode for episode in found if episode.retirement == retirement]


class FiledContradiction(NamedTuple):
    """Both sides by their episodes' ids."""

    id: str
    scope: str
    older: frozenset[str]
    newer: frozenset[str]
    group_hash: str | None = None
    dismissed: bool = False


class ContradictionRows(Rows):
    """The contradictions that consolidation has found."""

    def put(self, found: FiledContradiction) -> None:
        self._connection.execute(delete(contradictions).where(contradictions.c.id == found.id))
        shared = {name: getattr(found, name) for name in ("id", "scope", "group_hash", "dismissed")}
        # An episode may have been forgotten since its id was read.
        present = select(episodes.c.id).where(episodes.c.id.in_(found.older | found.newer))
        for name in self._connection.scalars(present).all():
            row = shared | {"episode_id": name, "is_older": name in found.older}
            self._connection.execute(contradictions.insert(), row)

    def get(self, contradiction_id: str) -> FiledContradiction:
        if found := self._find(contradictions.c.id == contradiction_id):
            return found[0]
        raise NotFoundError(f"There is no contradiction {contradiction_id} in {self._database}.")

    def in_scope(self, scope: str, *, lock: bool = False) -> list[FiledContradiction]:
        if lock:
            self._database.serialise(self._connection, conversation_key(scope, "contradictions"))
        return self._find(contradictions.c.scope == scope)

    def _find(self, where: ColumnElement[bool]) -> list[FiledContradiction]:
        rows = self._connection.execute(select(contradictions).where(where).order_by(contradictions.c.id))
        found = []
        for _, group in groupby(rows, key=lambda row: row.id):
            first, *_ = sides = list(group)
            older = frozenset(row.episode_id for row in sides if row.is_older)
            newer = frozenset(row.episode_id for row in sides) - older
            found.append(
                FiledContradiction(first.id, first.scope, older, newer, first.group_hash, first.dismissed)
            )
        return found


class PreferenceRows(PublishedRows):
    """The preferences, listed in the order in which they were stated. Each change writes to the outbox."""

    def put(self, preference: Preference) -> None:
        row = {
            "id": preference.id,
            "scope": preference.scope,
            "user": preference.user,
            "conversation_key": source_key(preference),
            "record": preference.model_dump_json(),
        }
        self._connection.execute(delete(preferences).where(preferences.c.id == preference.id))
        self._connection.execute(preferences.insert(), row)
        self._publish(preference)

    def remove(self, gone: Sequence[Preference]) -> int:
        for preference in gone:
            self._connection.execute(delete(preferences).where(preferences.c.id == preference.id))
            self._outbox.add(PREFERENCES, {(preference.scope, preference.id): None})
        return len(gone)

    def republish(self, scope: str, ids: Sequence[str]) -> None:
        self._outbox.add(PREFERENCES, {(scope, preference_id): None for preference_id in ids})
        for preference in self._find(preferences.c.id.in_(ids)):
            self._publish(preference)

    def lock_user(self, scope: str, user: str) -> None:
        self._database.serialise(self._connection, conversation_key(scope, f"preferences of {user}"))

    def find(self, preference_id: str) -> Preference | None:
        return next(iter(self._find(preferences.c.id == preference_id)), None)

    def of_owner(self, scope: str | None, user: str | None) -> list[Preference]:
        """None stands for every scope, or every user."""
        given = ((preferences.c.scope, scope), (preferences.c.user, user))
        return self._find(*(column == value for column, value in given if value is not None))

    def of_conversations(self, keys: Sequence[str]) -> list[Preference]:
        return self._find(preferences.c.conversation_key.in_(keys))

    def page(self, scope: str | None, after: Preference | None) -> list[Preference]:
        query = select(preferences.c.record).where(preferences.c.id > (after.id if after else ""))
        if scope:
            query = query.where(preferences.c.scope == scope)
        records = self._connection.scalars(query.order_by(preferences.c.id).limit(PAGE))
        return [Preference.model_validate_json(record) for record in records]

    def _find(self, *where: ColumnElement[bool]) -> list[Preference]:
        records = self._connection.scalars(select(preferences.c.record).where(*where))
        found = map(Preference.model_validate_json, records)
        return sorted(
            found, key=lambda preference: (preference.stated_at, preference.message or 0, preference.id)
        )

    def _publish(self, preference: Preference) -> None:
        value = _item(preference, "subject", "context", "value") if preference.state == "current" else None
        self._outbox.add(PREFERENCES, {(preference.scope, preference.id): value})


def source_key(preference: Preference) -> str | None:
    """The conversation in which it was stated, unless it was added by hand."""
    if preference.conversation_id is None:
        return None
    return conversation_key(preference.scope, preference.conversation_id)


def _item(record: Lesson | Preference, *content: str) -> dict[str, object]:
    """The record in the form of LangMem's items, with these fields as its content."""
    fields = record.model_dump(mode="json")
    return {"kind": type(record).__name__, "content": {name: fields.pop(name) for name in content}} | fields


def _has(record: ColumnElement[str], name: str, value: str) -> ColumnElement[bool]:
    """A test on a record's JSON. No text in it can pass, since its quotation marks are escaped."""
    return record.contains(f'"{name}":"{value}"', autoescape=True)
