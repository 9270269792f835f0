"""`memory.lessons`: claims that go beyond one episode, and what a person can decide about them."""

import builtins
from dataclasses import dataclass

from extractor.errors import InputError, NotFoundError
from extractor.learning import lifecycle
from extractor.learning.consolidate import MIN_SUPPORT, Consolidator, open_contradictions
from extractor.privacy.redact import Redaction, Redactor
from extractor.recall.index import RecallIndex
from extractor.records import DEFAULT_SCOPE, utc_now
from extractor.records.base import digest, storable, validated
from extractor.records.knowledge import Consolidation, Contradiction, Lesson
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.learning import ContradictionRows, FiledLesson
from extractor.text.words import keywords
from extractor.validation import checked


@checked
@dataclass(eq=False, repr=False)
class Lessons:
    """A memory's lessons: those that a model draws from similar episodes, tasks' mistakes, and added facts.

    A method that takes a lesson's id returns the lesson as it then is, raises `NotFoundError` if there is
    no such lesson, and can be repeated without harm.
    """

    _catalog: Catalog
    _index: RecallIndex
    _consolidator: Consolidator
    _redaction: Redaction

    def consolidate(
        self, *, scope: str | None = DEFAULT_SCOPE, min_support: int = MIN_SUPPORT
    ) -> Consolidation:
        """Have the model write a lesson for each group of similar episodes, and look for contradictions.

        A group that has not changed costs no call.

        Args:
            scope: None takes every scope.
            min_support: How many people a lesson needs. A conversation without a user counts as one.

        Returns:
            What was written. A group that the model failed on is in `failures`, and is tried next time.

        Raises:
            PausedError: The provider or the daily budget has stopped all calls.
        """
        return self._consolidator.run(scope, min_support)

    def list(
        self, about: str | None = None, *, scope: str = DEFAULT_SCOPE, include_past: bool = False
    ) -> builtins.list[Lesson]:
        """Return the hypotheses and the verified lessons, newest first.

        `about` keeps those that share a word with a topic, or its meaning, best first. `include_past` adds
        the proposed, superseded and withdrawn ones.
        """
        with self._catalog.read() as transaction:
            found = transaction.lessons.in_scope(scope or DEFAULT_SCOPE, include_past=include_past)
        found.sort(key=lambda lesson: lesson.recorded_at, reverse=True)
        if not (about and found):
            return found
        # The topic is redacted, since the embedding model may be a remote service.
        about = Redactor(self._redaction).text(str(about))
        topic, *vectors = self._index.embed([about, *(lesson.text for lesson in found)])
        beginnings = tuple(keywords(about))
        enough = self._index.similar_above
        scores = {}
        for lesson, vector in zip(found, vectors, strict=True):
            # A word that starts like one of the topic, as "authentication" with "auth", outranks meaning.
            is_named = any(word.startswith(beginnings) for word in keywords(lesson.text))
            scores[lesson.id] = float(vector @ topic) - enough + 2 * is_named
        return sorted((one for one in found if scores[one.id] >= 0), key=lambda one: -scores[one.id])

    def get(self, lesson_id: str) -> Lesson:
        """Return the lesson with this id, whatever its state."""
        with self._catalog.read() as transaction:
            return transaction.lessons.get(lesson_id)

    def add(
        self,
        applies_when: str,
        *,
        do: str = "",
        avoid: str = "",
        source: str,
        scope: str = DEFAULT_SCOPE,
        pinned: bool = False,
        replaces: Lesson | str | None = None,
    ) -> Lesson:
        """Add a fact in the form of a lesson. The same texts and source again do not undo a withdrawal.

        Args:
            applies_when: The situation, by which recall finds it.
            do: What to do. This or `avoid` is needed.
            avoid: What not to do.
            source: Where the fact comes from. The prompt names it.
            pinned: Put it in every block of the scope.
            replaces: A lesson, or its id, that leaves recall in the same step and hands on its pin.

        Returns:
            The lesson, redacted. It is a hypothesis unless it is pinned or replaces another.

        Raises:
            InputError: A text is missing, or another lesson has already taken the place of `replaces`.
            NotFoundError: The scope has no lesson `replaces`.
        """
        texts = {"applies_when": applies_when, "do": do, "avoid": avoid, "source": source}
        are_texts = all(isinstance(text, str) for text in texts.values())
        if not (are_texts and applies_when.strip() and source.strip() and (do.strip() or avoid.strip())):
            raise InputError("A lesson needs applies_when, a source, and something to do or to avoid.")
        texts = Redactor(self._redaction).value(storable(texts))
        earlier = [replaces.id if isinstance(replaces, Lesson) else str(replaces)] if replaces else []
        fields = texts | {"scope": scope, "origin": "added", "replaces": earlier, "recorded_at": utc_now()}
        lesson = validated(
            Lesson, id=f"l-{digest(storable(scope), texts, *storable(earlier))[:14]}", **fields
        )
        with self._catalog.write() as transaction:
            if known := transaction.lessons.find(lesson.id, lock=True):
                return _verified(transaction, known, pin=True) if pinned and known.is_current else known
            for lesson_id in lesson.replaces:
                old = transaction.lessons.get(lesson_id, lock=True)
                if old.scope != scope:
                    raise NotFoundError(f"There is no lesson {old.id} in scope {scope}, only in {old.scope}.")
                if old.state == "proposed" or lifecycle.successor_of(transaction, old):
                    raise _refusal(transaction, old, "replaced")
            transaction.lessons.add(FiledLesson(lesson=lesson))
            return _verified(transaction, lesson, pin=pinned) if pinned or earlier else lesson

    def verify(self, lesson_id: str) -> Lesson:
        """Vouch for a lesson. It is no longer called a hypothesis, and a proposal replaces the older one.

        Raises `InputError` if it is withdrawn or superseded.
        """
        with self._catalog.write() as transaction:
            return _verified(transaction, _standing(transaction, lesson_id, "verified"), pin=False)

    def unverify(self, lesson_id: str) -> Lesson:
        """Undo `verify` and `pin`. If it took another's place, it is a proposal again and that one serves.

        Raises `InputError` if it is withdrawn or superseded.
        """
        with self._catalog.write() as transaction:
            lesson = _standing(transaction, lesson_id, "unverified")
            if lesson.state != "verified":
                return lesson
            state = "proposed" if lesson.replaces or lesson.rejected_before else "hypothesis"
            return transaction.lessons.change(lifecycle.hand_back(transaction, lesson), state=state)

    def pin(self, lesson_id: str) -> Lesson:
        """Verify a lesson, and put it in every block of its scope, whatever the conversation is about.

        Raises `InputError` if it is withdrawn or superseded.
        """
        with self._catalog.write() as transaction:
            return _verified(transaction, _standing(transaction, lesson_id, "pinned"), pin=True)

    def unpin(self, lesson_id: str) -> Lesson:
        """Have a lesson recalled only where it is relevant. It stays verified."""
        with self._catalog.write() as transaction:
            return transaction.lessons.change(transaction.lessons.get(lesson_id, lock=True), pinned=False)

    def withdraw(self, lesson_id: str, *, reason: str | None = None) -> Lesson:
        """Take a lesson out of recall. A like one from `consolidate` or a task waits for a person.

        `reason` is kept as its `state_reason`. Raises `InputError` if it is superseded.
        """
        reason = Redactor(self._redaction).value(storable(reason or "A person withdrew it."))
        with self._catalog.write() as transaction:
            lesson = transaction.lessons.get(lesson_id, lock=True)
            if lesson.state == "superseded":
                raise _refusal(transaction, lesson, "withdrawn")
            if lesson.hold == "person" and not lesson.retirement:
                return lesson
            # It is now a decision of its own, which undoing a bulk retirement leaves alone.
            withdrawn = lifecycle.withdrawn(lesson, "person", str(reason))
            return transaction.lessons.change(withdrawn, retirement=None)

    def restore(self, lesson_id: str) -> Lesson:
        """Undo `withdraw`. One that has lost its support meanwhile stays out until it has that back.

        Raises `InputError` if its text was erased, or another lesson serves in its place.
        """
        with self._catalog.write() as transaction:
            lesson = transaction.lessons.get(lesson_id, lock=True)
            if lesson.is_erased:
                raise InputError(f"Lesson {lesson_id} was erased with its episodes, and cannot be restored.")
            if lesson.hold == "person" and not lifecycle.successor_of(transaction, lesson):
                return lifecycle.restored(transaction, lesson)
            if lesson.hold == "person" or lesson.state == "superseded":
                raise _refusal(transaction, lesson, "restored")
            return lesson

    def contradictions(self, *, scope: str = DEFAULT_SCOPE) -> builtins.list[Contradiction]:
        """Return what `consolidate` found and nobody has settled, the latest change of rule first.

        `memory.retire(contradiction)` retires the older side, and `dismiss` keeps both.
        """
        with self._catalog.read() as transaction:
            return open_contradictions(transaction, scope)

    def dismiss(self, contradiction: Contradiction | str, *, undo: bool = False) -> None:
        """Say that both sides of a contradiction hold. It leaves review, and is not raised again.

        It takes one from `contradictions`, or its id, and `undo` puts that back into review. Raises
        `NotFoundError` if there is no such one.
        """
        name = contradiction.id if isinstance(contradiction, Contradiction) else contradiction
        with self._catalog.write() as transaction:
            rows = transaction.rows(ContradictionRows)
            rows.put(rows.get(name)._replace(dismissed=not undo, group_hash=None))


def _standing(transaction: Transaction, lesson_id: str, verb: str) -> Lesson:
    """Lock the lesson, which must serve or be proposed."""
    lesson = transaction.lessons.get(lesson_id, lock=True)
    if lesson.state in ("withdrawn", "superseded"):
        raise _refusal(transaction, lesson, verb)
    return lesson


def _refusal(transaction: Transaction, lesson: Lesson, verb: str) -> InputError:
    successor = lifecycle.successor_of(transaction, lesson)
    why = f"Its successor is {successor.id}." if successor else lesson.state_reason or ""
    return InputError(f"Lesson {lesson.id} is {lesson.state}, so it cannot be {verb}. {why}".strip())


def _verified(transaction: Transaction, lesson: Lesson, *, pin: bool) -> Lesson:
    lesson = lifecycle.take_over(transaction, lesson)
    return transaction.lessons.change(lesson, state="verified", pinned=pin or lesson.pinned)
