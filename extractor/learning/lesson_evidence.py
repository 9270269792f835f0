"""Keep lessons true to the episodes that they were drawn from."""

from collections.abc import Sequence

from extractor.keywords import keywords
from extractor.pipeline.commit.committer import Change
from extractor.records import StoredEpisode
from extractor.records.knowledge import Lesson
from extractor.storage.transaction import Transaction
from extractor.text import strings_in

_ERASED = {"applies_when": "(erased)", "do": "", "avoid": ""}


def lesson_text(lesson: Lesson) -> str:
    return f"{lesson.applies_when} {lesson.do} {lesson.avoid}"


def counted(lesson: Lesson, episodes: Sequence[StoredEpisode]) -> Lesson:
    """The lesson with its support, counted from the episodes as they are now."""
    judged = [episode for episode in episodes if episode.state == "active" and episode.outcome != "unknown"]
    agreeing = [episode for episode in judged if (episode.outcome == "success") == (lesson.side == "success")]
    values = {
        "supporting": sorted(episode.id for episode in agreeing),
        "contradicting": sorted({episode.id for episode in judged} - {episode.id for episode in agreeing}),
        "cases_for": len({episode.conversation_id for episode in agreeing}),
        "cases": len({episode.conversation_id for episode in judged}),
        "since": min((episode.occurred_at for episode in judged), default=None),
        "until": max((episode.occurred_at for episode in judged), default=None),
    }
    return lesson.model_copy(update=values)


def follow_episodes(transaction: Transaction, change: Change) -> None:
    if touched := [episode.id for episode in (*change.changed, *change.removed)]:
        revise_lessons_citing(transaction, touched)


def revise_lessons_citing(transaction: Transaction, episode_ids: Sequence[str]) -> None:
    lessons = transaction.lessons
    for lesson in lessons.citing(episode_ids, lock=True):
        sources = lessons.evidence_of(lesson.id)
        present = transaction.episodes.by_ids(list(sources))
        gone = sources.keys() - {episode.id for episode in present}
        lessons.drop_evidence(lesson.id, gone)
        if lesson.origin == "task":
            lessons.remove([lesson] if gone else [])
        elif (revised := _revised(lesson, sources, present)) != lesson:
            is_withdrawn = revised.state != lesson.state
            lessons.change(revised, **({"group_hash": None} if is_withdrawn else {}))
            if revised.applies_when == _ERASED["applies_when"]:
                lessons.erase_shared_words(lesson.id)


def episode_words(episode: StoredEpisode) -> set[str]:
    steps = [f"{step.text} {step.tool or ''}" for step in episode.steps]
    return keywords(" ".join([*strings_in(episode.content), episode.avoid or "", *steps]))


def _revised(lesson: Lesson, sources: dict[str, str], present: Sequence[StoredEpisode]) -> Lesson:
    revised = counted(lesson, present)
    untouched = {episode.id for episode in present if not episode.edited}
    at_risk = {
        word for source, shared in sources.items() if source not in untouched for word in shared.split()
    }
    is_short, has_lost = revised.cases_for < lesson.min_support, len(present) < len(sources)
    # Words that only a forgotten or edited episode had may be what somebody wanted gone.
    is_tainted = bool(at_risk and at_risk - set().union(*map(episode_words, present)))
    if is_tainted or (is_short and has_lost):
        revised = revised.model_copy(update=_ERASED)
    if lesson.is_current and (is_short or is_tainted):
        reason = (
            f"Its support fell to {revised.cases_for}, below the {lesson.min_support} conversations it needs."
            if is_short
            else "It used words from an episode that was removed or edited."
        )
        revised = revised.model_copy(update={"state": "withdrawn", "state_reason": reason})
    return revised
