"""Write a lesson for each group of similar episodes that has changed."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from extractor.errors import InputError, ModelError, PausedError
from extractor.learning.grouping import similar_groups
from extractor.learning.lesson_evidence import counted, episode_words, lesson_text
from extractor.learning.succession import file_successor
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.privacy.redact import Redaction, Redactor
from extractor.recall.index import RecallIndex
from extractor.records import StoredEpisode, utc_now
from extractor.records.base import digest
from extractor.records.knowledge import Consolidation, Lesson
from extractor.sharing import Sharer
from extractor.storage.catalog import Catalog
from extractor.storage.lessons import FiledLesson
from extractor.text.keywords import keywords

if TYPE_CHECKING:
    from extractor.learning.lesson_writer import LessonWriter

MIN_SUPPORT = 3
MAX_CASES = 50
"""How many of a group's latest episodes are counted as a lesson's evidence."""


class Consolidator:
    """Writes the lessons of a scope."""

    def __init__(self, catalog: Catalog, index: RecallIndex, model: Model, redaction: Redaction) -> None:
        self._catalog = catalog
        self._index = index
        self._model = model
        self._redaction = redaction

    @cached_property
    def _writer(self) -> "LessonWriter":
        # Every manager has a consolidator, but one that only recalls should not pay for this import.
        from extractor.learning.lesson_writer import LessonWriter

        return LessonWriter(self._model, Sharer(self._catalog))

    def run(
        self, scope: str | None, min_support: int, on_group: Callable[[], None] | None = None
    ) -> Consolidation:
        if min_support < 2:
            raise InputError("A lesson needs at least 2 conversations; one case is an episode.")
        self._catalog.store.check_owner()
        groups = 0
        unchanged = 0
        calls = 0
        written: list[Lesson] = []
        failures: list[str] = []
        for members in self._groups(scope, min_support):
            with self._catalog.read() as transaction:
                cases = transaction.episodes.by_ids(members[-MAX_CASES:])
                is_known = transaction.lessons.has_group(_hash(cases))
            if not cases:
                continue
            outline = _outline(cases, min_support)
            if outline.cases_for < min_support:
                continue
            groups += 1
            meter = Meter()
            try:
                if is_known:
                    unchanged += 1
                elif lesson := self._consolidate(outline, cases, members, meter):
                    written.append(lesson)
            except PausedError:
                raise
            except ModelError as error:
                failures.append(f"The group of episode {cases[0].id}: {error}")
            calls += meter.usage.calls
            if on_group:
                on_group()
        return Consolidation(
            groups=groups, written=written, unchanged=unchanged, failures=failures, calls=calls
        )

    def _groups(self, scope: str | None, smallest: int) -> Iterator[list[str]]:
        with self._catalog.read() as transaction:
            scopes = [scope] if scope else transaction.episodes.scopes()
        for name in scopes:
            groups = similar_groups(self._catalog, self._index, name)
            yield from (group for group in groups if len(group) >= smallest)

    def _consolidate(
        self, outline: Lesson, cases: list[StoredEpisode], members: list[str], meter: Meter
    ) -> Lesson | None:
        try:
            texts = Redactor(self._redaction).value(self._writer.write(cases, meter))
        finally:
            with self._catalog.write() as transaction:
                transaction.usage.add(outline.scope, self._model.name, meter.usage)
        lesson = outline.model_copy(update={**texts, "model": self._model.name})
        own_words = keywords(lesson_text(lesson))
        sources = {case.id: " ".join(sorted(own_words & episode_words(case))) for case in cases}
        group_hash = _hash(cases)
        with self._catalog.write() as transaction:
            # During the call, a case may have been forgotten or edited, or another process was quicker.
            is_outdated = _hash(transaction.episodes.by_ids(list(sources), lock=True)) != group_hash
            if is_outdated or transaction.lessons.has_group(group_hash):
                return None
            filed = FiledLesson(lesson=lesson, evidence=sources, group_hash=group_hash)
            return file_successor(transaction, filed, members)


def _outline(cases: Sequence[StoredEpisode], min_support: int) -> Lesson:
    """A lesson without its text yet. Whichever are more, the successes or the failures, support it."""
    now = utc_now()
    successes = sum(case.outcome == "success" for case in cases)
    lesson = Lesson(
        id=f"l-{digest(_hash(cases), now)[:14]}",
        scope=cases[0].scope,
        applies_when="",
        origin="consolidated",
        side="success" if 2 * successes >= len(cases) else "failure",
        min_support=min_support,
        recorded_at=now,
    )
    return counted(lesson, cases)


def _hash(cases: Sequence[StoredEpisode]) -> str:
    return digest(sorted((case.id, case.outcome, case.state, _text_hash(case)) for case in cases))


def _text_hash(case: StoredEpisode) -> str:
    # Without a takeaway it is the first release's hash, so that an upgrade pays for no lesson again.
    return digest(case.content, case.avoid, *([case.takeaway] if case.takeaway else []))
