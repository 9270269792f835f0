"""Keep lessons true to the episodes that they were drawn from."""

from collections.abc import Sequence

from extractor.pipeline.commit.committer import Change
from extractor.records import StoredEpisode
from extractor.records.knowledge import ERASED, Lesson
from extractor.storage.transaction import Transaction
from extractor.text.keywords import keywords
from extractor.text.strings import strings_in


def lesson_text(lesson: Lesson) -> str:
    return f"{lesson.applies_when} {lesson.do} {lesson.avoid}"


def is_suspended(lesson: Lesson) -> bool:
    """Whether the lesson is out of recall only for lack of support, and returns when it has enough again."""
    is_automatic = lesson.state == "withdrawn" and not lesson.is_withdrawn_by_person
    return is_automatic and lesson.former_state is not None and not lesson.is_erased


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


def with_support_checked(lesson: Lesson) -> Lesson:
    """Suspend a lesson whose support is too small, and resume one whose support is back."""
    if lesson.state in ("withdrawn", "superseded") and not is_suspended(lesson):
        return lesson
    if lesson.cases_for < lesson.min_support:
        needed = f"below the {lesson.min_support} conversations it needs"
        return withdrawn(lesson, f"Its support fell to {lesson.cases_for}, {needed}.")
    return resumed(lesson) if is_suspended(lesson) else lesson


def withdrawn(lesson: Lesson, reason: str) -> Lesson:
    former_state = lesson.former_state if lesson.state == "withdrawn" else lesson.state
    return lesson.model_copy(
        update={"state": "withdrawn", "state_reason": reason, "former_state": former_state}
    )


def resumed(lesson: Lesson) -> Lesson:
    """The lesson in its former state. The first release noted none, so its lessons become hypotheses."""
    state = lesson.former_state or "hypothesis"
    return lesson.model_copy(update={"state": state, "state_reason": None, "former_state": None})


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
            if gone:
                lessons.remove([lesson])
        elif (revised := _revised(lesson, sources, present)) != lesson:
            if revised.is_erased:
                # Without its hash, the group is written again from what is left.
                lessons.change(revised, group_hash=None)
                lessons.erase_shared_words(lesson.id)
            else:
                lessons.change(revised)


def episode_words(episode: StoredEpisode) -> set[str]:
    """The episode's keywords, including those of an overruled account, which may be restored later."""
    steps = [f"{step.text} {step.tool or ''}" for step in episode.steps]
    first_account = episode.overruled.model_dump() if episode.overruled else None
    texts = strings_in([episode.content, episode.takeaway, episode.avoid, first_account, steps])
    return keywords(" ".join(texts))


def _revised(lesson: Lesson, sources: dict[str, str], present: Sequence[StoredEpisode]) -> Lesson:
    """The lesson recounted, and erased if it must be. `sources` has the words it shares with each episode."""
    revised = with_support_checked(counted(lesson, present))
    untouched = {episode.id for episode in present if not episode.edited}
    at_risk = {
        word for source, shared in sources.items() if source not in untouched for word in shared.split()
    }
    # Words that only a forgotten or edited episode had may be what somebody wanted gone.
    is_tainted = bool(at_risk and at_risk - set().union(*map(episode_words, present)))
    is_short_for_good = revised.cases_for < lesson.min_support and len(present) < len(sources)
    if not (is_tainted or is_short_for_good):
        return revised
    if revised.state not in ("withdrawn", "superseded"):
        revised = withdrawn(revised, "It used words from an episode that was removed or edited.")
    return revised.model_copy(update={"applies_when": ERASED, "do": "", "avoid": ""})
