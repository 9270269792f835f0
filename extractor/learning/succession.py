"""How one lesson takes the place of another, without undoing what a person decided about it."""

from collections.abc import Sequence

from extractor.learning.lesson_evidence import is_suspended, lesson_text, with_support_checked
from extractor.records.base import Link
from extractor.records.knowledge import Lesson, LessonState
from extractor.storage.lessons import FiledLesson
from extractor.storage.transaction import Transaction

_CITED_AT_ONCE = 500


def file_successor(transaction: Transaction, filed: FiledLesson, group: Sequence[str]) -> Lesson:
    """Store the lesson that was just written for the episodes with these ids.

    If a person has verified or withdrawn an earlier lesson of the group, the new one is only proposed.
    """
    lesson = filed.lesson
    earlier = _lessons_of_group(transaction, group)
    standing = [other for other in earlier if other.state != "withdrawn" or is_suspended(other)]
    reviewed = [other for other in standing if _state_of(other) != "hypothesis"]
    withdrawn = [other for other in earlier if other.is_withdrawn_by_person]
    # The successor of a proposal is held too, even once the episodes behind the person's decision are gone.
    is_held = bool(withdrawn or reviewed) or any(other.former_state == "proposed" for other in earlier)

    if same := next((other for other in reviewed if lesson_text(other) == lesson_text(lesson)), None):
        kept = same.model_dump(include={"id", "replaces", "recorded_at"})
        lesson = lesson.model_copy(update={**kept, "state": _state_of(same), "links": same.links})
    elif is_held:
        serving = [other for other in standing if _state_of(other) != "proposed"]
        decided = serving or sorted(withdrawn, key=lambda other: other.recorded_at)[-1:]
        lesson = lesson.model_copy(update={"state": "proposed", "replaces": [other.id for other in decided]})

    # A proposal supersedes only other proposals. Only a person replaces a verified lesson.
    displaced = ("proposed",) if lesson.state == "proposed" else ("proposed", "hypothesis")
    outdated = [other for other in standing if other.id != lesson.id and _state_of(other) in displaced]
    lesson = _superseding(transaction, lesson, outdated)
    transaction.lessons.add(filed.model_copy(update={"lesson": lesson}))
    return lesson


def take_over(transaction: Transaction, lesson: Lesson) -> Lesson:
    """A proposal has been verified, so the lessons that served meanwhile step down."""
    serving = [other for other in _replaced(transaction, lesson) if other.is_current or is_suspended(other)]
    return _superseding(transaction, lesson, serving)


def hand_back(transaction: Transaction, lesson: Lesson) -> Lesson:
    """The reverse of `take_over`."""
    links = lesson.links
    for other in _replaced(transaction, lesson):
        link = _link(lesson, other)
        if other.state == "superseded" and link in other.links and not other.is_erased:
            links = [kept for kept in links if kept != link]
            restored = {
                "state": other.former_state or "verified",
                "former_state": None,
                "links": [kept for kept in other.links if kept != link],
            }
            transaction.lessons.change(with_support_checked(other.model_copy(update=restored)))
    return lesson.model_copy(update={"links": links})


def held_if_withdrawn(transaction: Transaction, lesson: Lesson) -> Lesson:
    """A task's lesson waits for a person if one has withdrawn the same advice from an earlier task."""
    advice = _advice(lesson)
    for other in transaction.lessons.with_states(lesson.scope, ["withdrawn"]):
        if other.is_withdrawn_by_person and _advice(other) == advice:
            return lesson.model_copy(update={"state": "proposed", "replaces": [other.id]})
    return lesson


def _replaced(transaction: Transaction, lesson: Lesson) -> list[Lesson]:
    """Lock the lessons that this one was proposed to replace, as far as they still exist."""
    found = [transaction.lessons.find(lesson_id, lock=True) for lesson_id in lesson.replaces]
    return [other for other in found if other]


def _lessons_of_group(transaction: Transaction, group: Sequence[str]) -> list[Lesson]:
    citing = {
        lesson.id: lesson
        for start in range(0, len(group), _CITED_AT_ONCE)
        for lesson in transaction.lessons.citing(group[start : start + _CITED_AT_ONCE], lock=True)
        if lesson.origin == "consolidated" and lesson.state != "superseded"
    }
    members = set(group)
    # One shared episode is enough to hold a successor back, since a group may split or drift.
    return [one for one in citing.values() if one.is_withdrawn_by_person or _is_mostly_in(one, members)]


def _is_mostly_in(lesson: Lesson, group: set[str]) -> bool:
    cited = [*lesson.supporting, *lesson.contradicting]
    return 2 * sum(episode_id in group for episode_id in cited) >= len(cited)


def _state_of(lesson: Lesson) -> LessonState:
    """The lesson's state, or for a suspended lesson the state that it will return to."""
    return lesson.former_state if lesson.former_state and is_suspended(lesson) else lesson.state


def _superseding(transaction: Transaction, lesson: Lesson, earlier: Sequence[Lesson]) -> Lesson:
    for other in earlier:
        superseded = {
            "state": "superseded",
            "state_reason": None,
            "former_state": _state_of(other),
            "links": [*other.links, _link(lesson, other)],
        }
        transaction.lessons.change(other.model_copy(update=superseded), group_hash=None)
    return lesson.model_copy(update={"links": [*lesson.links, *(_link(lesson, other) for other in earlier)]})


def _link(lesson: Lesson, earlier: Lesson) -> Link:
    return Link(source=lesson.id, kind="supersedes", target=earlier.id)


def _advice(lesson: Lesson) -> list[str]:
    return (lesson.do or lesson.avoid).lower().rstrip(". ").split()
