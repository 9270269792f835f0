"""The db's way of sharing, and what it lets a viewer see."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, Literal, NamedTuple, cast, get_args

from extractor.errors import DamagedError, InputError
from extractor.recent import Recent
from extractor.records import Filters, StoredEpisode, Transcript
from extractor.records.conversation import conversation_key
from extractor.records.knowledge import Lesson
from extractor.sharing.copies import WITHHELD, AnyEpisode, Mask, copy_of, masked
from extractor.sharing.masking import ANYONES, lesson_masks, with_shared_copies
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
        self._lesson_masks: Recent[list[list[Mask]]] = Recent(1000)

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
            own = [episode if episode.user in (None, viewer) else None for episode in episodes]
            return Copies(own, [None if self._owners(one) - {None, viewer} else one for one in lessons])
        known = terms_in(said)
        known |= {ANYONES + term for term in known}
        # Without steps, only prose that is not cleared has words to ask about.
        asking = [one for one in foreign if steps or not (one.shared and one.shared.is_cleared)]
        lifted = {scope: known | self._common(scope, asking, known) for scope in {e.scope for e in foreign}}
        is_strict = sharing == "strict"

        def seen(episode: AnyEpisode) -> AnyEpisode | None:
            if episode.user in (None, viewer):
                return episode
            return copy_of(_with_masks(episode), lifted[episode.scope], is_strict=is_strict, has_steps=steps)

        def seen_lesson(lesson: Lesson) -> Lesson | None:
            # One without an owner was added by a person or written from copies.
            if lesson.user in (None, viewer):
                return lesson
            return None if is_strict else self._copy_of_a_lesson(lesson, known)

        return Copies(list(map(seen, episodes)), list(map(seen_lesson, lessons)))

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

    def _copy_of_a_lesson(self, lesson: Lesson, lifted: set[str]) -> Lesson | None:
        texts = (lesson.applies_when, lesson.do, lesson.avoid)
        if (masks := self._lesson_masks.get((lesson.id, texts))) is None:
            with self._catalog.read() as transaction:
                filed = transaction.lessons.filed(lesson.id)
                log = transaction.tasks.as_transcript(filed.conversation_key or "") if filed else None
                task = None if log else next(iter(transaction.episodes.by_ids(lesson.supporting)), None)
            masks = self._lesson_masks.put((lesson.id, texts), lesson_masks(texts, log, task))
        goal, do, avoid = (masked(text, one, lifted) or "" for text, one in zip(texts, masks, strict=True))
        shown = {"applies_when": goal or WITHHELD, "do": do, "avoid": avoid, "user": None}
        return lesson.model_copy(update=shown | {"links": [], "state_reason": None}) if do or avoid else None

    def _common(self, scope: str, episodes: Iterable[StoredEpisode], known: set[str]) -> set[str]:
        """Of the masked terms of a scope's episodes, those that enough of its users have."""
        masks = (episode.shared for episode in episodes if episode.shared and episode.scope == scope)
        if not (terms := {term for one in masks for term in one.terms.split()} - known):
            return terms
        with self._catalog.read() as transaction:
            users = transaction.rows(TermOwnerRows).users(scope, {_EVERYONE, *terms})
        # Any three of a million users share many words. This asks for 8 of 1,000 and 250 of those.
        enough = max(MIN_USERS, math.sqrt(users.get(_EVERYONE, 0)) / 4)
        return {term for term in terms if users.get(term, 0) >= enough}

    def _owners(self, lesson: Lesson) -> set[str | None]:
        """The user of the task, or those of the episodes, that it was drawn from."""
        if lesson.origin != "consolidated":
            return {lesson.user}
        with self._catalog.read() as transaction:
            cited = [*lesson.supporting, *lesson.contradicting]
            return set(transaction.rows(TermOwnerRows).owners_of(cited).values())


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
            return transaction.transcript_or_task_log(
                conversation_key(episode.scope, episode.conversation_id)
            )
        except DamagedError:
            return None  # It is reported to whoever reads it. Without it, the copy only shows less.

    return with_shared_copies([episode], [], transcript)[0]
