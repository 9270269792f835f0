"""`memory.lessons`: claims that go beyond one episode."""

import builtins

from extractor.errors import InputError
from extractor.keywords import keywords
from extractor.learning.consolidate import MIN_SUPPORT, Consolidator
from extractor.learning.lesson_evidence import lesson_text
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import DEFAULT_SCOPE, utc_now
from extractor.records.base import digest, storable, validated
from extractor.records.knowledge import Consolidation, Lesson, LessonState
from extractor.search.relevance import Relevance, best_first
from extractor.storage.catalog import Catalog
from extractor.storage.lessons import FiledLesson


class Lessons:
    """List, add, verify and withdraw lessons, and have the model write them."""

    def __init__(
        self, catalog: Catalog, consolidator: Consolidator, relevance: Relevance, redaction: Redaction
    ) -> None:
        self._catalog = catalog
        self._consolidator = consolidator
        self._relevance = relevance
        self._redaction = redaction

    def consolidate(
        self, *, scope: str | None = DEFAULT_SCOPE, min_support: int = MIN_SUPPORT
    ) -> Consolidation:
        """Write a lesson for each changed group of similar episodes. `scope=None` takes every scope."""
        return self._consolidator.run(scope, min_support)

    def list(
        self, about: str | None = None, *, scope: str = DEFAULT_SCOPE, include_past: bool = False
    ) -> builtins.list[Lesson]:
        """Newest first; with `about`, those that share a word or its meaning, best first."""
        with self._catalog.read() as transaction:
            found = transaction.lessons.in_scope(scope, include_past=include_past)
        found.sort(key=lambda lesson: lesson.recorded_at, reverse=True)
        if not about:
            return found
        # The embedding model may be a remote service.
        about = Redactor(self._redaction).text(about)
        asked = keywords(about)
        texts = [lesson_text(lesson) for lesson in found]
        scores = [
            score + 2 * any(word.startswith(start) for word in keywords(text) for start in asked)
            for text, score in zip(texts, self._relevance.scores(texts, [about]), strict=True)
        ]
        return best_first(found, scores)

    def get(self, lesson_id: str) -> Lesson:
        with self._catalog.read() as transaction:
            return transaction.lessons.get(lesson_id)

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
        with self._catalog.write() as transaction:
            if (known := transaction.lessons.find(lesson.id)) and known.is_current:
                return known
            transaction.lessons.add(FiledLesson(lesson=lesson))
        return lesson

    def verify(self, lesson_id: str) -> Lesson:
        """A person vouches for it; prompts no longer call it a hypothesis."""
        return self._review(lesson_id, "verified", None)

    def withdraw(self, lesson_id: str) -> Lesson:
        """Take it out of recall. It is not written again until its episodes change."""
        return self._review(lesson_id, "withdrawn", "A person withdrew it.")

    def _review(self, lesson_id: str, state: LessonState, reason: str | None) -> Lesson:
        with self._catalog.write() as transaction:
            lesson = transaction.lessons.get(lesson_id, lock=True)
            if not lesson.is_current and lesson.state != state:
                raise InputError(f"Lesson {lesson_id} is {lesson.state}, so it cannot be {state}.")
            if lesson.state != state:
                lesson = lesson.model_copy(update={"state": state, "state_reason": reason})
                transaction.lessons.change(lesson)
        return lesson
