"""Lessons with their evidence, and the review queue: all that waits for a person's decision."""

from collections.abc import Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response

from extractor.errors import InputError
from extractor.records import StoredEpisode
from extractor.records.base import Name
from extractor.records.knowledge import Contradiction, Lesson
from extractor.storage.catalog import Transaction
from extractor.web.pages.frame import Fields, Frame, Framed, fingerprint, go, local
from extractor.web.rendering import link

LESSONS_PER_PAGE = 50

# The methods of `memory.lessons` that a button calls, and the notice of each.
_DECISIONS = {
    "verify": "verified",
    "unverify": "unverified",
    "withdraw": "withdrawn",
    "restore": "restored",
    "pin": "pinned",
    "unpin": "unpinned",
}

Tab = Literal["current", "proposed", "withdrawn", "superseded"]

router = APIRouter()


@router.get("/lessons")
def lessons(frame: Framed, state: Tab = "current", at: Annotated[int, Query(ge=0)] = 0) -> Response:
    tabs: dict[str, list[Lesson]] = {"current": [], "proposed": [], "withdrawn": [], "superseded": []}
    for found in frame.caller.memory.lessons.list(scope=frame.scope, include_past=True):
        tabs["current" if found.is_current else found.state].append(found)
    return frame.show("lessons.html", tabs=tabs, state=state, at=at, size=LESSONS_PER_PAGE)


@router.get("/lessons/{id}")
def lesson(frame: Framed, id: Name, back: str = "") -> Response:
    return _show(frame, frame.caller.lesson(id), back)


@router.post("/lessons/{id}/{action}")
def decide(frame: Framed, id: Name, action: str, fields: Fields) -> Response:
    if action not in _DECISIONS:
        raise HTTPException(404)
    found = frame.caller.lesson(id)
    back = local(fields.get("back"), "")
    try:
        getattr(frame.caller.memory.lessons, action)(found.id)
    except InputError as error:
        problem = f"It changed after you opened it, so nothing was done. {error}"
        return _show(frame, frame.caller.lesson(id), back, 409, problem)
    return go(local(fields.get("then"), link("lessons", found.id, back=back)), _DECISIONS[action], found.id)


def _show(frame: Frame, found: Lesson, back: str, status: int = 200, problem: str | None = None) -> Response:
    back = local(back, "")
    with frame.caller.read() as db:
        supporting, contradicting = (
            [episode for episode in db.episodes.by_ids(ids) if episode.scope == found.scope]
            for ids in (found.supporting, found.contradicting)
        )
        earlier = _earlier(db, [found])
    (shared,) = frame.caller.memory.components.sharer.show(None, lessons=[found]).lessons
    return frame.show(
        "lesson.html",
        status,
        scope=found.scope,
        address=link("lessons", found.id, back=back),
        problem=problem,
        lesson=found,
        earlier=earlier,
        shared=shared,
        supporting=supporting,
        contradicting=contradicting,
        back=back,
    )


def _earlier(db: Transaction, lessons: Sequence[Lesson]) -> dict[str, Lesson]:
    """Those that these would replace, and those like them that a person has rejected, by their ids."""
    ids = {name for lesson in lessons for name in (*lesson.replaces, *lesson.rejected_before)}
    return {found.id: found for found in map(db.lessons.find, ids) if found}


QUEUE_SIZE = 25
"""How many cards of each kind are shown."""


@router.get("/review")
def review(frame: Framed, at: Annotated[int, Query(ge=0)] = 0, card: str = "", of: str = "") -> Response:
    """Focus the card whose id is `card` or, once that has left the queue, the one at position `at`."""
    scope = frame.scope
    memory = frame.caller.memory
    cards: list[Contradiction | StoredEpisode | Lesson] = []
    cards += memory.lessons.contradictions(scope=scope)[:QUEUE_SIZE]
    cards += memory.list(scope=scope, state="flagged", limit=QUEUE_SIZE)
    with frame.caller.read() as db:
        unverified = db.browsing.lessons_to_review(scope)[:QUEUE_SIZE]
        earlier = _earlier(db, unverified)
    cards += unverified
    if memory.approved_only:
        cards += memory.list(scope=scope, state="active", approved=False, limit=QUEUE_SIZE)
    places = {found.id: place for place, found in enumerate(cards)}
    return frame.show(
        "review.html",
        cards=cards,
        seen={found.id: fingerprint(found) for found in cards if isinstance(found, StoredEpisode)},
        earlier=earlier,
        # After an undo, the card that came back is the one that the notice is `of`.
        at=places.get(of, places.get(card, min(at, len(cards) - 1))),
    )


@router.post("/review/approved-only")
def set_approved_only(frame: Framed, fields: Fields) -> Response:
    frame.require_every_scope()
    memory = frame.caller.memory
    if "is_on" in fields:
        memory.approved_only = fields["is_on"] == "true"
    return go(link("review", scope=frame.scope), "limited" if memory.approved_only else "opened")


@router.post("/contradictions/{id}/{action}")
def settle(
    frame: Framed, id: Name, action: Literal["retire", "dismiss", "reopen"], fields: Fields
) -> Response:
    then = local(fields.get("then"), link("review", scope=frame.caller.contradiction(id).scope))
    memory = frame.caller.memory
    if action == "retire":
        return go(then, "retired", memory.components.corrections.retire_older(id, None, dry_run=False).id)
    memory.lessons.dismiss(id, undo=action == "reopen")
    return go(then, "reopened") if action == "reopen" else go(then, "dismissed", id)
