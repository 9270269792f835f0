"""Group similar episodes and have LangMem write a lesson for each group that changed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field

from extractor.errors import InputError, ModelError, PausedError
from extractor.keywords import keywords
from extractor.learning.lesson_evidence import counted, episode_words, lesson_text
from extractor.llm.failures import UnusableReplyError
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.privacy.redact import Redaction, Redactor
from extractor.prompt_files import prompt
from extractor.recall.blocks import without_values
from extractor.records import Filters, Message, StoredEpisode, utc_now
from extractor.records.base import Link, digest
from extractor.records.knowledge import Consolidation, Lesson
from extractor.search import RecallIndex
from extractor.storage.catalog import Catalog
from extractor.storage.lessons import FiledLesson
from extractor.text import shorten
from extractor.transcripts.compact import one_line
from extractor.transcripts.grounding import Facts

if TYPE_CHECKING:
    from langchain_core.runnables import Runnable

MIN_SUPPORT = 3
# Counted cases: the most recent of a group. The model reads a few from each side.
MAX_CASES = 50
SHOWN_PER_SIDE = 3
TRIES = 2


class WrittenLesson(BaseModel):
    """What the cases teach."""

    # Asked for as required but read leniently: LangMem would log an invalid answer whole.
    model_config = ConfigDict(json_schema_extra={"required": ["applies_when", "do", "avoid"]})

    applies_when: str = Field("", description="The kind of situation")
    do: str = Field("", description="What worked")
    avoid: str = Field("", description="What did not")


class Consolidator:
    """Writes the lessons of a scope."""

    def __init__(self, catalog: Catalog, index: RecallIndex, model: Model, redaction: Redaction) -> None:
        self._catalog = catalog
        self._index = index
        self._model = model
        self._redaction = redaction

    def run(
        self, scope: str | None, min_support: int, on_group: Callable[[], None] | None = None
    ) -> Consolidation:
        if min_support < 2:
            raise InputError("A lesson needs at least 2 conversations; one case is an episode.")
        self._catalog.store.check_owner()
        with self._catalog.read() as transaction:
            scopes = [scope] if scope else transaction.episodes.scopes()
        groups = unchanged = calls = 0
        written, failures = [], []
        for members in (group for name in scopes for group in self._groups(name, min_support)):
            with self._catalog.read() as transaction:
                cases = transaction.episodes.by_ids(members[-MAX_CASES:])
                is_known = transaction.lessons.has_group(_hash(cases))
            if not cases or (outline := _outline(cases, min_support)).cases_for < min_support:
                continue
            groups, unchanged, own = groups + 1, unchanged + bool(is_known), Meter()
            try:
                written += [] if is_known else self._consolidate(outline, cases, members, own)
            except PausedError:
                raise
            except ModelError as error:
                failures.append(f"The group of episode {cases[0].id}: {error}")
            calls += own.usage.calls
            if on_group:
                on_group()
        return Consolidation(
            groups=groups, written=written, unchanged=unchanged, failures=failures, calls=calls
        )

    def _groups(self, scope: str, smallest: int) -> Iterator[list[str]]:
        """Oldest first, each joins the nearest group or starts one; so new episodes leave old groups be."""
        import numpy as np

        judged = Filters(scope=scope, states=("active",), outcomes=("success", "partial", "failure"))
        with self._catalog.read() as transaction:
            ids = transaction.episodes.ids_oldest_first(judged)
        groups: list[list[str]] = []
        sums = centres = np.empty((0, 0), np.float32)
        threshold = self._index.similar_above if ids else 1.0
        for start in range(0, len(ids), 500):
            vectors = self._index.vectors(ids[start : start + 500])
            for episode_id in filter(vectors.__contains__, ids[start : start + 500]):
                vector = vectors[episode_id]
                near = centres[: len(groups)] @ vector if groups else np.zeros(1)
                at = int(near.argmax()) if groups and near.max() >= threshold else len(groups)
                if at == len(sums):
                    sums, centres = (np.resize(rows, (2 * at + 64, len(vector))) for rows in (sums, centres))
                if at == len(groups):
                    groups.append([])
                    sums[at] = 0
                groups[at].append(episode_id)
                sums[at] += vector
                centres[at] = sums[at] / max(float(np.linalg.norm(sums[at])), 1e-9)
        return (group for group in groups if len(group) >= smallest)

    def _consolidate(
        self, outline: Lesson, cases: list[StoredEpisode], members: list[str], meter: Meter
    ) -> list[Lesson]:
        try:
            lesson = outline.model_copy(update={**self._write(cases, meter), "model": self._model.name})
        finally:
            with self._catalog.write() as transaction:
                transaction.usage.add(outline.scope, self._model.name, meter.usage)
        own_words = keywords(lesson_text(lesson))
        sources = {case.id: " ".join(sorted(own_words & episode_words(case))) for case in cases}
        with self._catalog.write() as transaction:
            # Forgotten or edited during the call: the next run sees the group as it is.
            if _hash(transaction.episodes.by_ids(list(sources), lock=True)) != _hash(cases):
                return []
            in_group = set(members)
            older = [
                other
                for other in transaction.lessons.citing(members[-4 * MAX_CASES :], lock=True)
                if other.is_current and other.origin == "consolidated" and _mostly_in(other, in_group)
            ]
            if same := next((other for other in older if lesson_text(other) == lesson_text(lesson)), None):
                lesson = lesson.model_copy(update={"state": same.state})
            links = [Link(source=lesson.id, kind="supersedes", target=other.id) for other in older]
            lesson = lesson.model_copy(update={"links": links})
            for other, link in zip(older, links, strict=True):
                transaction.lessons.change(
                    other.model_copy(update={"state": "superseded", "links": [*other.links, link]}),
                    group_hash=None,
                )
            transaction.lessons.add(FiledLesson(lesson=lesson, evidence=sources, group_hash=_hash(cases)))
        return [lesson]

    def _write(self, cases: Sequence[StoredEpisode], meter: Meter) -> dict[str, str]:
        from langchain_core.messages import HumanMessage

        from extractor.llm.langmem_adapter import run_langmem

        newest = sorted(cases, key=lambda case: case.occurred_at, reverse=True)
        sides = [
            [case for case in newest if (case.outcome == "success") == won][:SHOWN_PER_SIDE]
            for won in (True, False)
        ]
        shown = "\n".join(_describe(case) for side in sides for case in side)
        facts, problem = Facts([Message(role="user", content=shown)], ""), ""
        for _ in range(TRIES):
            note = "\n".join(
                filter(None, [prompt("lesson_request"), problem and prompt("correction", problem=problem)])
            )
            try:
                answers = run_langmem(self._manager, {"messages": [HumanMessage(shown)]}, meter, note=note)
            except UnusableReplyError as error:
                problem = str(error)
                continue
            fields = {name: shorten(text, 400) for name, text in answers[0].content} if answers else {}
            # With no case on one side, whatever the model says of that side is invented.
            fields |= {name: "" for name, side in zip(("do", "avoid"), sides, strict=True) if not side}
            is_whole = fields.get("applies_when") and (fields["do"] or fields["avoid"])
            if not (
                problem := facts.flaw(fields, had_example=False) or ("" if is_whole else "a field was empty")
            ):
                redacted: dict[str, str] = Redactor(self._redaction).value(fields)
                return redacted
        raise ModelError(f"{self._model.name} wrote no usable lesson: {problem}.")

    @functools.cached_property
    def _manager(self) -> "Runnable[Any, Any]":
        import langmem

        from extractor.llm.langmem_adapter import StructuredModel

        manager: Runnable[Any, Any] = langmem.create_memory_manager(
            StructuredModel(model=self._model), schemas=[WrittenLesson], instructions=prompt("lesson")
        )
        return manager


def _outline(cases: Sequence[StoredEpisode], min_support: int) -> Lesson:
    """All of a lesson but its text. The majority decides whether successes or failures support it."""
    now, won = utc_now(), sum(case.outcome == "success" for case in cases)
    lesson = Lesson(
        id=f"l-{digest(_hash(cases), now)[:14]}",
        scope=cases[0].scope,
        applies_when="",
        origin="consolidated",
        side="success" if 2 * won >= len(cases) else "failure",
        min_support=min_support,
        recorded_at=now,
    )
    return counted(lesson, cases)


def _hash(cases: Sequence[StoredEpisode]) -> str:
    return digest(
        sorted((case.id, case.outcome, case.state, digest(case.content, case.avoid)) for case in cases)
    )


def _mostly_in(lesson: Lesson, group: set[str]) -> bool:
    cited = [*lesson.supporting, *lesson.contradicting]
    return 2 * sum(episode_id in group for episode_id in cited) >= len(cited)


def _describe(case: StoredEpisode) -> str:
    """Without its values, since a lesson is shown to every user of the scope."""
    rest = [
        text
        for name, text in case.content.items()
        if isinstance(text, str) and name != "thoughts" and text != case.situation
    ]
    text = " ".join(shorten(part, 260) for part in [case.situation, *rest[:4], case.avoid or ""])
    return f"{'Success' if case.outcome == 'success' else 'Failure'}: {one_line(without_values(text, case))}"
