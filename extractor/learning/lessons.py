"""`memory.lessons`: claims that go beyond one episode."""

import builtins
from collections.abc import Sequence

from extractor.errors import InputError
from extractor.learning.consolidate import MIN_SUPPORT, Consolidator
from extractor.learning.lesson_store import CURRENT, LessonStore, lesson_text
from extractor.learning.words import Relevance, recent_requests, words
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import DEFAULT_SCOPE, Message, StoredEpisode, utc_now
from extractor.records.base import digest, storable, validated
from extractor.records.knowledge import Consolidation, Lesson, LessonState
from extractor.storage.catalog import Catalog
from extractor.storage.learning_tables import lessons

RECALLED = 2


class Lessons:
    def __init__(
        self,
        catalog: Catalog,
        store: LessonStore,
        consolidator: Consolidator,
        relevance: Relevance,
        redaction: Redaction,
    ) -> None:
        self._catalog, self._store, self._consolidator = catalog, store, consolidator
        self._relevance, self._redaction = relevance, redaction

    def consolidate(
        self, *, scope: str | None = DEFAULT_SCOPE, min_support: int = MIN_SUPPORT
    ) -> Consolidation:
        """Write a lesson for each changed group of similar episodes. `scope=None` takes every scope."""
        return self._consolidator.run(scope, min_support)

    def list(
        self, about: str | None = None, *, scope: str = DEFAULT_SCOPE, include_past: bool = False
    ) -> builtins.list[Lesson]:
        """Newest first; with `about`, those that share a word or its meaning, best first."""
        with self._catalog.database.read() as connection:
            found = self._store.find(
                connection, lessons.c.scope == scope, *([] if include_past else [CURRENT])
            )
        found.sort(key=lambda lesson: lesson.recorded_at, reverse=True)
        if not about:
            return found
        asked, texts = words(about), [lesson_text(lesson) for lesson in found]
        scores = [
            score + 2 * any(word.startswith(start) for word in words(text) for start in asked)
            for text, score in zip(texts, self._relevance.scores(texts, [about]), strict=True)
        ]
        return _best(found, scores)

    def get(self, lesson_id: str) -> Lesson:
        with self._catalog.database.read() as connection:
            return self._store.get(connection, lesson_id)

    def add(
        self, applies_when: str, *, do: str = "", avoid: str = "", source: str, scope: str = DEFAULT_SCOPE
    ) -> Lesson:
        """Add a fact in the form of a lesson. Adding it twice changes nothing."""
        if not (applies_when.strip() and source.strip() and (do.strip() or avoid.strip())):
            raise InputError("A lesson needs applies_when, a source, and something to do or to avoid.")
        texts = Redactor(self._redaction).value(
            storable({"applies_when": applies_when, "do": do, "avoid": avoid, "source": source})
        )
        lesson = validated(
            Lesson,
            id=f"l-{digest(storable(scope), texts)[:14]}",
            scope=scope,
            origin="added",
            recorded_at=utc_now(),
            **texts,
        )
        self._catalog.store.check_owner()
        with self._catalog.database.write() as connection:
            if known := self._store.find(connection, lessons.c.id == lesson.id, CURRENT):
                return known[0]
            self._store.add(connection, lesson, {})
        self._catalog.outbox.publish()
        return lesson

    def verify(self, lesson_id: str) -> Lesson:
        """A person vouches for it; prompts no longer call it a hypothesis."""
        return self._review(lesson_id, "verified", None)

    def withdraw(self, lesson_id: str) -> Lesson:
        """Take it out of recall. It is not written again until its episodes change."""
        return self._review(lesson_id, "withdrawn", "A person withdrew it.")

    def _review(self, lesson_id: str, state: LessonState, reason: str | None) -> Lesson:
        self._catalog.store.check_owner()
        with self._catalog.database.write() as connection:
            lesson = self._store.get(connection, lesson_id, lock=True)
            if not lesson.is_current and lesson.state != state:
                raise InputError(f"Lesson {lesson_id} is {lesson.state}, so it cannot be {state}.")
            if lesson.state != state:
                lesson = lesson.model_copy(update={"state": state, "state_reason": reason})
                self._store.change(connection, lesson)
        self._catalog.outbox.publish()
        return lesson


def relevant_lessons(
    current: Sequence[Lesson],
    messages: Sequence[Message],
    hits: Sequence[StoredEpisode],
    relevance: Relevance,
) -> list[Lesson]:
    """Those that cite a recalled episode, or whose situation is like the user's request."""
    recalled = {hit.id for hit in hits}
    scores = relevance.scores([lesson.applies_when for lesson in current], recent_requests(messages))
    cites = [bool(recalled.intersection([*lesson.supporting, *lesson.contradicting])) for lesson in current]
    return _best(current, [score + 2 * cited for score, cited in zip(scores, cites, strict=True)])[:RECALLED]


def _best(found: Sequence[Lesson], scores: Sequence[float]) -> list[Lesson]:
    ranked = sorted(zip(scores, found, strict=True), key=lambda pair: pair[0], reverse=True)
    return [lesson for score, lesson in ranked if score >= 0]
