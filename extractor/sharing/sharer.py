"""The db's way of sharing, and what it lets a viewer see."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Generic, Literal, get_args

from extractor.errors import InputError
from extractor.records import Filters, StoredEpisode
from extractor.records.knowledge import Lesson
from extractor.sharing.ownerless import AnyEpisode
from extractor.sharing.strict import strict_copy
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.term_owners import SHARING, UNCOUNTED, TermOwnerRows

if TYPE_CHECKING:
    from extractor.sharing.copies import Originals
    from extractor.sharing.crowd import Crowd

Sharing = Literal["depersonalised", "strict", "none", "whole"]
"""What one user's episodes show to another."""

DEFAULT_SHARING: Sharing = "depersonalised"
_COUNTED_PER_TRANSACTION = 100


@dataclass(frozen=True)
class Shown(Generic[AnyEpisode]):
    """One entry for each record that was given, in order. None stands for one that may not be shown."""

    episodes: list[AnyEpisode | None]
    lessons: list[Lesson | None]


class Sharer:
    """Applies the db's way of sharing. Its rules are imported late: a memory without users needs none."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @property
    def sharing(self) -> Sharing:
        with self._catalog.read() as transaction:
            return transaction.settings.get(SHARING) or DEFAULT_SHARING

    def set_sharing(self, sharing: Sharing) -> None:
        """It holds at once for every process. A db from before terms were counted is counted first."""
        if sharing not in get_args(Sharing):
            raise InputError(f"sharing must be one of {', '.join(get_args(Sharing))}, not {sharing!r}.")
        if sharing == "depersonalised":
            self._count_older_episodes()
        with self._catalog.write() as transaction:
            transaction.settings.put(SHARING, sharing)

    def show(
        self,
        viewer: str | None,
        episodes: Sequence[AnyEpisode] = (),
        lessons: Sequence[Lesson] = (),
        sharing: Sharing | None = None,
        said: Iterable[str] = (),
        *,
        steps: bool = True,
    ) -> Shown[AnyEpisode]:
        """The viewer's own records and those without an owner are returned as they are, the rest as copies.

        A caller that has read the db's setting passes it. Then this takes one statement for the counts of a
        scope, and one more if a consolidated lesson is given; none if nothing is another user's.
        """
        foreign = [episode for episode in episodes if episode.user not in (None, viewer)]
        foreign_lessons = self._foreign_lessons(viewer, lessons)
        if not foreign and not foreign_lessons:
            return Shown(list(episodes), list(lessons))
        sharing = sharing or self.sharing
        if sharing == "whole":
            return Shown(list(episodes), list(lessons))
        copies: dict[int, AnyEpisode | None] = dict.fromkeys(map(id, foreign))
        lesson_copies: dict[int, Lesson | None] = dict.fromkeys(map(id, foreign_lessons))
        if sharing == "strict":
            copies = {id(episode): strict_copy(episode) for episode in foreign}
            lesson_copies |= {id(lesson): lesson for lesson in foreign_lessons if lesson.user is None}
        elif sharing == "depersonalised":
            copies, lesson_copies = self._depersonalised(foreign, foreign_lessons)
        return Shown(
            [copies.get(id(episode), episode) for episode in episodes],
            [lesson_copies.get(id(lesson), lesson) for lesson in lessons],
        )

    @cached_property
    def _originals(self) -> "Originals":
        from extractor.sharing.copies import Originals

        return Originals()

    def _depersonalised(
        self, episodes: Sequence[AnyEpisode], lessons: Sequence[Lesson]
    ) -> tuple[dict[int, AnyEpisode | None], dict[int, Lesson | None]]:
        """The copies of the episodes and of the lessons, each by the `id()` of its record."""
        from extractor.sharing.copies import depersonalised_lesson
        from extractor.sharing.terms import asked_terms

        originals = [(episode, self._originals.of(episode)) for episode in episodes]
        terms = [(episode.scope, original.terms) for episode, original in originals]
        terms += [(one.scope, asked_terms([one.applies_when, one.do, one.avoid])) for one in lessons]
        crowds = self._crowds(terms)
        return (
            {id(episode): original.copy(episode, crowds[episode.scope]) for episode, original in originals},
            {id(lesson): depersonalised_lesson(lesson, crowds[lesson.scope]) for lesson in lessons},
        )

    def _crowds(self, terms_with_scopes: Sequence[tuple[str, frozenset[str]]]) -> dict[str, "Crowd"]:
        from extractor.sharing.crowd import EVERYONE, Crowd

        asked: dict[str, set[str]] = {}
        for scope, terms in terms_with_scopes:
            asked.setdefault(scope, {EVERYONE}).update(terms)
        with self._catalog.read() as transaction:
            rows = transaction.rows(TermOwnerRows)
            return {scope: Crowd.from_counts(rows.users(scope, terms)) for scope, terms in asked.items()}

    def _foreign_lessons(self, viewer: str | None, lessons: Sequence[Lesson]) -> list[Lesson]:
        """Those from another user's task, or drawn from another user's episodes."""
        sources = {lesson.id: _sources(lesson) for lesson in lessons if lesson.origin == "consolidated"}
        owners: dict[str, str | None] = {}
        if cited := set().union(*sources.values()):
            with self._catalog.read() as transaction:
                owners = transaction.rows(TermOwnerRows).owners_of(cited)
        return [
            lesson
            for lesson in lessons
            if {lesson.user, *map(owners.get, sources.get(lesson.id, ()))} - {None, viewer}
        ]

    def _count_older_episodes(self) -> None:
        with self._catalog.read() as transaction:
            if not transaction.settings.get(UNCOUNTED):
                return
        last = None
        while True:
            with self._catalog.read() as transaction:
                page = transaction.episodes.page(Filters(scope=None), last)
            if not page:
                break
            last = page[-1]
            for start in range(0, len(page), _COUNTED_PER_TRANSACTION):
                ids = [
                    episode.id for episode in page[start : start + _COUNTED_PER_TRANSACTION] if episode.user
                ]
                with self._catalog.write() as transaction:
                    # Read again under a lock, or the terms of an episode forgotten meanwhile would return.
                    count_terms(transaction, transaction.episodes.by_ids(ids, lock=True), ids)
        with self._catalog.write() as transaction:
            transaction.settings.put(UNCOUNTED, False)


def count_terms(transaction: Transaction, episodes: Sequence[StoredEpisode], outdated: Sequence[str]) -> None:
    """Count these episodes' terms, after dropping what was counted for the episodes with the outdated ids."""
    rows = transaction.rows(TermOwnerRows)
    rows.remove(outdated)
    if owned := [episode for episode in episodes if episode.user is not None]:
        from extractor.sharing.terms import counted_terms

        rows.add((episode, counted_terms(episode)) for episode in owned)


def _sources(lesson: Lesson) -> set[str]:
    return {*lesson.supporting, *lesson.contradicting}
