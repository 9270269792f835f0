"""The db's way of sharing, and what it lets a viewer see."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, Literal, NamedTuple, cast, get_args

from extractor.errors import DamagedError, InputError
from extractor.records import Filters, StoredEpisode, Transcript
from extractor.records.conversation import conversation_key
from extractor.records.knowledge import Lesson
from extractor.sharing.copies import WITHHELD, AnyEpisode, copy_of
from extractor.sharing.masking import ANYONES, shown_of_a_lesson, with_shared_copies
from extractor.sharing.words import terms_in
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.term_owners import COPIES_DUE, SHARING, TermOwnerRows

Sharing = Literal["depersonalised", "strict", "none", "whole"]
"""What one user's episodes show to another."""

DEFAULT_SHARING: Sharing = "depersonalised"
MIN_USERS = 3

# The term that every owned episode has, so that its count is the number of users.
_EVERYONE = ""
_UPGRADED_PER_TRANSACTION = 100


class Copies(NamedTuple, Generic[AnyEpisode]):
    """One entry for each record that was given, in order. None stands for one that may not be shown."""

    episodes: list[AnyEpisode | None]
    lessons: list[Lesson | None]


class Sharer:
    """Keeps the db's way of sharing, and applies it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @property
    def sharing(self) -> Sharing:
        with self._catalog.read() as transaction:
            return transaction.settings.get(SHARING) or DEFAULT_SHARING

    def set_sharing(self, sharing: Sharing) -> None:
        """It holds at once for every process. Raises InputError for an unknown way."""
        if sharing not in get_args(Sharing):
            raise InputError(f"sharing must be one of {', '.join(get_args(Sharing))}, not {sharing!r}.")
        with self._catalog.write() as transaction:
            transaction.settings.put(SHARING, sharing)

    def show(
        self,
        viewer: str | None,
        episodes: Sequence[AnyEpisode] = (),
        lessons: Sequence[Lesson] = (),
        sharing: Sharing | None = None,
        said: Sequence[str] = (),
        *,
        steps: bool = True,
    ) -> Copies[AnyEpisode]:
        """The viewer's own records and those without an owner as they are, and copies of the others.

        `said` is what the viewer's own conversation has, since those words are no news to them. A caller
        that has read the db's setting passes it as `sharing`. Without `steps`, copies have only prose.
        """
        foreign = [episode for episode in episodes if episode.user not in (None, viewer)]
        if (not foreign and not lessons) or (sharing := sharing or self.sharing) == "whole":
            return Copies(list(episodes), list(lessons))
        if sharing == "none":
            hidden = self._drawn_from_others(viewer, lessons)
            return Copies(
                [episode if episode.user in (None, viewer) else None for episode in episodes],
                [None if lesson.id in hidden else lesson for lesson in lessons],
            )
        terms = terms_in(said)
        own = terms | {ANYONES + term for term in terms}
        lifted = self._lifted(foreign, own, has_steps=steps)
        is_strict = sharing == "strict"

        def seen(episode: AnyEpisode) -> AnyEpisode | None:
            if episode.user in (None, viewer):
                return episode
            return copy_of(_with_masks(episode), lifted[episode.scope], is_strict=is_strict, has_steps=steps)

        return Copies(
            list(map(seen, episodes)), [self._lesson_for(viewer, one, own, is_strict) for one in lessons]
        )

    def finish_upgrade(self) -> None:
        """Give the episodes of an upgraded db their masks. It calls no model, and goes on after a crash."""
        with self._catalog.read() as transaction:
            if not transaction.settings.get(COPIES_DUE):
                return
        everything: Iterable[StoredEpisode] = self._catalog.stream(
            lambda transaction, after: transaction.episodes.page(Filters(scope=None), after)
        )
        due = (episode.id for episode in everything if episode.user and episode.shared is None)
        while ids := list(itertools.islice(due, _UPGRADED_PER_TRANSACTION)):
            with self._catalog.write() as transaction:
                # Read again under a lock, or an episode that was forgotten meanwhile would return.
                locked = transaction.episodes.by_ids(ids, lock=True)
                episodes = [_upgraded(transaction, episode) for episode in locked if episode.shared is None]
                transaction.episodes.change(episodes)
                count_terms(transaction, episodes, {})
        with self._catalog.write() as transaction:
            transaction.settings.put(COPIES_DUE, False)

    def _lesson_for(
        self, viewer: str | None, lesson: Lesson, own: set[str], is_strict: bool
    ) -> Lesson | None:
        """One without an owner was added by a person or written from copies, so it crosses as written."""
        if lesson.user in (None, viewer):
            return lesson
        with self._catalog.read() as transaction:
            task = next(iter(transaction.episodes.by_ids(lesson.supporting)), None)
        goal, do, avoid = shown_of_a_lesson(lesson, task, own)
        shown = {"applies_when": goal or WITHHELD, "do": do, "avoid": avoid, "user": None}
        copy = lesson.model_copy(update=shown | {"links": [], "state_reason": None})
        return copy if (do or avoid) and not is_strict else None

    def _lifted(
        self, episodes: Iterable[StoredEpisode], own: set[str], has_steps: bool
    ) -> dict[str, set[str]]:
        """For each scope, the viewer's `own` terms and those that enough of its users have."""
        asked: dict[str, set[str]] = {}
        for episode in episodes:
            terms = asked.setdefault(episode.scope, set())
            if episode.shared and (has_steps or not episode.shared.is_cleared):
                terms.update(episode.shared.terms.split())
        return {scope: own | self._common(scope, terms - own) for scope, terms in asked.items()}

    def _common(self, scope: str, terms: set[str]) -> set[str]:
        if not terms:
            return terms
        with self._catalog.read() as transaction:
            users = transaction.rows(TermOwnerRows).users(scope, {_EVERYONE, *terms})
        # Any three of a million users share many words. This asks for 8 of 1,000 and 250 of those.
        enough = max(MIN_USERS, math.sqrt(users.get(_EVERYONE, 0)) / 4)
        return {term for term in terms if users.get(term, 0) >= enough}

    def _drawn_from_others(self, viewer: str | None, lessons: Sequence[Lesson]) -> set[str]:
        """The ids of the lessons from another user's task, or from another user's episodes."""
        sources = {
            one.id: {*one.supporting, *one.contradicting} for one in lessons if one.origin == "consolidated"
        }
        owners: dict[str, str | None] = {}
        if cited := set().union(*sources.values()):
            with self._catalog.read() as transaction:
                owners = transaction.rows(TermOwnerRows).owners_of(cited)
        return {
            lesson.id
            for lesson in lessons
            if {lesson.user, *map(owners.get, sources.get(lesson.id, ()))} - {None, viewer}
        }


def stored_copy(episode: AnyEpisode) -> AnyEpisode | None:
    """What any other user may see of an episode, as far as that can be told without a db."""
    return copy_of(_with_masks(episode))


def count_terms(
    transaction: Transaction, written: Sequence[StoredEpisode], before: Mapping[str, StoredEpisode]
) -> None:
    """Note whose episodes have which masked words. `before` has the earlier versions of changed episodes."""

    def counted(episode: StoredEpisode | None) -> tuple[str | None, str] | None:
        return (episode.user, episode.shared.terms) if episode and episode.user and episode.shared else None

    changed = [episode for episode in written if counted(episode) != counted(before.get(episode.id))]
    rows = transaction.rows(TermOwnerRows)
    rows.remove([episode.id for episode in changed if episode.id in before])
    rows.add((one, [_EVERYONE, *one.shared.terms.split()]) for one in changed if one.user and one.shared)


def _with_masks(episode: AnyEpisode) -> AnyEpisode:
    """An episode that a program built, or gave an owner, has none yet."""
    if episode.shared and episode.shared.texts is not None:
        return episode
    return cast(AnyEpisode, with_shared_copies([episode], [], lambda: None)[0])


def _upgraded(transaction: Transaction, episode: StoredEpisode) -> StoredEpisode:
    def transcript() -> Transcript | None:
        try:
            return transaction.transcripts.get(conversation_key(episode.scope, episode.conversation_id))
        except DamagedError:
            return None  # It is reported to whoever reads it. Without it, the copy only shows less.

    return with_shared_copies([episode], [], transcript)[0]
