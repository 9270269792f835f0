"""What is learnt beyond single episodes: lessons, their evidence, contradictions and preferences."""

from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

from pydantic import Field
from sqlalchemy import Boolean, Column, ColumnElement, Index, Integer, Table, Text, select, update

from extractor.errors import NotFoundError
from extractor.records import Filters, Record, StoredEpisode
from extractor.records.conversation import conversation_key
from extractor.records.knowledge import Lesson, Preference
from extractor.storage.database import PAGE, Rows, where_given
from extractor.storage.episodes import conditions
from extractor.storage.index import LessonIndexRows
from extractor.storage.store import Address, PublishedRows
from extractor.storage.tables import episodes, metadata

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

Kept = TypeVar("Kept", Lesson, Preference)


class FiledLesson(Record):
    """A lesson with what the catalog keeps beside it."""

    lesson: Lesson
    group_hash: str | None = None
    conversation_key: str | None = None
    evidence: dict[str, str] = Field(default_factory=dict)
    """For each episode's id, the words that it shares with the lesson."""


class _RecordRows(PublishedRows, Generic[Kept]):
    """A table of records as JSON. Each change also writes to the outbox."""

    _table: Table
    _model: type[Kept]
    _collection: str
    _content: tuple[str, ...]
    """The fields that are its `content` in the store, as in LangMem's items."""

    def find(self, name: str, *, lock: bool = False) -> Kept | None:
        return next(iter(self.by_ids([name], lock=lock)), None)

    def by_ids(self, ids: Sequence[str], *, lock: bool = False) -> list[Kept]:
        return self._find(self._table.c.id.in_(ids), lock=lock)

    def of_conversations(self, keys: Sequence[str]) -> list[Kept]:
        return self._find(self._table.c.conversation_key.in_(keys))

    def page(self, scope: str | None, after: Address | None) -> list[Address]:
        """Only where they are, so that a damaged record does not hide the others."""
        ids, scopes = self._table.c["id", "scope"]
        query = select(scopes, ids).where(ids > (after.record_id if after else ""))
        query = (query.where(scopes == scope) if scope else query).order_by(ids).limit(PAGE)
        return [Address(self._collection, *row) for row in self._connection.execute(query)]

    def remove(self, gone: Sequence[Kept]) -> int:
        for record in gone:
            self._delete(record.id)
            self._outbox.add(self._collection, {(record.scope, record.id): None})
        return len(gone)

    def republish(self, scope: str, ids: Sequence[str]) -> int:
        self._outbox.add(self._collection, {(scope, name): None for name in ids})
        found = self.by_ids(ids, lock=True)
        for record in found:
            self._publish(record)
        return sum(record.is_current for record in found)

    def _find(self, *where: ColumnElement[bool], lock: bool = False) -> list[Kept]:
        query = select(self._table.c.record).where(*where).order_by(self._table.c.id)
        return self._records(self._model, query.with_for_update() if lock else query)

    def _store(self, record: Kept, **columns: object) -> None:
        self._delete(record.id)
        row = {"id": record.id, "scope": record.scope, "record": record.model_dump_json()}
        self._connection.execute(self._table.insert(), row | columns)
        self._publish(record)

    def _delete(self, name: str) -> None:
        self._remove(self._table, self._table.c.id == name)

    def _publish(self, record: Kept) -> None:
        fields = record.model_dump(mode="json")
        item = {"kind": self._model.__name__, "content": {name: fields.pop(name) for name in self._content}}
        value = item | fields if record.is_current else None
        self._outbox.add(self._collection, {(record.scope, record.id): value})


class LessonRows(_RecordRows[Lesson]):
    """The lessons and their evidence."""

    _table, _model, _collection = lessons, Lesson, LESSONS
    _content = ("applies_when", "do", "avoid")

    def add(self, filed: FiledLesson) -> None:
        """It replaces a lesson with the same id."""
        lesson = filed.lesson
        self._store(lesson, state=lesson.state, **filed.model_dump(exclude={"lesson", "evidence"}))
        if rows := [{"episode_id": name, "words": words} for name, words in filed.evidence.items()]:
            self._connection.execute(evidence.insert().values(lesson_id=lesson.id), rows)

    def change(self, lesson: Lesson, **fields: object) -> Lesson:
        """Store the lesson with these fields changed, and return that."""
        lesson = lesson.model_copy(update=fields)
        values = {"state": lesson.state, "record": lesson.model_dump_json()}
        # Without its hash, a group whose lesson has gone by nobody's decision is written again.
        is_gone = lesson.is_erased or (lesson.state == "superseded" and lesson.hold is None)
        row = update(lessons).where(lessons.c.id == lesson.id).values(values)
        self._connection.execute(row.values(group_hash=None) if is_gone else row)
        if lesson.is_erased:
            self._update(evidence, evidence.c.lesson_id == lesson.id, words="")
        self._publish(lesson)
        return lesson

    def get(self, lesson_id: str, *, lock: bool = False) -> Lesson:
        if found := self.find(lesson_id, lock=lock):
            return found
        raise NotFoundError(f"There is no lesson {lesson_id} in {self._database}.")

    def in_scope(self, scope: str | None, *, include_past: bool) -> list[Lesson]:
        """None stands for every scope."""
        return self._find(*where_given(lessons, scope=scope), *([] if include_past else [_CURRENT]))

    def rejected(self, scope: str) -> list[Lesson]:
        """Those that a person withdrew or replaced."""
        return self._find(lessons.c.scope == scope, _has(lessons.c.record, "hold", "person"))

    def of_retirement(self, retirement: str, *, lock: bool = False) -> list[Lesson]:
        return self._find(_has(lessons.c.record, "retirement", retirement), lock=lock)

    def citing(self, episode_ids: Sequence[str], *, lock: bool = False) -> list[Lesson]:
        found: dict[str, Lesson] = {}
        for start in range(0, len(episode_ids), PAGE):
            cites = evidence.c.episode_id.in_(episode_ids[start : start + PAGE])
            cited = lessons.c.id.in_(select(evidence.c.lesson_id).where(cites))
            found |= {lesson.id: lesson for lesson in self._find(cited, lock=lock)}
        return list(found.values())

    def has_group(self, group_hash: str) -> bool:
        """Whether the model has read this group of episodes, just as it is now."""
        queries = (select(t.c.id).where(t.c.group_hash == group_hash) for t in (lessons, contradictions))
        return any(self._connection.scalar(query.limit(1)) for query in queries)

    def filed(self, lesson_id: str) -> FiledLesson | None:
        if not (row := self._connection.execute(select(lessons).filter_by(id=lesson_id)).first()):
            return None
        beside = {"group_hash": row.group_hash, "conversation_key": row.conversation_key}
        lesson = Lesson.model_validate_json(row.record)
        return FiledLesson(lesson=lesson, evidence=self.evidence_of(lesson_id), **beside)

    def evidence_of(self, lesson_id: str) -> dict[str, str]:
        query = select(evidence).where(evidence.c.lesson_id == lesson_id).order_by(evidence.c.episode_id)
        return {row.episode_id: row.words for row in self._connection.execute(query)}

    def drop_evidence(self, lesson_id: str, episode_ids: Collection[str]) -> None:
        self._remove(evidence, evidence.c.lesson_id == lesson_id, evidence.c.episode_id.in_(episode_ids))

    def _delete(self, name: str) -> None:
        super()._delete(name)
        LessonIndexRows(self._database, self._connection).remove(name)
        self._remove(evidence, evidence.c.lesson_id == name)

    def _publish(self, record: Lesson) -> None:
        LessonIndexRows(self._database, self._connection).put(record)
        super()._publish(record)


class CaseRows(Rows):
    """What learning asks of the episodes' table."""

    def people(self, filters: Filters) -> dict[str, str]:
        """For each episode's id, oldest first, its user or else its conversation."""
        query = select(*episodes.c["id", "user", "conversation_key"]).where(*conditions(filters))
        rows = self._connection.execute(query.order_by(episodes.c.occurred_at, episodes.c.id))
        return {name: user or conversation for name, user, conversation in rows}

    def of_retirement(self, retirement: str) -> list[StoredEpisode]:
        held = (episodes.c.state == "retired", _has(episodes.c.record, "retirement", retirement))
        query = select(episodes.c.record).where(*held).order_by(episodes.c.occurred_at.desc(), episodes.c.id)
        return [one for one in self._records(StoredEpisode, query) if one.retirement == retirement]


class FiledContradiction(NamedTuple):
    """Both sides by their episodes' ids."""

    id: str
    scope: str
    older: set[str]
    newer: set[str]
    group_hash: str | None = None
    dismissed: bool = False

    def is_like(self, other: "FiledContradiction") -> bool:
        return bool(self.older & other.older and self.newer & other.newer)


class ContradictionRows(Rows):
    """The contradictions that consolidation has found."""

    def add(self, new: FiledContradiction) -> bool:
        """Store it, joined to one that names the same change. Returns whether it is news."""
        self._database.serialise(self._connection, conversation_key(new.scope, "contradictions"))
        known = next(filter(new.is_like, self.in_scope(new.scope)), new)
        newer = new.newer | (known.newer - new.older)
        older = (new.older | known.older) - newer
        self.put(known._replace(older=older, newer=newer, group_hash=new.group_hash))
        return known is new or not new.older <= known.older

    def put(self, found: FiledContradiction) -> None:
        self._remove(contradictions, contradictions.c.id == found.id)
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

    def in_scope(self, scope: str) -> list[FiledContradiction]:
        return self._find(contradictions.c.scope == scope)

    def _find(self, where: ColumnElement[bool]) -> list[FiledContradiction]:
        found: dict[str, FiledContradiction] = {}
        for row in self._connection.execute(select(contradictions).where(where)):
            empty = FiledContradiction(row.id, row.scope, set(), set(), row.group_hash, row.dismissed)
            filed = found.setdefault(row.id, empty)
            (filed.older if row.is_older else filed.newer).add(row.episode_id)
        return [found[name] for name in sorted(found)]


class PreferenceRows(_RecordRows[Preference]):
    """The users' preferences."""

    _table, _model, _collection = preferences, Preference, PREFERENCES
    _content = ("subject", "context", "value")

    def put(self, preference: Preference) -> None:
        self._store(preference, user=preference.user, conversation_key=source_key(preference))

    def lock_user(self, scope: str, user: str) -> None:
        self._database.serialise(self._connection, conversation_key(scope, f"preferences of {user}"))

    def of_owner(self, scope: str | None, user: str | None) -> list[Preference]:
        """In the order in which they were stated. None stands for every scope, or every user."""
        found = self._find(*where_given(preferences, scope=scope, user=user))
        return sorted(found, key=lambda preference: (preference.stated_at, preference.message or 0))


def source_key(preference: Preference) -> str | None:
    """The conversation in which it was stated, unless it was added by hand."""
    return preference.conversation_id and conversation_key(preference.scope, preference.conversation_id)


def _has(record: ColumnElement[str], name: str, value: str) -> ColumnElement[bool]:
    """A test on a record's JSON. No text in it can pass, since its quotation marks are escaped."""
    return record.contains(f'"{name}":"{value}"', autoescape=True)
