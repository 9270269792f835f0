"""Lessons in the catalog, kept true to their evidence."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, delete, select, update

from extractor.errors import NotFoundError
from extractor.learning.words import words
from extractor.records import Record, StoredEpisode
from extractor.records.knowledge import Lesson
from extractor.storage import tombstones
from extractor.storage.catalog import Catalog
from extractor.storage.learning_tables import evidence, lessons
from extractor.text import strings_in

LESSONS = "lessons"
CURRENT = lessons.c.state.in_(("hypothesis", "verified"))
_ERASED = {"applies_when": "(erased)", "do": "", "avoid": ""}


class _Line(Record):
    type: str
    lesson: Lesson
    group_hash: str | None
    conversation_key: str | None
    evidence: dict[str, str]


def lesson_text(lesson: Lesson) -> str:
    return f"{lesson.applies_when} {lesson.do} {lesson.avoid}"


def counted(lesson: Lesson, episodes: Sequence[StoredEpisode]) -> Lesson:
    """The lesson with its support, counted from the episodes as they are now."""
    judged = [episode for episode in episodes if episode.state == "active" and episode.outcome != "unknown"]
    agreeing = [episode for episode in judged if (episode.outcome == "success") == (lesson.side == "success")]
    values = {
        "supporting": sorted(episode.id for episode in agreeing),
        "contradicting": sorted({episode.id for episode in judged} - {episode.id for episode in agreeing}),
        "cases_for": len({episode.conversation_id for episode in agreeing}),
        "cases": len({episode.conversation_id for episode in judged}),
        "since": min((episode.occurred_at for episode in judged), default=None),
        "until": max((episode.occurred_at for episode in judged), default=None),
    }
    return lesson.model_copy(update=values)


class LessonStore:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def add(
        self,
        connection: Connection,
        lesson: Lesson,
        sources: dict[str, str],
        group_hash: str | None = None,
        conversation_key: str | None = None,
    ) -> None:
        """`sources` maps each episode's id to the words that it shares with the lesson."""
        row = {
            "id": lesson.id,
            "scope": lesson.scope,
            "group_hash": group_hash,
            "conversation_key": conversation_key,
        }
        connection.execute(delete(lessons).where(lessons.c.id == lesson.id))
        connection.execute(delete(evidence).where(evidence.c.lesson_id == lesson.id))
        connection.execute(
            lessons.insert(), row | {"state": lesson.state, "record": lesson.model_dump_json()}
        )
        if sources:
            rows = [
                {"lesson_id": lesson.id, "episode_id": source, "words": shared}
                for source, shared in sources.items()
            ]
            connection.execute(evidence.insert(), rows)
        self._publish(connection, lesson)

    def change(self, connection: Connection, lesson: Lesson, **columns: object) -> None:
        values = {"state": lesson.state, "record": lesson.model_dump_json(), **columns}
        connection.execute(update(lessons).where(lessons.c.id == lesson.id).values(values))
        self._publish(connection, lesson)

    def find(self, connection: Connection, *where: ColumnElement[bool], lock: bool = False) -> list[Lesson]:
        query = select(lessons.c.record).where(*where).order_by(lessons.c.id)
        return [
            Lesson.model_validate_json(r)
            for r in connection.scalars(query.with_for_update() if lock else query)
        ]

    def visible(self, scope: str, user: str | None, verified_only: bool) -> list[Lesson]:
        holds = lessons.c.state == "verified" if verified_only else CURRENT
        with self._catalog.database.read() as connection:
            found = self.find(connection, lessons.c.scope == scope, holds)
        return [lesson for lesson in found if lesson.user in (None, user)]

    def get(self, connection: Connection, lesson_id: str, *, lock: bool = False) -> Lesson:
        if found := self.find(connection, lessons.c.id == lesson_id, lock=lock):
            return found[0]
        raise NotFoundError(f"There is no lesson {lesson_id} in {self._catalog.database}.")

    def citing(
        self, connection: Connection, episode_ids: Sequence[str], *, lock: bool = False
    ) -> list[Lesson]:
        cited = select(evidence.c.lesson_id).where(evidence.c.episode_id.in_(episode_ids))
        return self.find(connection, lessons.c.id.in_(cited), lock=lock)

    def remove(self, connection: Connection, gone: Sequence[Lesson]) -> None:
        for lesson in gone:
            connection.execute(delete(lessons).where(lessons.c.id == lesson.id))
            connection.execute(delete(evidence).where(evidence.c.lesson_id == lesson.id))
            self._catalog.outbox.add(connection, LESSONS, {(lesson.scope, lesson.id): None})

    def episodes_changed(self, connection: Connection, episode_ids: Sequence[str]) -> None:
        for lesson in self.citing(connection, episode_ids, lock=True):
            sources = self._sources(connection, lesson.id)
            present = self._catalog.episodes.by_ids(connection, list(sources))
            gone = sources.keys() - {episode.id for episode in present}
            connection.execute(
                delete(evidence).where(evidence.c.lesson_id == lesson.id, evidence.c.episode_id.in_(gone))
            )
            if lesson.origin == "task":
                self.remove(connection, [lesson] if gone else [])
            elif (revised := _revised(lesson, sources, present)) != lesson:
                is_withdrawn = revised.state != lesson.state
                self.change(connection, revised, **({"group_hash": None} if is_withdrawn else {}))
                if revised.applies_when == _ERASED["applies_when"]:
                    connection.execute(
                        update(evidence).where(evidence.c.lesson_id == lesson.id).values(words="")
                    )

    def conversations_removed(self, connection: Connection, keys: Sequence[str]) -> None:
        self.remove(connection, self.find(connection, lessons.c.conversation_key.in_(keys)))

    def transcripts_pruned(self, connection: Connection, keys: Select[Any]) -> int:
        return 0

    def owner_forgotten(self, connection: Connection, scope: str | None, user: str | None) -> None:
        if user is None:
            self.remove(connection, self.find(connection, lessons.c.scope == scope))

    def export(self, scope: str | None) -> Iterator[dict[str, Any]]:
        query = select(lessons).where(*([lessons.c.scope == scope] if scope else [])).order_by(lessons.c.id)
        with self._catalog.database.read() as connection:
            for row in connection.execute(query).all():
                yield _Line(
                    type="lesson",
                    lesson=Lesson.model_validate_json(row.record),
                    group_hash=row.group_hash,
                    conversation_key=row.conversation_key,
                    evidence=self._sources(connection, row.id),
                ).model_dump(mode="json")

    def restore(self, line: dict[str, Any]) -> bool | None:
        if line["type"] != "lesson":
            return None
        saved, catalog = _Line.model_validate(line), self._catalog
        with catalog.database.write() as connection:
            is_orphan = saved.conversation_key and not catalog.conversations.get(
                connection, saved.conversation_key
            )
            is_forgotten = tombstones.forbids(
                connection, "", saved.lesson.scope, None, saved.lesson.recorded_at
            )
            if is_orphan or is_forgotten or self.find(connection, lessons.c.id == saved.lesson.id):
                return False
            self.add(connection, saved.lesson, saved.evidence, saved.group_hash, saved.conversation_key)
            if saved.lesson.origin == "consolidated":
                # Some of its evidence may have been forgotten here.
                self.episodes_changed(connection, list(saved.evidence))
        return True

    def _sources(self, connection: Connection, lesson_id: str) -> dict[str, str]:
        query = select(evidence).where(evidence.c.lesson_id == lesson_id).order_by(evidence.c.episode_id)
        return {row.episode_id: row.words for row in connection.execute(query)}

    def _publish(self, connection: Connection, lesson: Lesson) -> None:
        fields = lesson.model_dump(mode="json")
        content = {name: fields.pop(name) for name in _ERASED}
        value = {"kind": "Lesson", "content": content, **fields} if lesson.is_current else None
        self._catalog.outbox.add(connection, LESSONS, {(lesson.scope, lesson.id): value})


def episode_words(episode: StoredEpisode) -> set[str]:
    steps = [f"{step.text} {step.tool or ''}" for step in episode.steps]
    return words(" ".join([*strings_in(episode.content), episode.avoid or "", *steps]))


def _revised(lesson: Lesson, sources: dict[str, str], present: Sequence[StoredEpisode]) -> Lesson:
    revised = counted(lesson, present)
    untouched = {episode.id for episode in present if not episode.edited}
    at_risk = {
        word for source, shared in sources.items() if source not in untouched for word in shared.split()
    }
    is_short, has_lost = revised.cases_for < lesson.min_support, len(present) < len(sources)
    # Words that only a forgotten or edited episode had may be what somebody wanted gone.
    is_tainted = bool(at_risk and at_risk - set().union(*map(episode_words, present)))
    if is_tainted or (is_short and has_lost):
        revised = revised.model_copy(update=_ERASED)
    if lesson.is_current and (is_short or is_tainted):
        reason = (
            f"Its support fell to {revised.cases_for}, below the {lesson.min_support} conversations it needs."
            if is_short
            else "It used words from an episode that was removed or edited."
        )
        revised = revised.model_copy(update={"state": "withdrawn", "state_reason": reason})
    return revised
