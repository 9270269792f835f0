"""How a lesson's state follows its evidence, and how one lesson takes the place of another.

Two rules hold throughout. Nothing automatic undoes what a person decided about a lesson, and a lesson never
serves beside its successor.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np

from extractor.errors import ModelError
from extractor.recall.index import RecallIndex
from extractor.records import StoredEpisode
from extractor.records.base import Link
from extractor.records.knowledge import Lesson, LessonState
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.learning import FiledLesson
from extractor.text.strings import strings_in
from extractor.text.words import keywords

MARGIN = 0.2
"""A neighbouring group is less alike than a group's own cases. This share of their distance is allowed."""

log = logging.getLogger(__name__)

# Evidence


def person_of(episode: StoredEpisode) -> str:
    """Whom a case counts for. One user's many conversations are one voice."""
    return episode.user or episode.conversation_id


def counted(lesson: Lesson, episodes: Sequence[StoredEpisode]) -> Lesson:
    """The lesson with its support, counted from each person's latest episode as it is now."""
    judged = [episode for episode in episodes if episode.state == "active" and episode.outcome != "unknown"]
    judged.sort(key=lambda episode: (episode.occurred_at, episode.id))
    agreeing = {e.id for e in judged if (e.purpose == "warning") == (lesson.side == "failure")}
    votes = {person_of(episode): episode for episode in judged}.values()
    return _with(
        lesson,
        supporting=sorted(agreeing),
        contradicting=sorted({episode.id for episode in judged} - agreeing),
        cases=len(votes),
        cases_for=sum(vote.id in agreeing for vote in votes),
        refusals=sum(vote.id in agreeing and vote.purpose == "limit" for vote in votes),
        since=judged[0].occurred_at if judged else None,
        until=judged[-1].occurred_at if judged else None,
    )


def majority(episodes: Sequence[StoredEpisode]) -> Literal["success", "failure"]:
    mistakes = sum(episode.purpose == "warning" for episode in episodes)
    return "failure" if 2 * mistakes > len(episodes) else "success"


def shared_words(lesson: Lesson, episodes: Sequence[StoredEpisode]) -> dict[str, str]:
    """For each episode's id, those of the lesson's words that it could have given it."""
    own = keywords(lesson.text)
    return {episode.id: " ".join(sorted(own & _words_of(episode))) for episode in episodes}


def revise_lessons_citing(transaction: Transaction, episode_ids: Sequence[str]) -> None:
    """Keep lessons true to the episodes that a commit changes or removes."""
    for lesson in transaction.lessons.citing(episode_ids, lock=True):
        sources = transaction.lessons.evidence_of(lesson.id)
        present = transaction.episodes.by_ids(list(sources))
        gone = sources.keys() - {episode.id for episode in present}
        transaction.lessons.drop_evidence(lesson.id, gone)
        if lesson.origin == "task":
            if gone:
                transaction.lessons.remove([lesson])
        elif (revised := _revised(lesson, sources, present)) != lesson:
            transaction.lessons.change(revised)


def recount_all(transaction: Transaction) -> None:
    """For an upgraded db. Right refusals used to count as failures, so a lesson of theirs changes sides."""
    for lesson in transaction.lessons.in_scope(None, include_past=True):
        cited = transaction.episodes.by_ids([*lesson.supporting, *lesson.contradicting])
        if any(episode.purpose == "limit" for episode in cited):
            transaction.lessons.change(lesson, side=majority(cited))
        revise_lessons_citing(transaction, [episode.id for episode in cited])


def lost_without(transaction: Transaction, episode_ids: Sequence[str], *, kept: bool = False) -> list[Lesson]:
    """The serving lessons that would leave recall if these episodes were removed, or retired but `kept`."""
    going = set(episode_ids)

    def is_lost(lesson: Lesson) -> bool:
        sources = transaction.lessons.evidence_of(lesson.id)
        left = transaction.episodes.by_ids(sorted(sources.keys() - going))
        if kept:
            return _lacks_support(counted(lesson, left))
        return lesson.origin == "task" or not _revised(lesson, sources, left).is_current

    return [one for one in transaction.lessons.citing(episode_ids) if one.is_current and is_lost(one)]


def _revised(lesson: Lesson, sources: dict[str, str], present: Sequence[StoredEpisode]) -> Lesson:
    """The lesson recounted, and erased if it must be. `sources` has the words it shares with each episode."""
    revised = _with_support_checked(counted(lesson, present))
    untouched = {episode.id for episode in present if not episode.edited}
    at_risk = {word for name, shared in sources.items() if name not in untouched for word in shared.split()}
    # Words that only a forgotten or edited episode had may be what somebody wanted gone.
    is_tainted = bool(at_risk and at_risk - set().union(*map(_words_of, present)))
    is_short_for_good = revised.cases_for < lesson.min_support and len(present) < len(sources)
    if not (is_tainted or is_short_for_good):
        return revised
    if revised.state not in ("withdrawn", "superseded"):
        revised = withdrawn(revised, "support", "It used words from an episode that was removed or edited.")
    hold = "person" if revised.hold == "person" else None
    return _with(revised, applies_when="(erased)", do="", avoid="", is_erased=True, hold=hold)


def _words_of(episode: StoredEpisode) -> set[str]:
    """The episode's keywords, including those of an overruled account, which may be restored later."""
    steps = [f"{step.text} {step.tool or ''}" for step in episode.steps]
    first_account = episode.overruled.model_dump() if episode.overruled else None
    texts = strings_in([episode.content, episode.takeaway, episode.avoid, first_account, steps])
    return keywords(" ".join(texts))


# Leaving recall, and coming back


def withdrawn(lesson: Lesson, hold: Literal["person", "support"], reason: str) -> Lesson:
    former_state = lesson.former_state if lesson.state == "withdrawn" else lesson.state
    return _with(lesson, state="withdrawn", hold=hold, state_reason=reason, former_state=former_state)


def restored(transaction: Transaction, lesson: Lesson) -> Lesson:
    """Store the lesson as it was before a person withdrew or replaced it. It must have no successor."""
    lesson = _with_support_checked(_resumed(lesson))
    is_verified = _own_state(lesson) == "verified"
    return transaction.lessons.change(take_over(transaction, lesson) if is_verified else lesson)


def _resumed(lesson: Lesson) -> Lesson:
    state = lesson.former_state or "hypothesis"
    return _with(lesson, state=state, hold=None, state_reason=None, former_state=None, retirement=None)


def _with_support_checked(lesson: Lesson) -> Lesson:
    """Suspend a lesson whose support is too small, and resume one whose support is back."""
    if _own_state(lesson) in ("withdrawn", "superseded"):
        return lesson
    if _lacks_support(lesson):
        reason = f"Its support fell to {lesson.cases_for}, below the {lesson.min_support} that it needs."
        return withdrawn(lesson, "support", reason)
    return _resumed(lesson) if lesson.hold == "support" else lesson


def _lacks_support(lesson: Lesson) -> bool:
    """A pin is a person's word, and needs none."""
    return lesson.cases_for < lesson.min_support and not lesson.pinned


def _own_state(lesson: Lesson) -> LessonState:
    """The lesson's state, or for one that only lacks support, the state that it will return to."""
    return lesson.former_state if lesson.former_state and lesson.hold == "support" else lesson.state


def _serves(lesson: Lesson) -> bool:
    return _own_state(lesson) in ("hypothesis", "verified")


# Succession


def like_rejected(catalog: Catalog, index: RecallIndex, lesson: Lesson) -> list[str]:
    """The ids of the lessons that a person withdrew or replaced, and that this one may repeat in other words.

    Code cannot tell whether two sentences agree, so being about the same thing is enough: a wrong guess
    costs a review. A task's goal says nothing about its mistake, so there only the advice is compared.
    """
    with catalog.read() as transaction:
        rejected = [other for other in transaction.lessons.rejected(lesson.scope) if not other.is_erased]
    if not rejected:
        return []

    def meaning(one: Lesson) -> dict[str, Any]:
        advice, situation = index.embed([one.do or one.avoid, one.applies_when])
        found = {"advice": advice} | ({} if one.origin == "task" else {"situation": situation})
        # Its cases are the same however it is worded.
        if one.origin == "consolidated" and (cases := index.vectors(one.supporting)):
            found["cases"] = np.mean(list(cases.values()), axis=0)
        return found

    try:
        own, *others = map(meaning, [lesson, *rejected])
    except ModelError as error:
        # A task's mistake must still be recorded. In doubt, a lesson waits for a person.
        log.warning("Lesson %s could not be compared with the withdrawn ones: %s", lesson.id, error)
        return [other.id for other in rejected]
    enough = index.similar_above - MARGIN * (1 - index.similar_above)
    return [
        other.id
        for other, theirs in zip(rejected, others, strict=True)
        if any(own[name] @ theirs[name] >= enough for name in own.keys() & theirs.keys())
    ]


def file_successor(transaction: Transaction, filed: FiledLesson, group: Sequence[str]) -> Lesson:
    """Store the lesson that was just written for the episodes with these ids.

    It is only proposed if a person has verified an earlier lesson of the group, or rejected one like it.
    """
    lesson = filed.lesson
    citing = [one for one in transaction.lessons.citing(group, lock=True) if one.origin == "consolidated"]
    # One shared episode is enough to hold a successor back, since a group may split or drift.
    rejected = sorted((one for one in citing if one.hold == "person"), key=lambda one: one.recorded_at)
    earlier = [one for one in citing if one.state != "superseded" and _is_of_group(one, set(group))]
    standing = [one for one in earlier if _own_state(one) != "withdrawn"]
    reviewed = [one for one in standing if _own_state(one) != "hypothesis"]
    rejected_before = sorted({*lesson.rejected_before, *(one.id for one in rejected)})

    if same := next((one for one in reviewed if one.text == lesson.text), None):
        kept = same.model_dump(include={"id", "replaces", "rejected_before", "pinned", "recorded_at"})
        lesson = _with(lesson, **kept, state=_own_state(same), links=same.links)
    # The successor of a proposal is held too, even once the episodes behind the person's decision are gone.
    elif rejected_before or reviewed or any(one.former_state == "proposed" for one in earlier):
        replaced = [one.id for one in list(filter(_serves, standing)) or rejected[-1:]]
        lesson = _with(lesson, state="proposed", replaces=replaced, rejected_before=rejected_before)

    # A proposal supersedes only other proposals. Only a person replaces a verified lesson.
    displaced = ("proposed",) if lesson.state == "proposed" else ("proposed", "hypothesis")
    outdated = [one for one in standing if one.id != lesson.id and _own_state(one) in displaced]
    lesson = _superseding(transaction, lesson, outdated)
    transaction.lessons.add(filed.model_copy(update={"lesson": lesson}))
    return lesson


def take_over(transaction: Transaction, lesson: Lesson) -> Lesson:
    """A person has vouched for the lesson, so those that it replaces step down, and it inherits a pin."""
    serving = list(filter(_serves, transaction.lessons.by_ids(lesson.replaces, lock=True)))
    pinned = any(one.pinned for one in (lesson, *serving))
    return _superseding(transaction, _with(lesson, pinned=pinned), serving)


def hand_back(transaction: Transaction, lesson: Lesson) -> Lesson:
    """The reverse of `take_over`."""
    links = lesson.links
    for other in transaction.lessons.by_ids(lesson.replaces, lock=True):
        link = _link(lesson, other)
        if other.state == "superseded" and link in other.links and not other.is_erased:
            links = [kept for kept in links if kept != link]
            if successor_of(transaction, other, ignoring=lesson.id) is None:
                back = _with(other, links=[kept for kept in other.links if kept != link])
                transaction.lessons.change(_with_support_checked(_resumed(back)))
    return _with(lesson, links=links, pinned=False)


def successor_of(transaction: Transaction, lesson: Lesson, ignoring: str = "") -> Lesson | None:
    """The lesson that now serves in this one's place, however many came between."""
    others = transaction.lessons.in_scope(lesson.scope, include_past=True)
    line = {lesson.id}
    while heirs := [one for one in others if one.id not in line and line & _predecessors(one)]:
        if serving := [one for one in heirs if _serves(one) and one.id != ignoring]:
            return serving[0]
        line.update(one.id for one in heirs)
    return None


def _predecessors(lesson: Lesson) -> set[str]:
    superseded = (k.target for k in lesson.links if (k.source, k.kind) == (lesson.id, "supersedes"))
    return {*lesson.replaces, *superseded}


def _is_of_group(lesson: Lesson, group: Collection[str]) -> bool:
    """Groups join and split as episodes come and go, so half of either one will do."""
    cited = [*lesson.supporting, *lesson.contradicting]
    return 2 * sum(episode_id in group for episode_id in cited) >= min(len(cited), len(group))


def _superseding(transaction: Transaction, lesson: Lesson, earlier: Sequence[Lesson]) -> Lesson:
    # A fact that replaces a lesson rejects it, so its group must not bring it back.
    hold = "person" if lesson.origin == "added" else None
    for other in earlier:
        links = list(dict.fromkeys([*other.links, _link(lesson, other)]))
        past = _with(other, state="superseded", hold=hold, state_reason=None, former_state=_own_state(other))
        transaction.lessons.change(past, links=links)
    return _with(lesson, links=list(dict.fromkeys([*lesson.links, *(_link(lesson, one) for one in earlier)])))


def _link(lesson: Lesson, earlier: Lesson) -> Link:
    return Link(source=lesson.id, kind="supersedes", target=earlier.id)


def _with(lesson: Lesson, **changes: Any) -> Lesson:
    return lesson.model_copy(update=changes)
