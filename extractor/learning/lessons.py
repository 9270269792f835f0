"""`memory.lessons`: claims that go beyond one episode."""

import builtins
from collections.abc import Collection

from extractor.errors import InputError
from extractor.learning.consolidate import MIN_SUPPORT, Consolidator
from extractor.learning.lesson_evidence import lesson_text, resumed, with_support_checked, withdrawn
from extractor.learning.succession import hand_back, take_over
from extractor.privacy.redact import Redaction, Redactor
from extractor.recall.relevance import Relevance, best_first
from extractor.records import DEFAULT_SCOPE, utc_now
from extractor.records.base import digest, storable, validated
from extractor.records.knowledge import WITHDRAWN_BY_PERSON, Consolidation, Lesson
from extractor.storage.catalog import Catalog
from extractor.storage.lessons import FiledLesson
from extractor.storage.transaction import Transaction
from extractor.text.keywords import keywords

_STANDING = ("hypothesis", "proposed", "verified")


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
        """Newest first; with `about`, those that share a word or its meaning, best first.

        `include_past` adds those that are not recalled: proposed, superseded and withdrawn ones.
        """
        with self._catalog.read() as transaction:
            found = transaction.lessons.in_scope(scope, include_past=include_past)
        found.sort(key=lambda lesson: lesson.recorded_at, reverse=True)
        if not about:
            return found
        # The query is redacted, since the embedding model may be a remote service.
        about = Redactor(self._redaction).text(about)
        asked = keywords(about)
        texts = [lesson_text(lesson) for lesson in found]
        # A word that starts with a word of the query, as "authentication" does with "auth", outranks meaning.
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
        """Add a fact in the form of a lesson. Adding it again changes nothing, even after a withdrawal."""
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
            if known := transaction.lessons.find(lesson.id):
                return known
            transaction.lessons.add(FiledLesson(lesson=lesson))
        return lesson

    def verify(self, lesson_id: str) -> Lesson:
        """Vouch for a lesson. It is no longer called a hypothesis, and a proposal replaces the older one."""
        with self._catalog.write() as transaction:
            lesson = _locked(transaction, lesson_id, _STANDING, "verified")
            verified = lesson.model_copy(update={"state": "verified"})
            return _saved(transaction, take_over(transaction, verified))

    def unverify(self, lesson_id: str) -> Lesson:
        """Undo `verify`. If it took another lesson's place, it is a proposal again and that one serves."""
        with self._catalog.write() as transaction:
            lesson = _locked(transaction, lesson_id, _STANDING, "unverified")
            if lesson.state != "verified":
                return lesson
            state = "proposed" if lesson.replaces else "hypothesis"
            return _saved(transaction, hand_back(transaction, lesson).model_copy(update={"state": state}))

    def withdraw(self, lesson_id: str) -> Lesson:
        """Take a lesson out of recall. Any lesson later written for its episodes waits for a person."""
        with self._catalog.write() as transaction:
            lesson = _locked(transaction, lesson_id, (*_STANDING, "withdrawn"), "withdrawn")
            return _saved(transaction, withdrawn(lesson, WITHDRAWN_BY_PERSON))

    def restore(self, lesson_id: str) -> Lesson:
        """Undo `withdraw`."""
        with self._catalog.write() as transaction:
            lesson = transaction.lessons.get(lesson_id, lock=True)
            if lesson.is_erased:
                raise InputError(
                    f"Lesson {lesson_id} was erased with its episodes, so it cannot be restored."
                )
            if lesson.is_withdrawn_by_person:
                return _saved(transaction, with_support_checked(resumed(lesson)))
            return _locked(transaction, lesson_id, _STANDING, "restored")


def _locked(transaction: Transaction, lesson_id: str, states: Collection[str], verb: str) -> Lesson:
    """Lock the lesson, which must be in one of these states."""
    lesson = transaction.lessons.get(lesson_id, lock=True)
    if lesson.state not in states:
        successors = [link.source for link in lesson.links if link.target == lesson.id]
        why = f"Its successor is {successors[-1]}." if successors else lesson.state_reason or ""
        raise InputError(f"Lesson {lesson_id} is {lesson.state}, so it cannot be {verb}. {why}".strip())
    return lesson


def _saved(transaction: Transaction, lesson: Lesson) -> Lesson:
    transaction.lessons.change(lesson)
    return lesson
