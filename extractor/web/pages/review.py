"""The review queue, lessons, and the setting that limits recall to what is approved."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from extractor.records import Filters
from extractor.records.base import Name
from extractor.records.knowledge import Lesson
from extractor.web.pages.episode import fingerprint
from extractor.web.pages.frame import Fields, Framed, go, local
from extractor.web.rendering import link

QUEUE_SIZE = 25
LESSONS_PER_PAGE = 50
EVIDENCE_SHOWN = 25

router = APIRouter()

Position = Annotated[int, Query(ge=0)]


@router.get("/review")
def review(frame: Framed, at: Position = 0) -> Response:
    """`at` keeps the keyboard's place after an action."""
    scope, memory = frame.scope, frame.caller.memory
    flagged = frame.caller.browse.page(
        Filters(scope=scope, states=("flagged",)), "", None, QUEUE_SIZE
    ).episodes
    lessons = [lesson for lesson in memory.lessons.list(scope=scope) if lesson.state == "hypothesis"][
        :QUEUE_SIZE
    ]
    return frame.show(
        "review.html",
        scope=scope,
        flagged=[(episode, fingerprint(episode)) for episode in flagged],
        lessons=lessons,
        at=min(at, len(flagged) + len(lessons) - 1),
        approved_only=memory.approved_only,
    )


@router.post("/review/approved-only")
def set_approved_only(frame: Framed, fields: Fields) -> Response:
    if frame.caller.limit is not None:
        raise HTTPException(
            403, "This setting holds for every scope, so it needs a token without a scope limit."
        )
    is_on = fields.get("is_on") == "true"
    frame.caller.memory.approved_only = is_on
    return go(link("review", scope=frame.scope), "limited" if is_on else "opened")


@router.get("/lessons")
def lessons(frame: Framed, at: Position = 0) -> Response:
    found = frame.caller.memory.lessons.list(scope=frame.scope)
    return frame.show("lessons.html", scope=frame.scope, lessons=found, at=at, size=LESSONS_PER_PAGE)


@router.get("/lessons/{id}")
def lesson(frame: Framed, id: Name) -> Response:
    found = frame.caller.lesson(id)
    supporting, contradicting = (
        [e for e in frame.caller.browse.episodes(ids[:EVIDENCE_SHOWN]) if e.scope == found.scope]
        for ids in (found.supporting, found.contradicting)
    )
    return frame.show(
        "lesson.html", scope=found.scope, lesson=found, supporting=supporting, contradicting=contradicting
    )


@router.post("/lessons/{id}/verify")
def verify(frame: Framed, id: Name, fields: Fields) -> Response:
    return _back(frame.caller.memory.lessons.verify(frame.caller.lesson(id).id), fields)


@router.post("/lessons/{id}/withdraw")
def withdraw(frame: Framed, id: Name, fields: Fields) -> Response:
    return _back(frame.caller.memory.lessons.withdraw(frame.caller.lesson(id).id), fields)


def _back(found: Lesson, fields: dict[str, str]) -> Response:
    return go(local(fields.get("back"), link("lessons", found.id)), found.state)
